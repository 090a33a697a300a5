cimport cython
from libc.stdint cimport int64_t, uint64_t

from shmrt.memory.arena cimport Arena
from shmrt.staging.layout cimport Head, Node, Shelf


@cython.no_gc
cdef class Board(Arena):
    cdef readonly int components
    cdef readonly uint64_t capacity
    cdef readonly uint64_t memory_limit
    cdef readonly uint64_t producers
    cdef readonly bint readonly
    cdef public bint is_private
    cdef uint64_t head_at
    cdef Head *fixed_head

    # What this process remembers between calls.
    cdef uint64_t peer
    cdef uint64_t peer_token
    cdef uint64_t roles
    cdef int64_t next_patrol
    cdef int64_t deserted_since[2]  # for takers and for putters
    cdef bint waits_are_brief
    cdef uint64_t passed_components
    cdef int64_t passed_key
    cdef uint64_t passed_disorder

    cdef Head *head(self) noexcept
    cdef Node *node(self, uint64_t offset) noexcept
    cdef uint64_t *table(self, uint64_t entry) noexcept
    cdef uint64_t new_node(self, int64_t key, uint64_t extra) noexcept
    cdef uint64_t find(self, int shelf, int64_t key) noexcept
    cdef uint64_t count(self, int shelf) noexcept
    cdef void move(self, uint64_t offset, int shelf) noexcept
    cdef void discard(self, uint64_t offset) noexcept
    cdef void charge(self, uint64_t entry, int64_t nbytes) noexcept
    cdef void publish(self, uint64_t entry) noexcept
    cdef void drop_component(self, uint64_t entry, int index) noexcept
    cdef void drop(self, uint64_t entry) noexcept
    cdef bint has_room(self, uint64_t entries, uint64_t nbytes) noexcept
    cdef bint is_finished(self) noexcept
    cdef void rouse(self, uint64_t waiter) noexcept
    cdef void rouse_key(self, int shelf, int64_t key) noexcept
    cdef void rouse_all(self, int shelf) noexcept
    cdef void announce_room(self) noexcept
    cdef void abandon(self, uint64_t offset, bint died) noexcept
    cdef void let_go(self, uint64_t offset) noexcept
    cdef void patrol(self) noexcept
    cdef int enrol(self, uint64_t role, int64_t deadline) except -1
    cdef void take_role(self, uint64_t role) noexcept
    cdef uint64_t unfilled_roles(self) noexcept
    cdef uint64_t count_peers(self, uint64_t role, bint with_myself) noexcept
