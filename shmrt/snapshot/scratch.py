"""A temporary file that one process fills and all the copies of a `Snapshot` share.

The file has no name, so it goes with its last holder however that ends. Forked children inherit it, and an unpickled
copy reopens it through /proc, or makes its own if the sender is gone.

Invariant: the header's end offset is zero until the contents are complete. The filler holds a lock, which its death
drops; the next to want the contents then starts again.
"""

import fcntl
import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shmrt.errors import SystemLimitError

_HEADER = struct.Struct("<16sqq")  # a random token; the start and the end of the result


class Scratch:
    def __init__(self, sender: tuple[str, int, bytes] | None = None) -> None:
        fd = _reopen(*sender) if sender else None
        if fd is None:
            with tempfile.TemporaryFile(prefix="shmrt-") as file:
                fd = os.dup(file.fileno())
            os.pwrite(fd, _HEADER.pack(os.urandom(16), 0, 0), 0)
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ((f"/proc/{os.getpid()}/fd/{self.fd}", os.fstat(self.fd).st_ino, _header(self.fd)[0]),)

    def fill_once(self, fill: Callable[[Callable[[Any], int]], Any]) -> tuple[int, int]:
        """Run `fill` unless some process has; returns where in the file its result, a buffer of bytes, starts and ends.

        `fill` is given a function that stores a buffer and returns its offset, and that any thread may call.
        """
        end, guard = _HEADER.size, threading.Lock()

        def store(data: Any) -> int:
            nonlocal end
            rest = memoryview(data)
            with guard:
                start, end = end, end + (len(rest) + 7) // 8 * 8  # keeps each one aligned
            offset = start
            while rest:
                try:
                    written = os.pwrite(self.fd, rest, offset)
                except OSError as error:
                    raise SystemLimitError(
                        f"cannot keep a snapshot's index and expanded data in {tempfile.gettempdir()}: "
                        f"{error.strerror}. Set TMPDIR to a folder with more room, or iterate instead of indexing."
                    ) from error
                rest, offset = rest[written:], offset + written
            return start

        with open(f"/proc/self/fd/{self.fd}", "rb+") as own:  # a forked child shares `fd`'s locks
            fcntl.flock(own, fcntl.LOCK_EX)
            try:
                token, start, stop = _header(self.fd)
                if not stop:
                    result = fill(store)
                    start = store(result)
                    stop = start + len(result)
                    os.pwrite(self.fd, _HEADER.pack(token, start, stop), 0)
            except BaseException:
                if not _header(self.fd)[2]:
                    os.ftruncate(self.fd, _HEADER.size)
                raise
            finally:
                fcntl.flock(own, fcntl.LOCK_UN)
        return start, stop


def _header(fd: int) -> tuple[Any, ...]:
    return _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))


def _reopen(path: str, inode: int, token: bytes) -> int | None:
    with suppress(OSError):
        if os.stat(path).st_ino == inode:
            fd = os.open(path, os.O_RDWR)
            if _header(fd)[0] == token:
                return fd
            os.close(fd)
    return None
