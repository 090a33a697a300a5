# cython: language_level=3
# mypy: disable-error-code="attr-defined, arg-type, assignment, has-type, misc"
"""One process's way into a table's contents: it follows the generations, and drives reads and writes to their end.

Every call holds a view of the generation it works in, so nothing is freed under it by growth or by `close`.
What to allocate, and when, is for the keeper (generations.py) to say.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint8_t, uint16_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memset
from cython.cimports.shmrt.memory.layout import BUSY, Lock, LockResult
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, RELEASE, fetch_add, load, store
from cython.cimports.shmrt.memory.liveness import Attachment
from cython.cimports.shmrt.memory.lock import acquire, init_lock, release, try_acquire
from cython.cimports.shmrt.memory.waiting import now
from cython.cimports.shmrt.table.columns import Codec, Column, batch_of
from cython.cimports.shmrt.table.forecast import fewest_new_keys, may_run_out, room_needed
from cython.cimports.shmrt.table.heap import footprint
from cython.cimports.shmrt.table.layout import (
    BLOCKED,
    CROWDED,
    DAMAGED,
    DONE,
    FIRST_SLOT,
    FULL,
    HEAP_FULL,
    IN_RECORD,
    IN_ROW,
    IN_SLOT,
    READ_BLOCK,
    REMOVE,
    SLOTS,
    STRIPES,
    WRITE_BLOCK,
    Batch,
    Operation,
    Progress,
    Root,
    Status,
    Stripe,
    Words,
)
from cython.cimports.shmrt.table.reading import read
from cython.cimports.shmrt.table.stripes import (
    all_stripes,
    lock_stripes,
    share_out,
    unlock_stripes,
)
from cython.cimports.shmrt.table.sweeping import migrate
from cython.cimports.shmrt.table.views import Part, View, raise_for
from cython.cimports.shmrt.table.writing import write

from shmrt.errors import InvalidArgumentError

ROOT_BYTES = cython.sizeof(Root)
STRIPE_BYTES = cython.sizeof(Stripe)
GROUP_SLOTS = SLOTS
MOST_STRIPES = STRIPES
TIDY_INTERVAL = cython.declare(int64_t, 250_000_000)  # nanoseconds between looks for what the dead have left

_held: set[tuple[int, ...]] = set()  # the root locks that Python code is running under, with process and thread


@cython.cclass
class Store:
    """The live contents of a table, or the draft that will replace them."""

    def __init__(
        self, attachment: Attachment, keeper: object, keys: Codec, values: Codec | None, is_draft: bool
    ) -> None:
        self.attachment, self.keeper = attachment, keeper
        self.root = cython.cast(cython.pointer[Root], attachment.body)
        self.gate = cython.address(self.root.draft) if is_draft else cython.address(self.root.live)
        self.form.key_bytes = keys.width if keys.text is None else 0
        self.form.key_words = 1 if keys.width <= 8 else 2
        self.form.spills = keys.text is not None or keys.width > 16
        self.form.slot_words = self.form.key_words + (values is not None)
        self.form.group_words = FIRST_SLOT + SLOTS * self.form.slot_words
        if -self.form.group_words % 8 <= 2:  # cheap to keep groups on cache lines
            self.form.group_words += -self.form.group_words % 8
        if values is not None:
            self.form.value_bytes = values.width if values.text is None else 0
            self.form.home = IN_RECORD if values.text is not None else IN_ROW if values.width > 8 else IN_SLOT
            self.form.is_pair = self.form.key_words == 1 and self.form.home == IN_SLOT
            self.form.number = values.scalar.number
            if values.is_integer and not values.shape:
                self.form.id_limit = min(values.scalar.highest, (1 << 56) - 2) + 1

    @property
    def group_bytes(self) -> int:
        return 8 * self.form.group_words

    @property
    def heap_bytes_per_entry(self) -> int:
        """A guess, where lengths vary."""
        row: cython.size_t = footprint(self.form.value_bytes, True) if self.form.home == IN_ROW else 0
        return row + (256 if self.form.home == IN_RECORD else 0) + (self.form.key_bytes + 128) * self.form.spills

    @property
    def part_numbers(self) -> tuple[int, int]:
        """Of the live contents and of the draft. 0 is none."""
        draft: uint64_t = load(cython.address(self.root.draft.current), ACQUIRE)
        return load(cython.address(self.root.live.current), ACQUIRE), draft

    @property
    def is_untidy(self) -> bool:
        return load(cython.address(self.root.is_untidy), RELAXED) != 0

    @is_untidy.setter
    def is_untidy(self, value: bool) -> None:
        store(cython.address(self.root.is_untidy), value, RELAXED)

    def format(self, seed: uint64_t) -> None:
        """Lay out a zeroed root."""
        self.root.seed = seed
        init_lock(cython.address(self.root.rebuilding))
        init_lock(cython.address(self.root.replacing))
        for lock in range(STRIPES + 1):
            init_lock(cython.address(self.root.live.locks[lock]))
            init_lock(cython.address(self.root.draft.locks[lock]))

    def draw_part_number(self) -> int:
        return fetch_add(cython.address(self.root.parts), 1, RELAXED) + 1

    def holding(self, is_replacing: bool, action: Any, wait: bool = True) -> None:
        """Call `action` under the replacing or the rebuilding lock. Being compiled, this lets go even on Ctrl-C."""
        lock: cython.pointer[Lock] = (
            cython.address(self.root.replacing) if is_replacing else cython.address(self.root.rebuilding)
        )
        process = os.getpid()
        thread = (self.root.seed, process, threading.get_ident())
        mark = (*thread, is_replacing)
        result: LockResult = try_acquire(lock, cython.address(self.attachment.identity))
        while result == BUSY:
            if not wait:
                return
            if mark in _held or (*thread, False) in _held:  # the second would take the locks out of order
                raise InvalidArgumentError(
                    f"{self.attachment.label} is being rebuilt by this very thread, which cannot wait for itself. "
                    "Do not replace or clear a table from its own stream of batches, or fill it from a signal handler."
                )
            PyErr_CheckSignals()
            self.attachment.check()
            with cython.nogil:
                result = acquire(lock, cython.address(self.attachment.identity))
        try:
            _held.add(mark)
            action()
        finally:
            _held.discard(mark)
            if os.getpid() == process:  # a child that was forked in `action` never had it
                release(lock)

    def adopt(self, part: Part, *, is_new: bool = False) -> Part:
        """Make ready for use a part whose header is sound."""
        part.bind(self.form, self.root.seed, self.gate)
        if is_new:
            share_out(cython.address(part.generation), 0)
        return part

    def publish(self, part: Part | None) -> None:
        """Make `part`, or else nothing, the contents. Under the rebuilding lock, or as the draft's only user."""
        if part is not None:
            if self.gate.current:
                part.generation.header.serial = self.current().generation.header.serial + 1
            part.generation.gate = self.gate
        store(cython.address(self.gate.current), 0 if part is None else part.generation.number, RELEASE)
        self.part = part

    def migrate(self, old: View, new: Part) -> bool:
        """Move everything into `new` and publish it, under the rebuilding lock. False if it did not all fit."""
        stripes: uint64_t = all_stripes(old.generation)
        status: Status = BLOCKED
        while status == BLOCKED:
            PyErr_CheckSignals()
            self.attachment.check()
            with cython.nogil:
                status = lock_stripes(old.generation, stripes, True)
                if status == DONE:
                    status = migrate(old.generation, cython.address(new.generation))
                    if status == DONE:
                        new.generation.header.serial = old.generation.header.serial + 1
                        store(cython.address(self.gate.current), new.generation.number, RELEASE)
                    unlock_stripes(old.generation, stripes)
        if status == DONE:
            self.part = new
        return status == DONE

    @cython.ccall
    def current(self) -> View:
        """The generation that holds the contents now."""
        if load(cython.address(self.root.is_untidy), RELAXED) and now() > self.next_tidy:
            self.next_tidy = now() + TIDY_INTERVAL
            self.attachment.check()
            self.keeper.tidy(self)
        while True:
            self.attachment.check()
            number: uint64_t = load(cython.address(self.gate.current), ACQUIRE)
            if self.part is not None and self.part.generation.number == number:
                view: View = self.part.visit()
                if view is not None:
                    return view
                if load(cython.address(self.gate.current), ACQUIRE) == number:  # a gate never names a retired part
                    raise_for(DAMAGED, self.attachment)
            self.part = None
            self.part = self.keeper.open(self, number)

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_small(self, batch: cython.pointer[Batch]) -> cython.bint:
        """Whether it is over sooner than the GIL could be handed to another thread and won back."""
        size: cython.size_t = batch.count * (32 + self.form.value_bytes) + batch.keys.used
        return size + (batch.values.used if batch.values else 0) < 1 << 16

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def read(self, batch: cython.pointer[Batch]) -> cython.int:
        """Look up the whole batch in one generation."""
        view: View = self.current()
        if self.is_small(batch):
            return raise_for(read(view.generation, batch, 0, batch.count), self.attachment)
        step: cython.size_t = 1024 * READ_BLOCK
        start: cython.size_t = 0
        while start < batch.count:
            view.follow_fork()
            with cython.nogil:
                status: Status = read(view.generation, batch, start, min(start + step, batch.count))
            raise_for(status, self.attachment)
            PyErr_CheckSignals()
            start += step
        return 0

    @cython.cfunc
    def write(self, operation: Operation, keys: Column, values: Column, out: Column) -> Progress:
        batch: Batch = batch_of(keys, values, out)
        if batch.count > 1 and operation != REMOVE:
            view: View = self.current()
            if may_run_out(view.generation, cython.address(batch)):  # so that a refusal changes nothing
                entries, heap_bytes = room_needed(view.generation, cython.address(batch), operation)
                self.keeper.make_room(self, view, entries, heap_bytes)
            view = None  # it must not keep a superseded generation's memory
        progress = cython.declare(Progress)
        memset(cython.address(progress), 0, cython.sizeof(Progress))
        progress.operation, progress.may_sleep = operation, not self.is_small(cython.address(batch))
        size: cython.size_t = min(batch.count, WRITE_BLOCK)
        progress.firsts = cython.cast(Words, malloc(27 * size + 1))
        if not progress.firsts:
            raise MemoryError
        progress.seconds, progress.hashes = progress.firsts + size, progress.firsts + 2 * size
        progress.order = cython.cast(cython.pointer[uint16_t], progress.hashes + size)
        progress.found = cython.cast(cython.pointer[uint8_t], progress.order + size)
        try:
            self.run(cython.address(batch), cython.address(progress))
        finally:
            free(progress.firsts)
        return progress

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def run(self, batch: cython.pointer[Batch], progress: cython.pointer[Progress]) -> cython.int:
        while True:
            view: View = self.current()
            if progress.may_sleep:
                with cython.nogil:
                    status: Status = write(view.generation, batch, progress)
            else:
                status = write(view.generation, batch, progress)
            if status == DONE:
                return 0
            raise_for(status, self.attachment)
            PyErr_CheckSignals()
            progress.may_sleep = True
            has_begun: cython.bint = progress.start + progress.position > 0 and self.gate == cython.address(
                self.root.live
            )
            if status == FULL:
                more = 1
                if batch.count - progress.start > view.generation.header.plan.limit:  # one doubling may not do
                    more = max(fewest_new_keys(view.generation, batch, progress.start), 1)
                self.keeper.make_room(self, view, len(view) + more, has_begun=has_begun)
            elif status == HEAP_FULL:
                self.keeper.make_room(self, view, 0, progress.wanted, has_begun=has_begun)
            elif status == CROWDED:
                self.keeper.make_room(self, view, 0, is_crowded=True, has_begun=has_begun)
