"""A run's figures: for each workload, each contender's rounds. Whatever is shown is derived from these."""

import json
import os
import platform
import re
import statistics
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Self

import psutil

ROOT = Path(__file__).parent.parent
FULL_RUN, PARTIAL_RUN = ROOT / ".benchmarks/results.json", ROOT / ".benchmarks/partial.json"

FEWEST_ROUNDS = 3
"""Of any figure that the report quotes."""

PEERS = {
    "bare": "(a) bare FastAPI",
    "in_process": "(b) Gym, in process",
    "forwarder": "(c) Gym to OpenEnv",
    "short_poll": "(c) with a short poll",
    "semaphore": "(c) with a semaphore",
    "early_seed": "(c) with a semaphore and an early seed",
    "interpreter": "a new interpreter",
    "podman": "rootless Podman",
    "podman_exec": "Podman, an exec for each command",
    "podman_shell": "Podman, one kept shell",
}
LABELS = PEERS | {
    "ours": "(d) ours",
    "exported": "(d) ours, exported app.py",
    "ours_at_256": "(d) ours, 256 at once",
    "ours_alone": "(d) ours, one at a time",
    "pooled": "(d) ours, over 1,024 connections",
    "single_worker": "(d) ours, --workers 1",
    "episode_api": "(d) ours, --episode-api",
    "fork": "(d) ours, --sandbox fork",
    "container": "(d) ours, --sandbox container",
    "no_network": "(d) ours, with --network none",
    "released": "(d) ours, the latest release",
    "no_journal": "(d) ours, --no-journal",
    "no_transcripts": "(d) ours, --no-transcripts",
    "no_query": "nothing else",
    "during_tasks": "`tasks` over 1,000,000 episodes",
    "during_chart": "the chart of them",
    "during_page": "a page of their tasks",
    "replay": "(d) ours, --replay",
    "few_connections": "1 client, 1 worker",
    "many_connections": "64 clients, 256 workers",
    "host_links": "64 clients, 16 larger workers",
    "busy_connections": "64 clients, 256 workers, 4,096 players",
    "no_settings": "(d) ours, with no settings",
    "capacity_1024": "(d) ours, --capacity 1024",
}

_COST = ("cpu_ms", "load_cpu_ms", "per_second", "p50_ms", "p99_ms", "peak_mb")
_BY_PROCESS = ("cpu_ms", "facade_cpu_ms", "broker_cpu_ms", "worker_cpu_ms", "per_second")
_BROKER = ("broker_cpu_ms", "ceiling_per_second", "per_second", "p99_ms", "tcp_connections", "broker_peak_mb")
_WORKSHOP = ("whole_cpu_ms", "cpu_ms", "machine_cpu_ms", "count", "seconds", "p50_ms", "peak_mb")
_TERMINAL = ("whole_cpu_ms", "cpu_ms", "machine_cpu_ms", "count")
WORKLOADS = {
    "workshop_in_turn": _WORKSHOP,
    "workshop_at_once": _WORKSHOP,
    "workshop_warm": ("first_call_ms", "episode_mb"),
    "ledger": _WORKSHOP,
    "fork_start": ("ready_ms", "ready_cpu_ms", "episode_mb", "count"),
    "fork_open": ("whole_cpu_ms", "cpu_ms", "machine_cpu_ms", "open_at_once", "episode_mb", "seconds"),
    "container_start": ("whole_cpu_ms", "machine_cpu_ms", "episode_ms", "count"),
    "container_idle": ("episode_mb", "open_at_once", "seconds"),
    "terminal_unscored": _TERMINAL,
    "terminal_tested": _TERMINAL,
    "call_alone": _COST,
    "call_256": _COST,
    "rollout_alone": _COST,
    "rollout_256": _COST,
    "rollout_4096": _COST,
    "large_verify": _COST,
    "open_episodes": ("count", "seconds", "facade_mb_per_1000", "broker_mb_per_1000", "worker_mb_per_1000", "peak_mb"),
    "journal": _BY_PROCESS,
    "transcripts": _BY_PROCESS,
    "tasks_query": ("p50_ms", "p99_ms", "per_second", "seconds"),
    "release": _BY_PROCESS,
    "restart": ("seconds", "count", "journal_mb"),
    "busy_slots": ("busy_percent", "episode_ms", "seconds"),
    "grpo_step": ("seconds", "ideal_seconds", "late_percent", "busy_percent", "cpu_ms"),
    "grpo_long_turns": ("seconds", "ideal_seconds", "late_percent"),
    "sized_step": ("seconds", "open_at_once", "count"),
    "large_episodes": ("peak_mb", "open_at_once", "count"),
    "two_jobs": ("seconds", "large_job_seconds", "small_job_seconds"),
    "four_workers": ("seconds", "per_second"),
    "saturation_call": _BROKER,
    "saturation_rollout": _BROKER,
}
"""Every workload, with the figures that its table shows. Spread is given for the first, and for seconds."""

_PACKAGES = ("nemo-gym", "openenv", "agentenv-framework", "grpcio", "fastapi", "uvicorn", "aiohttp")


class NotRun(LookupError):
    """The run left out this workload or contender."""


@dataclass
class Results:
    machine: dict
    reduced: bool = False
    """Run with --quick or --ours."""
    workloads: dict[str, dict[str, list[dict[str, float]]]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        rounded = json.loads(json.dumps(asdict(self)), parse_float=lambda text: float(f"{float(text):.6g}"))
        path.write_text(json.dumps(rounded, indent=1) + "\n")

    @property
    def is_full(self) -> bool:
        return not self.reduced and self.workloads.keys() == WORKLOADS.keys()

    def short_of_rounds(self) -> list[str]:
        return [name for name, found in self.workloads.items() if min(map(len, found.values())) < FEWEST_ROUNDS]

    def rounds(self, workload: str, contender: str, figure: str) -> list[float]:
        try:
            return [figures[figure] for figures in self.workloads[workload][contender]]
        except KeyError:
            raise NotRun(workload, contender, figure) from None

    def median(self, workload: str, contender: str, figure: str) -> float:
        return statistics.median(self.rounds(workload, contender, figure))


def label(contender: str) -> str:
    return LABELS.get(contender, contender.replace("_", " "))


def describe_machine() -> dict:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "commit": commit.stdout.strip() or "unknown",
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.release().split('-')[0]}",
        "busy_percent_before": psutil.cpu_percent(0.5),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    }
