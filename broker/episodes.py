"""The project's words as types. Everything else imports this module; it imports nothing of ours.

Whose fault decides masking. The policy's mistakes come back to it as an `Output` and are scored. Ours and the
environment's end the episode with a `Failure`, and a verdict with a failure is never a score.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

DEFAULT_ADDRESS = "127.0.0.1:7400"
DEFAULT_JOB = "default"

MIB = 1 << 20
MAX_BODY_BYTES = 64 * MIB
MAX_ARGUMENT_BYTES = 16 * MIB
MAX_OUTPUT_BYTES = 16 * MIB
MAX_NAME_LENGTH = 256
MAX_REASON_LENGTH = 2000  # Gym's own limit on a failure's reason

END_TURN = "end_turn"
GYM_ROUTES = frozenset({"verify", "seed_session", "close_session", "aggregate_metrics", "reverify_mode", "mcp"})
"""No tool can have one of these names."""
TOOL_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}")


class Kind(StrEnum):
    """Why an episode was masked. Gym's names where one fits, and ours in Gym's `server:kind` form."""

    BAD_ROW = "episode_broker:bad_row"
    QUEUE_TIMEOUT = "episode_broker:queue_timeout"
    DEPLOY_FAILED = "provider_unavailable"
    ENVIRONMENT_ERROR = "episode_broker:environment_error"
    CALL_TIMEOUT = "transport_timeout"
    SCORING_FAILED = "verifier_error"
    LOST = "session_lost"
    EXPIRED = "session_expired"
    CLOSED = "cancelled"
    SHUTDOWN = "shutdown"
    BROKER_UNREACHABLE = "transport_unreachable"
    DIVERGED = "episode_broker:diverged"
    UNCERTAIN_CALL = "episode_broker:uncertain_call"
    STALE_COOKIE = "episode_broker:stale_cookie"
    TOO_LARGE = "episode_broker:too_large"
    BROKER_ERROR = "episode_broker:broker_error"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an episode has no reward. `kind` is a `Kind`, or whatever a Gym server called it."""

    kind: str
    reason: str


UNPLAYED = Failure(Kind.CLOSED, "the episode was closed before its first call.")
"""By a close that may be the model's doing. Whoever verifies such an episode has a new one scored in its place."""


class EpisodeFailed(Exception):
    """The episode cannot go on, through no fault of the policy's."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(kind, reason)


class BrokerError(Exception):
    """Something that the user can put right. The message is one line with the cause and the fix."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object"})


@dataclass(frozen=True, slots=True)
class Task:
    """One problem."""

    split: str
    index: int
    task_id: str = ""
    prompt: str = ""
    system_prompt: str = ""
    toolset: str = ""
    """Tasks with the same toolset offer the same tools, so that an export plays only one of them."""
    turns: int = 0
    """How many turns an episode has, or 0 if the source cannot know."""
    row: bytes = b""
    """The row as JSON. Only a source whose catalog sets `whole_rows` is given it."""

    @classmethod
    def named_by(cls, row: Mapping[str, Any], whole: bytes = b"") -> Self:
        """A row that names no task gives one without a split, which only a source of whole rows will take."""
        split, index, task_id = row.get("split"), row.get("index"), row.get("task_id")
        # A spreadsheet or a data frame may have turned the index into "3" or 3.0.
        digits = str(index).strip().removesuffix(".0") if isinstance(index, int | float | str) else ""
        if not (isinstance(split, str) and digits.removeprefix("-").isdecimal() and len(digits) < 18):
            return cls("", 0, row=whole)
        return cls(split, int(digits), "" if task_id is None else str(task_id), row=whole)


@dataclass(frozen=True, slots=True)
class Catalog:
    """What a source serves."""

    tasks: Sequence[Task] = ()
    """Every task of every split. A split's indexes count from 0."""
    whole_rows: bool = False
    """The source lists no tasks: each row is its own task, and rows and verify requests reach it whole."""
    any_tool: bool = False
    """Episodes cannot list their tools, so every call reaches them and rows are not checked against them."""
    heavy: bool = False
    """A deploy keeps a core busy, so few should run at once on one host."""
    components: Sequence[str] = ()
    """The names in its verdicts' `components`, so that even the first masked episode can list them."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at a rollout, as a trainer that retries names it."""

    group: str
    sibling: int
    number: int


@dataclass(frozen=True, slots=True)
class Output:
    """A tool's answer, as the model will read it."""

    text: str
    is_error: bool = False
    done: bool = False
    """No turn is left. The verdict still comes only from scoring."""
    blocks: bytes = b""
    """MCP content blocks as JSON, when some are not text. `text` then says what they are."""
    status: int = 0
    """The HTTP status, when the answer is a Gym server's own."""
    media_type: str = ""
    """The content type, when the answer is a Gym server's own."""

    @classmethod
    def unknown_tool(cls, name: str) -> Self:
        return cls(f"There is no tool named {name[:MAX_NAME_LENGTH]!r}.", is_error=True)

    @classmethod
    def arguments_too_large(cls) -> Self:
        return cls(f"The arguments are over the limit of {MAX_ARGUMENT_BYTES // MIB} MiB.", is_error=True)


@dataclass(frozen=True, slots=True)
class Answer:
    """What scoring is given."""

    reply: str = ""
    """The model's last reply."""
    request: bytes = b""
    """The verify request as JSON. Only a source whose catalog sets `whole_rows` is given it."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """How an episode ended: a reward, or a failure and a reward of 0 that means nothing."""

    reward: float = 0.0
    components: Mapping[str, float] = field(default_factory=dict)
    """Parts that add up to the reward. The broker gives a masked verdict those that it knows of, each 0."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """Every score that the episode recorded, part of the reward or not."""
    failure: Failure | None = None
    extra: bytes = b""
    """A JSON object of further fields for the verify reply."""

    @classmethod
    def masked(cls, kind: str, reason: str) -> Self:
        return cls(failure=Failure(kind, reason))


def choose_bundle(name: str, served: Collection[str]) -> str:
    """An empty name means the only bundle."""
    if name in served:
        return name
    if not name and len(served) == 1:
        return next(iter(served))
    problem = f'has no bundle "{name}"' if name else "serves several bundles, so name one with --bundle"
    raise BrokerError(f"the broker {problem}. It has: {', '.join(served)}.")


class TaskIndex:
    """A catalog's tasks, found by what a row says of them."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.splits: dict[str, list[Task]] = {}
        for task in sorted(catalog.tasks, key=lambda task: task.index):
            self.splits.setdefault(task.split, []).append(task)

    def split(self, name: str) -> list[Task]:
        if name not in self.splits:
            listed = ", ".join(self.splits) or "none"
            raise EpisodeFailed(Kind.BAD_ROW, f'the bundle has no split "{name}". It has: {listed}.')
        return self.splits[name]

    def find(self, wanted: Task) -> Task:
        """The task that `wanted` names. An empty `task_id` is not checked."""
        if self.catalog.whole_rows:
            return wanted
        if not wanted.split:
            raise EpisodeFailed(
                Kind.BAD_ROW, "the row needs a split and an index. Write rows with `gym-facade export`."
            )
        tasks = self.split(wanted.split)
        if not 0 <= wanted.index < len(tasks):
            reason = f'split "{wanted.split}" has no index {wanted.index}. It has 0 to {len(tasks) - 1}.'
            raise EpisodeFailed(Kind.BAD_ROW, reason)
        task = tasks[wanted.index]
        if wanted.task_id and wanted.task_id != task.task_id:
            raise EpisodeFailed(
                Kind.BAD_ROW,
                f'the row has task_id "{wanted.task_id}", but {task.split}[{task.index}] is "{task.task_id}". '
                "Export the rows again.",
            )
        return task
