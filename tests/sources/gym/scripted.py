"""A Gym server that answers as each test tells it to."""

import orjson
import pytest
from aiohttp import web

from broker.episodes import EpisodeFailed, Task
from broker.sources.gym.source import GymSource

LEGACY = Task("", 0, row=b'{ "question":  1 }')
EPISODE_ID = {"rollout_id": "r", "attempt": 0}
TYPED = Task("", 0, row=orjson.dumps({"resources_session_id": "s", "episode_id": EPISODE_ID, "task_data": {}}))


class Scripted:
    def __init__(self):
        self.routes = {}
        self.posts = []

    def answers(self, path, **response):
        async def handle(request):
            return web.Response(**response)

        self.routes[path] = handle

    def bodies(self, path):
        return [body for each, body, _ in self.posts if each == path]

    async def handle(self, request):
        if request.method == "POST":
            self.posts.append((request.path, await request.read(), dict(request.cookies)))
        return await self.routes[request.path](request) if request.path in self.routes else web.json_response({})


async def serve(cleanup):
    server = Scripted()
    runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True))
    await runner.setup()
    cleanup.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    return server


async def open_source(cleanup, *urls):
    source = GymSource("gym+" + ",".join(urls))
    await source.open()
    cleanup.push_async_callback(source.close)
    return source


async def failure_of(operation):
    with pytest.raises(EpisodeFailed) as raised:
        await operation
    return raised.value.failure
