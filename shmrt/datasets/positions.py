# cython: language_level=3
"""Reads records by position, through the index that `index.py` lays out.

A batch goes through each step together (directory, run, page, node, value) and prefetches for the next step, so that
its cache misses overlap. While the data is coming from storage, its reads are made to overlap in the same way.
"""

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.posix.resource import RUSAGE_SELF, getrusage, rusage
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec
from cython.cimports.shmrt.datasets.batch import Batch, from_start, new_batch
from cython.cimports.shmrt.datasets.btree import fetch, find_node, is_intact, read_record
from cython.cimports.shmrt.datasets.mapping import catch_bus_errors
from cython.cimports.shmrt.datasets.structs import File, Found, Record, Run
from cython.cimports.shmrt.datasets.tree import Tree, copy_out, new_pair
from cython.cimports.shmrt.memory.libc import prefetch

from shmrt.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray

cnp.import_array()

GROUP = cython.declare(cython.Py_ssize_t, 64)  # records that go through a step together
LONG_BATCH = cython.declare(cython.Py_ssize_t, 1024)  # records from which finding them lets go of the GIL
LONG_GATHER = cython.declare(int64_t, 32 * 1024)  # bytes from which copying them does
QUICK_NANOSECONDS = cython.declare(int64_t, 40_000)  # a quicker read cannot have waited for storage
COLD_READS = cython.declare(cython.int, 16)  # reads for which the files count as cold after one that did wait
WINDOW = cython.declare(uint64_t, 256 * 1024)  # bytes that storage gives in the time of a few single pages
MAX_DIGITS = cython.declare(uint32_t, 18)  # every such number fits an int64


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def nanoseconds() -> int64_t:
    now = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(now))
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


@cython.cfunc
@cython.exceptval(check=False)
def storage_reads() -> int64_t:
    """A count that moves whenever this process reads from storage."""
    usage = cython.declare(rusage)
    getrusage(RUSAGE_SELF, cython.address(usage))
    return usage.ru_inblock + usage.ru_majflt


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def slot_of(found: cython.pointer[Found]) -> uint64_t:
    return found.run.slot + (found.position - found.run.first)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def value_of(found: cython.pointer[Found]) -> cython.pointer[uint8_t]:
    return found.file.base + found.record.value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def prefetch_value(found: cython.pointer[Found]) -> cython.void:
    """Enough of a value's start for the processor to follow on by itself."""
    offset: uint32_t = 0
    while offset < min(found.record.value_size, 1024) + 63:
        prefetch(value_of(found) + offset)
        offset += 64


@cython.cfunc
@cython.inline
def pair_of(found: cython.pointer[Found]) -> object:
    key = copy_out(found.file.base + found.record.key, found.record.key_size)
    return new_pair(key, copy_out(value_of(found), found.record.value_size))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_records(
    found: cython.pointer[Found], count: cython.Py_ssize_t, keys: cython.bint, target: cython.pointer[uint8_t]
) -> cython.void:
    at: cython.Py_ssize_t
    for at in range(count):
        if at + 2 < count:
            prefetch_value(found + at + 2)
        record: cython.pointer[Record] = cython.address(found[at].record)
        if keys:
            memcpy(target, found[at].file.base + record.key, record.key_size)
            target += record.key_size
        memcpy(target, value_of(found + at), record.value_size)
        target += record.value_size


@cython.final
@cython.cclass
class Positions:
    """The records of `trees`, numbered from 0. Negative positions count from the end. Safe to use from many threads."""

    index = cython.declare(object, visibility="readonly")
    count = cython.declare(int64_t, visibility="readonly")
    _trees: list  # type: ignore[type-arg]
    _files: cython.pointer[cython.pointer[File]]  # for each tree, its scattered and then its sequential view
    _runs: cython.pointer[Run]
    _directory: cython.pointer[int64_t]
    _shift: cython.int
    # Guesses about the access pattern. Threads may race on them, which changes only the speed.
    _next_position: int64_t
    _cold_reads: cython.int
    _storage_reads: int64_t
    _roomy: cython.bint
    _patience: int64_t  # cold reads to make one by one, before concluding that all of the data is wanted

    def __init__(self, trees: Any, index: Any) -> None:
        tree: Tree
        self.index, self.count, self._trees, self._shift = index, index.records, list(trees), index.totals.shift
        self._runs = cython.cast(cython.pointer[Run], cnp.PyArray_DATA(index.runs))
        self._directory = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(index.directory))
        size: cython.size_t = 2 * len(self._trees) * cython.sizeof(cython.p_void)
        self._files = cython.cast(cython.pointer[cython.pointer[File]], PyMem_Malloc(size))
        if not self._files:
            raise MemoryError
        for number, tree in enumerate(self._trees):
            self._files[2 * number] = cython.address(tree.scattered)
            self._files[2 * number + 1] = cython.address(tree.sequential)
        self._next_position, self._cold_reads, self._storage_reads = -1, 1, storage_reads()
        self._roomy = self._trees[0].roomy
        self._patience = sum([tree.scattered.size for tree in self._trees]) // WINDOW * 2 if self._roomy else INT64_MAX

    def __dealloc__(self) -> None:
        PyMem_Free(self._files)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def ask_for(self, file: cython.pointer[File], start: uint64_t, size: uint64_t) -> cython.void:
        if self._patience > 0:
            self._patience -= 1
            fetch(file, start, size)
        else:
            fetch(file, start - start % WINDOW, (start % WINDOW + size + WINDOW - 1) // WINDOW * WINDOW)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def find_group(
        self, found: cython.pointer[Found], count: cython.Py_ssize_t, sequential: cython.bint, cold: cython.bint
    ) -> cython.pointer[Found]:
        """Fill in where each position's record lies. Returns the first that is damaged, if any."""
        at: cython.Py_ssize_t
        one: cython.pointer[Found]
        for at in range(count):
            prefetch(self._runs + self._directory[found[at].position >> self._shift])
        for at in range(count):
            one = found + at
            low: int64_t = self._directory[one.position >> self._shift]
            span: int64_t = self._directory[(one.position >> self._shift) + 1] - low + 1
            while span > 1:
                half: int64_t = span >> 1
                low += half if self._runs[low + half].first <= one.position else 0
                span -= half
            one.run = self._runs + low
            one.file = self._files[2 * one.run.file + sequential]
            prefetch(one.file.base + one.run.page + one.file.header_size + 2 * slot_of(one))
            if cold and count > 1 and not (at and found[at - 1].run == one.run):
                fetch(one.file, one.run.page, 1)
        for at in range(count):
            one = found + at
            node: cython.pointer[uint8_t] = one.file.base + find_node(one.file, one.run.page, slot_of(one))
            prefetch(node)
            prefetch(node + 64)
        for at in range(count):
            one = found + at
            if not read_record(one.file, one.run, slot_of(one), cython.address(one.record)):
                return one
        return cython.NULL

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def find_all(
        self,
        found: cython.pointer[Found],
        count: cython.Py_ssize_t,
        sequential: cython.bint,
        cold: cython.bint,
        values: cython.bint,
    ) -> cython.pointer[Found]:
        at: cython.Py_ssize_t = 0
        while at < count:
            damaged: cython.pointer[Found] = self.find_group(found + at, min(GROUP, count - at), sequential, cold)
            if damaged:
                return damaged
            at += GROUP
        for at in range(count if values else 0):
            record: cython.pointer[Record] = cython.address(found[at].record)
            if cold:
                self.ask_for(found[at].file, record.value, record.value_size)
            elif at < GROUP:
                prefetch(found[at].file.base + found[at].file.stamp_at)
                prefetch(found[at].file.canary)
                if record.value_size <= 256:  # larger ones are prefetched shortly before their turn
                    prefetch_value(found + at)
        return cython.NULL

    @cython.cfunc
    def begin(self, indices: object, values: cython.bint) -> Batch:
        """Find the records at `indices`. `values` says that their values are about to be read."""
        batch: Batch = new_batch(indices, self.count)
        catch_bus_errors()
        batch.started = nanoseconds()
        found: cython.pointer[Found] = batch.found
        count: cython.Py_ssize_t = batch.count
        at: cython.Py_ssize_t
        damaged: cython.pointer[Found]
        sequential: cython.bint = values and count and (count > 2 or found.position == self._next_position)
        for at in range(count):
            position: int64_t = found[at].position
            sequential &= position == found.position + at
            self._next_position = position + 1
            prefetch(self._directory + (position >> self._shift))
        cold: cython.bint = self._cold_reads and not sequential
        if cold or count >= LONG_BATCH:
            with cython.nogil:
                damaged = self.find_all(found, count, sequential, cold, values)
        else:
            damaged = self.find_all(found, count, sequential, cold, values)
        if damaged:
            cython.cast(Tree, self._trees[damaged.run.file]).vouch(False)
        return batch

    @cython.cfunc
    @cython.exceptval(-1)
    def vouch(self, found: cython.pointer[Found], count: cython.Py_ssize_t) -> cython.int:
        """Raise unless everything that has been read from these records is their snapshots'."""
        at: cython.Py_ssize_t
        for at in range(count):
            if not (at and found[at].file == found[at - 1].file) and not is_intact(found[at].file):
                cython.cast(Tree, self._trees[found[at].run.file]).vouch(True)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def finish(self, batch: Batch) -> cython.int:
        # Asking ahead for pages that are in memory costs more than copying them, so it is done only while it helps.
        if self._cold_reads or nanoseconds() - batch.started > QUICK_NANOSECONDS:
            reads: int64_t = storage_reads()
            self._cold_reads = COLD_READS if reads != self._storage_reads else max(self._cold_reads - 1, 0)
            self._storage_reads = reads
        return self.vouch(batch.found, batch.count)

    def record(self, index: object, with_key: cython.bint) -> Any:
        """The pair at one position, or its value alone."""
        found = cython.declare(Found)
        found.position = from_start(index, self.count)
        catch_bus_errors()
        one: cython.pointer[Found] = cython.address(found)
        # A lone read has nothing to overlap with, so the kernel's readahead is the only help there is.
        ahead: cython.bint = self._roomy or found.position == self._next_position
        self._next_position = found.position + 1
        if self.find_group(one, 1, ahead, False):
            cython.cast(Tree, self._trees[found.run.file]).vouch(False)
        if found.record.value_size > found.file.page_size and not ahead:
            fetch(found.file, found.record.value, found.record.value_size)
        prefetch_value(one)
        result = pair_of(one) if with_key else copy_out(value_of(one), found.record.value_size)
        self.vouch(one, 1)
        return result

    def records(self, indices: object, with_keys: cython.bint) -> list[Any]:
        """The pairs at these positions, or their values alone."""
        at: cython.Py_ssize_t
        batch: Batch = self.begin(indices, True)
        results: list = [None] * batch.count  # type: ignore[type-arg]
        for at in range(batch.count):
            one: cython.pointer[Found] = batch.found + at
            if at + 2 < batch.count:
                prefetch_value(one + 2)
            results[at] = pair_of(one) if with_keys else copy_out(value_of(one), one.record.value_size)
        self.finish(batch)
        return results

    def keys(self, indices: object) -> list[bytes]:
        at: cython.Py_ssize_t
        batch: Batch = self.begin(indices, False)
        found: cython.pointer[Found] = batch.found
        keys = []
        for at in range(batch.count):
            keys.append(copy_out(found[at].file.base + found[at].record.key, found[at].record.key_size))
        self.finish(batch)
        return keys

    def describe(self, position: int64_t) -> str:
        """The record at a position, for a message."""
        tree = self._trees[np.searchsorted(self.index.starts, position, side="right") - 1]
        return f"the record {self.keys([position])[0]!r} of {tree.snapshot.path!r}"

    def sizes(self, indices: object) -> "NDArray[np.int64]":
        """Each record's key size and value size."""
        at: cython.Py_ssize_t
        batch: Batch = self.begin(indices, False)
        result = np.empty((batch.count, 2), np.int64)
        sizes: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(result))
        for at in range(batch.count):
            sizes[2 * at], sizes[2 * at + 1] = batch.found[at].record.key_size, batch.found[at].record.value_size
        self.finish(batch)
        return result

    def gather(self, indices: object, with_keys: cython.bint, out: Any) -> Any:
        """Copy the values, or each key and then its value, end to end into `out` or into a new uint8 array."""
        at: cython.Py_ssize_t
        batch: Batch = self.begin(indices, True)
        size: int64_t = 0
        for at in range(batch.count):
            size += batch.found[at].record.value_size + (batch.found[at].record.key_size if with_keys else 0)
        if out is None:
            out = np.empty(size, np.uint8)
        elif not cnp.PyArray_Check(out) or not cnp.PyArray_CHKFLAGS(
            out, cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_WRITEABLE
        ):
            raise InvalidArgumentError("out must be a writable, C-contiguous NumPy array.")
        elif cnp.PyArray_NBYTES(out) != size or out.dtype.hasobject:
            self.vouch(batch.found, batch.count)
            raise InvalidArgumentError(
                f"out must hold {size:,} bytes of plain data, not {out.nbytes:,} of {out.dtype}."
            )
        target: cython.pointer[uint8_t] = cython.cast(cython.pointer[uint8_t], cnp.PyArray_DATA(out))
        if size >= LONG_GATHER or self._cold_reads:
            with cython.nogil:
                copy_records(batch.found, batch.count, with_keys, target)
        else:
            copy_records(batch.found, batch.count, with_keys, target)
        self.finish(batch)
        return out

    def key_numbers(self, indices: object, prefix: bytes) -> "NDArray[np.int64]":
        """For each key that is `prefix` and then decimal digits, their number, or -2 if too long. For others, -1."""
        at: cython.Py_ssize_t
        skipped: uint32_t = len(prefix)
        batch: Batch = self.begin(indices, False)
        result = np.full(batch.count, -1, np.int64)
        numbers: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(result))
        for at in range(batch.count):
            key: cython.pointer[uint8_t] = batch.found[at].file.base + batch.found[at].record.key
            size: uint32_t = batch.found[at].record.key_size
            if size > skipped and not memcmp(key, PyBytes_AS_STRING(prefix), skipped):
                numbers[at] = parse_digits(key + skipped, size - skipped)
        self.finish(batch)
        return result


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def parse_digits(text: cython.pointer[uint8_t], size: uint32_t) -> int64_t:
    at: uint32_t
    number: int64_t = 0
    significant: uint32_t = 0
    for at in range(size):
        digit: uint8_t = text[at] - 48
        significant += significant > 0 or digit > 0
        if digit > 9:
            return -1
        if significant <= MAX_DIGITS:
            number = number * 10 + digit
    return number if significant <= MAX_DIGITS else -2


def unpack_records(sizes: "NDArray[np.int64]", data: "NDArray[np.uint8]") -> list[tuple[bytes, bytes]]:
    """Turn the results of `record_sizes` and `read_packed` into that of `read_batch`."""
    at: cython.Py_ssize_t
    lengths: cython.const[int64_t][:] = sizes.reshape(-1)  # type: ignore[valid-type]
    packed: cython.const[uint8_t][::1] = data  # type: ignore[valid-type]
    start: cython.p_const_uchar = cython.address(packed[0])
    left: uint64_t = packed.shape[0]
    records = []
    for at in range(lengths.shape[0] // 2):
        key_size: uint64_t = lengths[2 * at]
        value_size: uint64_t = lengths[2 * at + 1]
        if key_size > left or value_size > left - key_size:
            raise InvalidArgumentError("the sizes describe more bytes than the data holds.")
        records.append(new_pair(copy_out(start, key_size), copy_out(start + key_size, value_size)))
        start += key_size + value_size
        left -= key_size + value_size
    return records
