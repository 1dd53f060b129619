"""The figures that a user chooses by, in plain words. docs/benchmarks.md shows each with its spread."""

from typing import NamedTuple

from bench.results import Results
from bench.tables import markdown, number
from bench.targets import TARGETS


class Pair(NamedTuple):
    """One figure of two contenders in one workload."""

    subject: str
    measure: str
    workload: str
    figure: str
    unit: str
    first: str
    second: str

    def medians(self, results: Results) -> list[float]:
        return [results.median(self.workload, contender, self.figure) for contender in (self.first, self.second)]

    def row(self, results: Results) -> list[str]:
        return [self.subject, self.measure, *(f"{number(median)} {self.unit}" for median in self.medians(results))]


# fmt: off
_CHOICES = (
    Pair("The fast lane, against `--episode-api`", "CPU for a workshop episode",
         "workshop_at_once", "whole_cpu_ms", "ms", "ours", "episode_api"),
    Pair("`--sandbox fork`, against a new interpreter", "Time to start the ledger's server",
         "fork_start", "ready_ms", "ms", "fork", "interpreter"),
    Pair("`--sandbox fork`, against a new interpreter", "Memory for that server",
         "fork_start", "episode_mb", "MB", "fork", "interpreter"),
    Pair("`--replay`", "CPU for an empty rollout",
         "journal", "cpu_ms", "ms", "replay", "ours"),
    Pair("The journal, against `--no-journal`", "CPU for an empty rollout",
         "journal", "cpu_ms", "ms", "ours", "no_journal"),
    Pair("Transcripts, against `--no-transcripts`", "CPU for a rollout with 16 KB of outputs",
         "transcripts", "cpu_ms", "ms", "ours", "no_transcripts"),
    Pair("Warm episodes", "Time from a workshop seed to its first answer",
         "workshop_warm", "first_call_ms", "ms", "warm", "cold"),
    Pair("One pool, against half of it for each job", "Time until a large and a small job end",
         "two_jobs", "seconds", "s", "one_pool", "half_pools"),
)

_FORWARDER = "Gym to OpenEnv"
_IN_PROCESS = "Gym, in process"
_COMPARISONS = (
    Pair(_FORWARDER, "CPU for a workshop episode, 32 at once",
         "workshop_at_once", "whole_cpu_ms", "ms", "ours", "forwarder"),
    Pair(f"{_FORWARDER}, tuned", "CPU for a workshop episode, one at a time",
         "workshop_in_turn", "whole_cpu_ms", "ms", "ours", "short_poll"),
    Pair(f"{_FORWARDER}, tuned", "Time for 32 workshop episodes at once",
         "workshop_at_once", "seconds", "s", "ours", "short_poll"),
    Pair(_FORWARDER, "CPU for an empty rollout, 256 at once",
         "rollout_256", "cpu_ms", "ms", "ours", "forwarder"),
    Pair(_IN_PROCESS, "CPU for an empty rollout, 256 at once",
         "rollout_256", "cpu_ms", "ms", "ours", "in_process"),
    Pair(_IN_PROCESS, "CPU for an empty rollout, one at a time",
         "rollout_alone", "cpu_ms", "ms", "ours", "in_process"),
    Pair(_IN_PROCESS, "CPU for a verify with a 1 MB transcript",
         "large_verify", "cpu_ms", "ms", "ours", "in_process"),
    Pair(f"{_FORWARDER}, tuned", "Time for 256 rollouts on 64 slots, with model turns of 2 s",
         "grpo_long_turns", "seconds", "s", "ours", "early_seed"),
)

_MISSES = {
    "Workshop, CPU at 32 at once: the cheaper (c) ÷ ours (the goal is 5)":
        "With 32 workshop episodes at once, Gym to OpenEnv takes {} times our CPU.",
    "Workshop, CPU one at a time: the cheaper (c) ÷ ours (the goal is 5)":
        "With one workshop episode at a time, Gym to OpenEnv takes {} times our CPU.",
    "CPU per rollout at 256: ours ÷ the latest release":
        "An empty rollout takes {} times the CPU that it took in the latest release.",
    "Median latency of a lone call: ours ÷ (c)":
        "On an idle broker, a call takes {} times as long as through Gym to OpenEnv.",
    "CPU per 1 MB verify: (b) ÷ ours":
        "For a verify with a 1 MB transcript, Gym in process takes {} times our CPU.",
    "MB per 1,000 of 16,384 open episodes, a connection each":
        "1,000 open episodes take {} MB in the facade and the broker, when each has an HTTP connection of its own.",
    "CPU per rollout: journal ÷ none":
        "With the journal, an empty rollout takes {} times the CPU that it takes without.",
    "Time: one worker ÷ four":
        "Four workers end a batch {} times sooner than one.",
}
"""By a target's name, for those that are near their bounds. Any other miss is shown under its name."""
# fmt: on


def choices(results: Results) -> str:
    return markdown(["Choice", "Measured", "With it", "Without"], [pair.row(results) for pair in _CHOICES])


def comparisons(results: Results) -> str:
    rows = []
    for pair in _COMPARISONS:
        ours, theirs = pair.medians(results)
        rows.append([*pair.row(results), f"{theirs / ours:.1f} times ours"])
    return markdown(["Alternative", "Measured", "Ours", "Theirs", "Theirs is"], rows)


def misses(results: Results) -> str:
    bounded = [target for target in TARGETS if target.relation]
    missed = []
    for target in bounded:
        found = target.figure(results, target.workload)
        if not target.is_met(found):
            shown = number(found)
            sentence = _MISSES[target.what].format(shown) if target.what in _MISSES else f"{target.what}: {shown}."
            missed.append(f"- {sentence} The target is {target.relation} {target.bound}.")
    if not missed:
        return f"All {len(bounded)} targets were met."
    return "\n".join([f"Of {len(bounded)} targets, the run missed {len(missed)}:", "", *missed])
