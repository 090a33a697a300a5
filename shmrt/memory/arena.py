# cython: language_level=3
# mypy: disable-error-code="attr-defined, has-type, var-annotated"
"""A growing segment of blocks, changed in transactions under one lock.

Invariant: between commits, blocks tile `bottom` to `top`, and every block on a free list is FREE. Under the lock, each
word goes through `write`, which records the old value first; `commit` forgets the records. After a death inside, the
next process to enter rolls the journal back, which is safe to repeat. So a transaction happens whole or not at all.

A block is freed when its `use` is LOOSE and neither of its two lease slots holds a token. The slots are the one thing
written outside the lock: a holder may zero its own. That, a death, and a death in mid-sweep all leave blocks that are
on no list. `sweep` finds them, and it runs before the segment ever grows.

Freeing does not merge blocks: each size class is a stack, so the block reused next is the one still in cache. The sweep
merges. Growth is geometric, which pays for the sweeps, and has a lock of its own, since reserving pages takes long.

The lock is only ever held together with the GIL, so no transaction meets a fork, a signal handler or a finalizer.
"""

import os
import weakref
from typing import Any

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import abort
from cython.cimports.libc.string import memset
from cython.cimports.shmrt.memory.heap import (
    FREE,
    JOURNAL_LENGTH,
    JOURNALS,
    LOOSE,
    SIZE_CLASSES,
    Block,
    Heap,
    Journal,
    Undo,
)
from cython.cimports.shmrt.memory.layout import BUSY, INHERITED, LockResult
from cython.cimports.shmrt.memory.libc import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQ_CST,
    compiler_fence,
    fetch_add,
    leading_zeros,
    load,
    store,
)
from cython.cimports.shmrt.memory.liveness import Attachment, LeaseToken, is_alive, serial_of
from cython.cimports.shmrt.memory.lock import acquire, await_release, init_lock, release, try_acquire
from cython.cimports.shmrt.memory.mapping import Mapping, give_back, reserve_pages, round_up
from cython.cimports.shmrt.memory.waiting import now

from shmrt.errors import SharedMemoryFullError
from shmrt.memory.header import damaged
from shmrt.memory.limits import require_room, reservation_error

LINE = cython.declare(uint64_t, 64)  # blocks are multiples of a cache line
SMALL_STEP = cython.declare(uint64_t, 64 << 10)  # a multiple of every page size
LARGE_STEP = cython.declare(uint64_t, 2 << 20)
MAX_SIZE = cython.declare(uint64_t, 1 << 46)
FIRST_WINDOW = cython.declare(uint64_t, 32 << 20)


@cython.cfunc
@cython.exceptval(check=False)
def format_heap(base: cython.p_char, heap_at: uint64_t, bottom: uint64_t, size: uint64_t) -> cython.void:
    heap = cython.cast(cython.pointer[Heap], base + heap_at)
    init_lock(cython.address(heap.lock))
    init_lock(cython.address(heap.growth))
    heap.bottom = heap.top = round_up(bottom, LINE)
    heap.size = size


@cython.no_gc
@cython.cclass
class Arena:
    """One handle's way into an arena whose `Heap` starts the attachment's body.

    `base` can move whenever the lock is entered. A pointer made from it stays good for as long as `window` is held.
    Leases belong to the `keeper`, an arena that all handles in a process share, so that arrays kept from any number of
    closed handles cost one window and two descriptors.
    """

    def __init__(self, attachment: Attachment, keeper: Any = None) -> None:
        self.attachment, self.keeper, self.tokens = attachment, keeper, []
        self.heap = cython.cast(cython.pointer[Heap], attachment.body)  # the locks and `size`; never through `write`
        if not attachment.body_offset < self.heap.bottom <= self.heap.size <= os.fstat(attachment.fileno()).st_size:
            raise damaged(attachment.label, "it is shorter than its header says")
        self._widen(self.heap.size)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def prepare(self) -> cython.int:
        """Call before a transaction that hands out leases: `token` is good until Python code next runs."""
        if self.token is None or self.token.is_frozen():
            token: LeaseToken = self.thaw_tokens()
            if token is None:
                token = self.attachment.new_lease_token()
                self.keeper.tokens.append(weakref.ref(token))
            self.token = token
            turn: uint64_t = fetch_add(cython.address(self.heap.users), 1, RELAXED) % JOURNALS
            self.journal, self.keeper.journal = self.heap.journals + turn, self.keeper.heap.journals + turn
        return 0

    @cython.cfunc
    def thaw_tokens(self) -> LeaseToken:
        """Outside the lock: end the leases that were waiting for a fork's other side to go. Returns a usable token."""
        usable: LeaseToken = None
        token: LeaseToken
        for reference in self.keeper.tokens[:]:
            token = reference()
            if token is None:
                self.keeper.tokens.remove(reference)
            elif token.thaw():
                usable = token
                while token.dropped:
                    self.keeper.vacate(token.dropped.pop())
        return usable

    @cython.cfunc
    @cython.exceptval(check=False)
    def vacate(self, slot: uint64_t) -> cython.void:
        """Outside the lock: zero a lease slot of this process's, which leaves the block to the next sweep."""
        store(cython.cast(cython.pointer[uint64_t], self.base + slot), 0, RELEASE)  # release: lease

    @cython.cfunc
    @cython.exceptval(check=False)
    def try_enter(self) -> cython.bint:
        """Begin a transaction, if that takes no sleep and no new mapping."""
        heap: cython.pointer[Heap] = self.heap
        result: LockResult = try_acquire(cython.address(heap.lock), cython.address(self.attachment.identity))
        if result == BUSY:
            return False
        if result == INHERITED:
            heap.torn = True
        self.limit = load(cython.address(heap.size), ACQUIRE)  # acquire: growth
        if self.limit > cython.cast(uint64_t, self.window.size):
            release(cython.address(heap.lock))
            return False
        if heap.torn:
            self._roll_back()
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def enter(self, deadline: int64_t) -> cython.int:
        """Begin a transaction, with `token` ready. False if the deadline passed first."""
        while True:
            self.prepare()
            if self.try_enter():
                return True
            if self.heap.size > cython.cast(uint64_t, self.window.size):
                self._widen(self.heap.size)
            elif now() >= deadline:
                return False
            else:
                with cython.nogil:
                    await_release(cython.address(self.heap.lock))
                PyErr_CheckSignals()

    @cython.cfunc
    @cython.exceptval(check=False)
    def write(self, word: cython.pointer[uint64_t], value: uint64_t) -> cython.void:
        """Change a word, reached through `base`, so that a death undoes it."""
        journal: cython.pointer[Journal] = self.journal
        length: uint64_t = journal.length
        if word[0] == value:
            return
        if length == JOURNAL_LENGTH:
            abort()  # no transaction is half this long; dying rolls it back
        journal.entries[length] = Undo(offset=cython.cast(cython.p_char, word) - self.base, old=word[0])
        # A killed process stops between two instructions, so only the compiler's order matters here.
        compiler_fence(SEQ_CST)
        journal.length = length + 1
        compiler_fence(SEQ_CST)
        word[0] = value

    @cython.cfunc
    @cython.exceptval(check=False)
    def commit(self) -> cython.void:
        compiler_fence(SEQ_CST)
        self.journal.length = 0
        compiler_fence(SEQ_CST)

    @cython.cfunc
    @cython.exceptval(check=False)
    def leave(self) -> cython.void:
        self.commit()
        release(cython.address(self.heap.lock))

    @cython.cfunc
    @cython.exceptval(check=False)
    def _roll_back(self) -> cython.void:
        for index in range(JOURNALS):
            journal: cython.pointer[Journal] = self.heap.journals + cython.cast(cython.int, index)
            while journal.length:
                undo: Undo = journal.entries[journal.length - 1]
                cython.cast(cython.pointer[uint64_t], self.base + undo.offset)[0] = undo.old
                compiler_fence(SEQ_CST)
                journal.length -= 1
                compiler_fence(SEQ_CST)
        self.heap.torn = False

    @cython.cfunc
    @cython.exceptval(check=False)
    def allocate(self, size: uint64_t) -> uint64_t:
        """A LOOSE block of at least `size` bytes, header included. 0 means: leave, call `make_room`, and try again.

        Give it a use or a lease before the commit. Its other bytes need no journal, unless this transaction freed it.
        """
        size = _class_size(size)
        head: cython.pointer[uint64_t] = self._list_that_fits(size)
        offset: uint64_t = head[0] if head else _heap(self).top
        block: cython.pointer[Block] = _block(self, offset)
        if head:
            self.write(head, block.reader)
            if block.size >= size + 2 * LINE:
                self.write(cython.address(_block(self, offset + size).size), block.size - size)
                self._file(offset + size)
                self.write(cython.address(block.size), size)
        elif offset + size <= self.limit:
            self.write(cython.address(_heap(self).top), offset + size)
            block.size = size
        else:
            return 0
        self.write(cython.address(block.use), LOOSE)
        self.write(cython.address(block.maker), 0)
        self.write(cython.address(block.reader), 0)
        return offset

    @cython.cfunc
    @cython.exceptval(check=False)
    def _list_that_fits(self, size: uint64_t) -> cython.pointer[uint64_t]:
        heap: cython.pointer[Heap] = _heap(self)
        size_class: cython.int
        for size_class in range(_size_class(size), _size_class(self.limit) + 1):
            if heap.free[size_class]:
                return heap.free + size_class
        return cython.NULL

    @cython.cfunc
    @cython.exceptval(check=False)
    def _file(self, offset: uint64_t) -> cython.void:
        block: cython.pointer[Block] = _block(self, offset)
        head: cython.pointer[uint64_t] = _heap(self).free + _size_class(block.size)
        self.write(cython.address(block.use), FREE)
        self.write(cython.address(block.reader), head[0])
        self.write(head, offset)

    @cython.cfunc
    @cython.exceptval(check=False)
    def settle(self, offset: uint64_t) -> cython.void:
        """Free the block if nothing uses it any more."""
        if _is_unused(_block(self, offset)):
            self._file(offset)

    @cython.cfunc
    @cython.exceptval(check=False)
    def forget_probes(self) -> cython.void:
        memset(self.probed, 0, cython.sizeof(self.probed))

    @cython.cfunc
    @cython.exceptval(check=False)
    def lives(self, token: uint64_t) -> cython.bint:
        """Whether the token was alive at some time since `forget_probes`. 0 is dead."""
        memo: cython.pointer[uint64_t] = self.probed + serial_of(token) % 64
        if token and memo[0] >> 1 != token:
            memo[0] = token << 1 | is_alive(cython.address(self.attachment.identity), token)
        return token != 0 and memo[0] & 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def sweep(self) -> uint64_t:
        """End dead processes' leases, merge free neighbours and list them afresh. Commits. Returns the bytes in use."""
        heap: cython.pointer[Heap] = _heap(self)
        self.commit()
        self.forget_probes()
        size_class: cython.int
        for size_class in range(SIZE_CLASSES):
            store(heap.free + size_class, 0, RELAXED)
        used: uint64_t = 0
        run: uint64_t = 0  # where the free stretch that reaches up to `offset` begins
        offset: uint64_t = heap.bottom
        while offset < heap.top:
            block: cython.pointer[Block] = _block(self, offset)
            if block.use != FREE:
                _end_if_dead(self, cython.address(block.maker))
                _end_if_dead(self, cython.address(block.reader))
            if block.use == FREE or _is_unused(block):
                run = run or offset
            else:
                used += block.size
                if run:
                    self.write(cython.address(_block(self, run).size), offset - run)
                    self._file(run)
                    self.commit()
                run = 0
            offset += block.size
        self.write(cython.address(heap.top), run or offset)
        self.commit()
        return used

    @cython.cfunc
    @cython.exceptval(check=False)
    def trim(self) -> cython.void:
        """Sweep, and give the pages above the last block back to the system. Commits."""
        self.sweep()
        me = cython.address(self.attachment.identity)
        if _may_resize(self.heap, me.fd, try_acquire(cython.address(self.heap.growth), me)):
            old: uint64_t = self.heap.size
            new: uint64_t = round_up(self.heap.top + 1, LARGE_STEP)
            if new < self.limit:
                self.limit = new
                store(cython.address(self.heap.size), new, RELAXED)
                give_back(me.fd, new, old)
            release(cython.address(self.heap.growth))

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def make_room(self, size: uint64_t, deadline: int64_t) -> cython.int:
        """Outside the lock: sweep or grow until a block of `size` would fit. False if the deadline passed first."""
        self.thaw_tokens()
        if not self.enter(deadline):
            return False
        size = _class_size(size)
        roomy: cython.bint = self.sweep() < self.limit - self.limit // 8
        needed: uint64_t = self.limit if self._list_that_fits(size) else self.heap.top + size
        current: uint64_t = self.limit
        self.leave()
        if needed <= current and roomy:
            return True
        extra: uint64_t = current // 4  # with less, a nearly full arena would be swept for every few blocks
        while True:
            target: uint64_t = max(needed, current + extra)
            try:
                return self._grow(round_up(target, LARGE_STEP if extra >= SMALL_STEP * 4 else SMALL_STEP), deadline)
            except SharedMemoryFullError:
                if not extra:
                    raise
                extra = extra // 4 if extra >= SMALL_STEP else 0
                if not extra and needed <= current:
                    return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def _grow(self, target: uint64_t, deadline: int64_t) -> cython.int:
        heap: cython.pointer[Heap] = self.heap
        fd: cython.int = self.attachment.identity.fd
        if not self._lock_growth(deadline):  # free space means little while another grower is at work, or dead
            return False
        release(cython.address(heap.growth))
        require_room(fd, cython.cast(int64_t, target - heap.size))
        self._widen(target)
        window: Mapping = self.window
        if not self._lock_growth(deadline):
            return False
        with cython.nogil:
            code: cython.int = reserve_pages(fd, window.base, heap.size, target)
            if not code and heap.size < target:
                store(cython.address(heap.size), target, RELEASE)  # release: growth
            release(cython.address(heap.growth))
        if code:
            raise reservation_error(fd, code, target - heap.size)
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def _lock_growth(self, deadline: int64_t) -> cython.int:
        me = cython.address(self.attachment.identity)
        while True:
            with cython.nogil:
                is_taken: cython.bint = _may_resize(self.heap, me.fd, acquire(cython.address(self.heap.growth), me))
            if is_taken or now() >= deadline:
                return is_taken
            PyErr_CheckSignals()

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def _widen(self, size: uint64_t) -> cython.int:
        """Map the whole segment anew, with room to spare. Leases keep the old window for as long as they need it."""
        if self.keeper is not None:
            self.keeper._widen(size)
            self.window = self.keeper.window
        elif self.window is None or size > cython.cast(uint64_t, self.window.size):
            self.window = self.attachment.map(max(2 * size, FIRST_WINDOW))
        self.base = self.window.base
        return 0


def keeper_of(instance: str, attachment: Attachment) -> Arena:
    """The arena that holds this process's leases in the resource `instance`."""
    return _keepers.get(instance) or _keepers.setdefault(instance, Arena(attachment))


_keepers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _heap(arena: Arena) -> cython.pointer[Heap]:
    return cython.cast(cython.pointer[Heap], arena.base + arena.attachment.body_offset)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _block(arena: Arena, offset: uint64_t) -> cython.pointer[Block]:
    return cython.cast(cython.pointer[Block], arena.base + offset)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_unused(block: cython.pointer[Block]) -> cython.bint:
    return block.use == LOOSE and not (  # acquire: lease
        load(cython.address(block.maker), ACQUIRE) or load(cython.address(block.reader), ACQUIRE)
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _may_resize(heap: cython.pointer[Heap], fd: cython.int, result: LockResult) -> cython.bint:
    """Whether `result` took the growth lock. A dead holder may have left pages above `size`."""
    if result == INHERITED:
        give_back(fd, heap.size, MAX_SIZE)
    return result != BUSY


@cython.cfunc
@cython.exceptval(check=False)
def _end_if_dead(arena: Arena, slot: cython.pointer[uint64_t]) -> cython.void:
    token: uint64_t = load(slot, ACQUIRE)  # acquire: lease
    if token and not arena.lives(token):
        slot[0] = 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _class_shift(size: uint64_t) -> cython.int:
    """Classes are 2**shift bytes apart: sixteen to each doubling, so rounding up wastes 6% at most."""
    return max(6, 59 - leading_zeros(size))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _class_size(size: uint64_t) -> uint64_t:
    return round_up(size, cython.cast(uint64_t, 1) << _class_shift(size))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _size_class(size: uint64_t) -> cython.int:
    """The largest class whose size is at most `size`."""
    shift: cython.int = _class_shift(size)
    return (shift - 6) * 16 + (size >> shift)
