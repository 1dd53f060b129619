"""One instance of a user's class, as an episode.

Its plain methods all run on one thread of its own. So they block no neighbour, and may keep what is tied to a thread,
as a connection to SQLite is.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from broker.episodes import Answer, EpisodeFailed, Kind, Output, Verdict
from broker.parsing.values import as_finite, native
from broker.sources.classes.blueprint import Blueprint
from broker.sources.classes.container import Container
from broker.sources.classes.mistakes import located, place_of
from broker.sources.classes.tasks import Fields
from broker.sources.protocol import BadArguments, Episode, SourceFull
from broker.sources.terminal.terminal import Machine, Terminal


class ClassEpisode(Episode):
    _instance: Any
    _container: Container | None = None

    def __init__(self, blueprint: Blueprint) -> None:
        self.tools = blueprint.tools
        self._blueprint = blueprint
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="episode")
        self._is_busy = False
        """One of its methods has not returned."""
        self._sandboxed = contextlib.AsyncExitStack()

    async def begin(self, task: Fields, machine: Machine | None, command_timeout: float) -> None:
        """Close it in any case."""
        self._instance = None
        instance = await self._run(self._blueprint.new, task)
        if machine:
            terminal = await self._sandboxed.enter_async_context(Terminal(machine))
            await terminal.require_shell(None)
            self._container = instance.sandbox = Container(terminal, command_timeout)
        with self._masking(Kind.DEPLOY_FAILED, "setup", SourceFull):
            await self._run(instance.__init__)
            self._instance = instance
            if hasattr(instance, "setup"):
                await self._run(instance.setup)

    async def call(self, tool: str, arguments: bytes) -> Output:
        with self._masking(Kind.ENVIRONMENT_ERROR, f'the tool "{tool}"', BadArguments):
            keywords = self._blueprint.signatures[tool].keywords(arguments)
            return _as_output(await self._run(functools.partial(getattr(self._instance, tool), **keywords)))

    async def score(self, answer: Answer) -> Verdict:
        arguments = [answer.reply] if self._blueprint.takes_reply else []
        try:
            with self._masking(Kind.SCORING_FAILED, "score", BadArguments):
                verdict = self._as_verdict(await self._run(self._instance.score, *arguments))
        except BadArguments:
            verdict = Verdict(0.0)
        return replace(verdict, extra=verdict.extra or self._container.extra) if self._container else verdict

    async def close(self) -> None:
        if self._is_busy:  # and perhaps waiting for its sandbox
            await self._sandboxed.aclose()
        try:
            if hasattr(self._instance, "cleanup"):
                await self._run(self._instance.cleanup)
        finally:
            self._thread.shutdown(wait=False)
            await self._sandboxed.aclose()

    async def _run(self, method: Callable[..., Any], *arguments: object) -> Any:
        self._is_busy = True
        if inspect.iscoroutinefunction(method):
            result = method(*arguments)
        else:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, _call, method, arguments)
        while inspect.isawaitable(result):
            result = await result
        self._is_busy = False
        return result

    @contextlib.contextmanager
    def _masking(self, kind: Kind, what: str, meant: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_busy = False
            if isinstance(error, EpisodeFailed | meant):
                raise
            raise EpisodeFailed(kind, f"{what} raised {located(error)}") from error
        finally:
            if self._container and self._container.failure:
                raise self._container.failure

    def _as_verdict(self, scored: Any) -> Verdict:
        if isinstance(scored, Verdict):
            return scored
        given = scored if isinstance(scored, Mapping) else {"": scored}
        parts = {name: part for name, value in given.items() if (part := as_finite(native(value))) is not None}
        if not parts or len(parts) < len(given):
            problem = f"score returned {scored!r:.200}. Return a finite number, or a dict of those that add up to it."
            return Verdict.masked(Kind.SCORING_FAILED, f"{place_of(self._instance.score)}: {problem}")
        return Verdict(sum(parts.values()), parts, parts) if given is scored else Verdict(parts[""])


def _call(method: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    try:
        return method(*arguments)
    except StopIteration as error:  # which no future can hold, so its caller would wait for ever
        raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None


def _as_output(result: object) -> Output:
    if isinstance(result, Output):
        return result
    if result is None or isinstance(result, str):
        return Output(result or "")
    if isinstance(result, bytes):
        return Output(result.decode(errors="replace"))
    return Output(
        to_json(result, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)).decode()
    )
