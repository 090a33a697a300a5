from libc.stdint cimport int32_t, uint8_t, uint64_t

from shmrt.datasets.structs cimport File, Record, Run, Walk

cdef bint is_intact(File* file) noexcept nogil
cdef uint64_t newest_commit(File* file) noexcept nogil
cdef void fetch(File* file, uint64_t start, uint64_t size) noexcept nogil
cdef uint64_t find_node(File* file, uint64_t page, uint64_t slot) noexcept nogil
cdef bint read_record(File* file, Run* run, uint64_t slot, Record* record) noexcept nogil
cdef void start_walk(File* file, Walk* walk, const uint8_t* key, uint64_t key_size) noexcept nogil
cdef uint64_t guess_next_leaf(File* file, Walk* walk) noexcept nogil
cdef int32_t next_run(File* file, Walk* walk, int32_t limit, Run* run) noexcept nogil
