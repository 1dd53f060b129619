"""How well the slots are used, with an environment and a model that wait instead of computing."""

import asyncio
import statistics
from functools import partial

from bench.contenders import TALLY, until_slots
from bench.load import Rollout, together
from bench.schedule import ideal_seconds, slot_use, training_step
from bench.transcripts import tally_row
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

    trial.compare(benchmark, warmed_up(trial, trial.start(ours=partial(arena.ours, slots))), play, rounds=3)


def test_grpo_step(trial, benchmark, arena):
    tasks, slots = trial.size((32, 64), (2, 8))
    plans = training_step(tasks, generations=8, turns=5, median_turn=0.2)
    ideal = ideal_seconds(plans, slots)

    async def play(contender):
        async with gym_session() as session:
            figures = await contender.meter.measure(together(follow(session, contender, plan) for plan in plans))
        late = {"ideal_seconds": ideal, "late_percent": 100 * (figures["seconds"] / ideal - 1)}
        return figures | late | await as_the_environment_saw(arena, len(plans), slots)

    started = trial.start(forwarder=partial(arena.forwarder, slots), ours=partial(arena.ours, slots))
    trial.compare(benchmark, warmed_up(trial, started), play, rounds=3, once={"forwarder"})


def test_two_jobs(trial, benchmark, arena):
    tasks, slots = trial.size((32, 64), (4, 8))
    plans = training_step(tasks, generations=8, turns=3, median_turn=0.12)
    small, large = plans[: len(plans) // 8], plans[len(plans) // 8 :]

    async def one_pool():
        broker = await arena.stack.broker(f"--capacity={slots}", source=TALLY)
        return await asyncio.gather(*(arena.facade(broker, f"--job={job}") for job in ("large", "small")))

    async def half_pools():
        return await asyncio.gather(arena.ours(slots // 2), arena.ours(slots // 2))

    async def play(facades):
        async with gym_session() as session:
            jobs = [
                together(follow(session, facade, plan, "timed") for plan in job)
                for facade, job in zip(facades, (large, small), strict=True)
            ]
            seconds = [max(latencies) for latencies in await asyncio.gather(*jobs)]
        return {"seconds": max(seconds), "large_job_seconds": seconds[0], "small_job_seconds": seconds[1]}

    trial.compare(benchmark, trial.start(half_pools=half_pools, one_pool=one_pool), play, rounds=2)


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
    trial.compare(benchmark, warmed_up(trial, started), play, rounds=2)
