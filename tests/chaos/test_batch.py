from tests.chaos.batch import MASKED_AS, batch


async def test_in_a_batch_with_replay_only_the_rollouts_that_carry_a_fault_are_masked(stack):
    outcome = await batch(stack, rollouts=1024, seed=7, replay=True, outage_timeout=10)
    assert not outcome.problems
    assert outcome.masked == {kind: outcome.faults[fault] for fault, kind in MASKED_AS.items()}
    assert outcome.scored + outcome.masked.total() == 1024
