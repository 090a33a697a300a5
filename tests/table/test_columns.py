"""Other libraries' columns as batches."""

import collections
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from shmrt import DenseHashTable

WORDS = ["", "short", "é\0", "a key that is too long for a slot", "short"]
COLUMNS = {
    "arrow": pa.array,
    "arrow slice": lambda items: pa.array([items[-1], *items, items[0]])[1:-1],
    "arrow chunks": lambda items: pa.chunked_array([items[:2], items[2:]]),
    "arrow dictionary": lambda items: pa.array(items).dictionary_encode(),
    "pandas": pd.Series,
    "pandas objects": lambda items: pd.Series(items, dtype=object),
    "pandas nullable": lambda items: pd.Series(items, dtype=object).convert_dtypes(),
    "pandas on arrow": lambda items: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(items))),
    "pandas index": pd.Index,
    "polars": pl.Series,
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_columns_as_keys_and_values(column):
    numbers, raw = [2**62 + 1, -1, 0, 7, -1], [word.encode() for word in WORDS]
    for dtype, items in (("int64", numbers), (str, WORDS), (bytes, raw)):
        table = DenseHashTable(dtype, dtype, data=(column(items), column(items)))
        assert table == dict(zip(items, items, strict=True))
        assert table.lookup(column(items)).tolist() == items
        with pytest.raises(TypeError):
            table.insert(column([items[1], None, items[0]]), items[:3])
        with pytest.raises(TypeError):
            table.lookup(column(numbers if dtype is str else WORDS))
    assert DenseHashTable("int64", object, data=(column(numbers), column(WORDS)))[7] == WORDS[3]


@pytest.mark.parametrize(
    "rows",
    [
        pa.array([[0, 0], [1, 2], [3, 4]], pa.list_(pa.int16(), 2))[1:],
        pa.chunked_array([[[1, 2]], [[3, 4]]]),
        pl.DataFrame([[1, 3], [2, 4]]),
        pa.table({"a": [1, 3], "b": [2, 4]}),
        collections.deque([pd.Series([1, 2]), range(3, 5)]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, 4]])),
        pl.Series([[1, 2], [3, 4]]),
        pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int32, 2)),
        pd.DataFrame([[1, 2], [3, 4]]),
        pd.Series([np.array([1, 2]), np.array([3, 4])]),
        [np.array([1, 2]), np.array([3, 4])],
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_columns_of_vectors(rows):
    table = DenseHashTable("int64", "float32", key_shape=2, value_shape=2, data=(rows, rows))
    assert table[3, 4].tolist() == [3, 4]


@pytest.mark.parametrize(
    "values", [pa.array([0.5, None]), pl.Series([0.5, None]), pd.Series([0.5, None], dtype="Float64")]
)
def test_a_null_is_not_taken_for_nan(values):
    with pytest.raises(TypeError, match="null"):
        DenseHashTable("int64", "float64").insert([1, 2], values)


@pytest.mark.parametrize("column", [pa.array, pl.Series, lambda words: pd.Series(words, dtype="string[pyarrow]")])
def test_no_object_is_made_for_each_key(column):
    words = column([f"word {n}" for n in range(100_000)])
    table = DenseHashTable(str)
    table.contains(words[:1])
    tracemalloc.start()
    table.contains(words)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 25


def test_a_series_is_a_mapping():
    assert DenseHashTable(str, "int64", data=pd.Series({"a": 1, "b": 2})) == {"a": 1, "b": 2}


@pytest.mark.heavy
def test_tensors():
    import torch

    rows = torch.rand(6, 4, requires_grad=True).to(torch.bfloat16)
    table = DenseHashTable(torch.int64, torch.bfloat16, value_shape=4, data=(torch.arange(6), rows))
    out = torch.empty(3, 4, dtype=torch.bfloat16)
    assert table.lookup(torch.arange(6)[::2], out=out) is out
    assert torch.equal(out, rows[::2])
    assert torch.tensor(5) in table


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"a": [2**53 + 1], "b": np.array([1], "u8")}),
        pl.DataFrame({"a": [2**53 + 1], "b": [1.0]}),
        pa.table({"a": [2**53 + 1], "b": [1.0]}),
        [collections.deque([2**53 + 1, 1.0])],
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_columns_of_different_dtypes_do_not_meet_in_a_float(rows):
    assert DenseHashTable("int64", "int64", value_shape=2, data=([0], rows))[0].tolist() == [2**53 + 1, 1]


@pytest.mark.parametrize(
    "rows",
    [
        pl.DataFrame({"a": [None, 0.5]}),
        [np.ma.array([1.0], mask=True), np.ones(1)],
        pa.array([[0.5], [None]]),
        pa.table({"a": pa.DictionaryArray.from_arrays([0, 1], [0.5, None])}),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_a_null_inside_a_row_is_refused(rows):
    with pytest.raises(TypeError, match="null"):
        DenseHashTable("int64", "float64", value_shape=1).insert([1, 2], rows)
