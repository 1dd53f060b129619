"""What a chaos run plays on: a broker, workers and facades, and the turns that their faults take."""

import asyncio
from collections import Counter

from broker.client import Client
from broker.episodes import BrokerError
from tests.chaos.events import Events
from tests.stack import until

WORKERS = 3
LONGEST_CALM = 1.5
"""Seconds between two faults of a series."""
ORPHAN_TIMEOUTS = ["--idle-timeout=30", "--queue-timeout=60"]
"""A seed whose reply is lost leaves an episode that nobody plays. These end it, in its slot or set aside."""


class Cluster:
    """A subclass's `start` sets `broker`, `workers` (those started by hand) and `fronts` (where rollouts are sent)."""

    def __init__(self, stack, chance):
        self.stack = stack
        self.chance = chance
        self.inflicted = Counter()
        self.finished = asyncio.Event()
        """The last rollout has ended."""
        self.events = Events(self)

    async def stop(self):
        """Ends what the stack does not."""

    def series(self):
        """Lists of faults. Those of one list take turns, and the lists run side by side."""
        raise NotImplementedError

    def may_mask(self, kind):
        """Whether its faults are a reason for this kind of failure."""
        raise NotImplementedError

    def fronts_for(self, player):
        """Where this one of the concurrent players sends its requests."""
        return self.fronts

    def dial_flags(self, role):
        return [f"--broker={self.broker.address}"]

    def admin(self):
        return Client(self.broker.address)

    async def status(self):
        """Waits for a broker that is being restarted."""

        async def answer():
            try:
                return await self.admin().status()
            except BrokerError:
                return None

        return await until(answer, "the broker's status")

    async def ready_workers(self):
        return [worker for worker in (await self.status())["workers"] if worker["health"] == "ready"]

    async def until_at_rest(self):
        """Until it has the workers that it began with: none is missing, temporary, or of an earlier version."""

        async def is_at_rest():
            status = await self.status()
            [bundle] = status["bundles"]
            healths = [worker["health"] for worker in status["workers"]]
            pids = [worker["pid"] for worker in status["workers"]]
            are_back = all(worker.pid in pids for worker in self.workers)
            return are_back and healths == ["ready"] * WORKERS and not bundle["earlier_versions"]

        await until(is_at_rest, f"{WORKERS} ready workers, and no other")

    def has_had_every_fault(self):
        return all(self.inflicted[fault.__name__] for faults in self.series() for fault in faults)

    async def afflict(self, faults):
        """Inflicts each of these faults in turn, in a new order each round, until the rollouts have finished."""
        while True:
            for fault in self.chance.sample(faults, len(faults)):
                await self.lasting(LONGEST_CALM)
                if self.finished.is_set():
                    return
                await fault()
                self.inflicted[fault.__name__] += 1

    async def lasting(self, longest):
        await asyncio.sleep(self.chance.uniform(0.1, longest))
