# cython: language_level=3
"""Turns the records that a caller wants written into checked pairs of bytes, a transaction's worth at a time."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import cython
import numpy as np
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.shmrt.datasets.keys import as_bytes
from cython.cimports.shmrt.datasets.tree import new_pair

from shmrt.datasets.keys import Key
from shmrt.errors import InvalidArgumentError, InvalidTypeError

# Bytes in one transaction. Keys out of order rewrite pages all over the tree, so they are sorted in larger chunks.
ORDERED_CHUNK = cython.declare(cython.Py_ssize_t, 8 << 20)
UNORDERED_CHUNK = cython.declare(cython.Py_ssize_t, 256 << 20)
RECORD_OVERHEAD = cython.declare(cython.Py_ssize_t, 128)
MAX_KEY_SIZE = cython.declare(cython.Py_ssize_t, 511)


def sorted_chunks(records: Iterable[Any]) -> Iterator[tuple[list[tuple[bytes, bytes]], int]]:
    """Lists of pairs in order of key, each with about the bytes that it will take."""
    number: cython.Py_ssize_t
    size: cython.Py_ssize_t = 0
    ordered: cython.bint = True
    previous: bytes = b""
    chunk = []
    for number, record in enumerate(records):
        PyErr_CheckSignals()
        try:
            pair = as_pair(record, number)
        except InvalidArgumentError as error:
            raise type(error)(f"in record {number}, {error}") from None
        key: bytes = pair[0]
        value: bytes = pair[1]
        if not 0 < len(key) <= MAX_KEY_SIZE or len(value) >> 32:
            raise InvalidArgumentError(
                f"record {number} has a key of {len(key):,} bytes and a value of {len(value):,}. "
                f"LMDB takes keys of 1 to {MAX_KEY_SIZE} bytes and values under 4 GiB."
            )
        ordered, previous = ordered and previous <= key, key
        chunk.append(pair)
        size += len(key) + len(value) + RECORD_OVERHEAD
        if size >= (ORDERED_CHUNK if ordered else UNORDERED_CHUNK):
            yield chunk if ordered else sorted(chunk, key=operator.itemgetter(0)), size
            chunk, size = [], 0
    if chunk:
        yield chunk if ordered else sorted(chunk, key=operator.itemgetter(0)), size


@cython.cfunc
def as_pair(record: Any, number: cython.Py_ssize_t) -> object:
    if isinstance(record, (tuple, list)) and len(record) == 2:
        return new_pair(as_bytes(record[0], "the key"), value_bytes(record[1]))
    return new_pair(b"%010d" % number, value_bytes(record))


@cython.cfunc
def value_bytes(value: Any) -> bytes:
    if type(value) is bytes or type(value) is str:
        return as_bytes(value, "the value")
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise InvalidTypeError("a masked array would lose its mask. Pass array.filled(value) instead.")
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, str) and not value.dtype.hasobject:
        return value.tobytes()
    if isinstance(value, Key):
        return as_bytes(value, "the value")
    raise InvalidTypeError(
        f"the value must be bytes, str or a NumPy array of plain data, not {type(value).__name__}. "
        "Encode it first, for example with msgpack or JSON."
    )
