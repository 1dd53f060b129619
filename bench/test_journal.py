"""What transcripts cost a rollout, and what a search of a long journal costs the calls in progress."""

import asyncio
import contextlib
import time
from functools import partial

from bench.contenders import TALLY
from bench.load import Rollout, repeat, together
from bench.servers.tally import TOOL
from bench.transcripts import tally_row
from broker.client import Client
from broker.client.client import new_episode_id
from broker.journal.store import END, OTHER, SEED, Store
from broker.wire import broker_pb2 as pb
from examples.ports import free_port
from tests.stack import gym_session

OUTPUT_BYTES = 2048
FULL_JOURNAL = "--journal-size=16"
"""So that old transcripts are being forgotten, as in any long run."""
TASKS = 10_000
CALLERS = 8


def test_transcripts(trial, benchmark, arena):
    async def rollouts(contender):
        async with gym_session() as session:

            def play(number):
                return Rollout(session, contender, tally_row(number)).play(width=OUTPUT_BYTES)

            return await contender.meter.measure(repeat(play, trial.size(256, 32), trial.size(1, 0.2)))

    started = trial.start(
        no_transcripts=partial(arena.ours, 8192, FULL_JOURNAL, "--no-transcripts"),
        ours=partial(arena.ours, 8192, FULL_JOURNAL),
    )
    for contender in [*started.values()] * trial.size(3, 1):
        trial.runner.run(rollouts(contender))
    trial.compare(benchmark, started, rollouts, rounds=15)


def write_journal(folder, episodes):
    """Of finished episodes with one call each, which would take a quarter of an hour to play. Rewards all differ."""
    now = time.time()

    def stored(**kind):
        return pb.Event(at=now, **kind).SerializeToString()

    tasks = ({"split": "train", "index": index, "task_id": f"task-{index}"} for index in range(TASKS))
    seeds = [stored(seeded={"seed": {"bundle": "tally", "job": "train", "task": task}}) for task in tasks]
    between = [
        stored(placed={"worker": "0" * 12, "slot": 1 << 60}),
        stored(started={}),
        stored(called={"number": 1, "client": "0" * 16, "call": {"tool": TOOL, "arguments": b"{}"}}),
        stored(answered={"step": 1, "digest": bytes(16)}),
        stored(scoring={}),
    ]
    folder.mkdir(mode=0o700)
    with contextlib.closing(Store(folder, writable=True)) as store:
        for start in range(0, episodes, 1000):
            values = []
            for number in range(start, start + 1000):
                episode = new_episode_id()
                values += (episode, SEED, seeds[number % TASKS])
                for event in between:
                    values += (episode, OTHER, event)
                values += (episode, END, stored(ended={"reward": number / episodes}))
            store.append(values)


def test_tasks_query(trial, benchmark, arena):
    episodes = trial.size(1_000_000, 10_000)
    folder = arena.stack.folder / "long"
    write_journal(folder, episodes)
    web = f"127.0.0.1:{free_port()}"
    flags = f"--state-dir={folder}", "--journal-size=4096", f"--web={web}"
    contender = trial.runner.run(arena.ours(CALLERS, *flags, source=TALLY))

    async def get(path, wanted):
        async with gym_session() as session, session.get(f"http://{web}/{path}") as reply:
            assert wanted in await reply.text()

    chart = partial(get, "rewards.json?bundle=tally", f'"scored": {episodes}')
    page_of_tasks = partial(get, "tasks?bundle=tally&job=train&sort=-mean&page=2", f"{TASKS:,} tasks")
    trial.runner.run(chart())  # which waits until the broker has read its journal, as it does once after its start

    async def sum_up_tasks():
        pages = Client(contender.broker).list_tasks(pb.ListTasksRequest(job="train"))
        assert sum([result.scored async for page in pages for result in page.results]) == episodes

    async def calls_during(meanwhile):
        """Each caller plays whole rollouts, since seeds and verdicts wait for the journal. Every request is timed."""
        other_work = asyncio.ensure_future(meanwhile())
        latencies = []

        async def caller(session, number):
            while not other_work.done():
                rollout = Rollout(session, contender, tally_row(number))
                for request in (rollout.seed, *[rollout.add] * 8, rollout.finish):
                    began = time.perf_counter()
                    await request()
                    latencies.append(time.perf_counter() - began)

        async with gym_session() as session:
            await together(caller(session, number) for number in range(CALLERS))
        await other_work
        return latencies

    entrants = {"no_query": partial(asyncio.sleep, trial.size(4, 0.2)), "during_tasks": sum_up_tasks}
    entrants |= {"during_chart": chart, "during_page": page_of_tasks}
    trial.compare(benchmark, entrants, lambda meanwhile: contender.meter.measure(calls_during(meanwhile)))
