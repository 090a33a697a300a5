# cython: language_level=3
"""Clocks, deadlines and sleeping. Moments are nanoseconds on the monotonic clock.

A semaphore here is only a hint that something may have changed. A poster can die before it posts and a sleeper before
it acts, so every sleep is one short slice, after which the caller looks for itself. The semaphores are unnamed and lie
inside the segment, so they cannot leak.
"""

from numbers import Real

import cython
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec
from cython.cimports.shmrt.memory.libc import sem_clockwait, sem_getvalue, sem_init, sem_post, sem_t

from shmrt.errors import InvalidArgumentError

SECOND = cython.declare(int64_t, 1_000_000_000)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def now() -> int64_t:
    moment = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(moment))
    return moment.tv_sec * SECOND + moment.tv_nsec


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spin_until(moment: int64_t) -> cython.void:
    """Pass the time without touching shared memory, so that whoever is working keeps its cache lines."""
    while now() < moment:
        pass


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def init_semaphore(semaphore: cython.pointer[sem_t]) -> cython.void:
    sem_init(semaphore, True, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sleep_until(semaphore: cython.pointer[sem_t], moment: int64_t) -> cython.bint:
    """Sleep until woken (true), or until `moment` or a signal (false)."""
    until: timespec = timespec(tv_sec=moment // SECOND, tv_nsec=moment % SECOND)
    return sem_clockwait(semaphore, CLOCK_MONOTONIC, cython.address(until)) == 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def wake(semaphore: cython.pointer[sem_t]) -> cython.void:
    """Wake one sleeper. Wake-ups that nobody consumes do not pile up."""
    pending: cython.int = 0
    sem_getvalue(semaphore, cython.address(pending))
    if pending <= 0:
        sem_post(semaphore)


@cython.ccall
@cython.exceptval(-1, check=False)
def deadline_after(timeout: object) -> int64_t:
    """The moment at which `timeout` seconds are over, comparable with `time.monotonic_ns()`. None means never."""
    if timeout is None:
        return INT64_MAX
    seconds: cython.double = timeout if isinstance(timeout, (float, int, Real)) else -1
    if not seconds >= 0:
        raise InvalidArgumentError(f"timeout must be a number of seconds, 0 or more, or None; got {timeout!r}.")
    return now() + cython.cast(int64_t, seconds * SECOND) if seconds < SECOND else INT64_MAX
