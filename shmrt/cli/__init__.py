"""The `shmrt` command. Whatever goes wrong ends in one line on stderr and a non-zero exit status."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from shmrt.cli.output import plain
from shmrt.errors import ShmrtError

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and end the process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or importing NumPy starts a thread for each core
    gc.set_threshold(200_000)  # importing makes many objects and no garbage
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.unraisablehook = _resume_unwinding
    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _unwind)
    import click  # only now, so that even an early Ctrl-C shows no traceback

    from shmrt.cli.commands import shmrt_command

    try:
        sys.exit(shmrt_command.main(arguments, "shmrt", standalone_mode=False))
    except click.UsageError as error:
        _fail(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'shmrt'} --help`.", 2)
    except (ShmrtError, OSError) as error:
        _fail(_describe(error), 1)
    except MemoryError:
        _fail("out of memory. `shmrt doctor` shows this process's limits.", 1)
    finally:
        _ignore_signals()
        gc.freeze()  # or Python would search them all several times on its way out


def _unwind(number: int, _frame: object) -> NoReturn:
    """End by way of every `with` block, which an impatient second Ctrl-C must not cut short."""
    _ignore_signals()
    sys.exit(128 + number)


def _ignore_signals() -> None:
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _resume_unwinding(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that strikes inside a finalizer, so that exit is raised again a moment later."""
    if isinstance(ending := dropped.exc_value, SystemExit):
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(ending.code))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(dropped)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"cannot use {error.filename!r}: {error.strerror}." if error.filename else error.strerror
    return str(error)


def _fail(message: str, status: int) -> NoReturn:
    print(f"shmrt: {plain(message)}", file=sys.stderr)
    with suppress(OSError):  # if writing to it is what failed, Python would say so again on its way out
        sys.stdout.close()
    sys.exit(status)
