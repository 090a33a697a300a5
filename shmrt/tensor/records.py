# cython: language_level=3
"""Items of any length in two flat buffers that hold no pointers, so that any process can read them in place.

`data` is the items end to end. `ends` has one native uint64 for each: four times the offset at which it ends, plus
its kind (bytes, UTF-8 text, a pickle or an int64). String tensors and shared lists both use this layout.
"""

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import cython
import numpy as np
from cython.cimports.cpython.bytearray import PyByteArray_AS_STRING, PyByteArray_Resize
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.unicode import PyUnicode_AsEncodedString, PyUnicode_DATA, PyUnicode_DecodeUTF8
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.memory.libc import prefetch
from cython.cimports.shmrt.memory.liveness import Attachment
from cython.cimports.shmrt.tensor.intrinsics import is_ascii

from shmrt.errors import CorruptDataError, InvalidTypeError, OutOfRangeError
from shmrt.tensor.pytorch import RecordPickler

BYTES = cython.declare(cython.int, 0)
TEXT = cython.declare(cython.int, 1)
PICKLE = cython.declare(cython.int, 2)
INTEGER = cython.declare(cython.int, 3)

AHEAD = cython.declare(cython.Py_ssize_t, 8)
LANDMARK_SPACING = cython.declare(cython.Py_ssize_t, 251)  # a prime, so that landmarks spread over the cache's sets
RUN = 64  # records that iteration decodes at a time

_loads = cython.declare(object, pickle.loads)


@cython.final
@cython.cclass
class _Output:
    buffer: bytearray
    used: cython.Py_ssize_t

    def __init__(self) -> None:
        self.buffer = bytearray(64)

    @cython.cfunc
    @cython.exceptval(-1)
    def append(self, source: cython.p_const_void, size: cython.Py_ssize_t) -> cython.int:
        if self.used + size > len(self.buffer):
            PyByteArray_Resize(self.buffer, 2 * self.used + size)
        memcpy(PyByteArray_AS_STRING(self.buffer) + self.used, source, size)
        self.used += size
        return 0

    @cython.cfunc
    def finish(self) -> object:
        PyByteArray_Resize(self.buffer, self.used)
        return np.frombuffer(self.buffer, np.uint8)


def all_strings(items: list[Any]) -> bool:
    """Whether every item is exactly a `str` or `bytes`."""
    for item in items:  # noqa: SIM110 (compiles to a tighter loop)
        if type(item) is not str and type(item) is not bytes:
            return False
    return True


def pack(items: Iterable[Any]) -> tuple[Any, Any]:
    """The `ends` and `data` of `items`, as uint8 arrays."""
    ends: _Output = _Output()
    data: _Output = _Output()
    dumps = RecordPickler().dumps
    kind: cython.int
    overflow: cython.int = 0
    number: int64_t
    end: uint64_t
    for item in items:
        encoded: Any = None
        if type(item) is str:
            kind = TEXT
            if is_ascii(item):
                data.append(PyUnicode_DATA(item), len(cython.cast(str, item)))
            else:
                encoded = PyUnicode_AsEncodedString(item, "utf-8", "surrogatepass")
        elif type(item) is bytes:
            kind, encoded = BYTES, item
        else:
            kind = PICKLE
            if type(item) is int:
                number = PyLong_AsLongLongAndOverflow(item, cython.address(overflow))
                if not overflow:
                    kind = INTEGER
                    data.append(cython.address(number), 8)
            if kind == PICKLE:
                encoded = _pickled(dumps, item, ends.used // 8)
        if encoded is not None:
            data.append(PyBytes_AS_STRING(encoded), len(encoded))
        end = data.used * 4 + kind
        ends.append(cython.address(end), 8)
    return ends.finish(), data.finish()


@cython.cfunc
def _pickled(dumps: Any, item: object, position: cython.Py_ssize_t) -> bytes:
    try:
        return dumps(item)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidTypeError(f"record {position}, a {type(item).__name__}, cannot be pickled: {error}") from error


@cython.final
@cython.cclass
class Records:
    """Reads what `pack` wrote, in place. Every offset is checked, and only a `trusted` buffer is ever unpickled."""

    _buffers: tuple[Any, ...]
    _ends: cython.p_const_char
    _data: cython.p_const_char
    _count: cython.Py_ssize_t
    _size: uint64_t
    _trusted: cython.bint

    def __init__(self, ends: object, data: object, trusted: bool = False) -> None:
        ends_view = cython.declare(cython.const[cython.uchar][::1], ends)
        data_view = cython.declare(cython.const[cython.uchar][::1], data)
        self._buffers = (ends_view, data_view)
        self._ends = cython.cast(cython.p_const_char, cython.address(ends_view[0]))
        self._data = cython.cast(cython.p_const_char, cython.address(data_view[0]))
        self._count = ends_view.shape[0] // 8
        self._size = data_view.shape[0]
        self._trusted = trusted

    def __len__(self) -> int:
        return self._count

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _end(self, position: cython.Py_ssize_t) -> uint64_t:
        word: uint64_t = 0
        if position >= 0:
            memcpy(cython.address(word), self._ends + 8 * position, 8)  # a user's buffer may be unaligned
        return word

    @cython.cfunc
    @cython.exceptval(-1)
    def _position(self, index: object) -> cython.Py_ssize_t:
        try:
            position: cython.Py_ssize_t = index
        except OverflowError:
            position = self._count
        except TypeError:
            raise InvalidTypeError(f"a position is an integer, not a {type(index).__name__}.") from None
        if position < -self._count or position >= self._count:
            raise OutOfRangeError(f"position {index} is out of range for {self._count:,} items.")
        return position + self._count if position < 0 else position

    @cython.cfunc
    def _read(self, position: cython.Py_ssize_t) -> object:
        word: uint64_t = self._end(position)
        kind: cython.int = word & 3
        start: uint64_t = self._end(position - 1) >> 2
        stop: uint64_t = word >> 2
        number: int64_t = 0
        if start <= stop <= self._size:
            if kind == TEXT:
                return PyUnicode_DecodeUTF8(self._data + start, stop - start, "surrogatepass")
            if kind == BYTES:
                return PyBytes_FromStringAndSize(self._data + start, stop - start)
            if kind == INTEGER and self._trusted and stop - start == 8:
                memcpy(cython.address(number), self._data + start, 8)
                return number
            if kind == PICKLE and self._trusted:
                return _loads(PyBytes_FromStringAndSize(self._data + start, stop - start))
        raise CorruptDataError(f"item {position} has an offset or a kind that does not fit its buffer.")

    @cython.ccall
    def get(self, index: object) -> Any:
        """The item at `index`; negative indices count from the end."""
        position: cython.Py_ssize_t = self._position(index)
        # Landmarks are few enough to stay in cache. Guessing from two lets the misses on offset and item overlap.
        before: cython.Py_ssize_t = position - position % LANDMARK_SPACING
        if before + LANDMARK_SPACING <= self._count:
            start: uint64_t = self._end(before - 1) >> 2
            length: uint64_t = (self._end(before + LANDMARK_SPACING - 1) >> 2) - start
            guess: cython.p_const_char = self._data + start + length * (position - before) // LANDMARK_SPACING
            prefetch(guess - 32)
            prefetch(guess + 32)
            prefetch(guess + 96)
        return self._read(position)

    def span(self, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> list[Any]:
        """The items from `start` up to `stop` or the end."""
        return [self._read(position) for position in range(max(start, 0), min(stop, self._count))]

    def take(self, indices: list[Any]) -> list[Any]:
        """The items at `indices`. Offsets and then items are prefetched, so that cache misses overlap."""
        count: cython.Py_ssize_t = len(indices)
        positions = cython.declare(cython.Py_ssize_t[::1], np.empty(count, np.intp))
        i: cython.Py_ssize_t
        for i, index in zip(range(count), indices, strict=True):
            positions[i] = self._position(index)
        items: list[Any] = []
        for i in range(-2 * AHEAD, count):
            if i + 2 * AHEAD < count:
                prefetch(self._ends + 8 * positions[i + 2 * AHEAD])
            if 0 <= i + AHEAD < count:
                prefetch(self._data + (self._end(positions[i + AHEAD] - 1) >> 2))
            if i >= 0:
                items.append(self._read(positions[i]))
        return items


@cython.cclass
class ListCore:
    """The reading half of `SharedList`, compiled so that indexing runs no Python code."""

    _attachment: Attachment
    _records: Records

    def _use(self, attachment: Attachment, records: Records) -> None:
        self._attachment, self._records = attachment, records

    @cython.cfunc
    @cython.nonecheck(True)
    def _contents_now(self) -> Records:
        self._attachment.check()
        return self._records

    def __len__(self) -> int:
        return self._contents_now()._count

    def __getitem__(self, index: Any) -> Any:
        records: Records = self._contents_now()
        if type(index) is not int:
            if isinstance(index, slice):
                return records.take(list(range(records._count)[index]))
            if isinstance(index, (list, range)) or getattr(index, "ndim", 0) > 0:
                return self.__getitems__(index)
        return records.get(index)

    def __getitems__(self, indices: Any) -> list[Any]:
        """The records at `indices`, faster than one by one. PyTorch's DataLoader and shmrt's Loader call this."""
        positions = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if positions and type(positions[0]) is bool:
            raise InvalidTypeError("a SharedList takes positions, not a mask: pass np.flatnonzero(mask).")
        return self._contents_now().take(positions)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._run_from, range(0, len(self), RUN)))

    def _run_from(self, start: int) -> list[Any]:
        return self._contents_now().span(start, start + RUN)
