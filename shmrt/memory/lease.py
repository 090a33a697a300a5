# cython: language_level=3
# mypy: disable-error-code="attr-defined"
"""What keeps an array's memory from being reused.

Invariant: while a lease lives, its token is in one of its block's slots, and its window is mapped. It is its arrays'
base, so it lives as long as any view does, whether or not the handle was closed or the resource unlinked.
A death leaves a dead token in the slot, which the next sweep clears. A block that was leased at a fork comes
back when one side has dropped the lease and the other has dropped the token or exited.
"""

import cython
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.memory.arena import Arena
from cython.cimports.shmrt.memory.heap import Block


@cython.no_gc  # the collector would clear the fields before `__dealloc__` has used them
@cython.cclass
class Lease:
    """`size` bytes at `data`: a block in an arena, header included, or a private copy of one. It starts empty."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def hold(self, arena: Arena, block: uint64_t, slot: cython.pointer[uint64_t]) -> cython.void:
        """Under the lock: occupy an empty slot of the block."""
        arena.write(slot, arena.token.identity.number)
        self.keeper, self.window, self.token = arena.keeper, arena.window, arena.token
        self.block, self.slot = block, cython.cast(cython.p_char, slot) - arena.base
        self.data = arena.base + block
        self.size = cython.cast(cython.pointer[Block], self.data).size

    @cython.cfunc
    @cython.exceptval(check=False)
    def copy(self, data: cython.p_char, size: uint64_t) -> cython.bint:
        """Hold a private copy instead. False if there is no memory for it."""
        free(self.data)
        self.data, self.size = cython.cast(cython.p_char, malloc(size)), size
        if self.data:
            memcpy(self.data, data, size)
        return self.data != cython.NULL

    @cython.cfunc
    @cython.exceptval(check=False)
    def end(self, arena: Arena) -> cython.void:
        """Under the lock: give up the block, if no fork shares it. Nothing may point into it any more."""
        if not self.token.is_frozen():
            arena.write(cython.cast(cython.pointer[uint64_t], arena.base + self.slot), 0)
            arena.settle(self.block)
            self.block, self.data, self.size = 0, cython.NULL, 0

    def __dealloc__(self) -> None:
        if not self.block:
            free(self.data)
        elif not self.token.thaw():
            self.token.dropped.append(self.slot)
        elif self.keeper.try_enter():
            self.end(self.keeper)
            self.keeper.leave()
        else:  # a destructor must not wait
            self.keeper.vacate(self.slot)

    def __getbuffer__(self, view: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore[no-untyped-def]
        PyBuffer_FillInfo(view, self, self.data, self.size, self.readonly, flags)
