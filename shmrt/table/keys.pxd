from shmrt.table.layout cimport Generation, Items, Key, Words


cdef void locate_bytes(Generation *generation, Items *keys, size_t index, Key *key) noexcept nogil
cdef void load_keys(
    Generation *generation, Items *keys, size_t start, size_t count, Words firsts, Words seconds
) noexcept nogil
