"""Start-up, reload and stop, on the real core: single cases, then random histories."""

import random

import pytest

from broker.core.clients import Clients
from broker.core.lifecycle.effects import Accept, Refuse
from broker.core.lifecycle.lifecycle import Lifecycle, State
from broker.core.lifecycle.versions import Versions
from broker.episodes import Kind
from broker.wire import broker_pb2 as pb
from tests.core.model.host import DRAIN_TIMEOUT, Host

BROKEN = 99


def serving(**options):
    host = Host(**options)
    host.broken = {BROKEN}
    return host.start().run()


def seeded(host, count, **options):
    rollouts = [host.rollout([1, 2], **options) for _ in range(count)]
    host.step(*rollouts)
    return rollouts


def in_mid_play(host, count, **options):
    rollouts = seeded(host, count, **options)
    host.step(*rollouts)
    return rollouts


def stop(host):
    host.terminate()
    host.tick(DRAIN_TIMEOUT)
    assert not host.run().life


def editions(host, rollouts):
    host.finish(*rollouts)
    assert [each.verdict.failure.reason for each in rollouts if each.masked] == []
    return {host.editions[each.verdict.version] for each in rollouts}


def test_a_stop_leaves_open_episodes_and_thousands_of_new_seeds_to_the_next_broker():
    host = serving(capacity=64)
    before = in_mid_play(host, 100)
    host.terminate()
    during = seeded(host, 2000)
    assert not any(each.seeded for each in during)
    stop(host)
    host.config["main"] = 1
    host.start().run()
    assert (editions(host, before), editions(host, during), host.deploys) == ({0}, {1}, 2100)


def test_a_stop_whose_episodes_finish_in_time_leaves_nothing():
    host = serving()
    rollouts = in_mid_play(host, 6)
    host.terminate()
    assert editions(host, rollouts) == {0}
    assert (host.run().life, host.workers, host.record, host.snapshots) == (None, [], [], set())


@pytest.mark.parametrize(("hand_over", "left", "edition"), [(False, 1, 1), (True, 2, 0)])
def test_only_a_hand_over_leaves_idle_workers_and_holds_an_edit_back(hand_over, left, edition):
    host = serving(hand_over=hand_over)
    in_mid_play(host, 1)
    stop(host)
    assert len(host.workers) == left
    host.config["main"] = 1
    assert editions(host, seeded(host.start().run(), 1)) == {edition}


def test_a_stop_masks_the_episodes_of_a_trainer_that_has_gone():
    host = serving()
    [gone] = in_mid_play(host, 1)
    host.end(host.facades[0])
    stop(host)
    assert (host.journal.verdict(gone.id).failure.kind, host.workers) == (Kind.SHUTDOWN, [])


def test_a_queue_that_was_left_long_ago_takes_no_slot_from_the_next_run_of_its_job():
    host = serving(capacity=1)
    first, *left = seeded(host, 5)
    stop(host)
    host.now += host.options.job_timeout
    host.start().run()
    assert editions(host, [first, *seeded(host, 1)]) == editions(host, left) == {0}


def test_without_a_journal_a_stop_masks_what_is_open_and_new_seeds_still_wait():
    host = serving(journal=False)
    [before] = in_mid_play(host, 1)
    host.terminate()
    [during] = seeded(host, 1)
    stop(host)
    assert (host.journal.verdict(before.id).failure.kind, during.seeded, host.workers) == (Kind.SHUTDOWN, None, [])


def test_on_ray_a_stop_lets_the_slots_empty_and_leaves_the_queue():
    host = serving(ray="auto", capacity=2)
    rollouts = seeded(host, 5)
    host.terminate()
    host.play(*rollouts[:2])
    assert (host.run(3).life, host.deploys) == (None, 2)
    assert editions(host.start().run(), rollouts) == {0}


def test_a_drain_overrides_a_stop_and_masks_the_seeds_that_waited():
    host = serving()
    rollouts = in_mid_play(host, 1)
    host.terminate()
    rollouts += seeded(host, 1)
    host.drain(0)
    assert (host.run().life, host.workers) == (None, [])
    assert [host.journal.verdict(each.id).failure.kind for each in rollouts] == [Kind.SHUTDOWN] * 2


def test_seeds_that_wait_count_against_max_held_and_one_that_is_abandoned_is_never_played():
    host = Host()
    host.facades.clear()
    host.add_facade(max_held=2)
    host.start().run(births=False)
    kept, abandoned, refused = seeded(host, 3)
    assert (bool(kept.request), bool(abandoned.request), refused.request, refused.seeded) == (True, True, None, None)
    abandoned.lose_connection()
    assert (host.run().core.open_episodes, bool(kept.seeded)) == (1, True)


@pytest.mark.parametrize(
    ("config", "listens", "cause"),
    [({"main": 0}, False, "port"), ({"main": BROKEN}, True, '"main"'), ({"mian": BROKEN}, True, '"mian"')],
)
def test_a_start_that_fails_leaves_everything_to_the_next(config, listens, cause):
    host = serving()
    rollouts = in_mid_play(host, 6)
    stop(host)
    host.config = config
    rollouts += [host.rollout([1])]
    rollouts[-1].step()
    assert not host.start(listens=listens).run().life and cause in host.failure
    host.config = {"main": 0}
    assert (editions(host.start().run(), rollouts), host.deploys) == ({0}, 7)


def test_a_start_that_fails_dismisses_no_hand_started_worker():
    host = serving()
    worker = host.add_worker(follows=True)
    host.run().kill()
    host.config = {"mian": BROKEN}
    assert not host.start().run(births=False).run().life
    assert host.workers == [worker]


def test_while_a_start_may_yet_fail_no_queue_is_masked_because_its_workers_do():
    host = serving(capacity=1)
    _, *queued = seeded(host, 3)
    [old] = host.core.versions
    host.kill()
    host.workers.clear()
    host.config["main"] = 1
    host.record = [each._replace(is_pinned=False) for each in host.record]
    host.start().run(births=False).core.version_named("main", old.served.version_name).failed_starts = 3
    host.run(births=False)
    assert not any(host.journal.verdict(each.id) for each in queued)


def test_a_version_that_no_longer_starts_after_a_crash_can_be_mended_by_an_edit():
    host = serving()
    host.kill()
    host.workers.clear()
    host.broken = {0}
    host.config["main"] = 1
    assert not host.start().run().life
    assert editions(host, seeded(host.start().run(), 1)) == {1}


def test_a_bundle_that_the_next_config_lacks_finishes_its_episodes_and_is_not_the_only_bundle():
    host = serving()
    before = in_mid_play(host, 6)
    host.kill()
    host.config = {"other": 1}
    after = seeded(host.start().run(), 1, bundle="")
    assert (editions(host, after), editions(host, before)) == ({1}, {0})
    assert {each.bundle for each in host.run().workers} == {"other"}


def test_a_reload_during_start_up_waits_for_it():
    host = Host().start()
    reload = host.reload()
    host.config["main"] = 1
    assert host.run(births=False).answers[reload] is None
    assert isinstance(host.run().answers[reload], Accept)
    assert editions(host, seeded(host, 1)) == {1}


def test_of_overlapping_reloads_the_last_wins_and_an_equal_one_shares_its_answer():
    host = serving()
    reloads = []
    for config in ({"main": 1}, {"main": 1, "more": 2}, {"main": 1, "more": 2}):
        host.config = config
        reloads.append(host.reload())
        host.run(births=False)
    starting = list(host.unborn)
    assert [type(host.run().answers[each]) for each in reloads] == [Refuse, Accept, Accept]
    assert host.workers == starting


def test_a_version_comes_back_only_when_the_workers_of_its_last_life_have_ended():
    host = serving()
    host.config["main"] = 1
    host.reload()
    host.run(births=False)
    for edition in (0, 1):
        host.config["main"] = edition
        host.reload()
        host.do_chores()
    host.workers += [host.unborn.pop(), host.unborn.pop()]
    for _ in range(3):
        host.tick()
        host.do_chores()
    rollouts = in_mid_play(host, 4)
    assert editions(host.run(), rollouts) == {0}
    assert editions(host, seeded(host, 1)) == {1}


def test_a_reload_takes_no_episode_and_gives_no_answer_that_a_crash_would_undo():
    host = serving()
    host.config["main"] = 1
    reload = host.reload()
    while not host.answers[reload]:
        host.chores.pop(0)()  # the disk is far slower than the workers
        host.run(chores=False)
        assert editions(host, seeded(host, 1)) <= {host.editions[each.version.name] for each in host.record}
    assert [host.editions[each.version.name] for each in host.record if each.is_pinned] == [1]


def test_a_reload_that_was_read_slowly_does_not_undo_a_later_one():
    host = serving()
    host.config["main"] = 1
    slow = host.reload()
    reading = host.chores.pop()
    host.config["main"] = 2
    host.reload()
    host.run().chores.append(reading)
    assert isinstance(host.run().answers[slow], Refuse)
    assert editions(host, seeded(host, 1)) == {2}


def test_seeds_for_a_bundle_on_trial_wait_for_its_verdict():
    host = serving()
    host.config |= {"good": 1}
    host.reload()
    waiting = seeded(host.run(births=False), 1, bundle="good")
    assert not waiting[0].seeded and editions(host, waiting) == {1}


def test_an_old_version_keeps_only_the_workers_that_its_episodes_need():
    host = serving(workers=4, capacity=8)
    rollouts = []
    for edition in range(1, 5):
        rollouts += in_mid_play(host, 1)
        host.config["main"] = edition
        host.reload()
        host.run()
    assert len(host.workers) == 4 + 4
    assert editions(host, rollouts) == {0, 1, 2, 3}


# Random histories

HISTORIES = 100
STEPS = 400
CONFIGS = [
    *({"main": edition} for edition in (0, 0, 1, 1, 2, BROKEN)),
    *({"main": 1, "more": edition} for edition in (1, 3, BROKEN)),
    {"mian": BROKEN},
]


class History:
    """An operator does anything at any time, while rollouts play and I/O ends in any order."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.host = Host(hand_over=self.random.random() < 0.3)
        self.host.broken = {BROKEN}
        self.drains = self.random.random() < 0.2
        self.rollouts = []
        self.states = set()

    def play(self):
        weights = {self.move: 60, self.tick: 12, self.train: 12, self.reload: 8, self.stop: 1}
        for act in self.random.choices(list(weights), weights.values(), k=STEPS):
            act() if self.host.life else self.start()
            self.states.add(self.host.life.state if self.host.life else State.ENDED)
        self.finish()
        return self.states

    def start(self):
        self.host.config = self.random.choice(CONFIGS)
        self.host.start(listens=self.random.random() < 0.9)

    def move(self):
        for _ in range(self.random.randint(1, 4)):
            if moves := self.host.moves():
                self.random.choice(moves)()

    def tick(self):
        self.host.tick(self.random.choice([0.05, 0.05, DRAIN_TIMEOUT / 2]))

    def train(self):
        self.rollouts.append(self.host.rollout([1, 2], bundle=self.random.choice(["main", "main", "more"])))
        for rollout in self.rollouts:
            if not (rollout.verdict or rollout.request) and self.random.random() < 0.5:
                rollout.step()

    def reload(self):
        self.host.config = self.random.choice(CONFIGS)
        self.host.reload()

    def stop(self):
        host = self.host
        self.random.choice([host.terminate, host.terminate, host.kill, *[host.drain] * self.drains])()

    def finish(self):
        host = self.host
        host.config = {"main": 4, "more": 4}
        host.run(50)
        if not host.life:
            host.start().run()
        reload = host.reload()
        host.run().finish(*self.rollouts)
        assert isinstance(host.answers[reload], Accept) and all(host.answers.values()), "a reload was not accepted"
        assert [each.verdict.failure.reason for each in self.rollouts if not self.is_right(each)] == [], "masked"
        assert [each.version for each in host.run().workers] == [host.version(edition=4).name] * 4
        host.drain() if host.options.hand_over else host.terminate()
        assert (host.run().life, host.workers, host.unborn, host.record, host.snapshots) == (None, [], [], [], set())

    def is_right(self, rollout):
        """Besides a drain, only the want of its bundle, when it is seeded, may mask one."""
        if not rollout.masked or (self.drains and rollout.masked in (Kind.SHUTDOWN, Kind.BAD_ROW)):
            return True
        entries = (pb.Event.FromString(entry) for each, entry, _ in self.host.journal.entries if each == rollout.id)
        was_admitted = any(entry.seeded.fingerprint for entry in entries)
        return not was_admitted and rollout.seed.bundle == "more" and "bundle" in rollout.verdict.failure.reason


def play_histories():
    return set().union(*(History(seed).play() for seed in range(HISTORIES)))


def test_no_history_of_starts_reloads_and_stops_costs_a_rollout_or_leaves_anything_behind():
    assert play_histories() == set(State)


def admit_seeds_at_any_time(patch):
    patch.setattr(Clients, "_is_early", lambda *_: False)


def dismiss_every_worker_after_a_failed_start(patch):
    start_failed = Lifecycle.start_failed
    patch.setattr(
        Lifecycle, "start_failed", lambda life, cause, now: life._core.close(now) or start_failed(life, cause, now)
    )


def forget_a_dropped_version_before_its_launcher_ends(patch):
    patch.setattr(Versions, "_known", lambda versions: versions._core.versions)


@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [
        (admit_seeds_at_any_time, "masked"),
        (dismiss_every_worker_after_a_failed_start, "masked"),
        (forget_a_dropped_version_before_its_launcher_ends, "a snapshot was taken again"),
    ],
)
def test_the_histories_find_a_fault_that_is_put_in(monkeypatch, sabotage, finding):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        play_histories()
