# CPython's calls, declared on borrowed pointers: counting a reference would write to every key's cache line.

from cpython.object cimport PyObject


cdef extern from "Python.h":
    bint is_str "PyUnicode_Check"(PyObject *item)
    bint is_bytes "PyBytes_Check"(PyObject *item)
    bint is_int "PyLong_CheckExact"(PyObject *item)
    const char *utf8_of "PyUnicode_AsUTF8AndSize"(PyObject *item, Py_ssize_t *length)
    char *bytes_of "PyBytes_AS_STRING"(PyObject *item)
    Py_ssize_t length_of "PyBytes_GET_SIZE"(PyObject *item)
    long long integer_of "PyLong_AsLongLongAndOverflow"(PyObject *item, int *overflow)
