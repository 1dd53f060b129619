"""`episode-broker worker`."""

import argparse
import logging
import os
import socket
import sys
from typing import NoReturn

from broker.client.options import DialOptions
from broker.console.hash_seed import run_again_if_unseeded
from broker.console.logs import start_logging
from broker.console.options import File, LogOptions, Positive, Seconds, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.settings.options import DRAIN_TIMEOUT, LeakOptions, state_home
from broker.workers import hand_started
from broker.workers.scratch import new_worker_id, self_cleaning

log = logging.getLogger(__name__)


class WorkerOptions(LeakOptions, LogOptions, DialOptions):
    bundle: str = option("", "NAME", "the bundle to play (default: the broker's only one)")
    slots: Positive | None = option(None, "N", "episodes at once (default: as for the broker's own workers)")
    state_dir: File | None = option(None, "DIR", "where sandboxes go (default: $XDG_STATE_HOME/episode-broker)")
    drain_timeout: Seconds = option(DRAIN_TIMEOUT, "S", "how long open episodes get after SIGTERM")


def run(arguments: argparse.Namespace) -> NoReturn:
    run_again_if_unseeded()
    # Here, so that the other commands start without them.
    from broker.workers.run import run_worker
    from broker.workers.worker import Assignment

    options = read_options(WorkerOptions, arguments)
    start_logging(options)
    parent, version = hand_started.parent_and_version()
    if parent:
        hand_started.drain_after(parent)
    command = hand_started.OwnCommand()
    assignment = Assignment(
        new_worker_id(),
        options.broker,
        options.broker_timeout,
        options.credentials("WORKER_TOKEN"),
        options.bundle,
        arguments.source,
        options.slots or 0,
        max_memory_growth=options.max_memory_growth,
        version=version,
        parent=parent,
        start_temporary=None if parent else command.start_temporary,
    )
    # By host, since a cluster's home folders are often shared.
    root = (options.state_dir or state_home()) / f"workers-on-{socket.gethostname()}"
    status = 1
    try:
        with self_cleaning(root.absolute(), assignment.id) as scratch:
            bundle = run_worker(assignment, scratch, options.drain_timeout)
        if bundle is not None:
            command.start_again(bundle)
        status = 0
    except BrokerError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
    except Exception:
        log.exception("the worker crashed", extra={"worker": assignment.id})
    finally:
        hand_started.drain_temporary_workers()
        os._exit(status)  # a source's stuck thread must not keep the process alive
