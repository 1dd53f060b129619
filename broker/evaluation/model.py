"""An OpenAI-compatible chat server. Its errors are tried again, and those that no try would mend stop the run."""

import contextlib
import os
import re
import secrets
import ssl
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx
import openai

from broker.console.text import describe
from broker.episodes import BrokerError, EpisodeFailed, Kind, Tool
from broker.parsing import exact_json
from broker.parsing.values import as_whole_number, valid
from broker.rows.messages import objects_in, text_in
from broker.rows.row import Fields
from broker.rows.writing import chat_tools

KEY_VARIABLE = "OPENAI_API_KEY"

_OUT_OF_CONTEXT = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|max_tokens must be at least|prompt is too long",
    re.IGNORECASE,
)
_THOUGHT = re.compile(r"\A(?:\s*<think>)?(.*?)</think>\s*", re.DOTALL)
_FIXES = {
    401: f"Check {KEY_VARIABLE}",
    403: f"Check {KEY_VARIABLE}",
    404: "Check --model, and that --base-url ends as the server's does, often with /v1",
    405: "Check that --base-url ends as the server's does, often with /v1",
}
_BUSY = (408, 409, 429)


@dataclass(frozen=True)
class Call:
    id: str
    tool: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    is_cut_off: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    message: Fields = field(default_factory=dict)
    """For the requests that follow."""


class Server:
    """What all connections share."""

    def __init__(self, url: str, model: str, timeout: float, retries: int) -> None:
        self.model = model
        self.has_answered = False
        self.last_refusal = ""
        """Of a request that no try would mend."""
        self._url = url
        self._timeout = timeout
        self._retries = retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._trust: ssl.SSLContext = httpx.create_ssl_context()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BrokerError(f"{KEY_VARIABLE} must hold one key: a single line of ASCII.")

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[openai.AsyncOpenAI]:
        """One for each rollout at once, since the cost of a request in httpx's pool grows with the pool."""
        async with openai.AsyncOpenAI(
            base_url=self._url,
            api_key=self._key or "none",
            timeout=httpx.Timeout(self._timeout, connect=min(30, self._timeout)),
            max_retries=self._retries,
            http_client=httpx.AsyncClient(verify=self._trust, follow_redirects=True),
        ) as connection:
            yield connection

    async def require_listening(self) -> None:
        """Any answer will do, since not every server lists its models, or to every key."""
        try:
            async with self.connection() as connection:
                await connection.with_options(max_retries=0, timeout=10).get("/models", cast_to=httpx.Response)
        except openai.APIConnectionError as error:
            cause = self._without_key(describe(error.__cause__ or error))
            host = urlsplit(self._url).netloc.rpartition("@")[2]
            raise BrokerError(f"no model server answers at {host} ({cause}). Check --base-url.") from None
        except openai.APIStatusError:
            pass

    async def ask(
        self, connection: openai.AsyncOpenAI, messages: Sequence[Fields], tools: Sequence[Tool], sampling: Fields
    ) -> Turn:
        """Raises `EpisodeFailed`, or `BrokerError` if no rollout could be played."""
        body = {"model": self.model, "messages": messages, **sampling}
        if tools:
            body["tools"] = chat_tools(tools)
        try:
            # The typed method would walk the whole conversation, at every step and in Python.
            reply = await connection.post("/chat/completions", body=body, cast_to=httpx.Response)
        except openai.APIStatusError as error:
            return self._refused(error)
        except openai.APIError as error:
            raise self._failure(f"did not answer: {describe(error.__cause__ or error)}") from None
        turn = _turn_in(reply.content)
        if turn is None:
            self.last_refusal = self._without_key(f"gave no chat completion: {reply.text}")[:500]
            raise self._failure(self.last_refusal)
        self.has_answered = True
        return turn

    def _refused(self, error: openai.APIStatusError) -> Turn:
        status = error.status_code
        said = self._without_key(f"answered {status}: {' '.join(error.response.text.split())}")[:500]
        if _OUT_OF_CONTEXT.search(said) and status in (400, 413, 422, 500):
            return Turn(is_cut_off=True)
        if status in _FIXES and (status == 401 or not self.has_answered):
            raise BrokerError(f"the model server {said.rstrip('.')}. {_FIXES[status]}.")
        if status < 500 and status not in _BUSY:
            self.last_refusal = said
        raise self._failure(said)

    def _failure(self, what: str) -> EpisodeFailed:
        return EpisodeFailed(Kind.MODEL_ERROR, f"the model server {self._without_key(what)}")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]") if self._key else text


def _turn_in(content: bytes) -> Turn | None:
    try:
        completion, _ = exact_json.read_leniently(content)
    except (ValueError, RecursionError):
        return None
    match completion:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            ending = choice.get("finish_reason")
        case _:
            return None
    if ending in ("error", "abort"):
        return None
    said = text_in(message.get("content"))
    thought = _THOUGHT.match(said)
    apart = {name: message[name] for name in ("reasoning", "reasoning_content") if isinstance(message.get(name), str)}
    calls = list(map(_call_in, objects_in(message.get("tool_calls"))))
    usage = completion["usage"] if isinstance(completion.get("usage"), dict) else {}
    return Turn(
        text=said[thought.end() :] if thought else said,
        reasoning=thought[1] if thought else next(iter(apart.values()), ""),
        calls=calls,
        is_cut_off=ending in ("length", "content_filter"),
        input_tokens=as_whole_number(usage.get("prompt_tokens")) or 0,
        output_tokens=as_whole_number(usage.get("completion_tokens")) or 0,
        message={"role": "assistant", "content": said, **apart, "tool_calls": list(map(_sent_back, calls))},
    )


def _call_in(written: Fields) -> Call:
    function: Any = written["function"] if isinstance(written.get("function"), dict) else {}
    arguments = function.get("arguments")
    text = arguments if isinstance(arguments, str) else exact_json.dumps(arguments).decode()
    return Call(str(written.get("id") or f"call_{secrets.token_hex(8)}"), valid(str(function.get("name"))), text)


def _sent_back(call: Call) -> Fields:
    """A server may refuse arguments that are no object, and the model would then have got itself a mask."""
    try:
        is_object = isinstance(exact_json.loads(call.arguments.encode()), dict)
    except ValueError:
        is_object = False
    function = {"name": call.tool, "arguments": call.arguments if is_object else "{}"}
    return {"id": call.id, "type": "function", "function": function}
