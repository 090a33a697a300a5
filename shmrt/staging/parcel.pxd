cimport cython
from libc.stdint cimport uint64_t

from shmrt.memory.lease cimport Lease
from shmrt.staging.layout cimport Extent


@cython.no_gc
cdef class Parcel(Lease):
    cdef readonly int index
    cdef readonly uint64_t nbytes
    cdef uint64_t needs
    cdef bint is_quick
    cdef bint must_be_copied  # for a peek, or because an earlier reader still has the block in view
    cdef bytes structure
    cdef tuple arrays

    cdef int fill(self) except -1
    cdef object view(self, Extent *extent)
    cpdef object unpack(self, list in_place=*)


cpdef Parcel pack(object value, int index=*)
cdef Parcel empty_parcel(int index)
