"""The exported agent, for Gym 0.4 and later. Exported folders call `main`, so it holds in every release.

The loop is `simple_agent`'s own. Around it, a masked rollout is played again, an abandoned episode is closed, and each
request has a key. In the typed flow Gym never calls `run`, and `environment_server.py` does the trying.
"""

import secrets
from contextvars import ContextVar
from functools import partial
from http.cookies import SimpleCookie
from typing import Any

import anyio
from aiohttp import ClientResponse
from fastapi import Request
from nemo_gym import server_utils
from pydantic import PositiveInt, field_validator
from responses_api_agents.simple_agent import app as stock  # type: ignore[import-untyped]

from gym_facade.retry.rule import DEFAULT_MAX_TRIES, play_until_scored

_CLOSE_TIMEOUT = 10
"""Seconds. Gym's client would dial a facade that has gone for ever."""

_seeds_cookies: ContextVar[SimpleCookie | None] = ContextVar("seeds_cookies")
"""Of the try that this task is playing, once it has an episode."""


def _with_key(options: dict[str, Any]) -> dict[str, Any]:
    """Gym's client resends a request with the headers that it was given, so only a resend repeats a key."""
    headers = {**options.get("headers", {}), "Idempotency-Key": secrets.token_hex(16)}
    return options | {"headers": headers}


class KeyedClient(server_utils.ServerClient):  # type: ignore[misc]
    async def request(self, server_name: str, url_path: str, method: str, **options: Any) -> ClientResponse:
        response: ClientResponse = await super().request(server_name, url_path, method, **_with_key(options))
        if url_path == "/seed_session":
            _seeds_cookies.set(response.cookies)
        return response


async def _keyed_request(**options: Any) -> Any:
    return await server_utils.request(**_with_key(options))


# The typed flow's calls pass by the agent's client, and go through this name.
stock.http_request = _keyed_request


class RetryAgentConfig(stock.SimpleAgentConfig):  # type: ignore[misc]
    max_tries: PositiveInt = DEFAULT_MAX_TRIES


class RetryAgent(stock.SimpleAgent):  # type: ignore[misc]
    config: RetryAgentConfig

    @field_validator("server_client")
    @classmethod
    def _keyed(cls, client: server_utils.ServerClient) -> KeyedClient:
        return KeyedClient(**dict(client))

    async def run(self, request: Request, body: stock.SimpleAgentRunRequest) -> stock.SimpleAgentVerifyResponse:
        return await play_until_scored(partial(self._play, request, body), self.config.max_tries)

    async def _play(self, request: Request, body: stock.SimpleAgentRunRequest) -> stock.SimpleAgentVerifyResponse:
        _seeds_cookies.set(None)
        try:
            return await super().run(request, body)
        except BaseException:  # the model's server failed, or the trainer has gone
            if cookies := _seeds_cookies.get():
                await self._close(cookies)
            raise

    async def _close(self, cookies: SimpleCookie) -> None:
        facade = self.config.resources_server.name
        with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            await self.server_client.request(facade, "/close_session", "DELETE", cookies=cookies)


def main() -> None:
    RetryAgent.run_webserver()
