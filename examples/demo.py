"""The main job on one machine: the real NeMo Gym plays the workshop through the facade and a broker.

Only the model is scripted. The exit status is 1 if any rollout is masked.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from broker.client import private_broker
from broker.console.options import ENV_PREFIX
from broker.console.process import run_command
from broker.console.text import printable
from broker.episodes import BrokerError
from examples.real_gym import QUIET, read_rows, running_gym
from examples.scripted_model import scripted_model
from examples.stock import WORKSHOP

SERVER = "resources_servers/workshop"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

console = Console(highlight=False, soft_wrap=True)


@contextmanager
def step(what: str) -> Iterator[None]:
    console.print(f"{what} ...", end=" ")
    started = monotonic()
    try:
        yield
    finally:
        console.print(f"[dim]{monotonic() - started:.0f} s")


def demo(tasks: int | None) -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="episode-broker-demo-")))
        keep_to_itself(root)
        with step("Starting a broker for examples/workshop"):
            broker = stack.enter_context(private_broker(str(WORKSHOP), "--reward=value", "--log-level=warning"))
        with step("Exporting a resources server and its rows"):
            export(broker, root)
        with step("Starting NeMo Gym with a scripted model (gym env start)"):
            model = stack.enter_context(scripted_model())
            configs = [f"{SERVER}/configs/workshop.yaml"]
            gym = stack.enter_context(running_gym(root, configs, model, prebuilt=[SERVER]))

        rows = read_rows(root / SERVER / "data/all.jsonl")[:tasks]
        console.print(f"Collecting {len(rows)} rollouts (gym eval run). Watch: episode-broker status --broker {broker}")
        with Progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=console) as bar:
            done = bar.add_task("", total=len(rows))
            agent = rows[0]["agent_ref"]["name"]
            rollouts = gym.collect(rows, "--agent", agent, progress=lambda n: bar.update(done, completed=n)).rollouts
        with step("Cleaning up"):
            ignore_stop_signals()
            stack.close()
    report(rollouts)


def keep_to_itself(root: Path) -> None:
    """Nothing of the user's own brokers or AgentEnv is read or written."""
    for name in [name for name in os.environ if name.startswith((ENV_PREFIX, "AGENT_ENV_"))]:
        del os.environ[name]
    # AgentEnv's local teardown runs `docker` even when nothing used it.
    os.environ.update(QUIET, XDG_STATE_HOME=str(root / "state"), DOCKER_HOST=f"unix://{root}/none.sock")


def export(broker: str, root: Path) -> None:
    command = [Path(sys.executable).with_name("gym-facade"), "export", "workshop", root, "--broker", broker]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        raise BrokerError("the export failed. Its own error is above.")


def report(rollouts: list[dict]) -> None:
    table = Table("Task", "Tool calls", "Reward", "")
    for rollout in rollouts:
        calls = sum(item["type"] == "function_call" for item in rollout["response"]["output"])
        if rollout["mask_sample"]:
            outcome = "masked", Text(printable(rollout["failure_reason"]), "red")
        else:
            outcome = f"{rollout['reward']:.3f}", Text("#" * round(20 * rollout["reward"]), "green")
        table.add_row(Text(rollout["task_id"]), str(calls), *outcome)
    console.print(table)
    rewards = [rollout["reward"] for rollout in rollouts if not rollout["mask_sample"]]
    mean = f", mean reward {fmean(rewards):.3f}" if rewards else ""
    console.print(f"{len(rewards)} scored, {len(rollouts) - len(rewards)} masked{mean}.")
    if len(rewards) < len(rollouts):
        raise BrokerError("some rollouts were masked. The table gives the reasons.")


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def stop(*_: object) -> None:
    ignore_stop_signals()  # a second Ctrl-C would cut the cleaning short
    os.write(sys.stderr.fileno(), b"\nStopping, and cleaning up ...\n")
    raise KeyboardInterrupt


def run_until_stopped(command: Callable[[], None]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    run_command(command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, metavar="N", help="play only the first N tasks")
    tasks = parser.parse_args().tasks
    if tasks is not None and tasks < 1:
        parser.error("--tasks must be at least 1")
    run_until_stopped(lambda: demo(tasks))


if __name__ == "__main__":
    main()
