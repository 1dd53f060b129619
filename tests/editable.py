"""A source whose tasks a test edits, served as `python:tests.editable:Editable`. A task's reward is its answer."""

import json
import os
from pathlib import Path

from broker.episodes import Catalog, Output, Task, Verdict
from broker.sources import Episode, Source

SOURCE = "python:tests.editable:Editable"


def write_tasks(stack, **answers):
    stack.switch("answers", text=json.dumps(answers))


class Editable(Source):
    async def open(self):
        self.answers = json.loads(Path(os.environ["COUNTING_DIR"], "answers").read_text())
        named = enumerate(self.answers.items())
        return Catalog([Task("all", index, name, "Guess.", turns=1, digest=answer) for index, (name, answer) in named])

    async def start(self, task):
        return Answered(self.answers[task.task_id])


class Answered(Episode):
    tools = ()

    def __init__(self, answer):
        self.answer = answer

    async def call(self, tool, arguments):
        return Output.unknown_tool(tool)

    async def score(self, answer):
        return Verdict(self.answer)
