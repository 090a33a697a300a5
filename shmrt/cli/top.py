"""`shmrt top`: the listing, again and again. Off a terminal, each look is printed below the last."""

import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from shmrt.cli import output, status
from shmrt.cli.output import counted, size
from shmrt.memory.names import DIRECTORY

# Waits for so many seconds, and says whether to go on.
Pause = Callable[[float], bool]


def watch(container: str | None, interval: float, count: int | None, *, wants_json: bool) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):  # the usual way out, so no failure
        if wants_json or not (sys.stdout.isatty() and sys.stdin.isatty()) or count:
            for rows in islice(_looks(container, interval, _sleep), count):
                output.report(rows, wants_json=wants_json, show=lambda rows: output.console().print(_frame(rows), ""))
        else:
            _fill_screen(container, interval)


def _looks(container: str | None, interval: float, pause: Pause) -> Iterator[list[status.Facts]]:
    yield status.of_all(container)
    while pause(interval):
        yield status.of_all(container)


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


def _fill_screen(container: str | None, interval: float) -> None:
    from rich.live import Live

    with _keyboard() as pause, Live(console=output.console(), screen=True, auto_refresh=False) as screen:
        for rows in _looks(container, interval, pause):
            screen.update(_frame(rows, "  (q quits)"), refresh=True)


@contextmanager
def _keyboard() -> Iterator[Pause]:
    """A pause that any key cuts short, and that q ends for good."""
    keys = sys.stdin.fileno()
    settings = termios.tcgetattr(keys)
    try:
        tty.setcbreak(keys)
        yield lambda seconds: not select.select([keys], [], [], seconds)[0] or os.read(keys, 1) not in b"qQ"
    finally:
        with suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(keys, termios.TCSAFLUSH, settings)


def _frame(rows: list[status.Facts], hint: str = "") -> Any:
    """Notes come before the table and large resources before small, since the screen may cut off the end."""
    from rich.console import Group
    from rich.text import Text

    room = shutil.disk_usage(DIRECTORY)
    heading = (
        f"{time.strftime('%X')}  {counted(len(rows), 'resource')}  {DIRECTORY}: {size(room.used)} of {size(room.total)}"
    )
    parts: list[Any] = [Text(heading + hint, "bold")]
    parts += [Text(output.plain(note), "yellow") for note in status.notes(rows)]
    if rows:
        parts += [Text(), status.listing(sorted(rows, key=lambda row: -(row["shared_bytes"] or 0)), whole_names=False)]
    return Group(*parts)
