# cython: language_level=3
# mypy: disable-error-code="attr-defined"
"""One database of one mapped file, read without an index: by key, in order, or scanned to build the index.

Every result is copied out of the mapping first and vouched for afterwards, so none can hold a later writer's bytes.
"""

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import INT32_MAX, UINT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.shmrt.datasets.btree import (
    fetch,
    guess_next_leaf,
    is_intact,
    newest_commit,
    next_run,
    read_record,
    start_walk,
)
from cython.cimports.shmrt.datasets.keys import as_bytes
from cython.cimports.shmrt.datasets.mapping import FileMapping, catch_bus_errors
from cython.cimports.shmrt.datasets.structs import (
    DAMAGED,
    INTEGER_KEYS,
    MARK,
    REVERSED_KEYS,
    STAMP_SIZE,
    File,
    PyObject_GC_UnTrack,
    Record,
    Run,
    Walk,
)
from cython.cimports.shmrt.memory.libc import prefetch

if TYPE_CHECKING:
    from numpy.typing import NDArray

RUN_WORDS = cython.sizeof(Run) // 8
SHORT_SCAN = cython.declare(int64_t, 16)  # records
LONG_COPY = cython.declare(uint64_t, 256 * 1024)  # worth the risk of waiting for the GIL afterwards


@cython.cfunc
def copy_out(start: cython.p_const_uchar, size: uint64_t) -> bytes:
    if size < LONG_COPY:
        return PyBytes_FromStringAndSize(cython.cast(cython.p_const_char, start), size)
    copy: bytes = PyBytes_FromStringAndSize(cython.NULL, size)
    target: cython.p_char = PyBytes_AS_STRING(copy)
    with cython.nogil:
        memcpy(target, start, size)
    return copy


@cython.cfunc
def new_pair(key: bytes, value: bytes) -> tuple:  # type: ignore[type-arg]
    """It cannot be part of a cycle, and collecting would take longer than reading where many are kept."""
    pair = key, value
    PyObject_GC_UnTrack(cython.cast(cython.p_void, pair))
    return pair


@cython.final
@cython.cclass
class Tree:
    """The tree that `info` describes in a `Snapshot`, through each view of its mapping."""

    def __init__(self, snapshot: Any, info: Any, roomy: cython.bint = False) -> None:
        mapping: FileMapping = snapshot.mapping
        self.snapshot, self._mapping, self.roomy = snapshot, mapping, roomy
        meta = snapshot.meta
        self.dense = info.overflow_pages * 8 <= info.leaf_pages and info.leaf_pages * 2 >= meta.page_count
        file = cython.declare(File)
        file.base, file.canary, file.tail, file.size = mapping.scattered, mapping.canary, mapping.tail, snapshot.size
        file.page_size, file.header_size = meta.page_size, meta.header_size
        file.page_count = file.size // file.page_size
        file.origin, file.key_padding = (meta.header_size, 1) if meta.version == 3 else (0, 0)
        file.root, file.tree_flags = info.root, info.flags
        file.stamp_at = meta.stamp_at
        memcpy(file.stamp, PyBytes_AS_STRING(meta.stamp), STAMP_SIZE)
        self.scattered = self.sequential = file
        self.sequential.base = mapping.sequential

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def vouch(self, readable: cython.bint) -> cython.int:
        """Raise unless what was just read is the snapshot's. A writer's work looks like damage, so it comes first."""
        if not is_intact(cython.address(self.scattered)):
            newest: uint64_t = newest_commit(cython.address(self.scattered))
            if self.scattered.canary[0] != MARK:
                raise self.snapshot.overwritten()
            if self.scattered.tail:
                if self.snapshot.has_shrunk():
                    raise self.snapshot.overwritten()
                self.scattered.tail = self.sequential.tail = cython.NULL  # a writer may use that page, if it is free
                return self.vouch(readable)
            self.snapshot.require_pin(newest)
        if not readable:
            raise self.snapshot.damage()
        return 0

    @cython.cfunc
    def find(self, key: bytes, names: cython.bint) -> object:
        walk = cython.declare(Walk)
        run = cython.declare(Run)
        record = cython.declare(Record)
        file: cython.pointer[File] = cython.address(self.sequential) if self.roomy else cython.address(self.scattered)
        size: uint64_t = len(key)
        catch_bus_errors()
        walk.names, walk.fetch_children = names, False
        start_walk(file, cython.address(walk), key, size)
        count: int32_t = next_run(file, cython.address(walk), 1, cython.address(run))
        if count > 0 and not read_record(file, cython.address(run), run.slot, cython.address(record)):
            count = DAMAGED
        value = None
        if count > 0 and record.key_size == size and not memcmp(file.base + record.key, PyBytes_AS_STRING(key), size):
            if record.value_size > file.page_size and not self.roomy:
                fetch(file, record.value, record.value_size)  # or storage would be read a page at a time
            value = copy_out(file.base + record.value, record.value_size)
        self.vouch(count != DAMAGED)
        return value

    def scan(self, number: uint32_t, first: int64_t) -> "tuple[list[NDArray[Any]], list[int]]":
        """Check every node, touching no overflow page, and return the runs of file `number` from position `first` on.

        Also returns the counts of records, key bytes and value bytes, and the smallest and largest value's size.
        """
        walk = cython.declare(Walk)
        record = cython.declare(Record)
        file: cython.pointer[File] = cython.address(self.sequential) if self.dense else cython.address(self.scattered)
        run: cython.pointer[Run]
        slot: int32_t
        count: int32_t = 1
        position: int64_t = first
        key_bytes: int64_t = 0
        value_bytes: int64_t = 0
        smallest: uint32_t = UINT32_MAX
        largest: uint32_t = 0
        catch_bus_errors()
        walk.names, walk.fetch_children = False, not self.dense
        start_walk(file, cython.address(walk), cython.NULL, 0)
        chunks = []
        while count:  # in chunks, between which signals are handled
            chunk = np.empty((min(self.snapshot.meta.page_count + 1, 16384), RUN_WORDS), np.int64)
            words: int64_t[:, ::1] = chunk
            filled: cython.Py_ssize_t = 0
            with cython.nogil:
                while count > 0 and filled < words.shape[0]:
                    run = cython.cast(cython.pointer[Run], cython.address(words[filled, 0]))
                    run.first, run.file = position, number
                    count = next_run(file, cython.address(walk), INT32_MAX, run)
                    for slot in range(run.slot, run.slot + count):
                        if not read_record(file, run, slot, cython.address(record)):
                            count = DAMAGED
                            break
                        key_bytes += record.key_size
                        value_bytes += record.value_size
                        smallest, largest = min(smallest, record.value_size), max(largest, record.value_size)
                    position += count
                    filled += count > 0
            self.vouch(count != DAMAGED)
            PyErr_CheckSignals()
            chunks.append(chunk[:filled].copy())
        return chunks, [position - first, key_bytes, value_bytes, smallest, largest]


def find_first(trees: list[Tree], key: object, names: cython.bint = False) -> bytes | None:
    """The first value under `key`. With `names`, the description of the sub-database of that name."""
    tree: Tree
    wanted: bytes = as_bytes(key, "key")
    for tree in trees:
        value = tree.find(wanted, names)
        if value is not None:
            return value
    return None


@cython.final
@cython.cclass
class Cursor:
    """The keys, values or pairs of each tree in turn, where the key starts with `prefix`, or is it if `exact`."""

    _trees: list  # type: ignore[type-arg]
    _entered: cython.Py_ssize_t
    _tree: Tree
    _prefix: bytes
    _keys: cython.bint
    _values: cython.bint
    _exact: cython.bint
    _together: cython.bint  # the matching keys are neighbours
    _file: cython.pointer[File]
    _walk: Walk
    _run: Run
    _slot: int32_t
    _left: int32_t
    _passed: int64_t
    _ahead: uint64_t  # the next leaf is prefetched in shares, one with each record of this one
    _share: uint64_t

    def __init__(
        self,
        trees: list[Tree],
        prefix: object = b"",
        keys: cython.bint = True,
        values: cython.bint = True,
        exact: cython.bint = False,
        names: cython.bint = False,
    ) -> None:
        self._trees, self._prefix = trees, as_bytes(prefix, "key" if exact else "prefix")
        self._keys, self._values, self._exact, self._walk.names = keys, values, exact, names
        self.enter_next_tree()

    @cython.cfunc
    def enter_next_tree(self) -> cython.void:
        tree: Tree = self._trees[self._entered]
        ahead: cython.bint = tree.dense or (self._values and not self._walk.names)
        self._tree, self._entered, self._left = tree, self._entered + 1, 0
        self._file = cython.address(tree.sequential) if ahead else cython.address(tree.scattered)
        self._together = self._exact or not self._file.tree_flags & (REVERSED_KEYS | INTEGER_KEYS)
        self._walk.fetch_children = not ahead and not self._prefix
        catch_bus_errors()
        start_walk(self._file, cython.address(self._walk), self._prefix, len(self._prefix) if self._together else 0)

    @cython.cfunc
    @cython.exceptval(check=False)
    def enter_next_run(self) -> cython.void:
        """A short scan should not pay for looking ahead, so it looks only as far as it has come."""
        limit: int32_t = min(self._passed + 2, INT32_MAX)
        self._left = next_run(self._file, cython.address(self._walk), limit, cython.address(self._run))
        self._slot = self._run.slot
        self._ahead = guess_next_leaf(self._file, cython.address(self._walk))
        self._share = self._file.page_size // 64 // max(self._left, 4) + 1 if self._passed > SHORT_SCAN else 0

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        record = cython.declare(Record)
        size: cython.Py_ssize_t = len(self._prefix)
        while True:
            tree: Tree = self._tree  # another thread may move on while a long value is being copied
            base: cython.pointer[uint8_t] = self._file.base
            if not self._left:
                self.enter_next_run()
            if self._left <= 0:
                tree.vouch(self._left != DAMAGED)
                if self._entered == len(self._trees):
                    raise StopIteration
                self.enter_next_tree()
                continue
            if not read_record(self._file, cython.address(self._run), self._slot, cython.address(record)):
                self._left = DAMAGED
                continue
            for _line in range(self._share):
                prefetch(base + self._ahead)
                self._ahead += 64
            self._slot += 1
            self._left -= 1
            self._passed += 1
            fits: cython.bint = record.key_size == size if self._exact else record.key_size >= size
            if not fits or (size and memcmp(base + record.key, PyBytes_AS_STRING(self._prefix), size)):
                if self._together:
                    self._left = self._walk.leaf = self._walk.owner = 0
                continue
            key = copy_out(base + record.key, record.key_size) if self._keys else None
            value = copy_out(base + record.value, record.value_size) if self._values else None
            tree.vouch(True)
            return value if key is None else key if value is None else new_pair(key, value)
