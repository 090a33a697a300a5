"""The description that turns raw bytes into a tensor."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import msgpack

from shmrt.errors import CorruptDataError, InvalidArgumentError, InvalidTypeError
from shmrt.tensor.dtypes import DType, Shape, as_dtype, as_shape, spell_dtype


class TensorMetadata:
    """A tensor's shape, size in bytes and dtype. Immutable and hashable.

    `tensor_shape` is None when absent, and a dimension of unknown size is None or -1 (read back as -1).
    `tensor_size_bytes` defaults to what the shape and a fixed-width dtype need, and otherwise to 0.
    `dtype` may be None, as in TensorFlow's message, which does not record it.
    """

    __slots__ = ("_dtype", "_shape", "_size", "_unknown_rank")

    def __init__(
        self,
        tensor_shape: Iterable[int | None] | None = None,
        tensor_size_bytes: int | None = None,
        dtype: Any = None,
        *,
        unknown_rank: bool = False,
    ) -> None:
        self._dtype = None if dtype is None else as_dtype(dtype)
        self._shape = None if tensor_shape is None else _as_partial_shape(tensor_shape)
        self._unknown_rank = bool(unknown_rank)
        if unknown_rank and self._shape is not None:
            raise InvalidArgumentError(f"a tensor of unknown rank cannot have the shape {self._shape}.")
        if tensor_size_bytes is None:
            itemsize = 0 if self._dtype is None or self._dtype.hasobject else self._dtype.itemsize
            tensor_size_bytes = math.prod(self._shape or ()) * itemsize if self.is_fully_defined else 0
        try:
            self._size = operator.index(tensor_size_bytes)
        except TypeError:
            raise InvalidTypeError(f"tensor_size_bytes is an integer, not {tensor_size_bytes!r}.") from None
        if not 0 <= self._size < 2**63:
            raise InvalidArgumentError(f"tensor_size_bytes must be from 0 to 2**63 - 1, not {self._size}.")

    @property
    def tensor_shape(self) -> Shape | None:
        """The sizes, with -1 for an unknown one. None if the shape is absent or its rank is unknown."""
        return self._shape

    @property
    def tensor_size_bytes(self) -> int:
        return self._size

    @property
    def dtype(self) -> DType | None:
        return self._dtype

    @property
    def has_tensor_shape(self) -> bool:
        """Whether a shape is recorded, as in protobuf: true also for a scalar's and for one of unknown rank."""
        return self._shape is not None or self._unknown_rank

    @property
    def unknown_rank(self) -> bool:
        return self._unknown_rank

    @property
    def is_fully_defined(self) -> bool:
        """Whether the rank and every size are known."""
        return self._shape is not None and -1 not in self._shape

    def to_bytes(self) -> bytes:
        """All the fields, as msgpack."""
        dtype = None if self._dtype is None else spell_dtype(self._dtype)
        return msgpack.packb([self._shape, self._size, dtype, self._unknown_rank])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The inverse of `to_bytes`."""
        try:
            shape, size, dtype, unknown_rank = msgpack.unpackb(data)
            return cls(shape, size, dtype, unknown_rank=unknown_rank)
        except (ValueError, TypeError) as error:
            raise CorruptDataError(f"these bytes did not come from TensorMetadata.to_bytes: {error}") from error

    def to_proto(self) -> bytes:
        """TensorFlow's `TensorMetadata` message, serialized. It has no field for the dtype."""
        from shmrt.tensor import protos

        message = protos.shapes.TensorMetadata(tensor_size_bytes=self._size)
        if self.has_tensor_shape:
            protos.write_shape(message.tensor_shape, self._shape)
        return message.SerializeToString()

    @classmethod
    def from_proto(cls, data: bytes, dtype: Any = None) -> Self:
        """The inverse of `to_proto`."""
        from shmrt.tensor import protos

        message = protos.parse(protos.shapes.TensorMetadata, data)
        shape = protos.read_shape(message.tensor_shape) if message.HasField("tensor_shape") else None
        return cls(shape, message.tensor_size_bytes, dtype, unknown_rank=message.tensor_shape.unknown_rank)

    def __eq__(self, other: object) -> bool:
        return self.to_bytes() == other.to_bytes() if isinstance(other, TensorMetadata) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.to_bytes())

    def __repr__(self) -> str:
        dtype = None if self._dtype is None else spell_dtype(self._dtype)
        rank = ", unknown_rank=True" if self._unknown_rank else ""
        return f"TensorMetadata(tensor_shape={self._shape}, tensor_size_bytes={self._size}, dtype={dtype!r}{rank})"


def _as_partial_shape(spec: Iterable[int | None]) -> Shape:
    if not isinstance(spec, Iterable):
        return as_shape(spec)
    sizes = [-1 if size is None else size for size in spec]
    checked = as_shape([1 if size == -1 else size for size in sizes])
    return tuple(-1 if size == -1 else known for size, known in zip(sizes, checked, strict=True))
