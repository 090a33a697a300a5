from shmrt.table.layout cimport Batch, Generation, Progress, Status


cdef size_t next_stripe(Generation *generation, Progress *progress) noexcept nogil
cdef Status change_run(Generation *generation, Batch *batch, Progress *progress) noexcept nogil
