"""Random HTTP clients against the core: whatever one does, an unmasked reward is that of its transcript."""

import random
import zlib
from collections import Counter
from dataclasses import dataclass, field

import pytest

from broker.episodes import GYM_RESEND_PAUSE
from broker.wire import broker_pb2 as pb
from tests.core.model.worker import reward_for
from tests.core.model.world import ready_world

WORLDS = 12
CLIENTS = 256
MOST_ROUNDS = 2000
FAULTS = ("lost reply", "dropped connection", "restore", "restart")


@dataclass
class Habits:
    adopts: bool
    """It returns each reply's cookie, and not only the seed's."""
    is_gym: bool
    """Its library is Gym's, so the facade says that it resends."""
    keys: bool
    parallel: bool
    cuts: bool
    """Its transcript drops the oldest calls."""
    rewrites: bool
    """Its transcript has prefixed names, other spacing, outputs in another form, and calls that it never posted."""
    faults: tuple = field(default=())

    @classmethod
    def drawn(cls, chance):
        habits = cls(*(chance.random() < share for share in (0.6, 0.5, 0.3, 0.4, 0.2, 0.3)))
        if chance.random() < 0.6:
            habits.faults = chance.sample(FAULTS, 2)
        return habits

    @property
    def is_faultless(self):
        """Only an unbroken chain of cookies tells a cut transcript from a restore."""
        return not self.faults and not (self.cuts and (self.parallel or not self.adopts))


class Client:
    """`play` is a generator, which yields whenever the world must move on."""

    def __init__(self, world, chance, habits):
        self.world, self.chance, self.habits = world, chance, habits
        self.facade = world.facades[0]
        self.id = f"episode-{next(world.numbers):08}"
        self.cookie = 0
        self.history = []
        """The amount and the output of each call that the model has seen answered."""
        self.verdicts = []
        """Each with the reward of the calls that the model had made."""

    def play(self):
        seed = pb.Seed(bundle="main", task=pb.Task(split="all", index=0))
        yield from self._answers(self._send(pb.Request(seed=seed)))
        checkpoints = []
        for _ in range(self.chance.randint(0, 5)):
            checkpoints.append((self.cookie, list(self.history)))
            yield from self._turn()
            if self._suffers("restore"):
                self._restore(checkpoints)
        yield from self._verify()
        if checkpoints and self._suffers("restore"):
            self._restore(checkpoints)
            yield from self._turn()
            yield from self._verify()

    def _restore(self, checkpoints):
        del checkpoints[self.chance.randrange(len(checkpoints)) + 1 :]
        self.cookie, history = checkpoints[-1]
        self.history = list(history)

    def _suffers(self, fault):
        return fault in self.habits.faults and self.chance.random() < 0.3

    def _turn(self):
        habits = self.habits
        count = self.chance.randint(1, 3) if habits.parallel else 1
        calls = [self._call(self.chance.choice([1, 1, 2])) for _ in range(count)]
        overlap = not habits.faults and self.chance.random() < 0.5
        if overlap:
            replies = yield from self._answers(*(self._send(pb.Request(call=call)) for call in calls))
        else:  # they share a cookie, and each arrives after the last was answered
            replies = []
            for call in calls:
                replies.append((yield from self._deliver(call)))
        for call, reply in zip(calls, replies, strict=True):
            self.history.append((int(call.arguments), reply.output.text))
            self.cookie = reply.step if habits.adopts and reply.step else self.cookie

    def _call(self, amount):
        key = b"%d" % next(self.world.numbers) if self.habits.keys else b""
        return pb.Call(tool="add", arguments=b"%d" % amount, seen=self.cookie, resends=self.habits.is_gym, key=key)

    def _deliver(self, call):
        while True:
            request, box = sent = self._send(pb.Request(call=call))
            if self._suffers("dropped connection"):
                self.facade.abandon(self.id, request)
                yield
                continue
            yield from self._answers(sent)
            if self._suffers("restart"):
                yield "restart"
            if not self._suffers("lost reply"):
                return box[0]
            yield "pause"
            if self.chance.random() < 0.5:  # else the facade never learns of it
                self.facade.abandon(self.id, request, unsure=True)

    def _verify(self):
        kept = self.history[self.chance.randint(0, len(self.history)) :] if self.habits.cuts else self.history
        verify = pb.Verify(seen=self.cookie, resends=self.habits.is_gym, calls_hash=zlib.crc32(repr(kept).encode()))
        [reply] = yield from self._answers(self._send(pb.Request(verify=verify)))
        was_read = reply.refusal == pb.REFUSAL_NEEDS_TRANSCRIPT
        if was_read:
            verify.transcript.CopyFrom(pb.Transcript(calls=self._written(kept)))
            [reply] = yield from self._answers(self._send(pb.Request(verify=verify)))
        assert reply.HasField("verdict"), reply
        right = {reward_for(0, [amount for amount, _ in calls]) for calls in (self.history, kept)}
        self.verdicts.append((reply.verdict, right, was_read))

    def _written(self, calls):
        if not self.habits.rewrites:
            return [pb.WrittenCall(tool="add", arguments=b"%d" % amount, output=output) for amount, output in calls]
        written = [
            pb.WrittenCall(tool="mcp__main__add", arguments=b" %d.0 " % amount, output=f"[{output}]")
            for amount, output in calls
        ]
        own = pb.WrittenCall(tool="think", arguments=b"{}", output="Noted.")
        unreadable = pb.WrittenCall(tool="add", arguments=b"{1", output="That is not JSON.")
        return [own, *written, unreadable]

    def _send(self, frame):
        frame.episode = self.id
        frame.whole = True
        box = []
        return self.facade.ask(frame, box.append), box

    def _answers(self, *sent):
        while not all(box for _, box in sent):
            yield
        return [box[0] for _, box in sent]


def played(seed, replay):
    """All at once, on too few slots. Time passes and the broker restarts only where all clients have faults."""
    chance = random.Random(seed)
    world = ready_world(capacity=32, replay=replay)
    troubled = seed % 2 == 0
    drawn = (Habits.drawn(chance) for _ in range(CLIENTS))
    clients = [Client(world, chance, habits) for habits in drawn if habits.faults or not troubled]
    playing = [client.play() for client in clients]
    for _ in range(MOST_ROUNDS):
        asked = {play: next(play, "done") for play in playing}
        playing = [play for play in playing if asked[play] != "done"]
        world.settle(working=chance.random() < 0.8)
        if troubled and "pause" in asked.values():
            world.pass_time(GYM_RESEND_PAUSE)
        if troubled and "restart" in asked.values() and chance.random() < 0.3:
            world.restart_broker()
        if not playing:
            break
    world.settle()
    assert (len(playing), world.core.open_episodes, world.core.pool.held) == (0, 0, 0), "a rollout hangs or leaks"
    return clients


def outcomes(replay):
    found = Counter()
    for seed in range(WORLDS):
        for client in played(seed, replay):
            for verdict, right, was_read in client.verdicts:
                if verdict.HasField("failure"):
                    assert not client.habits.is_faultless, (client.habits, verdict)
                    found["masked"] += 1
                else:
                    assert verdict.reward in right, f"a reward is wrong: {client.habits}, {client.history}"
                    found["by its transcript" if was_read else "by its cookies"] += 1
    return found


def test_every_unmasked_reward_is_right_and_a_client_with_no_fault_is_never_masked():
    without_replay, with_replay = outcomes(replay=False), outcomes(replay=True)
    for found in (without_replay, with_replay):
        assert min(found[way] for way in ("masked", "by its transcript", "by its cookies")) > 100, found
    assert with_replay["masked"] < without_replay["masked"], "nothing was rebuilt"


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("play.disagreement", lambda *_: None),
        ("reconcile._why_not_for", lambda *_: None),
        ("calls.CallLog.assumed_resend", property(lambda _: False, lambda *_: None)),
    ],
)
def test_a_reward_is_wrong_when_a_part_of_the_rule_is_switched_off(monkeypatch, name, stand_in):
    monkeypatch.setattr(f"broker.play.{name}", stand_in)
    with pytest.raises(AssertionError, match="a reward is wrong"):
        outcomes(replay=False)
