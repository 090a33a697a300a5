# cython: language_level=3
"""A lock that survives its owner.

Invariant: `owner` is 0 or the token of the one process inside. Only three things write it:
    0 -> token      anyone, by compare-and-swap                              (acquire: lock)
    token -> 0      the owner                                                (release: lock)
    dead -> token   a waiter whose probe found the owner dead; it must repair before it releases
A death inside, or during the repair, leaves a dead token, so the next taker repairs. The dead owner's writes are all
visible by then, as the kernel drops a token only after its process has stopped. A stopped owner is alive, and keeps it.

Threads of one handle share a token, and exclude each other like anyone else. The lock is not reentrant: run no Python
code while holding it.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.shmrt.memory.layout import BUSY, INHERITED, TAKEN, Identity, Lock, LockResult
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, RELEASE, SEQ_CST, compare_exchange, load, store
from cython.cimports.shmrt.memory.liveness import is_alive
from cython.cimports.shmrt.memory.waiting import init_semaphore, now, sleep_until, spin_until, wake

FIRST_PAUSE = cython.declare(int64_t, 64)  # nanoseconds, like the two below
LAST_PAUSE = cython.declare(int64_t, 8_192)
SLICE = cython.declare(int64_t, 10_000_000)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def init_lock(lock: cython.pointer[Lock]) -> cython.void:
    """Prepare a lock in zeroed memory."""
    init_semaphore(cython.address(lock.wakeup))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _swap_owner(lock: cython.pointer[Lock], old: uint64_t, new: uint64_t) -> cython.bint:
    return compare_exchange(
        cython.address(lock.owner), cython.address(old), new, False, ACQUIRE, RELAXED
    )  # acquire: lock


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def try_acquire(lock: cython.pointer[Lock], me: cython.pointer[Identity]) -> LockResult:
    """Take the lock if that is a matter of microseconds or its owner is dead. Never sleeps."""
    if _swap_owner(lock, 0, me.number):
        return TAKEN
    owner: uint64_t = 0
    pause: int64_t = FIRST_PAUSE
    while pause <= LAST_PAUSE:
        spin_until(now() + pause)
        owner = load(cython.address(lock.owner), RELAXED)
        if not owner and _swap_owner(lock, 0, me.number):
            return TAKEN
        pause *= 2
    if owner and not is_alive(me, owner) and _swap_owner(lock, owner, me.number):
        return INHERITED
    return BUSY


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def await_release(lock: cython.pointer[Lock]) -> cython.void:
    """Sleep until the lock may be free, for one slice at most. Call it without the GIL."""
    store(cython.address(lock.has_sleepers), 1, SEQ_CST)
    if load(cython.address(lock.owner), SEQ_CST) and sleep_until(cython.address(lock.wakeup), now() + SLICE):
        store(cython.address(lock.has_sleepers), 1, RELAXED)  # the waker cleared it, but others may still sleep


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def acquire(lock: cython.pointer[Lock], me: cython.pointer[Identity]) -> LockResult:
    """Wait for the lock for one slice at most. Call it without the GIL, and check signals whenever it is BUSY."""
    result: LockResult = try_acquire(lock, me)
    if result != BUSY:
        return result
    await_release(lock)
    return try_acquire(lock, me)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def release(lock: cython.pointer[Lock]) -> cython.void:
    store(cython.address(lock.owner), 0, RELEASE)  # release: lock
    # With no full fence, a waiter that lies down at this very instant can be missed. That costs it one slice.
    if load(cython.address(lock.has_sleepers), RELAXED):
        store(cython.address(lock.has_sleepers), 0, RELAXED)
        wake(cython.address(lock.wakeup))
