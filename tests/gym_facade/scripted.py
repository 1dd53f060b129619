"""The real app in this process, over a broker that answers as a test tells it to and records what it was asked."""

import asyncio
import contextlib
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.testclient import TestClient

from broker.client import Credentials
from broker.client.episode import Step
from broker.episodes import TOOL_NAME, Output, Verdict
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions

NEVER = object()
"""An answer that does not come."""


def status_of(name, *, health="ready", draining=False, **bundle):
    """Of a broker with one bundle, and one worker."""
    return {
        "bundles": [{"name": name, "retiring": False, "failing": "", "replay": False} | bundle],
        "workers": [{"bundle": name, "health": health}],
        "draining": draining,
    }


class ScriptedBroker(contextlib.nullcontext):
    """A fake `Client`. `answers[operation]` are used up in order, and an exception among them is raised."""

    connected = True

    def __init__(self):
        super().__init__()
        self.answers = defaultdict(list)
        self.asked = []
        self.statuses_given = 0
        self.waiting = asyncio.Event()
        self.withdrawn = asyncio.Event()

    def episode(self, episode_id):
        return _ScriptedEpisode(self, episode_id)

    async def status(self):
        self.statuses_given += 1
        return status_of("main")

    async def aggregate(self, bundle, request):
        return await self.answer("aggregate", None, request=request)

    def last(self, operation):
        return next(asked for asked in reversed(self.asked) if asked.operation == operation)

    @property
    def operations(self):
        return [asked.operation for asked in self.asked]

    def note(self, operation, **arguments):
        self.asked.append(SimpleNamespace(operation=operation, **arguments))

    async def answer(self, operation, usual, **arguments):
        self.note(operation, **arguments)
        answer = self.answers[operation].pop(0) if self.answers[operation] else usual
        if isinstance(answer, Exception):
            raise answer
        if answer is NEVER:
            self.waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.withdrawn.set()
        return answer


class _ScriptedEpisode:
    def __init__(self, broker, episode_id):
        self._broker = broker
        self.id = episode_id

    async def seed(self, bundle, job, task, **options):
        return await self._broker.answer("seed", (), task=task, **options)

    async def step(self, tool, arguments, *, seen=0, **options):
        if not TOOL_NAME.fullmatch(tool):
            return Step(Output.unknown_tool(tool), 0, 0)
        return await self._broker.answer("step", Step(Output(f"ran {tool}"), seen + 1, 1), tool=tool, seen=seen)

    async def verify(self, reply="", **options):
        return await self._broker.answer("verify", Verdict(1.0), **options)

    async def verify_without_seed(self, bundle, job, row, reply, **options):
        return await self._broker.answer("verify", Verdict(1.0), row=row, **options)

    async def close(self, by_model=False):
        await self._broker.answer("close", None, by_model=by_model)

    def give_up(self, failure=None, by_model=False):
        self._broker.note("give_up", failure=failure)

    def doubt(self, request):
        self._broker.note("doubt")


def app_over(broker, **options):
    with mock.patch("gym_facade.app.Client", return_value=broker):
        return Facade(FacadeOptions(**options), Credentials())


@contextlib.contextmanager
def scripted_facade(**options):
    """Yields a broker, and an HTTP client of its facade that keeps cookies."""
    broker = ScriptedBroker()
    with TestClient(app_over(broker, **options), follow_redirects=False) as http:
        yield broker, http


def with_middleware(app):
    """One that runs the app in another task and streams its reply, and one that rewrites the body."""

    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-seen"] = request.scope["path"]
        return response

    app.add_middleware(GZipMiddleware, minimum_size=1)
    app.add_middleware(BaseHTTPMiddleware, dispatch=stamp)
    return app
