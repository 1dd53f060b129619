"""A run's figures as Markdown, aligned so that a terminal shows them too."""

import math
from collections.abc import Sequence

from bench.results import WORKLOADS, NotRun, Results, label
from bench.targets import TARGETS

HEADINGS = {
    "cpu_ms": "Server CPU, ms",
    "facade_cpu_ms": "Facade, ms",
    "broker_cpu_ms": "Broker CPU, ms",
    "worker_cpu_ms": "Worker, ms",
    "whole_cpu_ms": "CPU with environments, ms",
    "machine_cpu_ms": "Whole machine, ms",
    "ready_ms": "Time to ready, ms",
    "ready_cpu_ms": "CPU to ready, ms",
    "open_at_once": "Open at once",
    "load_cpu_ms": "Load generator, ms",
    "per_second": "Per second",
    "ceiling_per_second": "Per second of one core",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "peak_mb": "Peak MB",
    "broker_peak_mb": "Broker's peak MB",
    "facade_mb_per_1000": "Facade, MB per 1,000",
    "broker_mb_per_1000": "Broker, MB per 1,000",
    "worker_mb_per_1000": "Worker, MB per 1,000",
    "count": "Episodes",
    "seconds": "Seconds",
    "ideal_seconds": "Ideal, s",
    "large_job_seconds": "Large job, s",
    "small_job_seconds": "Small job, s",
    "late_percent": "Past ideal, %",
    "busy_percent": "Slots busy, %",
    "episode_ms": "Mean episode, ms",
    "episode_mb": "MB per episode",
    "first_call_ms": "Seed to first answer, ms",
    "journal_mb": "Journal, MB",
    "tcp_connections": "TCP connections",
}


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    if value == int(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figures(results: Results, workload: str) -> str:
    if workload not in results.workloads:
        raise NotRun(workload)
    names, rows = WORKLOADS[workload], []
    for contender, rounds in results.workloads[workload].items():
        cells = [_cell(results, workload, contender, name) if name in rounds[0] else "" for name in names]
        rows.append([label(contender), *cells, str(len(rounds))])
    return markdown(["", *(HEADINGS[name] for name in names), "Rounds"], rows)


def _cell(results: Results, workload: str, contender: str, figure: str) -> str:
    rounds = results.rounds(workload, contender, figure)
    median = number(results.median(workload, contender, figure))
    if figure in (WORKLOADS[workload][0], "seconds") and min(rounds) != max(rounds):
        return f"{median} ({number(min(rounds))} to {number(max(rounds))})"
    return median


def targets(results: Results) -> str:
    rows = []
    for target in TARGETS:
        if target.workload in results.workloads:
            try:
                found = target.figure(results, target.workload)
            except NotRun:
                shown, outcome = "", "not run"
            else:
                shown = number(found)
                outcome = "" if not target.relation else "met" if target.is_met(found) else "**MISSED**"
            rows.append([target.what, shown, f"{target.relation} {target.bound}" if target.relation else "", outcome])
    return markdown(["What", "Figure", "Target", "Result"], rows)


def machine(results: Results) -> str:
    found = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    return (
        f"Measured on {found['date']} at commit `{found['commit']}`, on {found['cores']} cores of {found['cpu']} with "
        f"{found['memory_gb']} GB and {found['system']}, {found['busy_percent_before']:.0f}% busy before the run. "
        f"{versions}."
    )
