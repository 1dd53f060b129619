"""The tools that an episode offers, against those that its row shows the model.

Thousands of episodes have the same tools, so equal sets are shared.
"""

import functools
from typing import NamedTuple

from broker.episodes import EpisodeFailed, Kind, why_uncallable
from broker.wire import broker_pb2 as pb
from broker.wire import codec

Names = frozenset[str]


class Toolset(NamedTuple):
    json: bytes
    names: Names


@functools.lru_cache(maxsize=256)
def toolset(json: bytes) -> Toolset:
    try:
        return Toolset(json, frozenset(tool.name for tool in codec.decode_tools(json)))
    except (ValueError, TypeError):
        raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, "the worker sent a list of tools that cannot be read.") from None


def shown_in(message: pb.Seed | pb.Verify) -> Names | None:
    """None if the client does not know what the model is shown."""
    return _shared(frozenset(message.shown.names)) if message.HasField("shown") else None


def check_shown(offered: Names, shown: Names | None) -> None:
    """A model that cannot call a tool, or is not shown it, would be scored on a task that it cannot do.

    Only a row shows tools, so with `shown` the calls come by Gym's routes.
    """
    if problem := _uncallable(offered, by_gym=shown is not None):
        raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, problem)
    if shown is not None and not offered <= shown:
        missing = ", ".join(sorted(offered - shown))
        raise EpisodeFailed(
            Kind.BAD_ROW,
            f"the episode offers tools that the row does not show the model: {missing}. "
            "Export the rows again, with --play-all if they are fresh.",
        )


@functools.lru_cache(maxsize=256)
def _uncallable(names: Names, *, by_gym: bool) -> str:
    problems = (why_uncallable(name, by_gym=by_gym) for name in sorted(names))
    return next(filter(None, problems), "")


@functools.lru_cache(maxsize=256)
def _shared(names: Names) -> Names:
    return names
