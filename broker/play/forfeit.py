"""What becomes of a rollout whose model has posted a verify of its own, and was given a receipt.

It is judged by the episode of that receipt, whatever was played after it, and forfeits any reward above 0. It is not
masked, since a mask would let a failing policy drop out of the loss.
"""

import contextlib

from broker.episodes import FORFEITED, Kind, Receipt
from broker.parsing import exact_json
from broker.play.requests import Verify
from broker.rows.messages import last_reply
from broker.rows.row import PARAMS
from broker.wire import broker_pb2 as pb

_OF_A_MADE_UP_VERIFY = (Kind.SCORING_FAILED, Kind.STALE_COOKIE, Kind.UNCERTAIN_CALL, Kind.DIVERGED)


def heed_own_verifies(recorded: Verify) -> None:
    """A recorded rollout forfeits again. If its model was scored, that was for the calls before and the reply given."""
    calls = recorded.transcript or []
    for place, call in enumerate(calls):
        receipts = Receipt.all_in(call.output or "") if call.tool == "verify" else []
        if receipts:
            recorded.receipt = receipts[0]
        if receipts and receipts[0].is_verdict:
            recorded.transcript = calls[:place]
            recorded.reply = _reply_in(call.arguments)
            recorded.whole = call.arguments if recorded.whole else b""
            return


def _reply_in(request: bytes) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        match exact_json.read_leniently(request):
            case {"response": dict(response)} as fields, _ if isinstance(fields.get(PARAMS), dict):
                return last_reply(response)
    return ""


def forfeited(earned: pb.Verdict, receipt: Receipt) -> pb.Verdict:
    """A mask that a verify of the model's own making has caused is no fault of the environment or the trainer."""
    if earned.HasField("failure") and not (receipt.is_verdict and earned.failure.kind in _OF_A_MADE_UP_VERIFY):
        return earned
    verdict = pb.Verdict(version=earned.version, components=dict.fromkeys(earned.components, 0.0))
    if earned.reward < 0:
        verdict.CopyFrom(earned)
    verdict.extra = FORFEITED
    return verdict
