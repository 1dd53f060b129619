"""`episode-broker worker`. Nothing else replaces one that is worn out or outdated, so it runs again in its process."""

import argparse
import logging
import os
import socket
import sys
from typing import NoReturn

from broker.client.options import DialOptions
from broker.console.logs import start_logging
from broker.console.options import File, LogOptions, Positive, Seconds, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.settings import DRAIN_TIMEOUT, WearOptions, state_home
from broker.workers import stand_ins
from broker.workers.scratch import new_worker_id, self_cleaning

log = logging.getLogger(__name__)


class WorkerOptions(WearOptions, LogOptions, DialOptions):
    bundle: str = option("", "NAME", "the bundle to play (default: the broker's only one)")
    slots: Positive | None = option(None, "N", "episodes at once (default: as for the broker's own workers)")
    state_dir: File | None = option(None, "DIR", "where sandboxes go (default: $XDG_STATE_HOME/episode-broker)")
    drain_timeout: Seconds = option(DRAIN_TIMEOUT, "S", "how long open episodes get after SIGTERM")


def run(arguments: argparse.Namespace) -> NoReturn:
    # Here, so that the other commands start without them.
    from broker.workers.process import run_worker
    from broker.workers.worker import Assignment

    options = read_options(WorkerOptions, arguments)
    start_logging(options)
    stands_in_for, version = stand_ins.own_role()
    if stands_in_for:
        stand_ins.drain_after(stands_in_for)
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
        stands_in_for=stands_in_for,
        start_stand_in=None if stands_in_for else stand_ins.StandIns().start,
    )
    # By host, since a cluster's home folders are often shared.
    root = (options.state_dir or state_home()) / f"workers-on-{socket.gethostname()}"
    environment = dict(os.environ)
    folder = os.getcwd()
    status = 1
    try:
        with self_cleaning(root.absolute(), assignment.id) as scratch:
            bundle = run_worker(assignment, scratch, options.drain_timeout)
        if bundle is not None:
            os.chdir(folder)
            os.execve(sys.executable, stand_ins.command_for(bundle), environment)
        status = 0
    except BrokerError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
    except Exception:
        log.exception("the worker crashed", extra={"worker": assignment.id})
    finally:
        stand_ins.drain_all()
        os._exit(status)  # a source's stuck thread must not keep the process alive
