cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint64_t

from shmrt.table.layout cimport Batch, Items
from shmrt.table.numbers cimport Scalar


@cython.final
@cython.no_gc
cdef class Column:
    cdef Items items
    cdef readonly size_t count
    cdef readonly tuple shape
    cdef readonly cnp.ndarray array
    cdef uint64_t single[2]


cdef class Codec:
    cdef readonly cnp.dtype dtype
    cdef readonly tuple shape
    cdef readonly object text
    cdef readonly bint is_key
    cdef readonly size_t width
    cdef Scalar scalar
    cdef readonly bint is_integer

    cpdef Column pack(self, object source, tuple shape=*, bint spread=*)
    cpdef Column pack_plain(self, object source)
    cdef Column pack_one(self, object source)
    cdef Column pack_repeated(self, object source)
    cpdef Column pack_nest(self, object source, tuple shape)
    cdef tuple batch_shape(self, tuple shape)
    cpdef Column blank(self, tuple shape)
    cdef Column blank_one(self)
    cpdef Column wrap(self, cnp.ndarray array, tuple shape)
    cdef cnp.ndarray unpack(self, Column column, uint8_t *found)
    cdef object unpack_one(self, Column column, size_t index)
    cdef char *locate(self, Column column, size_t index, size_t *length) noexcept


cdef Batch batch_of(Column keys, Column values, Column out) noexcept
cdef bint append_record(Items *items, const char *source, size_t length) noexcept nogil
