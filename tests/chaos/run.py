"""One chaos run and its checks. The seed fixes the rollouts and the faults; the machine decides where each lands."""

import asyncio
import itertools
import random
import signal
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import aiohttp

from tests.counting import TASKS, reward_for, row
from tests.stack import PATIENCE, Rollout, gym_session, is_running, until

AT_ONCE = 96


@dataclass
class Outcome:
    scored: int = 0
    replayed: int = 0
    masked: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


async def chaos(stack, *, on, rollouts, seed, pause=0.05, **options):
    """Plays at least `rollouts` on that kind of cluster, and more until it has had each of its faults.

    `pause` is the mean time that the model takes over a turn. `options` are for the cluster's `start`.
    """
    cluster = on(stack, random.Random(seed))
    outcome = Outcome(faults=cluster.inflicted)
    stack.switch("sandbox")
    await cluster.start(**options)
    await cluster.until_at_rest()
    await cluster.events.note_version()
    numbers = itertools.takewhile(lambda n: n < rollouts or not cluster.has_had_every_fault(), itertools.count())

    async def play_on(session, fronts):
        for number in numbers:
            if outcome.problems:
                return
            try:
                async with asyncio.timeout(PATIENCE):
                    await play(session, cluster, fronts, outcome, number, random.Random(f"{seed} {number}"), pause)
            except (TimeoutError, aiohttp.ClientError, AssertionError) as error:
                outcome.problems.append(f"rollout {number} did not end with a verdict: {error!r}")

    try:
        async with gym_session() as session, asyncio.TaskGroup() as group:
            for faults in cluster.series():
                group.create_task(cluster.afflict(faults))
            await asyncio.gather(*(play_on(session, cluster.fronts_for(player)) for player in range(AT_ONCE)))
            cluster.finished.set()
        outcome.replayed = rollouts_replayed(stack)
        outcome.problems += calls_run_twice(stack)
        if not outcome.problems:
            await cluster.events.cancel_dead_trainers()
            await check_nothing_is_held(stack, cluster)
    finally:
        await cluster.stop()
    return outcome


async def play(session, cluster, fronts, outcome, number, chance, pause):
    index, count = chance.randrange(TASKS), chance.randint(1, 6)
    least_bonus = cluster.events.bonus
    rollout = await Rollout(session, chance.choice(fronts), row(index)).seed()
    outputs = []
    for _ in range(count):
        await asyncio.sleep(chance.uniform(0, 2 * pause))
        # Every call of a rollout is the same, so only the broker can tell a resend from the next one.
        outputs.append(
            await rollout.call("increment", {"tag": f"{number}/{count}", "sleep": 0.02}, url=chance.choice(fronts))
        )
    verdict = await rollout.verify(url=chance.choice(fronts))
    if verdict["mask_sample"]:
        outcome.masked[verdict["failure_kind"]] += 1
        if not cluster.may_mask(verdict["failure_kind"]):
            outcome.problems.append(f"rollout {number} was masked: {verdict['failure_reason']}")
        return
    bonus = await cluster.events.bonus_of(verdict["broker_version"])
    if verdict["reward"] != reward_for(index, bonus + count) or outputs != [str(step + 1) for step in range(count)]:
        played = f"made {count} calls with a bonus of {bonus}"
        outcome.problems.append(f"rollout {number} {played}, saw {outputs} and got {verdict['reward']}")
    elif bonus < least_bonus:
        outcome.problems.append(f"rollout {number} was seeded after a reload, and played on an older version")
    else:
        outcome.scored += 1


def rollouts_replayed(stack):
    played = {(tag, deployment) for _, deployment, tag in stack.events("increment")}
    deployments = Counter(tag for tag, _ in played)
    return sum(count > 1 for count in deployments.values())


def calls_run_twice(stack):
    """In masked episodes too. A replay is another deployment, and counts from 0 again."""
    deployments = defaultdict(list)
    for _, deployment, tag in stack.events("increment"):
        deployments[deployment].append(tag)
    overrun = [tags for tags in deployments.values() if len(tags) > int(tags[0].partition("/")[2])]
    return [f"a call ran twice: rollout/calls {tags[0]} made {len(tags)}" for tags in overrun]


async def check_nothing_is_held(stack, cluster):
    async def is_empty():
        [bundle] = (await cluster.status())["bundles"]
        return not bundle["usage"]["queued"] and not any(bundle["usage"]["slots"].values())

    await until(is_empty, "every slot and the queue to be empty")
    await cluster.until_at_rest()
    sandboxes = [int(words[2]) for words in stack.events("process")]
    await until(lambda: not [pid for pid in sandboxes if is_running(pid, "sleep")], "every sandbox process to end")
    for process in (*cluster.workers, cluster.broker):
        process.signal(signal.SIGINT)
        await process.ended()
    await until(lambda: not list(stack.folder.rglob("files")), "every worker's folder to go")
