from libc.stdint cimport uint16_t, uint64_t

from shmrt.table.layout cimport Block, Generation, Items, Key, Place, Progress, Status, Words


cdef void hash_keys(Generation *generation, size_t count, Words firsts, Words seconds, Words hashes) noexcept nogil
cdef uint64_t hash_slot(Generation *generation, Words slot) noexcept nogil
cdef Words next_group(Generation *generation, Words group, uint64_t hash) noexcept nogil
cdef uint64_t passers(uint64_t state, uint64_t hash) noexcept nogil
cdef void prefetch_homes(Generation *generation, Words hashes, uint16_t *order, size_t count) noexcept nogil
cdef void prefetch_beyond_homes(Generation *generation, Words hashes, uint16_t *order, size_t count) noexcept nogil
cdef Status find(Generation *generation, Key *key, Place *place) noexcept nogil
cdef size_t probe_block(Generation *generation, Block *block, Words firsts, size_t count, Words words) noexcept nogil
cdef void bump(Words group) noexcept nogil
cdef bint claim(Generation *generation, uint64_t hash, Place *place) noexcept nogil
cdef void publish(uint64_t hash, Place *place) noexcept nogil
cdef void vacate(Generation *generation, uint64_t hash, Place *place) noexcept nogil
cdef void change_at_home(
    Generation *generation, Items *values, Progress *progress, size_t stop, size_t stripe, Words count
) noexcept nogil
