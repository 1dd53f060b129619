"""What advice needs to know of a bundle beyond its status: where its time goes, and what holds its queue back."""

from collections.abc import Container

from broker.core.bundles import Served
from broker.core.loop import EffectLoop
from broker.monitor.advice import Evidence, forsaken_after
from broker.monitor.queue_causes import QueueCauses, is_short_of_cpu, limit_of
from broker.play.phases import Phase, by_phase, no_time
from broker.play.play import Play


def evidence_of(
    loop: EffectLoop, served: Served, causes: QueueCauses, busy_hosts: Container[str], now: float
) -> Evidence:
    bundle = served.pooled
    placed = [slot.episode for slot in bundle.slots() if slot.episode]
    jobs = {episode.account.job for episode in placed}
    paces = {job.name: served.results.of_job(job.name).lately(now) for job in jobs}
    patience = {job.name: forsaken_after(paces[job.name], job.long_turn) for job in jobs}
    forsaken: dict[str, list[float]] = {}
    spent: list[list[float]] = []
    for episode in placed:
        silence = now - bundle.idle.since.get(episode, now)
        # With no queue and no pace to compare with, a long first turn is the likelier cause.
        if silence >= patience[episode.job] and (paces[episode.job] or bundle.waiting):
            forsaken.setdefault(episode.job, []).append(silence)
        else:
            spent.append(_spent(loop.episodes[episode.id].play, now))
    means = [sum(seconds) / len(spent) for seconds in zip(*spent, strict=True)] or no_time()
    is_held_up = limit_of(loop.pool, bundle, now) is not None
    if is_held_up:
        means[Phase.QUEUE] = max(means[Phase.QUEUE], now - bundle.waiting.since[bundle.waiting.oldest()])
    return Evidence(
        served.table,
        served.own_settings,
        ended=served.results.total.lately(now),
        open=by_phase(means),
        queue_cause=causes.longest(served, now),
        is_held_up=is_held_up,
        is_short_of_cpu=is_short_of_cpu(bundle, busy_hosts),
        forsaken=forsaken,
    )


def _spent(play: Play, now: float) -> list[float]:
    spent = play.stopwatch.read(now)
    if not play.has_been_used:
        spent[Phase.DEPLOY] = 0  # the model is on its first turn, so nobody has waited for the deploy
    return spent
