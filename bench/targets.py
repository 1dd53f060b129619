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


def _ratio(top, bottom, figure="cpu_ms"):
    return lambda results, workload: results.median(workload, top, figure) / results.median(workload, bottom, figure)


def _best_peer_ratio(figure, contender="ours"):
    """The lower of the workshop's two peers, divided by ours."""
    ratios = [_ratio(peer, contender, figure) for peer in ("forwarder", "short_poll")]
    return lambda results, workload: min(ratio(results, workload) for ratio in ratios)


def _longer_restart(results, workload):
    return results.median(workload, "long_journal", "seconds") - results.median(workload, "empty_journal", "seconds")


# fmt: off
TARGETS = (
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
    Target("rollout_256", "CPU per rollout at 256: (c) ÷ ours", _ratio("forwarder", "ours"), "at least", 6),
    Target("rollout_256", "CPU per rollout at 256: (b) ÷ ours", _ratio("in_process", "ours"), "at least", 4),
    Target("rollout_256", "CPU per rollout at 256: exported ÷ ours", _ratio("exported", "ours"), "at most", 1.15),
    Target("release", "CPU per rollout at 256: ours ÷ the latest release", _ratio("ours", "released"), "at most", 1.15),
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
    Target("restart", "Seconds that 100,000 finished episodes add to a restart", _longer_restart, "under", 3),
    Target("busy_slots", "Slots busy while a queue exists, %", _median("ours", "busy_percent"), "at least", 97),
    Target("grpo_long_turns", "GRPO step of 2 s turns past its ideal, %: ours",
           _median("ours", "late_percent"), "at most", 5),
    Target("grpo_long_turns", "The same: (c) with a semaphore", _median("semaphore", "late_percent")),
    Target("grpo_long_turns", "The same: (c) with a semaphore and an early seed",
           _median("early_seed", "late_percent")),
    Target("grpo_step", "GRPO step of 0.2 s turns past its ideal, %: ours",
           _median("ours", "late_percent"), "at most", 5),
    Target("two_jobs", "Time for two jobs: half pools ÷ one pool", _ratio("half_pools", "one_pool", "seconds")),
    Target("four_workers", "Time: one worker ÷ four", _ratio("one_worker", "four_workers", "seconds"), "at least", 3.6),
    Target("saturation_call", "Connections held by one broker",
           _median("many_connections", "tcp_connections"), "at least", 320),
    Target("saturation_call", "The broker's CPU per call there, ms", _median("many_connections", "broker_cpu_ms")),
)
# fmt: on
