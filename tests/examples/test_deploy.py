"""The deployment examples, as far as they can be checked without systemd, Slurm or a container engine."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

from broker.cli.main import build_parser
from broker.cli.rows import read_rows
from broker.console.options import read_options
from broker.settings.options import ServeOptions
from examples.ports import free_port
from tests.bundles import WORKSHOP
from tests.stack import BIN, Rollout, is_running, until
from tests.upstreams import ROOT

DEPLOY = ROOT / "examples" / "deploy"
DOCKER_NETWORKS = 30

# Runs a job of one node: it skips its own flags, and becomes the command.
SRUN = """#!/bin/sh
while case $1 in --*) true ;; *) false ;; esac; do shift; done
exec "$@"
"""
# Stands for training: it notes its arguments, and ends with the status that the test gives it.
UV = """#!/bin/sh
echo "$@" > "$TMPDIR/training"
until [ -s "$TMPDIR/status" ]; do sleep 0.1; done
exit "$(cat "$TMPDIR/status")"
"""


def serve_options(arguments):
    return read_options(ServeOptions, build_parser().parse_args(arguments))


def test_the_unit_starts_the_broker_with_real_flags_and_the_tokens_that_it_loads():
    unit = (DEPLOY / "episode-broker.service").read_text().replace("\\\n", " ")
    command, *arguments = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])

    options = serve_options(arguments)

    assert command.endswith("/bin/episode-broker")
    loaded = re.findall(r"^LoadCredential=([^:]+):", unit, re.MULTILINE)
    assert [options.token_file.name, options.worker_token_file.name] == loaded
    assert options.hand_over and "\nKillMode=process\n" in unit
    assert "\nOOMPolicy=continue\n" in unit and "\nExecReload=" in unit
    assert options.capacity < DOCKER_NETWORKS and "%d" not in unit  # which needs systemd 251


def test_the_container_copies_what_exists_and_starts_the_broker_with_real_flags():
    lines = (DEPLOY / "Containerfile").read_text().replace("\\\n", " ").splitlines()
    steps = [line.split(" ", 1) for line in lines if line[:1].isupper()]
    copied = [path for verb, rest in steps if verb == "COPY" for path in rest.split()[:-1]]
    last = dict(steps)

    options = serve_options(json.loads(last["CMD"]))

    assert copied and all((ROOT / path).exists() for path in copied)
    assert json.loads(last["ENTRYPOINT"]) == ["episode-broker"] and options.listen.endswith(f":{last['EXPOSE']}")
    assert options.hand_over and options.replay and str(options.state_dir) == last["VOLUME"]


def test_the_slurm_script_asks_for_whole_nodes_and_a_time_before_its_first_command():
    header = (DEPLOY / "slurm.sh").read_text().partition("\nset ")[0]
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", header, re.MULTILINE))
    assert asked["exclusive"] == "" and asked["mem"] == "0" and asked["time"]


@pytest.fixture
def submit(stack, tmp_path):
    """Starts the Slurm script, with `tmp_path` for NeMo RL's checkout."""
    for name, script in {"srun": SRUN, "uv": UV}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:{BIN}:{stack.environment['PATH']}",
        "TMPDIR": str(tmp_path),
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURMD_NODENAME": "127.0.0.1",
        "LISTEN_HOST": "127.0.0.1",
        "BROKER_PORT": str(free_port()),
    }
    return partial(stack.start, DEPLOY / "slurm.sh", env=job, cwd=tmp_path)


async def test_the_slurm_script_trains_through_a_killed_broker_and_then_ends_what_it_started(
    stack, session, submit, tmp_path
):
    job = submit(WORKSHOP, "value", "grpo.max_num_steps=2")
    training = tmp_path / "training"

    def arguments():
        assert job.popen.poll() is None, job.output
        return training.exists() and training.read_text().split()

    *_, config, override = await until(arguments, "the training command")
    assert (tmp_path / config).is_file() and override == "grpo.max_num_steps=2"
    server = (tmp_path / config).parent
    gym_config = yaml.safe_load((server / "configs/episodes_1.yaml").read_text())
    block = gym_config["episodes_1_resources_server"]["resources_servers"]["episodes_1"]
    facade = await stack.facade(block["broker"], f"--bundle={block['bundle']}", f"--token-file={block['token_file']}")
    _, row = read_rows(server / "data/train.jsonl")[0]
    rollout = await Rollout(session, facade, row).seed()
    viewed = await rollout.call("view")

    script = psutil.Process(job.pid)
    (broker,) = (each for part in script.children() for each in part.children() if "--hand-over" in each.cmdline())
    broker.kill()
    assert await rollout.call("view") == viewed
    assert (await rollout.verify())["failure_kind"] is None

    await (await Rollout(session, facade, row).seed()).call("view")  # as a trainer that fails leaves one open
    started = script.children(recursive=True)
    (tmp_path / "status").write_text("3")
    assert await job.ended() == 3
    await until(lambda: not any(is_running(each.pid) for each in started), "the end of the job's processes")
    assert not Path(block["token_file"]).exists()


async def test_the_slurm_script_ends_without_training_if_its_broker_cannot_start(submit, tmp_path):
    job = submit(tmp_path / "no-such-bundle", "value")
    assert await job.ended() == 1
    assert "`episode-broker serve` keeps ending" in job.output and not (tmp_path / "training").exists()
