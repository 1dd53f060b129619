"""The example bundle through `agent_env.openenv.build_app`, held against the same bundle played from its folder."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import orjson
import psutil
import pytest

from broker.episodes import Answer, EpisodeFailed, Kind, Task
from broker.sources import script
from broker.sources.compliance import CHECKS, Subject
from broker.sources.openenv.source import OpenEnvSource
from broker.sources.spec import SourceSpec
from examples.policy import Step, next_action
from examples.stock import WORKSHOP
from tests.upstreams import bundle_server

REWARD = "value=0.9,report=0.1"
MISTAKES = [
    ("book", b'{"job": 7}'),
    ("view", b"[]"),
    ("end_turn", b'{"response": 1}'),
    ("view", b'{"a":' * 150 + b"1" + b"}" * 150),
]


async def play_through(source):
    """What a client can see of a source while the example policy plays one task, after some mistakes."""
    catalog = await source.open()
    tasks = [(task.split, task.index, task.task_id, task.prompt, task.system_prompt) for task in catalog.tasks]
    episode = await source.start(script.choose_task(catalog, Task("eval", 1)))
    try:
        tools, history = list(episode.tools), []
        outputs = [output for _, output in await Subject(source, catalog).play(episode, MISTAKES)]
        while not isinstance(action := next_action("", history), str):
            outputs.append(await episode.call(action.tool, orjson.dumps(action.arguments)))
            history.append(Step(*action, outputs[-1].text))
        return catalog, (tasks, tools, outputs, await episode.score(Answer(action)))
    finally:
        await episode.close()


async def comply(source, catalog):
    async with asyncio.TaskGroup() as checks:
        for check in CHECKS:
            checks.create_task(check(Subject(source, catalog)))


def play_the_folder(scratch):
    """Runs in a process of its own, since AgentEnv's settings belong to the process."""
    os.environ["XDG_STATE_HOME"] = str(scratch / "user")

    async def play():
        source = SourceSpec(str(WORKSHOP), sandbox="local", reward=REWARD).load(scratch)
        try:
            catalog, seen = await play_through(source)
            await comply(source, catalog)
            return seen
        finally:
            await source.close()

    return asyncio.run(play())


@pytest.fixture(scope="module")
def sandboxes(tmp_path_factory):
    return tmp_path_factory.mktemp("sandboxes")


@pytest.fixture(scope="module")
def server(sandboxes):
    with bundle_server(environment={"AGENT_ENV_LOCAL_SANDBOX_DIR": str(sandboxes)}) as server:
        yield server


async def test_the_server_and_the_folder_are_both_compliant_and_play_alike(server, tmp_path):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        from_folder = asyncio.wrap_future(process.submit(play_the_folder, tmp_path))
        source = OpenEnvSource(server.url, REWARD)
        catalog, served = await play_through(source)
        await comply(source, catalog)
        assert served == await from_folder
    tasks, _, outputs, verdict = served
    assert len(tasks) == 40
    assert all(output.is_error for output in outputs[: len(MISTAKES)])
    assert verdict.components["report"] == 0.1
    assert 0.1 < verdict.reward <= 1


async def test_without_a_reward_option_the_servers_own_reward_counts(server):
    _, (*_, verdict) = await play_through(OpenEnvSource(server.url))
    assert verdict.reward == verdict.scores["value"] > 0
    assert verdict.scores["report"] == 1


async def test_a_task_that_the_server_cannot_deploy_or_has_moved_is_a_failed_deploy(server):
    source = OpenEnvSource(server.url)
    await source.open()
    for task, cause in [(Task("all", 99), "has no task 99"), (Task("all", 0, "another"), "the server now has")]:
        with pytest.raises(EpisodeFailed, match=cause) as raised:
            await source.start(task)
        assert raised.value.failure.kind == Kind.DEPLOY_FAILED


async def test_an_environment_that_dies_is_lost_and_never_read_as_the_policys_mistake(server, sandboxes):
    source, earlier = OpenEnvSource(server.url), set(sandboxes.glob("*/pid"))
    episode = await source.start((await source.open()).tasks[0])
    try:
        [pid_file] = set(sandboxes.glob("*/pid")) - earlier
        psutil.Process(int(pid_file.read_text())).kill()
        with pytest.raises(EpisodeFailed) as raised:
            await episode.call("view", b"{}")
        assert raised.value.failure.kind == Kind.LOST
    finally:
        await episode.close()
    assert not pid_file.exists()
