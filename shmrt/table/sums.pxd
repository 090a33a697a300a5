from shmrt.table.layout cimport Number


cdef bint add_values(Number number, void *total, void *delta, size_t size) noexcept nogil
