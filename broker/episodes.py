"""The project's words as types. Everything else imports this module; of ours, it imports only `values`.

Whose fault decides masking. The policy's mistakes come back to it as an `Output` and are scored. Ours and the
environment's end the episode with a `Failure`, and a verdict with a failure is never a score.
"""

import bisect
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from operator import attrgetter
from typing import Any, Self

from broker.values import as_name, as_whole_number, name_key, same_name, valid

DEFAULT_ADDRESS = "127.0.0.1:7400"
DEFAULT_JOB = "default"

MIB = 1 << 20
MAX_BODY_BYTES = 64 * MIB
MAX_ARGUMENT_BYTES = 16 * MIB
MAX_OUTPUT_BYTES = 16 * MIB
MAX_NAME_LENGTH = 256
MAX_ID_LENGTH = 4096
MAX_TOOLS = 4096
MAX_REASON_LENGTH = 2000  # Gym's own limit on a failure's reason

FAST_LANE = "the fast lane"
ALWAYS_MASKED = "always masked"
SAME_REWARD = "same reward"
RECEIPT = "broker_episode"
"""The field of a verify reply that holds its episode's id, or `NO_EPISODE`."""
NO_EPISODE = "none"
END_TURN = "end_turn"
GYM_ROUTES = frozenset({"verify", "seed_session", "close_session", "aggregate_metrics", "reverify_mode", "mcp"})
"""Gym posts a call to the path that is the tool's name, so it can call no tool with one of these."""
_SEGMENT = r"(?!\.\.?(?:/|\Z))[^/?#%\\\x00-\x1f\x7f\ud800-\udfff]+"
TOOL_NAME = re.compile(rf"(?=.{{1,{MAX_NAME_LENGTH}}}\Z)(?!ng-[^/]*/){_SEGMENT}(?:/{_SEGMENT})*")
"""A name that arrives unchanged as a URL's path. What is under `ng-rollout/` and the like is Gym's own."""

Texts = Mapping[str, str]
"""One event's part of its episode's transcript, under the names of the proto's `Texts`."""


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
NO_COOKIE = Failure(
    Kind.LOST,
    "the verify came without an episode's cookie. Keep the seed's cookie. "
    "To score recorded rollouts anew, serve the bundle with --replay, and the facade without --mcp.",
)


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
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})

    @classmethod
    def described_by(cls, spec: object) -> Self | None:
        """A function in the shape of the Responses API, of Chat Completions or of MCP. None for anything else."""
        if not isinstance(spec, Mapping):
            return None
        inner = spec.get("function")
        function = inner if isinstance(inner, Mapping) and inner.get("name") else spec
        name = function.get("name")
        if not isinstance(name, str):
            return None
        description = function.get("description") or ""
        parameters = function.get("parameters") or function.get("inputSchema") or function.get("input_schema")
        return cls(name, description, parameters) if parameters else cls(name, description)


def tools_in(params: Mapping[str, Any]) -> list[Tool]:
    """The functions that a row's `responses_create_params` show the model."""
    specs = params.get("tools")
    if not isinstance(specs, list):
        return []
    return [tool for tool in map(Tool.described_by, specs) if tool]


def why_uncallable(name: str, *, by_gym: bool) -> str:
    """The cause and the fix, or "" if a tool with this name can be called."""
    if not TOOL_NAME.fullmatch(name):
        return (
            f'the tool "{name[:MAX_NAME_LENGTH]}" cannot be called, since its name would not survive as a URL\'s path. '
            f"Rename it with at most {MAX_NAME_LENGTH} letters, digits, dots, _ and -."
        )
    if by_gym and name in GYM_ROUTES:
        return f'the tool "{name}" cannot be called, since it has the name of one of Gym\'s routes. Rename it.'
    return ""


@dataclass(frozen=True, slots=True)
class Task:
    """One problem."""

    split: str
    index: int
    task_id: str = ""
    prompt: str = ""
    system_prompt: str = ""
    toolset: str = ""
    """Tasks that name the same toolset offer the same tools. An export plays only one of them."""
    turns: int = 0
    """How many turns an episode has, or 0 if the source cannot know."""
    row: bytes = b""
    """The row as JSON. Only a source whose catalog sets `whole_rows` is given it."""
    lane: str = ""
    """Set only by the AgentEnv source, for `check`: `FAST_LANE`, or why the task takes the episode API."""
    digest: str = ""
    """Changes when the task's definition does. A source may give any text, and its worker makes the digest of that."""

    @classmethod
    def named_by(cls, row: Mapping[str, Any], whole: bytes = b"") -> Self:
        """A row that names no task gives one without a split, which only a source of whole rows will take."""
        split = as_name(row.get("split"))
        index = as_whole_number(row.get("index"))
        if not split or index is None:
            return cls("", 0, row=whole)
        return cls(split, index, _name_in(row, "task_id"), row=whole, digest=_name_in(row, "task_digest"))


def _name_in(row: Mapping[str, Any], key: str) -> str:
    """A value that is no name must match no task, where an empty one would match any."""
    name = as_name(row.get(key))
    return str(row[key]) if name is None else name


@dataclass(frozen=True, slots=True)
class Catalog:
    """What a source serves."""

    tasks: Sequence[Task] = ()
    """Every task of every split. No two of a split have the same index."""
    whole_rows: bool = False
    """Each row is its own task, and rows and verify requests reach the source whole.

    It lists no tasks, unless it is an OpenEnv server with some that have no prompts, for an export to write rows of.
    """
    any_tool: bool = False
    """Episodes cannot list their tools, so every call reaches them and rows are not checked against them."""
    heavy: bool = False
    """A deploy keeps a core busy, so few should run at once on one host."""
    components: Sequence[str] = ()
    """The names in its verdicts' `components`, so that even the first masked episode can list them."""
    originals: Mapping[tuple[str, int], Task] = field(default_factory=dict, repr=False, compare=False)
    """Set by the worker, not by the source: by split and index, the source's own form of each task."""
    in_groups: bool = False
    """Scoring waits for the rest of the episode's group, so an episode that is being scored takes up no slot."""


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
    version: str = ""
    """The version of the bundle that the episode was played on. The broker sets it, not the source."""
    omitted: tuple[str, ...] = ()
    """Set only by the Gym source: fields of the verify request that its server left out of the reply."""
    reply_hash: int | None = field(default=None, repr=False, compare=False)
    """Set by the broker: `hash_of_reply` of the model's last reply, as it was scored."""

    @classmethod
    def masked(cls, kind: str, reason: str) -> Self:
        return cls(failure=Failure(kind, reason))


def hash_of_reply(reply: str) -> int:
    return zlib.crc32(valid(reply).encode())


def choose_bundle(name: str, served: Collection[str]) -> str:
    """An empty name means the only bundle."""
    if name in served:
        return name
    if not name and len(served) == 1:
        return next(iter(served))
    problem = f'has no bundle "{name}"' if name else "serves several bundles, so name one with --bundle"
    raise BrokerError(f"the broker {problem}. It has: {', '.join(served)}.")


_INDEX = attrgetter("index")


class TaskIndex:
    """A catalog's tasks, found by what a row says of them.

    A row names its task by its id, within its split, and its index only says where to look first. A task that has left
    the split is not looked for in another, which may be held out. An empty id or digest is not checked.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.splits: dict[str, list[Task]] = {}
        for task in sorted(catalog.tasks, key=_INDEX):
            self.splits.setdefault(task.split, []).append(task)
        self._by_id: dict[str, dict[object, Task | None]] = {}
        """For each split in which a row has missed its task. None stands for several tasks."""

    def split(self, name: str) -> list[Task]:
        if name in self.splits:
            return self.splits[name]
        alike = [tasks for split, tasks in self.splits.items() if same_name(name, split)]
        if len(alike) != 1:
            listed = ", ".join(self.splits) or "none"
            raise EpisodeFailed(Kind.BAD_ROW, f'the bundle has no split "{name}". It has: {listed}.')
        return alike[0]

    def find(self, wanted: Task) -> Task:
        """The task that `wanted` names, in a worker as its source gave it."""
        if self.catalog.whole_rows:
            return wanted
        if not wanted.split:
            raise EpisodeFailed(
                Kind.BAD_ROW, "the row needs a split and an index. Write rows with `gym-facade export`."
            )
        task = self._locate(wanted)
        if wanted.digest and not task.digest:
            # The catalog came from a worker that knows no digests, so the check is left to the one that plays.
            return replace(task, digest=wanted.digest)
        if wanted.digest and wanted.digest != task.digest:
            name = f'"{task.task_id}"' if task.task_id else f"{task.split}[{task.index}]"
            raise EpisodeFailed(
                Kind.BAD_ROW, f"task {name} has changed since the row was exported. Export the rows again."
            )
        return self.catalog.originals.get((task.split, task.index), task)

    def _locate(self, wanted: Task) -> Task:
        tasks = self.split(wanted.split)
        place = bisect.bisect_left(tasks, wanted.index, key=_INDEX)
        if place < len(tasks) and tasks[place].index == wanted.index:
            task = tasks[place]
            if not wanted.task_id or same_name(wanted.task_id, task.task_id):
                return task
            miss = f'the row has task_id "{wanted.task_id}", but {task.split}[{task.index}] is "{task.task_id}"'
        else:
            miss = f'split "{wanted.split}" has no index {wanted.index}. It has {_span(tasks)}'
        if not wanted.task_id:
            raise EpisodeFailed(Kind.BAD_ROW, f"{miss}.")

        by_id = self._ids_of(tasks)
        key = name_key(wanted.task_id)
        if moved := by_id.get(key):
            return moved
        how_many = "Several tasks of the split have" if key in by_id else "No task of the split has"
        raise EpisodeFailed(Kind.BAD_ROW, f'{miss}. {how_many} the id "{wanted.task_id}". Export the rows again.')

    def _ids_of(self, tasks: list[Task]) -> dict[object, Task | None]:
        split = tasks[0].split
        if split not in self._by_id:
            by_id = self._by_id[split] = {}
            for task in tasks:
                key = name_key(task.task_id)
                by_id[key] = None if key in by_id else task
        return self._by_id[split]


def _span(tasks: list[Task]) -> str:
    first = tasks[0].index
    last = tasks[-1].index
    gaps = ", with gaps" if last - first >= len(tasks) else ""
    return f"{first} to {last}{gaps}"
