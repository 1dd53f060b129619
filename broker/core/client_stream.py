"""One client's stream, and the requests on it that await a reply."""

from broker.core.interfaces import MISSED_WHEN_SILENT, Connection
from broker.play.requests import Request
from broker.wire import broker_pb2 as pb
from broker.wire.stream import MAX_HEARTBEAT

_MIN_HEARTBEAT = 0.01


class ClientStream:
    def __init__(self, connection: Connection[pb.Reply], now: float) -> None:
        self.connection = connection
        self.since = now
        self.client = ""
        """Empty until its hello."""
        self.number = 0
        """Among its client's streams."""
        self.waiting: dict[int, tuple[str, Request]] = {}
        """Each request with its episode's id, by the request's."""
        self.jobs: set[str] = set()
        """That of its hello, and those of the episodes that it has asked about."""
        self._max_held = 0
        self._max_waiting = 0
        self._without_slot: set[int] = set()
        """The requests that count against `max_waiting`."""
        self._resendable: set[int] = set()
        """Those of them that count against `max_held` too."""

    @property
    def is_overfull(self) -> bool:
        return 0 < self._max_waiting < len(self._without_slot)

    def greet(self, hello: pb.Hello) -> None:
        self.client = hello.client
        self.number = hello.stream
        if hello.job:
            self.jobs.add(hello.job)
        self._max_held = hello.max_held
        self._max_waiting = hello.max_waiting
        self.connection.set_heartbeat(max(_MIN_HEARTBEAT, min(MAX_HEARTBEAT, hello.heartbeat or MAX_HEARTBEAT)))

    def vouches_for(self, jobs: set[str]) -> set[str]:
        """Which of these it shows to be alive."""
        return jobs & self.jobs if self.connection.missed < MISSED_WHEN_SILENT else set()

    def take(self, episode_id: str, request: Request, *, needs_slot: bool) -> bool:
        """Returns False for a request past either limit. Only one whose caller will resend it is ever refused."""
        if needs_slot and request.resends:
            if 0 < self._max_held <= len(self._resendable) or 0 < self._max_waiting <= len(self._without_slot):
                return False
            self._resendable.add(request.id)
        if needs_slot:
            self._without_slot.add(request.id)
        self.waiting[request.id] = episode_id, request
        return True

    def note_slot(self, request: Request) -> None:
        self._without_slot.discard(request.id)
        self._resendable.discard(request.id)

    def forget(self, request: Request) -> None:
        self.note_slot(request)
        del self.waiting[request.id]
