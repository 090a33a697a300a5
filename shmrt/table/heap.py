# cython: language_level=3
"""Where wide values and long keys lie, so that an empty slot costs little.

The heap is the end of a generation's part, and grows in place. A row has the table's one size; a record is a length
word and that many bytes. Each stripe, under its lock, cuts them from a chunk of its own and keeps free lists by size.

Invariant: no byte is in two places at once. Memory leaves a chunk or a list with one store before it is used, and joins
a list with one store after the index has let go of it. So a death can only lose it, until the next generation.
"""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.shmrt.memory.libc import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    compare_exchange,
    fence,
    leading_zeros,
    load,
    prefetch,
    store,
)
from cython.cimports.shmrt.table.layout import (
    IN_ROW,
    IN_SLOT,
    LARGEST_CHUNK,
    PREFETCHED_BYTES,
    SPILLED,
    Generation,
    Stripe,
    Words,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bytes_at(generation: cython.pointer[Generation], offset: uint64_t, length: cython.size_t) -> cython.p_char:
    """NULL unless all of them can be touched."""
    reserved: uint64_t = load(cython.address(generation.header.reserved), ACQUIRE)
    return generation.base + offset if offset <= reserved and length <= reserved - offset else cython.NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_at(
    generation: cython.pointer[Generation], offset: uint64_t, length: cython.pointer[cython.size_t]
) -> cython.p_char:
    """The bytes of a record and their number, or NULL if there cannot be one at `offset`."""
    if offset & 7 or not bytes_at(generation, offset, 8):
        return cython.NULL
    length[0] = load(cython.cast(Words, generation.base + offset), RELAXED)
    return bytes_at(generation, offset + 8, length[0])


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def prefetch_records(generation: cython.pointer[Generation], slot: Words) -> cython.void:
    """A prefetch cannot fault, so the slot may hold anything."""
    if generation.form.spills:
        second: uint64_t = load(slot + 1, RELAXED)
        record: cython.p_char = generation.base + (second << 8 >> 8 if second >> 56 == SPILLED else 0)
        prefetch(record)
        prefetch(record + 56)
    if generation.form.home != IN_SLOT:
        row: cython.p_char = generation.base + load(slot + generation.form.key_words, RELAXED)
        size: cython.size_t = (
            min(generation.form.value_bytes, PREFETCHED_BYTES) if generation.form.home == IN_ROW else 64
        )
        offset: cython.size_t
        for offset in range(0, size, 64):
            prefetch(row + offset)
        prefetch(row + size - 1)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _grain(size: cython.size_t) -> cython.int:
    """Sizes are rounded to a multiple of 2 ** this: of 8 up to 128, and then in eight steps for each doubling."""
    return 60 - leading_zeros(size - 1 | 64)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def footprint(length: cython.size_t, is_row: cython.bint) -> cython.size_t:
    """The heap bytes that hold `length` bytes."""
    if is_row:
        return (length + 7) >> 3 << 3
    return ((length + 7 >> _grain(length + 8)) + 1) << _grain(length + 8)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _free_list(stripe: cython.pointer[Stripe], size: cython.size_t, is_row: cython.bint) -> Words:
    return stripe.free + (0 if is_row else 8 * (_grain(size) - 3) + (size >> _grain(size)))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _cut(generation: cython.pointer[Generation], size: cython.size_t) -> uint64_t:
    """Memory that has never been used, or 0."""
    top: uint64_t = load(cython.address(generation.header.top), RELAXED)
    while bytes_at(generation, top, size):
        if compare_exchange(
            cython.address(generation.header.top), cython.address(top), top + size, False, RELAXED, RELAXED
        ):
            return top
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def allocate(
    generation: cython.pointer[Generation], stripe: cython.pointer[Stripe], length: cython.size_t, is_row: cython.bint
) -> uint64_t:
    """The offset of a row, or of a record with its length filled in. 0 if the heap must grow first."""
    size: cython.size_t = footprint(length, is_row)
    head: Words = _free_list(stripe, size, is_row)
    offset: uint64_t = head[0]
    if offset:
        store(head, cython.cast(Words, generation.base + offset)[0], RELEASE)
    elif stripe.cursor + size <= stripe.end:
        offset = stripe.cursor
        store(cython.address(stripe.cursor), offset + size, RELEASE)
    else:
        # All chunks together hold back a sixteenth of the heap at most.
        heap_size: cython.size_t = load(cython.address(generation.header.reserved), RELAXED)
        heap_size -= generation.header.plan.heap_start
        count: cython.size_t = min(heap_size // 16 // generation.stripe_count, LARGEST_CHUNK) // size
        offset = _cut(generation, count * size) if count >= 16 else 0
        if offset:
            store(cython.address(stripe.end), 0, RELEASE)
            store(cython.address(stripe.cursor), offset + size, RELEASE)
            store(cython.address(stripe.end), offset + count * size, RELEASE)
        else:
            offset = _cut(generation, size)
    fence(RELEASE)  # it has left its list before anything is written into it
    if offset and not is_row:
        store(cython.cast(Words, generation.base + offset), length, RELEASE)
    return offset


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def recycle(
    generation: cython.pointer[Generation], stripe: cython.pointer[Stripe], offset: uint64_t, is_row: cython.bint
) -> cython.void:
    """Free what no slot points to, after the version of the group that did has moved."""
    start: Words = cython.cast(Words, generation.base + offset)
    head: Words = _free_list(stripe, 0 if is_row else footprint(start[0], False), is_row)
    store(start, head[0], RELAXED)
    store(head, offset, RELEASE)
