# cython: language_level=3
# mypy: disable-error-code="attr-defined, return-value, type-arg, assignment, has-type"
"""Keys and values on their way between Python and the table, in a form that needs no GIL.

Only the common forms are handled here. Everything else, and every complaint, is left to schema.py.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.cpython.exc import PyErr_Clear
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_INCREF, Py_XDECREF
from cython.cimports.cpython.sequence import PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from cython.cimports.cpython.unicode import PyUnicode_DecodeUTF8
from cython.cimports.libc.stdint import int64_t, uint8_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free, realloc
from cython.cimports.libc.string import memcpy
from cython.cimports.posix.mman import MADV_HUGEPAGE, madvise
from cython.cimports.shmrt.memory.libc import prefetch
from cython.cimports.shmrt.table.borrowed import bytes_of, is_bytes, is_str, length_of, utf8_of
from cython.cimports.shmrt.table.layout import (
    SHORT,
    SPILLED,
    UINT64,
    Batch,
    Items,
    Words,
)
from cython.cimports.shmrt.table.numbers import describe, pack_array, pack_number, unpack_number

from shmrt.errors import InvalidArgumentError
from shmrt.tensor.dtypes import MAX_RANK

cnp.import_array()

LONGEST = cython.declare(cython.size_t, 1 << 31)  # bytes in one key or value
SMALL_ARRAY = cython.declare(cython.Py_ssize_t, 4096)  # items; past this, NumPy's vector loops repay their overhead
_MAX_RANK = cython.declare(cython.Py_ssize_t, MAX_RANK)


@cython.no_gc  # it refers only to arrays of numbers
@cython.freelist(8)
@cython.cclass
class Column:
    """`count` keys or values in a batch of `shape`. `array` holds them, or their words if they are text."""

    if TYPE_CHECKING:
        count: int
        shape: tuple[int, ...]
        array: Any

    def __dealloc__(self) -> None:
        free(self.items.arena)

    def reshaped(self, shape: tuple) -> Column:
        """The same items, of which `shape` must hold just as many."""
        self.shape = shape
        return self


@cython.cclass
class Codec:
    """Packs and unpacks the keys, or the values, of one table. `text` is `str`, `bytes`, `object` or None."""

    def __init__(self, dtype: Any, shape: tuple, text: Any, is_key: cython.bint) -> None:
        self.dtype, self.shape, self.text, self.is_key = dtype, shape, text, is_key
        self.width = self.dtype.itemsize * int(np.prod(shape)) if text is None else 16 if is_key else 8
        self.scalar = describe(self.dtype)
        self.is_integer = self.scalar.number <= UINT64

    @cython.ccall
    def pack(self, source: object, shape: tuple | None = None, spread: cython.bint = False) -> Column:
        """`source` as a batch, of `shape` if that is given. With `spread`, one item may stand for them all."""
        column: Column = self.pack_plain(source)
        if column is None and spread and self.shape:
            column = self.pack_repeated(source)
        if column is None or not (shape is None or column.shape == shape or (spread and not column.shape)):
            column = self.convert(source, shape, spread)
        if spread and not column.shape:
            column.items.stride = 0
        return column

    @cython.ccall
    def pack_plain(self, source: object) -> Column:
        """None unless `source` is packed, one item, an array, or lists or tuples of items, and none needs care."""
        if type(source) is Column:
            return source
        if self.text is object:
            return None
        if type(source) is list or type(source) is tuple:
            return self.pack_nest(source, _shape_of(source))
        if type(source) is not cnp.ndarray:
            return None if self.shape else self.pack_one(source)
        array: cnp.ndarray = source
        shape = self.batch_shape(source.shape)
        if self.text is not None or shape is None:
            return None
        if cnp.PyArray_EquivTypes(array.descr, self.dtype):
            return self.wrap(array if cnp.PyArray_ISCARRAY_RO(array) else cnp.PyArray_Copy(array), shape)
        if cnp.PyArray_SIZE(array) > SMALL_ARRAY:
            return None
        column: Column = self.blank(shape)
        return column if pack_array(cython.address(self.scalar), array, column.items.data) else None

    @cython.cfunc
    def batch_shape(self, shape: tuple) -> tuple:
        """What comes before the items' own shape, or None if it does not end in that."""
        if not self.shape:
            return shape
        rank: cython.Py_ssize_t = len(shape) - len(self.shape)
        return shape[:rank] if rank >= 0 and shape[rank:] == self.shape else None

    @cython.cfunc
    def pack_one(self, source: object) -> Column:
        column: Column = self.blank_one()
        item: cython.pointer[PyObject] = cython.cast(cython.pointer[PyObject], source)
        return column if _pack_item(self, item, column, column.items.data) else None

    @cython.cfunc
    def pack_repeated(self, source: object) -> Column:
        """One item with a shape, every number in which is `source`."""
        column: Column = self.blank(())
        offset: cython.size_t
        if not _pack_item(self, cython.cast(cython.pointer[PyObject], source), column, column.items.data):
            return None
        for offset in range(1, self.width // self.scalar.size):
            memcpy(column.items.data + offset * self.scalar.size, column.items.data, self.scalar.size)
        return column

    @cython.ccall
    def pack_nest(self, source: object, shape: tuple) -> Column:
        """None unless the lists or tuples have that very shape, and all their items are plain."""
        batch_shape = self.batch_shape(shape)
        if batch_shape is None:
            return None
        try:
            column: Column = self.blank(batch_shape)
        except (MemoryError, ValueError):  # the shape was a guess from the first items
            return None
        return column if _pack_level(self, source, shape, 0, column, column.items.data) else None

    def pack_spans(self, offsets: cnp.ndarray, data: cnp.ndarray) -> Column:
        """Text in Arrow's form: contiguous int64 offsets, one more than there are items, into contiguous bytes."""
        column: Column = self.blank((len(offsets) - 1,))
        edges: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(offsets))
        size: int64_t = cnp.PyArray_NBYTES(data)
        i: cython.size_t
        for i in range(column.count):
            if not 0 <= edges[i] <= edges[i + 1] <= size:
                raise InvalidArgumentError(f"the offsets of item {i:,} lie outside the text that they belong to.")
            words: Words = cython.cast(Words, column.items.data + i * self.width)
            _pack_bytes(self, cnp.PyArray_BYTES(data) + edges[i], edges[i + 1] - edges[i], column, words)
        return column

    def unpack_spans(self, column: Column) -> tuple:
        """The lengths of the items of text, and their bytes end to end."""
        lengths: cnp.ndarray = np.empty(column.count, np.int64)
        data: cnp.ndarray = np.empty(column.items.used + SHORT * column.count, np.uint8)
        length = cython.declare(cython.size_t)
        used: cython.size_t = 0
        i: cython.size_t
        for i in range(column.count):
            source: cython.p_char = self.locate(column, i, cython.address(length))
            memcpy(cnp.PyArray_BYTES(data) + used, source, length)
            cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(lengths))[i] = length
            used += length
        return lengths, data[:used]

    @cython.ccall
    def blank(self, shape: tuple) -> Column:
        """Room for a batch of that shape."""
        if self.text is None:
            return self.wrap(_empty(shape + self.shape if self.shape else shape, self.dtype), shape)
        return self.wrap(_empty((*shape, self.width // 8), _WORD), shape)

    @cython.cfunc
    def blank_one(self) -> Column:
        if self.text is None and (self.shape or self.width > 8):
            return self.blank(())
        column: Column = Column.__new__(Column)
        column.count, column.shape = 1, ()
        column.items.data, column.items.stride = cython.cast(cython.p_char, column.single), self.width
        return column

    @cython.ccall
    def wrap(self, array: cnp.ndarray, shape: tuple) -> Column:
        """A batch of `shape` in the memory of `array`, which is contiguous, aligned and of the right size."""
        column: Column = Column.__new__(Column)
        column.array, column.shape = array, shape
        column.count = cython.cast(cython.size_t, cnp.PyArray_NBYTES(array)) // self.width
        column.items.data, column.items.stride = cnp.PyArray_BYTES(array), self.width
        return column

    def to_array(self, column: Column) -> Any:
        """The first `column.count` items of a flat batch."""
        return self.unpack(column, cython.NULL)[: column.count]

    @cython.cfunc
    def unpack(self, column: Column, found: cython.pointer[uint8_t]) -> cnp.ndarray:
        """The batch as an array. Of text, only what is `found` is read, and the rest is None."""
        if self.text is None:
            return column.array
        array: cnp.ndarray = _empty(column.shape, self.dtype)
        cells = cython.cast(cython.pointer[cython.pointer[PyObject]], cnp.PyArray_DATA(array))
        i: cython.size_t
        for i in range(column.count):
            if not found or found[i]:
                item = self.unpack_one(column, i)
                Py_INCREF(item)
                Py_XDECREF(cells[i])
                cells[i] = cython.cast(cython.pointer[PyObject], item)
        return array

    @cython.cfunc
    def unpack_one(self, column: Column, index: cython.size_t) -> object:
        """One item as Python has it: a number, text, an object, or an array if it has a shape."""
        length = cython.declare(cython.size_t)
        source: cython.p_char = column.items.data + index * self.width
        if self.text is not None:
            source = self.locate(column, index, cython.address(length))
            if self.text is str:
                return PyUnicode_DecodeUTF8(source, length, "surrogatepass")
            data = PyBytes_FromStringAndSize(source, length)
            return data if self.text is bytes else self.decode(data)
        if self.shape:
            return column.array.reshape(-1, *self.shape)[index] if column.shape else column.array
        number = unpack_number(cython.address(self.scalar), source)
        return np.frombuffer(source[: self.width], self.dtype).item() if number is None else number

    @cython.cfunc
    @cython.exceptval(check=False)
    def locate(self, column: Column, index: cython.size_t, length: cython.pointer[cython.size_t]) -> cython.p_char:
        """The bytes of an item of text."""
        words: Words = cython.cast(Words, column.items.data + index * self.width)
        if self.is_key and words[1] >> 56 != SPILLED:
            length[0] = words[1] >> 56
            return cython.cast(cython.p_char, words)
        record: cython.p_char = column.items.arena + (words[1] << 8 >> 8 if self.is_key else words[0])
        length[0] = cython.cast(Words, record)[0]
        return record + 8


@cython.cfunc
@cython.exceptval(check=False)
def batch_of(keys: Column, values: Column, out: Column) -> Batch:
    batch = cython.declare(Batch)
    batch.count, batch.keys = keys.count, cython.address(keys.items)
    batch.values = cython.address(values.items) if values is not None else cython.NULL
    batch.out = cython.address(out.items) if out is not None else cython.NULL
    batch.found, batch.missing, batch.first_missing = cython.NULL, 0, 0
    return batch


_WORD = cython.declare(cnp.dtype, np.dtype(np.uint64))


@cython.cfunc
def _empty(shape: tuple, dtype: cnp.dtype) -> cnp.ndarray:
    sizes = cython.declare(cnp.npy_intp[4])
    if len(shape) > 4:
        return np.empty(shape, dtype)
    i: cython.int
    for i in range(len(shape)):
        sizes[i] = shape[i]
    if dtype.type_num > cnp.NPY_OBJECT:  # a number does not say all about it
        return np.empty(shape, dtype)
    return cnp.PyArray_EMPTY(len(shape), sizes, dtype.type_num, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _reserve(items: cython.pointer[Items], capacity: cython.size_t) -> cython.bint:
    arena: cython.p_char = cython.cast(cython.p_char, realloc(items.arena, capacity))
    if not arena:
        return False
    items.arena, items.capacity = arena, capacity
    if capacity >= 4 << 20:  # as NumPy does, since faults on small pages cost more than the copying
        madvise(arena - (cython.cast(cython.size_t, arena) & 4095), capacity, MADV_HUGEPAGE)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def append_record(items: cython.pointer[Items], source: cython.p_const_char, length: cython.size_t) -> cython.bint:
    """False if there is no memory for it."""
    end: cython.size_t = items.used + (length + 15 >> 3 << 3)
    if end > items.capacity and not _reserve(items, max(end, 2 * items.capacity) + 256):
        return False
    cython.cast(Words, items.arena + items.used)[0] = length
    memcpy(items.arena + items.used + 8, source, length)
    items.used = end
    return True


@cython.cfunc
def _shape_of(source: object) -> tuple:
    """Of nested lists and tuples, judging by the first item of each."""
    shape: tuple = ()
    while (type(source) is list or type(source) is tuple) and len(shape) < _MAX_RANK:
        shape += (len(source),)
        source = source[0] if len(source) else None
    return shape


@cython.cfunc
def _pack_level(
    codec: Codec, source: object, shape: tuple, axis: cython.Py_ssize_t, column: Column, target: cython.p_char
) -> cython.p_char:
    """Returns the end of what it has written, or NULL."""
    count: cython.Py_ssize_t = shape[axis]
    is_last: cython.bint = axis + 1 == len(shape)
    size: cython.size_t = codec.scalar.size if codec.text is None else codec.width
    if not (type(source) is list or type(source) is tuple) or len(source) != count:
        return cython.NULL
    i: cython.Py_ssize_t
    for i in range(count):
        if PySequence_Fast_GET_SIZE(source) != count:  # an allocation can run a finalizer, and that can do anything
            return cython.NULL
        items: cython.pointer[cython.pointer[PyObject]] = PySequence_Fast_ITEMS(source)
        if i + 48 < count:
            prefetch(items[i + 48])
            prefetch(cython.cast(cython.p_char, items[i + 48]) + (24 if codec.text is None else 63))
            if column.items.used > 16 * cython.cast(cython.size_t, i):  # the text is long
                prefetch(cython.cast(cython.p_char, items[i + 48]) + 112)
        if is_last:
            target = target + size if _pack_item(codec, items[i], column, target) else cython.NULL
        else:
            inner = cython.cast(object, items[i])
            target = _pack_level(codec, inner, shape, axis + 1, column, target)
        if not target:
            break
        if i == 1024 and not axis and 0 < column.items.used < 1 << 20:  # expect the rest to be like these
            _reserve(cython.address(column.items), column.items.capacity + column.items.used * (count // 800) + 1)
    return target


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _pack_item(codec: Codec, item: cython.pointer[PyObject], column: Column, target: cython.p_char) -> cython.int:
    if codec.text is None:
        return pack_number(cython.address(codec.scalar), item, target)
    return _pack_text(codec, item, column, cython.cast(Words, target))


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _pack_text(codec: Codec, item: cython.pointer[PyObject], column: Column, words: Words) -> cython.int:
    """False if it is not of the codec's type."""
    length = cython.declare(cython.Py_ssize_t)
    if codec.text is not str:
        return is_bytes(item) and _pack_bytes(codec, bytes_of(item), length_of(item), column, words)
    if not is_str(item):
        return False
    source: cython.p_const_char = utf8_of(item, cython.address(length))
    if source:
        return _pack_bytes(codec, source, length, column, words)
    PyErr_Clear()
    encoded: bytes = str.encode(cython.cast(object, item), "utf-8", "surrogatepass")  # as in undecodable file names
    return _pack_bytes(codec, encoded, len(encoded), column, words)


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _pack_bytes(
    codec: Codec, source: cython.p_const_char, length: cython.size_t, column: Column, words: Words
) -> cython.int:
    if (
        codec.is_key and length <= SHORT
    ):  # overlapping loads, since a `memcpy` of unknown length costs more than a probe
        words[1] = cython.cast(uint64_t, length) << 56
        if length >= 8:
            words[0] = cython.cast(Words, source)[0]
            words[1] |= cython.cast(Words, source + length)[-1] >> 8 >> 8 * (SHORT - length)
        elif length >= 4:
            words[0] = cython.cast(cython.pointer[uint32_t], source + length)[-1]
            words[0] = words[0] << 8 * (length - 4) | cython.cast(cython.pointer[uint32_t], source)[0]
        else:
            words[0] = 0
            while length:
                length -= 1
                words[0] = words[0] << 8 | cython.cast(uint8_t, source[length])
        return True
    if length > LONGEST:
        raise InvalidArgumentError(f"a key or value has {length:,} bytes, and the limit is {LONGEST:,}. Split it up.")
    if codec.is_key:
        words[0], words[1] = 0, cython.cast(uint64_t, SPILLED) << 56 | column.items.used
    else:
        words[0] = column.items.used
    if not append_record(cython.address(column.items), source, length):
        raise MemoryError
    return True
