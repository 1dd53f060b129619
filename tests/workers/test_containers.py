"""A dead worker's Docker containers and networks go before its folder does. `docker` is a script that keeps a log."""

import os
import signal

import pytest

from broker.client import Client
from broker.workers.scratch import Scratch
from tests import bundles
from tests.stack import until, workers

DOCKER = """#!/bin/sh
[ -e "$0.down" ] && echo "the daemon is down" >&2 && exit 1
case "$1 $2" in
  "compose down") test -f docker-compose.yml || exit 1 ;;
  "ps -aq") echo its-container ;;
  "network ls") echo its-network ;;
esac
echo "$*" >> "$0.log"
"""


@pytest.fixture
def docker(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/docker").write_text(DOCKER)
    (tmp_path / "bin/docker").chmod(0o755)
    (tmp_path / "bin/docker.log").touch()
    return tmp_path / "bin/docker"


def path_with(docker):
    return f"{docker.parent}:{os.environ['PATH']}"


def commands(docker):
    return set(docker.with_suffix(".log").read_text().splitlines())


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_killed_workers_containers_and_networks_are_removed(stack, docker, by_hand):
    stack.environment["PATH"] = path_with(docker)
    bundle = bundles.counter(stack.folder / "counter")
    broker = await stack.broker("--sandbox=local", f"--workers={int(not by_hand)}", source=bundle)
    if by_hand:
        stack.worker(broker)
    async with Client(broker.address) as client, client.play(split="all") as episode:
        await episode.call("add", {"amount": 1})
        [sandbox] = stack.folder.glob("state/**/sandboxes/agent-env-*")
        (sandbox / "docker-compose.yml").touch()  # as a gateway's deploy leaves it
        [worker] = await workers(broker)
        os.kill(worker["pid"], signal.SIGKILL)
        await until(lambda: not sandbox.exists(), "the folder to go")
    assert commands(docker) >= {"compose down -v --remove-orphans", "rm -f its-container", "network rm its-network"}


def test_a_folder_whose_containers_cannot_be_removed_is_kept_until_they_can(tmp_path, docker, monkeypatch, caplog):
    monkeypatch.setenv("PATH", path_with(docker))
    scratch = Scratch.make(tmp_path / "workers", "dead", "")
    sandbox = scratch.files / "sandboxes/agent-env-local-0123abcd-x"
    sandbox.mkdir(parents=True)
    (sandbox / "docker-compose.yml").touch()

    docker.with_suffix(".down").touch()
    scratch.reap()
    assert Scratch.all_in(tmp_path / "workers") == [scratch] and "the daemon is down" in caplog.text

    docker.with_suffix(".down").unlink()
    scratch.reap()
    assert "rm -f agent-local-0123abcd" in commands(docker) and not scratch.folder.exists()
