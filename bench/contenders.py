"""Starts the contenders as real processes, and names the processes whose cost is theirs."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from bench.meter import Meter
from examples.ports import free_port
from tests.releases import RELEASES, Release
from tests.stack import Stack, status, until
from tests.upstreams import ROOT, Server, bundle_server

TALLY = "tally=python:bench.servers.source:Tallies"
SHORT_POLL = {"in_turn": 0.05, "at_once": 0.5}
"""Seconds: the peer's fastest, of values from 0.002 to 2. A poll is costly, so a busy server wants fewer."""


@dataclass(frozen=True)
class Contender:
    url: str
    meter: Meter
    broker: str = ""
    scores: bool = True


class Arena:
    """Owns every process that it starts. Its methods may run side by side, since Gym and OpenEnv import slowly."""

    def __init__(self, folder: Path) -> None:
        self.stack = Stack(folder)
        self.spans = folder / "spans"
        self._variables = {"TALLY_SPANS": str(self.spans), "PYTHONPATH": str(ROOT)}
        self.stack.environment |= self._variables
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.stack.close)

    def close(self) -> None:
        self._cleanup.close()

    async def bare(self) -> Contender:
        port = free_port()
        server = self._cleanup.enter_context(Server(port, ["-m", "bench.servers.bare", str(port)]))
        return await _peer(scores=False, fastapi=server)

    async def in_process(self) -> Contender:
        return await _peer(gym=self._as_gym_would(["-m", "bench.servers.in_process"], _gym_config()))

    async def forwarder(self, capacity: int, **settings: object) -> Contender:
        port = free_port()
        far = Server(port, ["-m", "bench.servers.behind_openenv", str(port), str(capacity)], self._variables)
        return await self._forwarding_to(far, **settings)

    async def semaphore(self, slots: int, *, early_seed: bool = False) -> Contender:
        # The far server has room to spare, so that a seed is never refused while the last episode's socket closes.
        return await self.forwarder(2 * slots, slots=slots, early_seed=early_seed)

    async def bundle_forwarder(self, capacity: int, bundle: Path) -> Contender:
        return await self._forwarding_to(bundle_server(str(bundle), capacity=capacity))

    async def _forwarding_to(self, far: Server, **settings: object) -> Contender:
        self._cleanup.enter_context(far)
        config = _gym_config(openenv_url=f"http://127.0.0.1:{far.port}", **settings)
        return await _peer(gym=self._as_gym_would(["-m", "bench.servers.forwarder"], config), openenv=far)

    async def ours(self, capacity: int, *flags: str, source: str = TALLY) -> Contender:
        broker = await self.stack.broker(f"--capacity={capacity}", *flags, source=source)
        return await self.facade(broker)

    async def released(self, capacity: int) -> Contender:
        """As `ours`, at the latest release."""
        start = partial(Release(RELEASES[-1], self.stack.folder / "released").start, self.stack)
        serve = [TALLY, f"--capacity={capacity}", "--listen=127.0.0.1:0", f"--state-dir={self.stack.folder / 'old'}"]
        broker = await start("episode-broker", "serve", *serve).listening()
        facade = await start(
            "gym-facade", "serve", f"--broker={broker.address}", "--port=0", "--max-held=0"
        ).listening()
        return Contender(facade.url, await broker_meter(broker, facade=[facade.pid]), broker.address)

    async def facade(self, broker, *flags: str) -> Contender:
        # The load generator lifts Gym's limit on connections, as the exported config does.
        facade = await self.stack.facade(broker, "--max-held=0", *flags)
        return Contender(facade.url, await broker_meter(broker, facade=[facade.pid]), broker.address)

    async def exported(self, capacity: int) -> Contender:
        broker, root = await self.stack.broker(f"--capacity={capacity}", source=TALLY), self.stack.folder / "export"
        code, output = await self.stack.run("gym-facade", "export", "tally", root, f"--broker={broker.address}")
        assert code == 0, output
        folder = root / "resources_servers/tally"
        facade = self._as_gym_would(["app.py"], yaml.safe_load((folder / "configs/tally.yaml").read_text()), folder)
        return Contender(await _url_of(facade), await broker_meter(broker, facade=[facade.process.pid]), broker.address)

    def _as_gym_would(self, arguments: list[str], config: dict, cwd: Path | None = None) -> Server:
        """Launches the config's one resources server, with the variables that `gym env start` would give it."""
        place = {"host": "127.0.0.1", "port": free_port()}
        (name,) = (name for name, value in config.items() if isinstance(value, dict) and "resources_servers" in value)
        (block,) = config[name]["resources_servers"].values()
        block.update(place)
        whole = json.dumps(config | {"head_server": place, "dry_run": False})  # no server here dials the head
        variables = self._variables | {"NEMO_GYM_CONFIG_DICT": whole, "NEMO_GYM_CONFIG_PATH": name}
        return self._cleanup.enter_context(Server(place["port"], arguments, variables, cwd or self.stack.folder))


async def broker_meter(broker, **more: list[int]) -> Meter:
    workers = {worker["pid"] for worker in (await status(broker))["workers"]}
    return Meter({**more, "broker": [broker.pid], "worker": sorted(workers)})


async def until_slots(broker, slots: int) -> None:
    """Waits for hand-started workers to bring this many."""

    async def offered():
        return (await status(broker))["bundles"][0]["capacity"] == slots

    await until(offered, f"{slots} slots")


def poll_every(seconds: float, bundle: Path) -> None:
    """Has AgentEnv ask this often whether a turn of the bundle's has ended."""
    for path in bundle.glob("tasks/*.json"):
        steps = json.loads(path.read_text())
        for step in steps:
            if step["type"] == "prompt_agent":
                step["poll_interval_seconds"] = seconds
        path.write_text(json.dumps(steps))


def _gym_config(**settings: object) -> dict:
    return {"peer": {"resources_servers": {"peer": {"entrypoint": "app.py", "domain": "agent", **settings}}}}


async def _url_of(server: Server) -> str:
    return await asyncio.to_thread(lambda: server.url)  # which blocks until it listens


async def _peer(*, scores: bool = True, **servers: Server) -> Contender:
    """The first server takes the load."""
    urls = [await _url_of(server) for server in servers.values()]
    return Contender(urls[0], Meter({part: [server.process.pid] for part, server in servers.items()}), scores=scores)
