import collections
import dataclasses
import datetime
import subprocess
import sys
import warnings

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.tensor.dtypes import is_plain
from shmrt.tensor.nest import Blank, flatten, unflatten
from shmrt.tensor.ragged import RaggedTensor
from shmrt.tensor.sparse import SparseTensor

Pair = collections.namedtuple("Pair", "left right")
RECORD = np.dtype([("id", ">i4"), ("name", "S3"), ("xy", "f4", (2,)), ("weight", ml_dtypes.bfloat16)])


@dataclasses.dataclass
class Sample:
    image: object
    label: object


def ship(value, writable=True):
    """What the staging map does: copy every array and rebuild the value around the copies."""
    structure, arrays, _ = flatten(value)
    msgpack.unpackb(structure)
    assert all(type(array) in (np.ndarray, Blank) and is_plain(array.dtype) for array in arrays)
    copies = [np.zeros(a.shape, a.dtype) if type(a) is Blank else np.array(a, order="C") for a in arrays]
    for copy in copies:
        copy.flags.writeable = writable
    return unflatten(structure, copies), copies


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        if sent.dtype.hasobject:
            assert_same(got.tolist(), sent.tolist())
        elif sent.dtype.char in "gG" or sent.dtype.names:
            assert np.array_equal(got, sent)  # padding bytes may differ
        else:
            assert got.tobytes() == sent.tobytes()
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        assert len(got) == len(sent)
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, float | complex):
        assert repr(got) == repr(sent)
    else:
        assert got == sent


def objects(*items):
    return np.fromiter(items, object)


FIXED_WIDTH = [
    np.arange(6).reshape(2, 3).T,
    np.arange(10.0)[::-3],
    np.zeros((0, 3), np.float16),
    np.array(True),
    np.arange(6, dtype=">i4")[::2],
    np.array(1 + 2j, ">c16"),
    np.array(["2020-01-01", "NaT"], "M8[D]"),
    np.array([1, 2], "m8[25ms]"),
    np.asfortranarray([["a", "bcd"], ["é", ""]]),
    np.array([b"abc", b"d"])[::-1],
    np.zeros((2, 0), "U5"),
    np.arange(6).astype(ml_dtypes.bfloat16)[::2],
    np.arange(3).astype(ml_dtypes.float8_e4m3fn),
    np.ones((3, 2), RECORD)[::2],
    np.ones((), np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    np.ones(2, RECORD)[["xy", "id"]],
]
OTHERS = [
    *(None, True, 0, -(2**63), 2**63, -(2**9000), 1.5, float("nan"), -0.0, 1j),
    *("", "a\0", "é\ud800", "x" * 5000, "é" * 5000, b"", b"\0" * 5000, bytearray(b"ab")),
    *([], (), {}, [[], [[]]], {(1, "a"): 2, None: [], 2**70: 1, b"k": 2, 1.5: 3, frozenset([1]): 4}),
    *(np.dtype(code).type(1) for code in "?bBhHiIlLqQefdgFDG"),
    *(np.str_("a"), np.bytes_(b"a"), np.datetime64("2020-01-01"), ml_dtypes.bfloat16(1.5)),
    Pair(np.arange(3), Pair(1, "b")),
    collections.OrderedDict(b=1, a=np.ones(2)),
    collections.defaultdict(list, a=[np.ones(2)]),
    {1, 2},
    datetime.date(2020, 1, 2),
    objects("a\0", b"b\0", "\ud800", "").reshape(2, 2).T,
    objects(),
    np.array(b"x", object),
    objects(1, None, [2], np.arange(3), (1, 2)),
    np.zeros(2, [("a", object), ("b", "i4")]),
    np.zeros(2, []),
    SparseTensor([[0, 1], [2, 0]], [b"a", b"\0"], [3, 3]),
    RaggedTensor.from_rows([[[1], []], [[2, 3]]]),
    np.ones(3, RECORD).view(np.recarray),
]
if hasattr(np.dtypes, "StringDType"):  # from NumPy 2
    OTHERS += [np.array([["a", "é" * 40]], "T"), np.array(["a", None], np.dtypes.StringDType(na_object=None))]


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("value", FIXED_WIDTH + OTHERS, ids=lambda value: type(value).__name__)
def test_values_come_back_exactly(value, writable):
    assert_same(ship(value, writable)[0], value)
    assert_same(ship({"k": [value, (value,)]}, writable)[0], {"k": [value, (value,)]})


@pytest.mark.parametrize("array", [array for array in FIXED_WIDTH if array.size], ids=lambda array: str(array.dtype))
def test_fixed_width_arrays_are_copied_in_neither_direction(array):
    _, (part,), nbytes = flatten(array)
    assert np.shares_memory(part, array) and nbytes == array.nbytes
    value, (copy,) = ship(array)
    assert np.shares_memory(value, copy) and value.flags.writeable


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
leaves = scalars | npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, min_side=0))


@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner)))
def test_random_nests_come_back_exactly(value):
    assert_same(ship(value)[0], value)


def test_nbytes_counts_payloads_only():
    assert flatten({"key": np.zeros(5, "i2"), 7: ["é", b"abc", 1, 2.0, None, np.float32(1)]})[2] == 10 + 2 + 3 + 16 + 4
    assert flatten(Pair(b"x" * 5000, "y" * 5000))[2] == 10_000


def test_arrays_inside_other_objects_are_not_pickled():
    image = np.arange(200_000).reshape(400, 500)[:, ::2]
    masked = np.ma.masked_less(np.arange(5000), 2)
    structure, arrays, nbytes = flatten(Sample(image, [image, masked]))
    assert arrays[0] is image and len(structure) < 1000 and nbytes < image.nbytes + 5000 * 9 + 1000
    value, copies = ship(Sample(image, [image, masked]))
    assert value.image is copies[0] is value.label[0]
    assert value.label[1].tolist() == masked.tolist()


def test_out_of_band_buffers_travel_as_arrays():
    pyarrow = pytest.importorskip("pyarrow")
    column = pyarrow.array(range(10_000))
    assert len(flatten(column)[0]) < 1000
    assert ship(column)[0].equals(column)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", ">i2", "M8[s]", RECORD, "U3"], ids=str)
def test_a_blank_becomes_a_view_of_the_array_allocated_for_it(dtype):
    blank = Blank((2, 3), dtype)
    assert flatten(blank)[2] == 6 * np.dtype(dtype).itemsize
    value, (copy,) = ship([Sample(blank, 1)])
    assert (value[0].image.shape, value[0].image.dtype) == ((2, 3), np.dtype(dtype))
    assert np.shares_memory(value[0].image, copy)


@pytest.mark.parametrize(("shape", "dtype"), [((2,), "string"), ((-1,), "i4"), ((2**40, 2**40), "i4"), ((1.5,), "i4")])
def test_impossible_blanks_are_refused(shape, dtype):
    with pytest.raises(InvalidArgumentError):
        Blank(shape, dtype)


def test_cycles_and_absurd_nesting_are_refused():
    cycle = [1]
    cycle.append({"again": cycle})
    with pytest.raises(InvalidArgumentError, match="contains itself"):
        flatten(cycle)
    deep = []
    for _ in range(240):
        deep = [deep]
    assert ship(deep)[0] == deep
    for _ in range(20):
        deep = [deep]
    with pytest.raises(InvalidArgumentError, match="250 levels"):
        flatten(deep)


def test_lists_that_share_one_another_are_refused_before_they_fill_memory():
    doubling = []
    for _ in range(60):
        doubling = [doubling, doubling]
    with pytest.raises(InvalidArgumentError, match="134,217,728 items"):
        flatten(doubling)
    rows = [list(range(1000))] * 1200
    assert ship(rows)[0] == rows


def test_an_unpicklable_object_is_named():
    with pytest.raises(InvalidTypeError, match="a function cannot be passed"):
        flatten({"f": lambda: 1})


def test_torch_is_not_imported_for_values_without_tensors():
    code = (
        "import sys; from shmrt.tensor.nest import *; flatten([{1}, Blank(1, 'i4')]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_tensors_come_back_as_tensors():
    import torch

    dense = torch.arange(12.0).reshape(3, 4)
    for sent in [
        *(dense, dense.T, dense[:0], dense[1, 1], dense.bool(), dense.clone().requires_grad_()),
        *(dense.bfloat16().T, dense[0, 1].bfloat16(), dense.to(torch.float8_e5m2), (dense * 1j).conj()),
        *(dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), dense.to_sparse_csc()),
        torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True),
        torch.nn.Parameter(dense),
    ]:
        got = ship(sent)[0]
        assert (type(got), got.dtype, got.layout) == (type(sent), sent.dtype, sent.layout)
        assert got.requires_grad == sent.requires_grad
        assert torch.equal(got.to_dense().to(torch.complex64), sent.to_dense().to(torch.complex64))
    got, (copy,) = ship(Sample(dense, 1))
    assert got.image.data_ptr() == copy.ctypes.data
    for dtype in (torch.bfloat16, "bfloat16", np.dtype("int32"), torch.bool):
        got, (copy,) = ship(Blank((2, 3), dtype, tensor=True))
        assert got.shape == (2, 3) and got.data_ptr() == copy.ctypes.data and str(dtype) in str(got.dtype)
    with warnings.catch_warnings(action="error"):
        got, (copy,) = ship(dense, writable=False)
    got += 1
    assert np.array_equal(copy, dense)
