# cython: language_level=3
# mypy: disable-error-code="attr-defined, has-type"
"""The shared state of a staging map: entries, waiters and peers, each a node on one shelf.

Invariant: a key is on at most one of READY, HELD, PARTIAL and MARKS; `nbytes` is the sum over the first three; and an
entry's payload is written only before it is READY, by the process that leases it. Every move is one arena transaction.

    put       a leased block, filled outside the lock -> READY, or PARTIAL until all components are there
    reserve   -> HELD -> READY
    take      READY -> leased to the taker
    claim     READY -> HELD -> gone, or back to READY

What a death leaves, until a survivor's `patrol` finds the dead token:
    in put, before the move     a leased block that no shelf knows; the sweep frees it, and the put never happened
    in reserve                  a HELD entry; it is dropped, and a LOST mark tells whoever waits for its key
    in claim                    a HELD entry; it goes back, with the death counted against it
    after take                  leased blocks, which the sweep frees; the entry was delivered
    in a wait                   a waiter, which is removed
Except where noted, methods run inside a transaction. Those that wake waiters commit, so call them last.
"""

from typing import Any

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memset
from cython.cimports.shmrt.memory.arena import Arena, format_heap
from cython.cimports.shmrt.memory.heap import FIRST_USE, LOOSE, Heap
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELEASE, load, sem_t, store
from cython.cimports.shmrt.memory.liveness import Attachment
from cython.cimports.shmrt.memory.waiting import now, wake
from cython.cimports.shmrt.staging.layout import (
    CLAIMED,
    CONSUMER,
    HELD,
    LOST,
    MARKS,
    NEWCOMER,
    PEERS,
    PRODUCER,
    READY,
    RESERVED,
    SHELVES,
    WANT_ANY,
    WANT_KEY,
    WANT_ROOM,
    Head,
    Node,
)
from cython.cimports.shmrt.staging.shelf import at_least, following, insert, remove

from shmrt.errors import SharedMemoryFullError

PATROL_INTERVAL = cython.declare(int64_t, 10_000_000)  # nanoseconds
ANNOUNCE_PATIENCE = cython.declare(int64_t, 100_000_000)  # a stopped lock holder must not keep others from opening

BODY_SIZE = (128 << 10) - 4096


def format_board(attachment: Attachment) -> None:
    bottom: uint64_t = attachment.body_offset + cython.sizeof(Heap) + cython.sizeof(Head)
    format_heap(attachment.mapping.base, attachment.body_offset, bottom, attachment.mapping.size)


@cython.final
@cython.no_gc
@cython.cclass
class Board(Arena):
    def __init__(self, attachment: Attachment, keeper: Arena, settings: dict[str, Any], readonly: bool) -> None:
        Arena.__init__(self, attachment, keeper)
        self.components, self.producers = len(settings["dtypes"] or [None]), settings["producers"]
        self.capacity, self.memory_limit, self.readonly = settings["capacity"], settings["memory_limit"], readonly
        self.head_at = attachment.body_offset + cython.sizeof(Heap)
        self.fixed_head = cython.cast(cython.pointer[Head], attachment.mapping.base + self.head_at)  # to read unlocked

    @cython.cfunc
    @cython.exceptval(check=False)
    def head(self) -> cython.pointer[Head]:
        return cython.cast(cython.pointer[Head], self.base + self.head_at)

    @cython.cfunc
    @cython.exceptval(check=False)
    def node(self, offset: uint64_t) -> cython.pointer[Node]:
        return cython.cast(cython.pointer[Node], self.base + offset)

    @cython.cfunc
    @cython.exceptval(check=False)
    def table(self, entry: uint64_t) -> cython.pointer[uint64_t]:
        """The offsets of an entry's components, 0 where absent. An entry of one component is that component."""
        return cython.cast(cython.pointer[uint64_t], self.node(entry) + 1)

    @cython.cfunc
    @cython.exceptval(check=False)
    def new_node(self, key: int64_t, extra: uint64_t) -> uint64_t:
        """A node followed by `extra` bytes, all zeroed, or 0 if the arena needs room."""
        offset: uint64_t = self.allocate(cython.sizeof(Node) + extra)
        if offset:
            node: cython.pointer[Node] = self.node(offset)
            memset(cython.address(node.key), 0, cython.sizeof(Node) - cython.sizeof(node.block) + extra)
            node.key = key
        return offset

    @cython.cfunc
    @cython.exceptval(check=False)
    def find(self, shelf: cython.int, key: int64_t) -> uint64_t:
        offset: uint64_t = at_least(self, self.head().shelves + shelf, key) if self.count(shelf) else 0
        return offset if offset and self.node(offset).key == key else 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def count(self, shelf: cython.int) -> uint64_t:
        return self.head().shelves[shelf].count

    @cython.cfunc
    @cython.exceptval(check=False)
    def move(self, offset: uint64_t, shelf: cython.int) -> cython.void:
        """Take a node from wherever it is to `shelf`, or to none for -1."""
        use: cython.pointer[uint64_t] = cython.address(self.node(offset).block.use)
        if FIRST_USE <= use[0] < FIRST_USE + SHELVES:
            remove(self, self.head().shelves + (use[0] - FIRST_USE), offset)
        if 0 <= shelf < SHELVES:
            insert(self, self.head().shelves + shelf, offset)
        self.write(use, LOOSE if shelf < 0 else FIRST_USE + shelf)

    @cython.cfunc
    @cython.exceptval(check=False)
    def discard(self, offset: uint64_t) -> cython.void:
        self.move(offset, -1)
        self.settle(offset)

    @cython.cfunc
    @cython.exceptval(check=False)
    def charge(self, entry: uint64_t, nbytes: int64_t) -> cython.void:
        self.write(cython.address(self.node(entry).nbytes), self.node(entry).nbytes + nbytes)
        self.write(cython.address(self.head().nbytes), self.head().nbytes + nbytes)

    @cython.cfunc
    @cython.exceptval(check=False)
    def publish(self, entry: uint64_t) -> cython.void:
        head: cython.pointer[Head] = self.head()
        key: int64_t = self.node(entry).key
        self.move(entry, READY)
        head.changes += 1
        if self.components > 1:  # the two only invalidate a hint, so they may run ahead of a rollback
            head.disorder += key <= head.highest
            head.highest = max(key, head.highest)
            self.rouse_all(WANT_ANY)
        elif self.count(WANT_ANY):
            self.rouse(head.shelves[WANT_ANY].first)
        self.rouse_key(WANT_KEY, key)

    @cython.cfunc
    @cython.exceptval(check=False)
    def drop_component(self, entry: uint64_t, index: cython.int) -> cython.void:
        component: uint64_t = self.table(entry)[index]
        if component:
            self.charge(entry, -cython.cast(int64_t, self.node(component).nbytes))
            self.write(self.table(entry) + index, 0)
            self.discard(component)

    @cython.cfunc
    @cython.exceptval(check=False)
    def drop(self, entry: uint64_t) -> cython.void:
        """Remove an entry or a mark. Blocks that are leased stay with their holders."""
        index: cython.int
        if self.components > 1 and self.node(entry).block.use != FIRST_USE + MARKS:
            for index in range(self.components):
                self.drop_component(entry, index)
        self.write(cython.address(self.head().nbytes), self.head().nbytes - self.node(entry).nbytes)
        self.discard(entry)

    @cython.cfunc
    @cython.exceptval(check=False)
    def has_room(self, entries: uint64_t, nbytes: uint64_t) -> cython.bint:
        if self.capacity and entries and self.count(READY) + self.count(HELD) + entries > self.capacity:
            return False
        return not self.memory_limit or self.head().nbytes + nbytes <= self.memory_limit

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_finished(self) -> cython.bint:
        return self.head().finishes >= self.producers

    @cython.cfunc
    @cython.exceptval(check=False)
    def rouse(self, waiter: uint64_t) -> cython.void:
        """Wake a waiter and unlist it, so that the next change wakes another. It lists itself again if need be."""
        wake(cython.cast(cython.pointer[sem_t], self.node(waiter) + 1))
        self.discard(waiter)
        self.commit()

    @cython.cfunc
    @cython.exceptval(check=False)
    def rouse_key(self, shelf: cython.int, key: int64_t) -> cython.void:
        while self.find(shelf, key):
            self.rouse(self.find(shelf, key))

    @cython.cfunc
    @cython.exceptval(check=False)
    def rouse_all(self, shelf: cython.int) -> cython.void:
        while self.count(shelf):
            self.rouse(self.head().shelves[shelf].first)

    @cython.cfunc
    @cython.exceptval(check=False)
    def announce_room(self) -> cython.void:
        """After a removal: wake the putters that now fit, lowest key first, and takers if the map has drained."""
        self.head().changes += 1
        entries: uint64_t = 0
        nbytes: uint64_t = 0
        while self.count(WANT_ROOM):
            waiter: uint64_t = self.head().shelves[WANT_ROOM].first
            entries += 1
            nbytes += self.node(waiter).nbytes
            if not self.has_room(entries, nbytes) and (entries > 1 or self.count(READY)):
                break
            self.rouse(waiter)
        if self.is_finished():
            self.rouse_all(WANT_KEY)
            self.rouse_all(WANT_ANY)

    @cython.cfunc
    @cython.exceptval(check=False)
    def abandon(self, offset: uint64_t, died: cython.bint) -> cython.void:
        """Wind up a held entry, a waiter or a peer, whose process has let go of it or `died`. Commits."""
        head: cython.pointer[Head] = self.head()
        node: cython.pointer[Node] = self.node(offset)
        key: int64_t = node.key
        if node.block.use != FIRST_USE + HELD:
            self.write(cython.address(head.dead_producers), head.dead_producers + (node.state & PRODUCER != 0))
            self.write(cython.address(head.dead_consumers), head.dead_consumers + (node.state & CONSUMER != 0))
            if node.state == NEWCOMER:
                self.write(cython.address(head.vacancies), self.unfilled_roles())
            self.discard(offset)
        elif node.state == CLAIMED:
            self.write(cython.address(node.deaths), node.deaths + died)
            self.publish(offset)
        else:
            mark: uint64_t = self.new_node(key, 0) if died and node.state == RESERVED else 0
            self.drop(offset)
            if mark:
                self.node(mark).state = LOST
                self.move(mark, MARKS)
                self.rouse_key(WANT_KEY, key)
            self.announce_room()
        self.commit()

    @cython.cfunc
    @cython.exceptval(check=False)
    def let_go(self, offset: uint64_t) -> cython.void:
        """Outside the lock: `abandon` a node of this process, or leave it to the next patrol. Never waits."""
        if self.try_enter():
            self.abandon(offset, False)
            self.leave()
        else:
            store(cython.address(self.node(offset).holder), 0, RELEASE)  # release: let go
            self.next_patrol = 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def patrol(self) -> cython.void:
        """Wind up after the dead, unless this handle did so a moment ago. Commits."""
        if now() < self.next_patrol:
            return
        self.forget_probes()
        any_died: cython.bint = False
        shelf: cython.int
        for shelf in range(PEERS, HELD - 1, -1):  # dead waiters before entries, or they would use up wake-ups
            offset: uint64_t = self.head().shelves[shelf].first
            while offset:
                after: uint64_t = following(self, offset)
                holder: uint64_t = load(cython.address(self.node(offset).holder), ACQUIRE)  # acquire: let go
                if not self.lives(holder):
                    self.abandon(offset, holder != 0)
                    any_died |= holder != 0
                offset = after
        if any_died:
            self.trim()
        self.next_patrol = now() + PATROL_INTERVAL

    def announce(self) -> None:
        """Outside the lock: become known before the first put or take, so that a death until then is noticed too."""
        self.enrol(NEWCOMER, now() + ANNOUNCE_PATIENCE)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def enrol(self, role: uint64_t, deadline: int64_t) -> cython.int:
        """Outside the lock: become known in a role."""
        from shmrt.memory.exit import watch_outcome  # slow to import, and loaded by now

        watch_outcome()
        while self.enter(deadline):
            token: uint64_t = self.attachment.identity.number
            self.next_patrol = 0
            self.patrol()
            if self.peer_token != token:
                self.peer, self.roles = self.new_node(token, 0), 0
            if self.peer and self.peer_token != token:
                self.peer_token = self.node(self.peer).holder = token
                self.move(self.peer, PEERS)
            if self.peer and not self.roles & role:
                self.take_role(role)
            self.leave()
            try:
                if self.peer or not self.make_room(cython.sizeof(Node), deadline):
                    break
            except SharedMemoryFullError:
                break  # a taker must be able to empty a full map; it enrols with its next call
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def take_role(self, role: uint64_t) -> cython.void:
        """In the place of a dead peer, if there is any."""
        head: cython.pointer[Head] = self.head()
        if role == CONSUMER and head.dead_consumers:
            self.write(cython.address(head.dead_consumers), head.dead_consumers - 1)
        # A producer that fits within `producers` beside the dead ones is a late starter, not a replacement.
        elif (
            role == PRODUCER
            and head.dead_producers
            and self.count_peers(PRODUCER, True) + head.dead_producers + head.finishes >= self.producers
        ):
            self.write(cython.address(head.dead_producers), head.dead_producers - 1)
        self.roles = self.roles & ~NEWCOMER | role
        self.write(cython.address(self.node(self.peer).state), self.roles)
        if head.vacancies:  # a newcomer that is alone starts afresh; beside others, it may not be the one they miss
            is_first: cython.bint = role == NEWCOMER and self.count(PEERS) == 1
            self.write(cython.address(head.vacancies), 0 if is_first else head.vacancies & self.unfilled_roles())

    @cython.cfunc
    @cython.exceptval(check=False)
    def unfilled_roles(self) -> uint64_t:
        lacks_producer: cython.bint = self.count_peers(PRODUCER, True) + self.head().finishes < self.producers
        return (PRODUCER if lacks_producer else 0) | (0 if self.count_peers(CONSUMER, True) else CONSUMER)

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_peers(self, role: uint64_t, with_myself: cython.bint) -> uint64_t:
        count: uint64_t = 0
        offset: uint64_t = self.head().shelves[PEERS].first
        while offset:
            node: cython.pointer[Node] = self.node(offset)
            count += node.state & role != 0 and (with_myself or node.holder != self.attachment.identity.number)
            offset = following(self, offset)
        return count
