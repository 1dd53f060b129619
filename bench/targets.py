"""The targets. Each is worked out from the medians of one workload, whose contenders ran interleaved."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from bench.results import Results

_HOLDS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge}


class Target(NamedTuple):
    workload: str
    what: str
    figure: Callable[[Results, str], float]
    relation: str = ""
    """Empty for a figure that is only reported."""
    bound: float = 0

    def is_met(self, found: float) -> bool:
        return _HOLDS[self.relation](found, self.bound)


def _median(contender, figure):
    return lambda results, workload: results.median(workload, contender, figure)


def _highest(contender, figure):
    return lambda results, workload: max(results.rounds(workload, contender, figure))


def _ratio(top, bottom, figure="cpu_ms"):
    return lambda results, workload: results.median(workload, top, figure) / results.median(workload, bottom, figure)


def _best_peer_ratio(figure, contender="ours"):
    """The lower of the two forms of (c), divided by ours."""
    ratios = [_ratio(peer, contender, figure) for peer in ("forwarder", "short_poll")]
    return lambda results, workload: min(ratio(results, workload) for ratio in ratios)


def _longer_restart(results, workload):
    return results.median(workload, "long_journal", "seconds") - results.median(workload, "empty_journal", "seconds")


# fmt: off
TARGETS = (
    Target("ledger", "Ledger, CPU at 32 at once: the cheaper (c) ÷ ours (the goal is 10)",
           _best_peer_ratio("whole_cpu_ms", "fork"), "at least", 8),
    Target("ledger", "Ledger, time for 32 at once: the quicker (c) ÷ ours", _best_peer_ratio("seconds", "fork")),
    Target("workshop_at_once", "Workshop, CPU at 32 at once: the cheaper (c) ÷ ours (the goal is 5)",
           _best_peer_ratio("whole_cpu_ms"), "at least", 4),
    Target("workshop_at_once", "The same, with --episode-api", _best_peer_ratio("whole_cpu_ms", "episode_api")),
    Target("workshop_in_turn", "Workshop, CPU one at a time: the cheaper (c) ÷ ours (the goal is 5)",
           _best_peer_ratio("whole_cpu_ms"), "at least", 4),
    Target("workshop_at_once", "Workshop, time for 32 at once: (c) with a short poll ÷ ours",
           _ratio("short_poll", "ours", "seconds"), "at least", 3),
    Target("workshop_at_once", "Workshop, time for 32 at once: ours ÷ (c)",
           _ratio("ours", "forwarder", "seconds"), "at most", 1),
    Target("workshop_at_once", "The same, with --workers 1", _ratio("single_worker", "forwarder", "seconds")),
    Target("workshop_in_turn", "Workshop, time one at a time: ours ÷ (c)",
           _ratio("ours", "forwarder", "seconds"), "at most", 0.5),
    Target("workshop_in_turn", "The same, against a short poll", _ratio("ours", "short_poll", "seconds")),
    Target("workshop_warm", "Workshop's first call: cold ÷ warm",
           _ratio("cold", "warm", "first_call_ms"), "at least", 10),
    Target("fork_start", "Time until an environment is ready: a new interpreter ÷ a fork",
           _ratio("interpreter", "fork", "ready_ms"), "at least", 8),
    Target("fork_start", "CPU until then: a new interpreter ÷ a fork",
           _ratio("interpreter", "fork", "ready_cpu_ms"), "at least", 8),
    Target("fork_open", "Forked episodes open at once", _median("fork", "open_at_once"), "at least", 512),
    Target("container_start", "CPU to start and end a container: rootless Podman ÷ ours",
           _ratio("podman", "no_network", "whole_cpu_ms"), "at least", 10),
    Target("container_start", "The same, for the whole machine", _ratio("podman", "no_network", "machine_cpu_ms")),
    Target("container_start", "The same, where ours alone may call out", _ratio("podman", "container", "whole_cpu_ms")),
    Target("container_idle", "Idle containers open at once", _median("container", "open_at_once"), "at least", 1000),
    Target("container_idle", "MB for each of them", _median("container", "episode_mb"), "at most", 3),
    Target("terminal_unscored", "CPU for eight commands: Podman with an exec for each ÷ ours",
           _ratio("podman_exec", "ours", "whole_cpu_ms"), "at least", 15),
    Target("terminal_unscored", "The same: Podman with one kept shell ÷ ours",
           _ratio("podman_shell", "ours", "whole_cpu_ms"), "at least", 4),
    Target("terminal_unscored", "The same, with ours playing one at a time",
           _ratio("podman_shell", "ours_alone", "whole_cpu_ms")),
    Target("terminal_tested", "With a run of pytest too: Podman with an exec for each ÷ ours",
           _ratio("podman_exec", "ours", "whole_cpu_ms")),
    Target("terminal_tested", "The same: Podman with one kept shell ÷ ours",
           _ratio("podman_shell", "ours", "whole_cpu_ms")),
    Target("rollout_256", "CPU per rollout at 256: (c) ÷ ours", _ratio("forwarder", "ours"), "at least", 6),
    Target("rollout_256", "CPU per rollout at 256: (b) ÷ ours", _ratio("in_process", "ours"), "at least", 4),
    Target("rollout_256", "CPU per rollout at 256: exported ÷ ours", _ratio("exported", "ours"), "at most", 1.15),
    Target("release", "CPU per rollout at 256: ours ÷ the latest release", _ratio("ours", "released"), "at most", 1.15),
    Target("rollout_alone", "CPU for one rollout at a time: ours ÷ (b)", _ratio("ours", "in_process"), "at most", 1),
    Target("call_256", "CPU per call at 256: ours ÷ (a)", _ratio("ours", "bare"), "at most", 2),
    Target("call_alone", "Median latency of a lone call: ours ÷ (c)",
           _ratio("ours", "forwarder", "p50_ms"), "at most", 1),
    Target("large_verify", "CPU per 1 MB verify: (b) ÷ ours", _ratio("in_process", "ours"), "at least", 5),
    Target("open_episodes", "MB per 1,000 of 16,384 open episodes, a connection each",
           _median("ours", "mb_per_1000"), "at most", 10),
    Target("open_episodes", "The same, over Gym's default of 1,024 connections",
           _median("pooled", "mb_per_1000"), "at most", 10),
    Target("rollout_4096", "CPU per rollout: at 4,096 ÷ at 256", _ratio("ours", "ours_at_256"), "at most", 1.25),
    Target("journal", "CPU per rollout: journal ÷ none", _ratio("ours", "no_journal"), "at most", 1.2),
    Target("journal", "CPU per rollout: --replay ÷ no journal", _ratio("replay", "no_journal")),
    Target("transcripts", "CPU per rollout of 2 KB outputs: transcripts ÷ none",
           _ratio("ours", "no_transcripts"), "at most", 1.1),
    Target("tasks_query", "Median latency: during `tasks` over 1,000,000 episodes ÷ otherwise",
           _ratio("during_tasks", "no_query", "p50_ms"), "at most", 1.25),
    Target("tasks_query", "The same, at the 99th percentile",
           _ratio("during_tasks", "no_query", "p99_ms"), "at most", 2),
    Target("tasks_query", "Seconds for the chart of 1,000,000 episodes, under load",
           _median("during_chart", "seconds"), "at most", 2),
    Target("tasks_query", "Median latency: meanwhile ÷ otherwise",
           _ratio("during_chart", "no_query", "p50_ms"), "at most", 1.25),
    Target("tasks_query", "Seconds for a page of their 10,000 tasks, under load",
           _median("during_page", "seconds"), "at most", 2),
    Target("tasks_query", "Median latency: during that ÷ otherwise",
           _ratio("during_page", "no_query", "p50_ms"), "at most", 1.25),
    Target("restart", "Seconds that 100,000 finished episodes add to a restart", _longer_restart, "under", 3),
    Target("busy_slots", "Slots busy while a queue exists, %", _median("ours", "busy_percent"), "at least", 97),
    Target("grpo_long_turns", "GRPO step of 2 s turns past its ideal, %: ours",
           _median("ours", "late_percent"), "at most", 5),
    Target("grpo_long_turns", "The same: (c) with a semaphore", _median("semaphore", "late_percent")),
    Target("grpo_long_turns", "The same: (c) with a semaphore and an early seed",
           _median("early_seed", "late_percent")),
    Target("grpo_step", "GRPO step of 0.2 s turns past its ideal, %: ours",
           _median("ours", "late_percent"), "at most", 5),
    Target("sized_step", "A step of 1,024 ledger rollouts: no settings ÷ tuned by hand",
           _ratio("no_settings", "capacity_1024", "seconds"), "at most", 1.25),
    Target("large_episodes", "The most MB in use, with episodes of 200 MiB and an allowance of 4 GiB",
           _highest("no_settings", "peak_mb"), "under", 4000),
    Target("two_jobs", "Time for two jobs: half pools ÷ one pool", _ratio("half_pools", "one_pool", "seconds")),
    Target("four_workers", "Time: one worker ÷ four", _ratio("one_worker", "four_workers", "seconds"), "at least", 3.6),
    Target("saturation_call", "Connections held by one broker",
           _median("many_connections", "tcp_connections"), "at least", 320),
    Target("saturation_call", "The broker's CPU per call there, ms", _median("many_connections", "broker_cpu_ms")),
    Target("saturation_rollout", "Rollouts a second for each core of the broker's there",
           _median("many_connections", "ceiling_per_second"), "at least", 1000),
    Target("saturation_rollout", "The same, with one link for each host", _median("host_links", "ceiling_per_second")),
    Target("saturation_rollout", "The same, with 4,096 players", _median("busy_connections", "ceiling_per_second")),
)
# fmt: on
