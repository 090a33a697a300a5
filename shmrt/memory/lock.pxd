from shmrt.memory.layout cimport Identity, Lock, LockResult


cdef void init_lock(Lock *lock) noexcept nogil
cdef LockResult try_acquire(Lock *lock, Identity *me) noexcept nogil
cdef void await_release(Lock *lock) noexcept nogil
cdef LockResult acquire(Lock *lock, Identity *me) noexcept nogil
cdef void release(Lock *lock) noexcept nogil
