cdef extern from "Python.h":
    bint is_ascii "PyUnicode_IS_ASCII"(object text)

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void *data, void *dtype, void *base)
