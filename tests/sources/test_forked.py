"""`--sandbox fork` on unchanged bundles: in this process, and behind a real broker on each kind of worker."""

import asyncio
import json
import os
import signal

import psutil
import pytest
from agent_env.artifact import DockerImageArtifact
from agent_env.env.envs.mcp_server import MCPServerEnv

from broker.client import Client
from broker.episodes import Answer, BrokerError, Kind
from broker.sandbox.cache import images_folder
from broker.sandbox.options import SandboxOptions
from broker.sources.agentenv.sandboxed.runtimes import Forks
from broker.sources.agentenv.sandboxed.service import Service
from broker.sources.spec import files_in
from tests import bundles
from tests.sandbox.fork.caches import shared_cache
from tests.sandbox.fork.notebook import AGENT, DEPLOY, DOCKERFILE, LOAD, PROMPT, SCORE, VERIFIER, notebook
from tests.sources.bundle_plays import call, failure_of, playing, stored
from tests.stack import is_running, until, until_usage, workers
from tests.workers.ray_cluster import ray_cluster

both_lanes = pytest.mark.parametrize("episode_api", [False, True], ids=["fast lane", "episode API"])


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    for name, value in shared_cache(tmp_path_factory).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """A file that exists once anything has run `docker`."""
    program = tmp_path / "bin/docker"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\ntouch "$0.ran"\nexit 1\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    return program.with_suffix(".ran")


def family(pid=None):
    return {each.pid for each in psutil.Process(pid).children(recursive=True) if is_running(each.pid)}


async def refusal(serve, bundle):
    with pytest.raises(BrokerError) as raised:
        await serve(bundle, sandbox="fork")
    [line] = str(raised.value).splitlines()
    return line


@both_lanes
@pytest.mark.parametrize("provider", ["server", "gateway"])
async def test_a_bundle_plays_with_no_docker_and_leaves_nothing(serve, folder, scratch, docker, provider):
    written = files_in(notebook(folder, provider=provider))
    source, (jot, read, *_) = await serve(folder, sandbox="fork")
    idle = family()

    async def play(task, text):
        async with playing(source, task) as episode:
            await call(episode, "write", text=text)
            assert family() > idle
            return (await episode.score(Answer(""))).reward

    assert [await play(jot, "7"), await play(read, "")] == [0.07, 0.42]
    after_one = stored(scratch)
    assert [await play(jot, "8"), await play(read, "")] == [0.08, 0.42]

    await until(lambda: family() == idle, "the servers to go")
    assert stored(scratch) == after_one
    assert files_in(folder) == written
    assert not docker.exists()


async def test_a_server_has_agentenvs_variables_and_not_the_files_that_dockerignore_names(serve, folder):
    source, tasks = await serve(notebook(folder), sandbox="fork")

    async with playing(source, tasks[0]) as episode:
        variables = json.loads((await call(episode, "variables")).text)
        files = (await call(episode, "look", path="/app")).text.split()

    wanted = {"ENVIRONMENT_NAME": "notebook", "MCP_HOST": "0.0.0.0", "DATABASE_URL": "sqlite:////tmp/notebook.sqlite"}
    assert wanted.items() <= variables.items()
    assert "server.py" in files
    assert "answers.secret" not in files


async def test_a_server_starts_with_its_users_home_and_agentenvs_variables_in_its_command(serve, folder):
    lines = "RUN useradd -m app", "USER app", "ENV DATABASE_URL=old", "CMD python server.py $DATABASE_URL"
    more = "import sys; os.environ['ARGUMENT'] = sys.argv[1]; Path('~/mine').expanduser().touch()"
    files = {"envs/notebook/Dockerfile": DOCKERFILE + "\n".join(lines)}
    source, tasks = await serve(notebook(folder, more=more, files=files), sandbox="fork")

    async with playing(source, tasks[0]) as episode:
        variables = json.loads((await call(episode, "variables")).text)
        home = (await call(episode, "look", path="/home/app")).text

    assert (variables["ARGUMENT"], home) == ("sqlite:////tmp/notebook.sqlite", "mine")


@both_lanes
async def test_a_server_that_dies_is_masked_and_the_next_one_plays(serve, folder):
    source, tasks = await serve(notebook(folder), sandbox="fork")

    async with playing(source, tasks[0]) as episode:
        assert (await failure_of(call(episode, "die"))).kind == Kind.LOST
    async with playing(source, tasks[0]) as episode:
        assert (await episode.score(Answer(""))).failure is None


@both_lanes
async def test_a_deploy_that_fails_or_is_cancelled_leaves_no_server(serve, folder, monkeypatch):
    unknown = {"service": "notebook", "uri": "urn:unknown"}
    configure = {"id": "configure", "type": "apply_server_config", "env_id": "notebook", "directives": [unknown]}
    bundle = notebook(folder, files={"tasks/jot.json": [DEPLOY, configure, AGENT, PROMPT, SCORE]})
    source, tasks = await serve(bundle, sandbox="fork")
    idle = family()

    assert (await failure_of(source.start(tasks[0]))).kind == Kind.DEPLOY_FAILED
    await until(lambda: family() == idle, "the failed deploy's server to go")

    asked = asyncio.Event()

    async def never_answer(*_):
        asked.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Service, "_card", never_answer)
    starting = asyncio.create_task(source.start(tasks[0]))
    await asked.wait()
    assert family() > idle
    starting.cancel()
    await asyncio.wait([starting])
    await until(lambda: family() == idle, "the cancelled deploy's server to go")


async def test_data_is_never_loaded_through_a_link_that_the_model_made(serve, folder, tmp_path):
    again = PROMPT | {"id": "again"}
    bundle = notebook(folder, files={"tasks/jot.json": [DEPLOY, AGENT, PROMPT, LOAD, again, SCORE]})
    source, tasks = await serve(bundle, sandbox="fork")

    async with playing(source, tasks[0]) as episode:
        await call(episode, "link", path="/data", target=str(tmp_path))
        assert 'step "load" failed' in (await failure_of(call(episode, "end_turn"))).reason

    assert not (tmp_path / "answer.txt").exists()


def step(kind, **fields):
    return {"id": "odd", "type": kind, "env_id": "notebook", **fields}


@pytest.mark.parametrize(
    ("odd", "need"),
    [
        (step("sync_env_clock", virtual_time="2030-01-01T00:00:00Z"), "the gateway's clock"),
        (step("modify_env_tool_access", action="disable", role="*", tools=["die"]), "the gateway's control of tool"),
        (step("load_artifact", artifact_id="check"), "a sandbox to put files into"),
        (step("env_outcome_verifier", file_artifact_id="proxied"), "the gateway's route /svc/"),
        (step("deploy_env", env_id="both"), 'an environment of type "multi"'),
        (step("deploy_env", env_state_type="local_postgres"), "the gateway's database"),
        (step("verify_mcp_tool_schema"), "support for verify_mcp_tool_schema steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_task_that_needs_more_than_a_server_is_refused_by_its_step_before_any_build(
    serve, folder, tmp_path, monkeypatch, docker, odd, need
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files = {
        "tasks/jot.json": [DEPLOY, odd, AGENT, PROMPT, *([] if odd["type"] == SCORE["type"] else [SCORE])],
        "artifacts/proxied/verify.py": VERIFIER.replace('"/mcp")', '"/mcp") + "/svc/mcp-notebook"'),
        "envs/both/env.toml": 'type = "multi"\nmcp_server_envs = ["notebook"]\n',
    }

    line = await refusal(serve, notebook(folder, provider="gateway", files=files))

    assert line.startswith(f'step "odd" of task "jot" needs {need}')
    assert "--sandbox local" in line
    assert not images_folder().exists()
    assert not docker.exists()


async def test_an_agent_that_works_in_a_sandbox_is_refused(serve, folder):
    files = {"id": "files", "type": "load_artifact", "agent_name": "worker", "artifact_id": "check"}
    named = [each | {"agent_name": "worker"} for each in (AGENT, files, PROMPT)]

    line = await refusal(serve, notebook(folder, files={"tasks/jot.json": [DEPLOY, *named, SCORE]}))

    assert line.startswith('step "agent" of task "jot" needs a sandbox for the agent "worker"')


async def test_an_environment_that_deploys_itself_is_refused(serve, folder):
    assert 'needs an environment of type "counter"' in await refusal(serve, bundles.counter(folder))


async def test_a_ready_made_image_is_refused(scratch):
    image = DockerImageArtifact(id="image", description="", image_name="registry.example/notebook")

    with pytest.raises(BrokerError, match="needs its Dockerfile"):
        await Forks(SandboxOptions(), scratch).build(MCPServerEnv("notebook", 1, image, "notebook"), {})


async def test_a_dockerfile_that_cannot_be_followed_is_named_as_in_the_bundle(serve, folder):
    dockerfile = DOCKERFILE.replace("RUN ", "RUN apt-get update && ")

    line = await refusal(serve, notebook(folder, files={"envs/notebook/Dockerfile": dockerfile}))

    assert line.startswith("envs/notebook/Dockerfile:4: --sandbox fork cannot run `apt-get update`")
    assert line.endswith("or use --sandbox container.")


HIDDEN_TOOL = """
    @tool(hidden_by_default=True)
    def reveal(self) -> str:
        return "the answer"
"""
RENAMED = 'os.environ["ENVIRONMENT_NAME"] = "diary"'
TOOLLESS = "Notebook.served_tools = lambda *_: []"


@pytest.mark.parametrize(
    ("provider", "more", "cause"),
    [
        ("gateway", HIDDEN_TOOL, 'only the gateway would hide its tool "reveal"'),
        ("server", RENAMED, 'its card is named "diary"'),
        ("server", TOOLLESS, "must list at least one"),
    ],
    ids=["hidden tool", "renamed", "no tools"],
)
async def test_a_server_that_would_not_be_served_so_under_docker_is_refused(serve, folder, provider, more, cause):
    before = family()

    line = await refusal(serve, notebook(folder, provider=provider, more=more))

    assert line.startswith('environment "notebook": ')
    assert cause in line
    await until(lambda: family() <= before, "its template to go")


WITHOUT_THE_SDK = """
import os
from mcp.server.fastmcp import FastMCP
from starlette.responses import JSONResponse

server = FastMCP(host=os.environ["MCP_HOST"], port=18765)
asked = []

@server.tool()
def times_asked() -> int:
    return len(asked)

@server.custom_route("/.well-known/agent-env.json", ["GET"])
async def card(request):
    asked.append(request)
    status = 404 if "SERVICE_NAME" in os.environ else 503 if len(asked) < 3 else 200
    return JSONResponse({"name": "notebook"}, status)

server.run("streamable-http")
"""


@pytest.mark.parametrize(("provider", "asked"), [("server", "3"), ("gateway", "1")])
async def test_a_card_is_waited_for_and_behind_the_gateway_is_not_needed(serve, folder, provider, asked):
    files = {
        "envs/notebook/server.py": WITHOUT_THE_SDK,
        "envs/notebook/env.toml": f'environment_name = "notebook"\nenv_provider_type = "{provider}"\n',
    }
    source, tasks = await serve(notebook(folder, files=files), sandbox="fork")

    async with playing(source, tasks[0]) as episode:
        assert (await call(episode, "times_asked")).text == asked


async def test_a_server_that_expects_the_gateways_postgres_is_refused(serve, folder):
    files = {"envs/notebook/requirements.txt": "pg8000==1.31.2"}

    assert "it installs pg8000" in await refusal(serve, notebook(folder, provider="gateway", files=files))


async def rewards_of(broker, count):
    """Every episode writes its own number before any is scored."""
    written = asyncio.Barrier(count)

    async def play(number):
        async with client.play(split="all") as episode:
            await episode.call("write", {"text": str(number)})
            await written.wait()
            return (await episode.verify()).reward

    async with Client(broker.address) as client:
        return await asyncio.gather(*map(play, range(1, count + 1)))


async def test_64_episodes_at_once_of_a_server_that_writes_to_fixed_paths_each_get_their_own_reward(stack, folder):
    broker = await stack.broker("--sandbox=fork", "--capacity=64", "--workers=2", source=notebook(folder))

    assert await rewards_of(broker, 64) == [number / 100 for number in range(1, 65)]


async def test_a_hand_started_worker_plays_forks_and_nothing_of_it_outlasts_kill_9(stack, folder):
    broker = await stack.broker("--sandbox=fork", "--workers=0", source=notebook(folder))
    worker = stack.worker(broker, "--slots=4")
    assert await rewards_of(broker, 4) == [0.01, 0.02, 0.03, 0.04]
    await until_usage(broker, held_slots=0)
    idle = family(worker.pid)

    async with Client(broker.address) as client, client.play(split="all") as episode:
        await episode.call("write", {"text": "1"})
        started = family(worker.pid)
        assert started > idle
        worker.signal(signal.SIGKILL)
        await until(lambda: not any(map(is_running, started)), "the end of the worker's processes")

    await until(lambda: not list(stack.folder.glob("state/episode-broker/workers-on-*/*")), "its folder to go")


async def test_a_ray_worker_builds_its_copy_of_the_bundle_and_plays_forks(stack, folder):
    with ray_cluster() as cluster:
        cluster.start(include_dashboard=False)
        stack.environment |= cluster.environment
        flags = "--sandbox=fork", f"--ray={cluster.address}", "--workers=1", "--ray-slots=4"
        broker = await stack.broker(*flags, source=notebook(folder))

        assert await rewards_of(broker, 4) == [0.01, 0.02, 0.03, 0.04]

        [worker] = await workers(broker)
        started = family(worker["pid"])
        assert started
        broker.signal(signal.SIGTERM)
        await broker.ended()
        await until(lambda: not any(map(is_running, started)), "the end of the worker's processes")
