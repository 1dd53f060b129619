"""The package as users get it: built from a copy of the working tree, and installed far from the checkout."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests import counting
from tests.bundles import workshop_copy
from tests.stack import BIN, Rollout
from tests.upstreams import ROOT, free_port

pytestmark = pytest.mark.timeout(1200)

PINNED = {"UV_CONSTRAINT": str(ROOT / "constraints.txt")}
TASKS = ["day-00", "day-01"]


def run(*command, cwd, **environment):
    environment = os.environ | PINNED | environment
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def install(folder, requirement, python=sys.executable):
    venv = folder / "venv"
    run(BIN / "uv", "venv", "--python", python, venv, cwd=folder)
    run(BIN / "uv", "pip", "install", "--python", venv, requirement, cwd=folder)
    return venv


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("broker", "gym_facade", "proto"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy the working tree"]):
        run("git", *command, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(BIN / "uv", "build", "--out-dir", folder, cwd=repository)  # by way of the source distribution
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def core(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("core"), wheel, ">=3.11.4,<3.12") / "bin"


@pytest.fixture(scope="module")
def reference():
    return json.loads(run(sys.executable, "-m", "examples.reference", *TASKS, cwd=ROOT))


@pytest.fixture
def away(stack):
    """Where and how to run a command so that it cannot import the checkout."""
    shutil.copy(counting.__file__, stack.folder / "tally.py")
    return {"cwd": stack.folder, "env": {"PYTHONPATH": ""}}


def test_the_wheel_has_the_stubs_the_proto_and_the_type_markers(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        assert archive.read("broker/wire/broker.proto") == (ROOT / "proto/episode_broker/v1/broker.proto").read_bytes()
    assert {f"broker/wire/broker_{stub}" for stub in ("pb2.py", "pb2.pyi", "pb2_grpc.py")} <= names
    assert {f"{package}/py.typed" for package in ("broker", "gym_facade")} <= names


@pytest.mark.parametrize("command", ["episode-broker", "gym-facade"])
def test_both_commands_tell_their_version(core, command, tmp_path):
    assert run(core / command, "--version", cwd=tmp_path) == f"{command} {importlib.metadata.version('episode-broker')}"


async def test_the_core_runs_on_python_3_11_without_any_extra(stack, session, core, away):
    installed = {package.name for package in core.parent.glob("lib/python3.11/site-packages/*")}
    assert "broker" in installed and not installed & {"agent_env", "ray", "nemo_gym"}
    broker = stack.start(core / "episode-broker", "serve", "python:tally:Counting", "--listen=127.0.0.1:0", **away)
    dial = f"--broker={(await broker.listening()).address}"
    facade = await stack.start(core / "gym-facade", "serve", dial, "--port=0", **away).listening()
    code, output = await stack.run(core / "gym-facade", "export", "Counting", "root", dial, **away)
    assert code == 0, output

    rollout = Rollout(session, facade, read_rows(stack.folder / "root/resources_servers/Counting/data/all.jsonl")[3])
    verdict = await rollout.count_to(2)
    metrics = (await rollout.post("aggregate_metrics", {"verify_responses": [verdict]})).json
    assert verdict["reward"] == metrics["key_metrics"]["mean/reward"] == counting.reward_for(3, 2)


@pytest.mark.parametrize("extra", ["agentenv", "ray"])
async def test_a_missing_extra_is_named(stack, core, away, extra):
    needs = {
        "agentenv": [workshop_copy(stack.folder / "workshop")],
        "ray": ["python:tally:Counting", f"--ray=127.0.0.1:{free_port()}"],
    }
    code, output = await stack.run(core / "episode-broker", "serve", *needs[extra], "--listen=127.0.0.1:0", **away)
    assert code == 1 and f'"{extra}" extra' in output.splitlines()[-1], output


def make_gym_checkout(root):
    """Gym's own package under a project that, like Gym's, keeps packages out of every server's environment."""
    package = Path(importlib.util.find_spec("nemo_gym").origin).parent
    shutil.copytree(package, root / "nemo_gym")
    needs = [need for need in importlib.metadata.requires("nemo-gym") if "extra ==" not in need]
    (root / "pyproject.toml").write_text(f"""
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [project]
        name = "nemo-gym"
        version = "{importlib.metadata.version("nemo-gym")}"
        dependencies = {json.dumps(needs)}
        [tool.uv]
        exclude-dependencies = ["cryptography", "grpcio"]
    """)


@pytest.mark.parametrize("origin", ["a wheel", "a git URL, into a Gym checkout"])
def test_an_installed_copy_runs_the_main_job_in_an_environment_that_gym_builds(
    origin, wheel, repository, reference, tmp_path
):
    root, url = tmp_path / "root", wheel.as_uri()
    if from_git := origin != "a wheel":
        url = f"git+{repository.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=repository)}"
        make_gym_checkout(root)
    venv = install(tmp_path, f"episode-broker[agentenv,gym] @ {url.rpartition('@')[0] if from_git else url}")
    # Gym needs to find uv, and the Python that it runs on itself.
    path = os.pathsep.join([str(BIN), str(Path(sys.base_prefix, "bin")), os.environ["PATH"]])
    environment = PINNED | {"PATH": path, "PYTHONPATH": "", "XDG_STATE_HOME": str(tmp_path / "state")}
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # uv compiles nothing, so each process would do it all again
    bundle = workshop_copy(tmp_path / "workshop")
    run(venv / "bin/gym-facade", "export", bundle, root, "--reward=value", cwd=tmp_path, **environment)

    server, cache = "resources_servers/workshop", f"+uv_cache_dir={run(BIN / 'uv', 'cache', 'dir', cwd=tmp_path)}"
    configs = [f"{server}/configs/workshop.yaml"]
    with (
        scripted_model() as model,
        running_gym(root, configs, model, cache, venv=venv, build=True, environment=environment) as gym,
    ):
        rows = read_rows(root / server / "data/all.jsonl")[: len(TASKS)]
        rollouts = gym.collect(rows, "--agent", "workshop_simple_agent").rollouts
        built = gym.scratch / "venvs" / server / ".venv"
        assert not built.is_symlink()
        frozen = run(BIN / "uv", "pip", "freeze", "--python", built, cwd=tmp_path).splitlines()

    assert {rollout["task_id"]: rollout["reward"] for rollout in rollouts} == reference
    assert f"episode-broker @ {url}" in frozen
    assert (f"-e {root.as_uri()}" in frozen) == from_git
    assert any(line.startswith("cryptography==") for line in frozen)
