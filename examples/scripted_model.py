"""A model server on loopback whose answers come from a policy function.

It answers `/v1/responses` for Gym's `openai_model`, and `/v1/chat/completions` for the `vllm_model` that NeMo RL uses.
"""

import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from examples.policy import Call, Step, next_action

Policy = Callable[[str, Sequence[Step]], Call | str]

_SPECIAL_TOKENS = 3
"""ByT5's tokenizer numbers the bytes after these."""


def respond(request: dict, policy: Policy) -> dict:
    items = request["input"]
    prompt = next(item["content"] for item in items if item.get("role") == "user")
    outputs = {item["call_id"]: item["output"] for item in items if item.get("type") == "function_call_output"}
    calls = (item for item in items if item.get("type") == "function_call")
    action = policy(prompt, [_step(call, outputs[call["call_id"]]) for call in calls])
    name = secrets.token_hex(8)
    if isinstance(action, str):
        content = [{"type": "output_text", "text": action, "annotations": []}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        item = {"type": "function_call", "call_id": f"call_{name}", **_function(action)}
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": 0,
        "model": request["model"],
        "output": [item | {"id": f"item_{name}", "status": "completed"}],
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "tools": [],
    }


def complete_chat(request: dict, policy: Policy) -> dict:
    messages = request["messages"]
    prompt = next(message["content"] for message in messages if message["role"] == "user")
    outputs = {message["tool_call_id"]: message["content"] for message in messages if message["role"] == "tool"}
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    action = policy(prompt, [_step(call["function"], outputs[call["id"]]) for call in calls])
    name = secrets.token_hex(8)
    if isinstance(action, str):
        reply = {"role": "assistant", "content": action}
    else:
        call = {"id": f"call_{name}", "type": "function", "function": _function(action)}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    generated = _tokens(reply)
    reply["prompt_token_ids"] = [token for message in messages for token in _tokens(message)]
    reply["generation_token_ids"] = generated
    reply["generation_log_probs"] = [-0.5] * len(generated)
    choice = {"index": 0, "message": reply, "finish_reason": "stop" if isinstance(action, str) else "tool_calls"}
    return {"id": name, "object": "chat.completion", "created": 0, "model": request["model"], "choices": [choice]}


def _tokens(message: dict) -> list[int]:
    """Bytes. NeMo RL demands that each prompt begin with the last one and its reply, so only what comes back counts."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    text = json.dumps([message["role"], calls or message["content"]])
    return [_SPECIAL_TOKENS + byte for byte in text.encode()]


def _step(function: dict, output: str) -> Step:
    return Step(function["name"], json.loads(function["arguments"]), output)


def _function(call: Call) -> dict:
    return {"name": call.tool, "arguments": json.dumps(call.arguments)}


@contextmanager
def scripted_model(policy: Policy = next_action) -> Iterator[str]:
    """Yields the base URL. Each request has a thread of its own, so a policy may block."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:  # Gym asks whether anything is there
            self.reply({})

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            answer = complete_chat if self.path.endswith("/chat/completions") else respond
            self.reply(answer(request, policy))

        def reply(self, fields: dict) -> None:
            body = json.dumps(fields).encode()
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
