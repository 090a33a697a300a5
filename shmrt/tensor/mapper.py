"""One mapper for each dtype: it lays a tensor out as bytes that any process can read, and views such bytes."""

from abc import ABC, abstractmethod
from functools import lru_cache
from numbers import Number
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.tensor import records
from shmrt.tensor.dtypes import (
    Array,
    DType,
    Shape,
    as_dtype,
    changed_by_cast,
    is_plain,
    item_type,
    kind_of,
    spell_dtype,
)
from shmrt.tensor.metadata import TensorMetadata
from shmrt.tensor.pytorch import as_array
from shmrt.tensor.raw import RawTensor
from shmrt.tensor.sparse import SparseTensor
from shmrt.tensor.strings import StringTensor


class TensorMapper(ABC):
    """Typed views of raw tensors. Get one with `TensorMapper.for_dtype`."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.spelling = spell_dtype(dtype)

    @staticmethod
    def for_dtype(dtype: Any) -> "TensorMapper":
        """The mapper of any fixed-width dtype (bfloat16, datetimes and records too), of "string" or of `bytes`."""
        dtype = dtype if isinstance(dtype, np.dtype) else as_dtype(dtype)
        return _mapper(dtype, item_type(dtype), dtype.isalignedstruct)

    def map_dense(self, raw: RawTensor) -> Any:
        """A row-major view of `raw` that keeps its memory alive: an array, or for strings a `StringTensor`.

        An array is writable if the buffer is.
        """
        memory = self._memory_of(raw)
        return self._view(memory, raw.shape, raw.check_room(self.dtype))

    def map_sparse(self, indices: Any, values: Any, dense_shape: Any) -> SparseTensor:
        """Join int64 `indices [N, rank]`, `values [N]` and int64 `dense_shape [rank]`, each a raw tensor or an array.

        Nothing is copied, except that string values are decoded.
        """
        int64 = TensorMapper.for_dtype(np.int64)
        return SparseTensor(int64._dense(indices), np.asarray(self._dense(values)), int64._dense(dense_shape))

    def native_handle(self, raw: RawTensor) -> memoryview:
        """The bytes under `raw`. Raises `ResourceClosedError` once it has been released."""
        return self._memory_of(raw).data

    def to_raw(self, tensor: Any, buffer: Any = None) -> RawTensor:
        """Copy `tensor` to the start of `buffer` (by default a new one). Its `metadata` lets others map the copy."""
        array = self.convert(tensor)
        parts = self.split(array)
        metadata = TensorMetadata(array.shape, sum(part.nbytes for part in parts), self.dtype)
        raw = RawTensor(np.empty(metadata.tensor_size_bytes, np.uint8) if buffer is None else buffer, metadata)
        if not raw.memory.flags.writeable:
            raise InvalidArgumentError("the buffer is read-only.")
        offset = 0
        for part in parts:
            raw.memory[offset : offset + part.nbytes].view(part.dtype).reshape(part.shape)[...] = part
            offset += part.nbytes
        return raw

    @abstractmethod
    def convert(self, tensor: Any) -> Array:
        """`tensor` as an array of this dtype. Floats are rounded to the nearest; any other change of value raises."""

    @abstractmethod
    def split(self, array: Array) -> list[Array]:
        """Arrays of plain numbers that hold `array`, in their order in a raw tensor; views where that is possible."""

    @abstractmethod
    def join(self, parts: list[Array], shape: Shape) -> Array:
        """The inverse of `split`, given C-contiguous parts."""

    @abstractmethod
    def _view(self, memory: Array, shape: Shape, fixed_bytes: int) -> Any: ...

    def _memory_of(self, raw: RawTensor) -> Array:
        if not isinstance(raw, RawTensor):
            raise InvalidTypeError(f"expected a RawTensor, not a {type(raw).__name__}.")
        if raw.dtype is not None and raw.dtype != self.dtype:
            raise InvalidTypeError(f"the mapper of {self.spelling} cannot map a tensor of {spell_dtype(raw.dtype)}.")
        return raw.memory

    def _dense(self, tensor: Any) -> Any:
        return self.map_dense(tensor) if isinstance(tensor, RawTensor) else self.convert(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorMapper.for_dtype, (self.spelling,)

    def __repr__(self) -> str:
        return f"TensorMapper.for_dtype({self.spelling!r})"


class FixedWidthMapper(TensorMapper):
    """Items lie end to end. `carrier` is a plain dtype of the same width, which carries the bytes of any other."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        if is_plain(dtype):
            self.carrier = dtype
        elif dtype.itemsize in (1, 2, 4, 8):
            self.carrier = np.dtype(f"u{dtype.itemsize}")
        else:
            self.carrier = np.dtype((np.uint8, (dtype.itemsize,)))

    def split(self, array: Array) -> list[Array]:
        return [array.view(self.carrier)]

    def join(self, parts: list[Array], shape: Shape) -> Array:
        return parts[0].view(self.dtype).reshape(shape)

    def _view(self, memory: Array, shape: Shape, fixed_bytes: int) -> Array:
        return self.join([memory[:fixed_bytes]], shape)

    def convert(self, tensor: Any) -> Array:
        try:
            given = as_array(tensor)
            if given.dtype == self.dtype:
                return given
            if given.dtype.kind == "c" and self.dtype.kind != "c":
                raise ValueError("they are complex")
            if given.dtype.kind in "OSUT" and self.dtype.kind in "biufc" and not all(map(_is_number, given.flat)):
                raise ValueError("they are not all numbers")
            with np.errstate(invalid="ignore", over="raise"):
                array = np.asarray(tensor if isinstance(tensor, list | tuple) else given, self.dtype)
            _require_unchanged(given, array)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise InvalidTypeError(f"the values cannot be stored as {self.spelling}: {error}") from error
        return array


def _require_unchanged(given: Array, array: Array) -> None:
    """But for the rounding of floats."""
    if given.dtype.names and array.dtype.names:  # NumPy matches fields by position
        for theirs, ours in zip(given.dtype.names, array.dtype.names, strict=True):
            _require_unchanged(given[theirs], array[ours])
    elif given.size and kind_of(array.dtype) in "biuSU" and not np.array_equal(given, array):
        raise ValueError("some would change")
    elif given.dtype.kind in "iu" and kind_of(array.dtype) in "fc" and changed_by_cast(given, array).any():
        raise ValueError("some integers would be rounded")
    elif given.dtype.kind == array.dtype.kind in "mM" and not np.array_equal(given, array, equal_nan=True):
        raise ValueError("its unit is too coarse or too fine for some")


def _is_number(item: object) -> bool:
    return isinstance(item, Number)


class StringMapper(TensorMapper):
    """Items are `str` or `bytes` of any length, and each comes back as what it was. See `records` for the layout."""

    def split(self, array: Array) -> list[Array]:
        return list(records.pack(array.ravel().tolist()))

    def join(self, parts: list[Array], shape: Shape) -> Array:
        return StringTensor(parts[0], parts[1], shape, self.dtype).numpy()

    def _view(self, memory: Array, shape: Shape, fixed_bytes: int) -> StringTensor:
        return StringTensor(memory[:fixed_bytes], memory[fixed_bytes:], shape, self.dtype)

    def convert(self, tensor: Any) -> Array:
        array = np.asarray(tensor, object)
        if not records.all_strings(array.ravel().tolist()):
            raise InvalidTypeError("a string tensor must be rectangular and hold only str and bytes.")
        return array


@lru_cache(maxsize=256)
def _mapper(dtype: DType, *distinctions: object) -> TensorMapper:
    """`distinctions` keep apart the dtypes that NumPy calls equal."""
    if dtype.kind in "OT":
        return StringMapper(dtype)
    if dtype.hasobject or dtype.itemsize == 0 or dtype.subdtype is not None:
        raise InvalidTypeError(f"the dtype {dtype} has no layout in raw memory.")
    return FixedWidthMapper(dtype)
