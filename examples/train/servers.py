"""A real broker of the game and a real facade, on loopback."""

import asyncio
import json
import os
import re
import sqlite3
import sys
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

from broker.client import Client
from broker.wire import broker_pb2 as pb
from examples.session import Session, session
from examples.train.game import SOURCE
from examples.train.trl_facade import Json

SLOTS = 16
_WORKERS = 2
_BUNDLE = "guess"
_BIN = Path(sys.executable).parent
_PROJECT = Path(__file__).parents[2]
_LISTENING = re.compile(r"listening on (\S+)\n")
_PAGE = re.compile(r"the status page is at http://(\S+)/")


class Servers:
    """Starts both. They end when `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack, *, replay: bool) -> None:
        self._folder = folder
        self._state_dir = folder / "broker"
        self._replay = replay
        self._web = "127.0.0.1:0"
        self._broker_stack = stack.enter_context(ExitStack())
        self.address = self._start_broker("127.0.0.1:0")
        serve = ["serve", f"--broker={self.address}", "--port=0", "--max-held=0"]
        self.facade = stack.enter_context(self._session("the facade", "gym-facade", serve))
        self.url = _listening(self.facade)

    @property
    def page(self) -> str:
        return f"http://{self._web}/"

    def export_rows(self) -> list[Json]:
        arguments = ["export", _BUNDLE, str(self._folder), f"--broker={self.address}"]
        with self._session("the export", "gym-facade", arguments) as export:
            if export.popen.wait():
                raise export.failure("failed")
        lines = (self._folder / f"resources_servers/{_BUNDLE}/data/train.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def busy_workers(self) -> list[int]:
        """The process ids of those that hold episodes."""
        status = asyncio.run(Client(self.address).status())
        return [worker["pid"] for worker in status["workers"] if worker["health"] == "ready" and worker["held"]]

    def kill_and_restart_broker(self) -> None:
        self._broker.popen.kill()
        self._broker.popen.wait()
        self._broker_stack.close()
        self._start_broker(self.address)

    def count_replayed(self) -> int:
        """From the journal, since a broker's counters start afresh with it."""
        with closing(sqlite3.connect(f"{self._state_dir.as_uri()}/journal.sqlite?mode=ro", uri=True)) as journal:
            entries = journal.execute("SELECT episode, event FROM events")
            return len({episode for episode, event in entries if pb.Event.FromString(event).requeued.kind})

    def _start_broker(self, address: str) -> str:
        serve = [
            "serve",
            f"{_BUNDLE}={SOURCE}",
            f"--listen={address}",
            f"--web={self._web}",
            f"--state-dir={self._state_dir}",
            f"--capacity={SLOTS}",
            f"--workers={_WORKERS}",
            "--replay" if self._replay else "--no-replay",
        ]
        self._broker = self._broker_stack.enter_context(self._session("the broker", "episode-broker", serve))
        address = _listening(self._broker)
        self._web = _PAGE.findall(self._broker.output)[0]
        return address

    def _session(self, name: str, command: str, arguments: list[str]) -> AbstractContextManager[Session]:
        return session(name, [_BIN / command, *arguments], self._folder / f"{name}.log", _PROJECT, os.environ)


def _listening(server: Session) -> str:
    server.wait_for(lambda: _LISTENING.search(server.output))
    return _LISTENING.findall(server.output)[0]
