"""Several versions of one bundle. The model's rewards differ by version, and each rollout checks its own."""

from collections import Counter

from broker.episodes import Kind
from broker.wire import broker_pb2 as pb
from tests.core.model.world import World, ready_world


def seeded(world, count, **options):
    rollouts = [world.rollout([1], **options) for _ in range(count)]
    world.step(*rollouts)
    return rollouts


def roll_out(world, edition=1):
    """With a worker for the new version. Returns the names of the old one and the new."""
    old = world.core.bundles["main"].version_name
    new = world.reload(edition)
    world.add_worker()
    world.settle()
    return old, new


def versions(rollouts):
    assert not any(each.masked for each in rollouts)
    return {each.verdict.version for each in rollouts}


def playing(world, rollouts):
    return [each for each in rollouts if not each.verdict and world.core.loop.episodes[each.id].pooled.slot]


def test_playing_queued_and_replayed_episodes_end_on_their_version_which_then_goes():
    world = ready_world(capacity=2, replay=True)
    before = seeded(world, 4)
    world.step(before[0])
    old, new = roll_out(world)
    after = seeded(world, 2)
    world.kill_worker(world.workers[0])
    world.add_worker(version=old)
    [status] = world.monitor.status(world.now).bundles
    assert (status.version, status.earlier_versions) == (new, {old: 4})

    world.play(*before, *after)
    world.pass_time(0)
    world.settle()
    assert (versions(before), versions(after)) == ({old}, {new})
    assert [worker.version for worker in world.workers] == [new]
    assert world.monitor.status(world.now).bundles[0].usage.scored == 6


def test_the_versions_share_one_capacity_and_a_jobs_oldest_seed_goes_first():
    world = ready_world(capacity=3)
    rollouts = seeded(world, 5)
    roll_out(world, 1)
    rollouts += seeded(world, 5)
    world.reload(0)
    rollouts += seeded(world, 5)
    [status] = world.monitor.status(world.now).bundles
    assert (status.capacity, status.usage.slots["active"], status.jobs[0].usage.queued) == (3, 3, 12)
    for turn, rollout in enumerate(rollouts):
        assert playing(world, rollouts) == rollouts[turn : turn + 3]
        world.play(rollout)


def test_a_job_on_the_new_version_gets_its_share_beside_a_long_queue_on_the_old():
    world = ready_world(capacity=4)
    rollouts = seeded(world, 30, job="early")
    roll_out(world)
    rollouts += seeded(world, 30, job="early") + seeded(world, 30, job="late")
    for turn in range(20):
        world.play(playing(world, rollouts)[turn % 4])
    assert Counter(each.seed.job for each in playing(world, rollouts)) == {"early": 2, "late": 2}


def test_a_source_that_is_full_gives_its_next_place_to_the_old_versions_seed():
    def full(_):
        return "full" if any(each.started for worker in world.workers for each in worker.deployments.values()) else None

    world = ready_world(workers=0)
    [before] = seeded(world, 1)
    old, _ = roll_out(world)
    after = [world.rollout() for _ in range(3)]
    world.step(*after, trouble=full)
    world.add_worker(version=old)
    world.settle(trouble=full)
    world.step(after[0], trouble=full)
    assert playing(world, [before, *after]) == [before]


def test_a_warm_episode_of_the_new_version_gives_way_to_a_replay_on_the_old():
    world = ready_world(capacity=1, replay=True)
    [rollout] = seeded(world, 1)
    old, _ = roll_out(world)
    world.event(world.core.warm, pb.WarmRequest(split="all", copies=1))
    world.kill_worker(world.workers[0])
    world.add_worker(version=old)
    world.play(rollout)
    assert versions([rollout]) == {old}


def test_a_version_on_trial_gets_no_episode_and_its_refusal_masks_none():
    world = ready_world()
    old = world.core.bundles["main"].version_name
    trial = world.try_out(1)
    world.add_worker(version=trial.served.version_name)
    rollouts = seeded(world, 2)
    world.event(world.core.reject, [trial])
    world.play(*rollouts)
    assert versions(rollouts) == {old}
    assert [worker.version for worker in world.workers] == [old]


def test_a_restart_takes_back_the_episodes_of_every_version_on_their_workers():
    world = ready_world(capacity=3)
    before = seeded(world, 2)
    old, new = roll_out(world)
    after = seeded(world, 2)
    world.step(before[0], after[0])
    world.restart_broker()
    world.play(*before, *after)
    assert (versions(before), versions(after), world.deploys) == ({old}, {new}, 4)


def test_a_mask_names_its_version():
    world = ready_world()
    [lost] = seeded(world, 1)
    old, new = roll_out(world)
    world.kill_worker(world.workers[0])
    [refused] = seeded(world, 1, index=99)
    world.play(lost, refused)
    assert (lost.masked, lost.verdict.version) == (Kind.LOST, old)
    assert (refused.masked, refused.verdict.version) == (Kind.BAD_ROW, new)


def test_a_hand_started_worker_has_a_stand_in_until_it_has_turned_to_the_new_version():
    world = World(workers=0)
    world.add_facade()
    pid = world.add_worker(follows=True).pid
    [before] = seeded(world, 1)
    new = world.reload(1)
    world.pass_time(0.1)
    [after] = seeded(world, 1)
    world.play(after)
    assert [worker.stands_in_for for worker in world.workers] == [0, pid]

    world.play(before)
    for _ in range(3):
        world.pass_time(0.1)
        world.settle()
    assert [(worker.pid, worker.version) for worker in world.workers] == [(pid, new)]
