cimport cython
from libc.stdint cimport uint64_t

from shmrt.memory.arena cimport Arena
from shmrt.memory.liveness cimport LeaseToken
from shmrt.memory.mapping cimport Mapping


@cython.no_gc
cdef class Lease:
    cdef char *data
    cdef uint64_t size
    cdef bint readonly
    cdef uint64_t block
    cdef uint64_t slot
    cdef Arena keeper
    cdef Mapping window
    cdef LeaseToken token

    cdef void hold(self, Arena arena, uint64_t block, uint64_t *slot) noexcept
    cdef bint copy(self, char *data, uint64_t size) noexcept
    cdef void end(self, Arena arena) noexcept
