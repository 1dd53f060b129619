"""`--sandbox container` beside rootless Podman: what a sandbox costs to start and end, and to keep open."""

import asyncio
import dataclasses
import os
import time
from functools import partial

import psutil
import pytest

from bench.family import in_turn
from bench.meter import machine_cpu_seconds, megabytes, until_quiet
from bench.podman import podman
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import ready_image
from broker.sandbox.options import SandboxOptions
from tests.sandbox.container.images import BASE_ARCHIVE, cache_with_base

IMAGE = "debian:bookworm-slim"


@pytest.fixture(scope="module")
def trial(trial):
    """On asyncio's own loop, as in a worker, since uvloop's subprocesses differ."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield dataclasses.replace(trial, runner=runner)


@pytest.fixture(scope="module")
def image(trial, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cache_with_base(tmp_path_factory.mktemp("cache"), os.environ).items():
            patch.setenv(name, value)
        yield trial.runner.run(ready_image(IMAGE, SandboxOptions()))


def new_children(before):
    return [child.pid for child in psutil.Process().children() if child not in before]


async def ours(opened, image, folder, network):
    before = psutil.Process().children()
    engine = await opened.enter_async_context(open_engine(SandboxOptions(network=network), folder / network))

    async def run_one():
        async with await engine.start(image) as sandbox:
            assert await sandbox.run(["true"]) == (0, b"")

    await run_one()
    return new_children(before), run_one


def test_container_start(trial, benchmark, image, opened, tmp_path):
    entrants = {
        **trial.start(podman=partial(podman, opened, BASE_ARCHIVE, "$run --rm $image true")),
        **trial.start(no_network=partial(ours, opened, image, tmp_path, "none")),
        **trial.start(container=partial(ours, opened, image, tmp_path, "public")),
    }
    counts = dict.fromkeys(entrants, trial.size(256, 16)) | {"podman": trial.size(24, 2)}
    plays = {name: partial(in_turn, *entrant, counts[name]) for name, entrant in entrants.items()}
    trial.compare(benchmark, plays, lambda play: play())


def test_container_idle(trial, benchmark, image, opened, tmp_path):
    count = trial.size(1000, 32)

    def memory_in_use():
        """With the kernel's own, which is most of a sandbox's, and without what caches files."""
        fields = ("AnonPages", "Slab", "PageTables", "KernelStack", "Percpu", "Shmem", "VmallocUsed")
        return sum(megabytes("/proc/meminfo", field) for field in fields)

    async def all_open(engine):
        await until_quiet(machine_cpu_seconds)
        before = memory_in_use()
        began = time.perf_counter()
        sandboxes = await asyncio.gather(*(engine.start(image) for _ in range(count)))
        figures = {"seconds": time.perf_counter() - began, "episode_mb": (memory_in_use() - before) / count}
        answers = await asyncio.gather(*(sandbox.run(["true"]) for sandbox in sandboxes))
        await asyncio.gather(*(sandbox.close() for sandbox in sandboxes))
        return figures | {"open_at_once": answers.count((0, b""))}

    started = trial.start(container=partial(opened.enter_async_context, open_engine(SandboxOptions(), tmp_path)))
    trial.compare(benchmark, started, all_open)
