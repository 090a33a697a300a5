"""Runs a callback when this process ends, in every kind of process that ends in Python.

`atexit` will not do. It never runs in multiprocessing's forked children, and in their parent it may run before they
have been joined, when they can still need what the parent holds. multiprocessing's finalizers run in both, and last.
"""

import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing import process, util


def on_exit(callback: Callable[[bool], None]) -> None:
    """Call `callback(failed)` at the end of this process and of each process forked from it, maybe more than once."""

    def arm(_: object = None) -> None:
        util.Finalize(None, lambda: callback(_ending_in_error()), exitpriority=-1000)

    arm()
    os.register_at_fork(after_in_child=arm)  # a finalizer runs only in the process that made it
    util.register_after_fork(callback, arm)  # multiprocessing clears them all in a new child


def _ending_in_error() -> bool:
    if isinstance(error := sys.exception(), SystemExit):
        return bool(error.code)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is process.BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
            return frame.f_locals.get("exitcode") != 0  # a child's exception is printed and dropped by now
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
