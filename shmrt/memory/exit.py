"""Runs a callback when this process ends, in every kind of process that ends in Python.

`atexit` will not do. It never runs in multiprocessing's forked children, and in their parent it may run before they
have been joined, when they can still need what the parent holds. multiprocessing's finalizers run in both, and last.
"""

import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import process, util
from types import FrameType

_BOOTSTRAP = process.BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
_child_frame: FrameType | None = None


def on_exit(callback: Callable[[bool | None], None], warn_children: Callable[[], None]) -> None:
    """Call `callback(failed)` at the end of this process and of each process forked from it, maybe more than once.

    `failed` is None where only the exit status can tell: Python hides the argument of `sys.exit` from exit handlers.
    `warn_children` runs earlier, if a process that has failed is about to join children, which may be waiting for it.
    """

    def before_joining() -> None:
        if _has_failed() and any(not child.daemon for child in process.active_children()):
            warn_children()

    def end() -> None:
        failed = _ending_in_error()
        if _child_frame is not None and not failed:
            threading._shutdown()  # type: ignore[attr-defined]  # some versions join a child's threads only afterwards
        callback(failed)

    def arm(_: object = None) -> None:
        util.Finalize(None, before_joining, exitpriority=1000)
        util.Finalize(None, end, exitpriority=-1000)

    arm()
    os.register_at_fork(after_in_child=arm)  # a finalizer runs only in the process that made it
    util.register_after_fork(callback, arm)  # multiprocessing clears them all in a new child
    util.register_after_fork(callback, lambda _: watch_outcome())  # a child's arguments are unpickled before it starts


def watch_outcome() -> None:
    """Call while the process is at work, so that `failed` is right in a multiprocessing child too.

    Such a child prints its exception and drops it, in some versions before any exit handler runs. Only the frame that
    caught it keeps the exit code.
    """
    global _child_frame
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not _keeps_exit_code(frame):  # leaves no cycle, which would keep callers' objects
        frame = frame.f_back
    _child_frame = frame or _child_frame


def _keeps_exit_code(frame: FrameType) -> bool:
    is_spawn = frame.f_code.co_name == "spawn_main" and frame.f_globals["__name__"] == "multiprocessing.spawn"
    return is_spawn or frame.f_code is _BOOTSTRAP


def _has_failing_code(frame: FrameType) -> bool:
    return bool(frame.f_locals.get("exitcode"))


def is_failure(error: BaseException) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit)


def dropped_in_error(dropper: FrameType | None) -> bool | None:
    """`failed` for an object that the frame `dropper` let go of. An ending process drops its locals before it exits."""
    if _child_frame is not None:
        return _has_failing_code(_child_frame)
    is_ending = dropper is None and threading.get_ident() == threading.main_thread().ident
    return None if is_ending and _status_tells() else False


def _status_tells() -> bool:
    """Not in a program that embeds Python: it has statuses of its own, and drops objects from no frame all the time."""
    return _child_frame is None and process.parent_process() is None and bool(sys.orig_argv)


def _ending_in_error() -> bool | None:
    is_last = sys.exception() is None and not threading.main_thread().is_alive()  # not run by hand, before `os._exit`
    return None if is_last and _status_tells() else _has_failed()


def _has_failed() -> bool:
    """As far as Python shows."""
    if (error := sys.exception()) is not None:
        return is_failure(error)
    if _child_frame is not None:
        return _has_failing_code(_child_frame)
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
