"""How many requests may wait for a slot, and what becomes of further ones."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable

from prometheus_client import Counter
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from broker.client.episode import TooManyHeld
from broker.episodes import GYM_RESEND_PAUSE
from gym_facade.options import FacadeOptions
from gym_facade.server.connection import Connection
from gym_facade.server.descriptors import Descriptors

log = logging.getLogger(__name__)


class HeldRequests:
    def __init__(self, options: FacadeOptions, descriptors: Descriptors | None, hang_ups: Counter) -> None:
        self._options = options
        self._hang_ups = hang_ups
        self._has_warned = False
        self.max_waiting = descriptors.max_waiting if descriptors else 0
        self.max_held = math.ceil(options.max_held / options.workers)
        if descriptors and not 0 < self.max_held <= descriptors.max_held:
            self.max_held = descriptors.max_held
            self._has_warned = True  # the listener tells of a shortage of descriptors

    async def put_off(self, connection: Connection | None, try_again: Callable[[], Awaitable[Response]]) -> Response:
        """For a request past `max_held`. Any status would fail the rollout, but a hang-up makes Gym resend."""
        while not connection:
            await asyncio.sleep(GYM_RESEND_PAUSE)
            with contextlib.suppress(TooManyHeld):
                return await try_again()
        self._hang_ups.inc()
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d requests wait for a slot (--max-held), so further ones are hung up on for Gym to resend. To avoid "
                "that, set global_aiohttp_connector_limit_per_host: 0 in Gym's config, and pass --max-held 0.",
                self._options.max_held,
                extra={"job": self._options.job},
            )
        connection.hang_up()
        raise ClientDisconnect
