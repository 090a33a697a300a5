# cython: language_level=3
"""Keys as the words that a slot holds.

An integer or a vector of up to 16 bytes is its own words. So is text of up to 15 bytes, with its length in the last
byte. A longer key spills into the heap: its first word is a digest of its bytes, and its second is a marked offset.
"""

import cython
from cython.cimports.libc.stdint import uint8_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.table.layout import SPILLED, Generation, Items, Key, Words, uint128_t


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _digest(seed: uint64_t, data: cython.p_char, length: cython.size_t) -> uint64_t:
    """Of 16 bytes or more. Both factors depend on the table's secret seed, so nobody can plan a collision."""
    pair = cython.declare(uint64_t[2])
    state: uint64_t = (seed + length) * cython.cast(uint64_t, 0x9E3779B97F4A7C15)
    offset: cython.size_t = 0
    while offset < length:
        memcpy(pair, data + min(offset, length - 16), 16)
        product: uint128_t = cython.cast(uint128_t, pair[0] ^ seed) * (pair[1] ^ state)
        state += cython.cast(uint64_t, product) ^ cython.cast(uint64_t, product >> 64)
        offset += 16
    return state


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _load_narrow(source: cython.p_char, width: cython.size_t) -> uint64_t:
    if width == 4:
        return cython.cast(cython.pointer[uint32_t], source)[0]
    word: uint64_t = 0
    while width:
        width -= 1
        word = word << 8 | cython.cast(uint8_t, source[width])
    return word


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def locate_bytes(
    generation: cython.pointer[Generation], keys: cython.pointer[Items], index: cython.size_t, key: cython.pointer[Key]
) -> cython.void:
    """Complete a key whose words are set."""
    key.bytes = cython.NULL
    if not generation.form.spills or key.second >> 56 != SPILLED:
        return
    if generation.form.key_bytes:
        key.bytes, key.length = keys.data + index * keys.stride, keys.stride
    else:
        key.bytes = keys.arena + (key.second << 8 >> 8) + 8
        key.length = cython.cast(Words, key.bytes)[-1]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def load_keys(
    generation: cython.pointer[Generation],
    keys: cython.pointer[Items],
    start: cython.size_t,
    count: cython.size_t,
    firsts: Words,
    seconds: Words,
) -> cython.void:
    """`seconds` is left alone if slots have one key word."""
    width: cython.size_t = keys.stride
    data: cython.p_char = keys.data + start * width
    key = cython.declare(Key)
    i: cython.size_t
    if width == 8:
        memcpy(firsts, data, 8 * count)
    elif width < 8:
        for i in range(count):
            firsts[i] = _load_narrow(data + i * width, width)
    else:
        for i in range(count):
            key.second = cython.cast(uint64_t, SPILLED) << 56
            if width <= 16:
                key.second = cython.cast(Words, data + (i + 1) * width)[-1] >> 8 * (16 - width)
            locate_bytes(generation, keys, start + i, cython.address(key))
            firsts[i] = (
                _digest(generation.seed, key.bytes, key.length)
                if key.bytes
                else cython.cast(Words, data + i * width)[0]
            )
            seconds[i] = key.second
