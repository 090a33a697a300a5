# cython: language_level=3
"""Checks the positions that callers pass, in whatever form, and counts them from the start."""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.cpython.number import PyIndex_Check, PyNumber_AsSsize_t
from cython.cimports.libc.stdint import int64_t
from cython.cimports.shmrt.datasets.structs import Found

from shmrt.errors import InvalidTypeError, OutOfRangeError

cnp.import_array()


@cython.cclass
class Batch:
    """The records of one call, and when it `started`."""

    def __init__(self, count: cython.Py_ssize_t) -> None:
        self.found, self.count = cython.cast(cython.pointer[Found], PyMem_Malloc(count * cython.sizeof(Found))), count
        if not self.found:
            raise MemoryError

    def __dealloc__(self) -> None:
        PyMem_Free(self.found)


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def within(position: int64_t, length: int64_t) -> int64_t:
    if not -length <= position < length:
        raise OutOfRangeError(f"position {position} is outside a dataset of length {length:,}.")
    return position + length if position < 0 else position


@cython.ccall
@cython.exceptval(-1, check=False)
def from_start(index: Any, length: int64_t) -> int64_t:
    if not PyIndex_Check(index):
        raise InvalidTypeError(f"positions must be integers, not {type(index).__name__}.")
    return within(PyNumber_AsSsize_t(index, OutOfRangeError), length)


@cython.cfunc
def new_batch(indices: Any, length: int64_t) -> Batch:
    at: cython.Py_ssize_t
    batch: Batch
    if type(indices) is Batch:
        return indices
    if isinstance(indices, (list, tuple)):
        items: tuple = tuple(indices)  # type: ignore[type-arg]
        if items and type(items[0]) is bool:
            raise InvalidTypeError("positions must be integers, not a mask of bool.")
        batch = Batch(len(items))
        for at in range(batch.count):
            batch.found[at].position = from_start(items[at], length)
        return batch
    if not (
        cnp.PyArray_CheckExact(indices)
        and cnp.PyArray_NDIM(indices) == 1
        and cnp.PyArray_TYPE(indices) == cnp.NPY_INT64
        and cnp.PyArray_ISCARRAY_RO(indices)
    ):
        indices = as_int64(indices, length)
    positions: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(indices))
    batch = Batch(len(indices))
    for at in range(batch.count):
        batch.found[at].position = within(positions[at], length)
    return batch


@cython.cfunc
def as_int64(indices: Any, length: int64_t) -> object:
    if isinstance(indices, range):
        for end in (*indices[:1], *indices[-1:]):  # before a huge one is spelled out
            from_start(end, length)
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidTypeError(
            f"positions must be a flat sequence of integers, not {type(indices).__name__} of {array.dtype} "
            f"with shape {array.shape}."
        )
    if array.size and array.dtype.kind == "u":
        from_start(array.max(), length)
    return array.astype(np.int64)
