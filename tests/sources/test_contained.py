"""`--sandbox container` on unchanged bundles: in this process, and behind a real broker on each kind of worker."""

import asyncio
import signal

import pytest
from agent_env.artifact import DockerImageArtifact
from agent_env.env.envs.mcp_server import MCPServerEnv

from broker.client import Client
from broker.episodes import MIB, Answer, BrokerError, Kind
from broker.sandbox.options import SandboxOptions
from broker.sources.agentenv.sandboxed.runtimes import Containers
from tests.sandbox.container.bundles import HOGS, SMALL_LIMITS, TWO_STAGES, two_stage_notebook
from tests.sandbox.fork.notebook import AGENT, DEPLOY, PROMPT, SCORE
from tests.sources.bundle_plays import call, failure_of, playing
from tests.sources.test_forked import both_lanes, family, rewards_of
from tests.stack import is_running, until, until_usage, workers
from tests.workers.ray_cluster import ray_cluster

pytestmark = pytest.mark.usefixtures("container_cache")


@pytest.fixture
def bundle(folder):
    return two_stage_notebook(folder)


def with_dockerfile(folder, dockerfile):
    return two_stage_notebook(folder, {"envs/notebook/Dockerfile": dockerfile})


@both_lanes
async def test_a_bundle_with_apt_two_stages_and_uvicorn_plays_and_leaves_nothing(serve, bundle, scratch):
    source, (jot, read, *_) = await serve(bundle, sandbox="container")
    idle = family()

    async def play(task, text):
        async with playing(source, task) as episode:
            assert (await call(episode, "shell", command="id -un; echo 6*7 | bc")).text == "0 app\n42"
            await call(episode, "write", text=text)
            return (await episode.score(Answer(""))).reward

    assert [await play(jot, "7"), await play(read, "")] == [0.07, 0.42]
    await until(lambda: family() <= idle, "the sandboxes to go")
    assert not [path for path in (scratch / "containers").iterdir() if path.is_dir()]


async def test_a_tasks_own_limit_beats_the_setting_and_a_server_that_passes_it_is_masked_with_that_cause(serve, folder):
    files = {"tasks/jot.json": [DEPLOY | {"memory_mb": 150}, AGENT, PROMPT, SCORE]}
    source, (jot, read, *_) = await serve(two_stage_notebook(folder, files), sandbox="container", sandbox_memory=250)

    for task, limit in ((jot, 150), (read, 250)):
        async with playing(source, task) as episode:
            failure = await failure_of(call(episode, "hoard"))
        assert failure.kind == Kind.LOST
        assert f"had passed its limit of {limit} MiB of memory" in failure.reason


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ('CMD ["sh", "-c", "echo no database; exit 3"]', "the server ended with status 3: no database"),
        ('CMD ["absent"]', "No such file or directory: 'absent'"),
        ("CMD []", "its image has no CMD or ENTRYPOINT"),
        ("USER absent", 'the image has no user "absent"'),
        ("RUN echo no index; false", "envs/notebook/Dockerfile: its build failed at STEP 2/2: RUN echo no index"),
    ],
    ids=["it ends", "no program", "no command", "no user", "no build"],
)
async def test_an_image_that_cannot_serve_is_refused_in_one_line(serve, folder, command, cause):
    before = family()
    with pytest.raises(BrokerError) as raised:
        await serve(with_dockerfile(folder, f"FROM debian:bookworm-slim\n{command}\n"), sandbox="container")
    [line] = str(raised.value).splitlines()
    assert cause in line
    assert family() <= before


async def test_an_environment_may_be_a_ready_image(scratch):
    stored = DockerImageArtifact(id="image", description="", image_name="debian:bookworm-slim")
    built = await Containers(SandboxOptions(), scratch).build(MCPServerEnv("notebook", 1, stored, "notebook"), {})
    assert (built.folders[-1] / "etc/debian_version").exists()


async def test_three_hogs_play_beside_32_others_which_are_all_scored_and_status_shows_their_use(stack, bundle):
    broker = await stack.broker("--sandbox=container", "--capacity=35", "--workers=1", *SMALL_LIMITS, source=bundle)
    all_open, hogs_done = asyncio.Barrier(36), asyncio.Barrier(36)

    async def play(number, hog=""):
        async with client.play(split="all") as episode:
            await episode.call("write", {"text": str(number)})
            await all_open.wait()
            hogged = (await episode.call("shell", {"command": HOGS.get(hog, "true")})).text
            await hogs_done.wait()
            return hogged, (await episode.verify()).reward

    async def use():
        [worker] = await workers(broker)
        found = worker.get("sandboxes", {})
        return found.get("count") == 35 and found["most_disk"] > 32 * MIB and found

    async with Client(broker.address) as client:
        plays = asyncio.gather(*map(play, range(1, 33)), *(play(50, hog) for hog in HOGS))
        await all_open.wait()
        used = await until(use)
        _, shown = await stack.run("episode-broker", "status", f"--broker={broker.address}")
        await hogs_done.wait()
        *others, memory, disk, processes = await plays

    assert others == [("0", number / 100) for number in range(1, 33)]
    assert (memory, disk, processes) == (("-9", 0.5), ("-9", 0.5), ("2", 0.5))
    assert used["memory"] > 35 * 20 * MIB and used["processes"] < 35 + 64 + 2
    assert "Containers, and what they use in MiB" in shown


async def test_build_shows_its_steps_and_a_worker_on_another_host_then_builds_nothing(stack, folder, tmp_path):
    bundle = with_dockerfile(folder, f"{TWO_STAGES}LABEL test={tmp_path.name}\n")
    status, output = await stack.run("episode-broker", "build", bundle, patience=300)
    assert status == 0, output
    assert "STEP 2/3: COPY requirements.txt" in output and "its images are built" in output

    broker = await stack.broker("--sandbox=container", "--workers=1", f"--layer-dir={tmp_path}/another", source=bundle)
    assert await rewards_of(broker, 1) == [0.01]
    assert "its image is built" in broker.output and "STEP" not in broker.output


async def test_a_hand_started_worker_builds_past_the_deploy_timeout_and_nothing_outlasts_kill_9(
    stack, folder, tmp_path
):
    bundle = with_dockerfile(folder, f"{TWO_STAGES}RUN sleep 31 # {tmp_path}\n")
    broker = await stack.broker("--sandbox=container", "--workers=0", "--deploy-timeout=30", source=bundle)
    worker = stack.worker(broker, "--slots=4")
    assert await rewards_of(broker, 4) == [0.01, 0.02, 0.03, 0.04]
    await until_usage(broker, held_slots=0)

    async with Client(broker.address) as client, client.play(split="all") as episode:
        await episode.call("shell", {"command": "setsid sleep 600 >/dev/null 2>&1 &"})
        started = family(worker.pid)
        worker.signal(signal.SIGKILL)
        await until(lambda: not any(map(is_running, started)), "the end of the worker's processes")

    await until(lambda: not list(stack.folder.glob("state/episode-broker/workers-on-*/*")), "its folder to go")


async def test_a_ray_worker_plays_containers_with_the_brokers_settings(stack, bundle):
    with ray_cluster() as cluster:
        cluster.start(include_dashboard=False)
        stack.environment |= cluster.environment
        flags = "--sandbox=container", "--network=none", f"--ray={cluster.address}", "--workers=1", "--ray-slots=4"
        broker = await stack.broker(*flags, source=bundle)

        assert await rewards_of(broker, 4) == [0.01, 0.02, 0.03, 0.04]
        async with Client(broker.address) as client, client.play(split="all") as episode:
            assert (await episode.call("shell", {"command": "grep -c : /proc/net/dev"})).text == "0 1"

        [worker] = await workers(broker)
        started = family(worker["pid"])
        broker.signal(signal.SIGTERM)
        await broker.ended()
        await until(lambda: not any(map(is_running, started)), "the end of the worker's processes")
