"""Prepares this process for a source's code, and runs a worker in it."""

import asyncio
import os
import sys

from broker.console.options import ENV_PREFIX
from broker.episodes import BrokerError
from broker.sources.python.forked_children import watch_for_forks
from broker.workers.process.leaks import LeakWatch
from broker.workers.process.loop import WorkerLoop
from broker.workers.process.signals import StopSignals, clear_inherited_signals
from broker.workers.process.stdio import safe_streams
from broker.workers.scratch import Scratch
from broker.workers.worker import Assignment, Worker

_WATCH_INTERVAL = 0.25


def run_worker(assignment: Assignment, scratch: Scratch, drain_timeout: float = 0) -> str | None:
    """Runs a worker to its end, in the main thread. SIGTERM drains it for up to `drain_timeout`, and Ctrl-C stops it.

    Returns its bundle if it should be started again, because it is worn out or its version is over. Threads may be
    left, so end the process without joining them.
    """
    if sys.flags.hash_randomization:
        raise BrokerError("this Python ignores the hash seed that workers share. Run it without -E, -I or -R.")
    _hide_tokens()
    _hide_main_module()
    disable_grpc_fork_hooks()
    watch_for_forks()
    clear_inherited_signals()
    with safe_streams():
        loop = WorkerLoop()
        return loop.run(_work(loop, assignment, scratch, drain_timeout))


def disable_grpc_fork_hooks() -> None:
    """Call before gRPC's first use. The hooks start gRPC's threads again in each child, which often crashes it."""
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


async def _work(loop: WorkerLoop, assignment: Assignment, scratch: Scratch, drain_timeout: float) -> str | None:
    worker = Worker(assignment, scratch.files)

    def drain() -> None:
        worker.leave()
        loop.call_later(drain_timeout, worker.stop)

    async def watch() -> None:
        await worker.opened.wait()
        signals.install()  # again, since some libraries take these signals as they are imported
        leaks = LeakWatch(loop, assignment.max_memory_growth)
        while True:
            await asyncio.sleep(_WATCH_INTERVAL)
            cause = leaks.cause(worker.episodes, follows_host=worker.follows_host)
            if cause:
                worker.wear_out(cause)

    signals = StopSignals(drain, worker.stop)
    signals.install()
    watching = asyncio.create_task(watch())
    try:
        await worker.run()
    finally:
        watching.cancel()
    if not (worker.is_worn_out or worker.is_outdated):
        return None
    signals.uninstall()
    return None if signals.has_heard else worker.bundle


def _hide_tokens() -> None:
    """Environments inherit our variables, and the model's commands run in them."""
    for name in list(os.environ):
        if name.startswith(ENV_PREFIX) and name.endswith("TOKEN"):
            del os.environ[name]


def _hide_main_module() -> None:
    """A child that `multiprocessing` spawns would import it first, on the time that a grader gives the child."""
    main = sys.modules["__main__"]
    main.__spec__ = None
    vars(main).pop("__file__", None)
