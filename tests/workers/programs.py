"""Starts the example programs as a user would."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

WORKERS = Path(__file__).parents[2] / "workers"


@contextmanager
def started(*arguments, **options):
    """`python ARGUMENTS`, which is killed at the end of the block if it still runs, along with its children."""
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **options) as program:
        try:
            yield program
        finally:
            if program.poll() is None:
                for process in [program, *program.children()]:
                    process.kill()
