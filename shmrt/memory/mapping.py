# cython: language_level=3
"""A shared mapping of a file, and the reservation of its pages.

Invariant: only reserved pages are ever touched, since touching any other on a full tmpfs is a bus error.
A mapping has no `close`: it goes with its last reference, so no view or running call can outlive it.
"""

import cython
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.libc.errno import EINTR, errno
from cython.cimports.posix.mman import (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)
from cython.cimports.shmrt.memory.libc import FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, fallocate, getpagesize

from shmrt.memory.limits import refusal, require_room, reservation_error

HUGE_PAGE = cython.declare(cython.Py_ssize_t, 2 << 20)
MADV_COLLAPSE = cython.declare(cython.int, 25)  # older headers lack it, and older kernels refuse it harmlessly


@cython.cclass
class Mapping:
    """The first `size` bytes of the file `fd`, as a writable buffer. The file may be shorter for now.

    The mapping keeps `fd`'s open file description alive, and with it any lock on that description.
    """

    def __init__(self, fd: cython.int, size: cython.Py_ssize_t) -> None:
        # A huge page can only be mapped at a multiple of its size, so ask for more and trim both ends.
        length: cython.Py_ssize_t = round_up(size, getpagesize())
        span = cython.cast(
            cython.p_char, mmap(cython.NULL, length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        )
        if span == MAP_FAILED:
            raise refusal(errno, f"map {size:,} bytes")
        lead: cython.Py_ssize_t = -cython.cast(cython.Py_ssize_t, span) & (HUGE_PAGE - 1)
        if mmap(span + lead, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED:
            code: cython.int = errno
            munmap(span, length + HUGE_PAGE)
            raise refusal(code, f"map {size:,} bytes")
        munmap(span, lead)
        munmap(span + lead + length, HUGE_PAGE - lead)
        self.base = span + lead
        self.size = size

    def __dealloc__(self) -> None:
        if self.base:
            munmap(self.base, self.size)

    def __getbuffer__(self, view: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore[no-untyped-def]
        PyBuffer_FillInfo(view, self, self.base, self.size, False, flags)

    def reserve(self, fd: cython.int, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> None:
        """Back `start` (a multiple of the page size) to `stop` with pages, or raise and back none of it."""
        require_room(fd, stop - start)
        with cython.nogil:
            code: cython.int = reserve_pages(fd, self.base, start, stop)
        if code:
            raise reservation_error(fd, code, stop - start)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def give_back(fd: cython.int, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> cython.void:
    """Return pages to the system. No process may touch them until they are reserved again."""
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, stop - start)


@cython.ccall
@cython.nogil
@cython.exceptval(check=False)
def round_up(size: cython.Py_ssize_t, unit: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """To a multiple of `unit`, a power of two."""
    return (size + unit - 1) & -unit


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def reserve_pages(fd: cython.int, base: cython.p_char, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> cython.int:
    """Returns an errno, or 0. Collapsing a nearly empty range is the cheapest way to get zeroed huge pages."""
    first: cython.Py_ssize_t = start
    while start < stop:
        step: cython.Py_ssize_t = min(round_up(start + 1, HUGE_PAGE), stop) - start
        if step == HUGE_PAGE and fallocate(fd, 0, start + step - 1, 1) == 0:
            madvise(base + start, step, MADV_COLLAPSE)
        if fallocate(fd, 0, start, step) == 0:
            start += step
        elif errno != EINTR:
            code: cython.int = errno
            give_back(fd, first, stop)
            return code
    return 0
