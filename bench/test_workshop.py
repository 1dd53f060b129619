"""The example bundle on real AgentEnv. A task must earn the same reward whoever serves it, every time."""

import time
from functools import partial

import pytest

from bench.load import Rollout, check_reward, together
from bench.meter import machine_cpu_seconds, megabytes
from bench.transcripts import response, row
from broker.client import Client
from broker.episodes import Task
from examples.policy import Call, Step, next_action
from examples.stock import WORKSHOP
from tests.stack import gym_session, until

TASKS = 32
TOOLS = ["view", "book", "cancel", "end_turn"]


@pytest.fixture(scope="module")
def rewards():
    """Each task's reward, as first seen."""
    return {}


async def play_task(session, contender, rewards, index):
    """Returns the seconds from its seed to the answer of its first call."""
    rollout, history = Rollout(session, contender, row("all", index, f"day-{index:02}", TOOLS)), []
    began, answered = time.perf_counter(), []
    await rollout.seed()
    while isinstance(action := next_action("", history), Call):
        history.append(Step(*action, (await rollout.post(*action)).decode()))
        answered.append(time.perf_counter())
    reward = (await rollout.verify(response(action)))["reward"]
    assert reward > 0, f"the policy books something on every day, but said: {action}"
    check_reward(reward, rewards.setdefault(index, reward))
    return answered[0] - began


async def until_slots_are(contender, **wanted):
    async def reached():
        slots = (await Client(contender.broker).status())["bundles"][0]["usage"]["slots"]
        return {state: count for state, count in slots.items() if count} == wanted

    if contender.broker:
        await until(reached, f"slots {wanted}")


async def measure(contender, load):
    """Adds the CPU of the environments' own processes, which only the whole machine's account shows."""
    before = machine_cpu_seconds()
    figures = await contender.meter.measure(load)
    await until_slots_are(contender)
    return figures | {"machine_cpu_ms": (machine_cpu_seconds() - before) * 1000 / figures["count"]}


def start_ours(arena, *flags):
    return arena.ours(TASKS, "--reward=value", *flags, source=str(WORKSHOP))


def warmed_up(trial, contenders, rewards):
    """A first episode pays for AgentEnv's lazy imports."""

    async def play():
        async with gym_session() as session:
            await together(play_task(session, contender, rewards, 0) for contender in contenders.values())

    trial.runner.run(play())
    return contenders


@pytest.fixture(scope="module")
def contenders(trial, shared_arena, rewards):
    started = trial.start(
        forwarder=partial(shared_arena.forwarder, TASKS, workshop=True),
        ours=partial(start_ours, shared_arena),
        single_worker=partial(start_ours, shared_arena, "--workers=1"),
    )
    return warmed_up(trial, started, rewards)


def test_workshop_in_turn(trial, benchmark, contenders, rewards):
    """Each round is a different quarter of the tasks."""
    rounds, each = 4, trial.size(TASKS // 4, 1)
    entrants = {name: (contenders[name], iter(range(TASKS))) for name in contenders if name != "single_worker"}

    async def in_turn(contender, indexes):
        async with gym_session() as session:
            return [(await together([play_task(session, contender, rewards, next(indexes))]))[0] for _ in range(each)]

    trial.compare(benchmark, entrants, lambda entrant: measure(entrant[0], in_turn(*entrant)), rounds)


def test_workshop_at_once(trial, benchmark, contenders, rewards):
    async def play(contender):
        async with gym_session() as session:
            tasks = range(trial.size(TASKS, 2))
            return await measure(contender, together(play_task(session, contender, rewards, i) for i in tasks))

    trial.compare(benchmark, contenders, play, rounds=1)


def test_workshop_warm(trial, benchmark, contenders, rewards):
    ours, copies = contenders["ours"], trial.size(4, 1)  # several, so that their memory stands out

    async def play(warm):
        figures = {}
        await until_slots_are(ours)
        if warm:
            before = megabytes("/proc/meminfo", "AnonPages")
            await Client(ours.broker).warm(tasks=[Task("all", 1)], copies=copies)
            await until_slots_are(ours, warm=copies)
            figures["episode_mb"] = (megabytes("/proc/meminfo", "AnonPages") - before) / copies
        async with gym_session() as session:
            figures["first_call_ms"] = 1000 * await play_task(session, ours, rewards, 1)
            await together(play_task(session, ours, rewards, 1) for _ in range(copies - 1 if warm else 0))
        return figures

    trial.compare(benchmark, {"cold": False, "warm": True}, play, rounds=3)
