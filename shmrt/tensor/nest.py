# cython: language_level=3
"""Any value as a msgpack structure plus plain arrays, and back.

In the structure, None, bools, 64-bit integers, floats and short strings stand for themselves. An empty list stands
for the next array. Any other list starts with a tag: negative for the types handled here, and otherwise a kind from
`leaves`, which handles the rest. Saved staging maps hold structures, so a tag keeps its number and meaning for ever.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.unicode import PyUnicode_AsUTF8AndSize
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.tensor.intrinsics import PyArray_Scalar
from msgpack import Packer, unpackb

from shmrt.errors import InvalidArgumentError
from shmrt.tensor.blank import Blank
from shmrt.tensor.leaves import JOINS, JOINS_WITHOUT_PICKLE, is_plain_blank, split

__all__ = ["Blank", "flatten", "unflatten"]

cnp.import_array()

LIST = cython.declare(cython.int, -1)
TUPLE = cython.declare(cython.int, -2)
DICT = cython.declare(cython.int, -3)
SCALAR = cython.declare(cython.int, -4)
BIG_INTEGER = cython.declare(cython.int, -5)
COMPLEX = cython.declare(cython.int, -6)
LONG_BYTES = cython.declare(cython.int, -7)
ENCODED_TEXT = cython.declare(cython.int, -8)

MAX_DEPTH = cython.declare(cython.int, 250)
MAX_ITEMS = cython.declare(cython.Py_ssize_t, 2**27)  # stops a few lists that share one another from filling memory
CONTAINER_ITEMS = cython.declare(cython.Py_ssize_t, 8)  # what a container itself counts as
MAX_INLINE_BYTES = cython.declare(cython.Py_ssize_t, 1024)

_NDARRAY = cython.declare(object, np.ndarray)
_UINT8 = cython.declare(object, np.dtype(np.uint8))
_NEXT_ARRAY = cython.declare(object, [])
_SCALAR_DTYPES = cython.declare(dict, {np.dtype(code).num: np.dtype(code) for code in "?bBhHiIlLqQefdgFDG"})
_SCALAR_NUMBERS = cython.declare(dict, {dtype.type: number for number, dtype in _SCALAR_DTYPES.items()})


def flatten(value: Any) -> tuple[bytes, list[Any], int]:
    """Take `value` apart into `(structure, arrays, nbytes)`.

    Each array is an exact `np.ndarray` of a built-in bool, integer, float or complex dtype in native byte order, with
    any strides, and a view where a view will do; or a `Blank` of such a dtype. `nbytes` is the arrays' bytes, plus the
    length of bytes, pickles and text (in UTF-8), and 8 for each Python number. Dict keys and the structure are free.
    """
    encoder: _Encoder = _Encoder.__new__(_Encoder)
    encoder.arrays, encoder.unmeasured = [], value
    tree = encoder.encode(value, 0)
    return Packer(buf_size=512).pack(tree), encoder.arrays, encoder.array_bytes + encoder.inline_bytes


def unflatten(structure: object, arrays: list[Any], allow_pickle: bool = True) -> Any:
    """Rebuild a value around C-contiguous `arrays` of the dtypes and shapes that `flatten` gave, without copying them.

    PyTorch has no read-only tensors, so a tensor whose array is read-only is a copy.
    """
    decoder: _Decoder = _Decoder.__new__(_Decoder)
    decoder.arrays, decoder.joins = arrays, JOINS if allow_pickle else JOINS_WITHOUT_PICKLE
    return decoder.decode(unpackb(structure))


@cython.final
@cython.cclass
class _Encoder:
    arrays: list[Any]
    array_bytes: object  # blanks may add up to more than 64 bits
    inline_bytes: cython.Py_ssize_t
    items: cython.Py_ssize_t
    unmeasured: object  # the whole value, until it has proved large enough to be measured

    def __cinit__(self) -> None:
        self.array_bytes = 0

    @cython.cfunc
    def encode(self, value: Any, depth: cython.int) -> object:
        cls: object = type(value)
        overflow: cython.int = 0
        if cls is _NDARRAY:
            array: cnp.ndarray = cython.cast(cnp.ndarray, value)
            number: cython.int = cnp.PyArray_TYPE(array)
            if (number <= cnp.NPY_CLONGDOUBLE or number == cnp.NPY_FLOAT16) and cnp.PyArray_ISNOTSWAPPED(array):
                return self.encode_array(value, cnp.PyArray_NBYTES(array))
        elif cls is int:
            PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
            if overflow:
                return [BIG_INTEGER, self.encode_bytes(value.to_bytes(value.bit_length() // 8 + 1, signed=True))]
            self.inline_bytes += 8
            return value
        elif cls is float or cls is bool:
            self.inline_bytes += 8
            return value
        elif cls is str:
            return self.encode_text(value)
        elif cls is bytes:
            return self.encode_bytes(value)
        elif value is None:
            return None
        elif cls is dict:
            return self.encode_dict(value, depth)
        elif cls is list:
            return self.encode_items([LIST, *value], 1, depth)
        elif cls is tuple:
            return self.encode_items([TUPLE, *value], 1, depth)
        elif cls is complex:
            self.inline_bytes += 8
            return [COMPLEX, value.real, value.imag]
        elif cls in _SCALAR_NUMBERS:
            return self.encode_scalar(value, _SCALAR_NUMBERS[cls])
        elif isinstance(value, Blank) and is_plain_blank(value):
            return self.encode_array(value, value.nbytes)
        return self.encode_items(list(split(value)), 2, depth)

    @cython.cfunc
    def encode_array(self, array: object, nbytes: Any) -> object:
        self.arrays.append(array)
        self.array_bytes += nbytes
        return _NEXT_ARRAY

    @cython.cfunc
    def encode_scalar(self, value: object, number: object) -> object:
        bits = cython.declare(cython.longdouble[2], [0, 0])
        size: cython.Py_ssize_t = cython.cast(cnp.dtype, _SCALAR_DTYPES[number]).itemsize
        cnp.PyArray_ScalarAsCtype(value, bits)
        self.inline_bytes += size
        return [SCALAR, number, PyBytes_FromStringAndSize(cython.cast(cython.p_char, bits), size)]

    @cython.cfunc
    def encode_bytes(self, value: bytes) -> object:
        if len(value) > MAX_INLINE_BYTES:
            return [LONG_BYTES, self.encode_array(np.frombuffer(value, _UINT8), len(value))]
        self.inline_bytes += len(value)
        return value

    @cython.cfunc
    def encode_text(self, value: str) -> object:
        size: cython.Py_ssize_t = 0
        if len(value) <= MAX_INLINE_BYTES:
            try:
                PyUnicode_AsUTF8AndSize(value, cython.address(size))
            except UnicodeEncodeError:
                pass  # a lone surrogate, which msgpack's strings cannot hold
            else:
                self.inline_bytes += size
                return value
        return [ENCODED_TEXT, self.encode_bytes(value.encode("utf-8", "surrogatepass"))]

    @cython.cfunc
    def encode_items(self, node: list[Any], first: cython.Py_ssize_t, depth: cython.int) -> object:
        """Encode `node[first:]` in place."""
        self.enter(len(node), depth)
        position: cython.Py_ssize_t
        for position in range(first, len(node)):
            node[position] = self.encode(node[position], depth + 1)
        return node

    @cython.cfunc
    def encode_dict(self, mapping: dict[Any, Any], depth: cython.int) -> object:
        self.enter(2 * len(mapping), depth)
        node: list[Any] = [DICT]
        for key, value in mapping.items():
            counted: cython.Py_ssize_t = self.inline_bytes
            node.append(self.encode(key, depth + 1))
            self.inline_bytes = counted
            node.append(self.encode(value, depth + 1))
        return node

    @cython.cfunc
    @cython.exceptval(-1)
    def enter(self, length: cython.Py_ssize_t, depth: cython.int) -> cython.int:
        self.items += length + CONTAINER_ITEMS
        if depth >= MAX_DEPTH:
            raise InvalidArgumentError(f"the value contains itself, or is nested more than {MAX_DEPTH} levels deep.")
        if self.items > MAX_ITEMS // 128 and self.unmeasured is not None:
            whole, self.unmeasured = self.unmeasured, None
            if _expanded_items(whole, 0, {}) > MAX_ITEMS:
                self.items = MAX_ITEMS + 1
        if self.items > MAX_ITEMS:
            raise InvalidArgumentError(f"the value has over {MAX_ITEMS:,} items, or contains itself. Use arrays.")
        return 0


@cython.cfunc
@cython.exceptval(-1)
def _expanded_items(value: Any, depth: cython.int, known: dict[int, int]) -> cython.Py_ssize_t:
    """Counts the items of lists that share one another without walking each of them again."""
    if type(value) is not list and type(value) is not tuple and type(value) is not dict:
        return 0
    if depth >= MAX_DEPTH:
        return MAX_ITEMS + 1
    if known and id(value) in known:
        return known[id(value)]
    total: cython.Py_ssize_t = len(value) + CONTAINER_ITEMS
    for item in value.values() if type(value) is dict else value:
        total += _expanded_items(item, depth + 1, known)
        if total > MAX_ITEMS:
            break
    if total > 256:
        known[id(value)] = total
    return total


@cython.final
@cython.cclass
class _Decoder:
    arrays: list[Any]
    joins: dict[int, Any]
    used: cython.Py_ssize_t

    @cython.cfunc
    @cython.inline
    def decode(self, node: Any) -> Any:
        return self.decode_list(node) if type(node) is list else node

    @cython.cfunc
    @cython.boundscheck(True)
    def decode_list(self, node: list[Any]) -> Any:
        if not node:
            self.used += 1
            return self.arrays[self.used - 1]
        tag: cython.int = node[0]
        position: cython.Py_ssize_t
        if tag == DICT:
            mapping = {}
            for position in range(1, len(node), 2):
                key = self.decode(node[position])
                mapping[key] = self.decode(node[position + 1])
            return mapping
        if tag == SCALAR:
            bits = cython.declare(cython.longdouble[2], [0, 0])  # an aligned copy
            stored: bytes = node[2]
            room: cython.Py_ssize_t = cython.sizeof(bits)
            memcpy(bits, PyBytes_AS_STRING(stored), min(len(stored), room))
            dtype = _SCALAR_DTYPES[node[1]]
            return PyArray_Scalar(bits, cython.cast(cython.p_void, dtype), cython.NULL)
        del node[0]
        for position in range(0 if tag < 0 else 1, len(node)):
            node[position] = self.decode(node[position])
        if tag == LIST:
            return node
        if tag == TUPLE:
            return tuple(node)
        if tag == ENCODED_TEXT:
            return str(node[0], "utf-8", "surrogatepass")
        if tag == LONG_BYTES:
            return node[0].tobytes()
        if tag == BIG_INTEGER:
            return int.from_bytes(node[0], signed=True)
        if tag == COMPLEX:
            return complex(node[0], node[1])
        return self.joins[tag](*node)
