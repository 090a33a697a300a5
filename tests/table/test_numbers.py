"""The compiled conversions must give what the careful ones give, or leave the matter to them."""

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

import shmrt
from shmrt import DenseHashTable
from shmrt.table.convert import as_numbers

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64", "complex64"]
EDGES = [sign * 2**power + step for sign in (1, -1) for power in (0, 7, 16, 24, 31, 53, 63, 64) for step in (-1, 0, 1)]
PYTHON_NUMBERS = st.sampled_from([*EDGES, True, False, 0.1, -0.0, 3.0, 1e39, float("inf"), float("nan")])


def as_numpy(number, dtype):
    with np.errstate(all="ignore"):
        return np.array(number if abs(number) < 2**63 else float(number)).astype(dtype)[()]


NUMBERS = PYTHON_NUMBERS | st.builds(as_numpy, PYTHON_NUMBERS, st.sampled_from(DTYPES))
ARRAYS = st.builds(
    lambda numbers, dtype: np.array([as_numpy(number, dtype) for number in numbers], dtype)[::-1],
    st.lists(PYTHON_NUMBERS, min_size=2, max_size=2),
    st.sampled_from([*DTYPES, ">i4", ">f8"]),
)
PAIRS = st.tuples(NUMBERS, NUMBERS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_come_out_as_the_careful_conversion_gives_them(dtype):
    table = DenseHashTable("int64", dtype, value_shape=2)

    @settings(max_examples=300)
    @given(PAIRS | PAIRS.map(list) | ARRAYS)
    def check(value):
        try:
            expected = as_numbers(value, np.dtype(dtype), "values", only_integers=False)
        except shmrt.InvalidArgumentError as error:
            with pytest.raises(type(error)):
                table[0] = value
        else:
            table[0] = value
            assert np.array_equal(table[0], expected, equal_nan=True)

    with table:
        check()


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_number_stands_for_a_whole_value(dtype, shape):
    table = DenseHashTable("int64", dtype, value_shape=shape, default_value=1)
    assert np.array_equal(table.lookup([5, 6]), np.ones((2, *shape)))
    assert np.array_equal(table.lookup([5, 6], default=0), np.zeros((2, *shape)))


@pytest.mark.parametrize("keys", [True, np.True_, [1, True], (1, 2.0), np.timedelta64(1), np.ones(2), np.ones(2, bool)])
def test_only_integers_are_keys(keys):
    with pytest.raises(shmrt.InvalidTypeError):
        DenseHashTable("int64").contains(keys)


def test_lists_that_are_not_rectangular():
    loop = []
    loop.append(loop)
    for keys in ([[1, 2], [3]], [[1], 2], [1, [2]], [[0] * 10**6, *[[0]] * 10**6], loop):
        with pytest.raises(shmrt.InvalidArgumentError):
            DenseHashTable("int64").contains(keys)
    pairs = np.empty(2, object)
    pairs[:] = [["a", "b"], ["c", "d"]]
    for keys in ([["a"], "b"], ["a", ["b"]], pairs):
        with pytest.raises(shmrt.InvalidArgumentError):
            DenseHashTable(str).contains(keys)
