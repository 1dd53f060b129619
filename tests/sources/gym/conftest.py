"""The Gym source, open on a scripted server."""

import contextlib

import pytest

from tests.sources.gym.scripted import open_source, serve


@pytest.fixture
async def cleanup():
    async with contextlib.AsyncExitStack() as cleanup:
        yield cleanup


@pytest.fixture
async def server(cleanup):
    return await serve(cleanup)


@pytest.fixture
async def source(cleanup, server):
    return await open_source(cleanup, server.url)
