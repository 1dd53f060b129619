"""Keeps a bundle's workers running as Ray actors, as many as its demand needs.

An actor that Ray has not placed is pending: Ray's autoscaler sees it, and the broker does not. One that dies is
replaced under a new id, since its episodes died with it. A lost cluster is joined again when it returns.

The launcher never calls Ray itself. It gives orders to a driver process, and hears its news:

    Connect    ->  Connected, or a BrokerError
    Create     ->  Placed, once Ray has found the actor a node
    RunWorker  ->  Ended, once the worker in the actor has ended
    Kill       ->  no news
"""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from broker.console.options import LogOptions
from broker.episodes import BrokerError, Health
from broker.launchers.launched_workers import LEAVING, POLL_INTERVAL, ExitGrace, LaunchedWorkers
from broker.launchers.ray.dial_back import address_to_dial
from broker.launchers.ray.driver_link import DriverLink, start_driver
from broker.settings.options import BrokerOptions, BundleTable
from broker.workers.ray.messages import Connect, Connected, Create, Ended, Kill, Placed, RunWorker
from broker.workers.ray.needs import Needs
from broker.workers.scratch import new_worker_id
from broker.workers.worker import Assignment

ID_PREFIX = "ray-"
_CONNECT_TIMEOUT = 180.0
_STRAGGLERS = 15.0
"""Seconds that start-up waits for Ray to place the rest of the minimum, once one worker is ready."""
_NODE_HICCUP = 20.0
"""Seconds that start-up asks again for actors that die before they are placed, as they may on a node that has just
joined. Ray remembers a runtime environment's failure for 10 s."""
_HICCUP_PAUSE = 2.0

log = logging.getLogger(__name__)
CALM = 10.0
"""Seconds. Long enough to span the gaps in a batch, and short enough to hand CPUs back between jobs."""


class Scale:
    """How many workers a bundle should have: enough for its demand at once, and fewer only after a calm."""

    def __init__(self) -> None:
        self._needed_at: dict[int, float] = {}
        """When each number of workers was last needed."""

    def wanted(self, table: BundleTable, demand: int, now: float) -> int:
        self._needed_at[math.ceil(demand / table.ray_slots)] = now
        self._needed_at = {count: at for count, at in self._needed_at.items() if now - at < CALM}
        most = table.max_workers or max(table.workers, 1)
        peak = max(self._needed_at)
        return max(table.workers, min(peak, most))


@dataclass
class _Actor:
    placed: bool = False
    grace: ExitGrace = field(default_factory=ExitGrace)


class RayLauncher:
    def __init__(
        self, workers: LaunchedWorkers, options: BrokerOptions, port: int, template: Assignment, logs: LogOptions
    ) -> None:
        self._workers = workers
        self._options = options
        self._port = port
        self._template = template
        self._logs = logs
        self._scale = Scale()
        self._actors: dict[str, _Actor] = {}
        self._room = math.inf
        """Workers that would fit on the nodes that the cluster had at start-up."""
        self._had_room_at = time.monotonic()
        self._first_ready_at = math.inf
        self._first_hiccup_at = math.inf
        self._create_after = 0.0
        self._started = False
        self._failure: BrokerError | None = None

    def has_started(self) -> bool:
        """Raises `BrokerError` if it never will."""
        if self._failure:
            raise self._failure
        return self._started

    async def run(self) -> None:
        workers = self._workers
        while not (workers.closing.is_set() or self._failure):
            try:
                async with start_driver(self._options.ray) as driver:
                    await _first_of(self._serve(driver), self._until_closed())
            except BrokerError as error:
                if not self._started:
                    self._failure = error
                # With no actor to lose, a failed start is made up, so that the queue does not wait in vain.
                for worker_id in list(self._actors) or [new_worker_id()]:
                    self._ended(worker_id, f"lost Ray: {error}".removesuffix("."))
                await _first_of(asyncio.sleep(workers.restart_pause), workers.closing.wait())

    async def _until_closed(self) -> None:
        await self._workers.closing.wait()
        while self._actors:
            await asyncio.sleep(POLL_INTERVAL)

    async def _serve(self, driver: DriverLink) -> None:
        driver.order(Connect(self._options.ray, self._workers.version.spec))
        try:
            news = await asyncio.wait_for(driver.news(), _CONNECT_TIMEOUT)
        except TimeoutError:
            raise BrokerError(f"Ray at {self._options.ray} does not answer. Check `ray status`.") from None
        if isinstance(news, BrokerError):
            raise news
        assert isinstance(news, Connected)
        self._template = replace(self._template, broker=address_to_dial(self._options, self._port, news))
        if not self._started:
            self._check_room(news)
        await _first_of(self._hear(driver), self._tend(driver))

    def _check_room(self, cluster: Connected) -> None:
        needs = Needs.of(self._workers.table)
        self._room = sum(map(needs.room_on, cluster.nodes))
        if self._room:
            return
        if not any(node.grouped for node in cluster.nodes):
            raise self._no_room("no Ray node has what a worker asks for")
        log.info("waiting for Ray's autoscaler to add a node with %s", needs, extra={"bundle": self._workers.name})

    def _no_room(self, cause: str) -> BrokerError:
        return BrokerError(
            f'bundle "{self._workers.name}": {cause} ({Needs.of(self._workers.table)}). '
            "Ask for less with --ray-cpus, --ray-memory or --ray-resources, or add a node."
        )

    async def _hear(self, driver: DriverLink) -> None:
        while True:
            match await driver.news():
                case Placed(worker_id, node) if worker_id in self._actors and not self._workers.closing.is_set():
                    self._put_to_work(driver, worker_id, node)
                case Ended(worker_id, cause) if worker_id in self._actors:
                    if not self._forgive(worker_id, cause):
                        self._ended(worker_id, cause)

    def _put_to_work(self, driver: DriverLink, worker_id: str, node: str) -> None:
        self._actors[worker_id].placed = True
        self._had_room_at = time.monotonic()
        self._workers.expect(worker_id)
        assignment = replace(self._template, id=worker_id, slots=self._workers.table.ray_slots, host=node)
        driver.order(RunWorker(assignment, self._logs, self._options.drain_timeout))

    def _forgive(self, worker_id: str, cause: str) -> bool:
        """One failed start ends start-up, but an actor that was never placed says nothing about the bundle."""
        if self._started or self._actors[worker_id].placed:
            return False
        now = time.monotonic()
        self._first_hiccup_at = min(self._first_hiccup_at, now)
        if now - self._first_hiccup_at > _NODE_HICCUP:
            return False
        log.warning("asking Ray for another worker, since one %s", cause, extra={"bundle": self._workers.name})
        del self._actors[worker_id]
        self._create_after = now + _HICCUP_PAUSE
        return True

    def _ended(self, worker_id: str, cause: str) -> None:
        if not self._actors.pop(worker_id, _Actor()).placed:
            self._workers.expect(worker_id)  # so that it counts as a failed start
        self._workers.exited(worker_id, cause)

    async def _tend(self, driver: DriverLink) -> None:
        while True:
            now = time.monotonic()
            for worker_id, actor in list(self._actors.items()):
                if actor.grace.has_run_out(self._health(worker_id), now):
                    driver.order(Kill(worker_id))
                    self._ended(worker_id, "was ended")
            self._keep(driver, self._wanted(now))
            if not self._started:
                self._started = self._enough_to_start(now)
            await asyncio.sleep(POLL_INTERVAL)

    def _health(self, worker_id: str) -> Health:
        return self._workers.health(worker_id) if self._actors[worker_id].placed else Health.JOINING

    def _wanted(self, now: float) -> int:
        workers = self._workers
        if workers.closing.is_set():
            return 0
        # Even with no demand, it takes a worker to learn the catalog, and to show that workers can start again.
        unproven = not self._started or workers.failed_starts > 0
        wanted = self._scale.wanted(workers.table, max(workers.demand, unproven), now) + workers.has_suspects
        return min(wanted, workers.table.max_workers or wanted)

    def _keep(self, driver: DriverLink, wanted: int) -> None:
        workers = self._workers
        actors = self._actors
        staying = [worker for worker in actors if self._health(worker) not in LEAVING]
        # Only idle workers go: first those that are not ready yet, and among equals the newest.
        idle = [worker for worker in reversed(staying) if not workers.held(worker)]
        idle.sort(key=self._is_ready)
        for worker_id in idle[: max(0, len(staying) - wanted)]:
            if actors[worker_id].placed:
                workers.retire(worker_id)
            else:
                driver.order(Kill(worker_id))
                del actors[worker_id]
        if time.monotonic() < self._create_after or not workers.may_launch(map(self._health, actors)):
            return
        for _ in range(wanted - len(staying)):
            worker_id = ID_PREFIX + new_worker_id()
            driver.order(Create(worker_id, Needs.of(workers.table)))
            actors[worker_id] = _Actor()

    def _is_ready(self, worker_id: str) -> bool:
        return self._health(worker_id) is Health.READY

    def _enough_to_start(self, now: float) -> bool:
        table = self._workers.table
        ready = sum(map(self._is_ready, self._actors))
        placed = sum(actor.placed for actor in self._actors.values())
        if not placed and now - self._had_room_at > table.deploy_timeout:
            raise self._no_room(f"Ray found no room for a worker within deploy-timeout, {table.deploy_timeout:g} s")
        if not ready or ready < placed:
            return False
        self._first_ready_at = min(self._first_ready_at, now)
        expected = min(table.workers, self._room or math.inf)  # with no room yet, an autoscaler may add any amount
        if ready < expected and now - self._first_ready_at < _STRAGGLERS:
            return False
        if ready < table.workers:
            message = "starting with %d of %d workers; the rest join when Ray has room for them"
            log.warning(message, ready, table.workers, extra={"bundle": self._workers.name})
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
