from libc.stdint cimport uint64_t

from shmrt.table.layout cimport Batch, Generation, Status


cdef Status scan(Generation *generation, Batch *batch, uint64_t *cursor, size_t room, size_t budget) noexcept nogil
cdef Status migrate(Generation *old, Generation *new) noexcept nogil
