# cython: language_level=3
"""Maps a file so that cutting it short, as `cp` onto it does, can be noticed and is no bus error.

Beside the read-only views lies a canary: a private copy of the last page in use, with a mark in it. A truncation makes
the kernel drop even private copies, before it drops any data, so the mark is gone by the time that a view can show
another file's bytes. A read that comes while the file is still short raises SIGBUS. The handler puts zeros in place of
the canary and the views, and the read goes on. Either way, a reader that checks the mark afterwards knows.

A cut inside that last page drops nothing and only zeroes the rest of it. That shows in the tail, its last nonzero byte.
"""

import os

import cython
from cython.cimports.libc.errno import errno
from cython.cimports.libc.signal import SIGBUS, raise_
from cython.cimports.libc.stdint import uint8_t, uint64_t
from cython.cimports.libc.stdlib import calloc
from cython.cimports.libc.string import memset
from cython.cimports.posix.mman import (
    MADV_RANDOM,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)
from cython.cimports.posix.signal import SA_ONSTACK, SA_SIGINFO, sigaction, sigaction_t, siginfo_t
from cython.cimports.shmrt.datasets.structs import CANARY, MARK, RANGES, SCATTERED, SEQUENTIAL, Ranges
from cython.cimports.shmrt.memory.libc import SEQ_CST, fence, getpagesize

# The handler may walk the first list at any moment, on any thread, so its nodes are reused and never freed.
every = cython.declare(cython.pointer[Ranges], cython.NULL)
unused = cython.declare(cython.pointer[Ranges], cython.NULL)
displaced = cython.declare(sigaction_t)
catching = cython.declare(cython.bint, False)


@cython.final
@cython.cclass
class FileMapping:
    """The `size` bytes of a file, of which the first `used` matter. Unlike `mmap.mmap`, it keeps no descriptor.

    The kernel's readahead is set for a whole view, so unless `readahead` decides it there is one view of each kind.
    """

    def __init__(self, descriptor: cython.int, size: uint64_t, used: uint64_t, readahead: object) -> None:
        self._ranges = take_ranges()
        check_again()
        catch_bus_errors()
        last_page: uint64_t = (used - 1) // getpagesize() * getpagesize()
        self.canary = cython.cast(cython.pointer[uint64_t], self.add(CANARY, descriptor, last_page, 8, False))
        self.canary[0] = MARK
        self.scattered = self.add(SCATTERED, descriptor, 0, size, bool(readahead))
        self.sequential = self.add(SEQUENTIAL, descriptor, 0, size, True) if readahead is None else self.scattered
        while used > last_page and not self.scattered[used - 1]:
            used -= 1
        self.tail = self.scattered + used - 1 if used > last_page else cython.NULL

    @cython.cfunc
    def add(
        self, which: cython.int, descriptor: cython.int, offset: uint64_t, size: uint64_t, readahead: cython.bint
    ) -> cython.pointer[uint8_t]:
        sharing: cython.int = MAP_PRIVATE if which == CANARY else MAP_SHARED
        start: cython.p_void = mmap(cython.NULL, size, protection(which), sharing, descriptor, offset)
        if start == MAP_FAILED:
            code: cython.int = errno
            raise OSError(code, os.strerror(code))
        if not readahead:
            madvise(start, size, MADV_RANDOM)
        self._ranges.starts[which] = start
        fence(SEQ_CST)
        self._ranges.sizes[which] = size
        return cython.cast(cython.pointer[uint8_t], start)

    def __dealloc__(self) -> None:
        global unused
        which: cython.int
        if self._ranges:
            for which in range(RANGES):
                size: uint64_t = self._ranges.sizes[which]
                self._ranges.sizes[which] = 0
                if size:
                    munmap(self._ranges.starts[which], size)
            self._ranges.next_unused, unused = unused, self._ranges


@cython.cfunc
def take_ranges() -> cython.pointer[Ranges]:
    global every, unused
    ranges: cython.pointer[Ranges] = unused
    if ranges:
        unused = ranges.next_unused
        return ranges
    ranges = cython.cast(cython.pointer[Ranges], calloc(1, cython.sizeof(Ranges)))
    if not ranges:
        raise MemoryError
    ranges.next = every
    fence(SEQ_CST)
    every = ranges
    return ranges


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def protection(which: cython.int) -> cython.int:
    return PROT_READ | PROT_WRITE if which == CANARY else PROT_READ


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def blank(ranges: cython.pointer[Ranges], which: cython.int) -> cython.bint:
    flags: cython.int = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS
    return mmap(ranges.starts[which], ranges.sizes[which], protection(which), flags, -1, 0) != MAP_FAILED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def on_bus_error(number: cython.int, details: cython.pointer[siginfo_t], context: cython.p_void) -> cython.void:
    global catching
    which: cython.int
    was_sent: cython.bint = details.si_code <= 0
    ranges: cython.pointer[Ranges] = cython.NULL if was_sent else every
    while ranges:
        for which in range(RANGES):
            offset: uint64_t = cython.cast(uint64_t, details.si_addr) - cython.cast(uint64_t, ranges.starts[which])
            if offset < ranges.sizes[which] and blank(ranges, CANARY) and blank(ranges, which):
                return
        ranges = ranges.next
    # It is not ours, so it comes again, for the handler that was there before. Should that hand it back, it is fatal.
    sigaction(SIGBUS, cython.address(displaced), cython.NULL)
    memset(cython.address(displaced), 0, cython.sizeof(sigaction_t))
    catching = False
    if was_sent:
        raise_(SIGBUS)


@cython.cfunc
@cython.exceptval(check=False)
def catch_bus_errors() -> cython.void:
    """Called before reading, since a worker sets up its handlers (faulthandler's, PyTorch's) after it is forked."""
    global catching, displaced
    ours = cython.declare(sigaction_t)
    found = cython.declare(sigaction_t)
    if not catching:
        catching = True
        memset(cython.address(ours), 0, cython.sizeof(sigaction_t))
        ours.sa_sigaction, ours.sa_flags = on_bus_error, SA_SIGINFO | SA_ONSTACK
        sigaction(SIGBUS, cython.address(ours), cython.address(found))
        if found.sa_sigaction != on_bus_error:
            displaced = found


def check_again() -> None:
    global catching
    catching = False


os.register_at_fork(after_in_child=check_again)
