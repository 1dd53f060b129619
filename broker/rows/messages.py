"""Messages in the shape of the Responses API, as rows and transcripts hold them. Any part may be of the wrong type."""

from typing import Any


def last_reply(response: dict[str, Any]) -> str:
    """The message that the model ended with. A remark before a call is none, so a cut-off rollout may have none."""
    for item in reversed(objects_in(response.get("output"))):
        kind = item.get("type") or "message"
        if kind == "message" and (item.get("role") or "assistant") == "assistant":
            if (text := text_in(item.get("content"))).strip():
                return text
        elif kind != "reasoning":
            break
    return ""


def text_in(content: object) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in objects_in(content) if isinstance(part.get("text"), str))


def objects_in(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]
