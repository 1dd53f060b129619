"""What becomes of a rollout whose model got a verify past the marks.

Every reply to a verify names its episode, whose id the model has no other way to learn. If that id comes back in a
tool's output, the reply went to the model. The rollout is then judged by that episode, whatever was played after it,
and forfeits any reward above 0. It is not masked, since a mask would let a failing policy drop out of the loss.
"""

import re
from dataclasses import replace

from broker.episodes import RECEIPT, Kind, Verdict
from gym_facade.bodies import dumps
from gym_facade.cookie import Cookie
from gym_facade.rows import Fields, tool_outputs

_RECEIPT = re.compile(RECEIPT + r"\W+([0-9a-f]{32})")
_REASON = dumps({"failure_reason": "the model posted a verify of its own episode, and forfeits any reward above 0."})


def verified_by_model(cookie: Cookie, transcript: Fields) -> str | None:
    """The first of the cookie's episodes whose receipt the model was given."""
    outputs = (output for output in tool_outputs(transcript) if RECEIPT in output)
    received = {episode for output in outputs for episode in _RECEIPT.findall(output)}
    return next((episode for episode in (*cookie.earlier, cookie.episode) if episode in received), None)


def forfeited(earned: Verdict, *, scored_for_model: bool) -> Verdict:
    """A verifier that failed on a request of the model's own making is no fault of the environment."""
    nothing = Verdict(extra=_REASON, version=earned.version)
    if earned.failure is None:
        return replace(earned, extra=_REASON) if earned.reward < 0 else nothing
    if scored_for_model and earned.failure.kind in (Kind.SCORING_FAILED, Kind.STALE_COOKIE):
        return nothing
    return earned


def is_forfeit(verdict: Verdict) -> bool:
    """Whether `forfeited` has put it in the place of a score."""
    return verdict.extra is _REASON and verdict.reward == 0
