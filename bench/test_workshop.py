"""The example bundle on real AgentEnv. A task must earn the same reward whoever serves it, every time."""

import shutil
import time
from functools import partial

import pytest

from bench.contenders import SHORT_POLL, poll_every
from bench.family import measure_whole
from bench.load import Rollout, check_reward, together
from bench.meter import anonymous_megabytes
from bench.transcripts import response, row
from broker.client import Client
from broker.episodes import Task
from examples.policy import Call, Step, next_action
from examples.stock import WORKSHOP
from tests.stack import gym_session, until

TASKS = 32
EPISODES = {"in_turn": 6, "at_once": TASKS}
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

    await until(reached, f"slots {wanted}")


async def at_once(contender, rewards, count):
    async with gym_session() as session:
        return await together(play_task(session, contender, rewards, index) for index in range(count))


async def in_turn(contender, rewards, count):
    latencies = []
    async with gym_session() as session:
        for index in range(count):
            latencies += await together([play_task(session, contender, rewards, index)])
    return latencies


async def warmed_up(starting, rewards):
    """Each worker's first episode pays for AgentEnv's lazy imports."""
    contender = await starting
    await at_once(contender, rewards, 4)
    return contender


def start_ours(arena, rewards, *flags):
    return warmed_up(arena.ours(TASKS, "--reward=value", *flags, source=str(WORKSHOP)), rewards)


def start_peer(arena, rewards, bundle):
    return warmed_up(arena.bundle_forwarder(TASKS, bundle), rewards)


@pytest.fixture(scope="module")
def contenders(trial, shared_arena, rewards):
    return trial.start(
        forwarder=partial(start_peer, shared_arena, rewards, WORKSHOP),
        ours=partial(start_ours, shared_arena, rewards),
        single_worker=partial(start_ours, shared_arena, rewards, "--workers=1"),
        episode_api=partial(start_ours, shared_arena, rewards, "--episode-api"),
    )


@pytest.mark.parametrize("load", [in_turn, at_once], ids=["in_turn", "at_once"])
def test_workshop(trial, benchmark, arena, contenders, rewards, load):
    count = trial.size(EPISODES[load.__name__], 2)
    bundle = shutil.copytree(WORKSHOP, arena.stack.folder / WORKSHOP.name)
    poll_every(SHORT_POLL[load.__name__], bundle)
    entrants = trial.start(short_poll=partial(start_peer, arena, rewards, bundle)) | contenders

    async def play(contender):
        return await measure_whole(contender.meter, load(contender, rewards, count))

    trial.compare(benchmark, entrants, play)


def test_workshop_warm(trial, benchmark, contenders, rewards):
    ours, copies = contenders["ours"], trial.size(4, 1)  # several, so that their memory stands out

    async def play(warm):
        figures = {}
        await until_slots_are(ours)
        if warm:
            before = anonymous_megabytes()
            await Client(ours.broker).warm(tasks=[Task("all", 1)], copies=copies)
            await until_slots_are(ours, warm=copies)
            figures["episode_mb"] = (anonymous_megabytes() - before) / copies
        async with gym_session() as session:
            figures["first_call_ms"] = 1000 * await play_task(session, ours, rewards, 1)
            await together(play_task(session, ours, rewards, 1) for _ in range(copies - 1 if warm else 0))
        return figures

    trial.compare(benchmark, {"cold": False, "warm": True}, play)
