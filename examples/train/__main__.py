"""Trains a toy model with TRL's GRPO through a facade and a broker. The exit status is 1 if any rollout is masked."""

import argparse
import asyncio
import os
import signal

from broker.console.process import run_command
from examples.demo import STOP_SIGNALS, step, stop


def train(seed: int, *, with_faults: bool) -> None:
    # TRL reports each new trainer to Hugging Face unless these are set before it is imported.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TRL_EXPERIMENTAL_SILENCE="1")
    with step("Loading torch and TRL"):
        from examples.train.run import run
    run(seed, with_faults=with_faults)


def stop_between_tasks(*_: object) -> None:
    """An interrupt that is raised inside a rollout's task would print a traceback."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        stop()
    else:
        loop.call_soon_threadsafe(stop)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.train", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="fixes the whole run (default: %(default)s)")
    parser.add_argument("--faults", type=int, choices=(0, 1), help="1 kills workers and the broker meanwhile")
    arguments = parser.parse_args()
    if not 0 <= arguments.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    for number in STOP_SIGNALS:
        signal.signal(number, stop_between_tasks)
    run_command(lambda: train(arguments.seed, with_faults=bool(arguments.faults)))


if __name__ == "__main__":
    main()
