"""Sends SIGKILL to workers and to the broker, again and again, while episodes are in play."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from random import Random

from examples.train.servers import Servers

WORKER = "worker"
BROKER = "broker"
_VICTIMS = (WORKER, WORKER, BROKER)
_PAUSE_SECONDS = (2, 6)
_POLL_SECONDS = 0.02


@contextmanager
def killing(servers: Servers, seed: int) -> Iterator[Counter[str]]:
    """Yields the kills by kind, which grow until the block ends. A killed broker is always started again."""
    kills: Counter[str] = Counter()
    done = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        killer = executor.submit(_kill_until, done, servers, Random(seed), kills)
        try:
            yield kills
        finally:
            done.set()
    killer.result()


def _kill_until(done: threading.Event, servers: Servers, random: Random, kills: Counter[str]) -> None:
    for victim in cycle(_VICTIMS):
        done.wait(random.uniform(*_PAUSE_SECONDS))
        busy = _wait_for_busy_workers(done, servers)
        if not busy:
            return
        if victim == WORKER:
            os.kill(random.choice(busy), signal.SIGKILL)
        else:
            servers.kill_and_restart_broker()
        kills[victim] += 1


def _wait_for_busy_workers(done: threading.Event, servers: Servers) -> list[int]:
    """The pool is empty while the model is being updated, and a kill then would show nothing."""
    while not done.wait(_POLL_SECONDS):
        busy = servers.busy_workers()
        if busy:
            return busy
    return []
