# cython: language_level=3
# mypy: disable-error-code="attr-defined, arg-type, assignment, has-type, misc, return-value"
"""Using a generation, and freeing one that idle handles still have mapped.

Invariant: all of a part but its head is touched only through a `View`, and its pages go only once it is retired and no
living process has one. Each side writes and then reads what the other writes, so one of them sees the other:
    a view      put its token in a free seat; give up if the part is retired                          (order: seats)
    the sweep   mark the part retired; if no seat has a living token, give its pages back             (order: seats)
A view that ends in a retired part makes the same check. A death leaves a dead token, which counts for nothing.
A part that has ever run out of seats is pinned, and its pages go with its last mapping.
"""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.posix.mman import MADV_REMOVE, madvise
from cython.cimports.shmrt.memory.layout import Identity
from cython.cimports.shmrt.memory.libc import RELAXED, RELEASE, SEQ_CST, compare_exchange, getpagesize, load, store
from cython.cimports.shmrt.memory.liveness import Attachment, is_alive
from cython.cimports.shmrt.memory.mapping import Mapping, round_up
from cython.cimports.shmrt.table.columns import Column, batch_of
from cython.cimports.shmrt.table.layout import (
    DAMAGED,
    NO_MEMORY,
    OUT_OF_IDS,
    SEATS,
    Batch,
    Form,
    Gate,
    Generation,
    Head,
    Status,
    Stripe,
    Words,
)
from cython.cimports.shmrt.table.stripes import count_entries, next_id
from cython.cimports.shmrt.table.sweeping import scan

from shmrt.errors import CorruptDataError, IntegerOverflowError, ResourceGoneError

HEAD_BYTES = cython.sizeof(Head)


@cython.final
@cython.no_gc
@cython.cclass
class Part:
    """One generation, as this process maps it."""

    def __init__(self, attachment: Attachment, number: uint64_t, mapping: Mapping, pin: Any = None) -> None:
        """The mapping must have `HEAD_BYTES`. `pin` is only kept alive."""
        self.attachment, self.mapping, self.pin = attachment, mapping, pin
        self.generation.number, self.generation.me = number, cython.address(attachment.identity)
        self.generation.base, self.generation.header = mapping.base, cython.address(_head(mapping).header)

    @property
    def header(self) -> Any:
        """As a dict."""
        return self.generation.header[0]

    @cython.cfunc
    @cython.exceptval(check=False)
    def bind(self, form: Form, seed: uint64_t, gate: cython.pointer[Gate]) -> cython.void:
        """Find the way around a part whose header is sound."""
        generation: cython.pointer[Generation] = cython.address(self.generation)
        generation.form, generation.seed, generation.gate, generation.salt = form, seed, gate, generation.header.salt
        generation.stripe_count = 1 << generation.header.plan.stripe_bits
        generation.stripe_shift = 32 - generation.header.plan.stripe_bits
        generation.stripe_groups = generation.header.plan.stripe_groups
        generation.group_count = generation.stripe_count * generation.stripe_groups
        generation.stripes = cython.cast(cython.pointer[Stripe], _head(self.mapping) + 1)
        generation.groups = cython.cast(Words, generation.base + generation.header.plan.heap_start)
        generation.groups -= generation.group_count * form.group_words

    def write_header(self, plan: Any, salt: uint64_t, span: uint64_t, checksum: uint64_t, reserved: uint64_t) -> None:
        """Of a new, zeroed part."""
        header = self.generation.header
        header.plan, header.salt, header.span, header.checksum = plan, salt, span, checksum
        header.top, header.reserved = header.plan.heap_start, reserved

    @cython.cfunc
    def visit(self) -> View:
        """None if the part is retired."""
        view: View = View.__new__(View)
        view.part, view.generation = self, cython.address(self.generation)
        return view if view.enter() else None

    def retire(self) -> None:
        """For a part that no gate names, or ever will again."""
        store(cython.address(_head(self.mapping).is_retired), True, SEQ_CST)  # order: seats
        _free_if_unused(self)


@cython.final
@cython.no_gc
@cython.freelist(4)
@cython.cclass
class View:
    """Keeps a part's pages for as long as it lives."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def enter(self) -> cython.bint:
        head: cython.pointer[Head] = _head(self.part.mapping)
        self.token, self.seat = self.generation.me.number, _take_seat(self.part)
        return not load(cython.address(head.is_retired), SEQ_CST)  # order: seats

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def follow_fork(self) -> cython.int:
        """Call after any Python code, such as a signal handler, since a forked child needs a seat of its own."""
        if self.token != self.generation.me.number and not self.enter():
            raise ResourceGoneError(
                f"{self.part.attachment.label} has grown or been replaced since this iteration or lookup began in the "
                "parent process. Begin it after the fork."
            )
        return 0

    def __dealloc__(self) -> None:
        if self.seat and self.token == self.generation.me.number:  # a forked copy's seat is its parent's
            store(self.seat, 0, SEQ_CST)  # order: seats
            if load(cython.address(_head(self.part.mapping).is_retired), SEQ_CST):
                _free_if_unused(self.part)

    def __len__(self) -> cython.Py_ssize_t:
        return count_entries(self.generation)

    @property
    def number(self) -> int:
        return self.generation.number

    @property
    def header(self) -> Any:
        return self.part.header

    @property
    def group_count(self) -> int:
        return self.generation.group_count

    @property
    def live_bytes(self) -> int:
        """Of the heap. It errs on the low side."""
        live: int64_t = 0
        stripe: cython.size_t
        for stripe in range(self.generation.stripe_count):
            live += self.generation.stripes[stripe].live
        return max(live, 0)

    @property
    def next_id(self) -> int:
        return next_id(self.generation)

    def start_ids_at(self, first: Any) -> None:
        """Only while no other process can write."""
        self.generation.header.ids = cython.cast(uint64_t, min(first, self.generation.form.id_limit)) << 8
        self.generation.header.id_floor = 0

    def set_reserved(self, size: uint64_t) -> None:
        store(cython.address(self.generation.header.reserved), size, RELEASE)

    def scan(self, cursor: uint64_t, keys: Column, values: Column | None, budget: cython.size_t) -> int:
        """Fill blank columns from the group `cursor` on, and set their counts. Returns the cursor to go on from."""
        attachment: Attachment = self.part.attachment
        attachment.check()
        self.follow_fork()
        batch: Batch = batch_of(keys, None, values)
        batch.count = 0
        with cython.nogil:
            status: Status = scan(self.generation, cython.address(batch), cython.address(cursor), keys.count, budget)
        raise_for(status, attachment)
        keys.count = batch.count
        if values is not None:
            values.count = batch.count
        return cursor


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _head(mapping: Mapping) -> cython.pointer[Head]:
    return cython.cast(cython.pointer[Head], mapping.base)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _take_seat(part: Part) -> Words:
    """NULL if the part is pinned. A handle keeps to the last seat that it found free, which stays in its cache."""
    head: cython.pointer[Head] = _head(part.mapping)
    me: cython.pointer[Identity] = part.generation.me
    attempt: cython.size_t
    for attempt in range(0 if load(cython.address(head.is_pinned), SEQ_CST) else 2 * SEATS):
        seat: Words = cython.address(head.seats[part.usual_seat % SEATS].token)
        found: uint64_t = 0 if attempt < SEATS else load(seat, RELAXED)  # the second round evicts the dead
        if not (found and is_alive(me, found)) and compare_exchange(
            seat, cython.address(found), me.number, False, SEQ_CST, RELAXED
        ):  # order: seats
            return seat
        part.usual_seat += 1
    if not load(cython.address(head.is_pinned), SEQ_CST):
        store(cython.address(head.is_pinned), True, SEQ_CST)  # order: seats
    return cython.NULL


@cython.cfunc
@cython.exceptval(check=False)
def _free_if_unused(part: Part) -> cython.void:
    head: cython.pointer[Head] = _head(part.mapping)
    seat: cython.size_t
    for seat in range(SEATS):
        token: uint64_t = load(cython.address(head.seats[seat].token), SEQ_CST)  # order: seats
        if token and is_alive(part.generation.me, token):
            return
    kept: cython.Py_ssize_t = round_up(cython.sizeof(Head), getpagesize())
    if kept < part.mapping.size and not load(cython.address(head.is_pinned), SEQ_CST):
        madvise(part.mapping.base + kept, part.mapping.size - kept, MADV_REMOVE)


@cython.cfunc
@cython.exceptval(-1, check=False)
def raise_for(status: Status, attachment: Attachment) -> cython.int:
    if status == NO_MEMORY:
        raise MemoryError
    if status == DAMAGED:
        raise CorruptDataError(
            f"{attachment.label} is damaged: an entry points outside it. Unlink it and build it again."
        )
    if status == OUT_OF_IDS:
        raise IntegerOverflowError(
            f"{attachment.label} has no id left that fits its value_dtype. The keys before this one have theirs; "
            "for more, use a wider dtype."
        )
    return 0
