"""The package as users get it: built from a copy of the working tree, and installed far from the checkout."""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from statistics import fmean

import pytest

from examples.ports import free_port
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests import counting
from tests.bundles import workshop_copy
from tests.ecosystem.gym_runs import EVAL_TASKS, Gate, frozen, kill_own_workers, rewards, tries, uv_cache
from tests.evaluation.chat import bisect, tries_for
from tests.stack import BIN, Rollout
from tests.upstreams import ROOT

pytestmark = pytest.mark.timeout(1200)

PINNED = {"UV_CONSTRAINT": str(ROOT / "constraints.txt")}
LOCKED = ("grpcio", "mcp", "protobuf", "uvicorn")


def run(*command, cwd, **environment):
    environment = os.environ | PINNED | environment
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def install(folder, *requirements, python=sys.executable, **environment):
    venv = folder / "venv"
    folder.mkdir(exist_ok=True)
    run(BIN / "uv", "venv", "--python", python, venv, cwd=folder)
    run(BIN / "uv", "pip", "install", "--python", venv, *requirements, cwd=folder, **environment)
    return venv


def constraints(folder, without):
    """The variable that has uv keep to the project's pins, but for these packages."""
    pins = (ROOT / "constraints.txt").read_text().splitlines(keepends=True)
    (folder / "constraints.txt").write_text("".join(pin for pin in pins if pin.partition("==")[0] not in without))
    return {"UV_CONSTRAINT": str(folder / "constraints.txt")}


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
    """With no extra, on the oldest Python, and with the oldest of the packages that NeMo RL locks too."""
    folder = tmp_path_factory.mktemp("core")
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(re.match(r"([\w-]+)>=([\d.]+)", need).groups() for need in needs if need.startswith(LOCKED))
    oldest = [f"{name}=={floor}.*" for name, floor in floors.items()]
    return install(folder, wheel, *oldest, python=">=3.11.4,<3.12", **constraints(folder, without=floors)) / "bin"


@pytest.fixture(scope="module")
def reference():
    return json.loads(run(sys.executable, "-m", "examples.reference", *EVAL_TASKS, cwd=ROOT))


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


async def test_the_core_runs_on_python_3_11_and_our_floors_without_any_extra(stack, session, core, away):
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


@pytest.mark.parametrize("origin", ["a wheel", "a git URL"])
async def test_the_readmes_first_commands_run_on_python_3_11(stack, away, wheel, repository, origin):
    requirement = wheel if origin == "a wheel" else f"git+{repository.as_uri()}"
    ours = install(stack.folder / "ours", requirement, python=">=3.11.4,<3.12") / "bin"
    first_block = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())[1]
    _, *commands = (shlex.split(line, comments=True) for line in first_block.splitlines())
    assert [command[1] for command in commands] == ["init", "eval", "export"]
    outputs = []
    with scripted_model(bisect) as model:
        for program, *words in commands:
            words = [model if word.startswith("http") else word.replace("~", str(stack.folder)) for word in words]
            code, output = await stack.run(ours / program, *words, **away)
            assert code == 0, output
            outputs.append(output)
    assert (
        f"400 scored on 100 tasks, 0 masked\nreward   {fmean(1 / tries_for(n) for n in range(100)):.4g}" in outputs[1]
    )
    assert len(read_rows(stack.folder / "gym/resources_servers/guess/data/train.jsonl")) == 100

    for kind in ("harbor", "bundle"):
        assert (await stack.run(ours / "episode-broker", "init", kind, f"--kind={kind}", **away))[0] == 0
        starter = ROOT / "broker/cli/starters" / kind
        run("diff", "--recursive", "--exclude=__pycache__", starter, kind, cwd=stack.folder)


@pytest.mark.parametrize("extra", ["agentenv", "ray"])
async def test_a_missing_extra_is_named(stack, core, away, extra):
    needs = {
        "agentenv": [workshop_copy(stack.folder / "workshop")],
        "ray": ["python:tally:Counting", f"--ray=127.0.0.1:{free_port()}"],
    }
    code, output = await stack.run(core / "episode-broker", "serve", *needs[extra], "--listen=127.0.0.1:0", **away)
    assert code == 1 and f'"{extra}" extra' in output.splitlines()[-1], output


def make_gym_checkout(root, venv):
    """Gym's own package under a project that, like Gym's, keeps packages out of every server's environment."""
    (site,) = venv.glob("lib/*/site-packages")
    (gym,) = importlib.metadata.distributions(name="nemo-gym", path=[str(site)])
    for package in ("nemo_gym", "responses_api_agents/simple_agent"):
        shutil.copytree(site / package, root / package)
    needs = [need for need in gym.requires if "extra ==" not in need]
    (root / "pyproject.toml").write_text(f"""
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [project]
        name = "nemo-gym"
        version = "{gym.version}"
        dependencies = {json.dumps(needs)}
        [tool.uv]
        exclude-dependencies = ["cryptography", "grpcio"]
    """)


@pytest.mark.parametrize(
    ("gym_version", "ray_version", "in_checkout"),
    [("0.4.0", "2.55.1", True), ("0.5.1", "2.56.1", False)],  # as NeMo RL's release and its main branch lock them
    ids=["0.4.0, from a git URL into its checkout", "0.5.1, from a wheel"],
)
async def test_an_older_gym_builds_both_kinds_of_server_and_scores_every_row_although_workers_die(
    stack, gym_version, ray_version, in_checkout, wheel, repository, reference
):
    folder = stack.folder
    root = folder / "root"
    # An older Gym has bounds of its own on these.
    pinned = constraints(folder, without=["nemo-gym", "openai", "ray", "wandb"])
    gym_venv = install(folder / "gym", f"nemo-gym=={gym_version}", f"ray=={ray_version}", **pinned)
    if in_checkout:
        make_gym_checkout(root, gym_venv)
        ours = install(folder / "ours", f"episode-broker[agentenv] @ git+{repository.as_uri()}") / "bin"
        options = []
    else:
        ours = BIN
        options = [f"--gym={gym_version}", f"--package={wheel}"]

    bundle = workshop_copy(folder / "workshop")
    broker = await stack.broker("--reward=value", "--workers=1", source=bundle)
    for name, how in {"own": "--reward=value", "shared": f"--broker={broker.address}"}.items():
        export = [ours / "gym-facade", "export", bundle, root, f"--name={name}", how, *options]
        code, output = await stack.run(*export, cwd=folder, env={"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""})
        assert code == 0, output

    configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in ("own", "shared")]
    rows = [row for name in ("own", "shared") for row in read_rows(root / f"resources_servers/{name}/data/eval.jsonl")]
    with_stock_agent = (root / configs[1]).read_text().replace("    shared_retry:", "    simple_agent:")
    (root / configs[1]).write_text(with_stock_agent)
    gate = Gate()
    environment = pinned | {"PYTHONPATH": "", "XDG_STATE_HOME": str(folder / "state")}
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # uv compiles nothing, so each process would do it all again
    with (
        scripted_model(gate) as model,
        running_gym(root, configs, model, uv_cache(), venv=gym_venv, environment=environment) as gym,
    ):
        async with gate.holding(gym, rows) as collecting:
            await kill_own_workers(gym, "own")
        rollouts = (await collecting).rollouts
        built = frozen(gym.ground.venv_of("resources_servers/own"))
        left = gym.session.stop()

    assert rewards(rollouts[:8]) == rewards(rollouts[8:]) == reference
    assert tries(rollouts) == [2] * 8 + [None] * 8
    assert not left
    assert (built["nemo-gym"]["version"], built["ray"]["version"]) == (gym_version, ray_version)
    assert ("editable_project_location" in built["nemo-gym"]) == in_checkout
    assert "cryptography" in built
