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
import weakref
from functools import cache
from typing import Any

from shmrt.errors import DatasetLockError

AUTOMATIC_PINS = 64  # files in one process
GROWTH_ROOM = 1 << 38  # address space, so that a writer can grow the file under an open environment
FLOCK = struct.Struct("hhqqi4x")

_environments: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()
_pins: "weakref.WeakSet[Pin]" = weakref.WeakSet()
_guard = threading.Lock()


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
    """This process's one environment for a data file; it closes with its last user."""
    import lmdb

    subdir = lock_path(path) != f"{path}-lock"
    with _guard:
        identity = _identity(path)
        environment = _environments.get(identity)
        if environment is None:
            home = os.path.dirname(path) if subdir else path
            environment = lmdb.open(home, subdir=subdir, readonly=True, map_size=GROWTH_ROOM)
            _environments[identity] = environment
        return environment


class Pin:
    """A slot in the reader table of the file at `path`: one of our own, or the `slot` (process, transaction) given."""

    def __init__(self, path: str, slot: tuple[int, int] | None = None) -> None:
        self._path = path
        self._environment = self._transaction = None
        _pins.add(self)
        if slot is None:
            self._environment = environment = _environment(path)
            environment.reader_check()  # clears the slots of killed readers
            self._transaction = transaction = environment.begin()
            slot = os.getpid(), transaction.id()
        self.slot = slot

    def __reduce__(self) -> tuple[Any, ...]:
        return Pin, (self._path, self.slot)

    def holds(self) -> bool:
        if self._transaction is not None:
            return True
        import lmdb

        try:
            self._environment = environment = self._environment or _environment(self._path)
            return bool(re.search(r"(?m)^ *{} \w+ {}$".format(*self.slot), environment.readers()))
        except (lmdb.Error, OSError):
            return False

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

    try:
        return Pin(path)
    except lmdb.Error as error:
        raise DatasetLockError(
            f"cannot lock {path!r}: {error}. Leave out lock=True, which needs a writable lock file with a free slot "
            "and a file that this process has not opened through py-lmdb."
        ) from error


def _optional_pin(path: str, open_here: Any) -> Pin | None:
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
    global _guard
    _guard = threading.Lock()
    for pin in list(_pins):
        pin.disown()
    _environments.clear()


os.register_at_fork(after_in_child=_after_fork)
