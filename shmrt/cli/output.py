"""All that the commands print. Users' text gets to a terminal only through `plain`, and never as markup.

rich takes longer to import than most commands take to run, so it is loaded only when something is drawn.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_REDRAW_SECONDS = 0.1
_UNLIMITED_WIDTH = 1 << 20


def plain(text: str) -> str:
    """`text` on one line, with whatever is not printable spelled as Python would escape it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size(count: float) -> str:
    """A number of bytes, such as "1.5 MiB"."""
    power = min(int(math.log2(max(count, 1))) // 10, 5)
    return f"{count / 1024**power:,.1f} {'KMGTP'[power - 1]}iB" if power else f"{count:.0f} B"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def say(line: str) -> None:
    print(plain(line), flush=True)


def as_json(value: Any) -> str:
    """Strict, ASCII-only JSON. Bytes are decoded as file names are, and numbers that JSON lacks become text."""
    return json.dumps(_jsonable(value))


def _jsonable(value: Any) -> Any:
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Mapping):
        return {str(_jsonable(key)): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "tolist") and type(native := value.tolist()) is not type(value):
        return _jsonable(native)
    return str(value)


def report(facts: Any, *, wants_json: bool, show: Callable[[Any], None]) -> None:
    """Print a command's result, for a script or for a person."""
    if wants_json:
        print(as_json(facts), flush=True)
    else:
        show(facts)


def show_fields(fields: Iterable[tuple[str, str]]) -> None:
    """Labels and their values, in two columns."""
    rows = list(fields)
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        say(f"{label:<{width}}  {value}".rstrip())


def labelled(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Counters as a person would read them, without the empty ones."""
    for name, value in facts.items():
        if value not in (None, "", [], ()):
            is_size = isinstance(value, int) and name.endswith(("bytes", "memory_limit", "est_value"))
            yield name.replace("_", " "), size(value) if is_size else _spelled(value)


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(str(_jsonable(item)) for item in value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}" if isinstance(value, float) else str(value)


def console() -> "Console":
    """Into a pipe or a file, no line is wrapped or cut."""
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: Sequence[str] = ()) -> "Table":
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        is_number = heading in numeric
        grid.add_column(heading, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number)
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    return grid


@contextmanager
def progress(work: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal, which is gone at the end. Yields a function that advances it.

    With a `total` it is drawn without a thread, so the work may fork.
    """
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    display = Progress(
        console=Console(stderr=True),
        auto_refresh=total is None,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, drawn_at = display.add_task(work, total=total), time.monotonic()

    def advance(amount: int) -> None:
        nonlocal drawn_at
        display.advance(task, amount)
        if time.monotonic() - drawn_at > _REDRAW_SECONDS:
            display.refresh()
            drawn_at = time.monotonic()

    with display:
        yield advance
