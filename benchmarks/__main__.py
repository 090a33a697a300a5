"""`python -m benchmarks [PART | PART.CASE]...` runs benchmarks and prints their rows."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.harness import CASES, Cost, Speed

PARTS = ("table", "staging", "tensor", "datasets", "loader", "snapshot", "cluster", "cli", "startup")


def cases_of(selection: str) -> list[str]:
    importlib.import_module(f"benchmarks.{selection.partition('.')[0]}")
    return [name for name in CASES if name == selection or name.startswith(f"{selection}.")]


def run_case(name: str) -> list[Speed | Cost]:
    cases_of(name)
    rows = []
    for row in CASES[name]():
        print(report.line(row), flush=True)
        rows.append(row)
    return rows


def run_alone(name: str) -> list[Speed | Cost]:
    """Run a case in a fresh process, so that no other case's threads or heap get in its way."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_case, name).result()


def main() -> None:
    for selection in sys.argv[1:] or PARTS:
        for name in cases_of(selection) or sys.exit(f"no benchmark is called {selection}"):
            run_alone(name)


if __name__ == "__main__":
    main()
