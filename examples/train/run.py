"""One run, from starting the servers to the report."""

import logging
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from time import monotonic

import aiohttp
import torch
import transformers
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from broker.episodes import BrokerError
from examples.demo import console, ignore_stop_signals, keep_to_itself, step
from examples.train.faults import BROKER, WORKER, killing
from examples.train.game import BLIND_BEST
from examples.train.mask_check import check_masks
from examples.train.model import hash_of_weights, new_model
from examples.train.plot import draw
from examples.train.results import Faults, Result
from examples.train.servers import SLOTS, Servers
from examples.train.training import GROUP, Training
from examples.train.trl_facade import as_prompts
from examples.train.warm_up import warm_up


def run(seed: int, *, with_faults: bool) -> None:
    torch.set_num_threads(1)  # rounding depends on the number of threads, and the servers need a core
    transformers.logging.set_verbosity_error()
    logging.getLogger("trl").setLevel(logging.ERROR)  # it warns of every batch with a masked rollout
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="episode-broker-train-")))
        keep_to_itself(folder)
        with step(f"Starting a broker with {SLOTS} slots, and a facade"):
            servers = Servers(folder, stack, replay=with_faults)
        try:
            result = _train(servers, seed, with_faults)
        except* aiohttp.ClientError as errors:
            raise servers.facade.failure(f"failed a request: {errors.exceptions[0]}") from None
        with step("Cleaning up"):
            ignore_stop_signals()
            stack.close()
    _report(result)


def _train(servers: Servers, seed: int, with_faults: bool) -> Result:
    started = monotonic()
    with step("Exporting the rows"):
        rows = servers.export_rows()
    with step("Checking that TRL leaves a masked rollout out of the loss and the baseline"):
        check_masks(servers.url, rows[0])
    with step("Warming a new model up on a poor teacher's games"):
        model = new_model(seed)
        warm_up(model, seed)

    meanwhile = ", while workers and the broker are killed" if with_faults else ""
    console.print(f"Playing batches of {GROUP * len(rows)} rollouts{meanwhile}.")
    console.print(f"Watch the reward rise at {servers.page}")
    with _new_progress() as progress, killing(servers, seed) if with_faults else nullcontext() as kills:
        training = Training(model, servers.url, as_prompts(rows), seed, progress)
        before = training.measure("before")
        curve = training.learn()
        after = training.measure("after")

    faults = None
    if kills is not None:
        replayed = servers.count_replayed()
        faults = Faults(workers_killed=kills[WORKER], brokers_killed=kills[BROKER], episodes_replayed=replayed)
    return Result(
        seed=seed,
        before=before,
        after=after,
        curve=curve,
        rollouts=training.rollouts,
        failures=training.failures,
        weights=hash_of_weights(model),
        seconds=monotonic() - started,
        faults=faults,
    )


def _new_progress() -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, "reward {task.fields[reward]}", console=console)


def _report(result: Result) -> None:
    result.save()
    plot = result.path.with_suffix(".png")
    draw([result], plot)
    console.print(f"\nMean reward before: {result.before} (standard error)")
    console.print(f"Mean reward after:  {result.after}, a gain of {result.gain}")
    console.print(f"A policy that ignores the hints reaches {float(BLIND_BEST)} at best.")
    if result.faults:
        console.print(str(result.faults))
    console.print(f"{result.rollouts:,} rollouts, {len(result.failures):,} masked.")
    console.print(f"Hash of the weights: {result.weights}")
    console.print(f"Plot: {plot}", markup=False)
    if result.failures:
        raise BrokerError(f"some rollouts were masked. The first cause: {result.failures[0]}")
