cimport cython
from libc.stdint cimport uint64_t

from shmrt.memory.layout cimport Identity
from shmrt.memory.mapping cimport Mapping


cdef class Description:
    cdef Identity identity

    cdef draw(self, uint64_t *draws)


@cython.no_gc
cdef class LeaseToken(Description):
    cdef uint64_t sole_at    # the count of forks when this process was last known to be the only holder
    cdef uint64_t parted_at  # and when it last took a description of its own
    cdef list dropped        # the slots of leases that ended while the token was frozen
    cdef object __weakref__

    cdef bint is_frozen(self) noexcept
    cdef bint thaw(self) noexcept


@cython.no_gc
cdef class Attachment(Description):
    cdef readonly Mapping mapping
    cdef char *body
    cdef readonly Py_ssize_t body_offset
    cdef uint64_t *state
    cdef public bint closed
    cdef readonly str label

    cpdef int check(self) except -1
    cdef Mapping map(self, Py_ssize_t size)
    cdef LeaseToken new_lease_token(self)


cdef uint64_t serial_of(uint64_t token) noexcept nogil
cdef bint is_alive(Identity *me, uint64_t token) noexcept nogil
