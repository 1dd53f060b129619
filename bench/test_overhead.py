"""What the servers themselves cost, with an environment that costs nothing."""

import contextlib
from functools import partial

import orjson
import pytest

from bench.contenders import Arena
from bench.load import Rollout, WrongReward, repeat, together
from bench.transcripts import tally_row, training_response
from tests.stack import gym_session

GYMS_CONNECTIONS = 1024
CAPACITY = 8192
"""Above any load here, so that nothing queues."""
TOO_SLOW_AT_4096 = ("in_process", "forwarder")
"""Their rounds would take as long as half of all the rest."""


async def rollouts(contender, players, seconds):
    async with gym_session() as session:
        load = repeat(lambda number: Rollout(session, contender, tally_row(number)).play(), players, seconds)
        return await contender.meter.measure(load)


async def calls(contender, players, seconds):
    async with gym_session() as session:
        opened = [Rollout(session, contender, tally_row(number)) for number in range(players)]
        await together(rollout.seed() for rollout in opened)
        figures = await contender.meter.measure(repeat(lambda number: opened[number].add(), players, seconds))
        await together(rollout.finish() for rollout in opened)
    return figures


def warmed_up(trial, contenders):
    for contender in contenders.values():
        trial.runner.run(rollouts(contender, 8, 0.2))
    return contenders


@pytest.fixture(scope="module")
def contenders(trial, shared_arena):
    started = trial.start(
        bare=shared_arena.bare,
        in_process=shared_arena.in_process,
        forwarder=partial(shared_arena.forwarder, CAPACITY),
        ours=partial(shared_arena.ours, CAPACITY),
        exported=partial(shared_arena.exported, CAPACITY),
    )
    return warmed_up(trial, started)


def test_call_alone(trial, benchmark, contenders):
    trial.compare(benchmark, contenders, partial(calls, players=1, seconds=0.2), rounds=5)


def test_rollout_alone(trial, benchmark, contenders):
    trial.compare(benchmark, contenders, partial(rollouts, players=1, seconds=0.3))


def test_call_256(trial, benchmark, contenders):
    play = partial(calls, players=trial.size(256, 32), seconds=trial.size(0.8, 0.2))
    trial.compare(benchmark, contenders, play)


def test_rollout_256(trial, benchmark, contenders):
    play = partial(rollouts, players=trial.size(256, 32), seconds=trial.size(1.2, 0.2))
    trial.compare(benchmark, contenders, play)


def test_large_verify(trial, benchmark, contenders):
    players, each = 4, trial.size(8, 1)
    last_turn = training_response()["output"][-1]
    encoded = orjson.dumps(training_response())

    async def verify(rollout):
        echoed = (await rollout.finish(orjson.Fragment(encoded)))["response"]["output"][-1]
        if any(echoed.get(name) != last_turn[name] for name in ("generation_token_ids", "generation_log_probs")):
            raise WrongReward("the verify's reply lost the token ids or logprobs")

    async def in_waves(opened):
        return [seconds for at in range(each) for seconds in await together(map(verify, opened[at::each]))]

    async def play(contender):
        async with gym_session() as session:
            opened = [Rollout(session, contender, tally_row(number)) for number in range(players * each)]
            await together(rollout.seed() for rollout in opened)
            await together(rollout.add() for rollout in opened)
            return await contender.meter.measure(in_waves(opened)) | {"body_mb": len(encoded) / 1e6}

    trial.compare(benchmark, contenders, play)


def test_journal(trial, benchmark, arena):
    started = trial.start(
        no_journal=partial(arena.ours, CAPACITY, "--no-journal"),
        ours=partial(arena.ours, CAPACITY),
        replay=partial(arena.ours, CAPACITY, "--replay"),
    )
    play = partial(rollouts, players=trial.size(256, 32), seconds=trial.size(1, 0.2))
    trial.compare(benchmark, warmed_up(trial, started), play, rounds=5)


def test_release(trial, benchmark, arena):
    started = trial.start(released=partial(arena.released, CAPACITY), ours=partial(arena.ours, CAPACITY))
    play = partial(rollouts, players=trial.size(256, 32), seconds=trial.size(1, 0.2))
    trial.compare(benchmark, warmed_up(trial, started), play, rounds=21)


def test_rollout_4096(trial, benchmark, contenders):
    """After the others that share these processes, which keep the memory that it makes them take."""
    many, few = trial.size((4096, 256), (64, 16))
    entrants = {name: (contender, many, 0) for name, contender in contenders.items() if name not in TOO_SLOW_AT_4096}
    entrants["ours_at_256"] = (contenders["ours"], few, trial.size(1.2, 0.2))
    trial.compare(benchmark, entrants, lambda entrant: rollouts(*entrant))


def test_open_episodes(trial, benchmark, tmp_path_factory):
    count = trial.size(16384, 512)

    async def hold_open(contender, connections):
        async with gym_session(connections) as session:
            opened = [Rollout(session, contender, tally_row(number)) for number in range(count)]

            async def open_all_then_finish():
                await together(rollout.seed() for rollout in opened)
                await together(rollout.add() for rollout in opened)
                return await together(rollout.finish() for rollout in opened)

            idle = contender.meter.memory()
            figures = await contender.meter.measure(open_all_then_finish())
        for part, before in idle.items():
            figures[f"{part}_idle_mb"] = before
            figures[f"{part}_mb_per_1000"] = (figures[f"{part}_peak_mb"] - before) * 1000 / count
        return figures | {"mb_per_1000": figures["facade_mb_per_1000"] + figures["broker_mb_per_1000"]}

    async def play(connections):
        """On new processes, since old ones would reuse the last round's memory."""
        with contextlib.closing(Arena(tmp_path_factory.mktemp("arena"))) as arena:
            contender = await arena.ours(count)
            await rollouts(contender, 8, 0.2)
            return await hold_open(contender, connections)

    trial.compare(benchmark, {"ours": 0, "pooled": GYMS_CONNECTIONS}, play)
