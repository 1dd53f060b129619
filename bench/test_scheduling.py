"""How well the slots are used, with an environment and a model that wait instead of computing."""

import asyncio
import statistics
from functools import partial

import pytest

from bench.contenders import TALLY, until_slots
from bench.load import Rollout, together
from bench.schedule import ideal_seconds, slot_use, training_step
from bench.transcripts import tally_row
from broker.client import Client
from tests.stack import gym_session, until


async def follow(session, contender, plan, split="slow"):
    rollout = Rollout(session, contender, tally_row(plan.task, split))
    await rollout.seed()
    for seconds in plan.turns[:-1]:
        await asyncio.sleep(seconds)
        await rollout.add()
    await asyncio.sleep(plan.turns[-1])
    await rollout.finish()


async def waiting_rollouts(contender, count, seconds, split):
    async with gym_session() as session:
        opened = [Rollout(session, contender, tally_row(number, split)) for number in range(count)]
        return await contender.meter.measure(together(rollout.play(1, seconds=seconds) for rollout in opened))


async def as_the_environment_saw(arena, episodes, slots):
    await until(lambda: arena.spans.read_text().count("\n") == episodes, "every episode to close")
    spans = [tuple(map(float, line.split())) for line in arena.spans.read_text().splitlines()]
    arena.spans.unlink()
    mean = statistics.mean(end - start for start, end in spans)
    return {"busy_percent": 100 * slot_use(spans, slots), "episode_ms": 1000 * mean}


def warmed_up(trial, contenders):
    for contender in contenders.values():
        trial.runner.run(waiting_rollouts(contender, 8, 0, "instant"))
    return contenders


def test_busy_slots(trial, benchmark, arena):
    count, slots = trial.size((768, 64), (32, 8))

    async def play(contender):
        figures = await waiting_rollouts(contender, count, 0.2, "timed")
        return figures | await as_the_environment_saw(arena, count, slots)

    trial.compare(benchmark, warmed_up(trial, trial.start(ours=partial(arena.ours, slots))), play)


@pytest.fixture(scope="module")
def queues(trial, shared_arena):
    slots = trial.size(64, 8)
    started = trial.start(
        forwarder=partial(shared_arena.forwarder, slots),
        semaphore=partial(shared_arena.semaphore, slots),
        early_seed=partial(shared_arena.semaphore, slots, early_seed=True),
        ours=partial(shared_arena.ours, slots),
    )
    return warmed_up(trial, started), slots


async def play_step(contender, plans, slots):
    async with gym_session() as session:
        figures = await contender.meter.measure(together(follow(session, contender, plan) for plan in plans))
    ideal = ideal_seconds(plans, slots)
    return figures | {"ideal_seconds": ideal, "late_percent": 100 * (figures["seconds"] / ideal - 1)}


def test_grpo_step(trial, benchmark, shared_arena, queues):
    contenders, slots = queues
    plans = training_step(trial.size(32, 2), generations=8, turns=5, median_turn=0.2)

    async def play(contender):
        figures = await play_step(contender, plans, slots)
        return figures | await as_the_environment_saw(shared_arena, len(plans), slots)

    trial.compare(benchmark, contenders, play)


def test_grpo_long_turns(trial, benchmark, queues):
    """These overlap: only their launches are busy, and the stagger parts those. Retries would be busy throughout."""
    contenders, slots = queues
    waiting = {name: contender for name, contender in contenders.items() if name != "forwarder"}
    plans = training_step(trial.size(32, 2), generations=8, turns=5, median_turn=trial.size(2, 0.2))
    trial.compare(benchmark, waiting, partial(play_step, plans=plans, slots=slots), stagger=trial.size(3, 0.2))


async def scored_for(job, facade):
    (bundle,) = (await Client(facade.broker).status())["bundles"]
    return sum(listed["usage"]["scored"] for listed in bundle["jobs"] if listed["name"] == job)


async def play_job(job, facade, plans):
    """Returns its seconds. Only its own facade names the job, so the broker's count shows where the rollouts went."""
    before = await scored_for(job, facade)
    async with gym_session() as session:
        latencies = await together(follow(session, facade, plan, "timed") for plan in plans)
    scored = await scored_for(job, facade) - before
    assert scored == len(plans), f"the {job} job played {len(plans)} rollouts, but its broker scored {scored} for it"
    return max(latencies)


def test_two_jobs(trial, benchmark, arena):
    tasks, slots = trial.size((32, 64), (4, 8))
    plans = training_step(tasks, generations=8, turns=3, median_turn=0.12)
    jobs = {"large": plans[len(plans) // 8 :], "small": plans[: len(plans) // 8]}

    async def pool(capacity, *names):
        broker = await arena.stack.broker(f"--capacity={capacity}", source=TALLY)
        return {job: await arena.facade(broker, f"--job={job}") for job in names}

    async def half_pools():
        return await pool(slots // 2, "large") | await pool(slots // 2, "small")

    async def play(facades):
        large, small = await asyncio.gather(*(play_job(job, facades[job], jobs[job]) for job in jobs))
        return {"seconds": max(large, small), "large_job_seconds": large, "small_job_seconds": small}

    started = trial.start(half_pools=half_pools, one_pool=partial(pool, slots, *jobs))
    for facades in started.values():
        warmed_up(trial, facades)
    trial.compare(benchmark, started, play)


def test_four_workers(trial, benchmark, arena):
    slots, count = 8, trial.size(96, 32)

    async def by_hand(workers):
        broker = await arena.stack.broker("--workers=0", source=TALLY)
        for _ in range(workers):
            arena.stack.worker(broker, f"--slots={slots}")
        await until_slots(broker, workers * slots)
        return await arena.facade(broker)

    started = trial.start(one_worker=partial(by_hand, 1), four_workers=partial(by_hand, 4))
    play = partial(waiting_rollouts, count=count, seconds=0.3, split="instant")
    trial.compare(benchmark, warmed_up(trial, started), play)
