"""The clients' side: a facade's link, which asks again after a broken stream, and the rollouts that use it."""

import itertools
import zlib

from broker.episodes import GYM_RESEND_PAUSE, Kind
from broker.wire import broker_pb2 as pb
from tests.core.model.worker import reward_for

GYM = "returns each reply's cookie, and resends"
SEED_COOKIE = "keeps the seed's cookie"
NO_COOKIE = "is the Python client"


class Facade:
    def __init__(self, world, name, max_held=0, job=""):
        self.world = world
        self.name = name
        self.pending = {}
        self.wire = None
        self._hello = pb.Hello(client=name, max_held=max_held, job=job)
        self._ids = itertools.count(1)

    def connect(self):
        self.wire = self.world.dial(self)
        self._hello.stream += 1
        self.wire.up.append(pb.Request(hello=self._hello))
        notices_first = sorted(self.pending.values(), key=lambda pending: pending[1] is not None)
        self.wire.up.extend(frame for frame, _ in notices_first)

    def ask(self, frame, then=None):
        frame.id = next(self._ids)
        self.pending[frame.id] = frame, then
        if self.wire:
            self.wire.up.append(frame)
        return frame.id

    def abandon(self, episode, request, unsure=False):
        self.pending.pop(request, None)
        self.ask(pb.Request(episode=episode, abandon=pb.Abandon(request=request, unsure=unsure)))

    def receive(self, reply):
        _, then = self.pending.pop(reply.id, (None, None))
        if then:
            then(reply)


class Rollout:
    """Seeds, makes the calls of its plan, and verifies. It asserts what any trainer may rely on."""

    def __init__(self, world, facade, plan=(), *, index=0, style=GYM, bundle="main", job="job", attempt=None):
        self.world = world
        self.facade = facade
        self.plan = list(plan)
        self.index = index
        self.style = style
        self.id = f"episode-{next(world.numbers):08}"
        self.seed = pb.Seed(bundle=bundle, job=job, task=pb.Task(split="all", index=index), attempt=attempt)
        self.seed.resends = style is GYM
        self.seeded = None
        self.transcript = []
        self.cookie = 0
        self.checkpoints = [(0, (), ())]
        """The cookie, the transcript and its outputs, at the start and after each call."""
        self.outputs = []
        self.request = None
        """The id of the one that awaits a reply."""
        self.verdict = None
        self.lose_reply = False
        self.was_restored = False
        self.was_closed = False
        self.is_recorded = False
        """It has only a transcript, and its verify brings its seed."""
        self.recorded_under = None
        """The verdict of the rollout that it was recorded from, if that had one."""
        self.model_closes = False
        """After its plan, the model calls `close_session`."""
        self._has_closed = False
        self._owes_transcript = False
        self._call = object()
        """Stands for the call that the model is making, however often that is sent."""

    def step(self):
        """Sends its next request, or the last one again."""
        seen = {GYM: self.cookie, SEED_COOKIE: 0, NO_COOKIE: None}[self.style]
        resends = self.style is GYM
        frame = pb.Request(episode=self.id, whole=True)
        if not (self.seeded or self.is_recorded):
            frame.seed.CopyFrom(self.seed)
        elif self.plan:
            frame.call.CopyFrom(pb.Call(tool="add", arguments=b"%d" % self.plan[0], seen=seen, resends=resends))
        elif self.model_closes and not self._has_closed:
            frame.close.kind = Kind.CLOSED
            frame.by_model = True
        else:
            frame.verify.CopyFrom(pb.Verify(seen=seen, resends=resends))
            if self.style is not NO_COOKIE:
                frame.verify.calls_hash = zlib.crc32(bytes(self.transcript))
            if self.is_recorded:
                frame.verify.seed.CopyFrom(self.seed)
                frame.verify.seed.implied = True
            if self._owes_transcript or self.is_recorded:
                for amount, output in zip(self.transcript, self.outputs, strict=True):
                    frame.verify.transcript.calls.add(tool="add", arguments=b"%d" % amount, output=output or "failed")
                if self._has_closed:
                    frame.verify.transcript.calls.add(tool="close_session", arguments=b"{}", output="{}")
                frame.verify.transcript.SetInParent()
        self.request = self.facade.ask(frame, self._receive)
        self.world.calls_made[self.facade.name, self.request] = self._call

    def recorded(self):
        """Its transcript, to be scored anew."""
        again = Rollout(self.world, self.facade, index=self.index, style=NO_COOKIE)
        again.transcript, again.outputs = list(self.transcript), list(self.outputs)
        again.is_recorded = True
        again.recorded_under = self.verdict
        return again

    def lose_connection(self):
        self.facade.abandon(self.id, self.request)
        self.world.now += GYM_RESEND_PAUSE
        self.request = None

    def restore(self, checkpoint, plan):
        self.cookie, transcript, outputs = checkpoint
        self.transcript = list(transcript)
        self.outputs = list(outputs)
        self.plan = list(plan)
        self.verdict = None
        self.was_restored = True
        self.world.now += GYM_RESEND_PAUSE
        self._call = object()

    def close(self):
        self.was_closed = True
        self.facade.ask(pb.Request(episode=self.id, close=pb.Failure(kind=Kind.CLOSED)))

    def _receive(self, reply):
        self.request = None
        self._owes_transcript = reply.refusal == pb.REFUSAL_NEEDS_TRANSCRIPT
        if reply.refusal:
            return
        if self.lose_reply:
            self.lose_reply = False
            self.world.now += GYM_RESEND_PAUSE
            if reply.step and not self.cookie:
                self.facade.abandon(self.id, reply.id, unsure=True)
        elif not (self.seeded or self.is_recorded):
            self.seeded = reply
        elif self.plan:
            self.transcript.append(self.plan.pop(0))
            self.outputs.append(reply.output.text if reply.HasField("output") else None)
            self.cookie = max(self.cookie, reply.step)
            self.checkpoints.append((self.cookie, tuple(self.transcript), tuple(self.outputs)))
            self._call = object()
        elif self.model_closes and not self._has_closed:
            self._has_closed = True
        else:
            self.verdict = reply.verdict if reply.HasField("verdict") else pb.Verdict(failure=reply.failure)
            if not self.masked:
                edition = self.world.editions[self.verdict.version]
                assert self.verdict.reward == reward_for(self.index, self.transcript, edition), "a reward is wrong"

    @property
    def masked(self):
        """The kind of its failure, or ""."""
        return self.verdict.failure.kind
