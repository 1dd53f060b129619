"""A run's plots: a bar for each contender's median, and a whisker from its lowest round to its highest."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.results import PEERS, WORKLOADS, Results, label
from bench.tables import number

_PEER, _OURS = "#9aa5b1", "#2f7d5b"

PLOTS = {
    "episodes": (
        ("ledger", "whole_cpu_ms", "Ledger, 32 at once: CPU an episode, ms"),
        ("ledger", "seconds", "Ledger, 32 at once: seconds"),
        ("workshop_at_once", "whole_cpu_ms", "Workshop, 32 at once: CPU an episode, ms"),
        ("workshop_at_once", "seconds", "Workshop, 32 at once: seconds"),
        ("workshop_in_turn", "whole_cpu_ms", "Workshop, alone: CPU an episode, ms"),
        ("workshop_in_turn", "p50_ms", "Workshop, alone: median episode, ms"),
        ("fork_start", "ready_cpu_ms", "An environment's start: CPU, ms"),
        ("fork_start", "ready_ms", "An environment's start: time, ms"),
    ),
    "overhead": (
        ("call_256", "cpu_ms", "A call, 256 at once: server CPU, ms"),
        ("call_alone", "p50_ms", "A call, alone: median latency, ms"),
        ("rollout_256", "cpu_ms", "A rollout, 256 at once: server CPU, ms"),
        ("rollout_alone", "cpu_ms", "A rollout, alone: server CPU, ms"),
        ("large_verify", "cpu_ms", "A 1 MB verify: server CPU, ms"),
        ("rollout_256", "peak_mb", "256 at once: peak memory, MB"),
    ),
    "scheduling": (
        ("grpo_long_turns", "seconds", "GRPO, 2 s turns: seconds (dashed: ideal)"),
        ("grpo_step", "seconds", "GRPO, 0.2 s turns: seconds"),
        ("two_jobs", "seconds", "Two uneven jobs: seconds"),
        ("four_workers", "seconds", "More workers: seconds"),
    ),
}


def draw(results: Results, folder: Path) -> None:
    for name, panels in PLOTS.items():
        rows = len(panels) // 2
        figure = Figure(figsize=(13, 2.2 * rows), layout="constrained")
        for axes, (workload, measure, title) in zip(figure.subplots(rows, 2).flat, panels, strict=True):
            axes.set_title(title, loc="left", fontsize=11)
            if workload in results.workloads:
                _bars(axes, results, workload, measure)
            else:
                axes.set_axis_off()
        figure.savefig(folder / f"{name}.png", dpi=110)


def _bars(axes, results: Results, workload: str, measure: str) -> None:
    contenders = list(results.workloads[workload])
    for place, contender in enumerate(contenders):
        rounds, median = results.rounds(workload, contender, measure), results.median(workload, contender, measure)
        whisker = [[median - min(rounds)], [max(rounds) - median]] if len(rounds) > 1 else None
        axes.barh(place, median, xerr=whisker, color=_PEER if contender in (*PEERS, "half_pools") else _OURS)
        axes.annotate(number(median), (max(rounds), place), xytext=(4, 0), textcoords="offset points", va="center")
    if "ideal_seconds" in WORKLOADS[workload]:
        axes.axvline(results.median(workload, "ours", "ideal_seconds"), color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(contenders)), map(label, contenders))
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
