# cython: language_level=3
"""The calls on a board that never wait for entries or room: counting, listing, clearing, skipping and ending."""

from typing import Any

import cython
import numpy as np
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.memory.libc import RELAXED, RELEASE, load, on_exit, store
from cython.cimports.shmrt.memory.waiting import deadline_after
from cython.cimports.shmrt.staging.board import Board
from cython.cimports.shmrt.staging.layout import (
    CLAIMED,
    CLEARED,
    CONSUMER,
    COPYING,
    HELD,
    MARKS,
    NEWCOMER,
    PARTIAL,
    PEERS,
    PRODUCER,
    READY,
    REASON_BYTES,
    RESERVED,
    SHELVES,
    SKIPPED,
    WANT_ANY,
    WANT_KEY,
    WANT_ROOM,
    Head,
    Node,
)
from cython.cimports.shmrt.staging.shelf import following

from shmrt.errors import StagingAbortedError
from shmrt.memory.liveness import process_id


@cython.cfunc
@cython.exceptval(-1, check=False)
def _enter(board: Board, deadline: int64_t = INT64_MAX) -> cython.int:
    """Begin a transaction in which no dead process holds an entry."""
    board.attachment.check()
    if not board.enter(deadline):
        return False
    if board.count(HELD):
        board.next_patrol = 0
        board.patrol()
    return True


def count(board: Board, *, complete: bool) -> int:
    shelf: cython.int = READY if complete else PARTIAL
    _enter(board)
    entries: uint64_t = board.count(shelf)
    board.leave()
    return entries


def is_drained(board: Board) -> bool:
    """Raises if the map was aborted, as it will then never be."""
    _enter(board)
    entries: uint64_t = board.count(READY) + board.count(HELD)
    board.leave()
    if entries and (state := glance(board))["aborted"] is not None:
        raise StagingAbortedError(f"{state['label']} was aborted: {state['aborted']}")
    return not entries


def contains(board: Board, key: int64_t) -> bool:
    _enter(board)
    found: cython.bint = board.find(READY, key) != 0
    board.leave()
    return found


def keys(board: Board, *, claimed: bool) -> list[int]:
    rows = _listing(board, 1 << READY | bool(claimed) << HELD, INT64_MAX)
    return np.sort(rows[(rows[:, 3] == READY) | (rows[:, 2] == CLAIMED), 0], kind="stable").tolist()


@cython.cfunc
def _listing(board: Board, shelves: cython.int, deadline: int64_t) -> object:
    """A row of key, holder, state and shelf for each node on `shelves`, a mask. Empty if the deadline passes."""
    length: uint64_t = 0
    shelf: cython.int
    while True:
        rows = np.empty((length + length // 4 + 16, 4), np.int64)
        view: int64_t[:, ::1] = rows
        if not _enter(board, deadline):
            return rows[:0]
        length = 0
        for shelf in range(SHELVES):
            length += board.count(shelf) if shelves >> shelf & 1 else 0
        if length <= cython.cast(uint64_t, view.shape[0]):
            break
        board.leave()
    row: uint64_t = 0
    for shelf in range(SHELVES):
        offset: uint64_t = board.head().shelves[shelf].first if shelves >> shelf & 1 else 0
        while offset:
            node: cython.pointer[Node] = board.node(offset)
            view[row, 0], view[row, 1], view[row, 2], view[row, 3] = node.key, node.holder, node.state, shelf
            row, offset = row + 1, following(board, offset)
    board.leave()
    return rows[:length]


def clear(board: Board) -> None:
    board.thaw_tokens()
    _enter(board)
    head: cython.pointer[Head] = board.head()
    shelf: cython.int
    for shelf in range(HELD):
        while board.count(shelf):
            board.drop(head.shelves[shelf].first)
            board.commit()
    offset: uint64_t = head.shelves[HELD].first
    while offset:
        if board.node(offset).state == CLAIMED:
            board.node(offset).state = CLEARED
        offset = following(board, offset)
    board.announce_room()
    board.trim()
    board.leave()


def skip(board: Board, key: int64_t) -> bool:
    """False if a process holds the entry."""
    while True:
        _enter(board)
        if board.find(HELD, key):
            board.leave()
            return False
        mark: uint64_t = board.new_node(key, 0)
        if mark:
            break
        board.leave()
        board.make_room(cython.sizeof(Node), INT64_MAX)
    old: uint64_t = board.find(READY, key) or board.find(PARTIAL, key) or board.find(MARKS, key)
    if old:
        board.drop(old)
    board.node(mark).state = SKIPPED
    board.move(mark, MARKS)
    board.rouse_key(WANT_KEY, key)
    board.rouse_key(WANT_ROOM, key)
    board.announce_room()
    board.leave()
    return True


def finish(board: Board) -> None:
    _enter(board)
    board.write(cython.address(board.head().finishes), board.head().finishes + 1)
    if board.peer_token == board.attachment.identity.number:
        board.roles &= ~(PRODUCER | NEWCOMER)
        board.write(cython.address(board.node(board.peer).state), board.roles)
    _rouse_everyone(board)
    board.leave()


def abort(board: Board, reason: bytes) -> None:
    """Only the first reason is kept."""
    length: uint64_t = min(len(reason), REASON_BYTES)
    _enter(board)
    if not board.head().aborted:
        memcpy(board.head().reason, cython.cast(cython.p_char, reason), length)
        board.write(cython.address(board.head().aborted), length + 1)
    _rouse_everyone(board)
    board.leave()


@cython.cfunc
@cython.exceptval(check=False)
def _rouse_everyone(board: Board) -> cython.void:
    board.head().changes += 1
    board.rouse_all(WANT_KEY)
    board.rouse_all(WANT_ANY)
    board.rouse_all(WANT_ROOM)


def depart(board: Board, *, failed: bool) -> None:
    """Stop being a peer. One that `failed` counts as dead. Never waits."""
    if board.peer_token and board.peer_token == board.attachment.identity.number:
        board.peer_token = 0
        if not failed:
            store(cython.address(board.node(board.peer).state), 0, RELEASE)
        board.let_go(board.peer)


def depart_at_exit(board: Board) -> None:
    """Count as dead unless the exit status is 0. Until then, threads and exit handlers may use the board as before."""
    Py_INCREF(board)  # it must outlast the interpreter, with its token and its mapping
    on_exit(_give_up_roles, cython.cast(cython.p_void, board))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _give_up_roles(status: cython.int, board: cython.p_void) -> cython.void:
    """There is no interpreter by now. A forked child inherits this handler, but has another token."""
    token: uint64_t = cython.cast(Board, board).peer_token
    if status == 0 and token and token == cython.cast(Board, board).attachment.identity.number:
        peer = cython.cast(cython.pointer[Node], cython.cast(Board, board).base + cython.cast(Board, board).peer)
        store(cython.address(peer.state), 0, RELEASE)


def glance(board: Board) -> dict[str, Any]:
    """The counters, read without the lock: for messages and for display."""
    head: cython.pointer[Head] = board.fixed_head
    owner: uint64_t = load(cython.address(board.heap.lock.owner), RELAXED)
    return {
        "label": board.attachment.label,
        "size": head.shelves[READY].count,
        "incomplete_size": head.shelves[PARTIAL].count,
        "held": head.shelves[HELD].count,
        "bytes": head.nbytes,
        "capacity": board.capacity,
        "memory_limit": board.memory_limit,
        "producers": board.producers,
        "finishes": head.finishes,
        "dead_producers": head.dead_producers,
        "dead_consumers": head.dead_consumers,
        "aborted": head.reason[: head.aborted - 1].decode(errors="replace") if head.aborted else None,
        "lock_holder": process_id(owner) if owner else None,
    }


def census(board: Board, timeout: float) -> dict[str, Any]:
    """`glance`, with who does what. If the lock cannot be had, that part stays empty and `lock_holder` says why."""
    deadline: int64_t = deadline_after(timeout)
    used: int64_t = -1
    board.thaw_tokens()
    if _enter(board, deadline):
        board.next_patrol = 0
        board.patrol()
        used = board.sweep()
        board.leave()
    calls = {COPYING: "put", RESERVED: "reserve", CLAIMED: "claim", CLEARED: "claim"}
    wants = {WANT_KEY: "key", WANT_ANY: "any", WANT_ROOM: "room"}
    rows = _listing(board, (1 << SHELVES) - (1 << HELD), deadline).tolist()
    nodes = [(process_id(holder), key, state, shelf) for key, holder, state, shelf in rows if holder]
    counters = glance(board)
    del counters["label"]
    return counters | {
        "used_bytes": used if used >= 0 else None,
        "lock_holder": counters["lock_holder"] if used < 0 else None,
        "producer_processes": sorted({pid for pid, _, state, shelf in nodes if shelf == PEERS and state & PRODUCER}),
        "consumer_processes": sorted({pid for pid, _, state, shelf in nodes if shelf == PEERS and state & CONSUMER}),
        "holders": [
            {"pid": pid, "key": key, "call": calls[state]} for pid, key, state, shelf in nodes if shelf == HELD
        ],
        "waiters": [
            {"pid": pid, "key": None if shelf == WANT_ANY else key, "wants": wants[shelf]}
            for pid, key, _, shelf in nodes
            if shelf in wants
        ],
    }
