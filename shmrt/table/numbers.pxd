cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from shmrt.table.layout cimport Number


cdef struct Scalar:
    Number number
    int type_number  # NumPy's
    size_t size
    int64_t lowest   # it holds every integer from here to `highest`
    int64_t highest


cdef Scalar describe(cnp.dtype dtype) except *
cdef int pack_number(Scalar *scalar, PyObject *item, char *target) except -1
cdef int pack_array(Scalar *scalar, cnp.ndarray source, char *target) except -1
cdef object unpack_number(Scalar *scalar, char *source)
