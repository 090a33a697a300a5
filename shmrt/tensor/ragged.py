"""Tensors whose rows differ in length."""

import operator
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError, ShmrtError
from shmrt.tensor.dtypes import Array, DType
from shmrt.tensor.mapper import TensorMapper
from shmrt.tensor.pytorch import as_array, is_tensor
from shmrt.tensor.sparse import as_integers, filled


class RaggedTensor:
    """Row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    `values` is an array, or a `RaggedTensor` for a further ragged dimension. `row_splits` starts at 0, never
    decreases and ends at `len(values)`. Arrays are kept without a copy; the splits stay int32 if they are.
    """

    __slots__ = ("row_splits", "values")
    values: "Array | RaggedTensor"
    row_splits: Array

    def __init__(self, values: Any, row_splits: Any) -> None:
        values = values if isinstance(values, RaggedTensor) else as_array(values)
        splits = as_array(row_splits)
        splits = splits if splits.dtype == np.int32 else as_integers(splits, "row_splits")
        if values.ndim == 0:
            raise InvalidArgumentError("the values of a ragged tensor need at least one dimension.")
        if splits.ndim != 1 or not len(splits):
            raise InvalidArgumentError(f"row_splits must be a vector that is not empty, not of shape {splits.shape}.")
        if splits[0] != 0 or splits[-1] != len(values):
            raise InvalidArgumentError(
                f"row_splits must run from 0 to the number of values, {len(values)}, "
                f"not from {splits[0]} to {splits[-1]}."
            )
        decreases = splits[1:] < splits[:-1]
        if decreases.any():
            raise InvalidArgumentError(f"row_splits decreases at position {decreases.argmax() + 1}.")
        self.values, self.row_splits = values, splits

    @classmethod
    def unchecked(cls, values: "Array | RaggedTensor", row_splits: Array) -> Self:
        """Wrap the parts of a tensor that was checked before."""
        self = cls.__new__(cls)
        self.values, self.row_splits = values, row_splits
        return self

    @classmethod
    def from_rows(cls, rows: Iterable[Any], dtype: Any = None) -> Self:
        """Stack `rows`: arrays that differ only in length, ragged tensors, or lists. Each level of lists is ragged."""
        rows = rows.to_pylist() if hasattr(rows, "to_pylist") else rows  # Arrow's items are scalars of its own
        rows = [as_array(row) if is_tensor(row) else row for row in rows]
        try:
            splits = np.cumsum([0, *map(len, rows)], dtype=np.int64)
            if any(isinstance(row, str | bytes) for row in rows):
                raise TypeError("a string is a value, not a row")
            if rows and any(all(isinstance(row, kind) for row in rows) for kind in (np.ndarray, RaggedTensor)):
                return cls(_concatenate(rows, dtype), splits)
            items = list(chain.from_iterable(rows))
            if items and isinstance(items[0], list | tuple):
                return cls(cls.from_rows(items, dtype), splits)
            return cls(_converted(items, dtype), splits)
        except ShmrtError:
            raise
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"the rows must be sequences that differ only in length: {error}") from error

    @property
    def flat_values(self) -> Array:
        """The innermost values."""
        return self.values.flat_values if isinstance(self.values, RaggedTensor) else self.values

    @property
    def nested_row_splits(self) -> tuple[Array, ...]:
        """The splits of every ragged dimension, outermost first."""
        return (self.row_splits, *(self.values.nested_row_splits if isinstance(self.values, RaggedTensor) else ()))

    @property
    def ragged_rank(self) -> int:
        return len(self.nested_row_splits)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes, with None for each ragged dimension."""
        return (len(self), None, *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        return self.values.ndim + 1

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.row_splits.nbytes

    def row_lengths(self) -> Array:
        return np.diff(self.row_splits)

    def tolist(self) -> list[Any]:
        items = self.values.tolist()
        return [items[start:stop] for start, stop in pairwise(self.row_splits.tolist())]

    def to_dense(self, default_value: Any = None) -> Array:
        """A new array, with each row padded to the longest with `default_value` (zero, or the empty string)."""
        values = self.values.to_dense(default_value) if isinstance(self.values, RaggedTensor) else self.values
        lengths = self.row_lengths()
        dense = filled((len(self), lengths.max(initial=0), *values.shape[1:]), self.flat_values, default_value)
        dense[np.arange(dense.shape[1]) < lengths[:, np.newaxis]] = values
        return dense

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.row_splits.tolist()))

    def __getitem__(self, index: int | slice) -> Any:
        """One row, or a ragged tensor of consecutive rows. The values are not copied."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise InvalidArgumentError("a ragged tensor can be sliced only with a step of 1.")
            splits = self.row_splits[start : max(start, stop) + 1]
            return RaggedTensor.unchecked(self.values[splits[0] : splits[-1]], splits - splits[0])
        try:
            row = operator.index(index)
        except TypeError:
            raise InvalidTypeError(f"a ragged tensor takes one row or a slice of rows, not {index!r}.") from None
        if not -len(self) <= row < len(self):
            raise OutOfRangeError(f"row {row} is out of range for {len(self):,} rows.")
        row %= len(self)
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RaggedTensor):
            return NotImplemented
        mine, theirs = (*self.nested_row_splits, self.flat_values), (*other.nested_row_splits, other.flat_values)
        return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))

    def __repr__(self) -> str:
        return f"<RaggedTensor shape={self.shape} dtype={self.dtype} with {len(self.flat_values):,} values>"


def _converted(values: Any, dtype: Any) -> Array:
    return as_array(values) if dtype is None else TensorMapper.for_dtype(dtype).convert(values)


def _concatenate(parts: list[Any], dtype: Any) -> Any:
    """The rows of all the `parts`, which are arrays or ragged tensors of one rank."""
    if not any(isinstance(part, RaggedTensor) for part in parts):
        # An empty row has no say in the dtype: `np.array([])` would turn integers into floats.
        parts = [part for part in parts if len(part)] or parts
        joined = np.concatenate(parts)
        if joined.dtype.kind == "f" and all(part.dtype.kind in "iu" for part in parts):  # signed beside uint64
            joined = np.concatenate(parts, dtype=object).tolist()
        return _converted(joined, dtype)
    if not all(isinstance(part, RaggedTensor) for part in parts):
        raise ValueError("their ragged ranks differ")
    splits = np.cumsum(np.concatenate([[0], *(part.row_lengths() for part in parts)]), dtype=np.int64)
    return RaggedTensor.unchecked(_concatenate([part.values for part in parts], dtype), splits)
