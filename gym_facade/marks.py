"""Tells the trainer's verify from one that the model posted, by hashes of the seeded row that the cookie carries.

A real verify repeats the row. The model has never seen the fields outside the prompt, so those are marked. A row that
has none is marked by its prompt's text, which the model has seen, and would have to copy exactly.
"""

import zlib

import orjson

from gym_facade.bodies import dumps
from gym_facade.rows import PARAMS, Fields, prompt_texts

_MAX_MARKS = 16
_MARK_LENGTH = 8
_UNMARKED = (PARAMS, "response", "agent_ref")


def field_marks(row: Fields) -> bytes:
    names = [name for name, value in row.items() if _is_marked(name, value)]
    names.sort(key=lambda name: name != "task_id")  # the hardest to guess is never left out
    return b"".join(_mark(name, row[name]) for name in names[:_MAX_MARKS])


def prompt_mark(row: Fields) -> bytes:
    """Of one message, since a trainer may add others before it verifies."""
    texts = prompt_texts(row)
    return _mark(PARAMS, texts[-1]) if texts else b""


def repeats_fields(request: Fields, seeded_marks: bytes) -> bool:
    found = {_mark(name, value) for name, value in request.items() if _is_marked(name, value)}
    starts = range(0, len(seeded_marks), _MARK_LENGTH)
    return all(seeded_marks[start : start + _MARK_LENGTH] in found for start in starts)


def repeats_prompt(request: Fields, seeded_mark: bytes) -> bool:
    return not seeded_mark or any(_mark(PARAMS, text) == seeded_mark for text in prompt_texts(request))


def _is_marked(name: str, value: object) -> bool:
    return value is not None and name not in _UNMARKED and not name.startswith("_")


def _mark(name: str, value: object) -> bytes:
    return b"%08x" % zlib.crc32(dumps([name, value], orjson.OPT_SORT_KEYS))
