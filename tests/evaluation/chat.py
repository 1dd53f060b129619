"""A chat server whose answers a test decides, and `episode-broker eval` against it."""

import contextlib
import json

from aiohttp import web

from examples.policy import Call
from examples.scripted_model import complete_chat


def bisect(prompt, history):
    """Finds the starter's number."""
    low, high = 0, 99
    for _, arguments, said in history:
        if said == "right":
            return "Found."
        low, high = (arguments["number"] + 1, high) if said == "higher" else (low, arguments["number"] - 1)
    return Call("guess", {"number": (low + high) // 2})


def tries_for(secret):
    history = []
    while isinstance(action := bisect("", history), Call):
        number = action.arguments["number"]
        history.append((*action, "right" if number == secret else "higher" if number < secret else "lower"))
    return len(history)


def by_policy(body, policy=bisect):
    return complete_chat(body, policy) | {"usage": {"prompt_tokens": 10, "completion_tokens": 2}}


def completion(finish_reason="stop", **message):
    return {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish_reason}]}


def refusal(status, text):
    return web.json_response({"error": {"message": text}}, status=status, headers={"retry-after-ms": "1"})


@contextlib.asynccontextmanager
async def chat_server(answer):
    """`answer` is async, is given the body and the headers, and returns a completion or a response."""

    async def handle(request):
        answered = await answer(await request.json(), request.headers)
        return web.json_response(answered) if isinstance(answered, dict) else answered

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def eval_of(source, url, *flags):
    return "episode-broker", "eval", source, "--model=scripted", f"--base-url={url}", *flags


def lines_of(path):
    lines = map(json.loads, filter(None, path.read_text("utf-8-sig").splitlines()))
    return sorted(lines, key=lambda line: (line["_ng_task_index"], line["_ng_rollout_index"]))
