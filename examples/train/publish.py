"""Writes the table of README.md and its plot again, from the saved results of four runs."""

import re
from pathlib import Path

from broker.console.process import run_command
from broker.episodes import BrokerError
from examples.train.plot import draw
from examples.train.results import Result, path_of

_PAGE = Path(__file__).with_name("README.md")
_TABLE = re.compile(r"(?s)(?<=<!-- runs -->\n).*(?=<!-- /runs -->)")
_HEADINGS = ("Run", "Before", "After", "Gain", "Rollouts", "Masked", "Hash of the weights", "Seconds")


def publish() -> None:
    clean = [_load(seed, faults=False) for seed in (0, 1, 2)]
    faulty = _load(0, faults=True)
    results = [*clean, faulty]
    rows = [_HEADINGS, ["---"] * len(_HEADINGS), *map(_cells, results)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    _PAGE.write_text(_TABLE.sub(f"{table}\n{faulty.faults}\n", _PAGE.read_text()))
    draw(results, _PAGE.with_name("training.png"))


def _load(seed: int, *, faults: bool) -> Result:
    path = path_of(seed, faults=faults)
    if not path.exists():
        raise BrokerError(f"there is no {path}. Run `make train SEED={seed} FAULTS={faults:d}`.")
    return Result.model_validate_json(path.read_text())


def _cells(result: Result) -> list[str]:
    return [
        result.label,
        str(result.before),
        str(result.after),
        str(result.gain),
        f"{result.rollouts:,}",
        f"{len(result.failures):,}",
        f"`{result.weights}`",
        f"{result.seconds:.0f}",
    ]


if __name__ == "__main__":
    run_command(publish)
