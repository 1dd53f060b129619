"""The counting environment with the faults of ordinary code. A rollout asks for one through the tool `act`."""

import asyncio
import ctypes
import multiprocessing
import resource
import sys
import threading

from broker.episodes import Output, Verdict
from broker.sources import parse_arguments
from tests.counting import Count, Counting

SOURCE = "python:tests.chaos.troubled:Troubled"
BROKEN_TASKS = range(30, 32)


class Troubled(Counting):
    async def start(self, task):
        if task.index in BROKEN_TASKS:
            raise RuntimeError("this task's image does not exist")
        if self.is_on("outage"):
            self.note("refused")
            raise ConnectionError("the registry does not answer")
        return Trouble(self, task)


class Trouble(Count):
    grades_in_a_fork = False

    async def call(self, tool, arguments):
        match parse_arguments(arguments).get("do"):
            case "fork":
                self.grades_in_a_fork = True
            case "hang":
                await asyncio.to_thread(threading.Event().wait)
            case "exit":
                sys.exit(2)
            case "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case _:
                return await super().call(tool, arguments)
        return Output("ok")

    async def score(self, answer):
        verdict = await super().score(answer)
        if self.grades_in_a_fork and not await asyncio.to_thread(_passes_in_a_fork):
            return Verdict(0.0)  # as a grader takes a crashed child for a wrong answer
        return verdict


def _passes_in_a_fork():
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(sum(range(1000))))
    child.start()
    child.join()
    return not results.empty()
