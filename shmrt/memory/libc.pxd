# The compiler's atomics, and the parts of libc that Cython's own declarations lack.

from libc.stdint cimport uint32_t, uint64_t
from posix.time cimport timespec
from posix.types cimport clockid_t


cdef extern from * nogil:
    enum:
        RELAXED "__ATOMIC_RELAXED"
        ACQUIRE "__ATOMIC_ACQUIRE"
        RELEASE "__ATOMIC_RELEASE"
        ACQ_REL "__ATOMIC_ACQ_REL"
        SEQ_CST "__ATOMIC_SEQ_CST"

    uint64_t load "__atomic_load_n"(uint64_t *word, int order)
    void store "__atomic_store_n"(uint64_t *word, uint64_t value, int order)
    uint64_t fetch_add "__atomic_fetch_add"(uint64_t *word, uint64_t value, int order)
    bint compare_exchange "__atomic_compare_exchange_n"(
        uint64_t *word, uint64_t *expected, uint64_t value, bint weak, int success, int failure)
    void fence "__atomic_thread_fence"(int order)
    void compiler_fence "__atomic_signal_fence"(int order)
    void prefetch "__builtin_prefetch"(const void *address, ...)
    int leading_zeros "__builtin_clzll"(uint64_t value)


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *semaphore, int shared, unsigned int value)
    int sem_post(sem_t *semaphore)
    int sem_getvalue(sem_t *semaphore, int *value)
    int sem_clockwait(sem_t *semaphore, clockid_t clock, const timespec *deadline)


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil, void (*child)() noexcept nogil)


cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*handler)(int status, void *argument) noexcept nogil, void *argument)


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef extern from "<fcntl.h>" nogil:
    enum:
        F_OFD_GETLK
        F_OFD_SETLK
        FALLOC_FL_KEEP_SIZE
        FALLOC_FL_PUNCH_HOLE
        O_CLOEXEC
    int fallocate(int fd, int mode, long offset, long length)


cdef extern from "<unistd.h>" nogil:
    int dup3(int old, int new, int flags)
    int getpagesize()
