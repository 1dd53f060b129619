"""Whatever a command does comes back as text, the next one has a shell, and the episode is scored."""

import asyncio

import psutil
import pytest

from broker.episodes import Answer, EpisodeFailed, Kind
from broker.sources import BadArguments
from broker.sources.compliance import CHECKS, Subject
from tests.sources.harbor.tasks import IF_INSIDE, SOLVE, bash, playing, write_task

SMALL = "[environment]\nmemory_mb = 64\nstorage_mb = 64\n"
FORK_ALL = "python -c 'import os, signal\nwhile os.fork(): pass\nsignal.pause()'"


async def test_the_shell_keeps_its_directory_variables_functions_and_jobs(opened):
    async with playing(await opened(), "plain") as episode:
        assert await bash(episode, "cd /usr; a=1; f() { echo f$1; }; sleep 600 &") == "[No output.]"
        assert await bash(episode, "echo $PWD $a; f 2; jobs -r | wc -l") == "/usr 1\nf2\n1"
        said = await bash(episode, "cat <<END\n'é\nEND\necho no >&2; (exit 3)")
        assert said.endswith("'é\nno\n[Exit status 3.]")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("exit 3", "The shell ended with status 3"),
        ("set -e; false", "The shell ended with status 1"),
        ("exec true", "The shell ended with status 0"),
        ("break", "The shell ended"),
        ("kill -9 $$", "The shell ended with status 137"),
        (IF_INSIDE + "bash -c 'kill -9 -1'", "The shell ended with status 137"),
        ("echo a\0b", "holds a NUL"),
        ("echo 'open", "unexpected EOF"),
        ("read name; cat; python; echo got $name", "got"),
        ("cat /dev/tty", "No such device"),
        ("rm -r /app; ls /app", "No such file"),
        ("rm -r /app; touch /app; exit", "The shell ended"),
        ("exec >/dev/null 2>&1 <&-", "[No output.]"),
        ("PATH=; IFS=0; set -au; read() { :; }; printf() { :; }; eval() { :; }", "[No output.]"),
        ("for fd in {3..300}; do eval \"printf 'x\\\\0' >&$fd\"; done 2>/dev/null", "no longer answered"),
        ("printf -v big %2000000s; export big", "no longer answered"),
        (r"printf 'a\377\0b'", "a\ufffd\ufffdb"),
        ("python -c 'import time; x = bytes([1]) * 2**27; time.sleep(60)'", "limit of 64 MiB of memory"),
        ("x=$(head -c 100M /dev/zero | tr '\\0' x); sleep 60", "limit of 64 MiB of memory"),
        ("head -c 100M /dev/zero > /big; ls -sh /big; rm /big", "64M /big"),
        (f"{FORK_ALL} & wait; kill -9 -- -$!", "temporarily unavailable"),
    ],
)
async def test_a_trick_comes_back_as_text_and_the_episode_is_scored(opened, tasks, command, said):
    write_task(tasks / "small", SMALL)
    async with playing(await opened(sandbox_processes=32), "small") as episode:
        await bash(episode, "cd /usr; export kept=yes")
        assert said in await bash(episode, command)
        assert (await bash(episode, "echo $kept $PWD")).endswith("yes /usr")
        await bash(episode, f"/bin/rm -rf /app; /bin/mkdir /app; {SOLVE}")
        assert (await episode.score(Answer())).reward == 1


@pytest.mark.parametrize(
    "command",
    [
        "sleep 601",
        "trap '' INT TERM HUP; while :; do sleep 601; done",
        "sleep 601 | sleep 601",
        "while :; do :; done",
        "kill -STOP $$",
        "yes",
    ],
)
async def test_a_command_that_outlasts_the_tasks_timeout_is_killed_but_earlier_jobs_are_not(opened, tasks, command):
    write_task(tasks / "quick", "[agent]\ntimeout_sec = 2")
    async with playing(await opened(), "quick") as episode:
        await bash(episode, "cd /usr; export kept=yes; sleep 600 & (sleep 600 &)")
        assert "[The command was killed after 2 s." in await bash(episode, command)
        said = await bash(episode, "echo $kept $PWD $(grep -ahz '^60.$' /proc/[0-9]*/cmdline | tr '\\0' ' ')")
        assert said.endswith("yes /usr 600 600")
        await bash(episode, SOLVE)
        assert (await episode.score(Answer())).reward == 1


async def test_long_output_keeps_both_ends_and_says_how_much_is_left_out(opened):
    async with playing(await opened(), "plain") as episode:
        whole = "".join(f"{number}\n" for number in range(1, 300_001))
        cut = f"{whole[:8000]}\n[{len(whole) - 16_000:,} bytes left out]\n{whole[-8000:-1]}"
        assert await bash(episode, "seq 300000") == cut
        for size in (7999, 8000, 8001, 16_000):
            assert await bash(episode, f"seq 300000 | head -c {size}") == whole[:size].removesuffix("\n")


@pytest.mark.parametrize(
    "harm",
    ["rm -rf /usr", "rm /bin/bash", "while :; do kill -9 -1; done &", "while :; do kill -STOP -1; done &"],
)
async def test_a_model_that_leaves_itself_no_shell_is_still_answered_and_scored(opened, tasks, harm):
    write_task(tasks / "quick", "[agent]\ntimeout_sec = 2")
    async with playing(await opened(), "quick") as episode:
        await bash(episode, f"{IF_INSIDE} {{ {harm}\n}}")
        await bash(episode, "exit")
        assert "[" in await bash(episode, "sleep 1")
        verdict = await episode.score(Answer())
    assert (verdict.failure, verdict.reward) == (None, 0)


async def test_a_command_that_is_no_text_is_the_models_mistake(opened):
    async with playing(await opened(), "plain") as episode:
        with pytest.raises(BadArguments, match='"command" must be a string'):
            await episode.call("bash", b'{"command": ["ls"]}')


@pytest.mark.parametrize("step", ["a command", "between commands", "scoring"])
async def test_a_lost_engine_is_never_the_models_doing(opened, step):
    source = await opened(reward="reward")  # and so without neighbours
    async with playing(source, "plain") as episode:
        running = asyncio.create_task(
            bash(episode, "touch /began; sleep 600" if step == "a command" else "touch /began")
        )
        while (await episode._terminal.sandbox.run(["test", "-e", "/began"])).status:
            pass
        if step != "a command":
            await running
        psutil.Process(source._engine._helper._process.pid).kill()
        await source._engine._helper.wait()
        with pytest.raises(EpisodeFailed) as failed:
            await running
            await (episode.score(Answer()) if step == "scoring" else bash(episode, "sleep 600"))
    assert failed.value.failure.kind == Kind.LOST


async def test_the_source_is_compliant(opened):
    source = await opened()
    calls = [("bash", b'{"command": "echo x >> /state; cat /state"}')]
    for check in CHECKS:
        await check(Subject(source, source.catalog, calls=calls))
