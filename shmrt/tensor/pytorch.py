"""Zero-copy conversions between PyTorch's CPU tensors and arrays. PyTorch is imported only when one is needed."""

import copyreg
import io
import pickle
import sys
from functools import cache
from typing import Any

import numpy as np

from shmrt.errors import InvalidTypeError
from shmrt.extras import require
from shmrt.tensor.dtypes import MAX_RANK, Array, DType, as_dtype, is_plain

_SHARED_WITH_NUMPY = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


@cache
def torch() -> Any:
    """The `torch` module."""
    return require("torch", extra="torch")


def is_tensor(value: object) -> bool:
    """Whether `value` is a PyTorch tensor."""
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def is_cpu_tensor(value: Any) -> bool:
    """Subclasses, other devices and exotic tensors are left to PyTorch's own pickling."""
    module = sys.modules.get("torch")
    if module is None or type(value) is not module.Tensor:
        return False
    return value.is_cpu and not (value.is_quantized or value.is_nested or value.is_mkldnn)


class RecordPickler:
    """Pickles each tensor as just its own items. PyTorch's way would hold the whole storage behind every view."""

    _pickler: pickle.Pickler | None = None  # making one takes longer than pickling a small record

    def dumps(self, value: Any) -> bytes:
        if "torch" not in sys.modules:
            return pickle.dumps(value, 5)
        if self._pickler is None:
            self._stream = io.BytesIO()
            self._pickler = pickle.Pickler(self._stream, 5)
            self._pickler.dispatch_table = {**copyreg.dispatch_table, torch().Tensor: _reduce}
        self._stream.seek(0)
        self._pickler.dump(value)
        self._pickler.memo = {}  # `clear_memo` would keep the room of the largest record, and wipe it each time
        self._stream.truncate()
        return self._stream.getvalue()


def _reduce(tensor: Any) -> Any:
    is_bare = is_cpu_tensor(tensor) and tensor.layout is torch().strided and not (tensor.requires_grad or vars(tensor))
    return (from_plain, to_plain(tensor)) if is_bare else tensor.__reduce_ex__(5)


@cache
def dtype_name(spec: Any) -> str:
    """PyTorch's name for a dtype of its own or for any other spelling of one."""
    name = str(spec).removeprefix("torch.")
    if not isinstance(getattr(torch(), name, None), torch().dtype) or not isinstance(spec, str | torch().dtype):
        name = as_dtype(spec).name if as_dtype(spec).isnative else ""
    elif name in ("float", "int"):  # NumPy's meaning, as everywhere else
        name = as_dtype(name).name
    if not isinstance(getattr(torch(), name, None), torch().dtype):
        raise InvalidTypeError(f"PyTorch has no dtype for {spec}.")
    return str(getattr(torch(), name)).removeprefix("torch.")


@cache
def carrier(name: str) -> DType:
    """The plain dtype that holds the bytes of PyTorch's dtype `name`."""
    return np.dtype(name if name in _SHARED_WITH_NUMPY else f"i{getattr(torch(), name).itemsize}")


def to_plain(tensor: Any) -> tuple[Array, str]:
    """A plain array over a dense tensor's memory, and the name of the tensor's dtype."""
    name = dtype_name(tensor.dtype)
    if name not in _SHARED_WITH_NUMPY:
        tensor = tensor.detach().resolve_conj().resolve_neg().view(getattr(torch(), carrier(name).name))
    return tensor.numpy(force=True), name


def from_plain(array: Array, name: str) -> Any:
    """The inverse of `to_plain`. PyTorch has no read-only tensors, so a read-only array is copied."""
    tensor = torch().from_numpy(array if array.flags.writeable else array.copy())
    return tensor if name in _SHARED_WITH_NUMPY else tensor.view(getattr(torch(), name))


def to_array(tensor: Any) -> Array:
    """An array of the same dtype over a dense tensor's memory."""
    array, name = to_plain(tensor)
    return array.view(as_dtype(name))


def from_array(array: Array) -> Any:
    """A tensor of the same dtype over `array`'s memory, or over a copy where PyTorch cannot use that memory."""
    name = dtype_name(array.dtype)
    if min(array.strides, default=0) < 0:
        array = array.copy()
    return from_plain(array if is_plain(array.dtype) else array.view(carrier(name)), name)


def as_array(value: Any) -> Array:
    """`value` as an array, without a copy if it is one or a CPU tensor. Lists keep every character and digit."""
    if is_tensor(value):
        return to_array(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(nulls := getattr(value, "null_count", 0), int) and nulls:  # Arrow would make floats of integers
        raise InvalidTypeError(f"{nulls:,} of the values are null. Fill or drop them.")
    first = value
    for _ in range(MAX_RANK):
        if not (isinstance(first, list | tuple) and first):
            break
        first = first[0]
    try:  # NumPy would pad every string to the longest
        array = np.asarray(value, object if isinstance(first, str | bytes) else None)
    except ValueError as error:
        raise InvalidTypeError(f"the values do not form a rectangular array: {error}") from error
    if array.dtype.kind == "f" and isinstance(first, int | np.integer) and np.abs(array).max() >= 2**53:
        items = np.asarray(value, object)  # NumPy rounds a mix of int64 and uint64 to floats
        if all(isinstance(item, int | np.integer) for item in items.flat):
            return items.astype(np.uint64) if array.min() >= 0 else items
    return np.asarray(value, object) if array.dtype.kind in "US" else array
