from libc.stdint cimport uint64_t

from shmrt.table.layout cimport Batch, Generation, Items, Status


cdef Status deliver(Generation *generation, uint64_t word, Items *out, size_t index) noexcept nogil
cdef Status read(Generation *generation, Batch *batch, size_t start, size_t stop) noexcept nogil
