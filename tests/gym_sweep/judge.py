"""A scripted model behind a server. Its reply depends on nothing but the request, so two plays are judged alike."""

import contextlib
import json
import zlib

from aiohttp import web

from examples.ports import free_port
from tests.gym_sweep.scripts import BREAKS_THE_JUDGE, message, response_of
from tests.gym_sweep.stand_ins import verdict

_APPROVING_SETTINGS = ("judge_equal_label", "yes_label", "correct_label", "safe_label")


@contextlib.asynccontextmanager
async def judging(shipped):
    """Gives the port of a judge for this server."""
    approval = _approval(shipped)

    async def answer(request):
        body = await request.read()
        if BREAKS_THE_JUDGE.encode() in body:
            return web.json_response({"error": {"message": "the judge failed"}}, status=400)
        if request.path == "/evaluate":  # CritPt's grading service
            return web.json_response({"accuracy": 0.5})
        text = verdict(shipped.name, body) or approval or _scores(body)
        return web.json_response(_completion(text) if "chat" in request.path else response_of([message(text)]))

    app = web.Application(client_max_size=0)
    app.router.add_post("/{path:.*}", answer)
    runner = web.AppRunner(app, shutdown_timeout=1)
    await runner.setup()
    try:
        port = free_port()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        yield port
    finally:
        await runner.cleanup()


def _approval(shipped):
    """Words that the server can parse: a real judge's from its best recorded rollout, or the label in its config."""
    recorded = sorted(shipped.examples("example_rollouts.jsonl"), key=lambda rollout: -(rollout.get("reward") or 0))
    for rollout in recorded:
        for name, value in rollout.items():
            if "judg" in name and (text := next(_said_in(name, value), "")):
                return text
    return next((shipped.settings[name] for name in _APPROVING_SETTINGS if name in shipped.settings), "")


def _said_in(name, value):
    if isinstance(value, str) and name.endswith(("text", "response", "output", "judgement")):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _said_in(name, each)
    elif isinstance(value, dict) and "params" not in name and value.get("type") != "reasoning":
        for inner_name, each in value.items():
            yield from _said_in(inner_name, each)


def _scores(request):
    """As a reward model compares two replies."""
    number = zlib.crc32(request)
    return json.dumps({"score_1": number % 5 + 1, "score_2": number // 5 % 5 + 1, "ranking": number // 25 % 6 + 1})


def _completion(text):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    return {"id": "scripted", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}
