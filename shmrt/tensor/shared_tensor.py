"""A named array. The resource's body is the array itself, row-major; shmrt does not order accesses to it."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.memory.names import IfExists, Naming
from shmrt.memory.resource import Resource
from shmrt.tensor import pytorch
from shmrt.tensor.blank import Blank
from shmrt.tensor.dtypes import Array, DType, Shape, as_dtype, spell_dtype
from shmrt.tensor.mapper import TensorMapper
from shmrt.tensor.metadata import TensorMetadata
from shmrt.tensor.raw import RawTensor


class SharedTensor(Resource):
    """An array of any fixed-width dtype that every process reads and writes in place.

    It starts as zeros, or as `data`: an array that broadcasts to `shape`, or a function that returns one. Only the
    creator uses `data`, and nobody can attach until it is in. Its arrays outlive `close` and `unlink`.
    """

    kind = "SharedTensor"

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        shared_name: str | None = None,
        container: str = "",
        name: str | None = None,
        use_node_name_sharing: bool = False,
        temporary: bool = False,
        if_exists: IfExists = "attach",
        *,
        data: Any | Callable[[], Any] = None,
        readonly: bool = False,
    ) -> None:
        if as_dtype(dtype).hasobject:
            raise InvalidTypeError(
                "a SharedTensor holds items of fixed width. Use a SharedList for strings or objects."
            )
        wanted = Blank(shape, dtype)

        def fill() -> None:
            values = TensorMapper.for_dtype(self.dtype).convert(data() if callable(data) else data)
            try:
                self.numpy()[...] = values
            except ValueError:
                raise InvalidArgumentError(
                    f"data of shape {values.shape} does not fit the shape {self.shape}."
                ) from None

        self._open(
            Naming(shared_name, container, name, use_node_name_sharing, temporary, if_exists),
            {"shape": wanted.shape, "dtype": spell_dtype(wanted.dtype)},
            size=wanted.nbytes,
            build=None if data is None else fill,
            readonly=readonly,
        )
        self._bind()  # a creator's handle turns read-only only once its data is in

    @classmethod
    def from_array(cls, array: Any, shared_name: str | None = None, **naming: Any) -> Self:
        """A shared copy of an array or a PyTorch tensor; or the tensor that has this name already."""
        array = pytorch.as_array(array)
        return cls(array.shape, array.dtype, shared_name, data=array, **naming)

    def _bind(self) -> None:
        self.shape: Shape = tuple(self._spec["shape"])
        self.dtype: DType = as_dtype(self._spec["dtype"])
        self._array = self._map()

    def _unbind(self) -> None:
        self._array = np.empty(0)

    def _stats(self) -> dict[str, Any]:
        return {**self._spec, "entries": self.size, "nbytes": self.nbytes}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def metadata(self) -> TensorMetadata:
        return TensorMetadata(self.shape, self.nbytes, self.dtype)

    def numpy(self) -> Array:
        """The tensor as an array, without a copy; read-only if this handle is."""
        array = self._array
        self._check()
        return array.view()

    def _map(self) -> Array:
        attachment = self._segment.attachment
        memory = memoryview(attachment.mapping)[attachment.body_offset :]
        # Over a read-only buffer, nobody can turn the array's writeable flag back on.
        return np.frombuffer(memory.toreadonly() if self._readonly else memory, self.dtype, self.size).reshape(
            self.shape
        )

    def torch(self) -> Any:
        """The tensor as a PyTorch tensor, without a copy. PyTorch's tensors are writable, so this handle must be."""
        self._check_writable()
        return pytorch.from_array(self.numpy())

    def raw(self) -> RawTensor:
        return RawTensor(self.numpy(), self.metadata)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=True) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        if not options.get("copy"):
            self._check_writable()  # PyTorch ignores the protocol's read-only flag
        exporter = self.torch() if self.dtype.type.__module__ == "ml_dtypes" else self.numpy()  # NumPy cannot, there
        return exporter.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    def __len__(self) -> int:
        return len(self.numpy())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.numpy())

    def __getitem__(self, index: Any) -> Any:
        return self.numpy()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check_writable()
        self.numpy()[index] = value
