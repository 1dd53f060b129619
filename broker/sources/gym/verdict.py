"""A Gym server's verify reply as a verdict. Only the server masks, unless it gave no usable reward."""

from typing import Any

import orjson

from broker.episodes import Failure, Kind, Verdict
from broker.sources.reward import adding_up

_ABSENT = object()
# On a masked verdict these are the facade's to write.
_MASKED_FIELDS = ("reward_components", "mask_sample", "failure_kind", "failure_reason")


def read_verdict(request: bytes, reply: bytes) -> Verdict:
    try:
        sent = orjson.loads(request)
        fields = orjson.loads(reply)
    except orjson.JSONDecodeError as error:  # as Gym's own client, which refuses NaN
        return Verdict.masked(Kind.SCORING_FAILED, f"the server's verify reply is not valid JSON: {error}")
    if not isinstance(fields, dict):
        return Verdict.masked(Kind.SCORING_FAILED, "the server's verify reply is not a JSON object.")

    # The reply echoes the request, which the facade still has.
    extra = {key: value for key, value in fields.items() if key != "reward" and value != sent.get(key, _ABSENT)}
    omitted = tuple(key for key in sent if key not in fields)
    if failure := _failure(fields) or _unscored(extra):
        kept = {key: value for key, value in extra.items() if key not in _MASKED_FIELDS}
        return Verdict(failure=failure, extra=orjson.dumps(kept), omitted=omitted)
    reward = float(fields["reward"])
    components = _components(fields.get("reward_components"), reward)
    if components:
        extra.pop("reward_components", None)
    return Verdict(reward, components, extra=orjson.dumps(extra), omitted=omitted)


def _failure(fields: dict[str, Any]) -> Failure | None:
    config = fields.get("instance_config")
    components = fields.get("reward_components")
    if fields.get("mask_sample") or (isinstance(config, dict) and config.get("mask_sample")):
        kind = Kind.ENVIRONMENT_ERROR
        reason = "the server masked the sample and gave no reason."
    elif not isinstance(fields.get("reward"), int | float):
        kind = Kind.SCORING_FAILED
        reason = f"the server's reward is not a number: {fields.get('reward')!r:.100}"
    elif isinstance(components, dict) and None in components.values():  # as pydantic sends NaN and the infinities
        kind = Kind.SCORING_FAILED
        reason = f"a component of the server's reward is not a number: {components!r:.100}"
    else:
        return None
    return Failure(str(fields.get("failure_kind") or kind), str(fields.get("failure_reason") or reason))


def _unscored(added: dict[str, Any]) -> Failure | None:
    """Gym's collector keeps a reply with a failure class out of its results, whether or not it is masked."""
    if not (kind := added.get("_ng_failure_class")):
        return None
    return Failure(str(kind), str(added.get("_ng_failure_message") or f"the server classed the sample as {kind}."))


def _components(given: object, reward: float) -> dict[str, float]:
    """`given`, if its parts add up to the reward. Any others travel as an extra field, as the server sent them."""
    if not isinstance(given, dict) or not all(isinstance(part, int | float) for part in given.values()):
        return {}
    parts = {name: float(part) for name, part in given.items()}
    return adding_up(parts, reward) or {}
