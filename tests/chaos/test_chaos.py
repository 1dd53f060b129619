import os
from pathlib import Path

from tests.chaos.containers import in_containers
from tests.chaos.faults import Failing
from tests.chaos.healthy import Healthy
from tests.chaos.run import chaos


async def test_with_replay_a_short_run_of_every_fault_masks_next_to_nothing(stack):
    outcome = await chaos(stack, on=Failing, rollouts=500, seed=7, replay=True, pause=0.1)
    assert not outcome.problems
    assert outcome.scored + outcome.masked.total() >= 500
    assert outcome.masked.total() < 3


async def test_under_faults_every_rollout_ends_with_its_true_reward_or_a_mask(stack):
    outcome = await chaos(stack, on=Failing, rollouts=2000, seed=7, replay=False, pause=0.1)
    assert not outcome.problems
    assert outcome.scored + outcome.masked.total() >= 2000
    assert outcome.masked.total() < outcome.scored


async def test_a_hand_over_a_dead_trainer_and_a_changed_bundle_mask_nothing_even_without_replay(stack):
    outcome = await chaos(stack, on=Healthy, rollouts=100, seed=7)
    assert not outcome.problems
    assert outcome.faults.keys() == {"hand_over", "lose_trainer", "change_bundle"}


async def test_the_run_fails_when_de_duplication_is_switched_off(stack):
    outcome = await chaos(stack, on=Failing, rollouts=20_000, seed=7, replay=True, deduplicate=False)
    assert any("ran twice" in problem for problem in outcome.problems)


async def test_in_containers_beside_hogs_and_kills_every_reward_is_true_and_nothing_is_left(container_cache, stack):
    outcome = await in_containers(stack, rollouts=16, seed=7, at_once=8, cache=Path(os.environ["XDG_CACHE_HOME"]))
    assert not outcome.problems
