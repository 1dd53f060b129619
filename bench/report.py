"""Puts a run into the report: its tables between the markers of README.md, and its plots and JSON in figures/."""

import argparse
import re
import sys
from pathlib import Path

from bench import plots, sizing, tables
from bench.results import FEWEST_ROUNDS, FULL_RUN, ROOT, WORKLOADS, NotRun, Results

PAGE = ROOT / "bench/README.md"
FIGURES = "figures"

_GENERATED = re.compile(r"<!-- generated: (\w+) -->.*?<!-- end -->", re.DOTALL)
_SECTIONS = {"machine": tables.machine, "targets": tables.targets, "sizing": sizing.guide}


def publish(results: Results, folder: Path) -> None:
    def section(name: str) -> str:
        if name in WORKLOADS:
            return tables.figures(results, name)
        if name in plots.PLOTS:
            return f"![Bar charts of the {name} figures]({FIGURES}/{name}.png)"
        return _SECTIONS[name](results)

    def filled(found: re.Match) -> str:
        try:
            text = section(found[1])
        except NotRun:
            text = "Not run."
        return f"<!-- generated: {found[1]} -->\n\n{text}\n\n<!-- end -->"

    page = _GENERATED.sub(filled, PAGE.read_text())
    results.save(folder / FIGURES / "results.json")
    plots.draw(results, folder / FIGURES)
    (folder / PAGE.name).write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FULL_RUN, help="default: the last full run")
    parser.add_argument("--docs", type=Path, default=PAGE.parent, help="a folder for the report of a partial run")
    options = parser.parse_args()
    if not options.results.is_file():
        sys.exit(f"error: there is no {options.results}. Run `make bench` first.")
    if options.docs.resolve() == ROOT.resolve():
        sys.exit("error: the report would replace the project's README.md. Give --docs another folder.")
    results = Results.load(options.results)
    if options.docs.resolve() == PAGE.parent.resolve():
        fix = "Run `make bench`, or give --docs another folder."
        if not results.is_full:
            sys.exit(f"error: {options.results} is not a full run. {fix}")
        short = results.short_of_rounds()
        if short:
            sys.exit(f"error: {options.results} has fewer than {FEWEST_ROUNDS} rounds of {', '.join(short)}. {fix}")
    publish(results, options.docs)
    print(f"wrote {PAGE.name} and {FIGURES}/ in {options.docs}")


if __name__ == "__main__":
    main()
