"""Takes back the episodes that the last run left open, in their old order and on their old workers."""

import logging
import time

from broker.episodes import EpisodeFailed, Kind, Task
from broker.service.calls import recovered
from broker.service.conductor import Conductor
from broker.service.ledger import Phase
from broker.service.plays import Play, shown_in
from broker.service.roster import Roster
from broker.wire import broker_pb2 as pb
from broker.wire import codec

log = logging.getLogger(__name__)


def recover(conductor: Conductor, rosters: dict[str, Roster], worker_timeout: float) -> None:
    journal = conductor.journal
    episodes, whole_since = journal.open_episodes(), journal.whole_since()
    for episode_id, events in episodes.items():
        try:
            roster = _roster_for(events, rosters, whole_since)
        except EpisodeFailed as failed:
            conductor.verdicts.add(episode_id, pb.Verdict(failure=codec.encode_failure(failed.failure)))
        else:
            conductor.plays[episode_id] = _restore(conductor, roster, episode_id, events, worker_timeout)
    if episodes:
        log.info("took back %d of the %d episodes that were open", len(conductor.plays), len(episodes))


def _roster_for(events: list[pb.Event], rosters: dict[str, Roster], whole_since: float) -> Roster:
    seeded = events[0].seeded
    roster = rosters.get(seeded.seed.bundle)
    if roster is None or roster.served.fingerprint != seeded.fingerprint:
        raise EpisodeFailed(Kind.LOST, "the broker restarted without its bundle, or with another version of it.")
    if events[0].at < whole_since:
        raise EpisodeFailed(Kind.LOST, "the broker's host or its journal failed, so some of its calls may be missing.")
    if time.time() - events[-1].at > roster.table.queue_timeout + roster.table.idle_timeout:
        raise EpisodeFailed(Kind.EXPIRED, "it was left open by a broker that ended long ago.")
    return roster


def _restore(conductor: Conductor, roster: Roster, episode_id: str, events: list[pb.Event], timeout: float) -> Play:
    seeded = events[0].seeded
    seed, served = seeded.seed, roster.served
    last = next((event for event in reversed(events) if event.WhichOneof("kind") in ("placed", "requeued")), None)
    placed = (roster.enrol(last.placed.worker, timeout).worker, last.placed.slot) if last and last.placed.slot else None
    task = Task(seed.task.split, seed.task.index, seed.task.task_id, row=seed.task.row)
    episode = conductor.pool.restore(served.slots, episode_id, seed.job, task, placed, time.monotonic())
    play = Play(served, episode, shown_in(seed), seeded.replay, phase=Phase.DEPLOY if placed else Phase.QUEUE)
    for event in events:
        match event.WhichOneof("kind"):
            case "called":
                play.calls.add(recovered(event.called))
            case "answered":
                play.calls.records[event.answered.step - 1].digest = event.answered.digest
            case "assumed_resend":
                play.calls.assume(event.assumed_resend)
            case "requeued":
                play.replays += 1
    return play
