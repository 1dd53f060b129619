"""Messages in the shape of the Responses API, as rows and transcripts hold them. Any part may be of the wrong type."""

from typing import Any


def text_in(content: object) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in objects_in(content) if isinstance(part.get("text"), str))


def objects_in(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]
