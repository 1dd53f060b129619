"""Rollouts in containers, some of them hogs, while workers, their engines and the broker are killed."""

import asyncio
import contextlib
import itertools
import random
import signal
from pathlib import Path

import psutil

from broker.client import Client
from broker.episodes import BrokerError, EpisodeFailed
from tests.chaos.run import Outcome
from tests.sandbox.container.bundles import HOGS, SMALL_LIMITS, two_stage_notebook
from tests.sandbox.container.images import cache_with_base
from tests.stack import until, until_usage, workers

HOG_ONE_IN = 8
MOST_MASKED = 0.1
_LONGEST_RUN = 900


async def in_containers(stack, *, rollouts, seed, at_once=32, cache=None):
    """Plays at least `rollouts`, and more until it has had each of its faults and hogs."""
    stack.environment |= cache_with_base(cache or stack.folder / "cache", stack.environment)
    bundle = two_stage_notebook(stack.folder / "bundle")
    status, output = await stack.run("episode-broker", "build", bundle, patience=_LONGEST_RUN)
    assert status == 0, output
    flags = "--sandbox=container", "--replay", f"--capacity={at_once}", "--workers=2", *SMALL_LIMITS
    broker = await stack.broker(*flags, source=bundle)
    outcome = Outcome()
    faults = Faults(broker, outcome, random.Random(seed))
    wanted = {*HOGS, *(fault.__name__ for fault in faults.all)}
    numbers = itertools.takewhile(lambda number: number < rollouts or wanted - set(outcome.faults), itertools.count())
    hogs = itertools.cycle(HOGS)

    async def play_on(client):
        for number in numbers:
            await play(client, outcome, number % 100, next(hogs) if number % HOG_ONE_IN == 0 else "")

    async with asyncio.timeout(_LONGEST_RUN), Client(broker.address) as client, asyncio.TaskGroup() as group:
        inflicting = group.create_task(faults.inflict(every=at_once))
        await asyncio.gather(*(play_on(client) for _ in range(at_once)))
        faults.is_over = True
        await inflicting
    if outcome.masked.total() > MOST_MASKED * outcome.scored:
        outcome.problems.append(f"{outcome.masked.total()} rollouts were masked")
    await check_nothing_is_left(stack, broker, faults.seen)
    return outcome


async def play(client, outcome, number, hog):
    async with client.play(split="all") as episode:
        with contextlib.suppress(EpisodeFailed):  # the verdict tells
            await episode.call("write", {"text": str(number)})
            await episode.call("shell", {"command": HOGS.get(hog, "setsid sleep 600 >/dev/null 2>&1 &")})
        verdict = await episode.verify()
    if hog:
        outcome.faults[hog] += 1
    if verdict.failure:
        outcome.masked[verdict.failure.kind] += 1
    elif verdict.reward != number / 100:
        outcome.problems.append(f"a rollout wrote {number} and got {verdict.reward}")
    else:
        outcome.scored += 1


class Faults:
    def __init__(self, broker, outcome, chance):
        self.all = [self.kill_worker, self.kill_engine, self.kill_broker]
        self.is_over = False
        self.seen = set()
        """Every process that a worker had when a fault came."""
        self._broker = broker
        self._outcome = outcome
        self._chance = chance

    async def inflict(self, every):
        """One fault for each `every` rollouts."""
        for fault in itertools.cycle(self._chance.sample(self.all, len(self.all))):
            due = self._outcome.scored + every
            await until(lambda due=due: self._outcome.scored >= due or self.is_over, patience=_LONGEST_RUN)
            if self.is_over:
                return
            with contextlib.suppress(BrokerError, psutil.NoSuchProcess):
                ready = [psutil.Process(worker["pid"]) for worker in await workers(self._broker, "ready")]
                self.seen.update(process for worker in ready for process in worker.children(recursive=True))
                await fault(self._chance.choice(ready))
                self._outcome.faults[fault.__name__] += 1

    async def kill_worker(self, worker):
        worker.kill()

    async def kill_engine(self, worker):
        [launch] = [child for child in worker.children() if "sandbox.container.inside" in " ".join(child.cmdline())]
        launch.kill()

    async def kill_broker(self, _):
        await self._broker.restart()


async def check_nothing_is_left(stack, broker, seen):
    def layers():
        return [path for path in stack.folder.glob("state/*/*/workers/*/files/containers/*") if path.is_dir()]

    assert list(stack.folder.glob("state/*/*/workers/*/files/containers")), "layers are not where this looks for them"
    await until_usage(broker, held_slots=0, queued=0)
    await until(lambda: not layers(), "every layer to go")
    broker.signal(signal.SIGINT)
    await broker.ended()
    await until(lambda: not any(process.is_running() for process in seen), "every process to end")
    await until(lambda: not list(stack.folder.glob("state/*/*/workers/*")), "every worker's folder to go")
    for mounts in Path("/proc").glob("[0-9]*/mountinfo"):
        with contextlib.suppress(OSError):
            assert str(stack.folder) not in mounts.read_text(), f"{mounts} still has a mount"
