"""(c) A Gym resources server that forwards to an OpenEnv server with OpenEnv's client, a WebSocket for each episode.

It speaks the tool protocol of `agent_env.openenv`, so it serves the tally and the workshop alike.
"""

import asyncio

import tenacity
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from nemo_gym.base_resources_server import (
    BaseResourcesServerConfig,
    BaseSeedSessionRequest,
    BaseSeedSessionResponse,
    BaseVerifyRequest,
    BaseVerifyResponse,
    SimpleResourcesServer,
)
from nemo_gym.server_utils import SESSION_ID_KEY
from openenv.core.generic_client import GenericEnvClient
from pydantic import Field

PATIENCE = 600
"""Seconds. The client's own timeouts would fail rollouts that only wait behind others."""


class Config(BaseResourcesServerConfig):
    openenv_url: str
    slots: int | None = None
    """If given, seeds queue for this many on a semaphore. Otherwise they retry while the OpenEnv server is full."""
    early_seed: bool = False
    """Answers a seed at once, so that the model's first turn overlaps the wait and the deploy."""


class Seed(BaseSeedSessionRequest):
    split: str
    index: int


class Session:
    def __init__(self, url: str, slots: asyncio.Semaphore | None, seed: Seed) -> None:
        timeouts = {"connect_timeout_s": PATIENCE, "message_timeout_s": PATIENCE, "websocket_ping_interval_s": None}
        self.client = GenericEnvClient(url, **timeouts)
        self.last = None
        self._slots = slots
        self.opening = asyncio.create_task(self._open(seed))

    async def _open(self, seed: Seed) -> None:
        if self._slots:
            await self._slots.acquire()
        await self._reset(seed)

    # With jitter, and slowly enough that the refusals of a long queue do not starve the episodes in play.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_message(match=".*CAPACITY_REACHED.*"),
        wait=tenacity.wait_random_exponential(multiplier=0.25, max=2),
    )
    async def _reset(self, seed: Seed) -> None:
        try:
            await self.client.connect()
            self.last = await self.client.reset(split=seed.split, index=seed.index)
        except BaseException:
            await self.client.close()
            raise

    async def call(self, tool: str, arguments: dict) -> str:
        await self.opening
        self.last = await self.client.step({"type": "call_tool", "tool_name": tool, "arguments": arguments})
        seen = self.last.observation
        result = seen.get("result") or {}
        return str(result.get("data") or result.get("prompt") or seen.get("error") or "")

    async def finish(self, reply: str) -> float | None:
        try:
            await self.opening
            while not self.last.done:
                await self.call("end_turn", {"response": reply})
        finally:
            if self._slots:
                self._slots.release()
            await self.client.close()
        return self.last.reward


class Forwarder(SimpleResourcesServer):
    ray_enabled = False
    config: Config
    sessions: dict = Field(default_factory=dict)
    _slots: asyncio.Semaphore | None = None

    def setup_webserver(self) -> FastAPI:
        if self.config.slots:
            self._slots = asyncio.Semaphore(self.config.slots)
        app = super().setup_webserver()
        app.post("/{tool}")(self.call)
        return app

    async def seed_session(self, request: Request, body: Seed) -> BaseSeedSessionResponse:
        session = Session(self.config.openenv_url, self._slots, body)
        if not self.config.early_seed:
            await session.opening
        self.sessions[request.session[SESSION_ID_KEY]] = session
        return BaseSeedSessionResponse()

    async def call(self, request: Request, tool: str) -> PlainTextResponse:
        return PlainTextResponse(await self.sessions[request.session[SESSION_ID_KEY]].call(tool, await request.json()))

    async def verify(self, request: Request, body: BaseVerifyRequest) -> BaseVerifyResponse:
        session = self.sessions.pop(request.session[SESSION_ID_KEY])
        reward = await session.finish(body.response.output_text)
        return BaseVerifyResponse(**body.model_dump(), reward=reward or 0, mask_sample=reward is None)


if __name__ == "__main__":
    Forwarder.run_webserver()
