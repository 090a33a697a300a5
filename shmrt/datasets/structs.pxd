# What the compiled modules of this package share. Places in a file are byte offsets; 0 means "none".

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void* instance)

# A writer may change a page between two looks, so each field is read exactly once and checked after that.
ctypedef volatile uint16_t Field16
ctypedef volatile uint64_t Field64

cdef enum:
    MAX_DEPTH = 32   # LMDB's own limit
    STAMP_SIZE = 64  # the end of a meta page: the main tree, the last page and the transaction id
    DAMAGED = -1

    # Flags of a page,
    BRANCH_PAGE = 0x01
    LEAF_PAGE = 0x02
    PACKED_PAGE = 0x20
    # of a leaf's node,
    OVERFLOWS = 0x01
    HOLDS_TREE = 0x02
    HOLDS_DUPLICATES = 0x04
    # and of a tree.
    REVERSED_KEYS = 0x02
    INTEGER_KEYS = 0x08

    # A tree's description, as a node holds it.
    TREE_SIZE = 48
    TREE_ROOT_AT = 40

    # The parts of a `FileMapping`, and what its canary holds.
    CANARY = 0
    SCATTERED = 1
    SEQUENTIAL = 2
    RANGES = 3
    MARK = 0x5AFE71DE

cdef struct Ranges:
    void* starts[RANGES]
    uint64_t sizes[RANGES]  # 0 where nothing is mapped
    Ranges* next
    Ranges* next_unused

# One tree of one snapshot, seen through one mapping.
cdef struct File:
    uint8_t* base
    uint64_t* canary
    uint8_t* tail
    uint64_t size
    uint64_t page_size
    uint64_t page_count
    uint32_t header_size   # of a page: 16 bytes in format 1, 24 in format 3
    uint32_t origin        # format 3 counts a page's offsets from the end of its header
    uint32_t key_padding   # format 3 rounds a key up to an even size
    uint32_t tree_flags
    uint64_t root          # a page number
    uint64_t stamp_at
    uint8_t stamp[STAMP_SIZE]

cdef struct Record:
    uint64_t key
    uint64_t value
    uint32_t value_size
    uint16_t key_size
    uint16_t flags

# Consecutive records on one page.
cdef struct Run:
    int64_t first      # the first one's position in the dataset
    uint64_t page      # a leaf, or a sub-page of duplicates inside a leaf's node
    uint64_t owner     # for duplicates, the node that holds their key
    uint32_t file
    uint16_t slot      # the first one's place on the page
    uint16_t width     # for duplicates that are packed without nodes, the size of each

# The branch pages between a root and a leaf.
cdef struct Path:
    int32_t depth
    int32_t slots[MAX_DEPTH]
    int32_t counts[MAX_DEPTH]
    uint64_t pages[MAX_DEPTH]

cdef struct Walk:
    bint names           # visit the nodes that name sub-databases, and not the records
    bint fetch_children  # have the kernel start reading a branch's children on entering it
    int64_t pages_left   # a damaged tree may lead to one page many times
    int64_t leaf
    int32_t slot
    int32_t count
    uint64_t owner       # while inside one key's tree of duplicates, that key's node
    uint16_t width
    Path keys
    Path duplicates

# One record of a batch, on its way from a position to its bytes.
cdef struct Found:
    int64_t position
    Run* run
    File* file
    Record record
