import pytest

from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import ready_image
from broker.sandbox.options import SandboxOptions


@pytest.fixture
async def debian(container_cache):
    return await ready_image("debian:bookworm-slim", SandboxOptions())


@pytest.fixture
async def engine(tmp_path):
    async with open_engine(SandboxOptions(), tmp_path) as opened:
        yield opened


@pytest.fixture
async def sandbox(engine, debian):
    return await engine.start(debian)
