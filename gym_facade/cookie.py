"""The cookie, which is all the state that a rollout has outside the broker.

Its value is `EPISODE.STEP.SF.FINGERPRINTS`: S is the `Stage`, and F the flow, `l` for legacy or `t` for typed. Gym's
agent sends each request with the cookie of the last reply that it read. In a rollout of two calls, with a short id:

    request                  cookie sent        cookie set
    /seed_session                               6f3a.0.ol.91c2e07b
    /increment               6f3a.0.ol.91c2e07b 6f3a.1.ol.91c2e07b
    /increment               6f3a.1.ol.91c2e07b (the reply is lost)
    /increment, resent       6f3a.1.ol.91c2e07b 6f3a.2.ol.91c2e07b
    /verify                  6f3a.2.ol.91c2e07b 6f3a.2.vl.91c2e07b

The third and fourth requests are the same bytes, and a third call made on purpose would differ only in its step. The
broker has run two calls and the fourth request has seen one, so it is a resend: it gets the second call's output, and
nothing runs.

The model never sees the cookie, so it also holds what the model must not be able to change. A model that calls a tool
named `verify` posts to /verify with this cookie, but cannot repeat the fields that 91c2e07b was made from, and is
refused. Two more parts, `.PROMPT.EARLIER`, follow only when one of them is needed.
"""

import re
from enum import StrEnum
from textwrap import wrap
from typing import NamedTuple

from broker.episodes import Failure, Kind

NAME = "episode_broker"
_ID_LENGTH = 32
_VALUE = re.compile(
    rb"""
    (?:^|[; ]) %s="?
    ([0-9a-f]{32}) \.        # episode
    (\d{1,9}) \.             # step
    ([ouv]) ([lt]) \.        # stage and flow
    ((?:[0-9a-f]{8}){0,16})  # fingerprints
    (?:
        \. ([0-9a-f]{8})?            # prompt
        \. ((?:[0-9a-f]{32}){0,2})   # earlier
    )?
    """
    % NAME.encode(),
    re.VERBOSE,
)


class Stage(StrEnum):
    OPEN = "o"
    UNREACHABLE = "u"
    """A request gave up on the broker. Whatever the broker says later, the rollout is masked."""
    FINISHED = "v"
    """By a request that only the trainer could have made."""


_STAGES = {stage.encode(): stage for stage in Stage}


class Cookie(NamedTuple):
    episode: str
    step: int
    """The last call whose reply the caller has seen."""
    stage: Stage
    typed: bool
    fingerprints: bytes
    """Hashes of the seeded row's fields, which a real verify repeats. See `guard.py`."""
    prompt: bytes = b""
    """For a row without such fields, a hash of its prompt."""
    earlier: tuple[str, ...] = ()
    """The first and the last of the episodes that were verified with this cookie jar before. See `guard.py`."""

    def header(self) -> tuple[bytes, bytes]:
        """The name and value of the header that sets it."""
        flow = "t" if self.typed else "l"
        value = f"{NAME}={self.episode}.{self.step}.{self.stage}{flow}.".encode() + self.fingerprints
        if self.prompt or self.earlier:
            value += b".%s.%s" % (self.prompt, "".join(self.earlier).encode())
        return b"set-cookie", value + b"; Path=/; HttpOnly"

    def lineage(self) -> tuple[str, ...]:
        """`earlier`, for the episode that is seeded next."""
        return (*self.earlier[:1], self.episode)

    def at_stage(self, stage: Stage) -> "Cookie":
        """No stage follows `UNREACHABLE`."""
        return self if self.stage is Stage.UNREACHABLE else self._replace(stage=stage)

    def after(self, failure: Failure) -> "Cookie":
        return self.at_stage(Stage.UNREACHABLE) if failure.kind == Kind.BROKER_UNREACHABLE else self

    def at_step(self, step: int) -> "Cookie":
        """The step never goes back. Nor does it move after the verify, so that a repeated verify is the same one."""
        if step <= self.step or self.stage is Stage.FINISHED:
            return self
        return Cookie(self.episode, step, self.stage, self.typed, self.fingerprints, self.prompt, self.earlier)


def read_cookie(header: bytes) -> Cookie | None:
    found = _VALUE.search(header)
    if found is None:
        return None
    episode, step, stage, flow, fingerprints, prompt, ids = found.groups(b"")
    earlier = tuple(wrap(ids.decode(), _ID_LENGTH)) if ids else ()
    return Cookie(episode.decode(), int(step), _STAGES[stage], flow == b"t", fingerprints, prompt, earlier)
