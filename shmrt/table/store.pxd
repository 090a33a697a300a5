cimport cython
from libc.stdint cimport int64_t

from shmrt.memory.liveness cimport Attachment
from shmrt.table.columns cimport Column
from shmrt.table.layout cimport Batch, Form, Gate, Operation, Progress, Root
from shmrt.table.views cimport Part, View


@cython.final
cdef class Store:
    cdef Attachment attachment
    cdef Root *root
    cdef Gate *gate
    cdef Form form
    cdef Part part
    cdef object keeper
    cdef int64_t next_tidy

    cpdef View current(self)
    cdef int read(self, Batch *batch) except -1
    cdef Progress write(self, Operation operation, Column keys, Column values, Column out) except *
    cdef int run(self, Batch *batch, Progress *progress) except -1
    cdef bint is_small(self, Batch *batch) noexcept
