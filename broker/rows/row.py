"""The one reader of Gym's rows: a legacy row, or Gym's typed seed request. Any field may be missing or ill-typed."""

import hashlib
from typing import Any, Self

import orjson

from broker.episodes import MAX_NAME_LENGTH, Attempt, EpisodeFailed, Kind, Task, Tool
from broker.parsing import exact_json
from broker.parsing.values import FIRST_INEXACT_FLOAT, as_name, as_whole_number
from broker.rows.messages import objects_in, text_in

PARAMS = "responses_create_params"
GROUP_ID = "_ng_group_id"
AGENTS_ENDING = "_simple_agent"
"""Of the name of a bundle's agent."""
_COUNTS = range(2**64)
"""What the wire carries."""
_MAX_DIGITS = len(str(_COUNTS.stop))

Fields = dict[str, Any]


class Row:
    __slots__ = ("data", "fields", "raw", "typed")

    def __init__(self, fields: Fields, raw: bytes = b"") -> None:
        self.fields = fields
        self.raw = raw
        has_ids = fields.get("resources_session_id") is not None and "episode_id" in fields
        self.typed = has_ids and isinstance(fields.get("task_data"), dict)
        self.data: Fields = fields["task_data"] if self.typed else fields
        """The task's own fields, in either flow."""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        raw = raw or b"{}"
        try:
            fields = exact_json.loads(raw)
        except ValueError as error:
            raise EpisodeFailed(Kind.BAD_ROW, f"the row is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise EpisodeFailed(Kind.BAD_ROW, "the row must be a JSON object.")
        return cls(fields, raw)

    @classmethod
    def of_file(cls, fields: Fields) -> Self:
        """Gym never sends a typed row as it stands in its file, so this is the legacy row that says the same."""
        match fields:
            case {"task_input": {"task_data": dict(data)} as typed}:
                return cls({**typed, **data})
        return cls(fields)

    @property
    def task(self) -> Task:
        """A row that names no task gives one without a split, which only a source of whole rows will take."""
        split = as_name(self.data.get("split"))
        index = as_whole_number(self.data.get("index"))
        if not split or index is None:
            return Task("", 0, row=self.raw)
        typed_id = _object(self.fields.get("task_id")).get("task_id") if self.typed else None
        task_id = _name(self.data.get("task_id", typed_id))
        return Task(split, index, task_id, row=self.raw, digest=_name(self.data.get("task_digest")))

    @property
    def tools(self) -> list[Tool]:
        """The function tools that it shows the model."""
        specs = objects_in(self._params.get("tools"))
        return [tool for tool in map(Tool.described_by, specs) if tool]

    @property
    def tool_names(self) -> list[str] | None:
        """None if it holds nothing of what the model is shown, as a typed seed does not."""
        return [tool.name for tool in self.tools] if isinstance(self.data.get(PARAMS), dict) else None

    @property
    def prompt(self) -> list[Fields]:
        """As items of the Responses API."""
        given = self._params.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else objects_in(given)
        instructions = self._params.get("instructions")
        return [{"role": "system", "content": instructions}, *items] if instructions else items

    @property
    def messages(self) -> list[tuple[object, str]]:
        """The role and the text of each message of its prompt that has text."""
        texts = ((each.get("role"), text_in(each.get("content"))) for each in self.prompt)
        return [(role, text) for role, text in texts if text]

    @property
    def is_masked(self) -> bool:
        """Of a result, by any of the marks that Gym and NeMo RL read."""
        in_config = _object(self.fields.get("instance_config")).get("mask_sample")
        return bool(in_config or self.fields.get("mask_sample") or self.fields.get("_ng_failure_class"))

    @property
    def attempt(self) -> Attempt | None:
        """Which try at which rollout it is, as NeMo RL stamps it on the rows that it may retry.

        A retry ends the earlier try's episode, so taking two rollouts for one would mask a healthy rollout. A stamp
        that cannot be read exactly therefore gives no attempt, which costs only a slot until the idle timeout.
        """
        group = _group_id(self.data.get(GROUP_ID))
        if group is None:
            return None
        sibling = _count(self.data.get("_ng_rollout_index"))
        stamped = self.data.get("_ng_group_attempt")
        number = 0 if stamped is None else _count(stamped)
        if sibling is None or number is None:
            return None
        return Attempt(group, sibling, number)

    def group(self, *, or_prompt: bool) -> bytes | None:
        """What the rows of one group have in common. With `or_prompt`, one with no stamp is known by its prompt."""
        for name in (GROUP_ID, "_ng_task_index"):
            if self.data.get(name) is not None:
                return ascii(self.data[name]).encode()
        if not or_prompt:
            return None
        return ascii(self._params.get("input", self.fields.get("task_id"))).encode()  # a typed seed holds no prompt

    @property
    def _params(self) -> Fields:
        return _object(self.data.get(PARAMS))


def _object(value: object) -> Fields:
    return value if isinstance(value, dict) else {}


def _name(value: object) -> str:
    """A value that is no name must match no task, where an empty one would match any."""
    name = as_name(value)
    return str(value) if name is None else name


def _group_id(value: object) -> str | None:
    """As JSON, so that 7 and "7" stay two groups. A long one is hashed."""
    if isinstance(value, str):
        # A "?" may stand for any lone surrogate: see `exact_json.read_leniently`.
        exact: str | int | None = value if value.strip() and "?" not in value else None
    else:
        exact = _integer(value)
    if exact is None:
        return None
    text = orjson.dumps(exact)
    if len(text) > MAX_NAME_LENGTH:
        return f"sha256:{hashlib.sha256(text).hexdigest()}"
    return text.decode()


def _count(value: object) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_DIGITS:
        value = int(value)
    number = _integer(value)
    return number if number is not None and number in _COUNTS else None


def _integer(value: object) -> int | None:
    """A data frame turns 3 into 3.0. So does the parser with an integer past 64 bits, and its last digits are lost."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < FIRST_INEXACT_FLOAT:
        return int(value)
    return None
