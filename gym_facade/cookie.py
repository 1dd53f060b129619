"""The cookie, which is all the state that a rollout has outside the broker.

The model never sees it, so it can also say what the model must not be able to change.
"""

import re
from enum import StrEnum
from typing import NamedTuple

NAME = "episode_broker"
_VALUE = re.compile(
    rb'(?:^|[; ])%s="?([0-9a-f]{32})\.(\d{1,9})\.([oucv])([lt])\.((?:[0-9a-f]{8}){0,16})' % NAME.encode()
)


class Stage(StrEnum):
    OPEN = "o"
    UNREACHABLE = "u"
    """A request gave up on the broker. Whatever the broker says later, the rollout is masked."""
    CLOSED = "c"
    """By a request that the model could have made."""
    FINISHED = "v"
    """By a request that only the trainer could have made."""


_STAGES = {stage.encode(): stage for stage in Stage}


class Cookie(NamedTuple):
    episode: str
    step: int
    """The last call whose reply the caller has seen."""
    stage: Stage
    typed: bool
    marks: bytes
    """Hashes of the seeded row's fields, which a real verify repeats. See `rows.marks`."""

    def header(self) -> bytes:
        value = f"{NAME}={self.episode}.{self.step}.{self.stage}{'t' if self.typed else 'l'}."
        return b"set-cookie: %s%s; Path=/; HttpOnly\r\n" % (value.encode(), self.marks)

    def at(self, stage: Stage) -> "Cookie":
        return self if self.stage is Stage.UNREACHABLE else self._replace(stage=stage)


def read_cookie(header: bytes) -> Cookie | None:
    if (found := _VALUE.search(header)) is None:
        return None
    episode, step, stage, flow, marks = found.groups()
    return Cookie(episode.decode(), int(step), _STAGES[stage], flow == b"t", marks)
