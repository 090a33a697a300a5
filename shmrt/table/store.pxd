cimport cython
from libc.stdint cimport int64_t

from shmrt.memory.liveness cimport Attachment
from shmrt.memory.mapping cimport Mapping
from shmrt.table.columns cimport Column
from shmrt.table.layout cimport Batch, Form, Gate, Generation, Operation, Progress, Root


@cython.final
cdef class View:
    cdef Generation generation
    cdef Attachment attachment
    cdef Mapping mapping
    cdef object pin


@cython.final
cdef class Store:
    cdef Attachment attachment
    cdef Root *root
    cdef Gate *gate
    cdef Form form
    cdef View view
    cdef object keeper
    cdef int64_t next_tidy

    cpdef View current(self)
    cdef int read(self, Batch *batch) except -1
    cdef Progress write(self, Operation operation, Column keys, Column values, Column out) except *
    cdef int run(self, Batch *batch, Progress *progress) except -1
    cdef bint is_small(self, Batch *batch) noexcept


cdef Batch batch_of(Column keys, Column values, Column out) noexcept
