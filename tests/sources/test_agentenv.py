import asyncio
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from broker.episodes import Answer, BrokerError, EpisodeFailed, Kind, Output
from broker.sources.protocol import BadArguments
from broker.sources.spec import SourceSpec
from broker.sources.turns import END_TURN_TOOL, ENDED
from examples.generate import problem
from tests import bundles

deploys = pytest.mark.servers  # an episode's environment is a server process


@pytest.fixture
def scratch(tmp_path):
    return tmp_path / "scratch"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "bundle"


@pytest.fixture
async def serve(tmp_path, scratch, monkeypatch):
    """Opens a source, and afterwards undoes what that set for the whole process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delitem(sys.modules, "workshop_env", raising=False)
    monkeypatch.delitem(sys.modules, "counter_env", raising=False)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path / "home"), AGENT_ENV_CONFIG=""))

        async def serve(bundle, reward="", sandbox=""):
            source = SourceSpec(str(bundle), sandbox, reward).load(scratch)
            catalog = await source.open()
            stack.push_async_callback(source.close)
            return source, catalog.tasks

        yield serve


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


async def test_a_bundle_lists_its_splits_prompts_and_turns_by_name(serve, folder):
    _, tasks = await serve(bundles.counter(folder), sandbox="local")

    assert [(task.split, task.index, task.task_id, task.prompt) for task in tasks] == [
        ("all", 0, "to-2", "Count to 2."),
        ("all", 1, "to-3", "Count to 3."),
        ("hard", 0, "to-3", "Count to 3."),
    ]
    assert len({task.toolset for task in tasks}) == 1
    assert {(task.system_prompt, task.turns) for task in tasks} == {("You count.", 2)}


async def test_a_task_with_a_further_step_has_a_toolset_of_its_own(serve, folder, tmp_path):
    other = bundles.second_turn_tool(tmp_path / "other")
    (other / "tasks/to-3.json").replace(bundles.counter(folder) / "tasks/to-3.json")

    _, tasks = await serve(folder)

    assert tasks[0].toolset != tasks[1].toolset


@deploys
async def test_a_copy_of_the_workshop_plays_to_a_full_reward_and_leaves_nothing(serve, folder, scratch):
    written = set(bundles.workshop_copy(folder).rglob("*"))
    source, tasks = await serve(folder, "value=0.75,report=0.25")
    before, day = stored(scratch), problem(5)

    async with playing(source, tasks[5]) as episode:
        assert [tool.name for tool in episode.tools] == ["view", "book", "cancel", "end_turn"]
        assert "rush job" in (await call(episode, "end_turn")).text
        for job, (machine, start) in day.solution.items():
            assert not (await call(episode, "book", job=job, machine=machine, start=start)).is_error
        # Either of these finds the process if its worker is killed.
        [process] = processes(scratch)
        assert process.environ()["AGENT_ENV_LOCAL_SANDBOX_DIR"] == os.environ["AGENT_ENV_LOCAL_SANDBOX_DIR"]
        worth = sum(job["value"] for job in [*day.jobs.values(), day.rush])
        verdict = await episode.score(Answer(f"Booked value: {worth}"))

    assert (verdict.reward, verdict.components, verdict.failure) == (1, {"value": 0.75, "report": 0.25}, None)
    assert leftovers(scratch) == []
    assert stored(scratch) == before
    assert set(folder.rglob("*")) == written


@deploys
async def test_the_models_mistakes_come_back_to_it_and_are_scored(serve, folder):
    source, tasks = await serve(bundles.counter(folder))
    async with playing(source, tasks[0]) as episode:
        assert await call(episode, "subtract") == Output.unknown_tool("subtract")
        assert (await call(episode, "add", amount="many")).is_error
        assert (await call(episode, "add", amount="x" * 5_000_000)).is_error
        complaint = await call(episode, "complain")
        assert complaint.is_error and "the counter is tired" in complaint.text
        deep = b'{"amount":' + b"[" * 300 + b"]" * 300 + b"}"
        for tool, arguments in [("add", b"{"), ("add", b"[1]"), ("add", deep), ("end_turn", b'{"response": 7}')]:
            with pytest.raises(BadArguments):
                await episode.call(tool, arguments)
        assert await call(episode, "add", amount=1) == Output("1")
        verdict = await episode.score(Answer())

    assert (verdict.reward, verdict.failure) == (0.5, None)


@deploys
async def test_a_second_turn_brings_its_prompt_and_its_tools_and_the_last_ends_the_episode(serve, folder):
    source, tasks = await serve(bundles.second_turn_tool(folder))
    async with playing(source, tasks[0]) as episode:
        assert episode.tools[-1] == END_TURN_TOOL
        picture = await call(episode, "picture")
        assert picture.text == "Here it is.\n[image: image/png, 5 bytes]"
        assert json.loads(picture.blocks)[1]["data"] == "MTIzNDU="
        await call(episode, "add", amount=1)
        assert await call(episode, "double") == Output.unknown_tool("double")
        assert await call(episode, "end_turn", response="one") == Output("Check your count.")
        assert await call(episode, "double") == Output("2")
        assert await call(episode, "end_turn") == ENDED
        assert await call(episode, "add", amount=-2) == ENDED
        assert (await episode.score(Answer("too late"))).reward == 1


@deploys
async def test_scoring_gives_the_last_reply_to_the_first_open_turn(serve, folder):
    source, tasks = await serve(bundles.counter(folder, reply_score=True), "reply")
    async with playing(source, tasks[0]) as episode:
        verdict = await episode.score(Answer("done"))

    assert (verdict.reward, verdict.scores, verdict.components) == (1, {"count": 0, "reply": 1}, {})


@deploys
async def test_a_turn_may_outlast_the_tasks_own_timeout_and_is_not_polled_meanwhile(serve, folder, caplog):
    path = bundles.workshop_copy(folder) / "tasks/day-00.json"
    steps = json.loads(path.read_text())
    path.write_text(json.dumps([s | {"timeout_seconds": 0} if s["type"] == "prompt_agent" else s for s in steps]))
    source, tasks = await serve(folder, "value")

    async with playing(source, tasks[0]) as episode:
        with caplog.at_level("INFO", "httpx"):
            for _ in range(20):
                await call(episode, "view")
        assert (await episode.score(Answer())).failure is None

    requests = [record.getMessage() for record in caplog.records if record.name == "httpx"]
    assert len(requests) >= 20
    assert sum("/a2a " in request for request in requests) <= 2


@deploys
async def test_an_environment_that_dies_in_a_call_is_lost(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder))
    async with playing(source, tasks[0]) as episode:
        assert (await failure_of(call(episode, "die"))).kind == Kind.LOST
    assert leftovers(scratch) == []


@deploys
async def test_an_environment_that_dies_between_calls_is_lost_not_scored_zero(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder))
    async with playing(source, tasks[0]) as episode:
        for process in processes(scratch):
            process.kill()
        await until(lambda: not processes(scratch))
        assert (await failure_of(episode.score(Answer()))).kind == Kind.LOST


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"verifier": "kills"}, Kind.LOST, 'environment "counter"'),
        ({"verifier": "crashes"}, Kind.SCORING_FAILED, "the verifier slipped"),
        ({"verifier": "crashes", "tolerant": True}, Kind.SCORING_FAILED, "no score"),
        ({"verifier": "nan"}, Kind.SCORING_FAILED, "not a finite number"),
    ],
)
@deploys
async def test_a_failure_while_scoring_is_masked(serve, folder, scratch, options, kind, reason):
    source, tasks = await serve(bundles.counter(folder, **options))
    async with playing(source, tasks[0]) as episode:
        try:
            failure = (await episode.score(Answer())).failure
        except EpisodeFailed as failed:
            failure = failed.failure

    assert failure.kind == kind and reason in failure.reason
    assert leftovers(scratch) == []


@pytest.mark.parametrize("tolerant", [False, True])
@deploys
async def test_a_failed_deploy_gives_its_cause_and_leaves_nothing(serve, folder, scratch, tolerant):
    source, tasks = await serve(bundles.counter(folder, deploy="fails", tolerant=tolerant))
    before = stored(scratch)

    failure = await failure_of(source.start(tasks[0]))

    assert failure.kind == Kind.DEPLOY_FAILED and "no counter is in stock" in failure.reason
    assert leftovers(scratch) == []
    assert stored(scratch) == before


@deploys
async def test_a_cancelled_deploy_leaves_nothing(serve, folder, scratch):
    source, tasks = await serve(bundles.counter(folder, deploy="hangs"))
    starting = asyncio.create_task(source.start(tasks[0]))
    await until(lambda: any(scratch.glob("sandboxes/*/started")))

    starting.cancel()
    await asyncio.wait([starting])

    assert starting.cancelled()
    assert leftovers(scratch) == []


@deploys
async def test_an_episode_cancelled_at_any_point_leaves_nothing_and_spares_its_neighbour(serve, scratch):
    source, tasks = await serve(bundles.WORKSHOP, "value")
    before = stored(scratch)

    async def play():
        episode = await source.start(tasks[0])
        try:
            await episode.score(Answer())
        finally:
            await episode.close()

    async with playing(source, tasks[1]) as neighbour:
        for delay in (1e-9, 0.002, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(play(), delay)
        await call(neighbour, "end_turn")
        assert (await neighbour.score(Answer("Booked value: 0"))).scores == {"value": 0, "report": 1}

    assert leftovers(scratch) == []
    assert stored(scratch) == before


@deploys
async def test_the_users_own_config_and_registered_entities_are_used(serve, folder, tmp_path):
    """The bundle names one verifier in the user's store and one in the user's `@local` store."""
    bundles.counter(folder)
    os.environ["AGENT_ENV_CONFIG"] = str((folder / ".agentenv/config.toml").rename(tmp_path / "mine.toml"))
    sys.path.append(str(folder))
    ids = {2: "registered", 3: "@local/mine/verifier"}
    script = "from agent_env.artifact import FileArtifact\nfrom agent_env.store import routing\n"
    script += "routing.enable_namespace_routing()\n"
    for target, name in ids.items():
        verifier = (folder / f"artifacts/reach-{target}").rename(tmp_path / f"reach-{target}") / "verify.py"
        script += f"FileArtifact.put(id={name!r}, description='', file_path={str(verifier)!r})\n"
        task = folder / f"tasks/to-{target}.json"
        task.write_text(task.read_text().replace(f"reach-{target}", name))
    subprocess.run([sys.executable, "-c", script], check=True)
    source, tasks = await serve(folder)

    async def play(task):
        async with playing(source, task) as episode:
            await call(episode, "add", amount=1)
            return (await episode.score(Answer())).reward

    assert await asyncio.gather(*map(play, tasks[:2])) == [1 / 2, 1 / 3]


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({}, {}, "--reward with one of 'count', 'reply'"),
        ({}, {"reward": "speed"}, "--reward can name: 'count', 'reply'"),
        ({}, {"reward": "count", "sandbox": "cloud"}, "Unknown sandbox backend: 'cloud'"),
        ({"tasks/to-2.json": "[{"}, {}, "to-2.json"),
        ({"evals/all.toml": 'tasks = ["to-2"]'}, {}, "Rename it"),
        ({"counter_env.py": "undefined_name"}, {}, "undefined_name"),
        ({".agentenv/config.toml": "[envs"}, {}, "config.toml"),
    ],
)
async def test_what_the_user_must_fix_is_said_in_one_line(serve, folder, files, options, expected):
    bundles.counter(folder, reply_score=True)
    for name, text in files.items():
        (folder / name).write_text(text)

    with pytest.raises(BrokerError) as raised:
        await serve(folder, **options)

    assert expected in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("./no/such/folder", "there is no folder"),
        ("no-such-bundle", "neither a folder nor an installed bundle"),
        ("hello", "prompts no agent"),
    ],
)
async def test_a_source_that_is_no_playable_bundle_is_refused(serve, source, expected):
    with pytest.raises(BrokerError, match=expected):
        await serve(source, sandbox="local")
