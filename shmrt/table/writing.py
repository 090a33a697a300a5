# cython: language_level=3
"""Writing a batch: which keys go in what order, and under which locks. changes.py then changes each.

A batch is cut into blocks, and each block is sorted by stripe, so that one lock serves a run of keys. The sort is
stable, which keeps the changes of any one key in order. Whatever needs Python, such as growth or a look at signals, is
a status: `write` lets go of its locks and returns, and goes on from `progress` when it is called again.
"""

import cython
from cython.cimports.libc.stdint import uint8_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memset
from cython.cimports.shmrt.memory.libc import RELAXED, compare_exchange, load
from cython.cimports.shmrt.table.changes import change_run, next_stripe
from cython.cimports.shmrt.table.groups import (
    hash_keys,
    prefetch_homes,
)
from cython.cimports.shmrt.table.keys import load_keys
from cython.cimports.shmrt.table.layout import (
    ADD,
    ASSIGN_ID,
    BURST,
    DONE,
    FULL,
    ID_LOCK,
    INT64,
    OVER_QUOTA,
    PAUSED,
    PUT,
    PUT_IF_ABSENT,
    REMOVE,
    SMALLEST_BLOCK,
    STRIPES,
    WRITE_BLOCK,
    Batch,
    Generation,
    Progress,
    Status,
    Words,
)
from cython.cimports.shmrt.table.reading import read
from cython.cimports.shmrt.table.stripes import (
    all_stripes,
    lock_stripes,
    share_out,
    unlock_stripes,
)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _hash_block(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> cython.void:
    count: cython.size_t = progress.stop - progress.start
    load_keys(generation, batch.keys, progress.start, count, progress.firsts, progress.seconds)
    hash_keys(generation, count, progress.firsts, progress.seconds, progress.hashes)
    progress.salt = generation.salt


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sort_by_stripe(generation: cython.pointer[Generation], progress: cython.pointer[Progress]) -> cython.void:
    """Starts from the first key's stripe, so that writers do not all queue for the same lock."""
    starts = cython.declare(cython.uint[33])
    memset(starts, 0, cython.sizeof(starts))
    hashes: Words = progress.hashes
    shift: cython.int = generation.stripe_shift
    first: cython.size_t = hashes[0] >> 32 >> shift
    last: cython.size_t = generation.stripe_count - 1
    i: cython.size_t
    for i in range(progress.length):
        starts[((hashes[i] >> 32 >> shift) - first & last) + 1] += 1
    for i in range(STRIPES):
        starts[i + 1] += starts[i]
    for i in range(progress.length):
        rank: cython.size_t = (hashes[i] >> 32 >> shift) - first & last
        progress.order[starts[rank]] = i
        starts[rank] += 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _id_floor(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> uint64_t:
    """One past the largest of the block's values, so that `assign_ids` does not give out one of them."""
    width: cython.size_t = generation.form.value_bytes
    stride: cython.size_t = batch.values.stride
    sign: uint64_t = cython.cast(uint64_t, generation.form.number <= INT64) << 8 * width - 1
    limit: uint64_t = generation.form.id_limit
    floor: uint64_t = 0
    value: uint64_t
    position: cython.size_t
    for position in range(progress.length):
        i: cython.size_t = position if progress.operation == PUT else progress.order[position]
        source: cython.p_char = batch.values.data + (progress.start + i) * stride
        if width == 8:
            value = cython.cast(Words, source)[0]
        elif width == 4:
            value = cython.cast(cython.pointer[uint32_t], source)[0]
        else:
            value = cython.cast(cython.pointer[uint16_t], source)[0] if width == 2 else cython.cast(uint8_t, source[0])
        floor = max(floor, (min(value, limit - 1) + 1) * (value & sign == 0))
    return floor


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _begin_block(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> Status:
    # A sorted block fills the stripes one after another, so it must be small beside the table.
    size: cython.size_t = min(max(generation.header.plan.buckets // 16, SMALLEST_BLOCK), WRITE_BLOCK)
    progress.start, progress.stop = progress.stop, min(progress.stop + size, batch.count)
    progress.position, progress.prefetched, progress.length = 0, 0, progress.stop - progress.start
    i: cython.size_t
    if progress.operation in (PUT_IF_ABSENT, ASSIGN_ID):  # keys that are there need no lock, and new ids go in order
        reading: Batch = batch[0]
        reading.values, reading.found, reading.missing = cython.NULL, progress.found - progress.start, 0
        status: Status = read(generation, cython.address(reading), progress.start, progress.stop)
        progress.length = 0
        if status != DONE or not reading.missing:
            return status
        for i in range(progress.stop - progress.start):
            progress.order[progress.length] = i
            progress.length += not progress.found[i]
    _hash_block(generation, batch, progress)
    if progress.length == 1 == progress.stop - progress.start:
        progress.order[0] = 0
    elif progress.operation in (PUT, ADD, REMOVE):
        _sort_by_stripe(generation, progress)
    prefetch_homes(generation, progress.hashes, progress.order, min(progress.length, BURST))
    if generation.form.id_limit and progress.operation in (PUT, PUT_IF_ABSENT):
        progress.id_floor = _id_floor(generation, batch, progress)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _locks_needed(generation: cython.pointer[Generation], progress: cython.pointer[Progress]) -> uint64_t:
    """One stripe for a sorted block. An unsorted one takes all of its stripes at once, rather than one for each key."""
    one: uint64_t = 1
    if progress.operation in (PUT, ADD, REMOVE):
        return one << next_stripe(generation, progress)
    mask: uint64_t = one << ID_LOCK if progress.operation == ASSIGN_ID else 0
    position: cython.size_t
    for position in range(progress.position, progress.length):
        mask |= one << (progress.hashes[progress.order[position]] >> 32 >> generation.stripe_shift)
    return mask


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _write_locked(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> Status:
    mask: uint64_t = _locks_needed(generation, progress)
    status: Status = lock_stripes(generation, mask, progress.may_sleep)
    if (
        status == DONE
        and progress.operation == ASSIGN_ID
        and load(cython.address(generation.header.ids), RELAXED) & 0xFF
    ):
        unlock_stripes(generation, mask)  # a writer died over an id in some other stripe, and locking that settles it
        mask |= all_stripes(generation)
        status = lock_stripes(generation, mask, progress.may_sleep)
    if status != DONE:
        return status
    floor: Words = cython.address(generation.header.id_floor)
    seen: uint64_t = load(floor, RELAXED)
    while seen < progress.id_floor:
        if compare_exchange(floor, cython.address(seen), progress.id_floor, False, RELAXED, RELAXED):
            break
    while status == DONE and progress.position < progress.length and mask >> next_stripe(generation, progress) & 1:
        status = change_run(generation, batch, progress)
    unlock_stripes(generation, mask)
    if status == OVER_QUOTA:
        status = lock_stripes(generation, all_stripes(generation), progress.may_sleep)
        if status == DONE:
            status = DONE if share_out(generation, next_stripe(generation, progress)) else FULL
            unlock_stripes(generation, all_stripes(generation))
    return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> Status:
    """Go on with the batch until it is DONE or something is in the way."""
    pause: cython.size_t = progress.stop + 64 * WRITE_BLOCK
    status: Status = DONE
    if progress.position < progress.length and progress.salt != generation.salt:
        _hash_block(generation, batch, progress)  # the runs fall apart, which is slow but right
    while status == DONE:
        if progress.position < progress.length:
            status = _write_locked(generation, batch, progress)
        elif progress.stop == batch.count:
            break
        else:
            status = _begin_block(generation, batch, progress) if progress.stop < pause else PAUSED
    return status
