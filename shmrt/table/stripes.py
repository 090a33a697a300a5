# cython: language_level=3
"""The stripes' locks, and the counters that must stay exact whenever a writer dies.

The count of entries. Before a tag is set or cleared, one store to the stripe's tally names that slot and counts all the
others. The count is always the tally's count, plus one if that slot is occupied. There is nothing to repair.

The next id. Its writer holds the id lock and the stripe's, and goes:
    tally names the empty slot;  ids = (n, this stripe);  set the tag;  ids = (n + 1, no stripe)
While `ids` names a stripe, the next id is n, plus one if the slot in that stripe's tally is occupied. Whoever locks
that stripe after a death writes this down first. It is one store, so a second death changes nothing.
Before a value is inserted by other means, `id_floor` is raised past it, and no id below that is given.

The load factor. A stripe takes entries up to its quota, and the quotas never add up to more than the limit.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.shmrt.memory.layout import BUSY, Lock, LockResult
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, RELEASE, load, store
from cython.cimports.shmrt.memory.lock import acquire, release, try_acquire
from cython.cimports.shmrt.table.layout import (
    BLOCKED,
    DONE,
    MOVED,
    TAGS,
    Generation,
    Place,
    Status,
    Stripe,
    Words,
    trailing_zeros,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _first_group(generation: cython.pointer[Generation], stripe: cython.size_t) -> Words:
    return generation.groups + stripe * generation.stripe_groups * generation.form.group_words


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_occupied(generation: cython.pointer[Generation], stripe: cython.size_t, tally: uint64_t) -> uint64_t:
    group: Words = _first_group(generation, stripe) + (tally >> 35)
    return load(group + TAGS, ACQUIRE) >> (8 * (tally >> 32 & 7) + 7) & 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def count_stripe(generation: cython.pointer[Generation], stripe: cython.size_t) -> uint64_t:
    """Needs no lock."""
    while True:
        tally: uint64_t = load(cython.address(generation.stripes[stripe].tally), ACQUIRE)
        count: uint64_t = (tally << 32 >> 32) + _is_occupied(generation, stripe, tally)
        if load(cython.address(generation.stripes[stripe].tally), RELAXED) == tally:
            return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def count_entries(generation: cython.pointer[Generation]) -> uint64_t:
    total: uint64_t = 0
    stripe: cython.size_t
    for stripe in range(generation.stripe_count):
        total += count_stripe(generation, stripe)
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def set_tally(
    generation: cython.pointer[Generation], stripe: cython.size_t, place: cython.pointer[Place], others: uint64_t
) -> cython.void:
    offset: uint64_t = place.group - _first_group(generation, stripe)
    store(cython.address(generation.stripes[stripe].tally), offset << 35 | place.index << 32 | others, RELEASE)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def next_id(generation: cython.pointer[Generation]) -> uint64_t:
    """Needs no lock."""
    floor: uint64_t = load(cython.address(generation.header.id_floor), RELAXED)
    while True:
        ids: uint64_t = load(cython.address(generation.header.ids), ACQUIRE)
        if not ids & 0xFF:
            return max(ids >> 8, floor)
        stripe: cython.size_t = (ids - 1) & (generation.stripe_count - 1)
        taken: uint64_t = _is_occupied(
            generation, stripe, load(cython.address(generation.stripes[stripe].tally), ACQUIRE)
        )
        if load(cython.address(generation.header.ids), RELAXED) == ids:
            return max((ids >> 8) + taken, floor)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def all_stripes(generation: cython.pointer[Generation]) -> uint64_t:
    return (cython.cast(uint64_t, 1) << generation.stripe_count) - 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def lock_stripes(generation: cython.pointer[Generation], mask: uint64_t, may_sleep: cython.bint) -> Status:
    """Take the locks in `mask`, lowest first. Unless this is DONE none is held: it is BLOCKED or MOVED."""
    wanted: uint64_t = mask
    while wanted:
        lock: cython.pointer[Lock] = generation.gate.locks + trailing_zeros(wanted)
        result: LockResult = acquire(lock, generation.me) if may_sleep else try_acquire(lock, generation.me)
        if result == BUSY:
            unlock_stripes(generation, mask ^ wanted)
            return BLOCKED
        wanted &= wanted - 1
    if load(cython.address(generation.gate.current), ACQUIRE) != generation.number:
        unlock_stripes(generation, mask)
        return MOVED
    assigning: uint64_t = load(cython.address(generation.header.ids), RELAXED) & 0xFF
    if assigning and mask >> (assigning - 1) & 1:  # its writer would hold that lock, were it alive
        store(cython.address(generation.header.ids), next_id(generation) << 8, RELEASE)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unlock_stripes(generation: cython.pointer[Generation], mask: uint64_t) -> cython.void:
    while mask:
        release(generation.gate.locks + trailing_zeros(mask))
        mask &= mask - 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def share_out(generation: cython.pointer[Generation], needy: cython.size_t) -> cython.bint:
    """Divide the room that is left among the stripes, all of them locked. False if there is none."""
    stripes: cython.pointer[Stripe] = generation.stripes
    room: int64_t = generation.header.plan.limit
    stripe: cython.size_t
    for stripe in range(generation.stripe_count):
        store(cython.address(stripes[stripe].quota), count_stripe(generation, stripe), RELEASE)
        room -= stripes[stripe].quota
    if room <= 0:
        return False
    for stripe in range(generation.stripe_count):
        share: uint64_t = room // generation.stripe_count + (room % generation.stripe_count if stripe == needy else 0)
        store(cython.address(stripes[stripe].quota), stripes[stripe].quota + share, RELEASE)
    return True
