# cython: language_level=3
# mypy: disable-error-code="attr-defined, has-type"
"""What putting and getting share: each is one `attempt` under the lock, repeated until it succeeds or must give up.

A request that has to wait spins for a moment, then lists itself as a waiter, in the same transaction as its last failed
attempt, and sleeps on a semaphore of its own. It sleeps in slices, so a wake-up lost with a death costs one slice.
An attempt changes nothing unless it succeeds, and it creates no Python object: a refusal is a function from
`refusals`, which words the error once the lock is released.
"""

import os
import threading
import time
from typing import Any

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint64_t
from cython.cimports.shmrt.memory.heap import LOOSE
from cython.cimports.shmrt.memory.lease import Lease
from cython.cimports.shmrt.memory.libc import RELAXED, load, sched_yield, sem_t
from cython.cimports.shmrt.memory.liveness import Attachment
from cython.cimports.shmrt.memory.waiting import deadline_after, init_semaphore, now, sleep_until, spin_until
from cython.cimports.shmrt.staging.board import Board
from cython.cimports.shmrt.staging.layout import (
    CONSUMER,
    HELD,
    NEWCOMER,
    PRODUCER,
    WANT_KEY,
    WANT_ROOM,
    Head,
    Node,
)

from shmrt.errors import SharedMemoryFullError
from shmrt.memory.liveness import attached_processes
from shmrt.staging import refusals

# Nanoseconds.
POLL = cython.declare(int64_t, 300)
SHORT_SPIN = cython.declare(int64_t, 4_000)
LONG_SPIN = cython.declare(int64_t, 200_000)  # only while recent waits were shorter, and yielding the core throughout
SLICE = cython.declare(int64_t, 50_000_000)
LOCK_GRACE = cython.declare(int64_t, 250_000_000)  # a busy lock is no reason for timeout=0 to fail
RESTART_GRACE = cython.declare(int64_t, 2_000_000_000)  # for a dead consumer's successor or a late producer to start
IDLE = cython.declare(int64_t, 2_000_000_000)  # a taker that has waited this long gives spare memory back

# What an attempt returns, besides None for success and a refusal.
WAIT, GROW, FILL = object(), object(), object()


@cython.no_gc
@cython.cclass
class Request:
    """See request.pxd for the fields."""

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
    @cython.exceptval(-1, check=False)
    def may_have_company(self) -> cython.bint:
        """Whether this process can use the map while this request waits."""
        return threading.active_count() > 1 or refusals.in_event_loop()

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_listed(self) -> cython.bint:
        return self.waiter is not None and self.waiter.block and self.board.node(self.waiter.block).block.use != LOOSE

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_hopeless(self, has_company: cython.bint) -> cython.bint:
        """Whether deaths have left nobody on the other side, and nobody is likely to come."""
        board: Board = self.board
        head: cython.pointer[Head] = board.head()
        is_putter: cython.bint = self.role == PRODUCER
        is_deserted: cython.bint = False
        is_certain: cython.bint = False
        has_lost: cython.bint = (head.dead_consumers if is_putter else head.dead_producers) != 0
        if head.vacancies & (CONSUMER if is_putter else PRODUCER) and not board.count_peers(NEWCOMER, False):
            has_lost = True
        if is_putter:
            is_deserted = has_lost and not board.count_peers(CONSUMER, has_company)
        elif has_lost and not (board.find(HELD, self.key) if self.waits_on == WANT_KEY else board.count(HELD)):
            living: uint64_t = board.count_peers(PRODUCER, has_company)
            is_deserted = living <= board.count(WANT_ROOM)  # those stuck behind a full map cannot bring the key either
            is_certain = not living and head.dead_producers + head.finishes >= board.producers
        since: cython.pointer[int64_t] = board.deserted_since + is_putter
        since[0] = (since[0] or now()) if is_deserted else 0
        return is_deserted and (now() - since[0] > RESTART_GRACE or (is_certain and not self.is_poll))

    @cython.cfunc
    def enlist(self, has_company: cython.bint) -> object:
        board: Board = self.board
        if self.is_hopeless(has_company):
            return refusals.consumers_died if self.role == PRODUCER else refusals.producers_died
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
        try:
            verdict = self.step(_with_grace(deadline), False)
            if verdict is WAIT:
                verdict = self.wait(deadline, timeout)
        finally:
            if self.waiter is not None or self.entry:
                self.withdraw()
        if verdict is not None:
            raise verdict(self)
        return self

    @cython.cfunc
    def wait(self, deadline: int64_t, timeout: object) -> object:
        board: Board = self.board
        started: int64_t = now()
        verdict = WAIT
        self.is_poll = timeout == 0
        if self.is_poll and not board.fixed_head.shelves[HELD].count and started < board.next_patrol:
            return refusals.timed_out  # no dead process can be in the way, and the peers were just looked at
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
                is_deserted: cython.bint = self.role == PRODUCER and board.deserted_since[True] and not self.is_poll
                return refusals.consumers_died if is_deserted else refusals.timed_out
            if verdict is WAIT and deadline == INT64_MAX and now() - started > RESTART_GRACE and self.is_left_alone():
                verdict = self.step(deadline, False)  # the last to leave may have put or taken first
                return refusals.left_alone if verdict is WAIT else verdict
            if verdict is WAIT:
                if now() >= idle_at and board.try_enter():
                    board.trim()
                    board.leave()
                    idle_at = INT64_MAX
                self.sleep(min(deadline, now() + SLICE))
        board.waits_are_brief = now() - started < LONG_SPIN
        return verdict

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def is_left_alone(self) -> cython.bint:
        """Whether the others are gone from a private map. This catches one that died before it ever put or took."""
        import multiprocessing  # slow to import, and loaded by now

        attachment: Attachment = self.board.attachment
        if self.board.deserted_since[self.role == PRODUCER]:
            return False  # a known death is about to be reported
        was_shared: cython.bint = self.board.is_private and attachment.identity.draws[0] > 2  # one handle draws two
        return (
            was_shared
            and not self.may_have_company()
            and attached_processes(attachment.fileno()) == [os.getpid()]
            and not multiprocessing.active_children()  # a child may be on its way to attach
        )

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
    @cython.exceptval(-1, check=False)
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
        if verdict is WAIT and not self.waiter.block and self.make_room_to_wait():
            verdict = self.step(0, True)  # be listed before any other coroutine runs, so that the key is admitted
        if not is_last and (verdict is WAIT or verdict is refusals.lock_is_stuck):
            return False
        if verdict is WAIT:
            verdict = refusals.timed_out
        if verdict is not None:
            raise verdict(self)
        return True

    @cython.ccall
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        """Stop being listed as a waiter, and drop a put that is still copying."""
        if self.entry and not self.holds:
            self.cancel()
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
        self.release_entry()
        board.leave()

    @cython.cfunc
    @cython.exceptval(check=False)
    def release_entry(self) -> cython.void:
        board: Board = self.board
        if self.entry and self.token == board.attachment.identity.number:
            if self.role == PRODUCER:
                board.publish(self.entry)
            else:
                board.drop(self.entry)
            if self.role != PRODUCER or board.is_finished():
                board.announce_room()
        self.entry = 0

    @cython.ccall
    @cython.exceptval(check=False)
    def cancel(self) -> cython.void:
        """Drop the reserved entry, or put back the claimed one. Harmless after `complete`."""
        if self.entry and self.token == self.board.attachment.identity.number:
            self.board.let_go(self.entry)
        self.entry = 0

    def __dealloc__(self) -> None:
        if self.waiter is not None or self.entry:
            Request.withdraw(self)
            Request.cancel(self)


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
