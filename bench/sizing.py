"""The sizing guide: a run's unit costs, multiplied out. README.md states the assumptions."""

import math
from functools import partial

from bench.results import Results
from bench.tables import markdown, number

ROLLOUT_SECONDS = 60
"""How long a rollout holds its slot. Nearly all of it is the model's."""
FLEETS = ((1, 64), (4, 1024), (16, 4096), (32, 16384))
"""GPU nodes, and episodes in play across them."""


def guide(results: Results) -> str:
    return "\n\n".join([_fleets(results), _saturation(results)])


def _fleets(results: Results) -> str:
    # A real fleet's requests are spread over many streams and far apart on each, so few are batched.
    lone, opened = partial(results.median, "rollout_alone", "ours"), partial(results.median, "open_episodes", "ours")
    facade_ms = lone("facade_cpu_ms") + results.median("large_verify", "ours", "facade_cpu_ms")
    broker_ms = results.median("saturation_rollout", "many_connections", "broker_cpu_ms")
    workshop_ms = results.median("workshop_at_once", "ours", "whole_cpu_ms")
    episode_mb = results.median("workshop_warm", "warm", "episode_mb")
    ledger = partial(results.median, "fork_open", "fork")

    def memory(part, episodes):
        return opened(f"{part}_idle_mb") + opened(f"{part}_mb_per_1000") * episodes / 1000

    rows = []
    for nodes, episodes in FLEETS:
        rate = episodes / ROLLOUT_SECONDS
        rows.append(
            [
                number(nodes),
                number(episodes),
                f"{rate:.0f}",
                f"{rate / nodes * facade_ms / 1000:.2f} cores, {memory('facade', episodes / nodes):.0f} MB",
                f"{rate * broker_ms / 1000:.2f} cores, {memory('broker', episodes):.0f} MB",
                f"{_cores(math.ceil(rate * workshop_ms / 1000))}, {math.ceil(episodes * episode_mb / 1000):,} GB",
            ]
        )
    headings = ["GPU nodes", "Episodes in play", "Rollouts a second", "Each facade", "The broker", "Workshop's workers"]
    costs = (
        f"A rollout is taken to hold its slot for {ROLLOUT_SECONDS} s, and to cost {number(facade_ms)} ms of CPU in "
        f"the facade and {number(broker_ms)} ms in the broker. A workshop episode costs {number(workshop_ms)} ms "
        f"of CPU and {number(episode_mb)} MB on its worker's host. A ledger episode under `--sandbox fork` costs "
        f"{number(ledger('whole_cpu_ms'))} ms and {number(ledger('episode_mb'))} MB, with "
        f"{number(ledger('open_at_once'))} open at once."
    )
    return f"{markdown(headings, rows)}\n\n{costs}"


def _cores(count: int) -> str:
    return "1 core" if count == 1 else f"{count:,} cores"


def _saturation(results: Results) -> str:
    def ceiling(unit, fleet):
        return float(f"{results.median(f'saturation_{unit}', fleet, 'ceiling_per_second'):.2g}")

    crowded = ceiling("rollout", "many_connections")
    return (
        f"**One broker fills a core at about {number(ceiling('call', 'many_connections'))} calls or {number(crowded)} "
        f"rollouts a second** over 64 client and 256 worker connections, which is {number(crowded * ROLLOUT_SECONDS)} "
        f"such episodes in play. With one client and one worker, which send many requests at a time, it is "
        f"about {number(ceiling('call', 'few_connections'))} calls or {number(ceiling('rollout', 'few_connections'))} "
        "rollouts a second."
    )
