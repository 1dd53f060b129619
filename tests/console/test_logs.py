"""A server outlives whatever its standard output and error lead to."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from broker.client import BrokerAbsent, Client
from examples.ports import free_port
from tests.counting import SOURCE, reward_for
from tests.stack import BIN, PATIENCE, ROOT, until

LOGGER = """
import logging, sys
from broker.console.logs import start_logging
from broker.console.options import LogOptions

start_logging(LogOptions())
for line in sys.stdin:
    logging.getLogger("broker").warning(line.strip())
    print("logged", flush=True)
"""


def start_logger(stderr):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    return subprocess.Popen([sys.executable, "-c", LOGGER], cwd=ROOT, text=True, **pipes)


def log(logger, message):
    print(message, file=logger.stdin, flush=True)
    assert logger.stdout.readline() == "logged\n"


def test_entries_that_a_full_disk_refused_are_counted_when_it_has_room_again(tmp_path):
    file = tmp_path / "log"
    with file.open("w") as stderr, start_logger(stderr) as logger:
        log(logger, "before")
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(logger.pid, resource.RLIMIT_FSIZE, (file.stat().st_size, limit[1]))
        log(logger, "lost")
        log(logger, "lost")
        resource.prlimit(logger.pid, resource.RLIMIT_FSIZE, limit)
        log(logger, "after")
    before, note, after = file.read_text().splitlines()
    assert before.endswith("before")
    assert "2 log entries were dropped" in note
    assert after.endswith("after")


def test_a_reader_that_has_stopped_reading_does_not_hold_the_process():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as stderr, start_logger(stderr) as logger:
        try:
            output, _ = logger.communicate(f"{'x' * 10_000}\n" * 200, timeout=PATIENCE)
        finally:
            logger.kill()
    assert output == "logged\n" * 200


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "<&- >&- 2>&-"], ids=["full", "closed"])
async def test_a_broker_serves_with_nowhere_to_write_its_log(stack, redirection):
    address = f"127.0.0.1:{free_port()}"
    script = f'exec "$0" serve {SOURCE} --listen={address} --log-level=debug {redirection}'
    broker = stack.start("/bin/sh", "-c", script, BIN / "episode-broker")

    async def is_ready():
        assert broker.popen.poll() is None
        try:
            return [worker["health"] for worker in (await Client(address).status())["workers"]] == ["ready"]
        except BrokerAbsent:
            return False

    await until(is_ready)
    async with Client(address) as client, client.play("", "all", 3) as episode:
        assert (await episode.verify()).reward == reward_for(3, 0)
    broker.signal(signal.SIGTERM)
    assert await broker.ended() == 0
