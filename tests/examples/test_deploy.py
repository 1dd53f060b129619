"""The deployment examples, as far as they can be checked without systemd, Slurm or a container engine."""

import json
import re
import shlex
import sys

from broker.cli.main import build_parser
from broker.console.options import read_options
from broker.settings import ServeOptions
from tests.bundles import WORKSHOP
from tests.stack import BIN, is_running
from tests.upstreams import ROOT, free_port

DEPLOY = ROOT / "examples" / "deploy"

# Runs a job of one node: it notes its process, skips its own flags, and becomes the command.
SRUN = """#!/bin/sh
echo $$ >> "$TMPDIR/steps"
while case $1 in --*) true ;; *) false ;; esac; do shift; done
exec "$@"
"""
TRAINER = """
import asyncio, sys
from tests.stack import Rollout, gym_session

async def main():
    async with gym_session() as session:
        rollout = await Rollout(session, sys.argv[1], {"split": "all", "index": 0}).seed()
        print("viewed", await rollout.call("view"))

asyncio.run(main())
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


def test_the_container_copies_what_exists_and_starts_the_broker_with_real_flags():
    steps = [line.split(" ", 1) for line in (DEPLOY / "Containerfile").read_text().splitlines() if line[:1].isupper()]
    copied = [path for verb, rest in steps if verb == "COPY" for path in rest.split()[:-1]]
    last = dict(steps)

    options = serve_options(json.loads(last["CMD"]))

    assert copied and all((ROOT / path).exists() for path in copied)
    assert json.loads(last["ENTRYPOINT"]) == ["episode-broker"] and options.listen.endswith(f":{last['EXPOSE']}")


async def test_the_slurm_script_serves_its_command_and_then_ends_what_it_started(stack, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    port = free_port()
    job = {
        "PATH": f"{tmp_path}:{BIN}:{stack.environment['PATH']}",
        "TMPDIR": str(tmp_path),
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURMD_NODENAME": "127.0.0.1",
        "LISTEN_HOST": "127.0.0.1",
        "BROKER_PORT": str(free_port()),
        "FACADE_PORT": str(port),
    }
    trainer = [sys.executable, "-c", TRAINER, f"http://127.0.0.1:{port}"]

    code, output = await stack.run(DEPLOY / "slurm.sh", WORKSHOP, "value", *trainer, env=job)

    assert code == 0 and re.search(r'viewed .*"jobs"', output), output
    assert not any(is_running(int(pid)) for pid in (tmp_path / "steps").read_text().split())
