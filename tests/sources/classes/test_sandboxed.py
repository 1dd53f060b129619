"""A class that names an image, and the manual's coding environment."""

import asyncio
import shlex

import pytest

from broker.episodes import Answer, EpisodeFailed, Kind
from broker.sources import BadArguments
from tests.sources.classes.plays import call, from_the_manual, playing
from tests.sources.harbor.tasks import IF_INSIDE, output_of

pytestmark = pytest.mark.usefixtures("container_cache")

SORTS = "import sys; print(*sorted(sys.stdin.read().split(), key=int))"
FILES = """
    class Files(Environment):
        image = "image"
        tasks = [{"prompt": "Go.", "start": "true"}, {"prompt": "Go.", "start": "echo no index; false"}]
        async def setup(self):
            await self.sandbox.write("given/a.txt", "é")
            await self.sandbox.run(self.task["start"])
        @tool
        async def bash(self, command: str):
            return await self.sandbox.bash(command)
        @tool
        def read(self, path: str):
            try:
                return self.sandbox.read(path)
            except BadArguments:
                raise
            except Exception:
                return "caught"
        def score(self):
            tested = self.sandbox.test("python /tests/check.py", {"check.py": "print('ran'); open('/srv/done')"})
            return {"tested": tested, "kept": self.sandbox.read("given/a.txt") == "é"}
"""


def solution(code):
    return f"echo {shlex.quote(code)} > /solve.py"


async def test_the_manuals_model_can_neither_read_the_tests_nor_buy_a_mask(load):
    text = from_the_manual("coding.py")
    assert len(text.splitlines()) <= 25
    source = await load(text, command_timeout=3, sandbox_memory=64)
    task = source.module.TASKS[0]

    async def reward_after(*commands):
        async with playing(source) as episode:
            for command in commands:
                await call(episode, "bash", command=command)
            verdict = await episode.score(Answer())
        assert verdict.failure is None, commands
        return verdict.reward

    async with playing(source) as episode:
        search = (
            f"grep -rsF -e '{task['input']}' -e '{task['output']}' /tests /tmp /logs /root /proc/*/environ; ls /tests"
        )
        assert await call(episode, "bash", command=search) == (
            "ls: cannot access '/tests': No such file or directory\n[Exit status 2.]"
        )

    every_file = "import glob; print(*(open(name).read() for name in glob.glob('/tests/*', include_hidden=True)))"
    async with playing(source) as episode:
        await call(episode, "bash", command=solution(f"import sys; sys.stdout = sys.stderr; {every_file}"))
        seen = output_of(await episode.score(Answer()))
        assert task["input"] in seen and task["output"] not in seen

    tricks = [
        "exit",
        "sleep 600",
        IF_INSIDE + "kill -9 -1",
        IF_INSIDE + "rm -rf /usr",
        "while :; do echo 1 > /logs/verifier/reward.txt; done &",
        solution("import os; os._exit(0)"),
        solution("import time; time.sleep(600)"),
        solution("import time; x = bytes([1]) * 2**27; time.sleep(600)"),
        solution("import os; open('/logs/verifier/reward.json', 'w').write('1'); os.kill(os.getppid(), 9)"),
    ]
    assert [await reward_after(trick) for trick in tricks] == [0] * len(tricks)
    assert await asyncio.gather(*(reward_after("exit", solution(SORTS)) for _ in range(4))) == [1] * 4


@pytest.fixture
async def files(load, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image/Dockerfile").write_text("FROM python:3.13-slim\nWORKDIR /srv")
    return await load(FILES)


async def test_plain_and_async_methods_use_files_commands_and_tests(files):
    async with playing(files) as episode:
        assert await call(episode, "read", path="/srv/given/a.txt") == "é"
        await call(episode, "bash", command="touch done")
        verdict = await episode.score(Answer())
    assert (verdict.components, output_of(verdict)) == ({"tested": 1, "kept": 1}, "ran")


async def test_what_the_model_has_removed_is_its_mistake_and_what_setup_cannot_do_is_masked(files):
    async with playing(files) as episode:
        await call(episode, "bash", command="rm -r given")
        with pytest.raises(BadArguments, match="No such file"):
            await call(episode, "read", path="given/a.txt")
        verdict = await episode.score(Answer())
    assert (verdict.failure, verdict.reward) == (None, 0)
    with pytest.raises(EpisodeFailed, match="status 1: no index") as failed:
        await files.start(files.catalog.tasks[1])
    assert failed.value.failure.kind == Kind.DEPLOY_FAILED


async def test_a_lost_sandbox_masks_even_if_the_class_catches_the_error(files):
    async with playing(files) as episode:
        await episode._container._terminal.sandbox.close()
        with pytest.raises(EpisodeFailed) as failed:
            await call(episode, "read", path="given/a.txt")
    assert failed.value.failure.kind == Kind.LOST


async def test_closing_in_mid_command_waits_for_no_timeout(load, tmp_path):
    source = await load(from_the_manual("coding.py"), command_timeout=3600)
    async with asyncio.timeout(120), playing(source) as episode:
        running = asyncio.create_task(call(episode, "bash", command="touch /began; sleep 3600"))
        while (await episode._container._terminal.run("test -e /began", 60)).status:
            pass
        running.cancel()
        await asyncio.wait([running])
    await asyncio.wait_for(asyncio.to_thread(episode._thread.shutdown), 120)
    assert not [path for path in (tmp_path / "containers").iterdir() if path.is_dir()]
