from libc.stdint cimport uint64_t

from shmrt.table.layout cimport Generation, Items, Key, Words


cdef uint64_t hash_slot(Generation *generation, Words slot) noexcept nogil
cdef void locate_bytes(Generation *generation, Items *keys, size_t index, Key *key) noexcept nogil
cdef void hash_keys(
    Generation *generation, Items *keys, size_t start, size_t count, Words firsts, Words seconds, Words hashes
) noexcept nogil
