"""How the codec takes apart, and puts together again, every value that its compiled walk does not know.

`split(value)` gives `(kind, details, *parts)`. `kind` indexes `JOINS`, `details` is plain msgpack, and the parts are
simpler values, which the codec encodes in turn. `JOINS[kind](details, *parts)` gives the value back.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.tensor import pytorch, records
from shmrt.tensor.blank import Blank
from shmrt.tensor.dtypes import Array, as_dtype, is_plain, spell_dtype
from shmrt.tensor.mapper import FixedWidthMapper, TensorMapper
from shmrt.tensor.ragged import RaggedTensor
from shmrt.tensor.sparse import SparseTensor

Split = tuple[Any, ...]

MAPPED, OBJECTS, SPARSE, RAGGED, TORCH, TORCH_COO, TORCH_COMPRESSED, NAMED, ORDERED, BYTEARRAY, PICKLED = range(11)

_PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError, RecursionError)


def split(value: Any) -> Split:
    splitter = _SPLITS.get(type(value))
    if splitter is not None:
        return splitter(value) or _split_pickle(value)
    if isinstance(value, Blank):
        return _split_blank(value)
    if pytorch.is_cpu_tensor(value):
        return _split_tensor(value)
    if isinstance(value, tuple) and _is_bare_namedtuple(value):
        return NAMED, _pickled_class(type(value)), *value
    return _split_pickle(value)


def _mapper_of(array: Array) -> TensorMapper | None:
    try:
        return TensorMapper.for_dtype(array.dtype)
    except InvalidTypeError:
        return None


def _split_array(array: Array) -> Split | None:
    mapper = _mapper_of(array)
    if mapper is None:
        return None
    if array.dtype.kind == "O" and not records.all_strings(items := array.ravel().tolist()):
        return OBJECTS, (spell_dtype(array.dtype), array.shape), items
    return MAPPED, (mapper.spelling, array.shape), *mapper.split(array)


def _join_mapped(details: Any, *parts: Array) -> Array:
    return TensorMapper.for_dtype(details[0]).join(list(parts), details[1])


def _join_objects(details: Any, items: list[Any]) -> Array:
    return np.fromiter(items, as_dtype(details[0]), len(items)).reshape(details[1])


def _split_blank(blank: Blank) -> Split:
    if blank.torch_dtype is not None:
        return TORCH, (blank.torch_dtype, False), Blank(blank.shape, blank.dtype)
    mapper = FixedWidthMapper(blank.dtype)
    return MAPPED, (mapper.spelling, blank.shape), Blank(blank.shape, mapper.carrier)


def is_plain_blank(blank: Blank) -> bool:
    return blank.torch_dtype is None and is_plain(blank.dtype)


def _split_tensor(tensor: Any) -> Split:
    torch, layout = pytorch.torch(), tensor.layout
    if layout is torch.strided:
        array, name = pytorch.to_plain(tensor)
        return TORCH, (name, tensor.requires_grad), array
    details, tensor = (tuple(tensor.shape), tensor.requires_grad), tensor.detach()
    if layout is torch.sparse_coo:
        return TORCH_COO, (*details, tensor.is_coalesced()), tensor._indices(), tensor._values()
    by_row = layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (tensor.crow_indices(), tensor.col_indices()) if by_row else (tensor.ccol_indices(), tensor.row_indices())
    return TORCH_COMPRESSED, (*details, str(layout).removeprefix("torch.")), *indices, tensor.values()


def _join_tensor(details: Any, array: Array) -> Any:
    tensor = pytorch.from_plain(array, details[0])
    return tensor.requires_grad_() if details[1] else tensor


def _join_coo(details: Any, *parts: Any) -> Any:
    shape, requires_grad, coalesced = details
    return pytorch.torch().sparse_coo_tensor(
        *parts, shape, requires_grad=requires_grad, is_coalesced=coalesced, check_invariants=False
    )


def _join_compressed(details: Any, *parts: Any) -> Any:
    torch, (shape, requires_grad, layout) = pytorch.torch(), details
    return torch.sparse_compressed_tensor(
        *parts, shape, layout=getattr(torch, layout), requires_grad=requires_grad, check_invariants=False
    )


def _is_bare_namedtuple(value: Any) -> bool:
    """Whether its importable class and its items are all there is to `value`."""
    cls: Any = type(value)
    return hasattr(cls, "_fields") and not getattr(value, "__dict__", None) and bool(_pickled_class(cls))


@lru_cache(maxsize=256)
def _pickled_class(cls: type) -> bytes:
    try:
        return pickle.dumps(cls)
    except _PICKLING_ERRORS:
        return b""


def _leaf(position: int) -> Any:
    """Stands in a pickle for a lookup among the arrays that travel beside it; see `_Unpickler`."""
    raise NotImplementedError


class _Pickler(pickle.Pickler):
    """Sets aside the arrays and tensors inside an object, whatever their strides, so that no pickle holds them."""

    leaves: list[Any]

    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        if isinstance(value, Blank) or pytorch.is_cpu_tensor(value) or (cls is np.ndarray and _is_fixed_width(value)):
            self.leaves.append(value)
            return _leaf, (len(self.leaves) - 1,)
        if issubclass(cls, np.ndarray) and cls is not np.ndarray and _is_fixed_width(value):
            if cls is np.ma.MaskedArray:
                return _masked, (value.data, np.ma.getmask(value), value.fill_value)
            if all(getattr(cls, hook) is getattr(np.ndarray, hook) for hook in ("__reduce__", "__reduce_ex__")):
                return np.ndarray.view, (np.asarray(value), cls)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    leaves: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.leaves.__getitem__ if (module, name) == (__name__, "_leaf") else super().find_class(module, name)


def _is_fixed_width(array: Array) -> bool:
    return isinstance(_mapper_of(array), FixedWidthMapper)


def _masked(data: Array, mask: Any, fill_value: Any) -> Any:
    return np.ma.MaskedArray(data, mask if isinstance(mask, np.ndarray) else np.ma.nomask, fill_value=fill_value)


def _split_pickle(value: Any) -> Split:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(stream, protocol=5, buffer_callback=buffers.append)
    pickler.leaves = []
    try:
        pickler.dump(value)
    except _PICKLING_ERRORS as error:
        raise InvalidTypeError(
            f"a {type(value).__name__} cannot be passed to another process, since pickling it failed: {error}"
        ) from error
    return PICKLED, None, stream.getvalue(), pickler.leaves, [np.frombuffer(part.raw(), np.uint8) for part in buffers]


def _join_pickle(_: None, pickled: bytes, leaves: list[Any], buffers: list[Array]) -> Any:
    if not leaves:
        return pickle.loads(pickled, buffers=buffers)
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers)
    unpickler.leaves = leaves
    return unpickler.load()


def _refuse_pickle(*_: object) -> None:
    raise InvalidArgumentError(
        "a value holds a pickle, and loading it can run any code. Pass allow_pickle=True if you trust its source."
    )


_SPLITS: dict[type, Callable[[Any], Split | None]] = {
    np.ndarray: _split_array,
    SparseTensor: lambda sparse: (SPARSE, None, sparse.indices, sparse.values, sparse.dense_shape),
    RaggedTensor: lambda ragged: (RAGGED, None, ragged.values, ragged.row_splits),
    OrderedDict: lambda mapping: None if vars(mapping) else (ORDERED, None, dict(mapping)),
    bytearray: lambda data: (BYTEARRAY, None, np.frombuffer(data, np.uint8)),
}

JOINS: dict[int, Callable[..., Any]] = {
    MAPPED: _join_mapped,
    OBJECTS: _join_objects,
    SPARSE: lambda _, *parts: SparseTensor.unchecked(*parts),
    RAGGED: lambda _, *parts: RaggedTensor.unchecked(*parts),
    TORCH: _join_tensor,
    TORCH_COO: _join_coo,
    TORCH_COMPRESSED: _join_compressed,
    NAMED: lambda cls, *items: tuple.__new__(pickle.loads(cls), items),
    ORDERED: lambda _, mapping: OrderedDict(mapping),
    BYTEARRAY: lambda _, array: bytearray(array.data),
    PICKLED: _join_pickle,
}
JOINS_WITHOUT_PICKLE = JOINS | {NAMED: _refuse_pickle, PICKLED: _refuse_pickle}
