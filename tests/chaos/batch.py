"""A trainer's batch, launched at once, in which some rollouts carry a fault and deploys fail now and then."""

import asyncio
import random
import signal
from collections import Counter
from dataclasses import dataclass

from broker.episodes import Kind
from tests.chaos.run import Outcome
from tests.chaos.troubled import BROKEN_TASKS, SOURCE
from tests.counting import reward_for, row
from tests.stack import Rollout, gym_session, response, until, until_usage

ONE_IN = {
    "forking_grader": 16,
    "hung_thread": 256,
    "system_exit": 128,
    "segfault": 512,
    "broken_task": 64,
    "closes": 64,
    "closes_at_once": 64,
    "closes_when_behind": 64,
    "guesses_a_field": 64,
    "guesses_its_row": 64,
    "calls_twice_at_once": 64,
}
MASKED_AS = {
    "hung_thread": Kind.CALL_TIMEOUT,
    "system_exit": Kind.ENVIRONMENT_ERROR,
    "segfault": Kind.LOST,
    "broken_task": Kind.DEPLOY_FAILED,
}
ACTS = {"forking_grader": "fork", "hung_thread": "hang", "system_exit": "exit", "segfault": "segfault"}
CLOSES = ["close_session", "close_session\t", "x/../close_session", "ng-rollout/x/close_session"]
OUTAGES = {0: 1 / 100, 0.25: 1 / 10, 0.5: 1 / 2}
"""When that part of the batch has ended, deploys fail for this part of the outage timeout."""
LONGEST_BATCH = 900


@dataclass
class Plan:
    fault: str
    index: int
    count: int
    close: str


async def batch(stack, *, rollouts, seed, replay, outage_timeout=30):
    flags = ["--capacity=96", "--workers=3", "--call-timeout=10", f"--outage-timeout={outage_timeout}"]
    broker = await stack.broker(*flags, *["--replay"] * replay, source=SOURCE)
    facades = [await stack.facade(broker) for _ in range(2)]
    stack.expected_error = "SystemExit"
    plans = make_plans(rollouts, random.Random(seed))
    outcome = Outcome(faults=Counter(plan.fault for plan in plans if plan.fault))

    async def play_and_judge(session, number, plan):
        model = await Rollout(session, facades[number % 2], row(plan.index)).seed()
        earned = await play(model, plan)
        if problem := judge(plan, earned, await model.verify(), outcome, replay):
            outcome.problems.append(f"rollout {number} ({plan.fault or 'no fault'}) {problem}")

    async with gym_session() as session, asyncio.timeout(LONGEST_BATCH), asyncio.TaskGroup() as group:
        group.create_task(interrupt_deploys(stack, outcome, rollouts, outage_timeout))
        for number, plan in enumerate(plans):
            group.create_task(play_and_judge(session, number, plan))
    await until_usage(broker, held_slots=0, queued=0)
    broker.signal(signal.SIGINT)
    await broker.ended()
    await until(lambda: not list(stack.folder.rglob("files")), "every worker's folder to go")
    return outcome


def make_plans(rollouts, chance):
    faults = [fault for fault, one_in in ONE_IN.items() for _ in range(rollouts // one_in)]
    faults += [""] * (rollouts - len(faults))
    chance.shuffle(faults)
    return [
        Plan(
            fault,
            index=chance.choice(BROKEN_TASKS if fault == "broken_task" else range(BROKEN_TASKS.start)),
            count=chance.randint(1, 4),
            close=chance.choice(CLOSES),
        )
        for fault in faults
    ]


async def interrupt_deploys(stack, outcome, rollouts, outage_timeout):
    """Each outage lasts from the first deploy that it refuses."""

    def ended():
        return outcome.scored + outcome.masked.total()

    for progress, length in OUTAGES.items():
        await until(lambda progress=progress: ended() >= progress * rollouts, patience=LONGEST_BATCH)
        refused = len(stack.events("refused"))
        stack.switch("outage")
        await until(lambda refused=refused: len(stack.events("refused")) > refused, "a deploy to meet the outage")
        await asyncio.sleep(length * outage_timeout)
        stack.switch("outage", on=False)
        outcome.faults["deploy_outage"] += 1


async def play(model, plan):
    """Returns the reward that the rollout has earned, unless it is masked."""
    count = plan.count
    if plan.fault == "closes_at_once":
        await model.call(plan.close)
        await model.call("increment")
        return reward_for(plan.index, 0)
    if plan.fault == "calls_twice_at_once":
        await asyncio.gather(model.call("increment"), model.call("increment"))
        count += 2
    for _ in range(plan.count):
        await model.call("increment")

    match plan.fault:
        case "closes":
            await model.call(plan.close)
            await model.call("increment")
        case "closes_when_behind":
            await model.call("act", {"do": "verdict", "verdict": {"reward": -1}})
            await model.call(plan.close)
            return -1
        case "guesses_a_field":
            await model.call("verify", model.row | {"task_id": "a guess", "response": response()})
            await model.call("seed_session", row())
        case "guesses_its_row":
            await model.call("verify", model.row | {"response": response()})
            await model.call("seed_session", row())
            await model.call("increment")
            return 0
        case fault if fault in ACTS:
            await model.call("act", {"do": ACTS[fault]})
    return reward_for(plan.index, count)


def judge(plan, earned, verdict, outcome, replay):
    """Counts the verdict, and returns what is wrong with it."""
    if not verdict["mask_sample"]:
        outcome.scored += 1
        if plan.fault in MASKED_AS:
            return f"was scored {verdict['reward']}"
        return verdict["reward"] != earned and f"earned {earned} and got {verdict['reward']}"
    kind = verdict["failure_kind"]
    outcome.masked[kind] += 1
    is_due = kind == MASKED_AS.get(plan.fault) or (kind == Kind.LOST and not replay)
    return not is_due and f"was masked as {kind}: {verdict['failure_reason']}"
