"""Which bundle a facade plays, and whether a rollout can be played now, as the broker's status tells.

A status walks the broker's queue, so however often a facade is probed, each process asks at most once a second.
"""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from broker.client import Client
from broker.episodes import BrokerError, choose_bundle

_FRESH_FOR = 1.0
_CHOICE_INTERVAL = 0.1

Status = Mapping[str, Any]


class BundleChoice:
    """The bundle that was given, or else the first that was the broker's only one. It holds in all our processes."""

    def __init__(self, name: str, shared: Path | None = None) -> None:
        """At `shared`, the first process to choose leaves the name as a symbolic link, which is made in one step."""
        self._name = name
        self._shared = shared

    def name(self) -> str:
        """Empty until a process has chosen. A seed then leaves the choice to the broker."""
        if not self._name and self._shared:
            with contextlib.suppress(OSError):
                self._name = os.readlink(self._shared)
        return self._name

    def choose(self, served: Collection[str]) -> str:
        """Raises `BrokerError` if none has been chosen, and the broker has several."""
        if self.name():
            return self._name
        only = choose_bundle("", served)
        if self._shared:
            with contextlib.suppress(OSError):  # another process came first
                self._shared.symlink_to(only)
        self._name = self.name() or only
        return self._name


def bundles_in(status: Status) -> dict[str, Status]:
    return {bundle["name"]: bundle for bundle in status["bundles"]}


def choices_in(status: Status, name: str) -> list[str]:
    """The bundles that a name may mean. With no name, one that has been removed counts only if all have."""
    bundles = bundles_in(status)
    return [each for each in bundles if name or not bundles[each]["retiring"]] or list(bundles)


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
            return why_unplayable(status, self._choice.choose(choices_in(status, "")))
        except BrokerError as error:
            return str(error)
