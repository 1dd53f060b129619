"""A `/v1/responses` server on loopback whose answers come from a policy function, for Gym's `openai_model`."""

import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from examples.policy import Call, Step, next_action

Policy = Callable[[str, Sequence[Step]], Call | str]


def respond(request: dict, policy: Policy) -> dict:
    items = request["input"]
    prompt = next(item["content"] for item in items if item.get("role") == "user")
    outputs = {item["call_id"]: item["output"] for item in items if item.get("type") == "function_call_output"}
    calls = (item for item in items if item.get("type") == "function_call")
    action = policy(prompt, [Step(c["name"], json.loads(c["arguments"]), outputs[c["call_id"]]) for c in calls])
    name = secrets.token_hex(8)
    if isinstance(action, str):
        content = [{"type": "output_text", "text": action, "annotations": []}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        arguments = json.dumps(action.arguments)
        item = {"type": "function_call", "name": action.tool, "arguments": arguments, "call_id": f"call_{name}"}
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


@contextmanager
def scripted_model(policy: Policy = next_action) -> Iterator[str]:
    """Yields the base URL. Each request has a thread of its own, so a policy may block."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:  # Gym asks whether anything is there
            self.reply({})

        def do_POST(self) -> None:
            self.reply(respond(json.loads(self.rfile.read(int(self.headers["content-length"]))), policy))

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
