"""`episode-broker worker`."""

import argparse
import socket

from broker.client.options import DialOptions
from broker.console.logs import start_logging
from broker.console.options import File, LogOptions, Positive, Seconds, option, read_options
from broker.settings import DRAIN_TIMEOUT, state_home
from broker.workers.scratch import new_worker_id, self_cleaning


class WorkerOptions(LogOptions, DialOptions):
    bundle: str = option("", "NAME", "the bundle to play (default: the broker's only one)")
    slots: Positive | None = option(None, "N", "episodes at once (default: as for the broker's own workers)")
    state_dir: File | None = option(None, "DIR", "where sandboxes go (default: $XDG_STATE_HOME/episode-broker)")
    drain_timeout: Seconds = option(DRAIN_TIMEOUT, "S", "how long open episodes get after SIGTERM")


def run(arguments: argparse.Namespace) -> None:
    # Here, so that the other commands start without them.
    from broker.workers.process import run_worker
    from broker.workers.worker import Assignment

    options = read_options(WorkerOptions, arguments)
    start_logging(options)
    assignment = Assignment(
        new_worker_id(),
        options.broker,
        options.broker_timeout,
        options.credentials("WORKER_TOKEN"),
        options.bundle,
        arguments.source,
        options.slots or 0,
    )
    # By host, since a cluster's home folders are often shared.
    root = (options.state_dir or state_home()) / f"workers-on-{socket.gethostname()}"
    with self_cleaning(root, assignment.id) as scratch:
        run_worker(assignment, scratch, options.drain_timeout)
