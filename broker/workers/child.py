"""The process that `LocalLauncher` starts."""

import contextlib
import logging
import os
import pickle
import sys
from dataclasses import replace

from broker.console.hash_seed import run_again_if_unseeded


def main() -> None:
    run_again_if_unseeded()
    # Here, so that they are imported only once.
    from broker.console.logs import start_logging
    from broker.episodes import BrokerError
    from broker.workers.run import run_worker

    try:
        assignment, scratch, logs = pickle.load(sys.stdin.buffer)
    except EOFError:  # the broker was killed as it started this process
        return
    scratch = replace(scratch, folder=scratch.folder.absolute())  # the source may change the working directory
    start_logging(logs)
    try:
        with contextlib.suppress(BrokerError):  # the broker reports it, if there still is one
            run_worker(assignment, scratch)
    except BaseException:
        logging.getLogger("broker").exception("the worker crashed", extra={"worker": assignment.id})
        os._exit(1)
    finally:
        scratch.reap()
    os._exit(0)  # a source's stray thread must not keep the process alive


if __name__ == "__main__":
    main()
