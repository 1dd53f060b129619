"""Puts a run into the manual: its tables between the markers of two pages, and its plots and JSON beside them."""

import argparse
import re
import sys
from pathlib import Path

from bench import headlines, plots, sizing, tables
from bench.results import FEWEST_ROUNDS, FULL_RUN, ROOT, WORKLOADS, NotRun, Results

DOCS = ROOT / "docs"
PAGES = ("performance.md", "benchmarks.md")
"""The first is for users, and the second has every figure. Any marker may stand in either."""
FOLDER = "performance"

_MARKED = re.compile(r"<!-- generated: (\w+) -->.*?<!-- end -->", re.DOTALL)
_SECTIONS = {
    "machine": tables.machine,
    "targets": tables.targets,
    "choices": headlines.choices,
    "comparisons": headlines.comparisons,
    "misses": headlines.misses,
    "sizing": sizing.guide,
}


def publish(results: Results, docs: Path) -> None:
    def section(name: str) -> str:
        if name in WORKLOADS:
            return tables.figures(results, name)
        if name in plots.PLOTS:
            return f"![Bar charts of the {name} figures]({FOLDER}/{name}.png)"
        return _SECTIONS[name](results)

    def marked(found: re.Match) -> str:
        try:
            text = section(found[1])
        except NotRun:
            text = "Not run."
        return f"<!-- generated: {found[1]} -->\n\n{text}\n\n<!-- end -->"

    for name in PAGES:
        page = docs / name
        page.write_text(_MARKED.sub(marked, page.read_text()))
    results.save(docs / FOLDER / "results.json")
    plots.draw(results, docs / FOLDER)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FULL_RUN, help="default: the last full run")
    parser.add_argument("--docs", type=Path, default=DOCS, help="a copy of docs/ to write into, for a partial run")
    options = parser.parse_args()
    needed = {options.results: "Run `make bench` first."}
    needed |= {options.docs / name: f"Copy {DOCS / name} there." for name in PAGES}
    for path, fix in needed.items():
        if not path.is_file():
            sys.exit(f"error: there is no {path}. {fix}")
    results = Results.load(options.results)
    if options.docs.resolve() == DOCS.resolve():
        fix = "Run `make bench`, or give --docs a copy of docs/."
        if not results.is_full:
            sys.exit(f"error: {options.results} is not a full run. {fix}")
        short = results.short_of_rounds()
        if short:
            sys.exit(f"error: {options.results} has fewer than {FEWEST_ROUNDS} rounds of {', '.join(short)}. {fix}")
    publish(results, options.docs)
    print(f"wrote {', '.join(PAGES)} and {FOLDER}/ in {options.docs}")


if __name__ == "__main__":
    main()
