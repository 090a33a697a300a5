# cython: language_level=3
# mypy: disable-error-code="attr-defined, has-type"
"""Who is alive, as told by the kernel.

A token is a number that is never reused, held as an open-file-description lock on that byte of the segment. The
kernel drops the lock when its holder dies, in whatever PID namespace. Invariant: a token that has once read as dead
stays dead, because it is locked before it is written anywhere and only its holders lock it again.

A description's locks last as long as any descriptor or mapping of it, a forked child's included. So a token's
description is never mapped, and a fork handler gives the child descriptions and tokens of its own. Lease tokens are
the exception: both sides keep them, as both still have the arrays.
"""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.libc.errno import EACCES, EAGAIN, EMFILE, errno
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdio import SEEK_SET, snprintf
from cython.cimports.posix.fcntl import F_RDLCK, F_UNLCK, F_WRLCK, O_RDWR, fcntl, flock
from cython.cimports.posix.fcntl import open as open_file
from cython.cimports.posix.unistd import close, getpid
from cython.cimports.shmrt.memory.layout import Identity
from cython.cimports.shmrt.memory.libc import (
    F_OFD_GETLK,
    F_OFD_SETLK,
    O_CLOEXEC,
    RELAXED,
    dup3,
    fetch_add,
    load,
    pthread_atfork,
)
from cython.cimports.shmrt.memory.mapping import Mapping

from shmrt.errors import ResourceClosedError, ResourceGoneError
from shmrt.memory import header
from shmrt.memory.limits import refusal

PID_BITS = cython.declare(cython.int, 22)  # a token's low bits carry its process id, for display only
GONE = cython.declare(uint64_t, header.GONE)

_forks = cython.declare(uint64_t, 0)
_ring = cython.declare(Identity)  # the descriptions that a forked child must not share; changed under the GIL
_ring.next = _ring.previous = cython.address(_ring)


@cython.cclass
class Description:
    """Another open file description of the file `fd`, closed with the last reference and not shared with children."""

    def __init__(self, fd: cython.int) -> None:
        self.identity.fd = _reopen(fd)
        if self.identity.fd < 0:
            raise refusal(errno, "open a segment")
        me: cython.pointer[Identity] = cython.address(self.identity)
        me.previous = me.next = me
        if not isinstance(self, LeaseToken):
            me.previous, me.next = cython.address(_ring), _ring.next
            me.next.previous = me
            _ring.next = me

    def __dealloc__(self) -> None:
        if self.identity.next:
            self.identity.previous.next = self.identity.next
            self.identity.next.previous = self.identity.previous
            close(self.identity.fd)

    def fileno(self) -> int:
        return self.identity.fd

    @cython.cfunc
    def draw(self, draws: cython.pointer[uint64_t]) -> object:
        self.identity.draws = draws
        if not _draw(cython.address(self.identity)):
            raise refusal(errno, "take a liveness token")
        return None


@cython.no_gc
@cython.cclass
class LeaseToken(Description):
    """The token under which a process holds memory that arrays point into."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_frozen(self) -> cython.bint:
        """After a fork both sides have the token and its arrays, so neither may free anything that it holds."""
        return self.sole_at != _forks

    @cython.cfunc
    @cython.exceptval(check=False)
    def thaw(self) -> cython.bint:
        """Whether this process is the token's only holder (again)."""
        me: cython.pointer[Identity] = cython.address(self.identity)
        if self.is_frozen() and self.parted_at != _forks:
            # Hold it through a description of our own, from which the other side's lock can be seen.
            fd: cython.int = _reopen(me.fd)
            if fd >= 0 and _try_lock(fd, F_RDLCK, me.number):
                fd, me.fd, self.parted_at = me.fd, fd, _forks
            close(fd)
        if self.is_frozen() and self.parted_at == _forks and not _is_locked(me.fd, me.number):
            self.sole_at = _forks
        return not self.is_frozen()


@cython.no_gc
@cython.cclass
class Attachment(Description):
    """One handle's mapping of a segment and its token. Hold a reference for as long as a call uses either.

    `body` points at the resource's own bytes, and `identity` is what a lock wants.
    """

    def __init__(
        self, fd: cython.int, body_offset: cython.Py_ssize_t, body_size: cython.Py_ssize_t, label: str
    ) -> None:
        Description.__init__(self, fd)
        self.label = label
        self.mapping = self.map(body_offset + body_size)
        self.body_offset = body_offset
        self.body = self.mapping.base + body_offset
        self.state = cython.cast(cython.pointer[uint64_t], self.mapping.base + cython.cast(cython.int, header.STATE_AT))

    def join(self) -> int:
        """Draw this process's token, once the header's pages are reserved."""
        self.draw(cython.cast(cython.pointer[uint64_t], self.mapping.base + cython.cast(cython.int, header.DRAWS_AT)))
        return self.identity.number

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def check(self) -> cython.int:
        """Raise unless the handle is open and its resource still exists."""
        if self.closed:
            raise ResourceClosedError(f"this handle of {self.label} is closed. Attach again to go on using it.")
        if load(self.state, RELAXED) == GONE:
            raise ResourceGoneError(f"{self.label} has been unlinked or replaced. Create it or attach to it again.")
        if not self.identity.number:
            raise refusal(EMFILE, f"use {self.label} after a fork")
        return 0

    @cython.cfunc
    def map(self, size: cython.Py_ssize_t) -> Mapping:
        lockless: Description = Description(self.identity.fd)
        return Mapping(lockless.identity.fd, size)

    @cython.cfunc
    def new_lease_token(self) -> LeaseToken:
        token: LeaseToken = LeaseToken(self.identity.fd)
        token.draw(self.identity.draws)
        token.sole_at, token.dropped = _forks, []
        return token


def closed_attachment(label: str) -> Attachment:
    """What a closed handle has in place of its attachment: it holds nothing, and `check` raises."""
    attachment: Attachment = Attachment.__new__(Attachment)
    attachment.label, attachment.closed, attachment.identity.fd = label, True, -1
    return attachment


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_alive(me: cython.pointer[Identity], token: uint64_t) -> cython.bint:
    """Costs a system call. A probe that fails counts as alive, so that nobody is robbed."""
    return token == me.number or _is_locked(me.fd, token)  # a description cannot see its own locks


def share_byte(fd: cython.int, byte: cython.long) -> bool:
    """Share-lock one byte for as long as `fd`'s description lasts. False if another has locked it exclusively."""
    return _lock_or_raise(fd, F_RDLCK, byte)


def while_locking(fd: cython.int, byte: cython.long, action: Callable[[], Any]) -> Any:
    """Lock one byte exclusively and return `action()`, or None if anyone else has a lock on it.

    Compiled, so that no interrupt and no traceback can make the lock outlast the call.
    """
    locker: Description = Description(fd)
    return action() if _lock_or_raise(locker.identity.fd, F_WRLCK, byte) else None


@cython.cfunc
def _lock_or_raise(fd: cython.int, kind: cython.short, byte: cython.long) -> cython.bint:
    if _try_lock(fd, kind, byte):
        return True
    if errno in (EAGAIN, EACCES):
        return False
    raise refusal(errno, "lock a segment")


def find_lock(fd: cython.int, start: cython.long, length: cython.long = 1) -> int | None:
    """Some byte in the range that another description has locked, if there is one."""
    probe: flock = _range(F_WRLCK, start, length)
    if fcntl(fd, F_OFD_GETLK, cython.address(probe)):
        raise refusal(errno, "probe a segment's locks")
    return None if probe.l_type == F_UNLCK else max(probe.l_start, start)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def serial_of(token: uint64_t) -> uint64_t:
    """Tokens drawn one after another have consecutive serials."""
    return token >> PID_BITS


def process_id(token: uint64_t) -> int:
    """The id that the token's process has in its own PID namespace."""
    return token & ((1 << PID_BITS) - 1)


def attached_processes(fd: int) -> list[int]:
    """The ids of the processes that hold tokens through descriptions other than `fd`'s."""
    pids = set()
    ranges = [(1 << PID_BITS, 1 << 62)]
    while ranges:
        start, stop = ranges.pop()
        if start < stop and (token := find_lock(fd, start, stop - start)) is not None:
            pids.add(process_id(token))
            ranges += [(start, token), (token + 1, stop)]
    return sorted(pids)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _range(kind: cython.short, start: cython.long, length: cython.long) -> flock:
    return flock(l_type=kind, l_whence=SEEK_SET, l_start=start, l_len=length, l_pid=0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _try_lock(fd: cython.int, kind: cython.short, byte: cython.long) -> cython.bint:
    request: flock = _range(kind, byte, 1)
    return fcntl(fd, F_OFD_SETLK, cython.address(request)) == 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_locked(fd: cython.int, byte: cython.long) -> cython.bint:
    probe: flock = _range(F_WRLCK, byte, 1)
    return fcntl(fd, F_OFD_GETLK, cython.address(probe)) != 0 or probe.l_type != F_UNLCK


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _reopen(fd: cython.int) -> cython.int:
    path = cython.declare(cython.char[32])
    snprintf(path, 32, b"/proc/self/fd/%d", fd)
    return open_file(path, O_RDWR | O_CLOEXEC)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _draw(me: cython.pointer[Identity]) -> cython.bint:
    number: uint64_t = (fetch_add(me.draws, 1, RELAXED) + 1) << PID_BITS | getpid()
    me.number = number if _try_lock(me.fd, F_RDLCK, number) else 0
    return me.number != 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _before_fork() -> cython.void:
    global _forks
    _forks += 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _after_fork_in_child() -> cython.void:
    me: cython.pointer[Identity] = _ring.next
    while me != cython.address(_ring):
        me.number = 0
        fd: cython.int = _reopen(me.fd)
        if fd < 0:
            close(me.fd)
            me.fd = -1
        else:
            dup3(fd, me.fd, O_CLOEXEC)
            close(fd)
            if me.draws:
                _draw(me)
        me = me.next


# Unlike os.register_at_fork, this leaves other threads no gap, and covers servers that fork from C.
pthread_atfork(_before_fork, cython.NULL, _after_fork_in_child)
