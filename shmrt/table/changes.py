# cython: language_level=3
"""Changing entries in a stripe that is locked. The protocol is in groups.py, and that of the counters in stripes.py."""

import cython
from cython.cimports.libc.stdint import int64_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.memory.libc import RELAXED, RELEASE, load, prefetch, store
from cython.cimports.shmrt.table.groups import (
    bump,
    change_at_home,
    claim,
    find,
    prefetch_beyond_homes,
    prefetch_homes,
    publish,
    vacate,
)
from cython.cimports.shmrt.table.heap import allocate, footprint, recycle
from cython.cimports.shmrt.table.keys import locate_bytes
from cython.cimports.shmrt.table.layout import (
    ABSENT,
    ADD,
    ASSIGN_ID,
    BURST,
    CROWDED,
    DAMAGED,
    DONE,
    HEAP_FULL,
    IN_RECORD,
    IN_ROW,
    IN_SLOT,
    INT64,
    OUT_OF_IDS,
    OVER_QUOTA,
    PREFETCHED_BYTES,
    PUT,
    REMOVE,
    SPILLED,
    STALE,
    Batch,
    Generation,
    Key,
    Place,
    Progress,
    Status,
    Stripe,
    Words,
)
from cython.cimports.shmrt.table.reading import deliver
from cython.cimports.shmrt.table.stripes import (
    count_stripe,
    next_id,
    set_tally,
)
from cython.cimports.shmrt.table.sums import add_values


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _stripe_of(generation: cython.pointer[Generation], hash: uint64_t) -> cython.size_t:
    return hash >> 32 >> generation.stripe_shift


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _new_record(
    generation: cython.pointer[Generation],
    stripe: cython.pointer[Stripe],
    progress: cython.pointer[Progress],
    source: cython.p_char,
    length: cython.size_t,
    is_row: cython.bint,
) -> uint64_t:
    """The offset of a copy in the heap, or 0."""
    offset: uint64_t = allocate(generation, stripe, length, is_row)
    if offset:
        memcpy(generation.base + offset + (0 if is_row else 8), source, length)
    progress.wanted += footprint(length, is_row)
    return offset


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _new_value(
    generation: cython.pointer[Generation],
    stripe: cython.pointer[Stripe],
    batch: cython.pointer[Batch],
    progress: cython.pointer[Progress],
    index: cython.size_t,
    word: Words,
) -> cython.bint:
    """The value word for the batch's value. False if the heap is full."""
    source: cython.p_char = batch.values.data + index * batch.values.stride
    length: cython.size_t = generation.form.value_bytes
    if generation.form.home == IN_SLOT:
        if length == 8:
            word[0] = cython.cast(Words, source)[0]
        elif length == 4:
            word[0] = cython.cast(cython.pointer[uint32_t], source)[0]
        else:
            word[0] = 0
            memcpy(word, source, length)
        return True
    if generation.form.home == IN_RECORD:
        source = batch.values.arena + cython.cast(Words, source)[0] + 8
        length = cython.cast(Words, source)[-1]
    word[0] = _new_record(generation, stripe, progress, source, length, generation.form.home == IN_ROW)
    return word[0] != 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _value_footprint(generation: cython.pointer[Generation], word: uint64_t) -> int64_t:
    if generation.form.home == IN_ROW:
        return footprint(generation.form.value_bytes, True)
    return footprint(cython.cast(Words, generation.base + word)[0], False) if generation.form.home == IN_RECORD else 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _insert(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    progress: cython.pointer[Progress],
    index: cython.size_t,
    key: cython.pointer[Key],
    count: uint64_t,
) -> Status:
    """Add an entry to a stripe that has `count` of them."""
    number: cython.size_t = _stripe_of(generation, key.hash)
    stripe: cython.pointer[Stripe] = generation.stripes + number
    ids: Words = cython.address(generation.header.ids)
    place = cython.declare(Place)
    word: uint64_t = 0
    if count >= stripe.quota:
        return OVER_QUOTA
    if progress.operation == ASSIGN_ID:
        word = next_id(generation)
        if word >= generation.form.id_limit:
            return OUT_OF_IDS
    elif batch.values and not _new_value(generation, stripe, batch, progress, index, cython.address(word)):
        return HEAP_FULL
    record: uint64_t = _new_record(generation, stripe, progress, key.bytes, key.length, False) if key.bytes else 0
    status: Status = HEAP_FULL if key.bytes and not record else DONE
    if status == DONE and batch.out:
        status = deliver(generation, word, batch.out, index)
    if status == DONE and not claim(generation, key.hash, cython.address(place)):
        status = CROWDED
    if status != DONE:
        if record:
            recycle(generation, stripe, record, False)
        if generation.form.home != IN_SLOT:
            recycle(generation, stripe, word, generation.form.home == IN_ROW)
        return status

    store(place.slot + generation.form.slot_words - 1, word, RELAXED)  # first, since in a set a key word lies there
    store(place.slot, key.first, RELAXED)
    if generation.form.key_words == 2:
        store(place.slot + 1, cython.cast(uint64_t, SPILLED) << 56 | record if record else key.second, RELAXED)
    set_tally(generation, number, cython.address(place), count)
    if progress.operation == ASSIGN_ID:
        store(ids, word << 8 | number + 1, RELEASE)
        publish(key.hash, cython.address(place))
        store(ids, word + 1 << 8, RELEASE)
    else:
        publish(key.hash, cython.address(place))
    if record or generation.form.home != IN_SLOT:
        stripe.live += _value_footprint(generation, word) + (footprint(key.length, False) if record else 0)
    return DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _overwrite(
    generation: cython.pointer[Generation],
    stripe: cython.pointer[Stripe],
    batch: cython.pointer[Batch],
    progress: cython.pointer[Progress],
    index: cython.size_t,
    place: cython.pointer[Place],
) -> Status:
    """Put or add. The new value is made aside, so that the old one stays whole until one store replaces it."""
    target: Words = place.slot + generation.form.key_words
    old: uint64_t = load(target, RELAXED)
    new = cython.declare(uint64_t)
    is_row: cython.bint = generation.form.home == IN_ROW
    if not _new_value(generation, stripe, batch, progress, index, cython.address(new)):
        return HEAP_FULL
    if progress.operation == ADD and not add_values(
        generation.form.number,
        generation.base + new if is_row else cython.cast(cython.p_char, cython.address(new)),
        generation.base + old if is_row else cython.cast(cython.p_char, cython.address(old)),
        generation.form.value_bytes,
    ):
        progress.overflows += 1
        progress.overflowed = index
        if is_row:
            recycle(generation, stripe, new, True)
    elif generation.form.home == IN_SLOT:
        store(target, new, RELEASE)  # release: entry
    else:
        stripe.live -= _value_footprint(generation, old)
        store(target, new, RELEASE)  # release: entry
        bump(place.group)
        stripe.live += _value_footprint(generation, new)
        recycle(generation, stripe, old, is_row)
    return DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _remove(
    generation: cython.pointer[Generation], key: cython.pointer[Key], place: cython.pointer[Place], count: uint64_t
) -> cython.void:
    number: cython.size_t = _stripe_of(generation, key.hash)
    stripe: cython.pointer[Stripe] = generation.stripes + number
    word: uint64_t = place.slot[generation.form.slot_words - 1]
    stripe.live -= _value_footprint(generation, word) + (footprint(key.length, False) if key.bytes else 0)
    set_tally(generation, number, place, count - 1)
    vacate(generation, key.hash, place)
    if key.bytes:
        recycle(generation, stripe, place.slot[1] << 8 >> 8, False)
    if generation.form.home != IN_SLOT:
        recycle(generation, stripe, word, generation.form.home == IN_ROW)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def change_run(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> Status:
    """Change keys for as long as they lie in one stripe, which is locked."""
    number: cython.size_t = next_stripe(generation, progress)
    count: uint64_t = count_stripe(generation, number)
    has_short_cut: cython.bint = (
        generation.form.is_pair
        and generation.form.value_bytes == 8
        and (progress.operation == PUT or (progress.operation == ADD and generation.form.number == INT64))
    )
    while progress.position < progress.length and next_stripe(generation, progress) == number:
        if progress.position >= progress.prefetched:
            _prefetch_ahead(generation, batch, progress)
        if has_short_cut:
            change_at_home(generation, batch.values, progress, progress.prefetched, number, cython.address(count))
            if progress.position == progress.prefetched or next_stripe(generation, progress) != number:
                continue
        status: Status = _change(generation, batch, progress, cython.address(count))
        if status != DONE:
            return status
        progress.position += 1
    return DONE


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _change(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    progress: cython.pointer[Progress],
    count: Words,
) -> Status:
    """The next key, whose stripe has `count` entries."""
    i: cython.size_t = progress.order[progress.position]
    index: cython.size_t = progress.start + i
    key = cython.declare(Key)
    place = cython.declare(Place)
    key.first, key.hash, key.bytes = progress.firsts[i], progress.hashes[i], cython.NULL
    if generation.form.key_words == 2:
        key.second = progress.seconds[i]
        locate_bytes(generation, batch.keys, index, cython.address(key))
    progress.wanted = 0
    status: Status = find(generation, cython.address(key), cython.address(place))
    if status == ABSENT:
        if progress.operation == REMOVE:
            return DONE
        count[0] += 1
        status = _insert(generation, batch, progress, index, cython.address(key), count[0] - 1)
    elif status == DONE:
        if batch.out:
            status = deliver(generation, place.slot[generation.form.key_words], batch.out, index)
        elif batch.values:
            stripe: cython.pointer[Stripe] = generation.stripes + _stripe_of(generation, key.hash)
            status = _overwrite(generation, stripe, batch, progress, index, cython.address(place))
        if status == DONE and progress.operation == REMOVE:
            _remove(generation, cython.address(key), cython.address(place), count[0])
            count[0] -= 1
            progress.removed += 1
    return DAMAGED if status == STALE else status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_ahead(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> cython.void:
    """The homes of the next burst of keys, and the rest of what this burst needs."""
    order: cython.pointer[uint16_t] = progress.order + progress.position
    left: cython.size_t = progress.length - progress.position
    progress.prefetched = progress.position + min(left, BURST)
    if left == 1:
        return
    if left > BURST:
        prefetch_homes(generation, progress.hashes, order + BURST, min(left - BURST, BURST))
    prefetch_beyond_homes(generation, progress.hashes, order, min(left, BURST))
    i: cython.size_t
    offset: cython.size_t
    if batch.values and batch.values.stride:
        size: cython.size_t = min(batch.values.stride, PREFETCHED_BYTES)
        for i in range(min(left, BURST)):
            for offset in range(0, size, 64):
                prefetch(batch.values.data + (progress.start + order[i]) * batch.values.stride + offset)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def next_stripe(generation: cython.pointer[Generation], progress: cython.pointer[Progress]) -> cython.size_t:
    return _stripe_of(generation, progress.hashes[progress.order[progress.position]])
