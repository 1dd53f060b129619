"""Keeps a bundle's workers running as Ray actors, as many as its demand needs.

An actor that Ray has not placed is pending: Ray's autoscaler sees it, and the roster does not. One that dies is
replaced under a new id, since its episodes died with it. A lost cluster is joined again when it returns.
"""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from typing import Any

from broker.console.options import LogOptions
from broker.episodes import BrokerError
from broker.settings import BrokerOptions
from broker.workers.launcher import POLL_INTERVAL, Health, Roster, restart_pause
from broker.workers.ray.job import Job, start_job
from broker.workers.ray.messages import Connect, Connected, Create, Ended, Kill, Placed, Play, Refused
from broker.workers.ray.request import Request
from broker.workers.ray.route import address_to_dial
from broker.workers.ray.scale import Scale
from broker.workers.scratch import new_worker_id
from broker.workers.worker import Assignment

ID_PREFIX = "ray-"
_CONNECT_TIMEOUT = 180.0
_DIAL_TIMEOUT = 120.0
_EXIT_GRACE = 3.0
_STRAGGLERS = 15.0
"""Seconds that start-up waits for Ray to place the rest of the minimum, once one worker is ready."""

log = logging.getLogger(__name__)


@dataclass
class _Actor:
    placed: bool = False
    gone_since: float | None = None


class RayLauncher:
    def __init__(self, roster: Roster, options: BrokerOptions, port: int, template: Assignment) -> None:
        self._roster = roster
        self._options = options
        self._port = port
        self._template = template
        self._scale = Scale()
        self._actors: dict[str, _Actor] = {}
        self._room = math.inf
        self._exited_at = 0.0
        self._launched_at = time.monotonic()
        self._first_ready_at = math.inf
        self._started = False
        self._failure: BrokerError | None = None

    def has_started(self) -> bool:
        """Raises `BrokerError` if it never will."""
        if self._failure:
            raise self._failure
        return self._started

    async def run(self) -> None:
        roster = self._roster
        while not (roster.closing.is_set() or self._failure):
            try:
                async with start_job(self._options.ray) as job:
                    await _first_of(self._serve(job), self._until_closed())
            except BrokerError as error:
                if not self._started:
                    self._failure = error
                # With no actor to lose, one that could not start stands in, so that the queue does not wait in vain.
                for worker_id in list(self._actors) or [new_worker_id()]:
                    self._ended(worker_id, f"lost Ray: {error}".removesuffix("."))
                await _first_of(asyncio.sleep(restart_pause(roster.failed_starts)), roster.closing.wait())

    async def _until_closed(self) -> None:
        await self._roster.closing.wait()
        while self._actors:
            await asyncio.sleep(POLL_INTERVAL)

    async def _serve(self, job: Job) -> None:
        job.order(Connect(self._options.ray, self._roster.table.spec))
        try:
            news = await asyncio.wait_for(job.news(), _CONNECT_TIMEOUT)
        except TimeoutError:
            raise BrokerError(f"Ray at {self._options.ray} does not answer. Check `ray status`.") from None
        if isinstance(news, Refused):
            raise BrokerError(news.cause)
        assert isinstance(news, Connected)
        self._template = replace(self._template, broker=address_to_dial(self._options, self._port, news))
        if not self._started:
            self._check_room(news)
        await _first_of(self._hear(job), self._tend(job))

    def _check_room(self, cluster: Connected) -> None:
        request = Request.of(self._roster.table)
        self._room = sum(map(request.room_on, cluster.nodes))
        if self._room:
            return
        if not any(node.grouped for node in cluster.nodes):
            raise self._no_room("no Ray node has what a worker asks for")
        log.info("waiting for Ray's autoscaler to add a node with %s", request, extra={"bundle": self._roster.name})

    def _no_room(self, cause: str) -> BrokerError:
        return BrokerError(
            f'bundle "{self._roster.name}": {cause} ({Request.of(self._roster.table)}). '
            "Ask for less with --ray-cpus, --ray-memory or --ray-resources, or add a node."
        )

    async def _hear(self, job: Job) -> None:
        roster, options = self._roster, self._options
        logs = LogOptions(log_level=options.log_level, log_json=options.log_json)
        while True:
            match await job.news():
                case Placed(worker_id, node) if (actor := self._actors.get(worker_id)) and not roster.closing.is_set():
                    actor.placed = True
                    roster.expect(worker_id, _DIAL_TIMEOUT)
                    slots = roster.table.ray_slots
                    assignment = replace(self._template, id=worker_id, bundle=roster.name, slots=slots, host=node)
                    job.order(Play(assignment, logs, options.drain_timeout))
                case Ended(worker_id, cause) if worker_id in self._actors:
                    self._ended(worker_id, cause)

    def _ended(self, worker_id: str, cause: str) -> None:
        if not self._actors.pop(worker_id, _Actor()).placed:
            self._roster.expect(worker_id)  # so that it counts as a failed start
        self._exited_at = time.monotonic()
        self._roster.exited(worker_id, cause)

    async def _tend(self, job: Job) -> None:
        while True:
            now = time.monotonic()
            for worker_id, actor in list(self._actors.items()):
                if self._health(worker_id) is Health.GONE:
                    actor.gone_since = actor.gone_since or now
                    if now - actor.gone_since > _EXIT_GRACE:
                        job.order(Kill(worker_id))
                        self._ended(worker_id, "was ended")
            self._keep(job, self._wanted(now))
            if not self._started:
                self._started = self._enough_to_start(now)
            await asyncio.sleep(POLL_INTERVAL)

    def _health(self, worker_id: str) -> Health:
        return self._roster.health(worker_id) if self._actors[worker_id].placed else Health.JOINING

    def _wanted(self, now: float) -> int:
        roster = self._roster
        if roster.closing.is_set():
            return 0
        # Even with no demand, it takes a worker to learn the catalog, and to show that workers can start again.
        unproven = not self._started or roster.failed_starts > 0
        return self._scale.wanted(roster.table, max(roster.demand, unproven), now)

    def _keep(self, job: Job, wanted: int) -> None:
        roster, actors = self._roster, self._actors
        staying = [worker for worker in actors if self._health(worker) not in (Health.DRAINING, Health.GONE)]
        idle = sorted((worker for worker in reversed(staying) if not roster.held(worker)), key=self._is_ready)
        for worker_id in idle[: max(0, len(staying) - wanted)]:
            if actors[worker_id].placed:
                roster.retire(worker_id)
            else:
                job.order(Kill(worker_id))
                del actors[worker_id]
        ending = any(self._health(worker) is Health.GONE for worker in actors)
        pausing = time.monotonic() - self._exited_at < restart_pause(roster.failed_starts)
        if not (roster.failed_starts and (ending or pausing)):
            for _ in range(wanted - len(staying)):
                worker_id = ID_PREFIX + new_worker_id()
                job.order(Create(worker_id, Request.of(roster.table)))
                actors[worker_id] = _Actor()

    def _is_ready(self, worker_id: str) -> bool:
        return self._health(worker_id) is Health.READY

    def _enough_to_start(self, now: float) -> bool:
        table, ready = self._roster.table, sum(map(self._is_ready, self._actors))
        placed = sum(actor.placed for actor in self._actors.values())
        if not placed and now - self._launched_at > table.deploy_timeout:
            raise self._no_room(f"Ray found no room for a worker within deploy-timeout, {table.deploy_timeout:g} s")
        if not ready or ready < placed:
            return False
        self._first_ready_at = min(self._first_ready_at, now)
        if ready < min(table.workers, self._room or math.inf) and now - self._first_ready_at < _STRAGGLERS:
            return False
        if ready < table.workers:
            message = "starting with %d of %d workers; the rest join when Ray has room for them"
            log.warning(message, ready, table.workers, extra={"bundle": self._roster.name})
        return True


async def _first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs them until one returns or raises, and cancels the rest."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
