"""A source in two modules. Its task depends on the order of a set, and its reward on the module beside it."""

import contextlib
import os
import subprocess
import sys

from broker.client import Client

SOURCE = "python:words:Words"
_ORDER = "' '.join({f'word{n}' for n in range(20)})"
_WORDS = f"""
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import prizes
from broker.episodes import Catalog, Output, Task, Tool, Verdict
from broker.sources import Episode, Source

class Game(Episode):
    tools = (Tool("tell"),)

    async def call(self, tool, arguments):
        return Output({_ORDER})

    async def score(self, answer):
        if not answer.reply:
            return Verdict(prizes.prize())
        with ProcessPoolExecutor(1, multiprocessing.get_context(answer.reply)) as pool:
            return Verdict(pool.submit(prizes.prize).result())

class Words(Source):
    async def open(self):
        return Catalog([Task("all", 0, "words", "Go.")])

    async def start(self, task):
        return Game()
"""


def write(folder, prize=1):
    folder.mkdir(exist_ok=True)
    (folder / "words.py").write_text(_WORDS)
    (folder / "prizes.py").write_text(f"def prize():\n    return {prize}\n")
    return folder


def expected():
    seeded = os.environ | {"PYTHONHASHSEED": "0"}
    return subprocess.check_output([sys.executable, "-c", f"print({_ORDER}, end='')"], env=seeded, text=True)


async def told_by(broker, workers):
    """By that many workers, of one slot each."""
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as playing:
        episodes = [await playing.enter_async_context(client.play(split="all")) for _ in range(workers)]
        return {(await episode.call("tell")).text for episode in episodes}


async def verdict(broker, start_method=""):
    """With a start method, a child of the worker's works the reward out."""
    async with Client(broker.address) as client, client.play(split="all") as episode:
        return await episode.verify(start_method)
