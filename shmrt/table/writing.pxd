from shmrt.table.layout cimport Batch, Generation, Progress, Status


cdef Status write(Generation *generation, Batch *batch, Progress *progress) noexcept nogil
