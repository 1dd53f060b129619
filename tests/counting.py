"""A counting environment, served as `python:tests.counting:Counting`. Its reward shows a call that ran twice or never.

It writes what it does to `events` in the folder that COUNTING_DIR names, and files there switch on its faults:
`fail-deploy`, `hold-deploy`, `hold-score`, `hold-close`, `full`, `crash-on-open`, `extra-tool`, `sandbox` and
`elsewhere`.
"""

import asyncio
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

from broker.episodes import Catalog, EpisodeFailed, Kind, Output, Task, Tool, Verdict
from broker.sources import Episode, Source, SourceFull, parse_arguments
from broker.sources.content import output_from_blocks

SOURCE = "python:tests.counting:Counting"
TOOLS = tuple(Tool(name) for name in ("increment", "read", "act"))
TASKS = 32


def reward_for(index, count):
    return count + index / 100


def row(index=0, **changes):
    tools = [{"type": "function", "name": tool.name, "parameters": tool.parameters, "strict": False} for tool in TOOLS]
    params = {"input": [{"role": "user", "content": "Count."}], "tools": tools}
    return {"responses_create_params": params, "split": "all", "index": index, "task_id": f"count-{index}"} | changes


class Counting(Source):
    async def open(self):
        self.folder = Path(os.environ["COUNTING_DIR"])
        self._events = os.open(self.folder / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        if self.is_on("crash-on-open"):
            os._exit(7)
        splits = [("all", index) for index in range(TASKS)] + [("eval", index) for index in range(4)]
        tasks = [Task(split, index, f"count-{index}", "Count.", turns=1) for split, index in splits]
        return Catalog(tasks, elsewhere=self.is_on("elsewhere"))

    def is_on(self, switch):
        return (self.folder / switch).exists()

    async def while_on(self, switch):
        while self.is_on(switch):
            await asyncio.sleep(0.01)

    def note(self, *words):
        os.write(self._events, (" ".join(map(str, words)) + "\n").encode())

    async def start(self, task):
        if self.is_on("full"):
            raise SourceFull
        episode = Count(self, task)
        self.note("start", episode.name, task.index, os.getpid())
        try:
            await self.while_on("hold-deploy")
            if self.is_on("fail-deploy"):
                raise RuntimeError((self.folder / "fail-deploy").read_text() or "no image")
        except BaseException:
            self.note("close", episode.name)
            raise
        if self.is_on("extra-tool"):
            episode.tools = (*TOOLS, Tool("surprise"))
        if self.is_on("sandbox"):
            episode.process = subprocess.Popen(["sleep", "600"], start_new_session=True)
            self.note("process", episode.name, episode.process.pid)
        return episode


class Count(Episode):
    tools = TOOLS
    process = None

    def __init__(self, source, task):
        self.source, self.task, self.name = source, task, secrets.token_hex(8)
        self.count, self.verdict = 0, {}

    async def call(self, tool, arguments):
        given = parse_arguments(arguments)
        if tool == "increment":
            self.count += 1
            self.source.note("increment", self.name, given.get("tag", "-"))
        if "while" in given:
            self.source.note("waiting", self.name)
            await self.source.while_on(given["while"])
        if "sleep" in given:
            await asyncio.sleep(given["sleep"])
        return self._act(given) if tool == "act" else Output(str(self.count))

    def _act(self, given):
        match given.get("do"):
            case "crash":
                self.source.note("crash", self.name)
                os._exit(9)
            case "raise":
                raise RuntimeError(given.get("message", "the environment broke"))
            case "lose":
                raise EpisodeFailed(Kind.LOST, "the environment's process died.")
            case "block":
                time.sleep(given["seconds"])
            case "hoard" if given["where"] == "worker":
                self.hoard = b"x" * (given["megabytes"] << 20)
            case "hoard":
                code = f"import signal; hoard = b'x' * ({given['megabytes']} << 20); print(flush=True); signal.pause()"
                self.process = subprocess.Popen([sys.executable, "-Sc", code], env={}, stdout=subprocess.PIPE)
                with self.process.stdout as said:
                    said.readline()
            case "random":
                return Output(secrets.token_hex(8))
            case "echo":
                return Output(given["text"] * given.get("times", 1))
            case "surrogate":
                return Output("a\ud800b")
            case "image":
                return output_from_blocks([{"type": "image", "data": "aGk=", "mimeType": "image/png"}])
            case "environment":
                return Output(" ".join(os.environ.values()) + " ".join(sys.argv))
            case "offer":
                self.tools = (*TOOLS, Tool("surprise"))
            case "verdict":
                self.verdict = given["verdict"]
        return Output("ok")

    async def score(self, answer):
        self.source.note("score", self.name, answer.reply[:40] or "-")
        await self.source.while_on("hold-score")
        reward = self.verdict.get("reward", reward_for(self.task.index, self.count))
        return Verdict(float(reward) if isinstance(reward, str) else reward, self.verdict.get("components", {}))

    async def close(self):
        await self.source.while_on("hold-close")
        self.hoard = None
        if self.process:
            self.process.kill()
            self.process.wait()
        self.source.note("close", self.name)
