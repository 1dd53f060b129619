import contextlib

import pytest

from bench.contenders import TALLY, Arena
from bench.load import Rollout, WrongReward
from bench.schedule import Plan, ideal_seconds, slot_use
from bench.test_scheduling import play_job
from bench.transcripts import tally_row


async def test_the_load_generator_rejects_a_wrong_reward_and_a_masked_one(tmp_path, session):
    with contextlib.closing(Arena(tmp_path)) as arena:
        ours = await arena.ours(4)
        await Rollout(session, ours, tally_row(3)).play()

        doubled = Rollout(session, ours, tally_row(3))
        await doubled.seed()
        await doubled.add()
        await doubled.post("add", {})  # as if a server had run the call twice
        with pytest.raises(WrongReward, match=r"2\.03 should have been 1\.03"):
            await doubled.finish()

        # Task 0 with no calls earns 0, which is also a masked episode's reward.
        with pytest.raises(WrongReward, match="masked"):
            await Rollout(session, ours, tally_row(0, "no-such-split")).play(calls=0)


async def test_a_job_that_plays_through_another_jobs_facade_is_rejected(tmp_path):
    with contextlib.closing(Arena(tmp_path)) as arena:
        facade = await arena.facade(await arena.stack.broker(source=TALLY), "--job=large")
        plans = [Plan(task=0, turns=[0])]
        await play_job("large", facade, plans)
        with pytest.raises(AssertionError, match="scored 0 for it"):
            await play_job("small", facade, plans)


def test_the_ideal_schedule_overlaps_a_first_turn_with_the_wait_and_the_deploy():
    plans = [Plan(task=0, turns=[1, 2]), Plan(task=0, turns=[1, 2])]
    assert ideal_seconds(plans, slots=2) == 3
    assert ideal_seconds(plans, slots=1) == pytest.approx(3 + 0.3 + 2)


def test_slot_use_counts_the_gaps_only_while_a_queue_exists():
    assert slot_use([(0, 3), (1, 9), (5, 6)], slots=2) == 0.75
