"""Real AgentEnv bundles behind `episode-broker serve`: what is masked, what is left behind, and what is refused."""

import asyncio
import contextlib
import json
import re
import signal
import sys

import psutil
import pytest

from broker.episodes import Kind
from broker.workers.scratch import Scratch
from examples.policy import Step, next_action
from examples.ports import free_port
from tests import bundles
from tests.sources.rollouts import rows_of, without_tool
from tests.stack import ROOT, Rollout, Stack, assert_masked, is_running, until, until_usage


class Served:
    """A broker over the workshop, a bundle whose deploys fail, and one whose second turn has another tool."""

    async def start(self, stack):
        self.stack = stack
        config = stack.folder / "broker.toml"
        config.write_text(f'[bundles.workshop]\nsource = "{bundles.WORKSHOP}"\nreward = "value"\n')
        folders = bundles.failing_deploy(stack.folder / "broken"), bundles.second_turn_tool(stack.folder / "growing")
        flags = "--workers=1", "--outage-timeout=0"
        self.broker = await stack.broker(f"--config={config}", *folders, *flags, source=None)
        names = ("workshop", "broken", "growing")
        facades = await asyncio.gather(*(stack.facade(self.broker, f"--bundle={name}") for name in names))
        self.workshop, self.broken, self.growing = facades
        self.rows, self.counter_rows = await asyncio.gather(*(rows_of(self.broker, name) for name in names[::2]))
        return self


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.closing(Stack(tmp_path_factory.mktemp("bundles"))) as stack:
        yield asyncio.run(Served().start(stack))


def sandbox_folders(stack):
    return {folder for scratch in workers(stack) for folder in scratch.files.glob("sandboxes/agent-env-*")}


def workers(stack):
    return [scratch for root in stack.folder.glob("state/episode-broker/*/workers") for scratch in Scratch.all_in(root)]


def environment_processes(stack):
    """Also those whose folder has been removed from under them."""
    inside = re.compile(f"{re.escape(str(stack.folder))}/.*/sandboxes/")
    return {process.pid for process in psutil.process_iter(["cwd"]) if inside.match(process.info["cwd"] or "")}


async def until_nothing_is_left(stack):
    await until(lambda: not (sandbox_folders(stack) or environment_processes(stack)), "the sandboxes to go")


async def deployed(stack, session, facade, row):
    """A rollout in mid-play, with the folders and processes that it has."""
    rollout = await Rollout(session, facade, row).seed()
    assert "jobs" in await rollout.call("view")
    folders, processes = sandbox_folders(stack), environment_processes(stack)
    assert folders
    assert processes
    return rollout, folders, processes


def are_gone(folders, processes):
    return not any(folder.exists() for folder in folders) and not any(map(is_running, processes))


async def scripted(rollout):
    history = []
    await rollout.seed()
    while not isinstance(action := next_action("", history), str):
        history.append(Step(*action, await rollout.call(*action)))
    return await rollout.verify(rollout.transcript(action))


async def test_a_failed_deploy_is_masked_with_its_reason_and_leaves_nothing(served, session):
    rollout = await Rollout(session, served.broken, served.counter_rows[0]).seed()
    assert "no counter is in stock" in await rollout.call("add", {"amount": 1})
    assert_masked(await rollout.verify(), Kind.DEPLOY_FAILED, "no counter is in stock")
    await until_nothing_is_left(served.stack)


async def test_a_wrong_task_id_is_masked_with_the_right_one(served, session):
    reply = await scripted(Rollout(session, served.workshop, served.rows[3] | {"task_id": "day-99"}))
    assert_masked(reply, Kind.BAD_ROW, 'task_id "day-99", but all[3] is "day-03"')


async def test_a_tool_that_the_row_lacks_is_masked_by_name(served, session):
    reply = await scripted(Rollout(session, served.workshop, without_tool(served.rows[0], "cancel")))
    assert_masked(reply, Kind.BAD_ROW, "does not show the model: cancel")


async def test_a_tool_of_the_second_turn_that_the_row_lacks_is_masked_when_the_model_gets_there(served, session):
    rollout = await Rollout(session, served.growing, served.counter_rows[0]).seed()
    assert await rollout.call("add", {"amount": 2}) == "2"
    await rollout.call("end_turn")
    assert_masked(await rollout.verify(), Kind.BAD_ROW, "does not show the model: double")


async def test_a_wrong_answer_an_unknown_tool_and_bad_arguments_are_scored(served, session):
    rollout = await Rollout(session, served.workshop, served.rows[0]).seed()
    mistakes = [
        ("paint", {}, "no tool named 'paint'"),
        ("book", {}, "needs 'job'"),
        ("book", {"job": "nothing", "machine": "none", "start": 1}, "no job 'nothing'"),
        ("book", [1], "must be a JSON object"),
        ("book", b"{", "not valid JSON"),
        ("book", b'{"job":' + b"[" * 300 + b"]" * 300 + b"}", "nested"),
        ("end_turn", {"response": 1}, "must be a string"),
    ]
    for tool, arguments, told in mistakes:
        assert told in await rollout.call(tool, arguments)
    reply = await rollout.verify(rollout.transcript("Booked value: 99"))
    assert (reply["reward"], reply["mask_sample"], reply["scores"]) == (0, False, {"value": 0, "report": 0})


@pytest.mark.parametrize("ending", ["close", "verify"])
async def test_an_episode_that_ends_leaves_no_process_or_folder(served, session, ending):
    await until_nothing_is_left(served.stack)
    rollout, *held = await deployed(served.stack, session, served.workshop, served.rows[0])
    await (rollout.verify() if ending == "verify" else rollout.post("close_session"))
    await until_usage(served.broker, held_slots=0)
    assert are_gone(*held)


async def test_warm_episodes_are_claimed_and_score_as_cold_ones_do(served, session):
    rows, stack = served.rows[:2], served.stack
    cold = await asyncio.gather(*(scripted(Rollout(session, served.workshop, row)) for row in rows))
    await until_nothing_is_left(stack)
    (path := stack.folder / "warm.jsonl").write_text("\n".join(map(json.dumps, rows)))
    warming = ["warm", "workshop", f"--rows={path}", f"--broker={served.broker.address}"]
    assert (await stack.run("episode-broker", *warming))[0] == 0
    await until_usage(served.broker, warm=2, held_slots=2)
    folders = sandbox_folders(stack)

    first = await scripted(Rollout(session, served.workshop, rows[0]))
    await until_usage(served.broker, warm=1, held_slots=1)
    assert sandbox_folders(stack) < folders
    second = await scripted(Rollout(session, served.workshop, rows[1]))
    assert len({reply.pop("broker_episode") for reply in (first, second, *cold)}) == 4
    assert [first, second] == cold
    assert min(reply["reward"] for reply in cold) > 0
    await until_nothing_is_left(stack)


@pytest.fixture
async def playing(stack, session, served):
    """A broker of its own, a rollout in mid-play there, and that rollout's folders and processes."""
    broker = await stack.broker("--reward=value", "--drain-timeout=0.5", "--workers=1", source=bundles.WORKSHOP)
    return broker, *await deployed(stack, session, await stack.facade(broker), served.rows[0])


def worker_of(stack):
    [scratch] = workers(stack)
    return scratch.owner()[0]


async def test_a_broker_that_is_stopped_leaves_no_process_or_folder(stack, playing):
    broker, _, folders, processes = playing
    worker = worker_of(stack)
    broker.signal(signal.SIGINT)
    await broker.ended()
    assert are_gone(folders, {*processes, worker.pid})


async def test_a_killed_workers_episode_is_masked_and_leaves_nothing_and_the_next_one_plays(stack, session, playing):
    _, rollout, *held = playing
    worker_of(stack).kill()
    assert_masked(await rollout.verify(), Kind.LOST, "worker")
    await until(lambda: are_gone(*held), "the sandbox to go")
    assert (await scripted(Rollout(session, rollout.url, rollout.row)))["reward"] > 0


async def test_what_a_killed_broker_and_worker_leave_is_removed_by_the_next_start(stack, playing):
    broker, rollout, folders, processes = playing
    worker = worker_of(stack)
    broker.signal(signal.SIGSTOP)  # or it would clean up after the worker
    worker.kill()
    await broker.kill()
    assert any(map(is_running, processes))

    await broker.start().listening()
    await until(lambda: are_gone(folders, processes), "the sandbox to go")
    assert_masked(await rollout.verify(), Kind.LOST, "")


async def test_a_bundle_that_cannot_be_served_gives_one_line_and_a_failing_exit(stack):
    source = bundles.workshop_copy(stack.folder / "bundle")
    (source / "tasks/day-05.json").write_text("[{")
    status, output = await stack.run("episode-broker", "serve", source, f"--listen=127.0.0.1:{free_port()}")
    [line] = output.splitlines()
    assert status != 0
    assert line.startswith("error: ")
    assert "day-05" in line and "Correct that" in line


async def test_the_documented_python_example_plays_an_episode(served):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
    status, output = await served.stack.run(sys.executable, "-c", example, served.broker.address)
    tools, view, scores = output.splitlines()
    assert (status, tools) == (0, "['view', 'book', 'cancel', 'end_turn']")
    assert "jobs" in json.loads(view)
    assert "'value': 0" in scores
