# The layout of an arena. Offsets count from the start of the segment, and 0 means none.

from libc.stdint cimport uint64_t

from shmrt.memory.layout cimport Lock


cdef enum:
    SIZE_CLASSES = 640
    JOURNALS = 4  # any will do under the lock; having several keeps each in one core's cache
    JOURNAL_LENGTH = 1023


cdef enum:  # values of Block.use; the structure in the arena defines those from FIRST_USE up
    LOOSE = 0
    FREE = 1
    FIRST_USE = 2


cdef struct Block:
    uint64_t size
    uint64_t use
    uint64_t maker   # the lease token of the process that filled it, while it still has it in view
    uint64_t reader  # the lease token of a process that reads it; in a free block, the next one of its class


cdef struct Undo:
    uint64_t offset
    uint64_t old


cdef struct Journal:
    uint64_t length
    uint64_t unused
    Undo entries[JOURNAL_LENGTH]


cdef struct Heap:
    Lock lock
    Lock growth
    uint64_t size       # bytes of the segment that are reserved
    uint64_t torn       # a journal may hold a dead process's changes
    uint64_t bottom     # the first block
    uint64_t users      # deals out the journals
    uint64_t unused[4]
    uint64_t top        # the end of the last block
    uint64_t unused_too[7]
    uint64_t free[SIZE_CLASSES]
    Journal journals[JOURNALS]
