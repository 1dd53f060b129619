"""A source written straight from a data frame, served as `python:tests.ordinary:Ordinary`.

Each task has one tool of its own. The reward is 0.7, summed in float32, for passing it `NUMBER` and then saying "42".
"""

import numpy as np

from broker.episodes import Catalog, Output, Task, Tool, Verdict
from broker.sources import Episode, Source, parse_arguments

SOURCE = "python:tests.ordinary:Ordinary"
NUMBER = 2**63 + 1
TOOLS = {100: "math.add", 101: "git/log", 102: "la météo", 103: "plain", 104: "verify"}
"""By task id."""


class Ordinary(Source):
    async def open(self):
        tasks = []
        for index, task_id in enumerate(np.array(list(TOOLS))):
            prompt = [{"role": "user", "content": [{"type": "input_text", "text": TOOLS[task_id]}]}]
            tasks.append(Task("train" if index < 2 else "test", index, task_id, prompt))
        return Catalog(tasks)

    async def start(self, task):
        return Passing(TOOLS[task.task_id])


class Passing(Episode):
    def __init__(self, tool):
        self.tools = [Tool(tool)]
        self.number = None

    async def call(self, tool, arguments):
        self.number = parse_arguments(arguments).get("number")
        return Output(self.number)

    async def score(self, answer):
        parts = np.array([0.1, 0.2, 0.4], dtype="float32") * (self.number == NUMBER and "42" in answer.reply)
        return Verdict(parts.sum(), dict(zip("abc", parts, strict=True)))
