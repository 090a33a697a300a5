# The staging map's structures in its segment. The body is the arena's Heap, then the Head, then blocks.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmrt.memory.heap cimport Block


# A node is on one shelf at most; its block's `use` is FIRST_USE plus the shelf's number.
cdef enum:
    READY      # complete entries
    PARTIAL    # entries that still lack components
    MARKS      # keys that will not come
    HELD       # entries that a process is filling in or has claimed; from here on, nodes have a holder
    WANT_KEY   # waiters, by the key that they take or peek
    WANT_ANY   # waiters for any entry
    WANT_ROOM  # waiters, by the key that they put
    PEERS      # handles that have put or taken, or have opened a named map, by token
    SHELVES
    COMPONENT = SHELVES  # on no shelf: an entry's table points to it


cdef enum:  # Node.state
    RESERVED = 1
    CLAIMED = 2
    CLEARED = 3  # claimed when the map was cleared, so it must not go back
    SKIPPED = 4
    LOST = 5     # its producer died while filling it in
    COPYING = 6  # reserved by a large put, which leaves no trace if it dies
    PRODUCER = 8  # these three are bits
    CONSUMER = 16
    NEWCOMER = 32  # has opened a named map, and may turn out to be either


cdef enum:
    REASON_BYTES = 4032


# What follows a node: a parcel, a table of components' offsets, or a waiter's semaphore.
cdef struct Node:
    Block block
    int64_t key
    uint64_t left
    uint64_t right
    uint64_t parent
    uint64_t nbytes  # what counts against memory_limit
    uint64_t holder  # a token; its process may zero it without the lock, to leave the node to the next patrol
    uint64_t state
    uint64_t deaths  # of its claimers


cdef struct Shelf:
    uint64_t root
    uint64_t first
    uint64_t last
    uint64_t count


cdef struct Head:
    uint64_t changes   # moves whenever a waiter might go on; only a hint, so not journalled
    uint64_t nbytes
    int64_t highest    # with `disorder`, tells whether an entry has arrived below a given key
    uint64_t disorder
    Shelf shelves[SHELVES]
    uint64_t finishes
    uint64_t dead_producers  # that died unfinished and have not been replaced
    uint64_t dead_consumers
    uint64_t vacancies       # the roles that a dead newcomer may have been meant for
    uint64_t aborted         # one more than the length of `reason`
    char reason[REASON_BYTES]


# A parcel is this, then each array's Extent and dimensions, then the structure, then the arrays' bytes.
cdef struct Manifest:
    uint32_t arrays
    uint32_t structure_bytes  # 0 for one bare array


cdef struct Extent:
    uint64_t offset  # from the start of the node
    uint32_t type_number
    uint32_t ndim
