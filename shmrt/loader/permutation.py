# cython: language_level=3
"""A random permutation of `range(length)` that is computed, not stored.

Any process can find any batch of any epoch at once, in no memory. Saved loader states rely on these exact values, so
changing them needs a new state version.
"""

from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint64_t

cnp.import_array()

ROUND_PAIRS = cython.declare(cython.int, 3)
MIN_BITS = cython.declare(cython.int, 8)  # a Feistel network on fewer bits is visibly biased
WINDOW_BLOCKS = cython.declare(uint64_t, 16)  # how many blocks a block shuffle mixes at a time
GOLDEN = cython.declare(uint64_t, 0x9E3779B97F4A7C15)
MIXER = cython.declare(uint64_t, 0xD6E8FEB86659FD93)


def shuffled(length: uint64_t, key: uint64_t, block: uint64_t, first: int64_t, stop: int64_t, stride: int64_t) -> Any:
    """The permutation's values at `range(first, stop, stride)`, as int64. Positions past the end wrap around.

    With `block` above 1, runs of that many neighbours stay near each other.
    """
    count: cnp.npy_intp = (stop - first + stride - 1) // stride
    result: cnp.ndarray = cnp.PyArray_EMPTY(1, cython.address(count), cnp.NPY_INT64, 0)
    values = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(result))
    bits: cython.int = _bits(length)
    item: cnp.npy_intp
    for item in range(count):
        position: uint64_t = first + item * stride
        if position >= length:
            position %= length
        values[item] = _permute(position, length, bits, key) if block == 1 else _in_blocks(position, length, block, key)
    return result


@cython.cfunc
@cython.exceptval(check=False)
def _in_blocks(position: uint64_t, length: uint64_t, block: uint64_t, key: uint64_t) -> uint64_t:
    """Shuffle within a window, then shuffle the whole blocks, then rotate, so that each epoch has other blocks."""
    window: uint64_t = block * WINDOW_BLOCKS
    start: uint64_t = position - position % window
    size: uint64_t = min(window, length - start)
    position = start + _permute(position - start, size, _bits(size), _mix(key + start + 1))
    blocks: uint64_t = length // block
    if position < blocks * block:
        position = _permute(position // block, blocks, _bits(blocks), key) * block + position % block
    return (position + _mix(key) % length) % length


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _permute(value: uint64_t, length: uint64_t, bits: cython.int, key: uint64_t) -> uint64_t:
    """A Feistel network permutes all values of `bits` bits; applying it until one is in range permutes the range."""
    low_bits: cython.int = bits // 2
    low_mask: uint64_t = (cython.cast(uint64_t, 1) << low_bits) - 1
    high_mask: uint64_t = (cython.cast(uint64_t, 1) << (bits - low_bits)) - 1
    while True:
        high: uint64_t = value >> low_bits
        low: uint64_t = value & low_mask
        round_key: uint64_t = key
        _pair: cython.int
        for _pair in range(ROUND_PAIRS):
            high ^= _mix(low + round_key) & high_mask
            low ^= _mix(high + round_key + GOLDEN) & low_mask
            round_key += 2 * GOLDEN
        value = (high << low_bits) | low
        if value < length:
            return value


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _mix(value: uint64_t) -> uint64_t:
    value *= MIXER
    return ((value ^ (value >> 32)) * MIXER) >> 32


@cython.cfunc
@cython.exceptval(check=False)
def _bits(length: uint64_t) -> cython.int:
    bits: cython.int = MIN_BITS
    while (length - 1) >> bits:
        bits += 1
    return bits
