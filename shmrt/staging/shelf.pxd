from libc.stdint cimport int64_t, uint64_t

from shmrt.memory.arena cimport Arena
from shmrt.staging.layout cimport Shelf


cdef uint64_t at_least(Arena arena, Shelf *shelf, int64_t key) noexcept
cdef uint64_t following(Arena arena, uint64_t offset) noexcept
cdef void insert(Arena arena, Shelf *shelf, uint64_t offset) noexcept
cdef void remove(Arena arena, Shelf *shelf, uint64_t offset) noexcept
