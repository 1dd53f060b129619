"""The environment that every contender serves. It computes nothing, and its reward shows a call run twice or never.

Outside the `instant` split it appends the times at which it held its slot to the file that TALLY_SPANS names.
"""

import asyncio
import os
import time

TASKS = 32
TOOL = "add"
SPLITS = ("instant", "timed", "slow")


def deploy_seconds(split: str, index: int) -> float:
    return 0.3 + 0.4 * index / (TASKS - 1) if split == "slow" else 0


def reward_for(index: int, calls: int) -> float:
    return calls + index / 100


class Tally:
    def __init__(self, split: str, index: int) -> None:
        self._split, self._index, self._calls, self._began = split, index, 0, time.monotonic()

    async def deploy(self) -> None:
        if seconds := deploy_seconds(self._split, self._index):
            await asyncio.sleep(seconds)

    async def add(self, seconds: float = 0, width: int = 0) -> str:
        if seconds:
            await asyncio.sleep(seconds)
        self._calls += 1
        return str(self._calls).rjust(width)

    @property
    def reward(self) -> float:
        return reward_for(self._index, self._calls)

    def close(self) -> None:
        if self._split != "instant":
            span = f"{self._began} {time.monotonic()}\n"
            with open(os.environ["TALLY_SPANS"], "a") as spans:
                spans.write(span)
