cimport cython
from libc.stdint cimport uint64_t

from shmrt.memory.liveness cimport Attachment
from shmrt.memory.mapping cimport Mapping
from shmrt.table.layout cimport Form, Gate, Generation, Status, Words


@cython.final
@cython.no_gc
cdef class Part:
    cdef Generation generation
    cdef Attachment attachment
    cdef Mapping mapping
    cdef object pin
    cdef size_t usual_seat

    cdef void bind(self, Form form, uint64_t seed, Gate *gate) noexcept
    cdef View visit(self)


@cython.final
@cython.no_gc
cdef class View:
    cdef readonly Part part
    cdef Generation *generation
    cdef Words seat
    cdef uint64_t token

    cdef bint enter(self) noexcept
    cdef int follow_fork(self) except -1


cdef int raise_for(Status status, Attachment attachment) except -1
