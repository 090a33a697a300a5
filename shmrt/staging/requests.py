# cython: language_level=3, no_gc=True
# mypy: disable-error-code="attr-defined"
"""Putting and getting: each is one `attempt` under the lock, repeated until it succeeds or must give up.

A request that has to wait spins for a moment, then lists itself as a waiter, in the same transaction as its last failed
attempt, and sleeps on a semaphore of its own. It sleeps in slices, so a wake-up lost with a death costs one slice.
An attempt changes nothing unless it succeeds, and it creates no Python object: a refusal is a function from
`refusals`, which words the error once the lock is released.
"""

import threading
import time
from typing import Any

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.number import PyNumber_Index
from cython.cimports.libc.stdint import INT64_MAX, INT64_MIN, int64_t, uint64_t
from cython.cimports.shmrt.memory.heap import LOOSE
from cython.cimports.shmrt.memory.lease import Lease
from cython.cimports.shmrt.memory.libc import RELAXED, load, sched_yield, sem_t
from cython.cimports.shmrt.memory.liveness import is_alive
from cython.cimports.shmrt.memory.waiting import deadline_after, init_semaphore, now, sleep_until, spin_until
from cython.cimports.shmrt.staging.board import Board
from cython.cimports.shmrt.staging.layout import (
    CLAIMED,
    COMPONENT,
    CONSUMER,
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
from cython.cimports.shmrt.staging.shelf import at_least, following

from shmrt.errors import SharedMemoryFullError
from shmrt.staging import refusals

# Nanoseconds.
POLL = cython.declare(int64_t, 300)
SHORT_SPIN = cython.declare(int64_t, 4_000)
LONG_SPIN = cython.declare(int64_t, 200_000)  # only while recent waits were shorter, and yielding the core throughout
SLICE = cython.declare(int64_t, 50_000_000)
LOCK_GRACE = cython.declare(int64_t, 250_000_000)  # a busy lock is no reason for timeout=0 to fail
RESTART_GRACE = cython.declare(int64_t, 2_000_000_000)  # a dead consumer's entries keep, so let its successor start
IDLE = cython.declare(int64_t, 2_000_000_000)  # a taker that has waited this long gives spare memory back

TINY = cython.declare(uint64_t, 1024)  # a block up to this size is cheaper to copy than to lease
MAX_DEATHS = cython.declare(uint64_t, 3)

# What an attempt returns, besides None for success and a refusal.
WAIT = cython.declare(object, object())
GROW = cython.declare(object, object())
FILL = cython.declare(object, object())


@cython.cclass
class Request:
    board = cython.declare(Board, visibility="readonly")
    key = cython.declare(int64_t, visibility="readonly")
    nbytes = cython.declare(uint64_t, visibility="readonly")
    parcels = cython.declare(list, visibility="readonly")
    role: uint64_t
    waits_on: cython.int
    holds: cython.bint  # whether success leaves the entry HELD
    needs: uint64_t  # the block that an attempt lacked
    seen: uint64_t  # `changes` at the last attempt
    waiter: Lease
    entry: uint64_t  # the HELD entry
    token: uint64_t  # of the process that listed the waiter or holds the entry; a forked copy is inert
    deserted_since: int64_t

    @cython.cfunc
    def attempt(self) -> object:
        raise NotImplementedError

    @cython.cfunc
    def step(self, deadline: int64_t, patient: cython.bint) -> object:
        """Attempt until there is an outcome. If that is WAIT, a `patient` request is left listed as a waiter."""
        board: Board = self.board
        board.attachment.check()
        if self.role and (not board.roles & self.role or board.peer_token != board.attachment.identity.number):
            if board.readonly:
                return refusals.read_only
            board.enrol(self.role, deadline)
        if patient and self.waiter is None:
            self.waiter = Lease()
        has_company: cython.bint = patient and self.may_have_company()
        while board.enter(deadline):
            if patient or board.count(HELD):
                board.patrol()
            verdict = self.attempt()
            if verdict is WAIT and patient:
                verdict = self.enlist(has_company)
            elif verdict is not WAIT and self.is_listed():
                board.discard(self.waiter.block)
            self.seen = board.head().changes
            board.leave()
            if verdict is FILL:
                self.fill()
            elif verdict is not GROW:
                return verdict
            elif not board.make_room(self.needs, deadline):
                break
        return refusals.lock_is_stuck

    @cython.cfunc
    def fill(self) -> object:
        raise NotImplementedError

    @cython.cfunc
    def may_have_company(self) -> cython.bint:
        """Whether this process can use the map while this request waits."""
        return threading.active_count() > 1 or refusals.in_event_loop()

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_listed(self) -> cython.bint:
        return self.waiter is not None and self.waiter.block and self.board.node(self.waiter.block).block.use != LOOSE

    @cython.cfunc
    def enlist(self, has_company: cython.bint) -> object:
        board: Board = self.board
        if not board.is_deserted(CONSUMER if self.role == PRODUCER else PRODUCER, has_company):
            self.deserted_since = 0
        elif self.role != PRODUCER:
            return refusals.producers_died
        elif not self.deserted_since:
            self.deserted_since = now()
        elif now() - self.deserted_since > RESTART_GRACE:
            return refusals.consumers_died
        if not self.waiter.block:
            offset: uint64_t = board.new_node(self.key, cython.sizeof(sem_t))
            if not offset:
                return WAIT
            node: cython.pointer[Node] = board.node(offset)
            self.token = node.holder = board.attachment.identity.number
            node.nbytes = self.nbytes
            init_semaphore(cython.cast(cython.pointer[sem_t], node + 1))
            self.waiter.hold(board, offset, cython.address(node.block.maker))
        if not self.is_listed():
            board.move(self.waiter.block, self.waits_on)
            if self.waits_on == WANT_KEY:  # that key is admitted from now on
                board.head().changes += 1
                board.rouse_key(WANT_ROOM, self.key)
        return WAIT

    @cython.cfunc
    def run(self, timeout: object) -> object:
        deadline: int64_t = deadline_after(timeout)
        verdict = self.step(_with_grace(deadline), False)
        if verdict is WAIT:
            try:
                verdict = self.wait(deadline)
            finally:
                self.withdraw()
        if verdict is not None:
            raise verdict(self)
        return self

    @cython.cfunc
    def wait(self, deadline: int64_t) -> object:
        board: Board = self.board
        started: int64_t = now()
        verdict = WAIT
        if started >= deadline:  # not a wait at all, but what the dead hold must not stand in its way
            board.next_patrol = 0
            if board.fixed_head.shelves[HELD].count:
                verdict = self.step(_with_grace(deadline), False)
            return refusals.timed_out if verdict is WAIT else verdict
        spin_end: int64_t = min(deadline, started + (LONG_SPIN if board.waits_are_brief else SHORT_SPIN))
        while verdict is WAIT and _spin(board.fixed_head, self.seen, started + SHORT_SPIN, spin_end):
            verdict = self.step(_with_grace(deadline), False)
        idle_at: int64_t = started + IDLE if self.role == CONSUMER else INT64_MAX
        while verdict is WAIT:
            is_last: cython.bint = now() >= deadline
            if is_last:
                board.next_patrol = 0
            verdict = self.step(_with_grace(deadline), True)
            if verdict is WAIT and is_last:
                return refusals.consumers_died if self.deserted_since else refusals.timed_out
            if verdict is WAIT:
                if now() >= idle_at and board.try_enter():
                    board.trim()
                    board.leave()
                    idle_at = INT64_MAX
                self.sleep(min(deadline, now() + SLICE))
        board.waits_are_brief = now() - started < LONG_SPIN
        return verdict

    @cython.cfunc
    def sleep(self, until: int64_t) -> object:
        if self.waiter.block:
            semaphore = cython.cast(cython.pointer[sem_t], self.waiter.data + cython.sizeof(Node))
            with cython.nogil:
                sleep_until(semaphore, until)
            PyErr_CheckSignals()
        elif not self.make_room_to_wait():
            time.sleep(max(0, until - now()) / 1e9)
        return None

    @cython.cfunc
    def make_room_to_wait(self) -> cython.bint:
        try:
            return self.board.make_room(cython.sizeof(Node) + cython.sizeof(sem_t), now())
        except SharedMemoryFullError:
            return False

    def start(self, timeout: object) -> Any:
        """Do it, waiting up to `timeout` seconds. Returns the request."""
        return self.run(timeout)

    def poll(self, *, is_last: bool) -> bool:
        """One step for a caller that does its own sleeping, and must `withdraw` at the end. True when done."""
        if is_last:
            self.board.next_patrol = 0
        verdict = self.step(now() + LOCK_GRACE if is_last else 0, True)
        if verdict is WAIT or verdict is refusals.lock_is_stuck:
            if not is_last:
                if verdict is WAIT and not self.waiter.block:
                    self.make_room_to_wait()
                return False
            if verdict is WAIT:
                verdict = refusals.timed_out
        if verdict is not None:
            raise verdict(self)
        return True

    @cython.ccall
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        """Stop being listed as a waiter."""
        if self.waiter is not None and self.waiter.block and self.token == self.board.attachment.identity.number:
            self.board.let_go(self.waiter.block)
        self.waiter = None

    @cython.cfunc
    @cython.exceptval(check=False)
    def hold(self, entry: uint64_t, state: uint64_t) -> cython.void:
        board: Board = self.board
        self.entry, self.token = entry, board.attachment.identity.number
        board.write(cython.address(board.node(entry).holder), self.token)
        board.write(cython.address(board.node(entry).state), state)
        board.move(entry, HELD)

    def complete(self) -> None:
        """Publish the reserved entry, or drop the claimed one."""
        board: Board = self.board
        board.attachment.check()
        board.enter(INT64_MAX)
        if self.entry and self.token == board.attachment.identity.number:
            if self.role == PRODUCER:
                board.publish(self.entry)
            else:
                board.drop(self.entry)
            if self.role != PRODUCER or board.is_finished():
                board.announce_room()
        self.entry = 0
        board.leave()

    @cython.ccall
    @cython.exceptval(check=False)
    def cancel(self) -> cython.void:
        """Drop the reserved entry, or put back the claimed one. Harmless after `complete`."""
        if self.entry and self.token == self.board.attachment.identity.number:
            self.board.let_go(self.entry)
        self.entry = 0

    def __dealloc__(self) -> None:
        Request.withdraw(self)
        Request.cancel(self)


@cython.final
@cython.cclass
class Put(Request):
    is_filled: cython.bint

    def __init__(self, board: Board, key: object, parcels: list[Any], *, reserve: bool = False) -> None:
        self.prepare(board, key, parcels)
        self.holds = reserve

    @cython.cfunc
    def prepare(self, board: Board, key: object, parcels: list[Any]) -> object:
        self.board, self.key, self.parcels = board, as_key(key), parcels
        self.role, self.waits_on = PRODUCER, WANT_ROOM
        parcel: Parcel
        for parcel in parcels:
            self.nbytes += parcel.nbytes
        return None

    @cython.cfunc
    def attempt(self) -> object:
        board: Board = self.board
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
        if not self.is_filled:
            verdict = self.lease_blocks()
            if verdict is not None:
                return verdict
        entry = self.link(entry)
        if not entry:
            return GROW
        if mark:
            board.discard(mark)
        if self.holds:
            self.hold(entry, RESERVED)
        elif present == board.components:
            board.publish(entry)
        elif present == len(self.parcels):
            board.move(entry, PARTIAL)
        return None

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
            if not self.holds:
                parcel.end()
        board.charge(entry, self.nbytes)
        return entry


@cython.final
@cython.cclass
class Get(Request):
    is_keyed = cython.declare(cython.bint, visibility="readonly")
    wanted: uint64_t  # one bit for each component

    def __init__(self, board: Board, key: object, indices: tuple[int, ...], mode: str) -> None:
        """`key` is `SMALLEST` or an integer, and `mode` is "take", "claim" or "peek"."""
        self.prepare(board, key, [empty_parcel(index) for index in indices])
        self.holds = mode == "claim"
        if mode == "peek":
            self.role = 0
        parcel: Parcel
        for parcel in self.parcels:
            parcel.readonly = self.holds
            self.wanted |= cython.cast(uint64_t, 1) << parcel.index

    @cython.cfunc
    def prepare(self, board: Board, key: object, parcels: list[Any]) -> object:
        self.board, self.parcels, self.role, self.is_keyed = board, parcels, CONSUMER, key is not SMALLEST
        self.key = as_key(key) if self.is_keyed else 0
        self.waits_on = WANT_KEY if self.is_keyed else WANT_ANY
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
        node: cython.pointer[Node]
        for parcel in self.parcels:
            node = board.node(_component(board, entry, parcel.index))
            must_copy: cython.bint = node.block.size <= TINY or node.block.reader
            if must_copy and not parcel.copy(cython.cast(cython.p_char, node), node.block.size):
                return False
        for parcel in self.parcels:
            if not parcel.data:
                offset: uint64_t = _component(board, entry, parcel.index)
                parcel.hold(board, offset, cython.address(board.node(offset).block.reader))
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


SMALLEST = object()


def put_value(board: Board, key: object, value: object, timeout: object) -> None:
    """The short way to put into a map without declared components."""
    request: Put = Put.__new__(Put)
    request.prepare(board, key, [pack(value)])
    request.run(timeout)


def take_value(board: Board, key: object, timeout: object) -> Any:
    """The short way to take from one. For `SMALLEST`, returns the key too."""
    parcel: Parcel = empty_parcel(0)
    request: Get = Get.__new__(Get)
    request.prepare(board, key, [parcel])
    request.run(timeout)
    return parcel.unpack() if request.is_keyed else (request.key, parcel.unpack())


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


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _with_grace(deadline: int64_t) -> int64_t:
    return deadline if deadline == INT64_MAX else deadline + LOCK_GRACE


@cython.cfunc
@cython.exceptval(check=False)
def _spin(head: cython.pointer[Head], seen: uint64_t, yield_from: int64_t, until: int64_t) -> cython.bint:
    """Whether the map changed before `until`."""
    with cython.nogil:
        while now() < until:
            if now() < yield_from:
                spin_until(now() + POLL)
            else:
                sched_yield()
            if load(cython.address(head.changes), RELAXED) != seen:
                return True
    return False
