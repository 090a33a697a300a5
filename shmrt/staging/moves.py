# cython: language_level=3
# mypy: disable-error-code="attr-defined, has-type"
"""The two kinds of request, `Put` and `Get`, and the three calls that are too hot to pass through Python."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import cython
import numpy as np
from cython.cimports.cpython.number import PyNumber_Index
from cython.cimports.libc.stdint import INT64_MAX, INT64_MIN, int64_t, uint64_t
from cython.cimports.shmrt.memory.heap import Block
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, load
from cython.cimports.shmrt.memory.liveness import is_alive
from cython.cimports.shmrt.staging.board import Board
from cython.cimports.shmrt.staging.layout import (
    CLAIMED,
    COMPONENT,
    CONSUMER,
    COPYING,
    HELD,
    MARKS,
    PARTIAL,
    PRODUCER,
    READY,
    RESERVED,
    SKIPPED,
    WANT_ANY,
    WANT_KEY,
    WANT_ROOM,
    Head,
    Node,
)
from cython.cimports.shmrt.staging.parcel import Parcel, empty_parcel, pack
from cython.cimports.shmrt.staging.request import FILL, GROW, WAIT, Request
from cython.cimports.shmrt.staging.shelf import at_least, following

from shmrt.staging import refusals

TINY = cython.declare(uint64_t, 1024)  # a block up to this size is cheaper to copy than to lease
LARGE = cython.declare(uint64_t, 1 << 20)
MAX_DEATHS = cython.declare(uint64_t, 3)

_SMALLEST = cython.declare(object, object())
SMALLEST = _SMALLEST

# Behind aliases, Cython leaves these to be checked where the messages are better.
Key = SupportsIndex
Indices = Sequence[int] | Sequence[str] | None
Seconds = float | None


@cython.final
@cython.no_gc
@cython.cclass
class Put(Request):
    is_filled: cython.bint

    def __init__(self, board: Board, key: object, parcels: tuple[Any, ...], *, reserve: bool = False) -> None:
        self.prepare(board, key, parcels)
        self.holds = reserve

    @cython.cfunc
    def prepare(self, board: Board, key: object, parcels: tuple[Any, ...]) -> object:
        self.board, self.key, self.parcels = board, as_key(key), parcels
        self.role, self.waits_on = PRODUCER, WANT_ROOM
        parcel: Parcel
        for parcel in parcels:
            self.nbytes += parcel.nbytes
        return None

    @cython.cfunc
    def attempt(self) -> object:
        board: Board = self.board
        if self.entry:
            return self.finish_copy()
        if board.head().aborted:
            return refusals.aborted
        if board.is_finished():
            return refusals.put_after_finish
        if board.find(READY, self.key) or board.find(HELD, self.key):
            return refusals.duplicate_key
        mark: uint64_t = board.find(MARKS, self.key)
        if mark and board.node(mark).state == SKIPPED:
            return refusals.put_after_skip
        entry: uint64_t = board.find(PARTIAL, self.key)
        present: cython.int = len(self.parcels)
        total: uint64_t = self.nbytes
        parcel: Parcel
        if entry:
            for parcel in self.parcels:
                if board.table(entry)[parcel.index]:
                    return refusals.duplicate_component
            present += _count_components(board, entry)
            total += board.node(entry).nbytes
        if board.memory_limit and total > board.memory_limit:
            self.nbytes = total
            return refusals.too_large
        if not self.is_admitted(entry, present == board.components):
            return WAIT
        # A large put takes its place before it copies, so that racing producers cannot all hold a block at once.
        copies_later: cython.bint = (
            self.nbytes >= LARGE and not self.is_filled and len(self.parcels) == board.components
        )
        if not self.is_filled:
            verdict = self.lease_blocks()
            if verdict is GROW or (verdict is FILL and not copies_later):
                return verdict
        entry = self.link(entry)
        if not entry:
            return GROW
        if mark:
            board.discard(mark)
        if self.holds or not self.is_filled:
            self.hold(entry, RESERVED if self.holds else COPYING)
            return None if self.is_filled else FILL
        self.end_leases()
        if present == board.components:
            board.publish(entry)
        elif present == len(self.parcels):
            board.move(entry, PARTIAL)
        return None

    @cython.cfunc
    def finish_copy(self) -> object:
        if not self.holds:
            self.end_leases()
            self.release_entry()
        return None

    @cython.cfunc
    @cython.exceptval(check=False)
    def end_leases(self) -> cython.void:
        parcel: Parcel
        for parcel in self.parcels:
            parcel.end(self.board)

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_admitted(self, begun: uint64_t, completes: cython.bint) -> cython.bint:
        board: Board = self.board
        if board.has_room(completes, self.nbytes):
            return True
        if begun and not board.count(READY) and not board.count(HELD):
            return True  # incomplete entries fill the map, and only completing one can ever make room
        waiter: uint64_t = board.find(WANT_KEY, self.key)
        while waiter and board.node(waiter).key == self.key:
            holder: uint64_t = load(cython.address(board.node(waiter).holder), RELAXED)
            if holder and is_alive(cython.address(board.attachment.identity), holder):
                return True
            waiter = following(board, waiter)
        return False

    @cython.cfunc
    def lease_blocks(self) -> object:
        board: Board = self.board
        is_quick: cython.bint = True
        parcel: Parcel
        for parcel in self.parcels:
            is_quick &= parcel.is_quick
            if not parcel.block:
                self.needs = parcel.needs
                offset: uint64_t = board.allocate(parcel.needs)
                if not offset:
                    return GROW
                parcel.hold(board, offset, cython.address(board.node(offset).block.maker))
                if board.components > 1:
                    board.commit()
        return self.fill() if is_quick else FILL

    @cython.cfunc
    def fill(self) -> object:
        parcel: Parcel
        for parcel in self.parcels:
            parcel.fill()
        self.is_filled = True
        return None

    @cython.cfunc
    @cython.exceptval(check=False)
    def link(self, entry: uint64_t) -> uint64_t:
        """Make the filled blocks part of the entry, which is new if 0. Returns it, or 0 if the arena needs room."""
        board: Board = self.board
        if board.components > 1 and not entry:
            self.needs = cython.sizeof(Node) + board.components * cython.sizeof(uint64_t)
            entry = board.new_node(self.key, self.needs - cython.sizeof(Node))
            if not entry:
                return 0
        parcel: Parcel
        for parcel in self.parcels:
            offset: uint64_t = parcel.block
            node: cython.pointer[Node] = board.node(offset)
            node.key, node.nbytes, node.state, node.deaths = self.key, 0, 0, 0
            board.move(offset, COMPONENT)
            if board.components > 1:
                node.nbytes = parcel.nbytes
                board.write(board.table(entry) + parcel.index, offset)
            else:
                entry = offset
        board.charge(entry, self.nbytes)
        return entry


@cython.final
@cython.no_gc
@cython.cclass
class Get(Request):
    is_keyed = cython.declare(cython.bint, visibility="readonly")
    wanted: uint64_t  # one bit for each component

    def __init__(self, board: Board, key: object, indices: tuple[int, ...], mode: str) -> None:
        """`key` is `SMALLEST` or an integer, and `mode` is "take", "claim" or "peek"."""
        self.prepare(board, key, tuple([empty_parcel(index) for index in indices]))
        self.holds = mode == "claim"
        if mode == "peek":
            self.role = 0
        parcel: Parcel
        for parcel in self.parcels:
            parcel.readonly, parcel.must_be_copied = self.holds, not self.role

    @cython.cfunc
    def prepare(self, board: Board, key: object, parcels: tuple[Any, ...]) -> object:
        self.board, self.parcels, self.role, self.is_keyed = board, parcels, CONSUMER, key is not _SMALLEST
        self.key = as_key(key) if self.is_keyed else 0
        self.waits_on = WANT_KEY if self.is_keyed else WANT_ANY
        parcel: Parcel
        for parcel in parcels:
            self.wanted |= cython.cast(uint64_t, 1) << parcel.index
        return None

    @cython.cfunc
    def attempt(self) -> object:
        board: Board = self.board
        if board.head().aborted:
            return refusals.aborted
        entry: uint64_t = board.find(READY, self.key) if self.is_keyed else self.smallest()
        if not entry:
            return self.miss()
        if not self.has_components(entry):
            return refusals.component_taken
        if not self.receive(entry):
            return refusals.no_private_memory
        self.key = board.node(entry).key
        if not self.role:
            return None
        is_poisoned: cython.bint = board.node(entry).deaths >= MAX_DEATHS
        if self.holds and not is_poisoned:
            self.hold(entry, CLAIMED)
        else:
            self.consume(entry)
        mark: uint64_t = board.head().shelves[MARKS].first
        if mark and not self.is_keyed and board.node(mark).key < self.key:
            board.discard(mark)  # this consumer has no use for marks, so they would pile up
        return refusals.poisoned if is_poisoned else None

    @cython.cfunc
    @cython.exceptval(check=False)
    def has_components(self, entry: uint64_t) -> cython.bint:
        parcel: Parcel
        if self.board.components > 1:
            for parcel in self.parcels:
                if not self.board.table(entry)[parcel.index]:
                    return False
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def smallest(self) -> uint64_t:
        """The first entry that still has the wanted components. Those passed over last time are not looked at again."""
        board: Board = self.board
        head: cython.pointer[Head] = board.head()
        entry: uint64_t = head.shelves[READY].first
        if board.components == 1:
            return entry
        if board.passed_components == self.wanted and board.passed_disorder == head.disorder:
            entry = at_least(board, head.shelves + READY, board.passed_key)
        while entry and not self.has_components(entry):
            board.passed_components, board.passed_disorder = self.wanted, head.disorder
            board.passed_key = board.node(entry).key
            entry = following(board, entry)
        return entry

    @cython.cfunc
    def miss(self) -> object:
        board: Board = self.board
        mark: uint64_t = board.find(MARKS, self.key) if self.is_keyed else 0
        if mark:
            verdict = refusals.skipped if board.node(mark).state == SKIPPED else refusals.lost
            if self.role:
                board.discard(mark)
            return verdict
        if board.is_finished() and not (board.find(HELD, self.key) if self.is_keyed else board.count(HELD)):
            return refusals.finished
        return WAIT

    @cython.cfunc
    @cython.exceptval(check=False)
    def receive(self, entry: uint64_t) -> cython.bint:
        """Lease each component, or copy it if it is tiny or an earlier reader still has it in view."""
        board: Board = self.board
        parcel: Parcel
        block: cython.pointer[Block]
        for parcel in self.parcels:
            block = cython.address(board.node(_component(board, entry, parcel.index)).block)
            is_in_view: cython.bint = load(cython.address(block.reader), ACQUIRE) != 0  # acquire: lease
            parcel.must_be_copied |= is_in_view
            # Through the other slot the copy can wait until the lock is released, but only if no taker can follow.
            can_wait: cython.bint = self.role and not load(cython.address(block.maker), ACQUIRE)
            must_copy: cython.bint = block.size <= TINY or (is_in_view and not can_wait)
            if must_copy and not parcel.copy(cython.cast(cython.p_char, block), block.size):
                return False
        for parcel in self.parcels:
            if not parcel.data:
                offset: uint64_t = _component(board, entry, parcel.index)
                block = cython.address(board.node(offset).block)
                is_in_view = parcel.must_be_copied and self.role
                parcel.hold(board, offset, cython.address(block.maker) if is_in_view else cython.address(block.reader))
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def consume(self, entry: uint64_t) -> cython.void:
        board: Board = self.board
        parcel: Parcel
        if board.components == 1 or _count_components(board, entry) == len(self.parcels):
            board.drop(entry)
        else:
            for parcel in self.parcels:
                board.drop_component(entry, parcel.index)
        board.announce_room()


@cython.cclass
class HotCalls:
    """The base of `OrderedStagingMap`. Whole, well-formed values are handled here; the subclass sees to the rest."""

    _board = cython.declare(Board, visibility="public")
    _declared = cython.declare(tuple, visibility="public")  # each component's dtype and shape; None for free-form
    _names = cython.declare(tuple, visibility="public")

    def put(self, key: Key, value: Any, indices: Indices = None, timeout: Seconds = None) -> None:
        """Copy `value` in under a new key, waiting for room. It is published when this returns.

        With `indices`, or a dict with only some names, it adds those components; the entry appears once it has all.
        """
        parcels: tuple[Any, ...] | None = None
        if indices is None:
            parcels = (pack(value),) if self._declared is None else self._pack_if_exact(value)
        if parcels is None or self._board is None:
            self._put(key, value, indices).start(timeout)
        else:
            request: Put = Put.__new__(Put)
            request.prepare(self._board, key, parcels)
            request.run(timeout)

    @cython.cfunc
    def _pack_if_exact(self, value: Any) -> object:
        if self._names is not None and type(value) is dict and len(value) == len(self._names):
            value = tuple([value.get(name) for name in self._names])
        if type(value) is not tuple or len(value) != len(self._declared):
            return None
        parcels: list[Any] = []
        for index, (dtype, shape) in enumerate(self._declared):
            array = value[index]
            if type(array) is not np.ndarray or array.dtype is not dtype or not fits(array.shape, shape):
                return None
            parcels.append(pack(array, index))
        return tuple(parcels)

    def take(self, key: Key, indices: Indices = None, timeout: Seconds = None) -> Any:
        """Wait for `key`, remove it (or the components in `indices`), and return its value.

        The arrays are writable, are not copied unless small, and stay intact for as long as they are kept.
        """
        return self._take(key, indices, timeout, False)

    def take_smallest(self, indices: Indices = None, timeout: Seconds = None) -> tuple[int, Any]:
        """Wait for any entry that has the components, and `take` the one with the smallest key. Returns both."""
        return self._take(_SMALLEST, indices, timeout, True)

    @cython.cfunc
    def _take(self, key: object, indices: object, timeout: object, with_key: cython.bint) -> object:
        request: Get
        if self._board is None or indices is not None:
            request = self._get(key, indices, "take")
        else:
            request = Get.__new__(Get)
            count: cython.int = self._board.components
            request.prepare(
                self._board, key, (empty_parcel(0),) if count == 1 else tuple([empty_parcel(i) for i in range(count)])
            )
        request.run(timeout)
        value = self._value(request, True)
        return (request.key, value) if with_key else value

    @cython.ccall
    def _value(self, request: Request, was_removed: cython.bint = False, in_place: list[Any] | None = None) -> object:
        """The request's parcels as the user's kind of value."""
        try:
            if self._declared is None:
                return cython.cast(Parcel, request.parcels[0]).unpack(in_place)
            if self._names is None:
                return tuple([cython.cast(Parcel, parcel).unpack(in_place) for parcel in request.parcels])
            return {self._names[parcel.index]: parcel.unpack(in_place) for parcel in request.parcels}
        except Exception as error:
            if was_removed:
                raise refusals.unreadable(request, error) from error
            raise


@cython.ccall
def fits(shape: Any, declared: Any) -> cython.bint:
    """In `declared`, None is any size, or any shape."""
    if declared is None or shape == declared:
        return True
    if len(shape) != len(declared):
        return False
    return not [axis for axis, size in enumerate(declared) if size is not None and size != shape[axis]]


@cython.ccall
def as_key(key: object) -> int64_t:
    try:
        return PyNumber_Index(key)
    except (TypeError, OverflowError):
        raise refusals.bad_key(key, INT64_MIN, INT64_MAX) from None


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _component(board: Board, entry: uint64_t, index: cython.int) -> uint64_t:
    return board.table(entry)[index] if board.components > 1 else entry


@cython.cfunc
@cython.exceptval(check=False)
def _count_components(board: Board, entry: uint64_t) -> cython.int:
    count: cython.int = 0
    index: cython.int
    for index in range(board.components):
        count += board.table(entry)[index] != 0
    return count
