"""Whether a rollout can be played now, as the broker's status tells.

A status walks the broker's queue, so however often a facade is probed, each process asks at most once a second.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

from broker.client import Client
from broker.episodes import BrokerError, choose_bundle
from gym_facade.bundle_choice import BundleChoice

_FRESH_FOR = 1.0
_CHOICE_INTERVAL = 0.1

Status = Mapping[str, Any]


def bundles_in(status: Status) -> dict[str, Status]:
    return {bundle["name"]: bundle for bundle in status["bundles"]}


def why_unplayable(status: Status, name: str) -> str:
    """The cause, or "" if the bundle can be played. Raises `BrokerError` if the broker does not have it."""
    bundles = bundles_in(status)
    bundle = bundles[choose_bundle(name, bundles)]
    if status["draining"]:
        return "the broker is shutting down"
    if bundle["retiring"]:
        return f'bundle "{name}" has been removed'
    if any(worker["bundle"] == name and worker["health"] == "ready" for worker in status["workers"]):
        return ""
    cause = f": {bundle['failing']}" if bundle["failing"] else ""
    return f'bundle "{name}" has no worker that is ready{cause}'


class Readiness:
    def __init__(self, client: Client, choice: BundleChoice) -> None:
        self._client = client
        self._choice = choice
        self._asking = asyncio.Lock()
        self._obstacle = ""
        self._answered_at = -math.inf

    async def obstacle(self) -> str:
        """What keeps a rollout from being played, or "" if nothing does."""
        if not self._client.connected:
            return f"no link to the broker at {self._client.address}"
        async with self._asking:
            if time.monotonic() - self._answered_at >= _FRESH_FOR:
                self._obstacle = await self._ask()
                self._answered_at = time.monotonic()
        return self._obstacle

    async def until_chosen(self) -> None:
        """Has a facade that started before its broker choose its bundle, even if nobody probes it."""
        while not self._choice.name():
            await self.obstacle()
            await asyncio.sleep(_CHOICE_INTERVAL)

    async def _ask(self) -> str:
        try:
            status = await self._client.status()
            return why_unplayable(status, self._choice.choose(bundles_in(status)))
        except BrokerError as error:
            return str(error)
