"""Runs benchmarks and prints their rows."""

import argparse
import importlib
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.harness import CASES, Cost, Speed

PARTS = {
    "table": "Tables",
    "staging": "Staging",
    "tensor": "Tensors",
    "datasets": "LMDB",
    "loader": "Loading",
    "snapshot": "Snapshots",
    "cluster": "Clusters",
    "cli": "Command line",
    "startup": "Importing",
}
RESULTS = Path(__file__).parents[1] / "build" / "benchmarks"  # each case's latest rows


def cases_of(selection: str) -> list[str]:
    importlib.import_module(f"benchmarks.{selection.partition('.')[0]}")
    return [name for name in CASES if name == selection or name.startswith(f"{selection}.")]


def run_case(name: str) -> None:
    rows = []
    for row in CASES[name]():
        print(report.line(row), flush=True)
        rows.append(row)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / name).write_bytes(pickle.dumps(rows))


def latest_rows(part: str) -> list[Speed | Cost]:
    return [row for name in cases_of(part) for row in pickle.loads((RESULTS / name).read_bytes())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("selections", nargs="*", metavar="PART[.CASE]", help=f"by default all of {', '.join(PARTS)}")
    parser.add_argument("--write", action="store_true", help="then rewrite the docs from every case's latest rows")
    arguments = parser.parse_args()
    for selection in arguments.selections or PARTS:
        for name in cases_of(selection) or sys.exit(f"no benchmark is called {selection}"):
            # A process of its own, so that no other case's threads or heap get in its way.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(run_case, name).result()
    if arguments.write:
        sections = {title: latest_rows(part) for part, title in PARTS.items()}
        report.write_page(sections)
        report.draw_chart(sections)


if __name__ == "__main__":
    main()
