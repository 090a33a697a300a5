"""Read transactions, taken through py-lmdb, that stop a live writer from reusing a snapshot's pages.

Reading needs none: a snapshot without one is simply given up two commits later. So a pin, which costs two descriptors
and keeps the caller's own code from opening the file, is taken by default only where another process has it open.

A pin belongs to the process that took it. Its children, and those who unpickle its dataset, look for its slot in
LMDB's reader table after each read: a slot that is still there has protected the snapshot all along.
"""

import contextlib
import fcntl
import os
import re
import struct
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from shmrt.datasets.files import open_data_file
from shmrt.errors import DatasetLockError

AUTOMATIC_PINS = 64  # files in one process
GROWTH_ROOM = 1 << 36  # address space, so that a writer can grow the file under an open environment
COMMIT_SECONDS = 5.0  # between writing a meta page and telling the lock file, a writer may wait for storage
FLOCK = struct.Struct("hhqqi4x")

_environments: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()
_pins: "weakref.WeakSet[Pin]" = weakref.WeakSet()
_guard = threading.Lock()  # also held across a fork, which must not catch a thread inside py-lmdb


def lock_path(path: str) -> str:
    """The lock file that goes with a data file."""
    folder, name = os.path.split(path)
    return (
        os.path.join(folder, "lock.mdb")
        if name == "data.mdb" and not os.path.exists(f"{path}-lock")
        else f"{path}-lock"
    )


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _environment(path: str) -> Any:
    """This process's one environment for a data file; it closes with its last user. Needs `_guard`."""
    import lmdb

    identity = _identity(path)
    environment = _environments.get(identity)
    if environment is None:
        subdir = lock_path(path) != f"{path}-lock"
        home, map_size = os.path.dirname(path) if subdir else path, 2 * os.path.getsize(path) + GROWTH_ROOM
        environment = _environments[identity] = lmdb.open(home, subdir=subdir, readonly=True, map_size=map_size)
    return environment


class Pin:
    """A slot in the reader table of the file at `path`: one of our own, or the `slot` (process, transaction) given."""

    def __init__(self, path: str, slot: tuple[int, int] | None = None) -> None:
        self._path = path
        self._environment: Any = None
        self._transaction: Any = None
        self._heeded = -1  # the latest commit that is known to have gone through the lock file
        with _guard:
            _pins.add(self)
            self._slot = slot or self._take_slot()
            if not slot and not self._is_listed():  # LMDB silently does without a lock file on a read-only mount
                raise OSError("its lock file is read-only")

    def _take_slot(self) -> tuple[int, int]:
        self._environment = _environment(self._path)
        self._environment.reader_check()  # clears the slots of killed readers
        self._transaction = self._environment.begin()
        return os.getpid(), self._transaction.id()

    def _is_listed(self) -> bool:
        return bool(re.search(r"(?m)^ *{} \w+ {}$".format(*self._slot), self._environment.readers()))

    def protects(self, newest: int) -> bool:
        """Whether the slot has held back every writer, up to the file's `newest` commit."""
        if newest == self._heeded and self._transaction is not None:
            return True
        import lmdb

        deadline = time.monotonic() + COMMIT_SECONDS
        with contextlib.suppress(lmdb.Error, OSError):
            while True:
                with _guard:
                    self._environment = self._environment or _environment(self._path)
                    # A writer that ignores the lock file, or has another, does not advance the id that it hands out.
                    unheard = 0 if newest == self._heeded else newest - self._environment.begin().id()
                    if unheard <= 0:
                        self._heeded = newest
                        return self._transaction is not None or self._is_listed()
                if unheard > 1 or time.monotonic() > deadline:
                    break
                time.sleep(1e-4)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Pin, (self._path, self._slot)

    def disown(self) -> None:
        """In a forked child: drop the parent's transaction unaborted, which closing its environment would not do."""
        self._transaction = None
        self._environment = None


def take_pins(paths: list[str], lock: bool | None) -> list[Pin | None]:
    """A pin for each file if `lock` is true, and for those that another process has open if it is None."""
    if lock is False:
        return [None] * len(paths)
    open_here = cache(_open_files)
    return [_required_pin(path) if lock else _optional_pin(path, open_here) for path in paths]


def _required_pin(path: str) -> Pin:
    import lmdb

    with open_data_file(path):  # py-lmdb would put a lock file beside what is no LMDB, or crash on what is cut short
        pass
    try:
        return Pin(path)
    except (lmdb.Error, OSError) as error:
        cause = str(error).rstrip(".")
    raise DatasetLockError(  # outside the handler, whose traceback would keep the environment open
        f"cannot lock {path!r}: {cause}. Leave out lock=True, which needs an LMDB file with a writable lock file and "
        "a free reader slot, that this process has not opened through py-lmdb."
    )


def _optional_pin(path: str, open_here: Callable[[], set[tuple[int, int]]]) -> Pin | None:
    with contextlib.suppress(OSError, DatasetLockError):
        if _identity(path) in _environments:
            return _required_pin(path)
        # Closing a descriptor of the lock file would drop the locks that the caller's own environment holds on it.
        lock = lock_path(path)
        if len(_environments) < AUTOMATIC_PINS and _identity(lock) not in open_here() and _is_in_use(path, lock):
            return _required_pin(path)
    return None


def _open_files() -> set[tuple[int, int]]:
    files = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(descriptor))
            files.add((status.st_dev, status.st_ino))
    return files


def _is_in_use(path: str, lock: str) -> bool:
    """Every open environment holds a lock on the first byte of its lock file."""
    with _guard:
        if _identity(path) in _environments:
            return True
        with open(lock, "rb", buffering=0) as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0))
    return FLOCK.unpack(answer)[0] != fcntl.F_UNLCK


def _after_fork() -> None:
    for pin in list(_pins):
        pin.disown()
    _environments.clear()
    _guard.release()


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_after_fork)
