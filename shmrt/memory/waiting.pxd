from libc.stdint cimport int64_t

from shmrt.memory.libc cimport sem_t


cdef int64_t now() noexcept nogil
cdef void spin_until(int64_t moment) noexcept nogil
cdef void init_semaphore(sem_t *semaphore) noexcept nogil
cdef bint sleep_until(sem_t *semaphore, int64_t moment) noexcept nogil
cdef void wake(sem_t *semaphore) noexcept nogil
cpdef int64_t deadline_after(object timeout) except -1
