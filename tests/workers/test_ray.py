"""`serve --ray` on three real nodes, each with two CPUs, a GPU in name, and two of the resource `sandbox`."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import psutil
import pytest
import trustme

from broker.client import Client
from broker.episodes import BrokerError, EpisodeFailed, Kind
from broker.wire.channel import Credentials
from examples.policy import Step, next_action
from examples.ports import free_port
from tests import counting
from tests.bundles import WORKSHOP, workshop_copy
from tests.sources.classes.plays import GUESS
from tests.stack import is_running, status, until, until_usage, workers
from tests.workers import ordinary, plain_python, words
from tests.workers.ray_cluster import ray_cluster

SANDBOXES = {"resources": {"sandbox": 2}}
WITH_A_SHORT_CALM = """
from broker.cli.main import main
from broker.launchers.ray import launcher

launcher.CALM = 1.0
main()
"""


@pytest.fixture(scope="module")
def three_nodes():
    with ray_cluster() as cluster:
        cluster.start(include_dashboard=True, **SANDBOXES)
        cluster.others = [cluster.add_node(**SANDBOXES) for _ in range(2)]
        yield cluster


@pytest.fixture
async def cluster(three_nodes, stack):
    await until(lambda: not three_nodes.actors(), "the last test's actors to go")
    return joined(stack, three_nodes)


def joined(stack, cluster):
    """Variables reach the actors as they do under `ray job submit`."""
    job = {"runtime_env": {"env_vars": {"COUNTING_DIR": str(stack.counting)}}}
    stack.environment |= cluster.environment | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}
    cluster.flag = f"--ray={cluster.address}"
    return cluster


async def ready_workers(broker, count, without=()):
    async def found():
        workers = (await status(broker))["workers"]
        right = all(worker["health"] == "ready" and worker["id"] not in without for worker in workers)
        return right and len(workers) == count and [workers]

    return (await until(found, f"{count} ready workers"))[0]


async def count(client, index=0, held_by=None):
    """Two increments, between which the episode waits while the switch `held_by` is on."""
    async with client.play(split="all", index=index) as episode:
        with contextlib.suppress(EpisodeFailed):
            await episode.call("increment")
            await episode.call("read", {"while": held_by} if held_by else {})
            await episode.call("increment")
        return await episode.verify()


def scratch_folders(cluster):
    return list(cluster.folder.glob("state/episode-broker/ray-workers-on-*/*"))


async def workshop_rewards(broker):
    async def play(task):
        async with client.play(split=task.split, index=task.index) as episode:
            history = []
            while not isinstance(action := next_action(task.prompt, history), str):
                history.append(Step(*action, (await episode.call(*action)).text))
            verdict = await episode.verify(action)
        assert verdict.failure is None
        return task.task_id, verdict.reward

    async with Client(broker.address) as client:
        tasks = [task for task in (await client.describe())[1].tasks if task.split == "eval"]
        return dict(await asyncio.gather(*map(play, tasks)))


async def test_a_class_in_a_file_plays_from_its_copy(stack, cluster, tmp_path):
    (tmp_path / "mine").mkdir()
    broker = await stack.broker(cluster.flag, source=shutil.copy(GUESS, tmp_path / "mine"))
    async with Client(broker.address) as client, client.play("guess", "train", 7) as episode:
        assert (await episode.call("guess", {"number": 7})).text == "right"
        assert (await episode.verify()).reward == 1


async def test_the_workshop_scores_as_on_one_host_from_its_copies_on_every_node(stack, cluster, tmp_path):
    bundle = workshop_copy(tmp_path / "a workshop")
    (bundle / ".gitignore").write_text("tasks/\n.agentenv/\n")
    on_ray, local = await asyncio.gather(
        stack.broker(cluster.flag, "--workers=3", "--ray-slots=4", "--reward=value", source=bundle),
        stack.broker("--workers=1", "--reward=value", source=WORKSHOP),
    )
    shutil.rmtree(bundle)
    busy_nodes, rewards = set(), asyncio.gather(workshop_rewards(on_ray), workshop_rewards(local))

    while not rewards.done():
        busy_nodes |= {worker["host"] for worker in (await status(on_ray))["workers"] if worker["held"]}
        await asyncio.wait([rewards], timeout=0.2)

    spread, single = await rewards
    assert spread == single and len(single) == 8 and len(set(single.values())) > 4
    assert busy_nodes == {f"{socket.gethostname()}/{node[:8]}" for node in (cluster.head, *cluster.others)}


async def test_a_removed_node_costs_only_its_own_episodes_and_an_added_one_raises_capacity(stack, cluster):
    broker = await stack.broker(cluster.flag, "--workers=3", "--ray-cpus=2", "--ray-slots=2")
    await ready_workers(broker, 3)
    node = cluster.others.pop()
    (pid,) = [str(actor["pid"]) for actor in cluster.actors() if actor["node_id"] == node]
    stack.switch("hold-call")
    stack.switch("sandbox")
    async with Client(broker.address) as client:
        verdicts = asyncio.gather(*(count(client, index, "hold-call") for index in range(10)))
        await until(lambda: len(stack.events("waiting")) == 6)
        there = {name: int(index) for _, name, index, worker in stack.events("start") if worker == pid}
        sandboxes = [int(process) for _, name, process in stack.events("process") if name in there]
        try:
            cluster.remove_node(node)
            await ready_workers(broker, 2)
            stack.switch("hold-call", on=False)
            verdicts = await verdicts
            assert (await status(broker))["bundles"][0]["capacity"] == 4
        finally:
            cluster.others.append(cluster.add_node(**SANDBOXES))

    masked = {index: verdict.failure.kind for index, verdict in enumerate(verdicts) if verdict.failure}
    assert len(there) == 2 and masked == dict.fromkeys(there.values(), Kind.LOST)
    assert all(v.reward == counting.reward_for(index, 2) for index, v in enumerate(verdicts) if index not in masked)
    await until(lambda: not any(map(is_running, sandboxes)), "the lost node's sandboxes to be reaped")
    await ready_workers(broker, 3)
    assert (await status(broker))["bundles"][0]["capacity"] == 6


async def test_workers_follow_the_queue_from_none_to_the_most_and_back_without_ending_an_episode(stack, cluster):
    flags = [cluster.flag, "--workers=0", "--max-workers=4", "--ray-cpus=2", "--ray-slots=2", "--listen=127.0.0.1:0"]
    broker = await stack.start("python", "-c", WITH_A_SHORT_CALM, "serve", counting.SOURCE, *flags).listening()
    await ready_workers(broker, 0)
    async with Client(broker.address) as client:
        assert len((await client.describe())[1].tasks) > counting.TASKS
        stack.switch("hold-one")
        stack.switch("hold-rest")
        slow = asyncio.create_task(count(client, 0, "hold-one"))
        await until(lambda: stack.events("waiting"))
        assert len(cluster.actors()) == 1
        rest = asyncio.gather(*(count(client, 0, "hold-rest") for _ in range(20)))

        await until_usage(broker, active=6)
        # The fourth fits on no node. Its request is what an autoscaler adds a node for.
        await until(lambda: Counter(a["state"] for a in cluster.actors()) == {"ALIVE": 3, "PENDING_CREATION": 1})
        stack.switch("hold-rest", on=False)
        assert {verdict.reward for verdict in await rest} == {2}

        await until(lambda: len(cluster.actors()) == 1, "the idle workers to go")
        stack.switch("hold-one", on=False)
        assert (await slow).reward == 2
    await until(lambda: not cluster.actors() and not scratch_folders(cluster), "the last worker to go")
    assert broker.output == f"listening on {broker.address}\n"


async def test_environment_code_behaves_as_in_plain_python_and_a_worn_actor_is_replaced(stack, cluster):
    broker = await stack.broker(cluster.flag, "--workers=1", "--max-memory-growth=64", source=ordinary.SOURCE)
    (worn,) = await ready_workers(broker, 1)
    async with Client(broker.address) as client:
        await plain_python.assert_plain(client, plain_python.LOOP_CASES)
        async with client.play(split="all") as neighbour, client.play(split="all") as exiting:
            assert await plain_python.run(neighbour, "talk") == "0"
            with pytest.raises(EpisodeFailed, match="raised SystemExit"):
                await exiting.call("raise", {"name": "SystemExit", "where": "task"})
            await plain_python.run(neighbour, "leak", 80)
            await until(lambda: workers(broker, "draining"))
            assert (await neighbour.verify()).reward == 2
    await ready_workers(broker, 1, without=[worn["id"]])
    await until(lambda: not is_running(worn["pid"]))


async def test_a_killed_or_frozen_worker_is_reaped_and_replaced_from_the_brokers_copy(stack, cluster, tmp_path):
    package = tmp_path / "project" / "mine"
    package.mkdir(parents=True)
    (package / "env.py").write_text("from mine.inner import Counting\n")
    shutil.copy(counting.__file__, package / "inner.py")
    flags = [cluster.flag, "--worker-timeout=5"]
    broker = await stack.broker(*flags, source="python:mine.env:Counting", cwd=package.parent)
    shutil.rmtree(package)
    stack.switch("sandbox")

    async with Client(broker.address) as client:
        for fate in (signal.SIGKILL, signal.SIGSTOP):
            (worker,) = await ready_workers(broker, 1)
            async with client.play(split="all") as episode:
                await episode.call("increment")
                sandbox, (folder,) = int(stack.events("process")[-1][2]), scratch_folders(cluster)
                os.kill(worker["pid"], fate)
                assert (await episode.verify()).failure.kind == Kind.LOST
            await until(lambda: not (is_running(worker["pid"]) or is_running(sandbox) or folder.exists()))  # noqa: B023
            await ready_workers(broker, 1, without=[worker["id"]])
        assert (await count(client)).reward == 2
    assert len(cluster.actors()) == 1


async def test_no_actor_outlives_its_broker_however_that_ends(stack, cluster):
    stack.switch("sandbox")
    broker = await stack.broker(cluster.flag, "--workers=2", "--worker-timeout=600")
    async with Client(broker.address) as client:
        async with client.play(split="all") as episode:
            await episode.call("increment")
            ours = [worker["pid"] for worker in await ready_workers(broker, 2)]
            ours += [int(stack.events("process")[0][2]), *(p.pid for p in psutil.Process(broker.pid).children())]
            await broker.kill()
            await until(lambda: not (cluster.actors() or any(map(is_running, ours)) or scratch_folders(cluster)))

            await broker.start().listening()
            assert (await episode.verify()).failure.kind == Kind.LOST  # at once, and not after worker-timeout

        async with client.play(split="all") as episode:
            await episode.call("increment")
            ours = [worker["pid"] for worker in await ready_workers(broker, 2)]
            broker.signal(signal.SIGTERM)
            await until(lambda: "draining" in broker.output)
            assert (await episode.verify()).reward == 1
    assert await broker.ended() == 0
    await until(lambda: not (cluster.actors() or any(map(is_running, ours)) or scratch_folders(cluster)))


async def test_a_worker_gets_what_it_asks_for_over_tls_with_no_gpu_and_leaves_no_secret_in_ray(
    stack, cluster, tmp_path
):
    authority, pem = trustme.CA(), tmp_path / "both.pem"
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    tokens = {f"EPISODE_BROKER_{role}TOKEN": secrets.token_hex(16) for role in ("", "WORKER_", "ADMIN_")}
    request = ["--ray-cpus=0.5", "--ray-memory=64", "--ray-resources=sandbox=1.5"]
    tls = [f"--tls-cert={pem}", f"--tls-key={pem}"]
    broker = await stack.broker(cluster.flag, *request, *tls, "--log-level=debug", env=tokens)
    (actor,) = cluster.actors()
    assert actor["required_resources"] == {"CPU": 0.5, "memory": 64 << 20, "sandbox": 1.5}

    stack.switch("sandbox")
    credentials = Credentials(tokens["EPISODE_BROKER_TOKEN"], authority.cert_pem.bytes())
    async with Client(broker.address, credentials=credentials) as client, client.play(split="all") as episode:
        await episode.call("increment")
        inherited = psutil.Process(int(stack.events("process")[0][2])).environ()
        assert inherited["CUDA_VISIBLE_DEVICES"] == "" and "RAY_AUTH_TOKEN" not in inherited
        await until(lambda: "EpisodeWorker.play" in str(cluster.records("tasks")))
        seen = [cluster.records(kind) for kind in ("actors", "tasks", "jobs", "workers", "runtime_envs", "objects")]
        seen += [cluster.get("/logical/actors"), inherited]
        os.kill(actor["pid"], signal.SIGKILL)  # so that Ray also records a failed call
        await episode.verify()
    broker.signal(signal.SIGTERM)
    await broker.ended()

    logs = [path.read_text(errors="replace") for path in cluster.folder.glob("ray/session_2*/logs/**/*.*")]
    assert any(actor["actor_id"] in log for log in logs)
    everything = str([*seen, cluster.records("actors"), cluster.records("tasks"), broker.output]) + "".join(logs)
    key_line = certificate.private_key_pem.bytes().decode().splitlines()[1]
    assert [secret for secret in (*tokens.values(), key_line) if secret in everything] == []


async def test_a_hand_over_ends_the_actors_and_the_next_broker_replays_their_episodes(stack, cluster):
    broker = await stack.broker(cluster.flag, "--hand-over", "--replay", "--worker-timeout=600")
    async with Client(broker.address) as client, client.play(split="all") as episode:
        await episode.call("increment")
        broker.signal(signal.SIGTERM)
        assert await broker.ended() == 0
        await until(lambda: not (cluster.actors() or scratch_folders(cluster)))

        await broker.start().listening()
        await episode.call("increment")
        assert (await episode.verify()).reward == 2


async def test_the_broker_starts_with_the_workers_that_fit(stack, cluster):
    broker = await stack.broker(cluster.flag, "--workers=5", "--ray-resources=sandbox=2")

    assert "starting with 3 of 5 workers" in broker.output
    assert len({worker["host"] for worker in await ready_workers(broker, 3)}) == 3


def with_failing_setups(stack, count):
    """Ray's own setting up of a worker's process fails, that many times."""
    failures = stack.folder / "failures"
    failures.mkdir()
    for number in range(count):
        (failures / str(number)).touch()
    job = json.loads(stack.environment["RAY_JOB_CONFIG_JSON_ENV_VAR"])
    job["runtime_env"]["env_vars"]["SETUP_FAILURES"] = str(failures)
    job["runtime_env"]["worker_process_setup_hook"] = "tests.workers.ray_cluster.use_up_a_failure"
    stack.environment["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(job)


async def test_a_node_that_fails_to_set_a_worker_up_at_first_does_not_end_the_start(stack, cluster):
    with_failing_setups(stack, 2)

    broker = await stack.broker(cluster.flag, "--workers=1")

    assert "asking Ray for another worker" in broker.output
    async with Client(broker.address) as client:
        assert (await count(client)).reward == 2


async def test_nodes_that_never_set_a_worker_up_end_the_start_with_the_cause(stack, cluster):
    with_failing_setups(stack, 1000)

    code, output = await stack.run("episode-broker", "serve", counting.SOURCE, "--listen=127.0.0.1:0", cluster.flag)

    assert code == 1
    assert "the node is not ready" in output.splitlines()[-1]


async def test_a_reload_refuses_a_bad_request_and_moves_the_actors_to_a_new_bundle(stack, cluster, tmp_path):
    config, table = tmp_path / "broker.toml", f'source = "{counting.SOURCE}"\n'
    config.write_text(f"[bundles.old]\n{table}")
    broker = await stack.broker(cluster.flag, f"--config={config}", source=None)

    config.write_text(f'[bundles.old]\n{table}ray-resources = "sandbox"\n')
    with pytest.raises(BrokerError, match="Write NAME=N"):
        await Client(broker.address).reload()
    config.write_text(f"[bundles.new]\n{table}")
    await Client(broker.address).reload()

    (worker,) = await ready_workers(broker, 1)
    await until(lambda: [actor["name"] for actor in cluster.actors()] == [worker["id"]])
    assert worker["bundle"] == "new"
    await until(lambda: len(psutil.Process(broker.pid).children()) == 1, "the old bundle's driver to end")


async def test_actors_serve_the_version_that_was_reloaded_and_not_a_later_edit(stack, cluster, tmp_path):
    def write(bonus):
        code = Path(counting.__file__).read_text()
        (tmp_path / "edited.py").write_text(code.replace("return count + index", f"return {bonus} + count + index"))

    write(0)
    broker = await stack.broker(cluster.flag, source="python:edited:Counting", cwd=tmp_path)
    async with Client(broker.address) as client:
        async with client.play(split="all") as before:
            await before.call("increment")
            write(100)
            await client.reload()
            write(200)
            assert (await before.verify()).reward == 1
        (worker,) = await ready_workers(broker, 1)
        os.kill(worker["pid"], signal.SIGKILL)
        await ready_workers(broker, 1, without=[worker["id"]])
        async with client.play(split="all") as after:
            assert (await after.verify()).reward == 100


async def test_actors_play_one_problem_with_the_modules_beside_the_source(stack, cluster, tmp_path):
    project = words.write(tmp_path / "project")
    broker = await stack.broker(cluster.flag, "--workers=2", "--ray-slots=1", source=words.SOURCE, cwd=project)
    assert await words.told_by(broker, workers=2) == {words.expected()}


async def test_a_request_that_no_node_can_meet_is_one_line(stack, cluster):
    said = await stack.refusal(cluster.flag, "--ray-cpus=3", "--ray-resources=sandbox=1")

    assert "no Ray node has what a worker asks for (3 CPU, sandbox=1)" in said and "--ray-cpus" in said


async def test_an_address_that_workers_cannot_reach_is_one_line(stack, cluster):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        said = await stack.refusal(cluster.flag, f"--advertise={address}")

    assert f"could not reach the broker at {address} from node" in said and "--advertise" in said


async def test_a_bundle_runs_on_a_cluster_whose_own_python_lacks_this_package(stack, tmp_path):
    venv.create(tmp_path / "trainer", symlinks=True)
    (packages,) = tmp_path.glob("trainer/lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # Ray, but no editable install
    python = tmp_path / "trainer/bin/python"
    assert (await stack.run(python, "-I", "-c", "import ray, broker.episodes"))[0] == 1
    stack.expected_error = "No module named 'broker"
    del stack.environment["PYTHONPATH"]

    with ray_cluster(python) as cluster:
        cluster.start(include_dashboard=False)
        broker = await stack.broker(joined(stack, cluster).flag, "--reward=value", source=WORKSHOP)
        assert len(set((await workshop_rewards(broker)).values())) > 4
        broker.signal(signal.SIGTERM)
        assert await broker.ended() == 0


async def test_a_cluster_that_autoscales_is_waited_for_and_a_lost_one_is_joined_again(stack):
    with ray_cluster() as cluster:
        cluster.start(include_dashboard=False, labels={"ray.io/node-group": "head"})
        flags = [joined(stack, cluster).flag, "--ray-resources=sandbox=1", f"--listen=127.0.0.1:{free_port()}"]
        broker, impatient = (
            stack.start("episode-broker", "serve", counting.SOURCE, *flags, *more)
            for more in ([], ["--deploy-timeout=1", "--listen=127.0.0.1:0"])
        )
        assert await impatient.ended() == 1
        assert "Ray found no room for a worker within deploy-timeout" in impatient.output.splitlines()[-1]
        await until(lambda: "waiting for Ray's autoscaler" in broker.output)
        cluster.add_node(**SANDBOXES)
        await broker.listening()

        async with Client(broker.address) as client:
            assert (await count(client)).reward == 2
            cluster.stop()
            await ready_workers(broker, 0)
            failure = (await count(client)).failure
            assert failure.kind == Kind.DEPLOY_FAILED and "no Ray cluster answers" in failure.reason

            cluster.start(include_dashboard=False, **SANDBOXES)
            await ready_workers(broker, 1)
            assert (await count(client)).reward == 2
        broker.signal(signal.SIGTERM)
        assert await broker.ended() == 0
