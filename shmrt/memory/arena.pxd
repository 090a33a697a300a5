cimport cython
from libc.stdint cimport int64_t, uint64_t

from shmrt.memory.heap cimport Block, Heap, Journal
from shmrt.memory.liveness cimport Attachment, LeaseToken
from shmrt.memory.mapping cimport Mapping


@cython.no_gc
cdef class Arena:
    cdef Attachment attachment
    cdef Mapping window
    cdef char *base
    cdef Heap *heap
    cdef Journal *journal
    cdef uint64_t limit
    cdef LeaseToken token
    cdef Arena keeper
    cdef list tokens  # weak references, in the keeper
    cdef uint64_t probed[64]
    cdef object __weakref__

    cdef int prepare(self) except -1
    cdef LeaseToken thaw_tokens(self)
    cdef void vacate(self, uint64_t slot) noexcept
    cdef bint try_enter(self) noexcept
    cdef int enter(self, int64_t deadline) except -1
    cdef void write(self, uint64_t *word, uint64_t value) noexcept
    cdef void commit(self) noexcept
    cdef void leave(self) noexcept
    cdef uint64_t allocate(self, uint64_t size) noexcept
    cdef void settle(self, uint64_t offset) noexcept
    cdef void forget_probes(self) noexcept
    cdef bint lives(self, uint64_t token) noexcept
    cdef uint64_t sweep(self) noexcept
    cdef void trim(self) noexcept
    cdef int make_room(self, uint64_t size, int64_t deadline) except -1

    cdef void _roll_back(self) noexcept
    cdef void _file(self, uint64_t offset) noexcept
    cdef uint64_t *_list_that_fits(self, uint64_t size) noexcept
    cdef int _widen(self, uint64_t size) except -1
    cdef int _lock_growth(self, int64_t deadline) except -1
    cdef int _grow(self, uint64_t target, int64_t deadline) except -1


cdef void format_heap(char *base, uint64_t heap_at, uint64_t bottom, uint64_t size) noexcept
