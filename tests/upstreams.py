"""Real upstream servers for tests, each a process of its own on loopback.

    with gym_server("example_session_state_mgmt") as server:
        GymSource(f"gym+{server.url}")

A server starts at once and is waited for when its `url` is first read, so several can start side by side.
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples.ports import free_port

ROOT = Path(__file__).parent.parent
START_SECONDS = 240
GYM_COUNTER = "example_session_state_mgmt"


class Server:
    def __init__(self, port, arguments, environment=None, cwd=ROOT):
        self.port = port
        self._launch = {"args": [sys.executable, *arguments], "env": os.environ | (environment or {}), "cwd": cwd}
        self.start()

    def start(self):
        """Starts the server, or after `kill` starts it again at the same address."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._ready = False
        self.process = subprocess.Popen(**self._launch, stdout=self._log, stderr=subprocess.STDOUT)

    @property
    def url(self):
        deadline = time.monotonic() + START_SECONDS
        while not self._ready:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self._log.seek(0)
                raise RuntimeError(f"{self._launch['args']} did not start:\n{self._log.read().decode()[-4000:]}")
            with socket.socket() as probe:
                self._ready = probe.connect_ex(("127.0.0.1", self.port)) == 0
            if not self._ready:
                time.sleep(0.05)
        return f"http://127.0.0.1:{self.port}"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.kill()


def gym_folder(name):
    return Path(importlib.util.find_spec(f"resources_servers.{name}.app").origin).parent


def gym_data(name, file="example.jsonl"):
    """Rows or recorded rollouts of a server in Gym's wheel."""
    return [json.loads(line) for line in (gym_folder(name) / "data" / file).read_text().splitlines()]


def gym_server(name, *, models=None, **settings):
    """A resources server from Gym's wheel, launched with the variables that `gym env start` would give it.

    `models` has the port of each model server that it calls, by name. A server that uses Ray would start a head of its
    own, which asks cloud metadata addresses, so leave those to `tests.gym_sweep`.
    """
    port = free_port()
    block = {"entrypoint": "app.py", "domain": "agent", "host": "127.0.0.1", "port": port, **settings}
    config = {
        name: {"resources_servers": {name: block}},
        "head_server": {"host": "127.0.0.1", "port": port},  # never dialled by these servers
        "dry_run": False,
    }
    for model, model_port in (models or {}).items():
        address = {"entrypoint": "app.py", "host": "127.0.0.1", "port": model_port}
        config[model] = {"responses_api_models": {model: address}}
    environment = {"NEMO_GYM_CONFIG_DICT": json.dumps(config), "NEMO_GYM_CONFIG_PATH": name}
    return Server(port, ["-m", f"resources_servers.{name}.app"], environment, cwd=tempfile.gettempdir())


def bundle_server(*arguments, capacity=8, environment=None):
    """`agent_env.openenv.build_app` over the example bundle, or over the folder in `arguments`."""
    port = free_port()
    options = ["--port", str(port), "--capacity", str(capacity), *arguments]
    return Server(port, ["-m", "examples.serve_openenv", *options], environment)


def plain_openenv_server():
    """The environments of tests/sources/plain_environments.py, each under a path of its own."""
    port = free_port()
    return Server(port, ["-m", "tests.sources.plain_environments", str(port)])
