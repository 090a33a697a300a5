"""Sparse tensors in coordinate form."""

from bisect import bisect_left
from contextlib import suppress
from typing import Any, Self

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from shmrt.extras import require
from shmrt.tensor import pytorch
from shmrt.tensor.dtypes import Array, DType, Shape, item_type
from shmrt.tensor.pytorch import as_array


class SparseTensor:
    """`values [N]` at the cells `indices [N, rank]` of a tensor of `dense_shape [rank]`; other cells are zero.

    The indices must be in bounds, without repeats, and in row-major order (`reorder=True` sorts them).
    Arrays of int64 and `values` are kept without a copy.
    """

    __slots__ = ("dense_shape", "indices", "values")
    indices: Array
    values: Array
    dense_shape: Array

    def __init__(self, indices: Any, values: Any, dense_shape: Any, *, reorder: bool = False) -> None:
        indices, dense_shape = as_integers(indices, "indices"), as_integers(dense_shape, "dense_shape")
        values = as_array(values)
        if dense_shape.ndim != 1 or values.ndim != 1:
            raise InvalidArgumentError(
                f"values and dense_shape must be vectors, not of shapes {values.shape} and {dense_shape.shape}."
            )
        if indices.shape == (0,):
            indices = indices.reshape(0, len(dense_shape))
        if indices.shape != (len(values), len(dense_shape)):
            raise InvalidArgumentError(
                f"{len(values)} values of a tensor of rank {len(dense_shape)} need indices of shape "
                f"{(len(values), len(dense_shape))}, not {indices.shape}."
            )
        if min(dense_shape.tolist(), default=0) < 0:
            raise InvalidArgumentError(f"dense_shape {dense_shape.tolist()} has a negative size.")
        outside = indices.view(np.uint64) >= dense_shape.view(np.uint64)  # a negative index wraps around
        if outside.any():
            row = outside.any(axis=1).argmax()
            raise InvalidArgumentError(f"index {indices[row].tolist()} lies outside the shape {dense_shape.tolist()}.")
        row = _first_disorder(indices)
        if row and reorder and len(dense_shape):
            order = np.lexsort(indices.T[::-1])
            indices, values = indices[order], values[order]
            row = _first_disorder(indices)
        if row:
            before, after = indices[row - 1].tolist(), indices[row].tolist()
            if before == after:
                raise InvalidArgumentError(f"index {after} is repeated.")
            raise InvalidArgumentError(f"index {after} follows {before}: sort the indices, or pass reorder=True.")
        self.indices, self.values, self.dense_shape = indices, values, dense_shape

    @classmethod
    def unchecked(cls, indices: Array, values: Array, dense_shape: Array) -> Self:
        """Wrap the parts of a tensor that was checked before."""
        self = cls.__new__(cls)
        self.indices, self.values, self.dense_shape = indices, values, dense_shape
        return self

    @property
    def shape(self) -> Shape:
        return tuple(self.dense_shape.tolist())

    @property
    def ndim(self) -> int:
        return len(self.dense_shape)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The sum of the parts."""
        return self.indices.nbytes + self.values.nbytes + self.dense_shape.nbytes

    @classmethod
    def from_dense(cls, dense: Any) -> Self:
        """The cells of `dense` that are not zero, false or empty."""
        dense = as_array(dense)
        present = dense.astype(bool) if dense.dtype.kind not in "US" else dense != dense.dtype.type()
        return cls.unchecked(np.argwhere(present), dense[present], np.array(dense.shape, np.int64))

    def to_dense(self, default_value: Any = None) -> Array:
        """A new array, with `default_value` (zero, or the empty string) in the absent cells."""
        dense = filled(self.shape, self.values, default_value)
        dense[np.newaxis][(np.zeros(len(self.values), np.intp), *self.indices.T)] = self.values  # rank 0 too
        return dense

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """A copy of a SciPy sparse array or matrix of any format. Repeated cells are added up."""
        coo = matrix.tocoo(copy=True)
        coo.sum_duplicates()
        return cls(np.stack(coo.coords, axis=1), coo.data, coo.shape, reorder=True)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.coo_array`."""
        sparse = require("scipy.sparse", extra="scipy")
        try:
            return sparse.coo_array((self.values, tuple(self.indices.T)), shape=self.shape)
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"SciPy cannot hold {self!r}: {error}") from error

    @classmethod
    def from_torch(cls, tensor: Any) -> Self:
        """A PyTorch tensor of any layout. Repeated cells are added up; dense dimensions become sparse ones."""
        coo = tensor.detach().cpu().to_sparse_coo().coalesce()
        indices, values = as_array(coo.indices()).T, as_array(coo.values())
        if values.ndim > 1:
            inner = np.indices(values.shape[1:]).reshape(values.ndim - 1, -1).T
            indices = np.hstack([np.repeat(indices, len(inner), axis=0), np.tile(inner, (len(indices), 1))])
        return cls(indices, values.reshape(-1), tuple(coo.shape))

    def to_torch(self) -> Any:
        """A coalesced PyTorch COO tensor."""
        indices, values = pytorch.from_array(np.ascontiguousarray(self.indices.T)), pytorch.from_array(self.values)
        return pytorch.torch().sparse_coo_tensor(indices, values, self.shape, is_coalesced=True, check_invariants=False)

    def __getitem__(self, cell: Any) -> Any:
        """The value of one cell, found by binary search."""
        cell = np.atleast_1d(as_integers(cell, "a cell"))
        if cell.shape != self.dense_shape.shape or ((cell < -self.dense_shape) | (cell >= self.dense_shape)).any():
            raise OutOfRangeError(f"{cell.tolist()} is not a cell of a tensor of shape {self.shape}.")
        wanted = (cell % self.dense_shape).tolist()
        row = bisect_left(self.indices, wanted, key=np.ndarray.tolist)
        if row < len(self.values) and self.indices[row].tolist() == wanted:
            return self.values[row]
        return filled((), self.values)[()]

    __iter__ = None  # or Python would iterate through __getitem__, and find nothing

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("a sparse tensor cannot become a NumPy array without a copy.")
        return np.asarray(self.to_dense(), dtype)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparseTensor):
            return NotImplemented
        return all(np.array_equal(getattr(self, part), getattr(other, part)) for part in SparseTensor.__slots__)

    def __repr__(self) -> str:
        return f"<SparseTensor shape={self.shape} dtype={self.dtype} with {len(self.values):,} values>"


def filled(shape: Shape, like: Array, value: Any = None) -> Array:
    """An array with the dtype of `like`, full of `value`, or else of zero or the kind of empty string that fits."""
    array = np.zeros(shape, like.dtype)
    if value is None and like.dtype.kind == "O":
        value = type(like.flat[0])() if like.size else (item_type(like.dtype) or bytes)()
    if value is not None:
        array.fill(_exact(value, like.dtype))  # np.full would strip a string's trailing NULs
    return array


def _exact(value: Any, dtype: DType) -> Any:
    """`value`, unless an integer or fixed-width string of `dtype` would wrap, truncate or cut it."""
    if dtype.kind not in "biuSU":
        return value
    with suppress(TypeError, ValueError, OverflowError), np.errstate(invalid="ignore"):
        if np.array_equal(np.asarray(value).astype(dtype), value):
            return value
    raise InvalidTypeError(f"the default value {value!r} cannot be stored as {dtype}.")


def as_integers(values: Any, what: str) -> Array:
    """`values` as int64, without a copy if they are."""
    array = as_array(values)
    if array.size and (array.dtype.kind not in "iu" or (array.dtype.kind == "u" and array.max() >= 2**63)):
        raise InvalidTypeError(f"{what} must hold integers that fit int64, not {array.dtype}.")
    return array.astype(np.int64, copy=False)


def _first_disorder(indices: Array) -> int:
    """The first row that does not come after the one before it, or 0."""
    if len(indices) < 2:
        return 0
    increases = np.zeros(len(indices) - 1, bool)
    for column in indices.T[::-1]:
        increases = (column[1:] > column[:-1]) | (increases & (column[1:] == column[:-1]))
    return 0 if increases.all() else int(increases.argmin()) + 1
