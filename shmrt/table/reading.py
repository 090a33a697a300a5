# cython: language_level=3
"""Looking keys up, a block at a time, so that their cache misses overlap. The protocol is in groups.py."""

import cython
from cython.cimports.libc.stdint import uint8_t, uint16_t, uint64_t
from cython.cimports.libc.string import memchr, memcmp, memcpy
from cython.cimports.shmrt.memory.layout import BUSY, Lock
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, fence, load
from cython.cimports.shmrt.memory.lock import acquire, release
from cython.cimports.shmrt.table.columns import append_record
from cython.cimports.shmrt.table.groups import find, hash_keys, probe_block
from cython.cimports.shmrt.table.heap import bytes_at, prefetch_records, record_at
from cython.cimports.shmrt.table.keys import load_keys, locate_bytes
from cython.cimports.shmrt.table.layout import (
    ABSENT,
    BURST,
    DAMAGED,
    DONE,
    IN_ROW,
    IN_SLOT,
    NO_MEMORY,
    PATIENCE,
    READ_BLOCK,
    SPILLED,
    STALE,
    STATE,
    Batch,
    Block,
    Generation,
    Items,
    Key,
    Place,
    Status,
    Words,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy(target: cython.p_void, source: cython.p_void, width: cython.size_t) -> cython.void:
    """With a size that it can see, the compiler makes one move of a `memcpy`."""
    if width == 8:
        memcpy(target, source, 8)
    elif width == 4:
        memcpy(target, source, 4)
    elif width == 1:
        memcpy(target, source, 1)
    elif width == 2:
        memcpy(target, source, 2)
    else:
        memcpy(target, source, width)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def deliver(
    generation: cython.pointer[Generation], word: uint64_t, out: cython.pointer[Items], index: cython.size_t
) -> Status:
    """Copy the value behind a slot's value word to `out`."""
    target: cython.p_char = out.data + index * out.stride
    length: cython.size_t = generation.form.value_bytes
    source: cython.p_char
    if generation.form.home == IN_SLOT:
        _copy(target, cython.address(word), length)
    elif generation.form.home == IN_ROW:
        source = bytes_at(generation, word, length)
        if not source:
            return STALE
        memcpy(target, source, length)
    else:
        source = record_at(generation, word, cython.address(length))
        if not source:
            return STALE
        cython.cast(Words, target)[0] = out.used
        if not append_record(out, source, length):
            return NO_MEMORY
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_one(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    index: cython.size_t,
    key: cython.pointer[Key],
) -> Status:
    """DONE with the value delivered, or ABSENT, or a failure."""
    place = cython.declare(Place)
    lock: cython.pointer[Lock] = generation.gate.locks + (key.hash >> 32 >> generation.stripe_shift)
    used: cython.size_t = batch.out.used if batch.out else 0
    attempts: cython.int = 0
    locate_bytes(generation, batch.keys, index, key)
    while True:
        attempts += 1
        # A writer that rewrites one wide value without pause could starve its readers.
        locked: cython.bint = attempts % PATIENCE == 0 and acquire(lock, generation.me) != BUSY
        status: Status = find(generation, key, cython.address(place))
        if status == DONE and batch.out:
            word: uint64_t = load(place.slot + generation.form.slot_words - 1, ACQUIRE)  # acquire: entry
            status = deliver(generation, word, batch.out, index)
        fence(ACQUIRE)  # acquire: reuse
        steady: cython.bint = load(place.group + STATE, RELAXED) == place.state
        if locked:
            release(lock)
        if steady:
            return DAMAGED if status == STALE else status
        if batch.out:
            batch.out.used = used


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _follow_offsets(
    generation: cython.pointer[Generation],
    batch: cython.pointer[Batch],
    block: cython.pointer[Block],
    start: cython.size_t,
    count: cython.size_t,
    doubtful: cython.size_t,
) -> cython.size_t:
    """Compare the spilled keys and copy the heap values of what was found. Returns the new number of doubtful keys."""
    copies: cython.bint = batch.out != cython.NULL and generation.form.home != IN_SLOT
    key = cython.declare(Key)
    length = cython.declare(cython.size_t)
    hits: cython.size_t = 0
    i: cython.size_t
    for i in range(count):
        block.pending[hits] = i
        hits += block.found[i] & (copies | (generation.form.spills and block.seconds[i] >> 56 == SPILLED))
    position: cython.size_t
    for position in range(hits):
        if position % BURST == 0:
            for i in range(position, min(position + BURST, hits)):
                prefetch_records(generation, block.slots[block.pending[i]])
        i = block.pending[position]
        is_sound: cython.bint = True
        key.second = block.seconds[i] if generation.form.spills else 0
        locate_bytes(generation, batch.keys, start + i, cython.address(key))
        if key.bytes:
            offset: uint64_t = load(block.slots[i] + 1, RELAXED) << 8 >> 8
            stored: cython.p_char = record_at(generation, offset, cython.address(length))
            is_sound = stored != cython.NULL and length == key.length and memcmp(stored, key.bytes, length) == 0
        if is_sound and copies:
            is_sound = deliver(generation, block.words[i], batch.out, start + i) == DONE
        fence(ACQUIRE)  # acquire: reuse
        if not is_sound or load(block.groups[i] + STATE, RELAXED) != block.states[i]:
            block.doubtful[doubtful] = i
            doubtful += 1
    return doubtful


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _report(
    batch: cython.pointer[Batch], found: cython.pointer[uint8_t], start: cython.size_t, count: cython.size_t
) -> cython.void:
    """Record which keys were found, and give the others their defaults."""
    if batch.found:
        _copy(batch.found + start, found, count)
    if count > 1 and not memchr(found, 0, count):
        return
    absent = cython.declare(uint16_t[READ_BLOCK])
    missing: cython.size_t = 0
    i: cython.size_t
    for i in range(count):
        absent[missing] = i
        missing += not found[i]
    if missing and not batch.missing:
        batch.first_missing = start + absent[0]
    batch.missing += missing
    if batch.values:
        out: Items = batch.out[0]
        defaults: Items = batch.values[0]
        if out.stride == 8 and not defaults.stride:
            word: uint64_t = cython.cast(Words, defaults.data)[0]
            for i in range(missing):
                cython.cast(Words, out.data)[start + absent[i]] = word
            return
        for i in range(missing):
            index: cython.size_t = start + absent[i]
            _copy(out.data + index * out.stride, defaults.data + index * defaults.stride, out.stride)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_block(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], start: cython.size_t, count: cython.size_t
) -> Status:
    storage = cython.declare(Block)
    block: cython.pointer[Block] = cython.address(storage)
    block.expects_misses = 4 * batch.missing > start
    firsts: Words = block.firsts
    if generation.form.is_pair and batch.keys.stride == 8:
        firsts = cython.cast(Words, batch.keys.data) + start
    else:
        load_keys(generation, batch.keys, start, count, firsts, block.seconds)
    width: cython.size_t = batch.out.stride if batch.out and generation.form.home == IN_SLOT else 0
    words: Words = block.words
    if width == 8:
        words = cython.cast(Words, batch.out.data) + start
    doubtful: cython.size_t = probe_block(generation, block, firsts, count, words)
    if generation.form.spills or generation.form.home != IN_SLOT:
        doubtful = _follow_offsets(generation, batch, block, start, count, doubtful)
    i: cython.size_t
    if 0 < width < 8:
        out: cython.p_char = batch.out.data + start * width
        for i in range(count):
            _copy(out + i * width, words + i, width)
    key = cython.declare(Key)
    position: cython.size_t
    for position in range(doubtful):
        i = block.doubtful[position]
        key.first, key.second, key.hash = block.firsts[i], block.seconds[i], block.hashes[i]
        status: Status = _read_one(generation, batch, start + i, cython.address(key))
        if status > ABSENT:
            return status
        block.found[i] = status == DONE
    _report(batch, block.found, start, count)
    return DONE


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read(
    generation: cython.pointer[Generation], batch: cython.pointer[Batch], start: cython.size_t, stop: cython.size_t
) -> Status:
    """Look up the batch's keys from `start` to `stop`. DONE, NO_MEMORY or DAMAGED."""
    status: Status = DONE
    key = cython.declare(Key)
    if stop == start + 1:
        load_keys(generation, batch.keys, start, 1, cython.address(key.first), cython.address(key.second))
        hash_keys(generation, 1, cython.address(key.first), cython.address(key.second), cython.address(key.hash))
        status = _read_one(generation, batch, start, cython.address(key))
        found: uint8_t = status == DONE
        _report(batch, cython.address(found), start, 1)
        return DONE if status == ABSENT else status
    while start < stop and status == DONE:
        status = _read_block(generation, batch, start, min(stop - start, READ_BLOCK))
        start += READ_BLOCK
    return status
