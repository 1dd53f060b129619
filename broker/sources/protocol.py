"""What a source must do. A source runs on a worker's event loop, and plays many episodes at once.

The worker runs one operation of an episode at a time, and calls `Episode.close` exactly once for every episode that
`Source.start` returned. Any operation may be cancelled. An exception other than those named here masks the episode.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from broker.episodes import Answer, BrokerError, Catalog, Output, Task, Tool, Verdict
from broker.parsing import exact_json


class ServerDown(BrokerError):
    """A source cannot be opened because its server does not answer, which may pass."""


class SourceFull(Exception):
    """Raised by `Source.start` when there is no room just now. The episode waits its turn."""


class BadArguments(Exception):
    """Raised by `Episode.call` for the policy's mistake. The message goes to the model, and the episode goes on."""


class Episode(ABC):
    """One play of a task. Raise `EpisodeFailed` to mask it; with `Kind.LOST`, replay may rescue it."""

    tools: Sequence[Tool] = ()
    """What the model may call now. Assign a new sequence when a turn changes them."""

    @abstractmethod
    async def call(self, tool: str, arguments: bytes) -> Output:
        """Runs one of `tools`. The arguments are as the model wrote them, and the output never holds a reward."""

    @abstractmethod
    async def score(self, answer: Answer) -> Verdict:
        """Ends the turns left open, the first with the model's last reply and the others empty, and scores."""

    async def close(self) -> None:  # noqa: B027
        """Releases everything that the episode holds, scored or not."""


Begun = TypeVar("Begun", bound=Episode)


async def begun(episode: Begun, beginning: Awaitable[None]) -> Begun:
    """For `Source.start`: closes the episode if its beginning fails or is cancelled."""
    try:
        await beginning
    except BaseException:
        await episode.close()
        raise
    return episode


class Source(ABC):
    @abstractmethod
    async def open(self) -> Catalog:
        """Gets ready to play. Raises `BrokerError` for what the user must fix."""

    @abstractmethod
    async def start(self, task: Task) -> Episode:
        """Deploys an episode. If it fails or is cancelled, it first releases what it took.

        `task` is the object that the catalog listed, whatever types its fields have.
        A server that cannot be reached is `EpisodeFailed` with `Kind.LOST`.
        """

    async def close(self) -> None:  # noqa: B027
        """Releases what `open` took, after every episode has closed."""


@runtime_checkable
class Aggregating(Protocol):
    """A source with statistics of its own. Only a Gym server is asked for them."""

    async def aggregate_metrics(self, request: bytes) -> Output:
        """A failure is an output too, with an HTTP status."""


@runtime_checkable
class Sandboxed(Protocol):
    """A source that may play in sandboxes of ours. It is open when it is asked."""

    def sandbox_usage(self) -> Mapping[str, int]:
        """The fields of the proto's `SandboxUsage`, or none."""

    async def share_images(self) -> None:
        """Builds every image, and leaves it where other hosts find it, so that they need no network."""


def parse_arguments(arguments: bytes) -> dict[str, Any]:
    """A call's arguments as an object. An empty body or `null` means none, and integers of any size are exact."""
    try:
        parsed = exact_json.loads(arguments.strip() or b"null")
    except ValueError as error:
        raise BadArguments(f"The arguments are not valid JSON: {error}") from None
    if parsed is None:
        return {}
    if not isinstance(parsed, dict):
        raise BadArguments("The arguments must be a JSON object.")
    return parsed
