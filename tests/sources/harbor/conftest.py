import contextlib

import pytest

from broker.episodes import Answer
from broker.sandbox.options import SandboxOptions
from broker.sources.spec import SourceSpec
from tests.sources.harbor.tasks import SOLVE, bash, playing, write_task


@pytest.fixture
def tasks(tmp_path):
    """A folder that has the task "plain"."""
    return write_task(tmp_path / "tasks/plain").parent


@pytest.fixture
async def opened(container_cache, tasks, tmp_path):
    """Opens `tasks`. Two neighbours play through the whole test, and must then be scored right. Nothing is left."""
    stack = contextlib.AsyncExitStack()
    neighbours = []

    async def open_source(reward="", **options):
        spec = SourceSpec(f"harbor:{tasks}", reward=reward, sandbox_options=SandboxOptions(**options).sandbox_json())
        source = spec.load(tmp_path / "scratch")
        source.catalog = await source.open()
        stack.push_async_callback(source.close)
        if not reward:
            neighbours.extend([await stack.enter_async_context(playing(source, "plain")) for _ in range(2)])
            await bash(neighbours[0], "answer=42")
        return source

    async with stack:
        yield open_source
        if neighbours:
            await bash(neighbours[0], SOLVE.replace("42", "$answer"))
        verdicts = [await each.score(Answer()) for each in neighbours]
        assert [(each.failure, each.reward) for each in verdicts] == [(None, 1), (None, 0)][: len(verdicts)]
        assert not [path for path in (tmp_path / "scratch/containers").iterdir() if path.is_dir()]
