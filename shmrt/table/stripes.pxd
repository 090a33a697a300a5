from libc.stdint cimport uint64_t

from shmrt.table.layout cimport Generation, Place, Status


cdef uint64_t count_stripe(Generation *generation, size_t stripe) noexcept nogil
cdef uint64_t count_entries(Generation *generation) noexcept nogil
cdef void set_tally(Generation *generation, size_t stripe, Place *place, uint64_t others) noexcept nogil
cdef uint64_t next_id(Generation *generation) noexcept nogil
cdef uint64_t all_stripes(Generation *generation) noexcept nogil
cdef Status lock_stripes(Generation *generation, uint64_t mask, bint may_sleep) noexcept nogil
cdef void unlock_stripes(Generation *generation, uint64_t mask) noexcept nogil
cdef bint share_out(Generation *generation, size_t needy) noexcept nogil
