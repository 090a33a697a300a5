from libc.stdint cimport uint8_t, uint64_t

from shmrt.datasets.structs cimport Ranges

cdef class FileMapping:
    cdef Ranges* _ranges
    cdef uint8_t* scattered
    cdef uint8_t* sequential
    cdef uint64_t* canary
    cdef uint8_t* tail

    cdef uint8_t* add(self, int which, int descriptor, uint64_t offset, uint64_t size, bint readahead)

cdef void catch_bus_errors() noexcept
