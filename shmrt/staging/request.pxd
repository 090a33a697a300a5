cimport cython
from libc.stdint cimport int64_t, uint64_t

from shmrt.memory.lease cimport Lease
from shmrt.staging.board cimport Board


cdef object WAIT, GROW, FILL


@cython.no_gc
cdef class Request:
    cdef readonly Board board
    cdef readonly int64_t key
    cdef readonly uint64_t nbytes
    cdef readonly tuple parcels
    cdef uint64_t role
    cdef int waits_on
    cdef bint holds         # whether success leaves the entry HELD
    cdef uint64_t needs     # the block that an attempt lacked
    cdef uint64_t seen      # `changes` at the last attempt
    cdef Lease waiter
    cdef uint64_t entry     # the HELD entry
    cdef uint64_t token     # of the process that listed the waiter or holds the entry; a forked copy is inert
    cdef bint is_poll       # timeout=0

    cdef object attempt(self)
    cdef object fill(self)
    cdef object step(self, int64_t deadline, bint patient)
    cdef bint may_have_company(self) except -1
    cdef bint is_listed(self) noexcept
    cdef bint is_hopeless(self, bint has_company) noexcept
    cdef object enlist(self, bint has_company)
    cdef object run(self, object timeout)
    cdef object wait(self, int64_t deadline, object timeout)
    cdef bint is_left_alone(self) except -1
    cdef object sleep(self, int64_t until)
    cdef bint make_room_to_wait(self) except -1
    cpdef void withdraw(self) noexcept
    cdef void hold(self, uint64_t entry, uint64_t state) noexcept
    cdef void release_entry(self) noexcept
    cpdef void cancel(self) noexcept
