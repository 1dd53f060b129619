import math
import sys
from collections import Counter

import pytest

from broker.episodes import Kind, Task
from broker.pool import pool as pool_module
from broker.pool.effects import Admit, Deploy, Mask, TearDown
from broker.pool.queue import Share
from broker.pool.state import SlotState
from tests.pool.rig import Rig


def test_a_closing_episode_still_holds_its_slot():
    rig = Rig()
    first, second = rig.seed(), rig.seed()
    slot = first.slot
    rig.pool.end(first, 0)
    assert second.slot is None
    rig.pool.closed(slot, 0)
    assert second.slot


def test_a_job_is_served_in_the_order_of_its_seeds():
    rig = Rig()
    episodes = [rig.seed() for _ in range(20)]
    for episode in episodes:
        assert [other for other in episodes if other.slot] == [episode]
        rig.finish(episode)


@pytest.mark.parametrize("slots", [1, 8, 64])
def test_a_second_jobs_first_episode_takes_the_next_free_slot(slots):
    rig = Rig(slots)
    rig.pool.configure(math.inf, {"big": Share(weight=10)})
    for _ in range(2000 + slots):
        rig.seed("big")
    rig.seed("small")
    assert rig.jobs_served(1) == ["small"]


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 8, 64])
def test_weights_of_three_to_one_give_three_to_one(slots):
    rig = Rig(slots)
    rig.pool.configure(math.inf, {"heavy": Share(weight=3)})
    for job in ("light", "heavy"):
        for _ in range(2000):
            rig.seed(job)
    served = Counter(rig.jobs_served(1000))
    assert served["heavy"] / served["light"] == pytest.approx(3, rel=0.1)


def test_a_job_with_long_episodes_does_not_take_more_than_its_share_of_slots():
    rig = Rig(8)
    quick = [rig.seed("quick") for _ in range(200)]
    slow = [rig.seed("slow") for _ in range(200)]
    for episode in quick[:150]:
        rig.finish(episode)
    assert sum(bool(episode.slot) for episode in slow) in (4, 5)


def test_a_jobs_cap_holds_across_bundles_and_leaves_the_rest_to_others():
    rig = Rig(4)
    other = rig.add_bundle("other", 4)
    rig.pool.configure(math.inf, {"capped": Share(cap=3)})
    capped = [rig.seed("capped", bundle=bundle) for bundle in (rig.bundle, other) * 4]
    free = [rig.seed("free") for _ in range(4)]
    assert sum(bool(episode.slot) for episode in capped) == 3
    assert sum(bool(episode.slot) for episode in free) == 2


def test_the_total_is_shared_between_bundles():
    rig = Rig(8)
    other = rig.add_bundle("other", 8)
    rig.pool.configure(4, {})
    first = [rig.seed() for _ in range(20)]
    second = [rig.seed(bundle=other) for _ in range(20)]
    for episode in first[:4]:
        rig.finish(episode)
    assert (rig.bundle.held, other.held) == (2, 2)
    assert second[0].slot


def test_deploys_on_a_host_are_capped_and_the_least_loaded_worker_is_chosen():
    rig = Rig(10, max_deploys=2)
    neighbour, remote = (rig.pool.add_worker(rig.bundle, name) for name in ("neighbour", "remote"))
    rig.pool.move_worker(remote, "far")
    neighbour.usable = remote.usable = True
    episodes = [rig.seed() for _ in range(10)]
    assert Counter(e.slot.worker.id for e in episodes if e.slot) == {"main": 1, "neighbour": 1, "remote": 2}
    rig.pool.deployed(episodes[0].slot, 0)
    assert rig.bundle.held == 5


def test_seeds_past_max_queue_are_held_until_there_is_room():
    rig = Rig(max_queue=2)
    episodes = [rig.seed() for _ in range(5)]
    assert [effect.episode for effect in rig.take(Admit)] == episodes[:3]
    rig.finish(episodes[0])
    assert [effect.episode for effect in rig.take(Admit)] == [episodes[3]]


def test_a_queue_at_its_hard_limit_masks_instead_of_growing(monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_WAITING", 3)
    rig = Rig()
    episodes = [rig.seed() for _ in range(6)]
    assert [effect.episode for effect in rig.take(Mask)] == episodes[4:]


def test_an_episode_set_aside_is_not_deployed_and_keeps_its_place():
    rig = Rig()
    first, gone, third, fourth = (rig.seed() for _ in range(4))
    rig.pool.set_aside(gone)
    rig.finish(first)
    assert third.slot and not gone.slot
    rig.pool.attend(gone, 0)
    rig.finish(third)
    assert gone.slot and not fourth.slot


def test_a_silent_queued_episode_is_set_aside_and_not_lost():
    rig = Rig()
    playing, silent = rig.seed(), rig.seed()
    rig.pool.deployed(playing.slot, 0)
    slot = playing.slot
    rig.wait(100)
    assert [(mask.episode, mask.failure.kind) for mask in rig.take(Mask)] == [(playing, Kind.EXPIRED)]
    rig.pool.closed(slot, rig.now)
    assert not silent.slot
    rig.pool.attend(silent, rig.now)
    assert silent.slot


def test_the_idle_clock_stops_during_a_call():
    rig = Rig(call_timeout=500)
    episode = rig.seed()
    rig.pool.deployed(episode.slot, 0)
    rig.pool.work(episode, 0)
    rig.wait(400)
    rig.pool.rest(episode, rig.now)
    rig.wait(99)
    assert not episode.ended
    rig.wait(1)
    assert episode.ended


def test_a_deploy_that_outlives_its_timeout_is_masked_and_torn_down():
    rig = Rig()
    slot = rig.seed().slot
    rig.wait(50)
    assert rig.take(Mask)[0].failure.kind == Kind.DEPLOY_FAILED
    assert rig.take(TearDown) == [TearDown(slot)]
    rig.pool.deployed(slot, rig.now)
    assert slot.state is SlotState.CLOSING


def test_a_full_source_keeps_the_episode_waiting_until_the_queue_timeout():
    rig = Rig(queue_timeout=5)
    episode = rig.seed()
    while not episode.ended:
        if slot := episode.slot:
            rig.pool.refused(slot, rig.now)
            rig.pool.closed(slot, rig.now)
            assert not episode.slot, "it must not be tried again at once"
        rig.wait(0.25)
    assert (rig.now, rig.take(Mask)[0].failure.kind) == (5, Kind.QUEUE_TIMEOUT)


def test_an_episode_that_claims_a_starting_spare_and_finds_the_source_full_waits():
    rig = Rig()
    rig.wait(5000)
    rig.pool.warm(rig.bundle, [Task("all", 0)], rig.now)
    episode = rig.seed()
    spare = episode.slot
    rig.pool.refused(spare, rig.now)
    rig.pool.closed(spare, rig.now)
    rig.wait(1)
    assert episode.slot and not episode.ended


def test_a_warm_episode_is_claimed_once():
    rig = Rig(4)
    [spare] = rig.warm(7)
    first, second = rig.seed(index=7), rig.seed(index=7)
    assert (first.slot, spare.state) == (spare, SlotState.ACTIVE)
    assert second.slot.state is SlotState.STARTING


def test_warm_episodes_give_way_to_demand_one_for_one():
    rig = Rig(3)
    spares = rig.warm(1, 2, 3)
    episode = rig.seed(index=9)
    assert rig.take(TearDown) == [TearDown(spares[-1])]
    rig.pool.closed(spares[-1], 0)
    assert episode.slot and not rig.take(TearDown)


def test_a_spare_that_gives_way_while_it_starts_lets_the_next_deploy_begin():
    rig = Rig(2, max_deploys=1)
    rig.pool.warm(rig.bundle, [Task("all", 1)], 0)
    first = rig.seed()
    rig.seed()
    assert first.slot


def test_warm_episodes_give_way_to_another_bundle_under_the_total():
    rig = Rig(2)
    other = rig.add_bundle("other", 2)
    rig.pool.configure(2, {})
    rig.warm(1, 2)
    episode = rig.seed(bundle=other)
    [evicted] = rig.take(TearDown)
    rig.pool.closed(evicted.slot, 0)
    assert episode.slot


def test_a_warm_episode_waits_for_the_queue_and_expires():
    rig = Rig()
    first, second = rig.seed(), rig.seed()
    rig.pool.warm(rig.bundle, [Task("all", 5)], 0)
    rig.finish(first)
    rig.finish(second)
    spare = rig.take(Deploy)[-1].slot
    assert spare.task.index == 5
    rig.pool.deployed(spare, 0)
    rig.wait(200)
    assert spare.state is SlotState.CLOSING


def test_an_event_runs_the_same_lines_whatever_the_length_of_the_queue():
    def lines_run(queued):
        rig, count = Rig(4, max_queue=100_000), 0
        episodes = [rig.seed(f"job{number % 2}") for number in range(queued)]

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            rig.finish(episodes[0])
            rig.pool.end(rig.seed("job0"), 0)
            rig.wait(1)
        finally:
            sys.settrace(None)
        return count

    assert lines_run(16_000) == lines_run(100)
