"""A task is the same problem on every worker, for the life of its version."""

import os
import signal

from broker.client import Client
from broker.episodes import Kind
from examples.ports import free_port
from tests.stack import BIN, until, workers
from tests.workers import words

WITHOUT_SNAPSHOTS = """
from broker.cli.main import main
from broker.sources.versions import snapshot

snapshot.MAX_BYTES = 0
main()
"""


async def test_a_set_has_one_order_on_local_and_hand_started_workers_and_on_temporary_ones(stack):
    project = words.write(stack.folder / "project")
    broker = await stack.broker("--workers=1", source=words.SOURCE, cwd=project)
    stack.worker(broker, env={"PYTHONHASHSEED": "7"})

    async def ready(count):
        return len(await workers(broker, "ready")) == count

    await until(lambda: ready(2))
    assert await words.told_by(broker, workers=16) == {words.expected()}
    async with Client(broker.address) as client, client.play(split="all") as keeping_the_old_version:
        await keeping_the_old_version.call("tell")
        words.write(project, prize=2)
        await client.reload()
        assert await words.told_by(broker, workers=16) == {words.expected()}


async def test_a_python_that_ignores_the_seed_is_refused(stack):
    code, output = await stack.run("python", "-E", BIN / "episode-broker", "worker", "--broker=127.0.0.1:1")
    assert code == 1 and "ignores the hash seed" in output


async def test_an_edit_of_an_imported_module_reaches_no_new_worker_and_no_child_before_a_reload(stack):
    project = words.write(stack.folder / "project")
    broker = await stack.broker(source=words.SOURCE, cwd=project)
    words.write(project, prize=0.25)
    [first] = await workers(broker)
    os.kill(first["pid"], signal.SIGKILL)

    async def is_replaced():
        return any(each["id"] != first["id"] for each in await workers(broker, "ready"))

    await until(is_replaced)
    assert [(await words.verdict(broker, method)).reward for method in ("", "spawn", "forkserver")] == [1, 1, 1]
    [change] = await Client(broker.address).reload()
    assert change.endswith("changed prizes.py") and (await words.verdict(broker)).reward == 0.25


async def test_an_edit_of_a_source_with_no_snapshot_masks_until_a_reload(stack):
    project = words.write(stack.folder / "project")
    serve = ["serve", words.SOURCE, f"--listen=127.0.0.1:{free_port()}"]
    broker = await stack.start("python", "-c", WITHOUT_SNAPSHOTS, *serve, cwd=project).listening()
    assert (await words.verdict(broker, "spawn")).reward == 1

    (project / "prizes.py").write_text("def prize():\n    return 0.25\n")
    failure = (await words.verdict(broker, "spawn")).failure
    assert failure.kind == Kind.LOST and "prizes.py was changed" in failure.reason
    await until(lambda: "differs from the broker's" in broker.output, "its successor to be refused")

    await Client(broker.address).reload()
    assert (await words.verdict(broker)).reward == 0.25
