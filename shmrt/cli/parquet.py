"""Two columns of a Parquet file, as the keys and values of a table."""

from pathlib import Path
from typing import Any

import numpy as np

from shmrt.cli.repeats import first_repeat
from shmrt.errors import CorruptDataError, DuplicateKeyError, InvalidArgumentError, InvalidTypeError
from shmrt.extras import require
from shmrt.table.convert import as_numbers
from shmrt.tensor.dtypes import Array


def read_columns(file: Path, key: str | None, value: str | None) -> tuple[dict[str, Any], Any, Any]:
    """The table's dtypes and shapes, as its constructor takes them, and the two Arrow columns."""
    arrow = require("pyarrow", extra="arrow")
    try:
        with file.open("rb") as stream, require("pyarrow.parquet", extra="arrow").ParquetFile(stream) as parquet:
            key, value = _choose(_index_first(parquet.schema_arrow), key, value, str(file))
            columns = parquet.read(list(dict.fromkeys([key, value])))
    except (arrow.ArrowException, OSError) as error:
        raise CorruptDataError(f"{str(file)!r} cannot be read as Parquet: {str(error).strip()}") from None
    schema, chosen = {}, []
    for side, name in (("key", key), ("value", value)):
        column, where = columns[name], f"{str(file)!r}, column {name!r}"
        if arrow.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if column.null_count:
            row = column.is_null().index(True).as_py() + 1
            raise InvalidTypeError(f"{where}, row {row}: the {side} is null. Drop or fill such rows.")
        schema[f"{side}_dtype"], schema[f"{side}_shape"] = _item_form(arrow, column, where, is_key=side == "key")
        chosen.append(column)
    keys, values = chosen
    if repeat := first_repeat(_hashes(keys, schema["key_dtype"]), lambda row: repr(keys[row].as_py())):
        row, first = repeat
        raise DuplicateKeyError(
            f"{str(file)!r}, row {row + 1}: the key {keys[row].as_py()!r:.80} repeats row {first + 1}. "
            "Remove one of them."
        )
    return schema, keys, values


def _index_first(schema: Any) -> list[str]:
    """The columns as pandas shows them. It stores a frame's index last."""
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    return sorted(schema.names, key=lambda name: name not in index)


def _choose(names: list[str], key: str | None, value: str | None, file: str) -> tuple[str, str]:
    for name in (key, value):
        if name is not None and names.count(name) != 1:
            raise InvalidArgumentError(f"{file!r} has no single column {name!r}. Its columns are {names}.")
    # pandas saves the row numbers of a filtered frame under such a name.
    others = [name for name in names if name not in (key, value) and not name.startswith("__index_level_")]
    if key is None or value is None:
        if len(set(others)) != len(others) or len(others) != (key, value).count(None):
            raise InvalidArgumentError(f"{file!r} has the columns {names}. Choose two with --key and --value.")
        return others[0] if key is None else key, others[-1] if value is None else value
    return key, value


def _item_form(arrow: Any, column: Any, where: str, *, is_key: bool) -> tuple[Any, tuple[int, ...]]:
    """The dtype and shape of one row. Lists take the length of the first."""
    kind, items, shape, types = column.type, column.slice(0, 1), [], arrow.types
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind, items = kind.value_type, arrow.chunked_array([chunk.flatten() for chunk in items.chunks], kind.value_type)
        shape.append(len(items))
        items = items.slice(0, 1)
    if types.is_integer(kind) or (not is_key and (types.is_floating(kind) or types.is_boolean(kind))):
        return items.to_numpy().dtype, tuple(shape)
    if not shape and not types.is_nested(kind) and ("string" in str(kind) or "binary" in str(kind)):
        return str if "string" in str(kind) else bytes, ()
    allowed = "keys are integers" if is_key else "values are numbers, booleans"
    raise InvalidTypeError(f"{where} holds {column.type}, but a table's {allowed}, lists of those, text or bytes.")


def _hashes(keys: Any, dtype: Any) -> Array:
    if not len(keys):
        return np.zeros(0)
    if dtype in (str, bytes):
        return np.concatenate([chunk.indices for chunk in keys.dictionary_encode().chunks])
    numbers = as_numbers(keys, dtype, "keys", only_integers=True).reshape(len(keys), -1)
    if numbers.shape[1] == 1:
        return numbers.ravel()
    return numbers.astype(np.uint64) @ np.random.default_rng(0).integers(0, 2**64, numbers.shape[1], np.uint64)
