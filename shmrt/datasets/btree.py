# cython: language_level=3
"""Reads LMDB's B+trees (data formats 1 and 3) from a read-only mapping.

py-lmdb cannot do this part: it touches every value that it passes, holds descriptors for each file, opens a file only
once in a process, and says neither where a value lies nor whether a key names a sub-database.

Nothing here writes, and nothing trusts the file: every offset is checked before it is followed, so damage and pages
that a writer is reusing give `DAMAGED`, never a crash. What was read counts only if `is_intact` holds afterwards.

    page         header, ending in flags, lower and upper (u16 each); then one u16 offset for each node, up to `lower`
    node         size (u32), flags (u16), key size (u16), key, data
    branch node  size and flags together are the child's page number
    leaf node    data is the value, the number of its overflow page, a sub-page of duplicates, or a tree's description
"""

import cython
from cython.cimports.libc.stdint import int32_t, int64_t, uint8_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp
from cython.cimports.posix.mman import MADV_WILLNEED, madvise
from cython.cimports.shmrt.datasets.structs import (
    BRANCH_PAGE,
    DAMAGED,
    HOLDS_DUPLICATES,
    HOLDS_TREE,
    INTEGER_KEYS,
    LEAF_PAGE,
    MARK,
    MAX_DEPTH,
    OVERFLOWS,
    PACKED_PAGE,
    REVERSED_KEYS,
    STAMP_SIZE,
    TREE_ROOT_AT,
    TREE_SIZE,
    Field16,
    Field64,
    File,
    Path,
    Record,
    Run,
    Walk,
)
from cython.cimports.shmrt.memory.libc import ACQUIRE, fence, getpagesize, prefetch

NODE_HEADER = cython.declare(uint64_t, 8)
FETCH_STEP = cython.declare(uint64_t, 128 * 1024)  # the kernel cuts a longer request short


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_intact(file: cython.pointer[File]) -> cython.bint:
    """Whether no writer can have touched the snapshot's pages yet.

    Transaction T+1 frees pages of snapshot T, and T+3 is the first that may reuse them. T+2 commits before that, and
    does so by overwriting T's meta page.
    """
    fence(ACQUIRE)  # keeps the caller's reads ahead of this one
    tail: cython.p_uchar = file.tail  # another thread may clear it
    if tail and not tail[0]:
        return False
    return memcmp(file.base + file.stamp_at, file.stamp, STAMP_SIZE) == 0 and file.canary[0] == MARK


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def fetch(file: cython.pointer[File], start: uint64_t, size: uint64_t) -> cython.void:
    """Have the kernel start reading these bytes from storage, without waiting for them."""
    end: uint64_t = min(start + size, file.size)
    start -= start % getpagesize()
    while start < end:
        madvise(file.base + start, min(end - start, FETCH_STEP), MADV_WILLNEED)
        start += FETCH_STEP


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def u16(file: cython.pointer[File], offset: uint64_t) -> uint32_t:
    return cython.cast(cython.pointer[Field16], file.base + offset)[0]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def u64(file: cython.pointer[File], offset: uint64_t) -> uint64_t:
    return cython.cast(cython.pointer[Field64], file.base + offset)[0]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def newest_commit(file: cython.pointer[File]) -> uint64_t:
    """The later of the two meta pages' transaction ids."""
    at: uint64_t = file.stamp_at % file.page_size + STAMP_SIZE - 8
    return max(u64(file, at), u64(file, at + file.page_size))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def end_of_page(file: cython.pointer[File], offset: uint64_t) -> uint64_t:
    return (offset | (file.page_size - 1)) + 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def page_flags(file: cython.pointer[File], page: uint64_t) -> uint32_t:
    return u16(file, page + file.header_size - 6)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def count_nodes(file: cython.pointer[File], page: uint64_t) -> int32_t:
    """A page that is part of a tree is never empty, so a count of 0 is damage as well."""
    lower: uint32_t = u16(file, page + file.header_size - 4) + file.origin
    if lower < file.header_size + 2 or page + lower > end_of_page(file, page):
        return DAMAGED
    return (lower - file.header_size) >> 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def find_node(file: cython.pointer[File], page: uint64_t, slot: uint64_t) -> uint64_t:
    """Where the node in `slot` lies, or 0. The node itself is not touched."""
    end: uint64_t = end_of_page(file, page)
    entry: uint64_t = page + file.header_size + 2 * slot
    if entry + 2 > end or end > file.size:
        return 0
    node: uint64_t = page + file.origin + u16(file, entry)
    return node if node + NODE_HEADER <= end else 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def read_node(file: cython.pointer[File], node: uint64_t, record: cython.pointer[Record]) -> cython.bint:
    """Describe a node as it is stored. Its key is checked; its data is not."""
    if not node:
        return False
    record.value_size = u16(file, node) | u16(file, node + 2) << 16
    record.flags = u16(file, node + 4)
    record.key_size = u16(file, node + 6)
    record.key = node + NODE_HEADER
    record.value = record.key + record.key_size + (record.key_size & file.key_padding)
    return record.value <= end_of_page(file, node)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_record(
    file: cython.pointer[File], run: cython.pointer[Run], slot: uint64_t, record: cython.pointer[Record]
) -> cython.bint:
    """Find the key and the value in `slot` of a run's page, without touching the value. False means damage."""
    end: uint64_t = end_of_page(file, run.page)
    duplicate = cython.declare(Record)
    if not read_node(file, run.owner or find_node(file, run.page, slot), record):
        return False
    if run.width:
        record.value, record.value_size = run.page + file.header_size + slot * run.width, run.width
    elif run.owner:  # each duplicate is stored as the key of a node
        if not read_node(file, find_node(file, run.page, slot), cython.address(duplicate)):
            return False
        record.value, record.value_size = duplicate.key, duplicate.key_size
    elif record.flags & OVERFLOWS:
        if record.value + 8 > end:
            return False
        number: uint64_t = u64(file, record.value)
        if not 2 <= number < file.page_count:
            return False
        record.value, end = number * file.page_size + file.header_size, file.size
    return record.value + record.value_size <= end


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def compare_keys(
    file: cython.pointer[File], record: cython.pointer[Record], key: cython.p_const_uchar, key_size: uint64_t
) -> int64_t:
    """Negative, zero or positive as the record's key sorts before, with or after `key`."""
    stored: cython.pointer[uint8_t] = file.base + record.key
    shared: uint64_t = min(record.key_size, key_size)
    order: int64_t = 0
    step: uint64_t = 0
    if file.tree_flags & (REVERSED_KEYS | INTEGER_KEYS):  # little-endian integers also compare from the end
        while step < shared and not order:
            step += 1
            order = stored[record.key_size - step] - key[key_size - step]
    else:
        order = memcmp(stored, key, shared)
    return order or record.key_size - cython.cast(int64_t, key_size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def search(
    file: cython.pointer[File],
    page: uint64_t,
    count: int32_t,
    is_branch: cython.bint,
    key: cython.p_const_uchar,
    key_size: uint64_t,
) -> int32_t:
    """In a branch, the slot whose child may hold `key`. In a leaf, the first slot whose key is not smaller."""
    record = cython.declare(Record)
    low: int32_t = is_branch  # a branch's first node has no key
    high: int32_t = count
    line: uint64_t
    for line in range(0 if is_branch else min(file.page_size, 4096) // 64):
        prefetch(file.base + page + 64 * line)  # a leaf is seldom in cache, and the search would wait for each node
    while low < high:
        middle: int32_t = (low + high) >> 1
        if not read_node(file, find_node(file, page, middle), cython.address(record)):
            return DAMAGED
        order: int64_t = compare_keys(file, cython.address(record), key, key_size)
        if order == 0:
            return middle
        if order < 0:
            low = middle + 1
        else:
            high = middle
    return low - is_branch


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def child_of(file: cython.pointer[File], page: uint64_t, slot: int32_t) -> uint64_t:
    node: uint64_t = find_node(file, page, slot)
    return u64(file, node) << 16 >> 16 if node else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def descend(
    file: cython.pointer[File],
    walk: cython.pointer[Walk],
    path: cython.pointer[Path],
    number: uint64_t,
    key: cython.p_const_uchar,
    key_size: uint64_t,
) -> int64_t:
    """Go down from page `number` to the leaf for `key`, or to the first leaf if there is no key."""
    slot: int32_t
    while path.depth < MAX_DEPTH and walk.pages_left > 0 and 2 <= number < file.page_count:
        walk.pages_left -= 1
        page: uint64_t = number * file.page_size
        count: int32_t = count_nodes(file, page)
        flags: uint32_t = page_flags(file, page)
        if u64(file, page) != number or count == DAMAGED or not flags & (BRANCH_PAGE | LEAF_PAGE):
            break
        if flags & LEAF_PAGE:
            return page
        if walk.fetch_children:
            for slot in range(count):
                fetch(file, child_of(file, page, slot) * file.page_size, file.page_size)
        slot = search(file, page, count, True, key, key_size) if key_size else 0
        if slot == DAMAGED:
            break
        path.pages[path.depth], path.slots[path.depth], path.counts[path.depth] = page, slot, count
        path.depth += 1
        number = child_of(file, page, slot)
    return DAMAGED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def next_leaf(file: cython.pointer[File], walk: cython.pointer[Walk], path: cython.pointer[Path]) -> int64_t:
    """The leaf after the one that `path` leads to, or 0 after the last."""
    while path.depth:
        level: int32_t = path.depth - 1
        path.slots[level] += 1
        if path.slots[level] < path.counts[level]:
            return descend(file, walk, path, child_of(file, path.pages[level], path.slots[level]), cython.NULL, 0)
        path.depth = level
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def guess_next_leaf(file: cython.pointer[File], walk: cython.pointer[Walk]) -> uint64_t:
    """Unchecked, and 0 at the end of a branch: good only for prefetching."""
    level: int32_t = walk.keys.depth - 1
    if level < 0 or walk.keys.slots[level] + 1 == walk.keys.counts[level]:
        return 0
    return child_of(file, walk.keys.pages[level], walk.keys.slots[level] + 1) * file.page_size


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def enter_leaf(file: cython.pointer[File], walk: cython.pointer[Walk], leaf: int64_t) -> cython.void:
    walk.slot = 0
    walk.count = count_nodes(file, leaf) if leaf > 0 else 0
    walk.leaf = DAMAGED if walk.count == DAMAGED else leaf


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start_walk(
    file: cython.pointer[File], walk: cython.pointer[Walk], key: cython.p_const_uchar, key_size: uint64_t
) -> cython.void:
    """Place `walk` before the first record whose key is not smaller than `key`. Its options are set beforehand."""
    walk.keys.depth = walk.owner = walk.leaf = 0
    walk.pages_left = file.page_count
    if not ~file.root:  # an empty tree
        return
    enter_leaf(file, walk, descend(file, walk, cython.address(walk.keys), file.root, key, key_size))
    if walk.leaf > 0 and key_size:
        walk.slot = search(file, walk.leaf, walk.count, False, key, key_size)
        if walk.slot == DAMAGED:
            walk.leaf = DAMAGED


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def enter_duplicates(
    file: cython.pointer[File], walk: cython.pointer[Walk], node: uint64_t, run: cython.pointer[Run]
) -> int64_t:
    """The first page of the duplicates that `node` holds: a sub-page inside it, or a leaf of their own tree."""
    record = cython.declare(Record)
    if not read_node(file, node, cython.address(record)):
        return DAMAGED
    smallest: uint64_t = TREE_SIZE if record.flags & HOLDS_TREE else file.header_size
    if record.value_size < smallest or record.value + record.value_size > end_of_page(file, node):
        return DAMAGED
    run.owner = node
    if not record.flags & HOLDS_TREE:
        walk.width = u16(file, record.value + file.header_size - 8)
        return record.value
    walk.owner, walk.width, walk.duplicates.depth = node, u16(file, record.value), 0
    root: uint64_t = u64(file, record.value + TREE_ROOT_AT)
    return descend(file, walk, cython.address(walk.duplicates), root, cython.NULL, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def next_run(
    file: cython.pointer[File], walk: cython.pointer[Walk], limit: int32_t, run: cython.pointer[Run]
) -> int32_t:
    """Describe the next run and return its length: 0 at the end, or `DAMAGED`.

    `limit` bounds the look-ahead among a leaf's nodes; a page of duplicates always comes whole.
    """
    wanted: uint32_t = HOLDS_TREE if walk.names else 0
    duplicates: int64_t = 0
    run.owner = run.slot = run.width = 0
    if walk.owner:
        duplicates = next_leaf(file, walk, cython.address(walk.duplicates))
        run.owner = walk.owner = walk.owner if duplicates else 0
    while not duplicates:
        if walk.leaf <= 0:
            return walk.leaf
        first: int32_t = walk.slot
        node: uint64_t = 0
        kind: uint32_t = wanted
        while walk.slot < walk.count and walk.slot - first < limit:
            node = find_node(file, walk.leaf, walk.slot)
            if not node:
                return DAMAGED
            kind = u16(file, node + 4) & (HOLDS_TREE | HOLDS_DUPLICATES)
            if kind != wanted:
                break
            walk.slot += 1
        if walk.slot > first:
            run.page, run.slot = walk.leaf, first
            return walk.slot - first
        if not node:
            enter_leaf(file, walk, next_leaf(file, walk, cython.address(walk.keys)))
            continue
        walk.slot += 1
        if kind & HOLDS_DUPLICATES and not walk.names:
            duplicates = enter_duplicates(file, walk, node, run)
    if duplicates == DAMAGED:
        return DAMAGED
    run.page = duplicates
    if page_flags(file, run.page) & PACKED_PAGE:
        run.width = walk.width
    return count_nodes(file, run.page)
