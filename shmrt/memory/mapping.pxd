cdef class Mapping:
    cdef char *base
    cdef readonly Py_ssize_t size


cpdef Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept nogil
cdef int reserve_pages(int fd, char *base, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
cdef void give_back(int fd, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
