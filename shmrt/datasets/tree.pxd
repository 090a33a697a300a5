from libc.stdint cimport uint8_t, uint64_t

from shmrt.datasets.structs cimport File

cdef class Tree:
    cdef File scattered
    cdef File sequential
    cdef object _mapping
    cdef readonly object snapshot
    cdef bint dense  # the file is mostly this tree's pages, so reading ahead among its keys brings in little else
    cdef readonly bint roomy  # the whole dataset fits in memory, so whatever is read ahead stays until it is needed

    cdef int vouch(self, bint readable) except -1
    cdef object find(self, bytes key, bint names)

cdef bytes copy_out(const uint8_t* start, uint64_t size)
cdef tuple new_pair(bytes key, bytes value)
