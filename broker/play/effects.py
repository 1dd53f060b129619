"""What a play asks for. Its effects are carried out in order."""

from dataclasses import dataclass

from broker.episodes import Texts
from broker.play.requests import Request
from broker.wire import broker_pb2 as pb


@dataclass(slots=True)
class Write:
    """Add an entry to the journal."""

    entry: pb.Event
    binding: bool = False
    """Nothing more that the play says, to a client or to its worker, may leave until the entry is safe."""
    texts: Texts | None = None


@dataclass(slots=True)
class Respond:
    request: Request
    reply: pb.Reply
    size: int = 0
    """About how many bytes of bulk the reply holds."""


@dataclass(slots=True)
class Work:
    """Send a step or a score to the play's slot, and start the call's clock."""

    command: pb.Command
    size: int


@dataclass(slots=True)
class Repeat:
    """Send the last command again, and leave the clock running."""

    command: pb.Command
    size: int


class Rest:
    """Nothing is left to do, so start the idle clock."""


class Attend:
    """A caller waits, so put the episode in line for a slot."""


class SetAside:
    """No caller waits, so take the episode out of line."""


@dataclass(slots=True)
class Requeue:
    """Give up the slot, and wait for another."""

    company: int
    """In quarantine, the most suspects that may be deployed with it. 0 puts it back in line."""


class GiveWay:
    """Give up the slot, and stay out of line until a caller waits."""


class Acquit:
    """The episode needs quarantine no longer."""


@dataclass(slots=True)
class End:
    """Keep the verdict for repeated verifies, count it, and free the slot."""

    verdict: pb.Verdict
    closed: bool
    """Its client closed it, so it cannot be seeded again."""


class Forget:
    """Free the episode's place. Nobody was ever told of it, so it has no verdict."""


PlayEffect = Write | Respond | Work | Repeat | Rest | Attend | SetAside | Requeue | GiveWay | Acquit | End | Forget
