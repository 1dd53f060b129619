"""What one bundle's workers report of their slots. The pool hears of deploys and teardowns, and plays of the rest."""

from broker.core.bundles import Served
from broker.core.loop import Deployment, EffectLoop, OpenEpisode
from broker.episodes import Failure, Kind
from broker.play.play import Play
from broker.pool.state import Slot, SlotState
from broker.wire import broker_pb2 as pb
from broker.wire import codec


class SlotReports:
    def __init__(self, served: Served, loop: EffectLoop) -> None:
        self._served = served
        self._loop = loop
        self._server_down_since: float | None = None

    def receive(self, slot: Slot, report: pb.Report, kind: str) -> None:
        """A report that fits nothing here is a late or repeated one."""
        loop = self._loop
        episode = loop.episodes[slot.episode.id] if slot.episode else None
        if kind == "closed":
            loop.pool.closed(slot, loop.now)
        elif slot.state is SlotState.STARTING:
            self._deploy_ended(slot, episode, report, kind)
        elif episode and kind == "output":
            loop.tell(episode, Play.answered, report)
        elif episode and kind == "verdict":
            loop.tell(episode, Play.scored, report.verdict)
        elif episode and kind == "failure":
            failure = codec.decode_failure(report.failure)
            if failure.kind == Kind.LOST:
                loop.tell(episode, Play.lost, failure)
            else:
                loop.tell(episode, Play.masked, failure)

    def _deploy_ended(self, slot: Slot, episode: OpenEpisode | None, report: pb.Report, kind: str) -> None:
        loop = self._loop
        server_is_down = report.failure.kind == Kind.LOST
        if kind == "started":
            self._server_down_since = None
            loop.deployed(slot, Deployment(report.tools, list(report.started.steps)))
        elif kind == "full" or (server_is_down and episode and self._waits_for_server(episode)):
            loop.pool.refused(slot, loop.now)
        elif kind == "failure":
            failure = Failure(Kind.DEPLOY_FAILED if server_is_down else report.failure.kind, report.failure.reason)
            loop.pool.deploy_failed(slot, failure, loop.now)

    def _waits_for_server(self, episode: OpenEpisode) -> bool:
        """With replay, a deploy that finds its server down waits its turn, until `replay-timeout`."""
        if not episode.play.replay:
            return False
        if self._server_down_since is None:
            self._server_down_since = self._loop.now
        return self._loop.now - self._server_down_since < self._served.table.replay_timeout
