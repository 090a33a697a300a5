"""Users' batches as arrays, with nothing lost on the way."""

import importlib.util
import operator
import sys
from array import array as TypedArray
from collections.abc import Iterator, KeysView, Sequence, Set, ValuesView
from typing import Any

import numpy as np

from shmrt.errors import IntegerOverflowError, InvalidArgumentError, InvalidTypeError
from shmrt.tensor.dtypes import Array, DType, changed_by_cast, kind_of
from shmrt.tensor.pytorch import is_tensor, to_array


def as_batch(source: Any, what: str) -> Any:
    """A list for a plain collection, an Arrow array for a column that is one inside, and otherwise `source`."""
    if isinstance(source, list | tuple | str | bytes | bytearray | memoryview | TypedArray):
        return source
    if isinstance(source, np.ndarray):
        _refuse_nulls(type(source) is not np.ndarray and np.any(getattr(source, "mask", False)), what)
        return source
    if isinstance(source, Set | KeysView | ValuesView | Iterator | Sequence):
        return list(source)
    if is_tensor(source):
        return to_array(source)
    library = _library(source) if hasattr(source, "dtype") else None
    if library == "pandas" and "pyarrow" in str(getattr(source.dtype, "storage", "")):
        return sys.modules["pyarrow"].array(source)
    if library == "pandas":
        _refuse_nulls(not isinstance(source.dtype, np.dtype) and source.isna().any(), what)
        return source.to_numpy()
    if library == "polars":
        _refuse_nulls(source.null_count(), what)
        return source.to_arrow() if importlib.util.find_spec("pyarrow") else source.to_numpy()
    return source


def _library(source: Any) -> str:
    return type(source).__module__.partition(".")[0]


def is_arrow(source: Any) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(source, arrow.Array | arrow.ChunkedArray)


def _refuse_nulls(has_nulls: Any, what: str) -> None:
    if has_nulls:
        raise InvalidTypeError(f"some of the {what} are null or masked. Drop or fill them first.")


def arrow_spans(column: Any, text: Any, what: str) -> tuple[Array, Array]:
    """The offsets and bytes of an Arrow column of `str` or of `bytes`, with no Python object for each item."""
    arrow = sys.modules["pyarrow"]
    item_type = getattr(column.type, "value_type", None) if arrow.types.is_dictionary(column.type) else column.type
    if len(column) and ("string" if text is str else "binary") not in str(item_type).partition("<")[0]:
        raise InvalidTypeError(f"the {what} must be {text.__name__}; got an Arrow column of {column.type}.")
    if not len(column):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    column = column.cast(item_type).cast(arrow.large_binary())
    column = column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column
    _refuse_nulls(column.null_count, what)
    _, offsets, data = column.buffers()
    return np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset), np.frombuffer(data or b"", np.uint8)


def _arrow_numbers(column: Any, what: str) -> Array:
    types = sys.modules["pyarrow"].types
    column = column.combine_chunks() if hasattr(column, "num_chunks") else column
    column = column.dictionary_decode() if types.is_dictionary(column.type) else column
    _refuse_nulls(column.null_count, what)
    if hasattr(column, "to_numpy_ndarray"):
        _arrow_numbers(column.storage, what)  # for its check of the items
        return column.to_numpy_ndarray()
    if not (types.is_fixed_size_list(column.type) or types.is_list(column.type) or types.is_large_list(column.type)):
        return np.asarray(column)
    lengths = np.asarray(column.value_lengths())
    if not len(column):
        return np.empty(0)
    if lengths.min() != lengths.max():
        raise InvalidArgumentError(
            f"the {what} are lists of different lengths, from {lengths.min()} to {lengths.max()}."
        )
    items = _arrow_numbers(column.flatten(), what)
    return items.reshape(len(column), lengths[0], *items.shape[1:])


def as_numbers(source: Any, dtype: DType, what: str, *, only_integers: bool) -> Array:
    """An array of `dtype` that equals `source`, but for the rounding of floats to a narrower float."""
    source = as_batch(source, what)
    if is_arrow(source):
        source = _arrow_numbers(source, what)
    elif isinstance(source, np.ndarray) and source.dtype.kind == "O" and source.size and np.ndim(source.flat[0]):
        source = source.tolist()  # a column of vectors
    # NumPy would join these through a common dtype, and through NaN for nulls.
    pieces, axis = _pieces(source)
    if pieces:
        arrays = [as_numbers(piece, dtype, what, only_integers=only_integers) for piece in pieces]
        if len({each.shape for each in arrays}) > 1:
            raise InvalidArgumentError(f"the {what} do not form a rectangular array.")
        return np.stack(arrays, axis)
    try:
        array = np.asarray(source)
    except ValueError:
        raise InvalidArgumentError(f"the {what} do not form a rectangular array.") from None
    if not array.size:
        return np.empty(array.shape, dtype)
    if isinstance(source, list | tuple) and _may_hide_something(array, source, only_integers):
        array = np.array(source, object)
    if array.dtype.kind == "O":
        return _from_objects(array, dtype, what, only_integers)
    if array.dtype != dtype:
        if kind_of(array.dtype) not in ("iu" if only_integers else "biufc" if dtype.kind == "c" else "biuf"):
            raise InvalidTypeError(
                f"the {what} must be {dtype.name}; got {_describe(array.dtype)}. Convert them first."
            )
        return _cast(array, dtype, what)
    return array


def _pieces(source: Any) -> tuple[Any, int]:
    """The columns of a frame, or the items of a list that holds other libraries' objects; and their axis."""
    if isinstance(source, list | tuple):
        kinds = set(map(type, source)) - {list, tuple, np.ndarray}
        return source if any(
            hasattr(kind, "__len__") and not issubclass(kind, str | bytes) for kind in kinds
        ) else None, 0
    if not hasattr(source, "columns"):
        return None, 0
    if _library(source) == "pandas":
        return [column for _, column in source.items()], 1
    return source.get_columns() if _library(source) == "polars" else source.columns, 1


def _describe(dtype: DType) -> str:
    return {"U": "str", "T": "str", "S": "bytes"}.get(dtype.kind, dtype.name)


def _may_hide_something(array: Array, source: Any, only_integers: bool) -> bool:
    """NumPy gives a mixed list one dtype: large integers turn into floats, and bools into integers."""
    if array.dtype.kind in "fc":
        return only_integers or bool((np.abs(array.real) > 256).any() and _holds(source, int | np.integer))
    return only_integers and array.dtype.kind in "iu" and _holds(source, bool | np.bool_)


def _holds(source: Any, wanted: Any) -> bool:
    if isinstance(source, np.ndarray):
        return issubclass(source.dtype.type, wanted)
    if not isinstance(source, list | tuple):
        return isinstance(source, wanted)
    kinds = set(map(type, source))
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        return any(_holds(item, wanted) for item in source)
    return any(issubclass(kind, wanted) for kind in kinds)


def _from_objects(array: Array, dtype: DType, what: str, only_integers: bool) -> Array:
    """Each type of item is converted by itself, so that none suffers for the others."""
    flat, result = array.ravel(), np.empty(array.size, dtype)
    kinds = list(map(type, flat))
    for kind in dict.fromkeys(kinds):
        chosen = np.array([each is kind for each in kinds])
        items = flat[chosen].tolist()
        if not issubclass(kind, int | float | complex | np.generic) or (only_integers and kind is bool):
            raise InvalidTypeError(f"the {what} must be {dtype.name}; got {items[0]!r:.80}, a {kind.__name__}.")
        if issubclass(kind, int):
            result[chosen] = _from_integers(list(map(operator.index, items)), dtype, what)
        else:
            result[chosen] = as_numbers(np.array(items), dtype, what, only_integers=only_integers)
    return result.reshape(array.shape)


def _from_integers(items: list[int], dtype: DType, what: str) -> Array:
    lowest, highest = min(items), max(items)
    if lowest >= -(2**63) and highest < (2**63 if lowest < 0 else 2**64):
        return _cast(np.array(items, np.int64 if lowest < 0 else np.uint64), dtype, what)
    if kind_of(dtype) not in "fc":
        raise _does_not_fit(lowest if lowest < 0 and (dtype.kind != "i" or highest < 2**63) else highest, dtype, what)
    for item in items:
        if item.bit_length() > 1023 or float(item) != item:
            raise _does_not_fit(item, dtype, what)
    floats = np.array(items, np.float64)
    return _checked(floats, _cast(floats, dtype, what), what)


def _cast(array: Array, dtype: DType, what: str) -> Array:
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        if not np.can_cast(array.dtype, dtype):
            for extreme in (int(array.min()), int(array.max())):
                if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                    raise _does_not_fit(extreme, dtype, what)
        return array.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if kind_of(array.dtype) not in "fc" or kind_of(dtype) not in "fc":
            return _checked(array, result, what)
        if not np.isfinite(result).all() and (lost := np.isfinite(array) & ~np.isfinite(result)).any():
            raise _does_not_fit(array[lost][0], dtype, what)
    return result


def _checked(array: Array, result: Array, what: str) -> Array:
    """`result`, if it equals `array` exactly."""
    if (lost := changed_by_cast(array, result)).any():
        raise _does_not_fit(array[lost][0], result.dtype, what)
    return result


def _does_not_fit(number: Any, dtype: DType, what: str) -> IntegerOverflowError:
    shown = (
        f"an integer of {number.bit_length()} bits" if isinstance(number, int) and number.bit_length() > 200 else number
    )
    return IntegerOverflowError(
        f"the {what} must be {dtype.name}, which cannot hold {shown}. Convert them first, or use another dtype."
    )
