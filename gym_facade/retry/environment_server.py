"""The exported environment server of Gym's typed flow. Exported folders call `main`, so it holds in every release.

In that flow it is this server that seeds and verifies, so it is the one that can play a masked rollout again.
"""

from functools import partial
from operator import attrgetter

from environment_servers.single_agent_turn import app as stock  # type: ignore[import-untyped]
from pydantic import PositiveInt

from gym_facade.retry.rule import DEFAULT_MAX_TRIES, play_until_scored


class RetryEnvironmentServerConfig(stock.SingleAgentTurnEnvironmentServerConfig):  # type: ignore[misc]
    max_tries: PositiveInt = DEFAULT_MAX_TRIES


class RetryEnvironmentServer(stock.SingleAgentTurnEnvironmentServer):  # type: ignore[misc]
    config: RetryEnvironmentServerConfig

    async def run_request(self, request: stock.SingleAgentTurnRequest) -> stock.SingleAgentTurnResponse:
        """Each try has sessions of its own, which Gym closes."""
        play = partial(super().run_request, request)
        return await play_until_scored(play, self.config.max_tries, attrgetter("result"))


def main() -> None:
    RetryEnvironmentServer.run_webserver()
