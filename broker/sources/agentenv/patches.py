"""Every change that we make to AgentEnv, with its reason. Check each against a new version of AgentEnv.

`apply` lists those that replace its code, or that of its libraries, for the whole process. The others give it one of
our classes in the place of its own, or go to its stores directly:

- `verifier.Verifier` runs a bundle's script as a module that can be imported.
- `api_run._Prompt` takes the deadline off a turn, and shortens its polls.
- `Run._as_played` adds the broker's waits to a sandbox's life.
- `forked.take_over` registers the providers of `--sandbox fork`.
- `settings._move_state` keeps what runs write out of the user's stores, and `records` removes it.
- `fast_run` takes a task's steps itself, within the limits that `lanes` lists.
"""

import functools
import logging
import os
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import httpx
import orjson
from agent_env.bundle import BundleKind
from agent_env.config import get_config
from agent_env.task_step.task_steps.verifiers.judge_utils import judge_output_format
from agentenv_protocol import ToolSession  # type: ignore[import-untyped]
from agentenv_protocol.a2a_agent import proxy  # type: ignore[import-untyped]
from httpx._transports import default as transports
from starlette.requests import ClientDisconnect

from broker.sources.agentenv.grades import RAW_SCORE, is_no_grade
from broker.sources.agentenv.lanes import unknown_version
from broker.sources.content import blocks_of

_held_polls: ContextVar[tuple[str, Callable[[], Awaitable[None]]] | None] = ContextVar("held_polls", default=None)


def apply() -> None:
    """Comes before a bundle is prepared, with namespace routing on."""
    _keep_structured_content()
    _keep_a_judges_nan()
    _hold_polls()
    _share_a_tls_context()
    _quieten_logs()
    if not unknown_version():  # these only save time, and reach further into AgentEnv
        _commit_without_waiting()
        _lock_no_tasks()
        _index_versions()


@functools.cache
def _keep_structured_content() -> None:
    """The episode API passes on only a result's blocks, so its structured content must be among them."""

    class Session(ToolSession):  # type: ignore[misc]
        async def _request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
            result: dict[str, Any] = await super()._request(method, params)
            return result | {"content": blocks_of(result)} if method == "tools/call" else result

    proxy.ToolSession = Session


@functools.cache
def _keep_a_judges_nan() -> None:
    """A rubric with partial credit clamps it to 1, and keeps any other field that the judge wrote."""
    build = judge_output_format._build_validated_results_partial

    def keeping(results: list[Any], criteria: list[dict[str, Any]]) -> list[dict[str, Any]]:
        kept = [each | {RAW_SCORE: each["score"]} if is_no_grade(each.get("score")) else each for each in results]
        return build(kept, criteria)

    judge_output_format._build_validated_results_partial = keeping


@functools.cache
def _hold_polls() -> None:
    """AgentEnv polls its agent every 2 s for as long as a turn lasts, and so notices the turn's end late.

    A shorter interval would cost a few milliseconds of CPU for each poll of each open episode. So under `polls_held`,
    a poll is sent only once the turn has ended.
    """
    send = httpx.AsyncHTTPTransport.handle_async_request

    async def holding(transport: httpx.AsyncHTTPTransport, request: httpx.Request) -> httpx.Response:
        if held := _held_polls.get():
            agent_url, wait = held
            if request.url == f"{agent_url}/a2a" and orjson.loads(request.content).get("method") == "tasks/get":
                await wait()
        return await send(transport, request)

    httpx.AsyncHTTPTransport.handle_async_request = holding  # type: ignore[assignment, method-assign]


@contextmanager
def polls_held(agent_url: str, wait: Callable[[], Awaitable[None]]) -> Iterator[None]:
    """Within it, each of this task's polls of that agent first awaits `wait`."""
    token = _held_polls.set((agent_url, wait))
    try:
        yield
    finally:
        _held_polls.reset(token)


def _share_a_tls_context() -> None:
    """httpx loads the trusted certificates again for each client, even one that only dials loopback.

    That takes about 15 ms, and AgentEnv's steps and a bundle's verifiers make a client for nearly every request.
    """

    def context_for(verify: Any = True, cert: Any = None, trust_env: bool = True) -> ssl.SSLContext:
        if verify is True and cert is None and trust_env:
            return shared_tls_context()
        return httpx.create_ssl_context(verify, cert, trust_env)

    transports.create_ssl_context = context_for  # type: ignore[attr-defined]


def shared_tls_context() -> ssl.SSLContext:
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _tls_context(*_variables: str | None) -> ssl.SSLContext:
    """One for each value of the variables that httpx reads."""
    return httpx.create_ssl_context()


@functools.cache
def _quieten_logs() -> None:
    # AgentEnv asks its own proxy for a card by an old path, and is warned of it once in every episode.
    logging.getLogger("a2a.server.apps.jsonrpc.jsonrpc_app").addFilter(
        lambda record: not record.getMessage().startswith("Deprecated agent card endpoint")
    )
    # Its proxy logs a traceback when one of AgentEnv's own requests to it is cancelled.
    logging.getLogger("agentenv_protocol.a2a_agent.framework").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], ClientDisconnect))
    )
    # Each new proxy resets uvicorn's log level for a moment, in which the others announce themselves.
    for name in ("uvicorn.error", "uvicorn.access"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.WARNING)


def _commit_without_waiting() -> None:
    """AgentEnv waits for the disk about five times for each task. A worker's stores are scratch, and need not last."""
    get_config().local_namespace_document_store()._conn.execute("PRAGMA synchronous=OFF")


@functools.cache
def _lock_no_tasks() -> None:
    """AgentEnv locks a file for each task, and never removes it. Workers would take turns, yet share no store."""
    writing: Any = import_module("agent_env.bundle.materialize")
    locked_ids = writing.locked_ids

    def without_tasks(plan: Any) -> list[str]:
        tasks = {entry.id for entry in plan.bundle.bundle.entries if entry.kind is BundleKind.TASK}
        return [each for each in locked_ids(plan) if each not in tasks]

    writing.locked_ids = without_tasks


def _index_versions() -> None:
    """AgentEnv finds each task's version by a search through all that it has written, which takes quadratic time."""

    def version_of(written: Any, store: str, entity: str) -> int:
        kept = vars(written)  # it is frozen
        if "versions" not in kept:
            kept["versions"] = {(done.write.kind.store, done.write.id): done.version for done in written.writes}
        return int(kept["versions"][store, entity])

    import_module("agent_env.bundle.materialize").Materialization.version_of = version_of
