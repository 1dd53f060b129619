"""The verdicts of ended episodes, so that a repeated verify answers the same. The journal has the older ones."""

import logging
from collections import OrderedDict

from broker.core.interfaces import JournalWriter
from broker.episodes import MIB, Kind
from broker.wire import broker_pb2 as pb

_MAX_KEPT = 16384
_MAX_KEPT_BYTES = 256 * MIB
_LOG_INTERVAL = 10.0
_KINDS = frozenset(Kind)

log = logging.getLogger(__name__)


class Verdicts:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._unclosed: set[str] = set()
        self._bytes = 0

    def keep(self, episode: str, verdict: pb.Verdict, *, closed: bool = False) -> None:
        stored = verdict.SerializeToString()
        self._kept[episode] = stored
        self._bytes += len(stored)
        if not closed:
            self._unclosed.add(episode)
        while len(self._kept) > _MAX_KEPT or self._bytes > _MAX_KEPT_BYTES:
            oldest, stored = self._kept.popitem(last=False)
            self._unclosed.discard(oldest)
            self._bytes -= len(stored)

    def get(self, episode: str, *, recent_only: bool = False) -> pb.Verdict | None:
        stored = self._kept.get(episode)
        if stored is not None:
            return pb.Verdict.FromString(stored)
        return None if recent_only else self._journal.verdict(episode)

    def close(self, episode: str) -> None:
        self._unclosed.discard(episode)

    def is_closed(self, episode: str) -> bool:
        """Whether an ended episode has also been closed by its client. An old one counts as closed."""
        return episode not in self._unclosed


class MaskLog:
    """One fault masks thousands, so each kind is a warning only now and then. The journal has them all."""

    def __init__(self) -> None:
        self._warned_at: dict[str, float] = {}

    def note(self, failure: pb.Failure, episode: str, bundle: str, job: str, now: float) -> None:
        kind = failure.kind if failure.kind in _KINDS else "other"
        level = logging.DEBUG
        if kind != Kind.CLOSED and now - self._warned_at.get(kind, -_LOG_INTERVAL) >= _LOG_INTERVAL:
            level = logging.WARNING
            self._warned_at[kind] = now
        subjects = {"episode": episode, "bundle": bundle, "job": job}
        log.log(level, "masked (%s): %s", failure.kind, failure.reason, extra=subjects)
