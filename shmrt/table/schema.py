"""What a table's keys and values are, and the checking of each batch against that."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.table import objects
from shmrt.table.columns import Codec, Column
from shmrt.table.convert import arrow_spans, as_batch, as_numbers, is_arrow
from shmrt.tensor.dtypes import STRING, Array, DType, Shape, as_dtype, as_shape, is_plain, item_type, spell_dtype
from shmrt.tensor.pytorch import is_tensor, to_array

DEFAULT_BUCKETS, DEFAULT_LOAD_FACTOR = 1024, 0.8
MOST_BUCKETS = 2**32
WIDEST = 2**31  # bytes in one key or value


class _Unset:
    def __repr__(self) -> str:
        return "<unset>"


UNSET: Any = _Unset()


class Items(Codec):
    """The keys, or the values, of a table. `default` is as the spec has it: empty, or a list of one."""

    decode = staticmethod(objects.decode)

    def __init__(self, dtype: DType, shape: Shape, is_key: bool, default: Sequence[Any] = ()) -> None:
        super().__init__(dtype, shape, (item_type(dtype) or object) if dtype.kind == "O" else None, is_key)
        self.what = "keys" if is_key else "values"
        self.name = spell_dtype(dtype) + (f" of shape {shape}" if shape else "")
        self.has_default, self._default = bool(default), default

    def convert(self, source: Any, shape: Shape | None, spread: bool) -> Column:
        """What `pack` does with all that is not in the right form yet."""
        if self.text is object:
            assert shape is not None
            items = [source] if not shape or (spread and not _is_nested(source)) else self._flatten(source, shape)
            encoded = _BYTES.pack_nest(objects.encode_all(items), (len(items),))
            return encoded.reshaped(shape if len(items) == math.prod(shape) else ())
        source = as_batch(source, self.what)
        column = self.pack_plain(source)
        if column is None:
            column = self._convert_text(source) if self.text else self._convert_numbers(source, shape, spread)
        if shape is not None and column.shape != shape and (column.shape or not spread):
            raise self._wrong_shape(column.shape + self.shape, shape)
        return column

    def _convert_numbers(self, source: Any, shape: Shape | None, spread: bool) -> Column:
        array = as_numbers(source, self.dtype, self.what, only_integers=self.is_key)
        if array.shape == (0,):
            array = array.reshape(0, *self.shape)
        elif spread and not array.ndim:
            array = np.broadcast_to(array, self.shape)
        rank = array.ndim - len(self.shape)
        if rank < 0 or array.shape[rank:] != self.shape:
            raise self._wrong_shape(array.shape, shape)
        return self.wrap(np.require(array, requirements=["C", "A"]), array.shape[:rank])

    def _convert_text(self, source: Any) -> Column:
        if is_arrow(source):
            return self.pack_spans(*arrow_spans(source, self.text, self.what))
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if isinstance(source, list | tuple) and not any(map(_is_nested, source[:1])):
            items, shape = list(source), (len(source),)
        else:
            array = source if isinstance(source, np.ndarray) else np.array(source, object)
            items, shape = array.ravel().tolist(), array.shape
        column = self.pack_nest(items, (len(items),))
        if column is None:
            items = [bytes(item) if isinstance(item, bytearray | memoryview) else item for item in items]
            for item in items:
                if not isinstance(item, self.text):
                    raise InvalidTypeError(
                        f"the {self.what} must be {self.text.__name__}; got {item!r:.80}, a {type(item).__name__}."
                    )
            column = self.pack_nest(items, (len(items),))
        return column.reshaped(shape)

    def _flatten(self, source: Any, shape: Shape) -> list[Any]:
        """The objects of a batch, which may themselves be lists."""
        source = source if is_arrow(source) else as_batch(source, self.what)
        items = [source.to_pylist() if is_arrow(source) else source]
        for size in shape:
            if not all(_is_nested(each) and len(each) == size for each in items):
                raise InvalidArgumentError(
                    f"the keys are a batch of shape {shape}, so the values must be lists of that shape."
                )
            items = [item for each in items for item in each]
        return items

    def _wrong_shape(self, found: Shape, batch: Shape | None) -> InvalidArgumentError:
        if batch is None:
            return InvalidArgumentError(f"the keys must have a shape that ends in key_shape={self.shape}; got {found}.")
        return InvalidArgumentError(
            f"the keys are a batch of shape {batch}, so the values must have shape {batch + self.shape}; got {found}."
        )

    def target(self, out: Any, keys: Column, defaults: Column | None) -> Column:
        """Where `lookup` writes: straight into `out`, unless that is strided or is one of the inputs too."""
        array, shape = to_array(out) if is_tensor(out) else out, keys.shape + self.shape
        if not isinstance(array, np.ndarray) or array.dtype != self.dtype or array.shape != shape:
            found = f"{array.dtype} of shape {array.shape}" if isinstance(array, np.ndarray) else type(out).__name__
            raise InvalidArgumentError(f"out must be an array of {self.dtype} of shape {shape}; got {found}.")
        if not array.flags.writeable or (is_tensor(out) and not out.is_cpu):
            raise InvalidArgumentError("out is read-only or on another device. Pass a writable array.")
        inputs = [column.array for column in (keys, defaults) if column is not None and column.array is not None]
        if self.text or not array.flags.carray or any(np.may_share_memory(array, each) for each in inputs):
            return self.blank(keys.shape)
        return self.wrap(array, keys.shape)

    def copy_out(self, result: Array, out: Any) -> None:
        np.copyto(to_array(out) if is_tensor(out) else out, result)

    def fill_missing(self, result: Array, found: Array, default: Any) -> None:
        """Defaults for text and objects. They are never stored, so they may be anything, such as None."""
        if default is UNSET:
            default = self.default()
        elif isinstance(default, np.ndarray) or (self.text is not object and np.ndim(default)):
            default = np.asarray(default, object)
            if default.shape not in ((), found.shape):
                raise self._wrong_shape(default.shape, found.shape)
            np.copyto(result, default, where=~found)
            return
        cell = np.empty((), object)
        cell[()] = default
        np.copyto(result, cell, where=~found)

    def default(self) -> Any:
        """The table's default, as a new object; None if it has none."""
        if not self.has_default or self.text is not None:
            return objects.decode(self._default[0]) if self.has_default else None
        stored = self._default[0]
        items = np.frombuffer(stored, self.dtype) if isinstance(stored, bytes) else np.array(stored, self.dtype)
        return np.resize(items, self.shape) if self.shape else items.item()

    def store_default(self, value: Any) -> Any:
        """The inverse of `default`, in a form that is the same for equal values and reads well in an error."""
        if self.text is not None:
            if value is not None or self.text is object:
                self.pack(value, ())
            return objects.encode_all([value])[0]
        array = self._convert_numbers(value, (), True).array.ravel()
        array = array[:1] if array.tobytes() == array[:1].tobytes() * len(array) else array
        if not is_plain(self.dtype) or self.dtype.kind == "c" or self.dtype.itemsize > 8:
            return array.tobytes()
        return array.tolist() if len(array) > 1 else array.item()


_BYTES = Items(as_dtype(bytes), (), is_key=False)


def _is_nested(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 0)


def codecs(spec: dict[str, Any]) -> tuple[Items, Items | None]:
    """Those of the keys and of the values."""
    keys = Items(as_dtype(spec["key_dtype"]), tuple(spec["key_shape"]), True)
    if spec["value_dtype"] is None:
        return keys, None
    return keys, Items(as_dtype(spec["value_dtype"]), tuple(spec["value_shape"]), False, spec["default_value"])


def make_spec(
    key_dtype: Any,
    key_shape: Any,
    value_dtype: Any,
    value_shape: Any,
    default_value: Any,
    buckets: Any,
    load_factor: Any,
) -> dict[str, Any]:
    """The checked settings of a table. Those that were left out get their defaults."""
    keys = _table_dtype(key_dtype)
    if keys.kind not in "iu" and item_type(keys) is None:
        raise InvalidTypeError(f"key_dtype must be an integer type, str or bytes; got {keys}.")
    values = None if value_dtype is None else _table_dtype(value_dtype)
    is_numeric = values is not None and values.kind != "O"
    if value_shape is None:
        has_shape = is_numeric and default_value is not UNSET and default_value is not None
        value_shape = as_numbers(default_value, values, "values", only_integers=False).shape if has_shape else ()  # type: ignore[arg-type]
    spec = {
        "key_dtype": spell_dtype(keys),
        "key_shape": _item_shape("key_shape", key_shape, keys),
        "value_dtype": None if values is None else spell_dtype(values),
        "value_shape": _item_shape("value_shape", value_shape, values),
        "default_value": [],
        "initial_num_buckets": _buckets(DEFAULT_BUCKETS if buckets is None else buckets),
        "max_load_factor": _load_factor(DEFAULT_LOAD_FACTOR if load_factor is None else load_factor),
    }
    if default_value is not UNSET and (default_value is not None or (values is not None and not is_numeric)):
        codec = codecs(spec)[1]
        if codec is None:
            raise InvalidArgumentError("a table with no value_dtype is a set of keys, and takes no default_value.")
        spec["default_value"] = [codec.store_default(default_value)]
    return spec


def _table_dtype(spec: Any) -> DType:
    dtype = as_dtype(spec)
    if dtype.kind == "T":
        return STRING
    if dtype.kind in "biufc" and dtype.type.__module__ == "numpy":
        return np.dtype(dtype.type)  # in native byte order
    if dtype.kind != "O" and dtype.type.__module__ != "ml_dtypes":
        raise InvalidTypeError(f"a table cannot hold {dtype}. Use a numeric or bool dtype, str, bytes or object.")
    return dtype


def _item_shape(argument: str, spec: Any, dtype: DType | None) -> list[int]:
    shape = as_shape(() if spec is None else spec)
    if shape and (dtype is None or dtype.kind == "O"):
        raise InvalidArgumentError(f"{argument} is only for numbers. Leave it out, or store lists as objects.")
    if dtype is not None and not 0 < math.prod(shape) * dtype.itemsize <= WIDEST:
        raise InvalidArgumentError(f"{argument}={shape} must make items of 1 to {WIDEST:,} bytes.")
    return list(shape)


def _buckets(count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise InvalidTypeError(f"initial_num_buckets must be an integer; got {count!r}.")
    if not 0 < int(count) <= MOST_BUCKETS or int(count).bit_count() != 1:
        raise InvalidArgumentError(f"initial_num_buckets must be a power of two, up to 2**32; got {count}.")
    return int(count)


def _load_factor(factor: Any) -> float:
    if not isinstance(factor, numbers.Real):
        raise InvalidTypeError(f"max_load_factor must be a number; got {factor!r}.")
    if not 0 < float(factor) < 1:
        raise InvalidArgumentError(f"max_load_factor must lie strictly between 0 and 1; got {factor}.")
    return float(factor)
