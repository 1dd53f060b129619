"""A worker as a whole process: its event loop and its signals."""

import asyncio
import os
import signal
import threading

import uvloop

from broker.console.options import ENV_PREFIX
from broker.workers.scratch import Scratch
from broker.workers.worker import Assignment, Worker


def run_worker(assignment: Assignment, scratch: Scratch, drain_timeout: float = 0) -> None:
    """Runs a worker to its end. SIGTERM drains it for up to `drain_timeout`, and Ctrl-C stops it."""
    for name in list(os.environ):
        if name.startswith(ENV_PREFIX) and name.endswith("TOKEN"):
            del os.environ[name]  # environments inherit ours, and the model's commands run in them

    async def main() -> None:
        worker = Worker(assignment, scratch.files)
        loop = asyncio.get_running_loop()

        def drain() -> None:
            worker.leave()
            loop.call_later(drain_timeout, worker.stop)

        if threading.current_thread() is threading.main_thread():
            loop.add_signal_handler(signal.SIGTERM, drain)
            loop.add_signal_handler(signal.SIGINT, worker.stop)
        await worker.run()

    uvloop.run(main())
