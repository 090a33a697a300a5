cdef class Mapping:
    cdef char *base
    cdef readonly Py_ssize_t size

    cpdef reserve(self, int fd, Py_ssize_t start, Py_ssize_t stop)


cdef void give_back(int fd, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
