from libc.stdint cimport int64_t

from shmrt.datasets.structs cimport Found

cdef class Batch:
    cdef Found* found
    cdef Py_ssize_t count
    cdef int64_t started

cpdef int64_t from_start(object index, int64_t length) except -1
cdef Batch new_batch(object indices, int64_t length)
