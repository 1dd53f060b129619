"""Our own commands as real processes on loopback, and a rollout as Gym's agent plays one.

The `stack` fixture ends whatever it started, and fails a test in which one of those processes printed a traceback.
"""

import asyncio
import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import orjson
import psutil

from broker.client import Client
from broker.workers.scratch import Scratch
from examples.ports import free_port
from tests import counting
from tests.upstreams import ROOT

BIN = Path(sys.executable).parent
PATIENCE = 120


async def until(condition, what="the condition", patience=PATIENCE):
    """Waits for a condition that only another process can bring about, and returns its value."""
    deadline = time.monotonic() + patience
    while not (value := await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.02)
    return value


def is_running(pid, name=None):
    """A name guards against the id having been used again."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and name in (None, process.name())
    except psutil.NoSuchProcess:
        return False


class Process:
    def __init__(self, command, log, environment, cwd):
        self.command, self.log, self._environment, self._cwd = list(map(str, command)), log, environment, cwd
        self.start()

    def start(self, *more):
        """Starts it, or starts it again with the same arguments and these."""
        with self.log.open("ab") as log:
            self._from = log.tell()
            self.popen = subprocess.Popen(
                [*self.command, *more],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                cwd=self._cwd,
            )
        self.pid = self.popen.pid
        return self

    @property
    def output(self):
        return self.log.read_bytes()[self._from :].decode(errors="replace")

    async def listening(self, patience=PATIENCE):
        def address():
            assert self.popen.poll() is None, f"{self.command} ended:\n{self.output}"
            return re.search(r"listening on (\S+)\n", self.output)

        self.address = self.url = (await until(address, "the listening line", patience))[1]
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    async def ended(self, patience=PATIENCE):
        await until(lambda: self.popen.poll() is not None, f"the end of {self.command}", patience)
        return self.popen.returncode

    async def kill(self):
        self.popen.kill()
        await self.ended()

    async def restart(self, *more):
        await self.kill()
        return await self.start(*more).listening()


class Stack:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.expected_error = None
        self.counting = folder / "counting"
        self.counting.mkdir()
        ours = {"COUNTING_DIR": str(self.counting), "XDG_STATE_HOME": str(folder / "state"), "PYTHONPATH": str(ROOT)}
        self.environment = os.environ | ours

    def start(self, command, *arguments, env=None, cwd=ROOT):
        log = self.folder / f"{len(self.processes)}-{Path(command).name}.log"
        self.processes.append(Process([BIN / command, *arguments], log, self.environment | (env or {}), cwd))
        return self.processes[-1]

    async def run(self, command, *arguments, patience=PATIENCE, **options):
        """Runs a command to its end. Returns its status and all that it printed."""
        process = self.start(command, *arguments, **options)
        return await process.ended(patience), process.output

    async def broker(self, *arguments, source=counting.SOURCE, **options):
        """On a port of its own, which it keeps across `restart`."""
        sources = [source] if source else []
        listen = f"--listen=127.0.0.1:{free_port()}"
        return await self.start("episode-broker", "serve", *sources, listen, *arguments, **options).listening()

    async def refusal(self, *arguments, **options):
        """The one line with which a broker refuses to start."""
        serve = ["serve", counting.SOURCE, f"--listen=127.0.0.1:{free_port()}"]
        code, output = await self.run("episode-broker", *serve, *arguments, **options)
        assert code == 1 and output.startswith("error: ") and output.count("\n") == 1, output
        return output

    async def tunable_broker(self, *arguments):
        """One whose settings `tune` can change."""
        config = self.folder / "tuned.toml"
        config.touch()
        broker = await self.broker(f"--config={config}", *arguments)
        broker.config = config
        return broker

    async def facade(self, broker, *arguments, **options):
        address = getattr(broker, "address", broker)
        serve = ["serve", f"--broker={address}", f"--port={free_port()}", *arguments]
        return await self.start("gym-facade", *serve, **options).listening()

    def worker(self, broker, *arguments, **options):
        address = getattr(broker, "address", broker)
        return self.start("episode-broker", "worker", f"--broker={address}", *arguments, **options)

    def switch(self, name, on=True, text=""):
        """Turns one of the counting environment's faults on or off."""
        (self.counting / name).write_text(text) if on else (self.counting / name).unlink()

    def events(self, kind=None):
        """What the counting environment has done, as lists of words."""
        path = self.counting / "events"
        lines = [line.split(" ") for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [words for words in lines if kind in (None, words[0])]

    def most_at_once(self):
        held = most = 0
        for words in self.events():
            held += {"start": 1, "close": -1}.get(words[0], 0)
            most = max(most, held)
        return most

    def close(self):
        for process in reversed(self.processes):
            process.signal(signal.SIGCONT)
            process.signal(signal.SIGINT)
        for switch in self.counting.glob("hold-*"):
            switch.unlink()
        stuck = []
        for process in self.processes:
            try:
                process.popen.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                stuck.append(process.command)
                process.popen.kill()
        for record in list(self.folder.rglob("owner.json")):  # workers of a broker that a test killed
            Scratch(record.parent).reap()
        assert not stuck
        for process in self.processes:
            for traceback in process.log.read_text(errors="replace").split("Traceback")[1:]:
                assert self.expected_error and self.expected_error in traceback, traceback[:6000]


async def tune(broker, settings=""):
    """Replaces its config. A timeout that is shortened only once the scene is set cannot be tripped by a pause."""
    broker.config.write_text(settings)
    await Client(broker.address).reload()


async def status(broker):
    return await Client(broker.address).status()


async def workers(broker, health=None):
    return [worker for worker in (await status(broker))["workers"] if health in (None, worker["health"])]


async def usage(broker, bundle=0):
    """A bundle's usage, with its slots by state at the top level, and `held_slots` for their sum."""
    found = (await status(broker))["bundles"][bundle]["usage"]
    return found | found["slots"] | {"held_slots": sum(found["slots"].values())}


async def until_usage(broker, bundle=0, **wanted):
    async def reached():
        found = await usage(broker, bundle)
        return found if all(found[name] == value for name, value in wanted.items()) else None

    return await until(reached, f"usage {wanted}")


def response(reply="Done.", *calls):
    """A model's response, with calls to the named tools before its reply."""
    items = [{"type": "function_call", "name": name, "arguments": "{}", "call_id": "c"} for name in calls]
    content = [{"type": "output_text", "text": reply, "annotations": []}]
    return {"output": [*items, {"type": "message", "role": "assistant", "content": content}]}


def _body(value):
    return value if isinstance(value, bytes) else json.dumps({} if value is None else value).encode()


def exchange(tool, arguments, output, call_id="c"):
    """A call and its output, as items of a transcript."""
    written = _body(arguments).decode(errors="replace")
    return [
        {"type": "function_call", "call_id": call_id, "name": tool, "arguments": written},
        {"type": "function_call_output", "call_id": call_id, "output": output},
    ]


def assert_masked(verdict, kind, reason):
    assert (verdict["mask_sample"], verdict["instance_config"]["mask_sample"]) == (True, True), verdict
    assert (verdict["reward"], verdict["failure_kind"]) == (0, kind), verdict["failure_reason"]
    assert reason in verdict["failure_reason"], verdict["failure_reason"]


class Reply(NamedTuple):
    status: int
    body: bytes
    cookies: dict

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return orjson.loads(self.body)  # as Gym reads it


@contextlib.asynccontextmanager
async def gym_session(limit=0):
    """An HTTP session with the settings of Gym's."""
    connector = aiohttp.TCPConnector(limit=0, limit_per_host=limit, keepalive_timeout=15)
    options = {"timeout": aiohttp.ClientTimeout(), "cookie_jar": aiohttp.DummyCookieJar()}
    async with aiohttp.ClientSession(connector=connector, **options) as session:
        yield session


class Rollout:
    """Like Gym's agent, it adopts each reply's cookies, resends a dropped request and verifies with what it called."""

    def __init__(self, session, url, row=None, *, adopts=True, headers=None):
        self.session, self.url, self.row = session, getattr(url, "url", url), counting.row() if row is None else row
        self.cookies, self.adopts, self.headers = {}, adopts, headers or {}
        self.items = []

    async def post(self, path, body=None, *, url=None, headers=None):
        data = _body(body)
        target, headers = f"{getattr(url, 'url', url) or self.url}/{path}", self.headers | (headers or {})
        while True:
            try:
                reply = await self.session.post(target, data=io.BytesIO(data), cookies=self.cookies, headers=headers)
                break
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                await asyncio.sleep(0.5)
        cookies = {name: morsel.value for name, morsel in reply.cookies.items()}
        if self.adopts or not self.cookies:
            self.cookies = cookies
        return Reply(reply.status, await reply.read(), cookies)

    async def seed(self, **options):
        reply = await self.post("seed_session", self.row, **options)
        assert reply.status == 200, reply
        return self

    async def call(self, tool, arguments=None, **options):
        output = (await self.post(tool, arguments, **options)).text
        self.record(tool, arguments, output)
        return output

    def record(self, tool, arguments, output):
        self.items += exchange(tool, arguments, output, call_id=f"call-{len(self.items)}")

    def transcript(self, reply="Done."):
        return {"output": self.items + response(reply)["output"]}

    async def verify(self, transcript=None, **options):
        """With its own transcript, unless it is given another."""
        reply = await self.post("verify", self.row | {"response": transcript or self.transcript()}, **options)
        assert reply.status == 200, reply
        return reply.json

    async def count_to(self, count, **arguments):
        await self.seed()
        for _ in range(count):
            await self.call("increment", arguments)
        return await self.verify()
