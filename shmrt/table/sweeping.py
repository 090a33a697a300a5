# cython: language_level=3
"""Going through all the entries: to list them beside live writers, and to move them into a new generation."""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shmrt.memory.layout import BUSY, Lock
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, fence, load, prefetch
from cython.cimports.shmrt.memory.lock import acquire, release
from cython.cimports.shmrt.table.columns import append_record
from cython.cimports.shmrt.table.groups import claim, hash_slot, next_group, passers, publish
from cython.cimports.shmrt.table.heap import bytes_at, footprint, prefetch_records, record_at
from cython.cimports.shmrt.table.layout import (
    CROWDED,
    DAMAGED,
    DONE,
    FIRST_SLOT,
    FULL,
    HEAP_FULL,
    IN_ROW,
    IN_SLOT,
    NO_MEMORY,
    PATIENCE,
    REACH,
    SPILLED,
    STALE,
    STATE,
    STRIPES,
    TAGS,
    Batch,
    Generation,
    Items,
    Place,
    Status,
    Words,
    trailing_zeros,
    uint128_t,
)
from cython.cimports.shmrt.table.reading import deliver
from cython.cimports.shmrt.table.stripes import next_id, set_tally, share_out

LEAD = cython.declare(cython.size_t, 160)  # groups; a little more than the longest step of a probe


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _occupied(group: Words) -> uint64_t:
    return load(group + TAGS, ACQUIRE) & cython.cast(uint64_t, 0x80808080808080)  # acquire: entry


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _first_slot(generation: cython.pointer[Generation], group: Words, occupied: uint64_t) -> Words:
    return group + FIRST_SLOT + (trailing_zeros(occupied) >> 3) * generation.form.slot_words


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_ahead(generation: cython.pointer[Generation], index: uint64_t) -> cython.void:
    """The groups that probes from here lead to, and the records of the groups just ahead."""
    group: Words = generation.groups + index * generation.form.group_words
    offset: cython.size_t
    for offset in range(0, generation.form.group_words, 8):
        prefetch(group + LEAD * generation.form.group_words + offset)
    if (generation.form.spills or generation.form.home != IN_SLOT) and index + 4 < generation.group_count:
        group += 4 * generation.form.group_words
        occupied: uint64_t = _occupied(group)
        while occupied:
            prefetch_records(generation, _first_slot(generation, group, occupied))
            occupied &= occupied - 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _deliver_key(
    generation: cython.pointer[Generation], slot: Words, out: cython.pointer[Items], index: cython.size_t
) -> Status:
    words = cython.declare(uint64_t[2])
    target: cython.p_char = out.data + index * out.stride
    length: cython.size_t = out.stride
    words[0] = load(slot, RELAXED)
    if length == 8:
        cython.cast(Words, target)[0] = words[0]
        return DONE
    if length < 8:
        while length:
            length -= 1
            target[length] = words[0] >> 8 * length
        return DONE
    words[1] = load(slot + 1, RELAXED)
    if generation.form.spills and words[1] >> 56 == SPILLED:
        stored: cython.p_char = record_at(generation, words[1] << 8 >> 8, cython.address(length))
        if not stored or (generation.form.key_bytes and length != out.stride):
            return STALE
        if generation.form.key_bytes:
            memcpy(target, stored, length)
            return DONE
        words[1] = cython.cast(uint64_t, SPILLED) << 56 | out.used
        if not append_record(out, stored, length):
            return NO_MEMORY
    memcpy(target, words, out.stride)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _collect(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    room: cython.size_t,
    group: Words,
    home: uint64_t,
    lane: cython.int,
) -> Status:
    """Append the entries of `group` that have this home and, unless it is -1, this lane."""
    state: uint64_t = load(group + STATE, ACQUIRE)  # acquire: reuse
    occupied: uint64_t = _occupied(group)
    status: Status = DONE
    while occupied and status == DONE:
        slot: Words = _first_slot(generation, group, occupied)
        occupied &= occupied - 1
        hash: uint64_t = hash_slot(generation, slot)
        if cython.cast(uint64_t, cython.cast(uint128_t, hash) * generation.group_count >> 64) != home:
            continue
        if lane >= 0 and cython.cast(cython.int, hash >> 7 & 7) != lane:
            continue
        if batch.count == room:
            return FULL
        status = _deliver_key(generation, slot, batch.keys, batch.count)
        if status == DONE and batch.out:
            status = deliver(generation, load(slot + generation.form.key_words, ACQUIRE), batch.out, batch.count)
        batch.count += 1
    fence(ACQUIRE)  # acquire: reuse
    if load(group + STATE, RELAXED) != state:
        return STALE
    return DAMAGED if status == STALE else status


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _collect_home(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    room: cython.size_t,
    home: uint64_t,
    stripe: uint64_t,
) -> Status:
    """Append the entries whose probes start at `home`. Every insert among them moves its version, so none repeats."""
    start: Words = generation.groups + home * generation.form.group_words
    state: uint64_t = load(start + STATE, ACQUIRE)
    status: Status = _collect(generation, batch, room, start, home, -1)
    counts: uint64_t = state << 32 >> 32
    while counts and status == DONE:
        lane: cython.int = trailing_zeros(counts) >> 2
        counts &= ~(cython.cast(uint64_t, 15) << 4 * lane)
        route: uint64_t = stripe << generation.stripe_shift << 32 | lane << 7  # as much of a hash as steers a probe
        group: Words = start
        _step: uint64_t
        for _step in range(1, min(generation.stripe_groups, REACH)):
            group = next_group(generation, group, route)
            status = _collect(generation, batch, room, group, home, lane)
            if status != DONE or not passers(load(group + STATE, RELAXED), route):
                break
    return status if load(start + STATE, RELAXED) == state else STALE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def scan(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    cursor: Words,
    room: cython.size_t,
    budget: cython.size_t,
) -> Status:
    """Append entries from the home group `cursor` on, up to `room` of them or about `budget` bytes of records.

    Over a whole scan, a key that is there throughout comes once, and any other at most once.
    """
    attempts: cython.int = 0
    stripe: uint64_t = cursor[0] // generation.stripe_groups
    while cursor[0] < generation.group_count:
        count: cython.size_t = batch.count
        key_bytes: cython.size_t = batch.keys.used
        value_bytes: cython.size_t = batch.out.used if batch.out else 0
        if key_bytes + value_bytes > budget:
            break
        stripe += cursor[0] == (stripe + 1) * generation.stripe_groups
        _prefetch_ahead(generation, cursor[0])
        attempts += 1
        lock: cython.pointer[Lock] = generation.gate.locks + stripe
        locked: cython.bint = attempts % PATIENCE == 0 and acquire(lock, generation.me) != BUSY
        status: Status = _collect_home(generation, batch, room, cursor[0], stripe)
        if locked:
            release(lock)
        if status == DONE:
            cursor[0] += 1
            attempts = 0
            continue
        batch.count, batch.keys.used = count, key_bytes
        if batch.out:
            batch.out.used = value_bytes
        if status != STALE:
            return DONE if status == FULL else status
    return DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _move_record(
    old: cython.pointer[Generation],
    new: cython.pointer[Generation],
    stripe: uint64_t,
    offset: uint64_t,
    is_row: cython.bint,
) -> uint64_t:
    """The new offset, or 0 if the new heap is full."""
    length: cython.size_t = old.form.value_bytes if is_row else cython.cast(Words, old.base + offset)[0]
    size: cython.size_t = footprint(length, is_row)
    moved: uint64_t = new.header.top
    if not bytes_at(new, moved, size):
        return 0
    memcpy(new.base + moved, old.base + offset, length if is_row else length + 8)
    new.header.top += size
    new.stripes[stripe].live += size
    return moved


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def migrate(old: cython.pointer[Generation], new: cython.pointer[Generation]) -> Status:
    """Copy everything from `old`, whose stripes are locked, to `new`, which is empty and unpublished.

    Under the same salt the entries keep their order, so both sides are read and written almost in sequence.
    """
    counts = cython.declare(uint64_t[32])
    lasts = cython.declare(Place[32])
    memset(counts, 0, cython.sizeof(counts))
    key_words: cython.size_t = old.form.key_words
    coming: Words = new.groups
    scale: cython.double = new.group_count * new.form.group_words / cython.cast(cython.double, old.group_count)
    index: uint64_t
    stripe: uint64_t
    for index in range(old.group_count):
        _prefetch_ahead(old, index)
        horizon: Words = new.groups + cython.cast(cython.size_t, (index + LEAD) * scale)
        while coming < horizon and scale < 256:  # a much larger table is hardly touched
            prefetch(coming)
            coming += 8
        group: Words = old.groups + index * old.form.group_words
        occupied: uint64_t = _occupied(group)
        while occupied:
            slot: Words = _first_slot(old, group, occupied)
            occupied &= occupied - 1
            hash: uint64_t = hash_slot(new, slot)
            stripe = hash >> 32 >> new.stripe_shift
            place: cython.pointer[Place] = lasts + stripe
            if not claim(new, hash, place):
                return CROWDED
            place.slot[0] = slot[0]
            place.slot[key_words - 1] = slot[key_words - 1]
            place.slot[old.form.slot_words - 1] = slot[old.form.slot_words - 1]
            if old.form.home != IN_SLOT:
                place.slot[key_words] = _move_record(old, new, stripe, slot[key_words], old.form.home == IN_ROW)
                if not place.slot[key_words]:
                    return HEAP_FULL
            if old.form.spills and slot[1] >> 56 == SPILLED:
                moved: uint64_t = _move_record(old, new, stripe, slot[1] << 8 >> 8, False)
                if not moved:
                    return HEAP_FULL
                place.slot[1] = cython.cast(uint64_t, SPILLED) << 56 | moved
            publish(hash, place)
            counts[stripe] += 1
    for stripe in range(STRIPES):
        if counts[stripe]:
            set_tally(new, stripe, lasts + stripe, counts[stripe] - 1)
    share_out(new, 0)
    new.header.ids = next_id(old) << 8
    return DONE
