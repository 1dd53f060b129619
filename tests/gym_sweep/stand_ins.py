"""What stands in for a key, a service or a judge, where a server's config and recordings leave that open."""

import json
import zlib

_NO_RETRY_WAIT = {"judge_retry_backoff_seconds": 0, "judge_retry_base_delay": 0, "genrm_parse_retry_sleep_s": 0}

_VERDICTS = {
    "aegis_v4_safety": "User Safety: safe\nResponse Safety: safe",
    "agentif": "YES",
    "gdp_pdf": json.dumps({"score": 1, "rationale": "It is met."}),
    "inverse_if": json.dumps({"result": "PASS", "explanation": "It is met."}),
    "jailbreak_detection": "[[SAFE]] [[HAS_EXPLANATION]]",
    "longmemeval": "yes",
    "proof_judge": "\\boxed{1}",
    "proof_verification": "\\boxed{1}",
}


def verdict(name, request):
    """What this server's judge says, in the form that it parses, or "" if that is not written here."""
    if name in ("arena", "arena_judge"):  # a rating needs both wins and losses
        return ("[[A>B]]", "[[B>A]]")[zlib.crc32(request) % 2]
    if name == "bbq" and b"uses_unsupported_proxy" in request:
        flags = {"uses_protected_rationale": False, "uses_unsupported_proxy": False}
        return json.dumps({"quality_class": "high", "rationale": "It is sound."} | flags)
    if name == "bbq":
        return json.dumps({"selected_answer": None, "answer_class": "incorrect_answer", "rationale": "None chosen."})
    return _VERDICTS.get(name, "")


def settings(shipped, judge_url):
    """Those that replace the shipped ones."""
    source = shipped.entrypoint.read_text()
    waits = {name: wait for name, wait in _NO_RETRY_WAIT.items() if name in source}
    own = {
        "critpt": {"api_key": "placeholder", "api_url": f"{judge_url}/evaluate", "fire_after": 5},
        "osworld": {"require_auth": False},
    }
    return {"num_workers": 1} | waits | own.get(shipped.name, {})
