# Structures that the memory layer's compiled modules share. Changing one that lies in a segment means raising
# LAYOUT_VERSION in header.py.

from libc.stdint cimport uint64_t

from shmrt.memory.libc cimport sem_t


# A token, as nogil code needs it: its number, and a descriptor through which to probe other tokens.
cdef struct Identity:
    uint64_t number
    int fd
    uint64_t *draws
    Identity *previous
    Identity *next


# One cache line. Embed it at a multiple of 64 bytes and call `init_lock`.
cdef struct Lock:
    uint64_t owner
    uint64_t has_sleepers
    uint64_t padding[2]
    sem_t wakeup


cdef enum LockResult:
    BUSY       # not taken: look at signals and deadlines, then try again
    TAKEN
    INHERITED  # taken from a dead owner: repair before anything else
