# cython: language_level=3
# mypy: disable-error-code="attr-defined, has-type"
"""A value on its way into or out of a block: a manifest, a msgpack structure, and each array on a cache line."""

from typing import Any

import cython
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.numpy import (
    NPY_ARRAY_WRITEABLE,
    NPY_CLONGDOUBLE,
    NPY_FLOAT16,
    PyArray_CheckExact,
    PyArray_CLEARFLAGS,
    PyArray_Copy,
    PyArray_CopyInto,
    PyArray_DATA,
    PyArray_DIMS,
    PyArray_IS_C_CONTIGUOUS,
    PyArray_ISNOTSWAPPED,
    PyArray_NBYTES,
    PyArray_NDIM,
    PyArray_SimpleNewFromData,
    PyArray_TYPE,
    import_array,
    ndarray,
    npy_intp,
    set_array_base,
)
from cython.cimports.shmrt.memory.lease import Lease
from cython.cimports.shmrt.staging.layout import Extent, Manifest, Node

from shmrt.errors import InvalidArgumentError
from shmrt.tensor.nest import flatten, unflatten

import_array()

QUICK = cython.declare(uint64_t, 2048)  # up to here, copying under the lock is cheaper than taking it twice
LONG_COPY = cython.declare(uint64_t, 256 << 10)  # from here, other threads may run meanwhile
SIDE_ARRAY = cython.declare(uint64_t, 64 << 10)
MAX_ENTRY = cython.declare(uint64_t, 1 << 42)
MAX_STRUCTURE = cython.declare(uint64_t, 1 << 31)


@cython.final
@cython.no_gc
@cython.cclass
class Parcel(Lease):
    """One component of an entry, numbered `index`. From `pack`, it wants a block of `needs` bytes to `fill`."""

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def fill(self) -> cython.int:
        """Write the value into the block. For a quick parcel this runs no Python code and cannot fail."""
        manifest = cython.cast(cython.pointer[Manifest], self.data + cython.sizeof(Node))
        manifest[0] = Manifest(arrays=len(self.arrays), structure_bytes=len(self.structure))
        offset: uint64_t = _manifest_end(self)
        extent = cython.cast(cython.pointer[Extent], manifest + 1)
        for array in self.arrays:
            offset = _align(offset)
            dims = cython.cast(cython.pointer[npy_intp], extent + 1)
            if PyArray_CheckExact(array):
                source: ndarray = array
                extent[0] = Extent(offset=offset, type_number=PyArray_TYPE(source), ndim=PyArray_NDIM(source))
                memcpy(dims, PyArray_DIMS(source), extent.ndim * cython.sizeof(npy_intp))
                _copy(source, self.data, extent)
                offset += PyArray_NBYTES(source)
            else:
                extent[0] = Extent(offset=offset, type_number=array.dtype.num, ndim=len(array.shape))
                for axis, size in enumerate(array.shape):
                    dims[axis] = size
                offset += cython.cast(uint64_t, array.nbytes)
            extent = _next(extent)
        memcpy(extent, cython.cast(cython.p_char, self.structure), manifest.structure_bytes)
        return 0

    @cython.cfunc
    def view(self, extent: cython.pointer[Extent]) -> object:
        view: ndarray = _view(self.data, extent)
        set_array_base(view, self)
        if self.readonly:
            PyArray_CLEARFLAGS(view, NPY_ARRAY_WRITEABLE)
        return view

    @cython.ccall
    def unpack(self, in_place: list[Any] | None = None) -> object:
        """The value, with its arrays as views of the block.

        Arrays that are small beside the rest are copied, so that labels kept from every batch do not pin the images.
        With `in_place` none is, and the views are added to that list.
        """
        if self.must_be_copied and self.block:
            twin: Parcel = empty_parcel(self.index)
            twin.readonly = self.readonly
            if not twin.copy(self.data, self.size):
                raise MemoryError(f"there is no memory for a copy of {self.size:,} bytes.")
            return twin.unpack()
        manifest = cython.cast(cython.pointer[Manifest], self.data + cython.sizeof(Node))
        extent = cython.cast(cython.pointer[Extent], manifest + 1)
        if not manifest.structure_bytes:
            return self.view(extent)
        views: list[Any] = []
        for _ in range(manifest.arrays):
            view: ndarray = self.view(extent)
            if in_place is not None:
                in_place.append(view)
            elif cython.cast(uint64_t, PyArray_NBYTES(view)) <= min(self.size // 16, SIDE_ARRAY):
                view = PyArray_Copy(view)
                if self.readonly:
                    PyArray_CLEARFLAGS(view, NPY_ARRAY_WRITEABLE)
            views.append(view)
            extent = _next(extent)
        return unflatten(PyBytes_FromStringAndSize(cython.cast(cython.p_char, extent), manifest.structure_bytes), views)


@cython.ccall
def pack(value: object, index: cython.int = 0) -> Parcel:
    """Measure a value. Nothing is copied yet."""
    parcel: Parcel = empty_parcel(index)
    if _is_bare_array(value):
        parcel.structure, parcel.arrays, parcel.nbytes = b"", (value,), PyArray_NBYTES(value)
    else:
        parcel.structure, arrays, nbytes = flatten(value)
        parcel.arrays, parcel.nbytes = tuple(arrays), min(nbytes, MAX_ENTRY + 1)
    if parcel.nbytes > MAX_ENTRY or cython.cast(uint64_t, len(parcel.structure)) > MAX_STRUCTURE:
        raise InvalidArgumentError(
            f"an entry holds at most {MAX_ENTRY:,} bytes, and {MAX_STRUCTURE:,} outside arrays. Split this one."
        )
    parcel.needs = _manifest_end(parcel)
    parcel.is_quick = True
    for array in parcel.arrays:
        is_array: cython.bint = PyArray_CheckExact(array)
        parcel.needs = _align(parcel.needs) + (
            PyArray_NBYTES(array) if is_array else cython.cast(uint64_t, array.nbytes)
        )
        parcel.is_quick &= is_array and PyArray_IS_C_CONTIGUOUS(array) and parcel.needs <= QUICK
    parcel.is_quick &= parcel.needs <= QUICK
    return parcel


@cython.cfunc
def empty_parcel(index: cython.int) -> Parcel:
    parcel: Parcel = Parcel.__new__(Parcel)
    parcel.index = index
    return parcel


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_bare_array(value: object) -> cython.bint:
    if not PyArray_CheckExact(value):
        return False
    array: ndarray = cython.cast(ndarray, value)
    return (PyArray_TYPE(array) <= NPY_CLONGDOUBLE or PyArray_TYPE(array) == NPY_FLOAT16) and PyArray_ISNOTSWAPPED(
        array
    )


@cython.cfunc
def _manifest_end(parcel: Parcel) -> uint64_t:
    end: uint64_t = cython.sizeof(Node) + cython.sizeof(Manifest) + len(parcel.structure)
    for array in parcel.arrays:
        ndim: cython.Py_ssize_t = PyArray_NDIM(array) if PyArray_CheckExact(array) else len(array.shape)
        end += cython.sizeof(Extent) + ndim * cython.sizeof(npy_intp)
    return end


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _align(offset: uint64_t) -> uint64_t:
    return (offset + 63) // 64 * 64


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _next(extent: cython.pointer[Extent]) -> cython.pointer[Extent]:
    return cython.cast(cython.pointer[Extent], cython.cast(cython.pointer[npy_intp], extent + 1) + extent.ndim)


@cython.cfunc
@cython.inline
def _view(node: cython.p_char, extent: cython.pointer[Extent]) -> ndarray:
    dims = cython.cast(cython.pointer[npy_intp], extent + 1)
    return PyArray_SimpleNewFromData(extent.ndim, dims, extent.type_number, node + extent.offset)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _copy(source: ndarray, node: cython.p_char, extent: cython.pointer[Extent]) -> cython.int:
    if not PyArray_IS_C_CONTIGUOUS(source):
        return PyArray_CopyInto(_view(node, extent), source)
    size: uint64_t = PyArray_NBYTES(source)
    data: cython.p_void = PyArray_DATA(source)
    if size < LONG_COPY:
        memcpy(node + extent.offset, data, size)
    else:
        with cython.nogil:
            memcpy(node + extent.offset, data, size)
    return 0
