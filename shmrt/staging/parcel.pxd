from libc.stdint cimport uint64_t

from shmrt.memory.lease cimport Lease


cdef class Parcel(Lease):
    cdef readonly int index
    cdef readonly uint64_t nbytes
    cdef uint64_t needs
    cdef bint is_quick
    cdef bytes structure
    cdef list arrays

    cdef int fill(self) except -1
    cdef list views(self, bint in_place)
    cpdef object unpack(self)


cpdef Parcel pack(object value, int index=*)
cdef Parcel empty_parcel(int index)
