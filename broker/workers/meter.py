"""What a worker's episodes use and what its host has left, for the broker to choose its slots by."""

import asyncio
import contextlib
import math
import os
import resource
import time
from collections.abc import Collection

import psutil

from broker.host import cpu, memory
from broker.sandbox.linux.processes import share_of_memory
from broker.wire import broker_pb2 as pb
from broker.workers.cleanup.descendants import has_limit_tag
from broker.workers.player import Player

_REST = 20
"""Times as long as a look at the processes has taken, so that looking uses little of one core."""
_HEEDED_FOR = 10.0


class Footprint:
    """The memory of one episode, from looks at that of the worker and all that it has started."""

    def __init__(self) -> None:
        self.when_empty = 0
        """What the worker keeps between episodes, such as its libraries, is no episode's."""
        self._latest = (0, 0)
        self._heaviest = (0, 0)
        """Each is the bytes in all, and the episodes that they are put down to."""
        self._most = 0
        """Episodes at once since it was empty. A heap need not shrink as they end."""

    def note(self, used: int, episodes: int) -> None:
        if not episodes:
            self.when_empty = used
        self._most = max(self._most, episodes) if episodes else 0
        self._latest = (used, episodes)
        self._heaviest = max(self._heaviest, (used, self._most), key=self._for_each)

    @property
    def of_all(self) -> int:
        used, _ = self._latest
        return max(0, used - self.when_empty)

    @property
    def of_one(self) -> int:
        """At its most, since a step's rollouts all reach their peaks at about the same time."""
        return max(self._for_each(self._heaviest), self._for_each(self._latest))

    def _for_each(self, look: tuple[int, int]) -> int:
        used, episodes = look
        return max(0, used - self.when_empty) // episodes if episodes else 0


class Meter:
    def __init__(self, worker_id: str, players: Collection[Player]) -> None:
        """`players` is a live view."""
        self.scored = 0
        self._worker_id = worker_id
        self._players = players
        self._footprint = Footprint()
        self._scored_at_look = 0
        self._look_at = 0.0
        self._load = pb.Load()
        self._reported_at = -math.inf
        self._cpu: cpu.Reading = {}
        self._own_cpu = self._read_own_cpu()

    @property
    def is_heeded(self) -> bool:
        """The broker sets this worker's slots by it."""
        return time.monotonic() - self._reported_at < _HEEDED_FOR

    async def look(self) -> None:
        """At the processes' memory, unless it is too soon. With a thousand of them that takes a second."""
        if time.monotonic() < self._look_at:
            return
        self._look_at = math.inf
        episodes = len(self._players)
        scored = self.scored
        seconds = 0.0
        try:
            with contextlib.suppress(OSError):  # such as for want of a descriptor
                used, seconds = await asyncio.to_thread(_timed_memory_of, self._worker_id)
                came_and_went = self.scored - scored
                self._footprint.note(used, max(episodes, len(self._players), came_and_went))
                self._scored_at_look = scored
        finally:
            self._look_at = time.monotonic() + _REST * seconds

    def load(self) -> pb.Load:
        """Its CPU is since the last. A worker that cannot open a file reports just that."""
        self._reported_at = time.monotonic()
        try:
            self._load = self._read()
        except OSError:
            self._load.descriptors = self._load.descriptor_limit
        return self._load

    def _read(self) -> pb.Load:
        allowance = memory.allowance()
        earlier, self._cpu = self._cpu, cpu.read()
        own_earlier, self._own_cpu = self._own_cpu, self._read_own_cpu()
        return pb.Load(
            allowance=allowance.name,
            memory_limit=allowance.limit,
            memory_available=allowance.available,
            memory_when_empty=self._footprint.when_empty,
            memory_of_all=self._footprint.of_all,
            memory_of_one=self._footprint.of_one,
            scored=self._scored_at_look,
            deployed=sum(player.is_deployed for player in self._players),
            cores=cpu.usable_cores(),
            host_cpu=cpu.busy_percent(earlier, self._cpu),
            own_cpu=cpu.busy_percent(own_earlier, self._own_cpu),
            descriptors=psutil.Process().num_fds(),
            descriptor_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        )

    @staticmethod
    def _read_own_cpu() -> cpu.Reading:
        return {None: cpu.Seconds(time.process_time(), time.monotonic())}


def _timed_memory_of(worker_id: str) -> tuple[int, float]:
    began = time.thread_time()
    family = {os.getpid(), *(pid for pid in psutil.pids() if has_limit_tag(pid, worker_id))}
    return sum(map(share_of_memory, family)), time.thread_time() - began
