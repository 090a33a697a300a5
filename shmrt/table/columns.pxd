cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from shmrt.table.layout cimport Batch, Items, Number


@cython.final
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
    cdef Number number
    cdef readonly bint is_integer
    cdef int64_t lowest
    cdef int64_t highest

    cpdef Column pack(self, object source, tuple shape=*, bint spread=*)
    cpdef Column pack_plain(self, object source)
    cdef Column pack_one(self, object source)
    cdef Column pack_list(self, list source)
    cpdef Column blank(self, tuple shape)
    cdef Column blank_one(self)
    cpdef Column wrap(self, cnp.ndarray array, tuple shape)
    cdef cnp.ndarray unpack(self, Column column, uint8_t *found)
    cdef object unpack_one(self, Column column, size_t index)
    cdef char *locate(self, Column column, size_t index, size_t *length) noexcept


cdef Batch batch_of(Column keys, Column values, Column out) noexcept
cdef bint append_record(Items *items, const char *source, size_t length) noexcept nogil
