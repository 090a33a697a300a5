"""Turns a list of samples into one batch of the same structure."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError
from shmrt.tensor import pytorch
from shmrt.tensor.blank import Blank
from shmrt.tensor.dtypes import Array
from shmrt.tensor.ragged import RaggedTensor
from shmrt.tensor.sparse import SparseTensor

IN_PLACE_BYTES = 16 * 1024  # a smaller leaf is quicker to stack and copy than to fill in place
_NUMBERS = (int, float, complex, np.number, np.bool_)
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


@dataclasses.dataclass(frozen=True)
class VariableLength:
    """Marks a field of a sample that collates to a `RaggedTensor` even where a batch's lengths happen to be equal."""

    values: Any


def collate(samples: Sequence[Any], pad_value: Any = None) -> Any:
    """The batch that a `Loader` makes of `samples` by default."""
    return Collator(pad_value).collate(samples)


class Collator:
    """Collates one batch. With `in_place`, large leaves are left as `Blank`s, for `fill` to write in shared memory."""

    def __init__(self, pad_value: Any = None, in_place: bool = False) -> None:
        self._pad_value = pad_value
        self._in_place = in_place
        self._as_tensors = False
        self.blanks: dict[int, Callable[[Any], object]] = {}  # by id: what fills each

    def collate(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise InvalidArgumentError("an empty batch cannot be collated: have the batch sampler leave it out.")
        self._as_tensors = "torch" in sys.modules and _holds_tensor(samples[0])
        return self.column(samples, "sample")

    def fill(self, batch: Any, reserved: Any) -> None:
        """Fill `reserved`, which is `batch` with memory in place of each `Blank`."""
        if type(batch) is Blank:
            self.blanks[id(batch)](reserved)
        elif isinstance(batch, dict):
            for key, part in batch.items():
                self.fill(part, reserved[key])
        elif isinstance(batch, list | tuple):
            for part, memory in zip(batch, reserved, strict=True):
                self.fill(part, memory)

    def column(self, items: Sequence[Any], path: str) -> Any:
        """Collate one field of every sample; `path` names it in errors."""
        return _rule_for(*set(map(type, items)))(self, items, path)

    def _scalars(self, items: Sequence[Any], path: str) -> Any:
        numbers = _numbers(items, set(map(type, items)))
        return self._like_numbers(numbers) if isinstance(items[0], int | float | complex) else numbers

    def _mappings(self, items: Sequence[Any], path: str) -> dict[Any, Any]:
        _require_equal([item.keys() for item in items], path, "keys")
        return {key: self.column([item[key] for item in items], f"{path}[{key!r}]") for key in items[0]}

    def _lists(self, items: Sequence[Any], path: str) -> Any:
        kinds = set(map(type, chain.from_iterable(items)))
        if _all_are(kinds, _NUMBERS):
            return self._number_lists(items, kinds, path)
        return self._fields(items, path) if len(set(map(len, items))) == 1 else list(items)

    def _tuples(self, items: Sequence[Any], path: str) -> Any:
        _require_equal(list(map(len, items)), path, "lengths")
        return getattr(type(items[0]), "_make", tuple)(self._fields(items, path))

    def _fields(self, items: Sequence[Any], path: str) -> list[Any]:
        return [self.column(field, f"{path}[{number}]") for number, field in enumerate(zip(*items, strict=True))]

    def _dataclasses(self, items: Sequence[Any], path: str) -> Any:
        batch, collator = copy.copy(items[0]), copy.copy(self)
        collator._in_place = False  # `fill` does not look inside objects
        for name in (field.name for field in dataclasses.fields(batch)):
            object.__setattr__(batch, name, collator.column([getattr(item, name) for item in items], f"{path}.{name}"))
        return batch

    def _like_numbers(self, array: Array) -> Any:
        """Python's numbers become tensors beside tensors, so that a label can go straight into a loss."""
        return pytorch.from_array(array) if self._as_tensors and not array.dtype.hasobject else array

    def _number_lists(self, items: Sequence[Any], kinds: set[type], path: str) -> Any:
        lengths = list(map(len, items))
        values = _numbers(list(chain.from_iterable(items)), kinds)
        if len(set(lengths)) == 1:
            return self._like_numbers(values.reshape(len(items), lengths[0]))
        rows = RaggedTensor.unchecked(values, np.cumsum([0, *lengths]))
        return rows if self._pad_value is None else self._like_numbers(rows.to_dense(self._padding(values.dtype, path)))

    def _arrays(self, items: Sequence[Any], path: str) -> Any:
        if "numpy.ma" in sys.modules and isinstance(items[0], np.ma.MaskedArray):  # slow to import in each worker
            return np.ma.stack(items)
        shapes, dtypes = set(map(_shape, items)), list(map(_dtype, items))  # a dtype is slow to hash
        dtype = dtypes[0] if dtypes.count(dtypes[0]) == len(items) else _widest(set(dtypes), path)
        if len(shapes) > 1:
            return self._uneven(items, shapes, dtype, False, path)
        return self.stack_arrays(items, dtype, False)

    def _tensors(self, items: Sequence[Any], path: str) -> Any:
        torch = pytorch.torch()
        if items[0].layout is not torch.strided:
            return torch.stack([item.to_sparse_coo() for item in items])
        shapes = set(map(_shape, items))
        if len(shapes) > 1:
            arrays = list(map(pytorch.to_array, items))
            return self._uneven(arrays, shapes, _widest(set(map(_dtype, arrays)), path), True, path)
        return self.stack_tensors(items)

    def stack_arrays(self, items: Sequence[Array], dtype: Any, tensor: bool) -> Any:
        """Stack arrays of one shape."""
        shape = items[0].shape

        def write(out: Array) -> None:
            if shape:  # several times quicker than np.stack for small samples
                np.concatenate(items, out=out.reshape(len(items) * shape[0], *shape[1:]))
            else:
                np.stack(items, out=out)

        return self._array((len(items), *shape), dtype, tensor, write)

    def stack_tensors(self, items: Sequence[Any]) -> Any:
        """Stack dense tensors of one shape."""
        torch, first = pytorch.torch(), items[0]
        if (
            self._in_place
            and first.nbytes * len(items) >= IN_PLACE_BYTES
            and type(first) is torch.Tensor
            and first.is_cpu
            and not first.is_quantized
            and len(set(map(_dtype, items))) == 1
            and not any(map(attrgetter("requires_grad"), items))
        ):
            blank = Blank((len(items), *first.shape), first.dtype, tensor=True)
            self.blanks[id(blank)] = lambda out: torch.stack(items, out=out)
            return blank
        return torch.stack(items)

    def _uneven(self, items: Sequence[Array], shapes: set[Any], dtype: Any, tensor: bool, path: str) -> Any:
        _require_equal(list(map(len, shapes)), path, "numbers of dimensions")
        if self._pad_value is not None:
            padding = self._padding(dtype, path)

            def write(out: Array) -> None:
                out[...] = padding
                for row, item in zip(out, items, strict=True):
                    row[tuple(map(slice, item.shape))] = item

            return self._array((len(items), *map(max, *shapes)), dtype, tensor, write)
        if len({shape[1:] for shape in shapes}) > 1:
            one, other, *_ = sorted(map(tuple, shapes), key=lambda shape: shape[1:])[:: len(shapes) - 1]
            raise InvalidArgumentError(
                f"{path} has shape {one} in one sample and {other} in another. Only the first dimension may vary: "
                "resize the samples, or pass pad_value= to pad them, or collate_fn=list to keep them apart."
            )
        return RaggedTensor.unchecked(np.concatenate(items), np.cumsum([0, *map(len, items)]))

    def _padding(self, dtype: Any, path: str) -> Any:
        if dtype.kind in "biu":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not (low <= self._pad_value <= high and self._pad_value % 1 == 0):
                raise InvalidArgumentError(f"pad_value={self._pad_value} does not fit the {dtype} of {path}.")
        return "" if dtype.kind in "SU" and not isinstance(self._pad_value, str | bytes) else self._pad_value

    def _array(self, shape: tuple[int, ...], dtype: Any, tensor: bool, write: Callable[[Array], None]) -> Any:
        if self._in_place and not dtype.hasobject and dtype.itemsize and dtype.kind != "T":
            blank = Blank(shape, dtype, tensor)
            if blank.nbytes >= IN_PLACE_BYTES:
                self.blanks[id(blank)] = (lambda out: write(pytorch.to_array(out))) if tensor else write
                return blank
        array = np.empty(shape, dtype)
        write(array)
        return pytorch.from_array(array) if tensor else array


@lru_cache(maxsize=256)
def _rule_for(*kinds: type) -> Callable[[Collator, Any, str], Any]:
    """How to collate a field whose values have these types."""
    torch, scipy = sys.modules.get("torch"), sys.modules.get("scipy.sparse")
    rules: list[tuple[Any, Callable[[Collator, Any, str], Any]]] = [
        (np.ndarray, Collator._arrays),
        (_NUMBERS, Collator._scalars),
        (torch.Tensor if torch else (), Collator._tensors),
        (Mapping, Collator._mappings),
        (list, Collator._lists),
        (tuple, Collator._tuples),
        (VariableLength, lambda _, items, path: RaggedTensor.from_rows(item.values for item in items)),
        (RaggedTensor, lambda _, items, path: RaggedTensor.from_rows(items)),
        (SparseTensor, lambda _, items, path: _sparse(items, path)),
        (
            (scipy.sparray, scipy.spmatrix) if scipy else (),
            lambda _, items, path: _sparse(list(map(SparseTensor.from_scipy, items)), path),
        ),
        (kinds[0] if len(kinds) == 1 and dataclasses.is_dataclass(kinds[0]) else (), Collator._dataclasses),
    ]
    return next((rule for classes, rule in rules if _all_are(kinds, classes)), lambda _, items, path: list(items))


def _holds_tensor(sample: Any) -> bool:
    if type(sample) in (int, float, str, bytes, np.ndarray, VariableLength):
        return False
    if isinstance(sample, tuple | list):
        return any(map(_holds_tensor, sample))
    if pytorch.is_tensor(sample):
        return True
    if isinstance(sample, Mapping):
        return any(map(_holds_tensor, sample.values()))
    is_record = dataclasses.is_dataclass(sample)
    return is_record and any(_holds_tensor(getattr(sample, field.name)) for field in dataclasses.fields(sample))


def _all_are(kinds: Iterable[type], classes: Any) -> bool:
    return all(issubclass(kind, classes) for kind in kinds)


def _numbers(items: Sequence[Any], kinds: set[type]) -> Array:
    if kinds - {int}:
        array = np.array(items)
        if len(kinds) == 1 or array.dtype.kind not in "fc":
            return array
        if not _all_are(kinds, int | np.integer):
            is_rounded = any(isinstance(item, int | np.integer) and abs(int(item)) > 2**53 for item in items)
            return np.array(items, object) if is_rounded else array
        items = list(map(int, items))  # NumPy makes floats of signed beside unsigned
    try:
        return np.array(items, np.int64)
    except OverflowError:  # NumPy would round some of these to floats
        return np.array(items, np.uint64 if min(items) >= 0 and max(items) < 2**64 else object)


def _widest(dtypes: set[Any], path: str) -> Any:
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(part.kind in "iu" for part in dtypes):
        raise InvalidArgumentError(f"{path} is uint64 in one sample and signed in another: no dtype holds both.")
    return dtype


def _sparse(items: Sequence[SparseTensor], path: str) -> SparseTensor:
    _require_equal([item.ndim for item in items], path, "numbers of dimensions")
    rows = np.repeat(np.arange(len(items)), [len(item.values) for item in items])
    return SparseTensor.unchecked(
        np.column_stack([rows, np.concatenate([item.indices for item in items])]),
        np.concatenate([item.values for item in items]),
        np.array([len(items), *np.max([item.dense_shape for item in items], axis=0)], np.int64),
    )


def _require_equal(found: list[Any], path: str, what: str) -> None:
    if found.count(found[0]) < len(found):
        other = next(other for other in found if other != found[0])
        one, two = (x if isinstance(x, int) else list(x) for x in (found[0], other))
        raise InvalidArgumentError(
            f"{path} has different {what} in two samples, {one} and {two}: make them alike, or pass a collate_fn."
        )
