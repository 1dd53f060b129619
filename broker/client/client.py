"""The async client: episodes over one stream, and the broker's other RPCs."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import grpc

from broker.client.episode import Episode, Habits
from broker.client.link import BROKER_TIMEOUT, Link
from broker.episodes import DEFAULT_ADDRESS, DEFAULT_JOB, BrokerError, Catalog, EpisodeFailed, Output, Task
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from broker.wire.channel import Credentials, dial, explain
from broker.wire.stream import Break

_STATUS_TIMEOUT = 10.0


def new_episode_id() -> str:
    """Unguessable, and in order of time so that the journal's index only grows at its end."""
    return f"{int(time.time()):08x}{secrets.token_hex(12)}"


class Client:
    """Use as `async with Client(address) as client`. It reconnects by itself, and may start before its broker.

    `timeout` is how long a request waits for a broker that is away before its episode is masked. `max_held` and
    `max_waiting` are for relays of HTTP, and are described at `Hello` in the proto. With `probe`, its episodes are
    played only to learn of their tasks, and the broker leaves them out of its results.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        job: str = DEFAULT_JOB,
        credentials: Credentials | None = None,
        timeout: float = BROKER_TIMEOUT,
        max_held: int = 0,
        max_waiting: int = 0,
        probe: bool = False,
    ) -> None:
        self.address = address
        self.job = job
        self._credentials = credentials or Credentials()
        self._timeout = timeout
        self._probe = probe
        self._link = Link(address, self._credentials, timeout, max_held, max_waiting, codec.valid(job))
        self._habits = Habits()

    async def __aenter__(self) -> Self:
        self._running = asyncio.create_task(self._link.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._link.flush()
        finally:
            self._running.cancel()
            await asyncio.wait([self._running])

    @property
    def connected(self) -> bool:
        return self._link.is_up

    @contextlib.asynccontextmanager
    async def play(
        self,
        bundle: str = "",
        split: str = "",
        index: int = 0,
        *,
        task_id: str = "",
        task_digest: str = "",
        row: bytes = b"",
    ) -> AsyncIterator[Episode]:
        """Seeds an episode, and closes it at the end of the block unless it was verified.

        The block begins while the episode is still queued or deploying. A failed seed shows in its first call or in
        its verdict. `row` is for a Gym server, which has no splits.
        """
        episode = self.episode(new_episode_id())
        task = Task(split, index, task_id, row=row, digest=task_digest)
        try:
            with contextlib.suppress(EpisodeFailed):
                await episode.seed(bundle, self.job, task, probe=self._probe)
            yield episode
        finally:
            episode.give_up()

    def episode(self, episode_id: str) -> Episode:
        """The episode with this id, whichever client seeded it."""
        return Episode(self._link, self._habits, episode_id)

    async def aggregate(self, bundle: str, request: bytes) -> Output | None:
        """For a relay of HTTP: what the bundle's Gym server answers at /aggregate_metrics, or None if it has none.

        Raises `EpisodeFailed` if the broker or the server cannot be reached.
        """
        if self._habits.whole_rows is False and not self.connected:
            return None
        reply = await self._link.ask(pb.Request(aggregate=pb.Aggregate(bundle=bundle)))
        if reply.refusal:
            whole = pb.Request(aggregate=pb.Aggregate(bundle=bundle, request=request), whole=True)
            reply = await self._link.ask(whole, len(request))
        if reply.HasField("failure"):
            raise EpisodeFailed(reply.failure.kind, reply.failure.reason)
        return codec.decode_output(reply.output) if reply.HasField("output") else None

    async def describe(self, bundle: str = "") -> tuple[str, Catalog]:
        """The bundle's name and catalog."""
        async with self._stub() as stub:
            describe = partial(stub.Describe, metadata=self._credentials.metadata, timeout=self._timeout)
            first = await describe(pb.DescribeRequest(bundle=bundle, start=0))
            catalog = codec.decode_catalog(first.catalog)
            tasks = list(catalog.tasks)
            reply = first
            while reply.more:
                reply = await describe(pb.DescribeRequest(bundle=first.bundle, start=len(tasks)))
                if reply.catalog_digest != first.catalog_digest:
                    raise BrokerError(f'the tasks of bundle "{first.bundle}" changed while they were read. Try again.')
                tasks.extend(map(codec.decode_task, reply.catalog.tasks))
        return first.bundle, replace(catalog, tasks=tuple(tasks))

    async def status(self) -> dict[str, Any]:
        """What `episode-broker status --json` prints."""
        return codec.as_dict(await self._unary("Status", pb.StatusRequest(), _STATUS_TIMEOUT))

    async def warm(self, bundle: str = "", *, split: str = "", tasks: Iterable[Task] = (), copies: int = 1) -> int:
        """Deploys a split, or the given tasks, ahead of their seeds as slots allow. Returns how many episodes."""
        request = pb.WarmRequest(bundle=bundle, split=split, tasks=map(codec.encode_reference, tasks), copies=copies)
        return int((await self._unary("Warm", request, self._timeout)).episodes)

    async def drain(self, timeout: float | None = None) -> int:
        """Tells the broker to finish. Returns how many episodes are still open."""
        return int((await self._unary("Drain", pb.DrainRequest(timeout=timeout), self._timeout)).open)

    async def cancel(self, episode: str = "", *, job: str = "") -> int:
        """Masks one episode, or every open episode of a job, and frees their slots. Returns how many were open."""
        if bool(episode) == bool(job):
            raise BrokerError("name either an episode or a job to cancel.")
        request = pb.CancelRequest(job=codec.valid(job)) if job else pb.CancelRequest(episode=codec.valid(episode))
        return int((await self._unary("Cancel", request, self._timeout)).cancelled)

    async def reload(self) -> list[str]:
        """Has the broker take up its config and its bundles' files. Returns what changed, a line for each thing."""
        return list((await self._unary("Reload", pb.ReloadRequest(), None)).changes)

    def list_episodes(self, query: pb.ListEpisodesRequest) -> AsyncIterator[pb.ListEpisodesResponse]:
        return self._search("ListEpisodes", query)

    def list_tasks(self, query: pb.ListTasksRequest) -> AsyncIterator[pb.ListTasksResponse]:
        return self._search("ListTasks", query)

    async def _search(self, method: str, query: object) -> AsyncIterator[Any]:
        """A long journal on a busy host takes minutes, so the timeout is only for the broker to take the question."""
        async with self._stub() as stub:
            call = getattr(stub, method)(query, metadata=self._credentials.metadata)
            try:
                await asyncio.wait_for(call.initial_metadata(), self._timeout)
            except TimeoutError:
                raise explain(self.address, Break("", grpc.StatusCode.DEADLINE_EXCEEDED)) from None
            async for answer in call:
                yield answer

    async def _unary(self, method: str, request: object, timeout: float | None) -> Any:
        async with self._stub() as stub:
            return await getattr(stub, method)(request, metadata=self._credentials.metadata, timeout=timeout)

    @contextlib.asynccontextmanager
    async def _stub(self) -> AsyncIterator[Any]:
        """A call may take any time while the broker answers pings."""
        try:
            async with dial(self.address, self._credentials, max_silence=self._timeout) as channel:
                yield BrokerServiceStub(channel)  # type: ignore[no-untyped-call]
        except grpc.aio.AioRpcError as error:
            raise explain(self.address, Break(error.details() or "", error.code())) from None
