"""An element's spec: a nest of tuples, namedtuples and dicts whose leaves are `TensorSpec`s or None.

Components are stored depth first, with each dict in the order of its sorted keys. None takes no component.
"""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from shmrt.errors import CorruptDataError, InvalidArgumentError, InvalidTypeError
from shmrt.snapshot import tensors
from shmrt.snapshot.protos import messages
from shmrt.tensor.dtypes import as_dtype, spell_dtype
from shmrt.tensor.metadata import TensorMetadata
from shmrt.tensor.protos import parse, read_shape, write_shape
from shmrt.tensor.ragged import RaggedTensor

MAX_DEPTH = 30  # a level takes three nested messages, and protobuf parses at most 100

_SPARSE_CLASS, _RAGGED_CLASS, _OPTIONAL_CLASS, _REGISTERED_CLASS = 1, 3, 7, 12


@dataclass(frozen=True, repr=False)
class TensorSpec:
    """One component. In `shape`, None or -1 is a size that varies; a `shape` of None is a rank that varies."""

    shape: tuple[int | None, ...] | None
    dtype: Any
    kind: Literal["dense", "sparse", "ragged"] = "dense"
    ragged_rank: int = 0
    row_splits_dtype: Any = "int64"

    def __post_init__(self) -> None:
        if self.kind not in ("dense", "sparse", "ragged"):
            raise InvalidArgumentError(f'kind must be "dense", "sparse" or "ragged", not {self.kind!r}.')
        shape = TensorMetadata(self.shape).tensor_shape
        object.__setattr__(
            self, "shape", None if shape is None else tuple(None if size < 0 else size for size in shape)
        )
        object.__setattr__(self, "dtype", tensors.dtype_of(tensors.code_of(as_dtype(self.dtype))))
        object.__setattr__(self, "row_splits_dtype", as_dtype(self.row_splits_dtype))

    @property
    def code(self) -> int:
        """The dtype number under which the component is stored."""
        return tensors.code_of(self.dtype) if self.kind == "dense" else tensors.VARIANT

    def __repr__(self) -> str:
        details = "" if self.kind == "dense" else f", {self.kind!r}"
        if self.kind == "ragged":
            details += f", {self.ragged_rank}" + ("" if self.row_splits_dtype == np.int64 else ", 'int32'")
        return f"TensorSpec({self.shape}, {spell_dtype(self.dtype)!r}{details})"


@dataclass(frozen=True)
class OptionalSpec:
    """One component that is read as None or as an element of `spec`."""

    spec: Any
    code = tensors.VARIANT


def leaves(nest: Any, depth: int = 0) -> list[Any]:
    """The leaves of a spec or of an element, in stored order."""
    if isinstance(nest, Mapping | tuple):
        if depth == MAX_DEPTH:
            raise InvalidArgumentError(f"it contains itself, or is nested more than {MAX_DEPTH} levels deep")
        if isinstance(nest, Mapping) and not all(isinstance(key, str) for key in nest):
            raise InvalidTypeError("the keys of its dicts must be strings")
        children = [nest[key] for key in sorted(nest)] if isinstance(nest, Mapping) else nest
        return [leaf for child in children for leaf in leaves(child, depth + 1)]
    return [] if nest is None else [nest]


def collect(like: Any, element: Any, found: list[Any]) -> None:
    """Append to `found` the leaves of `element`, which must have the nesting of `like`, a nest with sorted dicts."""
    if isinstance(like, dict):
        if not isinstance(element, (dict, Mapping)) or element.keys() != like.keys():
            raise InvalidTypeError(f"expected a dict with the keys {list(like)}, not {_outline(element)}")
        for key, child in like.items():
            collect(child, element[key], found)
    elif isinstance(like, tuple):
        if not isinstance(element, tuple) or len(element) != len(like):
            raise InvalidTypeError(f"expected a tuple of {len(like)} items, not {_outline(element)}")
        if type(element) is not type(like) and getattr(element, "_fields", None) != getattr(like, "_fields", None):
            raise InvalidTypeError(f"expected a tuple with the fields {getattr(like, '_fields', None)}")
        for child, item in zip(like, element, strict=True):
            collect(child, item, found)
    elif (like is None) != (element is None) or isinstance(element, (dict, tuple)):
        raise InvalidTypeError(f"expected {'None' if like is None else 'a tensor'}, not {_outline(element)}")
    elif like is not None:
        found.append(element)


def _outline(element: Any) -> str:
    if isinstance(element, Mapping):
        return f"one with the keys {list(element)}"
    return f"a tuple of {len(element)} items" if isinstance(element, tuple) else f"a {type(element).__name__}"


def builder(nest: Any) -> Callable[[Iterator[Any]], Any]:
    """A function that draws leaves from an iterator and nests them like `nest`, with each dict's keys sorted."""
    if isinstance(nest, Mapping):
        named = [(key, builder(nest[key])) for key in sorted(nest)]
        return lambda items: {key: build(items) for key, build in named}
    if isinstance(nest, tuple):
        builds, cls = [builder(child) for child in nest], type(nest) if hasattr(nest, "_fields") else tuple
        return lambda items: tuple.__new__(cls, [build(items) for build in builds])
    return (lambda items: None) if nest is None else next


def adapter(spec: Any) -> Callable[[Any], Any] | None:
    """What still has to be done to a decoded component, if anything, to make it fit its leaf of the spec."""
    if isinstance(spec, OptionalSpec):
        build, count = builder(spec.spec), len(leaves(spec.spec))
        adapters = [adapter(leaf) for leaf in leaves(spec.spec)]

        def unwrap(parts: Any) -> Any:
            if parts is not None and not (isinstance(parts, tuple) and len(parts) == count):
                raise CorruptDataError("an optional value does not match the spec")
            return None if parts is None else build(iter(adapted(list(parts), adapters)))

        return unwrap
    return _with_narrow_splits if spec.kind == "ragged" and spec.row_splits_dtype == np.int32 else None


def adapted(components: list[Any], adapters: list[Callable[[Any], Any] | None]) -> list[Any]:
    return [part if adapt is None else adapt(part) for part, adapt in zip(components, adapters, strict=True)]


def _with_narrow_splits(value: Any) -> Any:
    if not isinstance(value, RaggedTensor):
        return value
    return RaggedTensor.unchecked(_with_narrow_splits(value.values), value.row_splits.astype(np.int32, copy=False))


@lru_cache(maxsize=256)
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = namedtuple  # mypy wants literal arguments
    cls = make(name, fields, rename=True)
    cls.__reduce__ = lambda self: (_namedtuple, (name, fields, tuple(self)))  # no module holds the class
    return cls


def _namedtuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _namedtuple_class(name, fields)._make(items)


def decode(data: bytes) -> Any:
    """The spec in a `dataset_spec.pb`."""
    return _decode(parse(messages.StructuredValue, data))


def _decode(value: Any) -> Any:
    kind = value.WhichOneof("kind")
    if kind == "tensor_spec_value":
        return TensorSpec(read_shape(value.tensor_spec_value.shape), tensors.dtype_of(value.tensor_spec_value.dtype))
    if kind in ("tuple_value", "list_value"):
        return tuple(map(_decode, getattr(value, kind).values))
    if kind == "dict_value":
        return {pair.key: _decode(pair.value) for pair in sorted(value.dict_value.fields, key=lambda pair: pair.key)}
    if kind == "named_tuple_value":
        pairs = value.named_tuple_value.values
        items = tuple(_decode(pair.value) for pair in pairs)
        return _namedtuple(value.named_tuple_value.name, tuple(pair.key for pair in pairs), items)
    cls, name = value.type_spec_value.type_spec_class, value.type_spec_value.type_spec_class_name
    state = value.type_spec_value.type_state.tuple_value.values
    if kind == "none_value" or name.endswith("NoneTensorSpec"):
        return None
    if (cls, len(state)) == (_OPTIONAL_CLASS, 1):
        return OptionalSpec(_decode(state[0]))
    if (cls, len(state)) in ((_SPARSE_CLASS, 2), (_RAGGED_CLASS, 4)):
        shape, dtype = read_shape(state[0].tensor_shape_value), tensors.dtype_of(state[1].tensor_dtype_value)
        if cls == _SPARSE_CLASS:
            return TensorSpec(shape, dtype, "sparse")
        return TensorSpec(shape, dtype, "ragged", state[2].int64_value, tensors.dtype_of(state[3].tensor_dtype_value))
    raise CorruptDataError(f"it describes a {name or 'value of no known kind'}, which cannot be read back")


def encode(spec: Any) -> bytes:
    value = messages.StructuredValue()
    _encode(spec, value)
    return value.SerializeToString()


def _encode(spec: Any, value: Any) -> None:
    if isinstance(spec, dict):
        value.dict_value.SetInParent()
        for key, child in spec.items():
            _encode(child, value.dict_value.fields.add(key=key).value)
    elif hasattr(spec, "_fields"):
        value.named_tuple_value.name = type(spec).__name__
        for key, child in zip(spec._fields, spec, strict=True):
            _encode(child, value.named_tuple_value.values.add(key=key).value)
    elif isinstance(spec, tuple):
        value.tuple_value.SetInParent()
        for child in spec:
            _encode(child, value.tuple_value.values.add())
    elif spec is None:
        _start_type_spec(value, _REGISTERED_CLASS, "tf.NoneTensorSpec", 0)
    elif spec.kind == "dense":
        value.tensor_spec_value.dtype = spec.code
        write_shape(value.tensor_spec_value.shape, spec.shape)
    else:
        if spec.kind == "sparse":
            state = _start_type_spec(value, _SPARSE_CLASS, "SparseTensorSpec", 3)
        else:
            state = _start_type_spec(value, _RAGGED_CLASS, "RaggedTensorSpec", spec.ragged_rank + 1)
        write_shape(state.add().tensor_shape_value, spec.shape)
        state.add(tensor_dtype_value=tensors.code_of(spec.dtype))
        if spec.kind == "ragged":
            state.add(int64_value=spec.ragged_rank)
            state.add(tensor_dtype_value=tensors.code_of(spec.row_splits_dtype))


def _start_type_spec(value: Any, cls: int, name: str, parts: int) -> Any:
    """Returns the list that takes the type's state."""
    spec = value.type_spec_value
    spec.type_spec_class, spec.type_spec_class_name, spec.num_flat_components = cls, name, parts
    spec.type_state.tuple_value.SetInParent()
    return spec.type_state.tuple_value.values
