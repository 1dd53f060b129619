"""Plays an AgentEnv bundle's episodes in this process, and looks at what they leave."""

import asyncio
import contextlib
import json
import sqlite3

import psutil
import pytest

from broker.episodes import EpisodeFailed


@contextlib.asynccontextmanager
async def playing(source, task):
    """Starts and closes from tasks of their own, as a worker does."""
    episode = await asyncio.create_task(source.start(task))
    try:
        yield episode
    finally:
        await asyncio.create_task(episode.close())


async def call(episode, tool, **arguments):
    return await asyncio.create_task(episode.call(tool, json.dumps(arguments).encode()))


async def failure_of(operation):
    with pytest.raises(EpisodeFailed) as raised:
        await operation
    return raised.value.failure


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def processes(scratch):
    every = psutil.process_iter(["cwd"])
    return [process for process in every if (process.info["cwd"] or "").startswith(str(scratch))]


def leftovers(scratch):
    return [*processes(scratch), *(scratch / "sandboxes").glob("*")]


def stored(scratch):
    with contextlib.closing(sqlite3.connect(scratch / "state/agent-env/document_store/local.db")) as db:
        tables = [name for (name,) in db.execute("select name from sqlite_master where type = 'table'")]
        rows = sum(db.execute(f'select count(*) from "{name}"').fetchone()[0] for name in tables)
    return rows, {path for path in scratch.rglob("*") if path.is_file() and ".agentenv-tmp" not in path.parts}
