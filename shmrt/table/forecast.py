# cython: language_level=3
"""How much room a batch will take, however often its keys repeat. Other writers can make any answer out of date."""

import math
from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.shmrt.table.groups import find, hash_keys
from cython.cimports.shmrt.table.heap import footprint, record_at
from cython.cimports.shmrt.table.keys import load_keys, locate_bytes
from cython.cimports.shmrt.table.layout import (
    DONE,
    IN_RECORD,
    IN_ROW,
    LARGEST_CHUNK,
    PUT_IF_ABSENT,
    READ_BLOCK,
    STRIPES,
    Batch,
    Block,
    Generation,
    Header,
    Key,
    Operation,
    Place,
    Stripe,
    Words,
    fstatvfs,
    statvfs,
)
from cython.cimports.shmrt.table.stripes import count_entries, count_stripe

cnp.import_array()


@cython.cfunc
def fewest_new_keys(generation: cython.pointer[Generation], batch: cython.pointer[Batch], start: cython.size_t) -> Any:
    """A number that the distinct absent keys from `start` on are all but sure to reach. Long batches are sampled."""
    sampling: cython.int = max(int(batch.count - start).bit_length() - 16, 0)
    hashes = _survey(generation, batch, start, sampling)[0]
    seen = int(np.count_nonzero(np.diff(np.sort(hashes)))) + bool(len(hashes))
    return int(max(seen - 4 * math.sqrt(seen), 0)) << sampling if sampling else seen


@cython.cfunc
@cython.exceptval(check=False)
def may_run_out(generation: cython.pointer[Generation], batch: cython.pointer[Batch]) -> cython.bint:
    """Whether the worst that the batch could need is more than /dev/shm has. Quick, since every batch asks."""
    header: cython.pointer[Header] = generation.header
    heap: cython.double = batch.keys.used
    if generation.form.key_bytes > 16:
        heap += batch.count * (generation.form.key_bytes + 16)
    if generation.form.home == IN_ROW:
        heap += batch.count * footprint(generation.form.value_bytes, True)
    elif generation.form.home == IN_RECORD:
        heap += batch.values.used * (1 if batch.values.stride else batch.count)
    has_heap: cython.bint = not heap or header.top + 2 * heap + STRIPES * LARGEST_CHUNK <= header.reserved
    has_slots: cython.bint = count_stripe(generation, 0) + batch.count <= generation.stripes[0].quota
    space = cython.declare(statvfs)
    if (has_heap and has_slots) or fstatvfs(generation.me.fd, cython.address(space)) or not space.f_blocks:
        return False
    free: cython.double = space.f_bavail * space.f_frsize
    slots: cython.double = batch.count * cython.cast(cython.double, header.plan.heap_start) / (header.plan.limit + 1)
    if 4 * (header.reserved + slots + heap) < free:
        return False
    if count_entries(generation) + batch.count > header.plan.limit:
        return True
    return not has_heap and (2 * heap + STRIPES * LARGEST_CHUNK > free or header.top + 2 * heap > header.span)


@cython.cfunc
def room_needed(generation: cython.pointer[Generation], batch: cython.pointer[Batch], operation: Operation) -> tuple:  # type: ignore[type-arg]
    """The entries that there will be after the batch, and the bytes that it will cut from the heap."""
    hashes, sizes, swelling, largest = _survey(generation, batch, 0, 0)
    firsts = np.unique(hashes, return_index=True)[1]
    entries, heap = count_entries(generation) + len(firsts), int(sizes[firsts].sum())
    if operation != PUT_IF_ABSENT:  # an overwrite takes its new record before it frees the old
        heap += swelling + largest * min(batch.count - len(firsts), generation.stripe_count)
    if entries <= generation.header.plan.limit:  # so the heap stays, and with it the free lists
        heap -= _freed_bytes(generation)
    if heap <= 0:
        return entries, 0
    size = generation.header.top - generation.header.plan.heap_start + heap
    return entries, heap + min(size // 16, STRIPES * LARGEST_CHUNK)  # what chunks can hold back


@cython.cfunc
@cython.exceptval(check=False)
def _freed_bytes(generation: cython.pointer[Generation]) -> int64_t:
    freed: int64_t = generation.header.top - generation.header.plan.heap_start
    number: cython.size_t
    for number in range(generation.stripe_count):
        stripe: cython.pointer[Stripe] = generation.stripes + number
        freed -= stripe.live + (stripe.end - stripe.cursor if stripe.end > stripe.cursor else 0)
    return freed


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _value_size(generation: cython.pointer[Generation], batch: cython.pointer[Batch], index: cython.size_t) -> uint64_t:
    if generation.form.home == IN_RECORD:
        offset: uint64_t = cython.cast(Words, batch.values.data + index * batch.values.stride)[0]
        return footprint(cython.cast(Words, batch.values.arena + offset)[0], False)
    return footprint(generation.form.value_bytes, True) if generation.form.home == IN_ROW else 0


@cython.cfunc
def _survey(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], start: cython.size_t, sampling: cython.int
) -> Any:
    """Of one hash in `2 ** sampling`: the absent keys' hashes and heap bytes, the bytes of the new values that cannot
    reuse what present keys free, and the largest value.
    """
    sample: cnp.ndarray = np.empty((batch.count - start, 2), np.uint64)  # most of it may never be touched
    pairs: Words = cython.cast(Words, cnp.PyArray_DATA(sample))
    mask: uint64_t = ((1 << sampling) - 1) << 10
    block = cython.declare(Block)
    key = cython.declare(Key)
    place = cython.declare(Place)
    length: cython.size_t = 0
    taken: cython.size_t = 0
    swelling: uint64_t = 0
    largest: uint64_t = 0
    i: cython.size_t
    with cython.nogil:
        while start < batch.count:
            count: cython.size_t = min(batch.count - start, READ_BLOCK)
            load_keys(generation, batch.keys, start, count, block.firsts, block.seconds)
            hash_keys(generation, count, block.firsts, block.seconds, block.hashes)
            for i in range(count):
                if block.hashes[i] & mask:
                    continue
                key.first, key.second, key.hash = block.firsts[i], block.seconds[i], block.hashes[i]
                locate_bytes(generation, batch.keys, start + i, cython.address(key))
                size: uint64_t = _value_size(generation, batch, start + i)
                largest = max(largest, size)
                if find(generation, cython.address(key), cython.address(place)) != DONE:
                    pairs[2 * taken] = key.hash
                    pairs[2 * taken + 1] = size + (footprint(key.length, False) if key.bytes else 0)
                    taken += 1
                elif generation.form.home == IN_RECORD:
                    record_at(generation, place.slot[generation.form.key_words], cython.address(length))
                    swelling += size if footprint(length, False) != size else 0
            start += count
    return sample[:taken, 0], sample[:taken, 1], swelling, largest
