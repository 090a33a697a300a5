# cython: language_level=3
"""The arithmetic of `add`, for each kind of number. A complex number is two floats."""

import cython
from cython.cimports.libc.math import fabs, isnan
from cython.cimports.libc.stdint import int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shmrt.table.layout import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Integer,
    Number,
    Real,
    add_overflows,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_integers(total: cython.pointer[Integer], delta: cython.p_void, size: cython.size_t) -> cython.bint:
    deltas = cython.cast(cython.typeof(total), delta)
    overflowed: cython.bint = False
    i: cython.size_t
    for i in range(size // cython.sizeof(total[0])):
        overflowed |= add_overflows(total[i], deltas[i], total + i)
    return not overflowed


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_reals(total: cython.pointer[Real], delta: cython.p_void, size: cython.size_t) -> cython.bint:
    deltas = cython.cast(cython.typeof(total), delta)
    end: cython.pointer[Real] = total + size // cython.sizeof(total[0])
    while total + 4 <= end:  # all loads before all stores, which lets the compiler use one vector instruction
        total[0], total[1], total[2], total[3] = (
            total[0] + deltas[0],
            total[1] + deltas[1],
            total[2] + deltas[2],
            total[3] + deltas[3],
        )
        total += 4
        deltas += 4
    while total < end:
        total[0] += deltas[0]
        total += 1
        deltas += 1
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _as_float(bits: uint32_t) -> cython.float:
    value = cython.declare(cython.float)
    memcpy(cython.address(value), cython.address(bits), 4)
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _as_bits(value: cython.float) -> uint32_t:
    bits = cython.declare(uint32_t)
    memcpy(cython.address(bits), cython.address(value), 4)
    return bits


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _drop_bits(bits: uint32_t, count: cython.int) -> uint32_t:
    """Rounds to the nearest, and ties to even."""
    return (bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _widen_half(half: uint32_t) -> cython.float:
    sign: uint32_t = half >> 15 << 31
    magnitude: uint32_t = half & 0x7FFF
    if magnitude < 0x0400:  # subnormal: a count of 2 ** -24
        return _as_float(sign | _as_bits(magnitude / 16777216.0))
    return _as_float(sign | (magnitude << 13) + ((224 if magnitude >= 0x7C00 else 112) << 23))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _narrow_half(value: cython.float) -> uint16_t:
    """Of a sum of two halves, which is exact when it is subnormal."""
    sign: uint32_t = _as_bits(value) >> 31 << 15
    magnitude: uint32_t = _as_bits(value) & 0x7FFFFFFF
    if isnan(value):
        return 0x7E00
    if magnitude < 113 << 23:
        return sign | cython.cast(uint32_t, fabs(value) * 16777216.0)
    return sign | min(_drop_bits(magnitude - (112 << 23), 13), 0x7C00)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_halves(
    number: Number, total: cython.pointer[uint16_t], delta: cython.p_void, size: cython.size_t
) -> cython.bint:
    i: cython.size_t
    for i in range(size // 2):
        one: uint32_t = total[i]
        other: uint32_t = cython.cast(cython.pointer[uint16_t], delta)[i]
        if number == FLOAT16:
            total[i] = _narrow_half(_widen_half(one) + _widen_half(other))
        else:
            wide: cython.float = _as_float(one << 16) + _as_float(other << 16)
            total[i] = 0x7FC0 if isnan(wide) else _drop_bits(_as_bits(wide), 16)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add_values(number: Number, total: cython.p_void, delta: cython.p_void, size: cython.size_t) -> cython.bint:
    """Add `size` bytes of numbers to `total`. False, with `total` spoilt, if an integer overflows."""
    if number == INT64:
        return _add_integers(cython.cast(cython.pointer[int64_t], total), delta, size)
    if number == FLOAT32:
        return _add_reals(cython.cast(cython.p_float, total), delta, size)
    if number == FLOAT64:
        return _add_reals(cython.cast(cython.p_double, total), delta, size)
    if number == INT32:
        return _add_integers(cython.cast(cython.pointer[int32_t], total), delta, size)
    if number == INT16:
        return _add_integers(cython.cast(cython.pointer[int16_t], total), delta, size)
    if number == INT8:
        return _add_integers(cython.cast(cython.pointer[int8_t], total), delta, size)
    if number == UINT64:
        return _add_integers(cython.cast(cython.pointer[uint64_t], total), delta, size)
    if number == UINT32:
        return _add_integers(cython.cast(cython.pointer[uint32_t], total), delta, size)
    if number == UINT16:
        return _add_integers(cython.cast(cython.pointer[uint16_t], total), delta, size)
    if number == UINT8:
        return _add_integers(cython.cast(cython.pointer[uint8_t], total), delta, size)
    if number in (FLOAT16, BFLOAT16):
        return _add_halves(number, cython.cast(cython.pointer[uint16_t], total), delta, size)
    return _add_reals(cython.cast(cython.p_longdouble, total), delta, size)
