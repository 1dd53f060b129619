"""An operator's slips, in real processes. `tests/core/test_lifecycle.py` has the decisions."""

import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

from broker.episodes import Kind
from examples.ports import free_port
from tests.counting import SOURCE, reward_for, row
from tests.service.test_hand_over import under_load, until_only_new_workers_are_left
from tests.service.test_versions import SOURCE as EDITED
from tests.service.test_versions import outcome, write_source
from tests.stack import Rollout, assert_masked, is_running, until, workers


def sockets_of(stack):
    [lock] = stack.folder.glob("state/episode-broker/*/lock")
    return Path(lock.read_text().split("\n")[1])


def janitors_of(sockets):
    return [each for each in psutil.process_iter(["cmdline"]) if str(sockets) in (each.info["cmdline"] or ())]


async def in_mid_play(stack, session, broker, *arguments):
    rollout = await Rollout(session, await stack.facade(broker, *arguments), row(5)).seed()
    await rollout.call("increment")
    return rollout


async def stop(broker):
    broker.signal(signal.SIGTERM)
    assert await broker.ended() == 0


async def test_a_plain_sigterm_and_a_new_start_mask_nothing_under_load(stack, session):
    broker = await stack.broker("--capacity=32", "--workers=2", "--drain-timeout=0.5")
    facade = await stack.facade(broker, "--max-held=0")
    old = [worker["pid"] for worker in await workers(broker)]

    async def restart():
        await stop(broker)
        await broker.start().listening()

    await under_load(stack, session, facade, broker, restart)
    await until_only_new_workers_are_left(broker, old)


async def test_a_sigterm_with_no_next_start_leaves_nothing_and_its_rollouts_are_masked(stack, session):
    stack.switch("sandbox")
    broker = await stack.broker("--workers=2", "--drain-timeout=0.1", "--broker-timeout=3")
    playing = await in_mid_play(stack, session, broker, "--broker-timeout=3")
    pids = [worker["pid"] for worker in await workers(broker)] + [int(stack.events("process")[0][2])]
    sockets = sockets_of(stack)
    await stop(broker)

    for verdict in await asyncio.gather(playing.verify(), Rollout(session, playing.url).count_to(0)):
        assert_masked(verdict, Kind.BROKER_UNREACHABLE, "broker")
    await until(lambda: not (any(map(is_running, pids)) or sockets.exists() or janitors_of(sockets)), "all to end")
    assert (len(stack.events("close")), list(stack.folder.glob("state/episode-broker/*/workers/*"))) == (1, [])


async def test_open_episodes_outlast_starts_that_fail_in_every_way(stack, session):
    broker = await stack.broker("--drain-timeout=0.1", source=f"main={SOURCE}")
    rollout = await in_mid_play(stack, session, broker)
    [worker] = await workers(broker)
    await stop(broker)

    other_tokens = []
    for role in ("token", "worker-token"):
        (stack.folder / role).write_text(role * 8)
        other_tokens.append(f"--{role}-file={stack.folder / role}")
    for slip, cause in [
        (["main=python:tests.cuonting:Counting"], "no Python module"),
        (["mian=python:tests.counting:TASKS"], "is not a source"),
        ([f"main={SOURCE}", f"--web={rollout.url.removeprefix('http://')}"], "cannot listen"),
        (["main=python:tests.counting:TASKS", *other_tokens], "is not a source"),
        ([f"main={SOURCE}", f"--ray=127.0.0.1:{free_port()}"], "Ray"),
    ]:
        code, output = await stack.run("episode-broker", "serve", *slip, f"--listen={broker.address}")
        assert (code, cause in output, is_running(worker["pid"])) == (1, True, True), output

    await broker.start().listening()
    assert await rollout.call("increment") == "2"
    assert (await rollout.verify())["reward"] == reward_for(5, 2)


async def test_a_restart_serves_an_edit_under_another_name_and_the_old_bundle_finishes(stack, session):
    write_source(stack, 0)
    broker = await stack.broker("--drain-timeout=0.1", source=f"old={EDITED}", cwd=stack.folder)
    before = await Rollout(session, await stack.facade(broker)).seed()
    await before.call("increment")
    await stop(broker)

    write_source(stack, 100)
    serve = "serve", f"new={EDITED}", f"--listen={broker.address}"
    facade = await stack.facade(
        await stack.start("episode-broker", *serve, cwd=stack.folder).listening(), "--bundle=new"
    )
    rewards = [(await outcome(each))[1] for each in (await Rollout(session, facade).seed(), before)]
    assert rewards == [101, 2]


async def test_an_old_version_keeps_only_the_worker_that_has_its_episode(stack, session):
    write_source(stack, 0)
    broker = await stack.broker("--workers=3", source=EDITED, cwd=stack.folder)
    rollout = await in_mid_play(stack, session, broker)
    old = [worker["pid"] for worker in await workers(broker)]
    write_source(stack, 100)
    broker.signal(signal.SIGHUP)
    await until(lambda: sum(map(is_running, old)) == 1, "the idle workers to end")
    assert (await outcome(rollout))[1] == reward_for(5, 2)


@pytest.mark.parametrize("module", ["grpc", "broker.service.server"])
async def test_a_sighup_during_the_imports_is_a_reload_once_the_broker_has_started(stack, module):
    hook = (
        f"sys.addaudithook(lambda event, args: event == 'import' and args[0] == {module!r} and os.kill(os.getpid(), 1))"
    )
    (stack.folder / "sitecustomize.py").write_text(f"import os, sys\nif 'serve' in sys.orig_argv:\n    {hook}\n")
    broker = await stack.broker(
        env={"PYTHONPATH": os.pathsep.join([str(stack.folder), stack.environment["PYTHONPATH"]])}
    )
    await until(lambda: "reloaded the config" in broker.output)
