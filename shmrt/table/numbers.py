# cython: language_level=3
# mypy: disable-error-code="attr-defined, arg-type"
"""The common conversions of numbers, for calls too small to bear the cost of convert.py.

Whatever is unusual or would lose something is declined, and convert.py then takes it or words the error.
"""

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.number import PyNumber_Index
from cython.cimports.cpython.object import PyObject
from cython.cimports.libc.math import isinf
from cython.cimports.libc.stdint import int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from cython.cimports.shmrt.table.borrowed import integer_of, is_int
from cython.cimports.shmrt.table.layout import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    LONG_DOUBLE,
    OTHER,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
)
from cython.cimports.shmrt.table.numbers import Scalar

cnp.import_array()

_NUMBERS = {
    "int8": INT8, "int16": INT16, "int32": INT32, "int64": INT64,
    "uint8": UINT8, "uint16": UINT16, "uint32": UINT32, "uint64": UINT64,
    "float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64, "float128": LONG_DOUBLE,
    "complex64": FLOAT32, "complex128": FLOAT64, "complex256": LONG_DOUBLE,
}  # fmt: skip
_NUMPY_INTEGERS = cython.declare(set, {np.dtype(code).type for code in "bBhHiIlLqQ"})
_NUMPY_FLOATS = cython.declare(set, {np.float16, np.float32, np.float64})
_BOOLS = cython.declare(set, {bool, np.bool_})
EXACT_IN_FLOAT32 = cython.declare(int64_t, 1 << 24)
EXACT_IN_FLOAT64 = cython.declare(int64_t, 1 << 53)


@cython.cfunc
def describe(dtype: cnp.dtype) -> Scalar:
    scalar: Scalar = Scalar(_NUMBERS.get(dtype.name, OTHER), dtype.type_num, dtype.itemsize, 1, 0)
    if scalar.number <= UINT64:
        scalar.lowest, scalar.highest = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    elif scalar.type_number in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        scalar.highest = EXACT_IN_FLOAT32 if scalar.size == 4 else EXACT_IN_FLOAT64
        scalar.lowest = -scalar.highest
    return scalar


@cython.cfunc
@cython.exceptval(-1, check=False)
def pack_number(scalar: cython.pointer[Scalar], item: cython.pointer[PyObject], target: cython.p_char) -> cython.int:
    """False if it is declined."""
    overflow: cython.int = 0
    if is_int(item):
        value: int64_t = integer_of(item, cython.address(overflow))
        if not overflow:
            return _put_integer(scalar, value, target)
        if scalar.number != UINT64 or not 0 <= cython.cast(object, item) < 1 << 64:
            return False
        cython.cast(cython.pointer[uint64_t], target)[0] = cython.cast(object, item)
        return True
    number = cython.cast(object, item)
    if type(number) is float or type(number) in _NUMPY_FLOATS:
        return _put_float(scalar, number, target)
    if type(number) in _NUMPY_INTEGERS:
        number = PyNumber_Index(number)
        return pack_number(scalar, cython.cast(cython.pointer[PyObject], number), target)
    if scalar.type_number == cnp.NPY_BOOL and type(number) in _BOOLS:
        target[0] = bool(number)
        return True
    return False


@cython.cfunc
@cython.exceptval(-1, check=False)
def pack_array(scalar: cython.pointer[Scalar], source: cnp.ndarray, target: cython.p_char) -> cython.int:
    """An array of any strides, in row-major order. False if it is declined."""
    kind: cython.int = cnp.PyArray_TYPE(source)
    is_integer: cython.bint = cnp.PyTypeNum_ISINTEGER(kind)
    wide_kind: cython.int = cnp.NPY_INT64 if is_integer else cnp.NPY_FLOAT64
    if not ((is_integer or cnp.PyTypeNum_ISFLOAT(kind)) and cnp.PyArray_CanCastSafely(kind, wide_kind)):
        return False
    wide: cnp.ndarray = cnp.PyArray_FROM_OTF(source, wide_kind, cnp.NPY_ARRAY_CARRAY_RO)
    items: cython.p_void = cnp.PyArray_DATA(wide)
    i: cython.Py_ssize_t
    for i in range(cnp.PyArray_SIZE(wide)):
        if not (
            _put_integer(scalar, cython.cast(cython.pointer[int64_t], items)[i], target + i * scalar.size)
            if is_integer
            else _put_float(scalar, cython.cast(cython.p_double, items)[i], target + i * scalar.size)
        ):
            return False
    return True


@cython.cfunc
def unpack_number(scalar: cython.pointer[Scalar], source: cython.p_char) -> object:
    """None if it is declined."""
    if scalar.number == UINT64:
        return cython.cast(cython.pointer[uint64_t], source)[0]
    if scalar.number < UINT64:
        return _integer_at(source, scalar.size, scalar.number <= INT64)
    if scalar.type_number == cnp.NPY_FLOAT64:
        return cython.cast(cython.p_double, source)[0]
    if scalar.type_number == cnp.NPY_FLOAT32:
        return cython.cast(cython.p_float, source)[0]
    return source[0] != 0 if scalar.type_number == cnp.NPY_BOOL else None


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_integer(scalar: cython.pointer[Scalar], value: int64_t, target: cython.p_char) -> cython.bint:
    if not scalar.lowest <= value <= scalar.highest:
        return False
    if scalar.number > UINT64:
        return _put_float(scalar, value, target)
    if scalar.size == 8:
        cython.cast(cython.pointer[int64_t], target)[0] = value
    elif scalar.size == 4:
        cython.cast(cython.pointer[int32_t], target)[0] = value
    elif scalar.size == 2:
        cython.cast(cython.pointer[int16_t], target)[0] = value
    else:
        target[0] = value
    return True


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_float(scalar: cython.pointer[Scalar], value: cython.double, target: cython.p_char) -> cython.bint:
    if scalar.type_number == cnp.NPY_FLOAT64:
        cython.cast(cython.p_double, target)[0] = value
        return True
    if scalar.type_number != cnp.NPY_FLOAT32:
        return False
    cython.cast(cython.p_float, target)[0] = value
    return not isinf(cython.cast(cython.p_float, target)[0])


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _integer_at(source: cython.p_char, width: cython.size_t, is_signed: cython.bint) -> int64_t:
    if width == 8:
        return cython.cast(cython.pointer[int64_t], source)[0]
    if width == 4:
        value: int64_t = cython.cast(cython.pointer[uint32_t], source)[0]
        return cython.cast(int32_t, value) if is_signed else value
    if width == 2:
        value = cython.cast(cython.pointer[uint16_t], source)[0]
        return cython.cast(int16_t, value) if is_signed else value
    value = cython.cast(uint8_t, source[0])
    return cython.cast(int8_t, value) if is_signed else value
