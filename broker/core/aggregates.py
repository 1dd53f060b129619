"""Passes requests for a Gym server's own statistics to a worker, and its answers back.

Such a request belongs to no episode, and takes no slot. It changes nothing, so it is in no journal, and is simply given
to another worker if the first goes away.
"""

from dataclasses import dataclass

from broker.core.client_stream import ClientStream
from broker.core.loop import EffectLoop
from broker.core.workers import BundleWorkers, Member, WorkerConnection
from broker.episodes import BrokerError, Failure, Kind, choose_bundle
from broker.wire import broker_pb2 as pb
from broker.wire import codec


@dataclass(slots=True)
class _Pending:
    stream: ClientStream
    request_id: int
    bundle: str
    request: bytes
    since: float
    given_to: tuple[Member, WorkerConnection] | None = None

    @property
    def is_in_hand(self) -> bool:
        """Whether a worker has it, and is still on the stream that brought it."""
        if self.given_to is None:
            return False
        member, connection = self.given_to
        return member.connection is connection


class Aggregates:
    def __init__(self, loop: EffectLoop, workers: dict[str, BundleWorkers]) -> None:
        """`workers` are those of each bundle's current version."""
        self._loop = loop
        self._workers = workers
        self._pending: dict[int, _Pending] = {}
        """By the number that stands for a slot's in the command and its report."""

    def __contains__(self, number: int) -> bool:
        return number in self._pending

    def ask(self, stream: ClientStream, frame: pb.Request) -> None:
        try:
            served = self._workers[choose_bundle(frame.aggregate.bundle, self._workers)].served
        except BrokerError:
            served = None
        if served is None or not served.is_gym_server:
            stream.connection.send(pb.Reply(id=frame.id, done=codec.SIGNAL))
        elif not frame.whole:
            stream.connection.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
        else:
            number = self._loop.pool.unused_number()
            self._pending[number] = _Pending(stream, frame.id, served.name, frame.aggregate.request, self._loop.now)
            self._tend(number)

    def receive(self, report: pb.Report) -> None:
        self._answer(report.slot, pb.Reply(output=report.output))

    def tick(self) -> None:
        for number in list(self._pending):
            self._tend(number)

    def _tend(self, number: int) -> None:
        pending = self._pending[number]
        workers = self._workers.get(pending.bundle)
        if self._loop.clients.get(pending.stream.client) is not pending.stream:
            del self._pending[number]  # if its client lives, it asks again
        elif workers is None or not workers.served.is_gym_server:
            self._fail(number, Failure(Kind.SHUTDOWN, f'a reload has taken the Gym server of "{pending.bundle}" away.'))
        elif self._loop.now - pending.since >= (timeout := workers.served.table.call_timeout):
            silent = "the server did not answer" if pending.is_in_hand else "no worker was there"
            self._fail(number, Failure(Kind.CALL_TIMEOUT, f"{silent} within call-timeout ({timeout:g} s)."))
        elif not pending.is_in_hand:
            self._give(number, workers)

    def _give(self, number: int, workers: BundleWorkers) -> None:
        pending = self._pending[number]
        for member in workers.members.values():
            if member.connection and member.worker.usable:
                pending.given_to = member, member.connection
                member.connection.send(pb.Command(slot=number, aggregate=pending.request), len(pending.request))
                return

    def _fail(self, number: int, failure: Failure) -> None:
        self._answer(number, pb.Reply(failure=codec.encode_failure(failure)))

    def _answer(self, number: int, reply: pb.Reply) -> None:
        pending = self._pending.pop(number)
        reply.id = pending.request_id
        pending.stream.connection.send(reply, reply.ByteSize())
