"""A zero-copy view of variable-length strings."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from shmrt.tensor.dtypes import STRING, Array, DType, Shape
from shmrt.tensor.records import Records


class StringTensor:
    """A read-only tensor of `str` or `bytes` that lies in a buffer; an item is decoded when it is asked for.

    Made by a string mapper's `map_dense`. Indexing follows NumPy, and gives an item or an array of objects.
    """

    def __init__(self, ends: Array, data: Array, shape: Shape, dtype: DType = STRING) -> None:
        self.ends, self.data, self.shape, self.dtype = ends, data, tuple(shape), dtype
        self._records = Records(ends, data)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.ends.nbytes + self.data.nbytes

    def numpy(self) -> Array:
        """Every item, copied into an array."""
        return self._as_array(self._records.span(0, self.size), self.shape)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("strings cannot become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and self.ndim == 1:
            return self._records.get(index)
        # Indexing each axis's coordinates costs as much as the selection, not as much as the tensor.
        positions, step = np.zeros((), np.intp), 1
        try:
            for axis in reversed(range(self.ndim)):
                along = np.arange(self.shape[axis]).reshape(-1, *[1] * (self.ndim - axis - 1))
                positions = positions + np.broadcast_to(along, self.shape)[index] * step
                step *= self.shape[axis]
            if not self.shape:
                positions = positions[index]
        except IndexError as error:
            raise OutOfRangeError(str(error)) from None
        if np.ndim(positions) == 0:
            return self._records.get(positions)
        return self._as_array(self._records.take(positions.ravel().tolist()), positions.shape)

    def _as_array(self, items: list[Any], shape: Shape) -> Array:
        array = np.empty(len(items), self.dtype)
        array[:] = items
        return array.reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return StringTensor, (self.ends, self.data, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"<StringTensor shape={self.shape}>"
