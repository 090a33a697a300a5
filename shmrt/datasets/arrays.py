"""Fixed-size LMDB values as a dataset of arrays."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmrt.datasets.base import Indices, View
from shmrt.datasets.positions import Positions
from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.tensor.dtypes import as_dtype

if TYPE_CHECKING:
    from shmrt.datasets.dataset import LMDBDataset

ITERATION_BYTES = 256 * 1024


class LMDBArrays(View):
    """What `LMDBDataset.as_array` returns: one array of `dtype` and `shape` for each record, in the dataset's order.

    It follows its dataset through `refresh` and `close`. Results are writable copies.
    """

    def __init__(self, dataset: "LMDBDataset", dtype: DTypeLike, shape: int | Sequence[int] | None) -> None:
        try:
            given = as_dtype(dtype)
            lengths = () if shape is None else tuple(map(operator.index, np.atleast_1d(shape)))
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"as_array needs a dtype and a shape of integers: {error}") from None
        if given.hasobject or not given.itemsize:
            raise InvalidTypeError(f"as_array needs a dtype of fixed size that holds no objects, not {given}.")
        if min(lengths, default=0) < 0 or len(lengths) > 31:
            raise InvalidArgumentError(f"shape must be at most 31 lengths, none negative; got {shape}.")
        if shape is None:
            first_size = int(dataset.record_sizes([0])[0, 1]) if len(dataset) else 0
            lengths = (max(first_size // given.itemsize, 1),)
        self.dataset = dataset
        self.dtype: np.dtype[Any] = given.base
        self.shape: tuple[int, ...] = lengths + given.shape
        self._size = math.prod(self.shape) * self.dtype.itemsize
        self._positions()

    def _positions(self) -> Positions:
        positions = self.dataset._contents.positions or self.dataset._positions()
        if positions.index.value_size != self._size and positions.count:
            raise self._misfit(positions)
        return positions

    def _misfit(self, positions: Positions) -> InvalidArgumentError:
        for start in range(0, positions.count, 65536):
            sizes = positions.sizes(range(positions.count)[start : start + 65536])[:, 1]
            if (misfits := np.flatnonzero(sizes != self._size)).size:
                break
        position = start + int(misfits[0])
        return InvalidArgumentError(
            f"an array of {self.dtype} with shape {self.shape} takes {self._size:,} bytes, but the value at position "
            f"{position} ({positions.describe(position)}) has {sizes[misfits[0]]:,}. "
            "Check dtype and shape; for values of several sizes or beside metadata records, use LMDBSamples."
        )

    def __len__(self) -> int:
        return self._positions().count

    def __getitem__(self, index: int | slice | Indices) -> Any:
        """One record's array, or a batch for a slice or a sequence of positions."""
        if isinstance(index, slice):
            return self.read_batch(range(len(self))[index])
        if not isinstance(index, (int, np.integer)) and np.ndim(index):
            if isinstance(index, tuple):  # NumPy would read it as one index for each axis
                raise InvalidTypeError("index the records first, as in arrays[i][j], or pass a list for a batch.")
            return self.read_batch(index)
        array = self._positions().gather([index], False, np.empty(self.shape, self.dtype))
        return array if self.shape else array[()]

    def __getitems__(self, indices: Indices) -> list[NDArray[Any]]:
        return list(self.read_batch(indices))

    def read_batch(self, indices: Indices, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The arrays at these positions, stacked in a new array or in `out`, which an error leaves undefined."""
        try:
            shape = (len(indices), *self.shape)
        except TypeError:
            raise InvalidTypeError(f"indices must be a sequence of integers, not {type(indices).__name__}.") from None
        if out is None:
            out = np.empty(shape, self.dtype)
        elif not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != self.dtype:
            given = f"{out.dtype} with shape {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
            raise InvalidArgumentError(f"out must be a NumPy array of {self.dtype} with shape {shape}, not {given}.")
        return self._positions().gather(indices, False, out)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        everything, step = range(len(self)), max(ITERATION_BYTES // max(self._size, 64), 1)
        for start in everything[::step]:
            yield from self.read_batch(everything[start : start + step])

    def close(self) -> None:
        self.dataset.close()

    def __repr__(self) -> str:
        return f"<LMDBArrays of {self.dtype} with shape {self.shape} in {self.dataset!r}>"
