"""Untyped memory together with its metadata."""

import math
import mmap
import sys
from types import TracebackType
from typing import Any, Self

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError, ResourceClosedError
from shmrt.tensor.dtypes import Array, DType, Shape
from shmrt.tensor.metadata import TensorMetadata


class RawTensor:
    """The first `metadata.tensor_size_bytes` bytes of `buffer`, which a `TensorMapper` turns into typed views.

    `buffer` is any contiguous object with the buffer protocol, or a `SharedMemory`. It may be larger than the tensor,
    never smaller. Views keep the memory alive by themselves: after `release`, and after a `SharedMemory` is closed
    and unlinked.
    """

    def __init__(self, buffer: Any, metadata: TensorMetadata) -> None:
        if not isinstance(metadata, TensorMetadata):
            raise InvalidTypeError(f"metadata must be a TensorMetadata, not a {type(metadata).__name__}.")
        if metadata.tensor_shape is None or not metadata.is_fully_defined:
            raise InvalidArgumentError(f"a raw tensor needs a fully known shape, which {metadata} lacks.")
        self.metadata = metadata
        self.shape: Shape = metadata.tensor_shape
        if metadata.dtype is not None:
            self.check_room(metadata.dtype)
        memory = _bytes_of(buffer)
        if len(memory) < metadata.tensor_size_bytes:
            raise InvalidArgumentError(f"a buffer of {len(memory):,} bytes is too small for {metadata}.")
        self._memory: Array | None = memory[: metadata.tensor_size_bytes]

    @property
    def dtype(self) -> DType | None:
        return self.metadata.dtype

    @property
    def nbytes(self) -> int:
        return self.metadata.tensor_size_bytes

    @property
    def released(self) -> bool:
        return self._memory is None

    @property
    def memory(self) -> Array:
        """The tensor's bytes as a uint8 array. Raises `ResourceClosedError` once released."""
        memory = self._memory
        if memory is None:
            raise ResourceClosedError("this raw tensor has been released. Views made before that are still valid.")
        return memory

    def check_room(self, dtype: DType) -> int:
        """The bytes that this shape needs for items of `dtype` (for strings, their offsets). Raises if it has fewer."""
        needed = math.prod(self.shape) * (8 if dtype.hasobject else dtype.itemsize)
        if needed > self.nbytes:
            raise InvalidArgumentError(
                f"tensor_size_bytes is {self.nbytes:,}, but the shape {self.shape} needs at least {needed:,}."
            )
        return needed

    def release(self) -> None:
        """Let go of the buffer. Safe to repeat."""
        self._memory = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<RawTensor {self.metadata}{', released' if self.released else ''}>"


def _bytes_of(buffer: Any) -> Array:
    stock = sys.modules.get("multiprocessing.shared_memory")  # slow to import, and loaded if the caller has one
    if stock and isinstance(buffer, stock.SharedMemory):
        if buffer.buf is None:
            raise ResourceClosedError(f"the SharedMemory {buffer.name!r} is closed.")
        # A view of its own mapping would make its close() raise BufferError, so map the segment a second time.
        buffer = mmap.mmap(buffer._fd, buffer.size)
    try:
        if isinstance(buffer, np.ndarray):  # the buffer protocol cannot describe bfloat16 or datetimes
            if not buffer.flags.c_contiguous:
                raise ValueError("it is not C-contiguous")
            return np.asarray(buffer).reshape(-1).view(np.uint8)
        return np.frombuffer(memoryview(buffer), np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InvalidTypeError(f"a {type(buffer).__name__} cannot be a raw tensor's buffer: {error}") from error
