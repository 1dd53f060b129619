"""A task's prompt, as datasets hold one: text, parts of text, or a user's message after any of the system's.

A task has room only for two texts. What would be lost in them, such as an image or an earlier turn, is refused.
"""

from collections.abc import Mapping
from typing import Any

from broker.parsing.values import is_missing, native

_SYSTEM_ROLES = ("system", "developer")
_TEXT_PARTS = (None, "text", "input_text")


def read_prompts(prompt: object, system_prompt: object) -> tuple[str, str]:
    """The two as text. Raises `ValueError`, which names the field."""
    if type(prompt) is type(system_prompt) is str:  # the usual case, in a catalog that may be large
        return prompt, system_prompt
    system = [] if is_missing(native(system_prompt)) else [_system_text(system_prompt)]
    items = _items(prompt)
    roles = [_field(item, "role") for item in items]
    if not any(roles):
        return _text("prompt", prompt), "".join(system)
    if roles[-1] != "user" or not all(role in _SYSTEM_ROLES for role in roles[:-1]):
        raise ValueError(
            f"prompt has the roles {roles!r:.100}. Give one user message, after any system messages, "
            "or set whole_rows and write the rows yourself."
        )
    texts = [_text("prompt", _field(message, "content")) for message in items]
    return texts[-1], "\n\n".join(filter(None, [*system, *texts[:-1]]))


def _system_text(system_prompt: object) -> str:
    items = _items(system_prompt)
    contents = [_field(item, "content") if _field(item, "role") in _SYSTEM_ROLES else item for item in items]
    return "\n".join(_text("system_prompt", content) for content in contents)


def _text(name: str, content: object) -> str:
    return "\n".join(_part_text(name, part) for part in _items(content))


def _part_text(name: str, part: object) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, bytes):
        return part.decode(errors="replace")
    text = _field(part, "text")
    if isinstance(text, str) and _field(part, "type") in _TEXT_PARTS:
        return text
    raise ValueError(f"{name} holds {part!r:.100}, which is not text. Give a string, or parts that are all text.")


def _items(value: object) -> list[object]:
    value = native(value)
    return list(value) if isinstance(value, list | tuple) else [value]


def _field(item: object, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
