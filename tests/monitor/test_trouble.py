"""Whatever costs episodes is said first, with its time, and for as long as it lasts."""

import time

import pytest

from broker.core.incidents import KEPT_OF_A_KIND, LATELY
from broker.core.interfaces import MISSED_WHEN_SILENT
from broker.episodes import Kind
from broker.monitor import metrics
from broker.wire import broker_pb2 as pb
from tests.core.model.world import ready_world
from tests.monitor.scenes import NOON, bundle_of, many_bundles, mask, printed, score, seeded, status_of, wait
from tests.monitor.watching import Scrape


def scraped(world):
    return Scrape(metrics.render(status_of(world)).decode())


def clock(world):
    return time.strftime("%H:%M:%S %Z", time.localtime(NOON + world.now))


def test_when_every_verifier_raises_the_masks_and_their_reason_come_first():
    world = ready_world()
    score(world, 1, thinking=20)
    assert printed(world).startswith("main is healthy") and "The pool keeps up" in printed(world)
    *_, last = mask(world, 7, thinking=20)
    assert printed(world).splitlines()[1:4] == [
        "Masked: 7 of the last 7 episodes (100%), the first 0s ago. The latest was verifier_error, 0s ago.",
        "KeyError: 'total'",
        f"episode-broker episodes {last.id}",
    ]
    assert (bundle_of(world).condition, bundle_of(world).advice) == ("failing", "")


def test_a_long_good_run_does_not_hide_that_everything_fails_now():
    world = ready_world(capacity=500)
    for _ in range(12):
        score(world, 500)
    for _ in range(6):
        mask(world, 20, thinking=5)
    wait(world, 3)
    assert printed(world).splitlines()[1] == (
        "Masked: 100 of the last 100 episodes (100%), and 120 of 120 (100%) in the last 28s. "
        "The latest was verifier_error, 3s ago."
    )
    assert bundle_of(world).condition == "failing"

    score(world, 120)
    assert "Masked: 0 of the last 100 episodes (0%), and 120 of 240 (50%) in the last 28s" in printed(world)
    assert bundle_of(world).condition == "troubled"
    world.pass_time(LATELY)
    assert bundle_of(world).condition == "healthy"
    assert "job: 120 verifier_error (2%), the latest 5m ago" in printed(world)


def test_a_slow_bundle_is_failing_long_before_a_hundred_have_been_masked():
    world = ready_world(capacity=200)
    score(world, 200)
    for _ in range(5):
        mask(world, 1, thinking=5)
    assert "Masked: 5 of the last 5 episodes (100%), the first 20s ago." in printed(world)
    assert bundle_of(world).condition == "failing"


def test_time_alone_does_not_make_a_failing_bundle_healthy():
    world = ready_world()
    mask(world, 8)
    world.pass_time(3 * 3600)
    assert bundle_of(world).condition == "troubled"
    assert "Masked: 8 of the last 8 episodes (100%). The latest was verifier_error, 3h ago." in printed(world)


def test_a_rare_mask_is_shown_and_is_no_trouble_and_neither_is_a_cancelled_episode():
    world = ready_world(capacity=100)
    score(world, 100)
    mask(world, 1)
    for rollout in seeded(world, 100):
        rollout.close()
    world.settle()
    assert bundle_of(world).condition == "healthy"
    assert "Masked: 1 of the last 100 episodes (1%). The latest was verifier_error" in printed(world)
    assert "job: 100 cancelled" in printed(world)


def test_a_small_job_that_fails_is_not_hidden_by_a_large_one():
    world = ready_world(capacity=500)
    mask(world, 4, job="eval")
    score(world, 500, job="train")
    assert bundle_of(world).condition == "troubled"
    assert 'Masked in job "eval": 4 of the last 4 episodes (100%)' in printed(world)


def test_a_job_is_not_named_for_a_fault_that_all_share():
    world = ready_world()
    for job, scored in (("eval", 3), ("train", 4)):
        mask(world, 3, job=job)
        score(world, scored, job=job)
    assert "Masked: 6 of the last 13 episodes (46%)" in printed(world)


def test_masks_come_before_advice_on_speed():
    world = ready_world(capacity=4)
    score(world, 4)
    mask(world, 1)
    seeded(world, 8)
    wait(world, 3)
    assert 0 < printed(world).index("Masked: 1 of the last 5") < printed(world).index("Too few slots")


@pytest.mark.parametrize("count", [10, 100])
def test_the_failing_bundle_is_ranked_first_and_its_reason_is_on_the_same_screen(count):
    world, last = many_bundles(count, failing="bundle-7")
    lines = printed(world).splitlines()
    assert lines[0] == f"{count} bundles: 1 failing, {count - 1} healthy"
    assert lines[2:4] == ["bundle-7 failing 0/8 0 0 100%", "bundle-0 healthy 0/8 0 1 0%"]
    assert f"episode-broker episodes {last.id}" in lines and len(lines) < 30
    assert "Slots and queue" not in lines and printed(world, "bundle-3").count("Slots and queue") == 1


def test_a_lost_worker_and_all_its_replays_are_a_line_each_with_their_time():
    world = ready_world(capacity=2000, replay=True)
    rollouts = seeded(world, 2000, [1])
    [worker] = world.workers
    world.kill_worker(worker)
    lost_at = clock(world)
    world.add_worker()
    assert "2,000 episodes replayed" in printed(world) and rollouts[-1].id not in str(status_of(world))
    world.play(*rollouts)
    wait(world, 30)
    text = printed(world)
    assert "Lost 1 worker, 30s ago, and replayed 2,000 episodes, 30s ago." in text
    assert f"{lost_at} main: 1 worker lost, 30s ago\n{worker.name}, with 2,000 episodes: it was killed." in text
    assert f"{lost_at} main: 2,000 episodes replayed, 30s ago\nepisode-broker episodes {rollouts[-1].id}" in text
    assert (len(status_of(world).incidents), bundle_of(world).condition) == (3, "troubled")
    world.pass_time(LATELY)
    assert bundle_of(world).condition == "healthy" and "2,000 episodes replayed, 5m ago" in printed(world)


def test_incidents_are_bounded_and_a_flood_of_one_kind_leaves_the_others():
    world = ready_world()
    world.event(world.core.reloaded, "capacity 8 -> 9")
    for _ in range(3 * KEPT_OF_A_KIND):
        world.kill_worker(world.workers[0])
        world.add_worker()
        world.settle()
        world.pass_time(60)
    kinds = [incident.kind for incident in status_of(world).incidents]
    assert kinds == ["worker_lost"] * KEPT_OF_A_KIND + ["reloaded", "started"]
    assert "The broker started" in printed(world)


def test_a_restart_is_listed_and_what_it_masks_is_counted():
    world = ready_world(bundles=("main", "edited", "removed"))
    for bundle, count in (("main", 1), ("edited", 2), ("removed", 3)):
        seeded(world, count, bundle=bundle)
    world.recorded["edited"] = [world.version("edited", 1)]
    del world.tables["removed"]
    world.restart_broker()
    text = printed(world)
    assert f"{clock(world)} The broker restarted, 0s ago\ntook back 1 of the 6 episodes that were open" in text
    assert text.startswith("Masked outside any bundle: 3 episodes") and "edited is failing" in text
    assert scraped(world)("episode_broker_masked_total", bundle="edited", kind=Kind.LOST) == 2
    assert scraped(world)("episode_broker_stray_masked_total", kind=Kind.LOST) == 3


def test_rollouts_that_name_no_bundle_are_counted_without_a_series_for_each_name():
    world = ready_world()
    before = len(scraped(world).samples)
    for number in range(50):
        score(world, 1, bundle=f"typo-{number}", job=f"job-{number}")
    assert printed(world).splitlines()[:2] == [
        f"Masked outside any bundle: 50 episodes in the last 0s. The latest was {Kind.BAD_ROW}, 0s ago.",
        'the broker has no bundle "typo-49". It has: main.',
    ]
    assert scraped(world)("episode_broker_stray_masked_total") == 50
    assert len(scraped(world).samples) == before
    world.pass_time(LATELY)
    assert printed(world).startswith(f"(no bundle): 50 {Kind.BAD_ROW} (100%), the latest 5m ago")


def test_a_frozen_worker_is_named_and_its_wait_is_not_blamed_on_the_tools():
    world = ready_world(workers=2)
    rollouts = seeded(world, 4, [1])
    world.step(*rollouts, working=False)
    wait(world, 5, working=False)
    assert bundle_of(world).advice.startswith("Slow tools")
    frozen = world.workers[1]
    frozen.wire.missed = MISSED_WHEN_SILENT + 2
    wait(world, 1, working=False)
    assert f"Worker {frozen.name} (pid {frozen.pid} on an unknown host) has been silent for 5.0s" in printed(world)
    assert (bundle_of(world).condition, bundle_of(world).advice) == ("troubled", "")

    frozen.wire.missed = 0
    wait(world, 1)
    world.play(*rollouts)
    assert (bundle_of(world).condition, bundle_of(world).advice) == ("healthy", "")
    assert "main: 1 worker fell silent" in printed(world)


def test_a_probe_is_not_counted_however_it_ends_and_the_journal_says_that_it_is_one():
    world = ready_world()
    probes = [world.rollout(job="export", index=index) for index in (0, 1, 2, 99)]
    for probe in probes:
        probe.seed.probe = True
    closed, scored, restored, _ = probes
    world.step(*probes)
    closed.close()
    world.play(scored)
    assert not bundle_of(world).usage.masked and not bundle_of(world).usage.scored
    world.restart_broker()
    world.play(restored)
    assert (list(bundle_of(world).jobs), bundle_of(world).usage.scored, restored.masked) == ([], 0, "")
    events = [pb.Event.FromString(stored) for _, stored, _ in world.journal.entries]
    assert [event.seeded.seed.probe for event in events if event.HasField("seeded")] == [True] * 4


def fail_deploys(world, seconds, indexes):
    for _ in range(2 * seconds):
        world.pass_time(0.5)
        world.settle(working=False)
        for worker in world.workers:
            for slot in list(worker.busy):
                deployment = worker.deployments[slot]
                is_broken = deployment.doing.HasField("start") and deployment.index in indexes
                worker.finish(slot, Kind.DEPLOY_FAILED if is_broken else None)
        world.settle(working=False)


@pytest.mark.parametrize("ending", ["it is mended", "its episodes are masked"])
def test_a_task_whose_deploys_fail_is_named_while_that_lasts_and_its_bundle_can_start(ending):
    world = ready_world()
    score(world, 8, index=0)
    world.step(world.rollout(index=2), working=False)
    fail_deploys(world, 10, {2})
    assert 'Task "all[2]" cannot start: its deploys have been failing for 10s.\nit broke.' in printed(world)
    assert (bundle_of(world).condition, bundle_of(world).failing, bundle_of(world).advice) == ("troubled", "", "")
    assert scraped(world)("episode_broker_failing_tasks") == 1
    fail_deploys(world, 30, set() if ending == "it is mended" else {2})
    assert "cannot start" not in printed(world)
    assert bool(bundle_of(world).usage.masked) == (ending == "its episodes are masked")


def test_slots_that_are_lent_to_a_group_are_not_in_use():
    world = ready_world(source="gym+http://server:8000", in_groups=True, capacity=8)
    rollouts = [world.rollout() for _ in range(128)]
    for _ in ("seed", "verify"):
        world.step(*rollouts, working=False)
    [worker] = world.workers
    while starting := [slot for slot in worker.busy if worker.deployments[slot].doing.HasField("start")]:
        for slot in starting:
            worker.finish(slot)
        world.settle(working=False)
    assert "0 of 8 slots in use, 128 waiting for their groups" in printed(world)
    assert (scraped(world)("episode_broker_slots"), scraped(world)("episode_broker_lent_slots")) == (0, 128)
    assert status_of(world).workers[0].held == 0
    for slot in list(worker.busy):
        worker.finish(slot)
    world.settle(working=False)
    assert "8 of 8 slots in use, 120 more finishing" in printed(world)


def test_a_bundle_without_workers_is_in_trouble_only_once_an_episode_waits():
    world = ready_world(workers=0)
    assert bundle_of(world).condition == "idle"
    seeded(world, 1)
    assert printed(world).count("No worker is ready. Start one with `episode-broker worker`.") == 1
    assert bundle_of(world).condition == "failing"
