"""The verdicts of ended episodes, so that a repeated verify answers the same. The journal has the older ones."""

from collections import OrderedDict

from broker.episodes import MIB
from broker.journal.writer import Journal
from broker.wire import broker_pb2 as pb

_MAX_KEPT = 16384
_MAX_KEPT_BYTES = 256 * MIB


class Verdicts:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._unclosed: set[str] = set()
        self._bytes = 0

    def add(self, episode: str, verdict: pb.Verdict) -> int:
        """Returns the journal's ticket."""
        self._kept[episode] = stored = verdict.SerializeToString()
        self._unclosed.add(episode)
        self._bytes += len(stored)
        while len(self._kept) > _MAX_KEPT or self._bytes > _MAX_KEPT_BYTES:
            oldest, stored = self._kept.popitem(last=False)
            self._unclosed.discard(oldest)
            self._bytes -= len(stored)
        return self._journal.append(episode, pb.Event(ended=verdict))

    def get(self, episode: str, *, recent_only: bool = False) -> pb.Verdict | None:
        if (stored := self._kept.get(episode)) is not None:
            return pb.Verdict.FromString(stored)
        return None if recent_only else self._journal.verdict(episode)

    def close(self, episode: str) -> None:
        self._unclosed.discard(episode)

    def is_closed(self, episode: str) -> bool:
        """Whether an ended episode has also been closed by its client. An old one counts as closed."""
        return episode not in self._unclosed
