"""Takes back the episodes that the last run left open, in their old order and on their old versions and workers."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.core.bundles import Served
from broker.core.incidents import IncidentKind
from broker.core.loop import EffectLoop
from broker.core.workers import BundleWorkers
from broker.episodes import Failure, Kind
from broker.play.play import Play
from broker.wire import broker_pb2 as pb
from broker.wire import codec

log = logging.getLogger(__name__)


class LastRun(NamedTuple):
    """What the journal holds of it. Times are Unix times, as the journal's are."""

    open_episodes: Mapping[str, list[pb.Event]]
    whole_since: float
    """No entry since then can be missing."""
    read_at: float

    @property
    def silence(self) -> float:
        """Seconds since anything happened to an open episode."""
        return self.read_at - max((entries[-1].at for entries in self.open_episodes.values()), default=self.read_at)


def recover(loop: EffectLoop, versions: Sequence[BundleWorkers], last_run: LastRun) -> None:
    for episode_id, entries in last_run.open_episodes.items():
        workers = _version_of(entries[0].seeded, versions)
        if failure := _obstacle(entries, workers, last_run):
            verdict = codec.masked(failure, workers.served.components if workers else ())
            verdict.version = entries[0].seeded.version
            loop.end_unopened(episode_id, verdict)
            seed = entries[0].seeded.seed
            loop.count_unopened(episode_id, seed, _any_version_of(seed.bundle, versions), verdict)
        elif workers:
            _restore(loop, workers, episode_id, entries)
    outcome = ""
    if last_run.open_episodes:
        outcome = f"took back {len(loop.episodes)} of the {len(last_run.open_episodes)} episodes that were open"
        log.info("%s", outcome)
    loop.incidents.note(IncidentKind.STARTED, loop.now, detail=outcome)


def _any_version_of(bundle: str, versions: Sequence[BundleWorkers]) -> Served | None:
    return next((workers.served for workers in versions if workers.served.name == bundle), None)


def _version_of(seeded: pb.Seeded, versions: Sequence[BundleWorkers]) -> BundleWorkers | None:
    """An entry from before there were versions has only a fingerprint."""
    for workers in versions:
        version = workers.served.version
        matches = version.name == seeded.version if seeded.version else version.fingerprint == seeded.fingerprint
        if matches and workers.served.name == seeded.seed.bundle:
            return workers
    return None


def _obstacle(entries: list[pb.Event], workers: BundleWorkers | None, last_run: LastRun) -> Failure | None:
    if workers is None:
        return Failure(Kind.LOST, "the broker restarted without its bundle, or without the files of its version.")
    if entries[0].at < last_run.whole_since:
        return Failure(Kind.LOST, "the broker's host or its journal failed, so some of its calls may be missing.")
    table = workers.served.table
    if last_run.read_at - entries[-1].at > table.queue_timeout + table.idle_timeout:
        return Failure(Kind.EXPIRED, "it was left open by a broker that ended long ago.")
    return None


def _restore(loop: EffectLoop, workers: BundleWorkers, episode_id: str, entries: list[pb.Event]) -> None:
    served = workers.served
    seed = entries[0].seeded.seed
    placed = _last_place(entries)
    slot = (workers.inherit(placed.worker), placed.slot) if placed else None
    task = codec.decode_reference(seed.task)
    pooled = loop.pool.restore(served.pooled, episode_id, seed.job, task, slot, loop.now, codec.decode_attempt(seed))
    play = Play.restored(entries, served, loop.clients, loop.now, placed=placed is not None)
    loop.open(served, pooled, play, is_probe=seed.probe)


def _last_place(entries: list[pb.Event]) -> pb.Placed | None:
    for entry in reversed(entries):
        if entry.HasField("requeued"):
            return None
        if entry.HasField("placed"):
            return entry.placed
    return None
