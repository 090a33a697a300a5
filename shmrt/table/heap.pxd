from libc.stdint cimport uint64_t

from shmrt.table.layout cimport Generation, Stripe, Words


cdef char *bytes_at(Generation *generation, uint64_t offset, size_t length) noexcept nogil
cdef char *record_at(Generation *generation, uint64_t offset, size_t *length) noexcept nogil
cdef void prefetch_records(Generation *generation, Words slot) noexcept nogil
cdef size_t footprint(size_t length, bint is_row) noexcept nogil
cdef uint64_t allocate(Generation *generation, Stripe *stripe, size_t length, bint is_row) noexcept nogil
cdef void recycle(Generation *generation, Stripe *stripe, uint64_t offset, bint is_row) noexcept nogil
