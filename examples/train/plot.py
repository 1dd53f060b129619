"""Runs' reward curves, over the best that ignoring the hints can reach."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from examples.train.game import BLIND_BEST
from examples.train.results import Result

_WINDOW = 10


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        ends = range(_WINDOW, len(result.curve) + 1, _WINDOW)
        means = [fmean(result.curve[end - _WINDOW : end]) for end in ends]
        style = {"color": "black", "linestyle": "", "marker": "."} if result.faults else {}
        axes.plot(ends, means, label=f"{result.label}: {result.before.mean:.2f} to {result.after.mean:.2f}", **style)
    axes.axhline(float(BLIND_BEST), color="grey", linestyle="--", label="The best that ignores the hints")
    axes.set_title("A toy model learns through the pool", loc="left")
    axes.set(xlabel="GRPO step", ylabel=f"Mean reward over {_WINDOW} steps", xlim=0, ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, ncols=2)
    figure.savefig(path, dpi=110)
