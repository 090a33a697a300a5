# cython: language_level=3
# mypy: disable-error-code="attr-defined, type-arg"
"""Which shard each key belongs to, and the share of a batch that goes there.

A key's hash is a function of its bytes alone. Shard i of n has the keys whose hash lies in the i-th of n equal ranges,
so a shard overlaps few shards of any other count. Saved tables depend on this: changing it means a new format version.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.table.columns import Codec, Column

cnp.import_array()

Share = tuple[Any, Any]  # keys or values on their way: their offsets if they are text, and their bytes


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _mix(word: uint64_t) -> uint64_t:
    """SplitMix64's finalizer."""
    word = (word ^ word >> 30) * cython.cast(uint64_t, 0xBF58476D1CE4E5B9)
    word = (word ^ word >> 27) * cython.cast(uint64_t, 0x94D049BB133111EB)
    return word ^ word >> 31


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _hash(data: cython.p_char, length: cython.size_t) -> uint64_t:
    state: uint64_t = length
    word = cython.declare(uint64_t)
    while length >= 8:
        memcpy(cython.address(word), data, 8)
        state = _mix(state ^ word)
        data, length = data + 8, length - 8
    if not length:
        return state
    word = 0
    while length:
        length -= 1
        word = word << 8 | cython.cast(cython.uchar, data[length])
    return _mix(state ^ word)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _item(codec: Codec, column: Column, index: cython.size_t, length: cython.pointer[cython.size_t]) -> cython.p_char:
    if codec.text is not None:
        return codec.locate(column, index if column.items.stride else 0, length)
    length[0] = codec.width
    return column.items.data + index * column.items.stride


def route(codec: Codec, keys: Column, shards: uint32_t, start: cython.size_t, stop: cython.size_t) -> list[Any]:
    """For each shard, the ascending positions of its keys among those from `start` to `stop`."""
    count: cython.size_t = min(stop, keys.count) - start
    homes: uint32_t[::1] = np.empty(count, np.uint32)
    cursors: int64_t[::1] = np.zeros(shards + 1, np.int64)
    order = np.empty(count, np.int64)
    positions: int64_t[::1] = order
    length = cython.declare(cython.size_t)
    i: cython.size_t
    for i in range(count):
        data: cython.p_char = _item(codec, keys, start + i, cython.address(length))
        homes[i] = (_hash(data, length) >> 32) * shards >> 32
        cursors[homes[i] + 1] += 1
    for i in range(shards):
        cursors[i + 1] += cursors[i]
    shares = [order[cursors[i] : cursors[i + 1]] for i in range(shards)]
    for i in range(count):
        positions[cursors[homes[i]]] = start + i
        cursors[homes[i]] += 1
    return shares


def size_of(column: Column) -> int:
    """About how many bytes the items take."""
    return column.count * column.items.stride + column.items.used


def gather(codec: Codec, column: Column, wanted: cnp.ndarray) -> Share:
    """The items at those int64 positions, which must lie in the column."""
    positions: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(wanted))
    count: cython.size_t = len(wanted)
    size: cython.size_t = count * codec.width
    length = cython.declare(cython.size_t)
    i: cython.size_t
    offsets = None
    if codec.text is not None:
        offsets = np.zeros(count + 1, np.int64)
        edges: int64_t[::1] = offsets
        for i in range(count):
            _item(codec, column, positions[i], cython.address(length))
            edges[i + 1] = edges[i] + length
        size = edges[count]
    data: bytes = PyBytes_FromStringAndSize(cython.NULL, size)  # an array takes ten times as long to pickle
    target: cython.p_char = data
    for i in range(count):
        source: cython.p_char = _item(codec, column, positions[i], cython.address(length))
        if length == 8:
            memcpy(target, source, 8)
        else:
            memcpy(target, source, length)
        target += length
    return offsets, data


def as_batch(codec: Codec, share: Share) -> Any:
    """A share as a flat batch that any table method takes: an array of numbers, or a `Column` of text."""
    offsets, data = share[0], np.frombuffer(share[1], np.uint8)
    return data.view(codec.dtype).reshape(-1, *codec.shape) if offsets is None else codec.pack_spans(offsets, data)


def as_column(codec: Codec, share: Share) -> Column:
    return codec.pack(as_batch(codec, share))


def unpack_shares(codecs: tuple[Any, Any], keys: Share, values: Share | None) -> tuple[Column, Any]:
    return as_column(codecs[0], keys), values and as_batch(codecs[1], values)
