# cython: language_level=3
"""Changing entries. The protocol is in groups.py, and that of the counters in stripes.py.

A batch is cut into blocks, and each block is sorted by stripe, so that one lock serves a run of keys. The sort is
stable, which keeps the changes of any one key in order. Whatever needs Python, such as growth or a look at signals, is
a status: `write` lets go of its locks and returns, and goes on from `progress` when it is called again.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shmrt.memory.libc import RELAXED, RELEASE, compare_exchange, load, prefetch, store
from cython.cimports.shmrt.table.groups import (
    bump,
    change_at_home,
    claim,
    find,
    hash_keys,
    prefetch_beyond_homes,
    prefetch_homes,
    publish,
    vacate,
)
from cython.cimports.shmrt.table.heap import allocate, footprint, recycle
from cython.cimports.shmrt.table.keys import load_keys, locate_bytes
from cython.cimports.shmrt.table.layout import (
    ABSENT,
    ADD,
    ASSIGN_ID,
    BURST,
    CROWDED,
    DAMAGED,
    DONE,
    FULL,
    HEAP_FULL,
    ID_LOCK,
    IN_RECORD,
    IN_ROW,
    IN_SLOT,
    INT64,
    OUT_OF_IDS,
    OVER_QUOTA,
    PAUSED,
    PREFETCHED_BYTES,
    PUT,
    PUT_IF_ABSENT,
    REMOVE,
    SMALLEST_BLOCK,
    SPILLED,
    STALE,
    STRIPES,
    WRITE_BLOCK,
    Batch,
    Generation,
    Key,
    Place,
    Progress,
    Status,
    Stripe,
    Words,
)
from cython.cimports.shmrt.table.reading import deliver, read
from cython.cimports.shmrt.table.stripes import (
    all_stripes,
    count_stripe,
    lock_stripes,
    next_id,
    set_tally,
    share_out,
    unlock_stripes,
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
def _write_run(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], progress: cython.pointer[Progress]
) -> Status:
    """Change keys for as long as they lie in one stripe, which is locked."""
    number: cython.size_t = _next_stripe(generation, progress)
    count: uint64_t = count_stripe(generation, number)
    has_short_cut: cython.bint = (
        generation.form.is_pair
        and generation.form.value_bytes == 8
        and (progress.operation == PUT or (progress.operation == ADD and generation.form.number == INT64))
    )
    while progress.position < progress.length and _next_stripe(generation, progress) == number:
        if progress.position >= progress.prefetched:
            _prefetch_ahead(generation, batch, progress)
        if has_short_cut:
            change_at_home(generation, batch.values, progress, progress.prefetched, number, cython.address(count))
            if progress.position == progress.prefetched or _next_stripe(generation, progress) != number:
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
def _next_stripe(generation: cython.pointer[Generation], progress: cython.pointer[Progress]) -> cython.size_t:
    return _stripe_of(generation, progress.hashes[progress.order[progress.position]])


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
    first: cython.size_t = _stripe_of(generation, hashes[0])
    shift: cython.int = generation.stripe_shift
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
        return one << _next_stripe(generation, progress)
    mask: uint64_t = one << ID_LOCK if progress.operation == ASSIGN_ID else 0
    position: cython.size_t
    for position in range(progress.position, progress.length):
        mask |= one << _stripe_of(generation, progress.hashes[progress.order[position]])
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
    while status == DONE and progress.position < progress.length and mask >> _next_stripe(generation, progress) & 1:
        status = _write_run(generation, batch, progress)
    unlock_stripes(generation, mask)
    if status == OVER_QUOTA:
        status = lock_stripes(generation, all_stripes(generation), progress.may_sleep)
        if status == DONE:
            status = DONE if share_out(generation, _next_stripe(generation, progress)) else FULL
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
