"""Puts a run into docs/performance.md: its tables between the page's markers, and its plots and JSON beside it."""

import argparse
import re
import sys
from pathlib import Path

from bench import plots, sizing, tables
from bench.results import FEWEST_ROUNDS, FULL_RUN, ROOT, WORKLOADS, NotRun, Results

PAGE = ROOT / "docs/performance.md"

_MARKED = re.compile(r"<!-- generated: (\w+) -->.*?<!-- end -->", re.DOTALL)
_SECTIONS = {"machine": tables.machine, "targets": tables.targets, "sizing": sizing.guide}


def publish(results: Results, page: Path) -> None:
    folder = page.with_suffix("")

    def section(name: str) -> str:
        if name in WORKLOADS:
            return tables.figures(results, name)
        if name in plots.PLOTS:
            return f"![Bar charts of the {name} figures]({folder.name}/{name}.png)"
        return _SECTIONS[name](results)

    def marked(found: re.Match) -> str:
        try:
            text = section(found[1])
        except NotRun:
            text = "Not run."
        return f"<!-- generated: {found[1]} -->\n\n{text}\n\n<!-- end -->"

    page.write_text(_MARKED.sub(marked, page.read_text()))
    results.save(folder / "results.json")
    plots.draw(results, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FULL_RUN, help="default: the last full run")
    parser.add_argument("--page", type=Path, default=PAGE, help="a copy of the page to write into, for a partial run")
    options = parser.parse_args()
    for path, fix in ((options.results, "Run `make bench` first."), (options.page, f"Copy {PAGE} there.")):
        if not path.is_file():
            sys.exit(f"error: there is no {path}. {fix}")
    results = Results.load(options.results)
    if options.page.resolve() == PAGE.resolve():
        fix = "Run `make bench`, or give --page a copy of the page."
        if not results.is_full:
            sys.exit(f"error: {options.results} is not a full run. {fix}")
        short = results.short_of_rounds()
        if short:
            sys.exit(f"error: {options.results} has fewer than {FEWEST_ROUNDS} rounds of {', '.join(short)}. {fix}")
    publish(results, options.page)
    print(f"wrote {options.page} and {options.page.with_suffix('')}/")


if __name__ == "__main__":
    main()
