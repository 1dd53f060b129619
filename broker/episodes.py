"""The project's words as types. Everything else imports this module; of ours, it imports only `values`.

Whose fault decides masking. The policy's mistakes come back to it as an `Output` and are scored. Ours and the
environment's end the episode with a `Failure`, and a verdict with a failure is never a score.
"""

import bisect
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from operator import attrgetter
from typing import Any, NamedTuple, Self

from broker.parsing.values import name_key, same_name

DEFAULT_ADDRESS = "127.0.0.1:7400"
DEFAULT_JOB = "default"
DEFAULT_MAX_STEPS = 50
"""Calls of the model in one rollout."""

MIB = 1 << 20
MAX_BODY_BYTES = 64 * MIB
MAX_ARGUMENT_BYTES = 16 * MIB
MAX_OUTPUT_BYTES = 16 * MIB
MAX_NAME_LENGTH = 256
MAX_ID_LENGTH = 4096
MAX_TOOLS = 4096
MAX_REASON_LENGTH = 2000  # Gym's own limit on a failure's reason

HELD_OUT = ("validation", "valid", "val", "eval", "dev", "test")
"""The names of the splits that are not for training."""
EVERY_SPLIT = "all"
FAST_LANE = "the fast lane"
ALWAYS_MASKED = "always masked"
SAME_REWARD = "same reward"
RECEIPT = "broker_episode"
"""The field of a verify reply that holds its episode's id, or `NO_EPISODE`."""
_RECEIPT = re.compile(RECEIPT + r"\W+([0-9a-f]{32})")
NO_EPISODE = "none"
FORFEITED = b'{"failure_reason":"the model posted a verify of its own episode, and forfeits any reward above 0."}'
"""The `extra` of such a rollout's verdict."""
TEST_OUTPUT = "test_output"
"""The field of a verdict's `extra` that holds the end of what its tests printed."""
END_TURN = "end_turn"
GYM_RESEND_PAUSE = 0.5
"""Seconds that Gym's client waits before it sends a dropped request again."""
TEARDOWN_TIMEOUT = 60.0
"""Seconds that an episode has to close."""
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
    MODEL_ERROR = "episode_broker:model_error"
    BROKER_ERROR = "episode_broker:broker_error"


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an episode has no reward. `kind` is a `Kind`, or whatever a Gym server called it."""

    kind: str
    reason: str


CLOSED = Failure(Kind.CLOSED, "the episode was closed before it was scored.")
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

    @property
    def place(self) -> str:
        """As people write it. Empty for a row that names no task."""
        return f"{self.split}[{self.index}]" if self.split else ""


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
    toolsets: Mapping[str, Sequence[Tool]] = field(default_factory=dict)
    """Every tool of the tasks that name each of these toolsets. An export plays none of them."""
    own_timeout: float = 0.0
    """The most seconds that the source's own timers give a deploy, a call or scoring. The broker's start from there."""
    elsewhere: bool = False
    """Episodes take what the worker cannot measure, such as rented sandboxes, so slots do not follow its host."""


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


class WrittenCall(NamedTuple):
    """A call as a verify's transcript shows it."""

    tool: str
    arguments: bytes
    output: str | None
    """None if the rollout ended first."""


class Receipt(NamedTuple):
    """An episode's id in a tool's output. A model has no way to learn one, but to post a verify of its own."""

    episode: str
    is_verdict: bool
    """A refusal has a receipt too."""

    @classmethod
    def all_in(cls, output: str) -> list[Self]:
        return [cls(episode, "mask_sample" in output) for episode in _RECEIPT.findall(output)]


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

    @classmethod
    def masked(cls, kind: str, reason: str) -> Self:
        return cls(failure=Failure(kind, reason))


class Health(StrEnum):
    """Of a worker, as its broker sees it."""

    JOINING = auto()
    READY = auto()
    SILENT = auto()
    DRAINING = auto()
    GONE = auto()
    """Dismissed, refused or given up for lost. Its launcher ends it, if it has not ended."""


def running_mean(mean: float, value: float, count: int) -> float:
    """`count` includes `value`. Each is divided first, so that no finite rewards overflow."""
    return mean + (value / count - mean / count)


def hash_of_text(text: str) -> int:
    return zlib.crc32(text.encode())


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
        if wanted.digest and wanted.digest != task.digest:
            name = f'"{task.task_id}"' if task.task_id else task.place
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
            miss = f'the row has task_id "{wanted.task_id}", but {task.place} is "{task.task_id}"'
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
