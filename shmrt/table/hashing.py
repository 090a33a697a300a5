# cython: language_level=3
"""Keys as the words that a slot holds, and their hashes.

An integer or a vector of up to 16 bytes is its own words. So is text of up to 15 bytes, with its length in the last
byte. A longer key spills into the heap: its first word is a hash of its bytes, and its second is a marked offset.
The hash of the words is salted afresh whenever the contents are replaced, so the order in which one table lists its
keys means nothing to another.
"""

import cython
from cython.cimports.libc.stdint import uint8_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.memory.libc import RELAXED, load
from cython.cimports.shmrt.table.layout import SPILLED, Generation, Items, Key, Words, uint128_t


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _fold(one: uint64_t, other: uint64_t) -> uint64_t:
    product: uint128_t = cython.cast(uint128_t, one) * other
    return cython.cast(uint64_t, product) ^ cython.cast(uint64_t, product >> 64)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_words(salt: uint64_t, first: uint64_t, second: uint64_t) -> uint64_t:
    """Two rounds, since one leaves patterns in strided keys."""
    mixed: uint64_t = _fold(first ^ salt, cython.cast(uint64_t, 0x9E3779B97F4A7C15))
    return _fold(mixed ^ second, cython.cast(uint64_t, 0xD6E8FEB86659FD93))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _hash_bytes(seed: uint64_t, data: cython.p_char, length: cython.size_t) -> uint64_t:
    """The first word of a spilled key, which has 16 bytes or more."""
    pair = cython.declare(uint64_t[2])
    state: uint64_t = _hash_words(seed, length, 0)
    offset: cython.size_t = 0
    while offset < length:
        memcpy(pair, data + min(offset, length - 16), 16)
        state += _fold(pair[0] ^ seed, pair[1] ^ state)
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
@cython.nogil
@cython.exceptval(check=False)
def hash_slot(generation: cython.pointer[Generation], slot: Words) -> uint64_t:
    """The hash of the key in `slot`, which may belong to another generation of the table."""
    second: uint64_t = load(slot + 1, RELAXED) if generation.form.key_words == 2 else 0
    if generation.form.spills and second >> 56 == SPILLED:
        second = 0
    return _hash_words(generation.salt, load(slot, RELAXED), second)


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
def hash_keys(
    generation: cython.pointer[Generation],
    keys: cython.pointer[Items],
    start: cython.size_t,
    count: cython.size_t,
    firsts: Words,
    seconds: Words,
    hashes: Words,
) -> cython.void:
    """Turn keys into the words that a slot holds, and hash them. `seconds` is left alone if slots have none."""
    width: cython.size_t = keys.stride
    data: cython.p_char = keys.data + start * width
    salt: uint64_t = generation.salt
    key = cython.declare(Key)
    i: cython.size_t
    if width == 8:
        for i in range(count):
            key.first = firsts[i] = cython.cast(Words, data)[i]
            hashes[i] = _hash_words(salt, key.first, 0)
    elif width < 8:
        for i in range(count):
            key.first = firsts[i] = _load_narrow(data + i * width, width)
            hashes[i] = _hash_words(salt, key.first, 0)
    else:
        for i in range(count):
            key.first = cython.cast(Words, data + i * width)[0]
            key.second = cython.cast(uint64_t, SPILLED) << 56
            if width <= 16:
                key.second = cython.cast(Words, data + (i + 1) * width)[-1] >> 8 * (16 - width)
            locate_bytes(generation, keys, start + i, cython.address(key))
            if key.bytes:
                key.first = _hash_bytes(generation.seed, key.bytes, key.length)
            firsts[i], seconds[i] = key.first, key.second
            hashes[i] = _hash_words(salt, key.first, 0 if key.bytes else key.second)
