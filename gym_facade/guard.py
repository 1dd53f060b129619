"""Tells the trainer's requests from those of a model that has named one of Gym's routes as its tool.

Gym puts the tool's name into the path unchecked, so the model may post to any route, with the rollout's cookie.

A real verify repeats the seeded row, whose *fingerprints* the cookie carries. They are of the fields outside the
prompt, which the model has never seen. A row that has none is known by its prompt's text, which the model would have to
copy exactly. One that gets past them is given a receipt, and `broker.play.forfeit` says what that costs it.
"""

import zlib

import orjson
from starlette.responses import Response

from broker.episodes import RECEIPT, Output, Receipt
from broker.rows.row import PARAMS, Fields, Row
from gym_facade.bodies import BadRequest, dumps
from gym_facade.cookie import Cookie, Stage
from gym_facade.posts import reply
from gym_facade.transcript import tool_outputs

_MAX_FINGERPRINTS = 16
_LENGTH = 8
_NOT_OF_THE_TASK = (PARAMS, "response", "agent_ref")
_VERIFY_RULE = "A verify repeats the seeded row's fields and prompt, and adds a response."


def new_cookie(episode: str, row: Row, last: Cookie | None) -> Cookie:
    names = [name for name, value in row.data.items() if _is_repeated(name, value)]
    names.sort(key=lambda name: name != "task_id")  # the hardest to guess is never left out
    # Of one message, since a trainer may add others before it verifies.
    last_message = [] if names else row.messages[-1:]
    return Cookie(
        episode=episode,
        step=0,
        stage=Stage.OPEN,
        typed=row.typed,
        fingerprints=b"".join(_fingerprint(name, row.data[name]) for name in names[:_MAX_FINGERPRINTS]),
        prompt=b"".join(_fingerprint(PARAMS, text) for _, text in last_message),
        earlier=last.lineage() if last else (),
    )


def response_in(verify: Fields) -> Fields:
    response = verify.get("response")
    if not (isinstance(response, dict) and isinstance(verify.get(PARAMS), dict)):
        raise refused(422, "verify", _VERIFY_RULE)
    return response


def refusal_of(verify: Fields, cookie: Cookie) -> Response | None:
    """A model could find its prompt's exact text by trying, so a wrong try at that leaves a receipt."""
    found = {_fingerprint(name, value) for name, value in verify.items() if _is_repeated(name, value)}
    starts = range(0, len(cookie.fingerprints), _LENGTH)
    if not all(cookie.fingerprints[start : start + _LENGTH] in found for start in starts):
        raise refused(422, "verify", _VERIFY_RULE)
    if cookie.prompt and all(_fingerprint(PARAMS, text) != cookie.prompt for _, text in Row(verify).messages):
        return reply(dumps({"detail": _not_a_tool("verify", _VERIFY_RULE), RECEIPT: cookie.episode}), cookie, 422)
    return None


def receipt_in(response: Fields, cookie: Cookie) -> Receipt | None:
    """That of the first of the cookie's episodes for which the model was given one."""
    given = {receipt for output in tool_outputs(response) for receipt in Receipt.all_in(output)}
    for episode in (*cookie.earlier, cookie.episode) if given else ():
        if receipts := [receipt for receipt in given if receipt.episode == episode]:
            return max(receipts)
    return None


def refused(status: int, route: str, rule: str) -> BadRequest:
    return BadRequest(status, _not_a_tool(route, rule))


def _not_a_tool(route: str, rule: str) -> str:
    """One message for both who may have sent the request: the model, and a trainer's author."""
    return f"{Output.unknown_tool(route).text} {rule}"


def _is_repeated(name: str, value: object) -> bool:
    return value is not None and name not in _NOT_OF_THE_TASK and not name.startswith("_")


def _fingerprint(name: str, value: object) -> bytes:
    return b"%08x" % zlib.crc32(dumps([name, value], orjson.OPT_SORT_KEYS))
