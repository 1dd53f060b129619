"""Many workers in one process, each with a connection of its own: `python -m bench.servers.crowd BROKER N SLOTS`."""

import asyncio
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from broker.client.link import BROKER_TIMEOUT
from broker.workers.scratch import new_worker_id
from broker.workers.worker import Assignment, Worker

HOSTS = 16


async def play(broker: str, count: int, slots: int, scratch: Path) -> None:
    hosts = (f"host-{number % HOSTS}" for number in range(count))
    assignments = (Assignment(new_worker_id(), broker, BROKER_TIMEOUT, slots=slots, host=host) for host in hosts)
    workers = [Worker(assignment, scratch) for assignment in assignments]
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: [worker.stop() for worker in workers])
    await asyncio.gather(*(worker.run() for worker in workers))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(play(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(folder)))
