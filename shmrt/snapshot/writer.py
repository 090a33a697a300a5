"""Writing a snapshot that TensorFlow can load."""

import operator
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.paths import naming
from shmrt.snapshot import formats, layout, streams, tensors
from shmrt.snapshot import spec as specs
from shmrt.snapshot.protos import messages
from shmrt.snapshot.spec import TensorSpec
from shmrt.tensor.mapper import TensorMapper
from shmrt.tensor.pytorch import as_array, is_tensor
from shmrt.tensor.ragged import RaggedTensor
from shmrt.tensor.sparse import SparseTensor

MAX_SHARDS = 10_000

_COMPRESSIONS = {1: ("snappy", "none", "gzip"), 2: ("none", "gzip", "zlib", "snappy")}  # the default comes first


def write(
    path: layout.PathLike,
    elements: Iterable[Any],
    *,
    version: int = 2,
    compression: str | None = None,
    shards: int = 1,
    spec: Any = None,
) -> int:
    """Save `elements` in the folder `path`, replacing any snapshot there, and return their number.

    An element is a tensor, or a nest of tuples, namedtuples, dicts and None. A tensor is an array, a PyTorch tensor,
    a number, a string, a list of such, a `SparseTensor` or a `RaggedTensor`. All elements have one nesting and the same
    dtypes; shapes may vary. `spec`, a nest of `TensorSpec`s, states these instead of inferring them.

    `compression` is "none", "gzip", "zlib" or "snappy"; the default is none, or snappy for `version=1`. Elements are
    dealt out to `shards` in turn. With the defaults, `tf.data.Dataset.load(path)` reads the result. Until the call
    returns, and if it fails or its process is killed, the snapshot that was there stays readable.
    """
    if version not in _COMPRESSIONS:
        raise InvalidArgumentError(f"version must be 1 or 2, not {version!r}.")
    chosen = _COMPRESSIONS[version][0] if compression is None else str(compression).lower()
    if chosen not in _COMPRESSIONS[version]:
        raise InvalidArgumentError(f"version {version} has the compressions {_COMPRESSIONS[version]}, not {chosen!r}.")
    if not hasattr(shards, "__index__") or not 1 <= shards <= MAX_SHARDS:
        raise InvalidArgumentError(f"shards must be an integer from 1 to {MAX_SHARDS:,}, not {shards!r}.")
    if isinstance(elements, str | bytes | Mapping) or not (hasattr(elements, "__iter__") or np.iterable(elements)):
        raise InvalidTypeError(f"elements must be an iterable of elements, not a {type(elements).__name__}.")
    with layout.new_run(layout.as_path(path)) as run:
        return write_run(run, elements, version, None if chosen == "none" else chosen, operator.index(shards), spec)


def write_run(
    run: Path, elements: Iterable[Any], version: int, compression: str | None, shards: int, spec: Any = None
) -> int:
    """Fill the new run folder `run`, and commit it."""
    schema = None if spec is None else _Schema.stated(spec)
    form, count = None, 0
    sinks: list[streams.Sink] = []
    for element in elements:
        try:
            schema = schema or _Schema.inferred(element)
            form = form or formats.make(version, schema.codes, compression)
            pieces = form.encode(schema.components(element))
        except InvalidArgumentError as error:
            raise type(error)(f"element {count} cannot be saved: {str(error).rstrip('.')}.") from error
        if count < shards:
            file = layout.data_file(run, count)
            with naming(file, "write"):
                file.parent.mkdir()
            sinks.append(streams.Sink(str(file), form.stream_compression, 4 * streams.buffer_size(shards)))
        sinks[count % shards].write(pieces)
        count += 1
    for sink in sinks:
        sink.finish()
    schema = schema or _Schema.stated(getattr(elements, "spec", None) or TensorSpec((), "int64"))  # one is required
    metadata = messages.SnapshotMetadata(
        run_id=run.name,
        creation_timestamp=time.time_ns() // 1000,
        version=version,
        dtype=schema.codes,
        num_elements=count,
        finalized=True,
    )
    with naming(run.parent, "save to"):
        layout.commit(run, metadata.SerializeToString(), specs.encode(schema.spec()))
    return count


class _Schema:
    """What all the elements have in common."""

    def __init__(self, nest: Any, columns: "list[_Column]") -> None:
        if not columns:
            raise InvalidArgumentError("an element needs at least one tensor.")
        self._build, self._columns = specs.builder(nest), columns
        self._nest = self.spec()
        self.codes = tuple(column.spec.code for column in columns)

    @classmethod
    def stated(cls, spec: Any) -> "_Schema":
        leaves = specs.leaves(spec)
        if not all(isinstance(leaf, TensorSpec) for leaf in leaves):
            raise InvalidTypeError("spec must be a shmrt.snapshot.TensorSpec, or a nest of tuples and dicts of them.")
        return cls(spec, [_Column(leaf, stated=True) for leaf in leaves])

    @classmethod
    def inferred(cls, element: Any) -> "_Schema":
        return cls(element, [_Column(_describe(_as_tensor(leaf)), stated=False) for leaf in specs.leaves(element)])

    def components(self, element: Any) -> list[Any]:
        leaves: list[Any] = []
        specs.collect(self._nest, element, leaves)
        return list(map(_Column.admit, self._columns, leaves))

    def spec(self) -> Any:
        return self._build(column.spec for column in self._columns)


class _Column:
    """One component of every element. An inferred spec widens to cover each shape that it meets."""

    def __init__(self, spec: TensorSpec, stated: bool) -> None:
        self.spec, self._stated = spec, stated
        self._last: object = None

    def admit(self, leaf: Any) -> Any:
        tensor = _as_tensor(leaf)
        if type(tensor) is np.ndarray and self.spec.kind == "dense":
            if tensor.dtype != self.spec.dtype and (self._stated or (isinstance(leaf, list) and not tensor.size)):
                tensor = TensorMapper.for_dtype(self.spec.dtype).convert(tensor)
            if (tensor.dtype, tensor.shape) == self._last:
                return tensor
            self._last = (tensor.dtype, tensor.shape)
            if (tensor.dtype, _common_shape(self.spec.shape, tensor.shape)) == (self.spec.dtype, self.spec.shape):
                return tensor
        found, known = _describe(tensor), self.spec
        widened = replace(found, shape=_common_shape(known.shape, found.shape))
        if replace(widened, shape=known.shape) != known or (self._stated and widened != known):
            raise InvalidTypeError(
                f"it has a {found} where {'the spec has' if self._stated else 'others have'} a {known}"
            )
        self.spec = widened
        return tensor


def _as_tensor(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf
    if isinstance(leaf, (str, bytes)):
        return np.array(leaf, object)
    if isinstance(leaf, (np.generic, int, float)):
        return np.asarray(leaf)
    if isinstance(leaf, SparseTensor | RaggedTensor):
        return leaf
    if isinstance(leaf, np.ma.MaskedArray):
        raise InvalidTypeError("a masked array would lose its mask; save its data and its mask as two tensors")
    if isinstance(leaf, np.ndarray):
        return np.asarray(leaf)
    if is_tensor(leaf) and str(leaf.layout) != "torch.strided":
        return SparseTensor.from_torch(leaf)
    return SparseTensor.from_scipy(leaf) if hasattr(leaf, "tocoo") else as_array(leaf)


def _describe(tensor: Any) -> TensorSpec:
    if isinstance(tensor, RaggedTensor):
        return TensorSpec(tensor.shape, tensor.dtype, "ragged", tensor.ragged_rank, tensors.splits_dtype(tensor))
    return TensorSpec(tensor.shape, tensor.dtype, "sparse" if isinstance(tensor, SparseTensor) else "dense")


def _common_shape(one: Any, other: Any) -> tuple[int | None, ...] | None:
    if one is None or len(one) != len(other):
        return None
    return tuple(size if size == other_size else None for size, other_size in zip(one, other, strict=True))
