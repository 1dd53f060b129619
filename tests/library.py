"""The counting environment with a large catalog, of LIBRARY_TASKS tasks whose prompts take LIBRARY_PROMPT bytes."""

import os

from broker.episodes import Catalog, Task
from tests.counting import Counting

SOURCE = "python:tests.library:Library"


def sized(tasks, prompt=3000):
    return {"LIBRARY_TASKS": str(tasks), "LIBRARY_PROMPT": str(prompt)}


def task(index, prompt=3000):
    return Task("train", index, f"count-{index}", f"Count to {index}".ljust(prompt, "."), turns=1)


class Library(Counting):
    async def open(self):
        await super().open()
        prompt = int(os.environ["LIBRARY_PROMPT"])
        return Catalog([task(index, prompt) for index in range(int(os.environ["LIBRARY_TASKS"]))])
