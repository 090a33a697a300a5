# The structures of a table. Changing one that lies in a segment means raising LAYOUT_VERSION in memory/header.py.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from shmrt.memory.layout cimport Identity, Lock

ctypedef uint64_t *Words

cdef extern from * nogil:
    ctypedef unsigned long long uint128_t "unsigned __int128"
    int trailing_zeros "__builtin_ctzll"(uint64_t value)
    bint add_overflows "__builtin_add_overflow"(...)


cdef extern from "<sys/statvfs.h>" nogil:
    cdef struct statvfs:
        unsigned long f_frsize
        unsigned long f_blocks
        unsigned long f_bavail
    int fstatvfs(int fd, statvfs *status)


cdef enum Constant:
    # The words of a group.
    TAGS = 0
    STATE = 1
    FIRST_SLOT = 2

    SLOTS = 7           # in a group
    REACH = 48          # the most groups that a probe visits
    STRIPES = 32        # at most
    ID_LOCK = 32        # its place after the stripes' locks
    SEATS = 128         # calls and iterations under way in a part, before it is pinned
    SIZE_CLASSES = 224
    LARGEST_CHUNK = 65536
    SHORT = 15          # the longest text that a slot holds itself
    SPILLED = 255       # the top byte of a key's second word, when the rest is the offset of a record
    READ_BLOCK = 1024   # keys that a reader works on at once
    WRITE_BLOCK = 8192  # and a writer, at most
    SMALLEST_BLOCK = 256
    PATIENCE = 16       # reads that a writer may spoil before the reader locks it out
    BURST = 64          # keys that a writer prefetches for at once
    PREFETCHED_BYTES = 512  # of a row; the processor sees to the rest
    AHEAD = 64          # keys between a prefetch and its use


# In the root segment

cdef struct Gate:
    uint64_t current    # the number of the part that holds the contents
    uint64_t spare[7]
    Lock locks[STRIPES + 1]


cdef struct Root:
    uint64_t seed       # keys the hash of spilled keys
    uint64_t parts      # numbers handed out so far
    uint64_t is_untidy  # there may be a part besides the live one
    uint64_t spare[5]
    Lock rebuilding     # held to create, extend, publish or remove a part
    Lock replacing      # held to use the draft
    Gate live
    Gate draft          # the contents that `replace` is collecting


# In a part: the head, the stripes, the groups and the heap

cdef struct Plan:
    uint64_t buckets
    uint64_t limit          # of entries
    uint64_t stripe_bits
    uint64_t stripe_groups  # odd, so that steps of a power of two visit them all
    uint64_t heap_start


cdef struct Header:
    Plan plan
    uint64_t salt
    uint64_t span       # the address space to map, which the heap may grow into
    uint64_t checksum   # of the three above
    uint64_t serial     # how many generations came before
    uint64_t reserved   # the end of the pages that may be touched
    uint64_t spare1[6]
    uint64_t top        # the end of the heap that has been handed out
    uint64_t spare2[7]
    uint64_t ids        # the next id << 8, and 1 + the stripe in which it is being assigned, if it is
    uint64_t id_floor   # one past the largest value that was inserted rather than assigned
    uint64_t spare3[6]


cdef struct Seat:
    uint64_t token
    uint64_t padding[7]


cdef struct Head:
    Header header
    uint64_t is_retired
    uint64_t is_pinned
    uint64_t padding[6]
    Seat seats[SEATS]


cdef struct Stripe:
    uint64_t tally      # the place of the slot that changed last << 32, and the count of all other entries
    uint64_t quota      # this stripe's share of the limit
    uint64_t cursor     # its current chunk of the heap
    uint64_t end
    int64_t live        # heap bytes in use; a death can only make it too low
    uint64_t spare[3]
    uint64_t free[SIZE_CLASSES]


# In one process

cdef enum Home:  # of values
    IN_SLOT
    IN_ROW       # of one size
    IN_RECORD    # a length word, then that many bytes


cdef enum Number:
    INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, LONG_DOUBLE, OTHER


ctypedef fused Integer:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


ctypedef fused Real:
    float
    double
    long double


cdef struct Form:
    size_t key_bytes    # 0 for text
    size_t key_words
    bint spills         # whether a key can lie in the heap
    size_t value_bytes  # 0 for text, objects and no values
    Home home
    Number number       # what `add` sees in a value
    size_t slot_words   # the value's word is the last, if there is one
    size_t group_words
    bint is_pair        # a slot is one key word and the value itself
    uint64_t id_limit   # 0 unless values are single integers


cdef struct Generation:
    Form form
    uint64_t number
    uint64_t seed
    uint64_t salt
    uint64_t stripe_count
    uint64_t stripe_shift  # turns the upper half of a hash into its stripe
    uint64_t stripe_groups
    uint64_t group_count
    char *base
    Header *header
    Stripe *stripes
    Words groups
    Gate *gate
    Identity *me


# Keys or values outside the table. An item of text is a slot's two key words, or a value's offset into the arena.
cdef struct Items:
    char *data
    size_t stride       # 0 repeats one item
    char *arena         # records, as in the heap
    size_t used
    size_t capacity


cdef struct Key:
    uint64_t first
    uint64_t second
    uint64_t hash
    char *bytes         # NULL unless it spills
    size_t length


cdef struct Place:
    Words group
    Words slot
    uint64_t index      # of the slot in the group
    uint64_t state      # of the group, from before the slot was read


cdef struct Batch:
    size_t count
    Items *keys
    Items *values       # to write; to a reader, the defaults. May be NULL, like the next two
    Items *out
    uint8_t *found
    size_t missing
    size_t first_missing


cdef struct Block:
    uint64_t firsts[READ_BLOCK]
    uint64_t seconds[READ_BLOCK]
    uint64_t hashes[READ_BLOCK]
    uint64_t words[READ_BLOCK]
    uint64_t states[READ_BLOCK]
    Words groups[READ_BLOCK]
    Words slots[READ_BLOCK]
    uint16_t pending[READ_BLOCK]
    uint16_t doubtful[READ_BLOCK]
    uint8_t found[READ_BLOCK]
    bint expects_misses


cdef enum Operation:
    PUT, PUT_IF_ABSENT, ADD, ASSIGN_ID, REMOVE


cdef enum Status:
    DONE
    ABSENT
    STALE       # an offset led nowhere: read again
    PAUSED      # look at signals, and go on
    BLOCKED     # by a lock
    MOVED       # another generation has been published
    OVER_QUOTA
    FULL
    CROWDED     # no free slot within reach, though the table is not full
    HEAP_FULL
    OUT_OF_IDS
    NO_MEMORY
    DAMAGED


# How far a write has come. The keys from `start` to `stop` are hashed, and `order` lists them stripe by stripe.
cdef struct Progress:
    Operation operation
    size_t start
    size_t stop
    size_t position     # in `order`
    size_t prefetched   # up to this position
    size_t length       # of `order`
    uint64_t salt       # of `hashes`
    Words firsts
    Words seconds
    Words hashes
    uint16_t *order
    uint8_t *found
    uint64_t id_floor   # by the values of this block
    size_t removed
    size_t wanted       # the heap bytes of the current key and value
    size_t overflows
    size_t overflowed   # the index of one key that did
    bint may_sleep
