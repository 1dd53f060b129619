"""Scores a recorded rollout anew, as `gym eval reverify` asks: its calls are made again in a new episode.

The new reward is the rollout's only if the episode goes the way that it went. So each output must be the recorded one,
and otherwise the rollout is masked. A call that never reached the first episode is left out:

    the transcript's call                          what happened then              and now
    has no output                                  the agent stopped before it     left out
    has arguments that are not JSON                the agent answered it           left out
    names no tool, or one of Gym's routes          the facade answered it          left out
    ... but closed the episode                     it was scored as it stood       the same
    ... but got a verify's receipt                 the rollout forfeited           the same

A model cannot ask for this. Its posts carry its rollout's cookie, and only a verify without one comes here.
"""

import json
from collections import defaultdict, deque
from typing import NamedTuple
from urllib.parse import unquote

from yarl import URL

from broker.client import Episode
from broker.episodes import GYM_ROUTES, RECEIPT, TOOL_NAME, EpisodeFailed, Kind, Verdict
from broker.messages import objects_in, text_in
from gym_facade import rows
from gym_facade.bodies import BadRequest, dumps, read_object
from gym_facade.posts import ROLLOUT_PREFIX
from gym_facade.receipts import forfeited

# Characters that are quoted of two outputs, before and after the place where they part.
_LEAD = 40
_QUOTED = 80


class RecordedCall(NamedTuple):
    number: int
    """Its place among the transcript's answered calls, from 1."""
    tool: str
    arguments: bytes
    output: str


def read_calls(transcript: rows.Fields) -> list[RecordedCall]:
    """Those that Gym's agent posted, as it posted them. Raises `EpisodeFailed` if an output belongs to no call."""
    unanswered: dict[str, deque[rows.Fields]] = defaultdict(deque)
    calls = []
    number = 0
    for item in objects_in(transcript.get("output")):
        same_id = unanswered[str(item.get("call_id"))]
        if item.get("type") == "function_call":
            same_id.append(item)
        elif "output" in item:
            number += 1
            if item.get("type") != "function_call_output" or not same_id:
                reason = f"the verify came without a cookie, and output {number} of its transcript answers no call."
                raise EpisodeFailed(Kind.LOST, reason)
            call = same_id.popleft()
            tool = _tool_posted_to(str(call.get("name")))
            arguments = _body_posted_for(call.get("arguments"))
            if TOOL_NAME.fullmatch(tool) and arguments is not None:
                calls.append(RecordedCall(number, tool, arguments, text_in(item["output"])))
    return calls


async def score_anew(episode: Episode, calls: list[RecordedCall], last_reply: str, request: bytes) -> Verdict:
    """Raises `EpisodeFailed` if the episode goes another way, or is masked."""
    has_played = False
    has_receipt = False
    for call in calls:
        if call.tool not in GYM_ROUTES:
            await _repeat(episode, call)
            has_played = True
        elif call.tool == "close_session" and _was_accepted(call):
            if not has_played:  # so a new episode was scored in its place
                break
            await _close(episode, call)
        elif call.tool == "verify" and RECEIPT in call.output:
            has_receipt = True
            if _was_accepted(call):
                return forfeited(await _verify_for_model(episode, call), scored_for_model=True)
    verdict = await episode.verify(last_reply, request=request)
    return forfeited(verdict, scored_for_model=False) if has_receipt else verdict


async def _repeat(episode: Episode, call: RecordedCall) -> None:
    output = await episode.call(call.tool, call.arguments)
    if output.text != call.output:
        what = f'call {call.number} ("{call.tool}") of the recorded rollout'
        raise EpisodeFailed(Kind.DIVERGED, f"{what} answered differently. {_difference(call.output, output.text)}")


def _difference(then: str, now: str) -> str:
    shorter = min(len(then), len(now))
    alike = next((place for place in range(shorter) if then[place] != now[place]), shorter)
    quoted = slice(max(0, alike - _LEAD), alike + _QUOTED)
    return f"It had {then[quoted]!r}, and now has {now[quoted]!r}."


async def _close(episode: Episode, call: RecordedCall) -> None:
    if "episode_id" in _fields_in(call.arguments):
        reason = f"call {call.number} of the recorded rollout closed an episode, and nothing shows whether its own."
        raise EpisodeFailed(Kind.UNCERTAIN_CALL, reason)
    await episode.close(by_model=True)


async def _verify_for_model(episode: Episode, call: RecordedCall) -> Verdict:
    request = _fields_in(call.arguments)
    models_reply = rows.last_reply(request["response"]) if rows.has_response(request) else ""
    return await episode.verify(models_reply, request=call.arguments)


def _was_accepted(call: RecordedCall) -> bool:
    """A refusal of ours has only a `detail`, and perhaps a receipt."""
    return call.output.startswith("{") and not call.output.startswith('{"detail":')


def _fields_in(body: bytes) -> rows.Fields:
    try:
        return read_object(body).fields
    except BadRequest:
        return {}


def _tool_posted_to(name: str) -> str:
    """The name went into a URL unescaped, which drops a query and resolves dots."""
    path = URL(f"http://facade/{name}").raw_path
    if prefix := ROLLOUT_PREFIX.match(path):
        path = path[prefix.end() :]
    return unquote(path[1:])


def _body_posted_for(arguments: object) -> bytes | None:
    """The agent parses them and writes them again, and posts nothing if it cannot."""
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        return b"" if parsed is None else dumps(parsed)
    except (ValueError, RecursionError, BadRequest):
        return None
