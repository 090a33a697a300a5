from shmrt.table.layout cimport Batch, Generation, Operation


cdef object fewest_new_keys(Generation *generation, Batch *batch, size_t start)
cdef bint may_run_out(Generation *generation, Batch *batch) noexcept
cdef tuple room_needed(Generation *generation, Batch *batch, Operation operation)
