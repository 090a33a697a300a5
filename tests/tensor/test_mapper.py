import gc
import pickle
from multiprocessing.shared_memory import SharedMemory

import ml_dtypes
import msgpack
import numpy as np
import pyarrow as pa
import pytest

from shmrt import RawTensor, TensorMapper, TensorMetadata
from shmrt.errors import CorruptDataError, InvalidArgumentError, InvalidTypeError, OutOfRangeError, ResourceClosedError
from shmrt.tensor.dtypes import BYTES, STRING, as_dtype, item_type, spell_dtype

NUMPY_2_TEXT = ["T"] if hasattr(np.dtypes, "StringDType") else []
NUMERIC = [
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


@pytest.mark.parametrize(
    "spec",
    [*NUMERIC, ">f4", "M8[3ns]", "U7", "S2", "V3", *NUMPY_2_TEXT, "longdouble", "q", object, str, bytes, ("f4", (2, 3)),
     [(("title", "a"), ">i2"), ("b", [("c", ml_dtypes.bfloat16, (2,))])], np.dtype("u1,f8", align=True)],
    ids=str,
)  # fmt: skip
def test_a_dtype_survives_its_spelling(spec):
    dtype = as_dtype(spec)
    spelling = spell_dtype(dtype)
    assert msgpack.unpackb(msgpack.packb(spelling)) == spelling
    again = as_dtype(spelling)
    assert (again, again.isalignedstruct, item_type(again)) == (dtype, dtype.isalignedstruct, item_type(dtype))


def test_spellings_of_strings_and_of_nonsense():
    assert as_dtype("string") is as_dtype(str) is as_dtype("str") is STRING and as_dtype(bytes) is BYTES
    assert [spell_dtype(as_dtype(spec)) for spec in (int, "q", float, bool)] == ["int64", "int64", "float64", "bool"]
    for nonsense in ("float33", None, 5, "a,("):
        with pytest.raises(InvalidTypeError, match="is not a dtype"):
            as_dtype(nonsense)


METADATA = [
    (TensorMetadata((2, 3), 24), "1208120208021202080318" + "18"),
    (TensorMetadata((), 8), "12001808"),
    (TensorMetadata(None, 8), "1808"),
    (TensorMetadata(), ""),
    (TensorMetadata((None, 0)), "120f120b08ffffffffffffffffff011200"),
    (TensorMetadata(unknown_rank=True), "12021801"),
]


@pytest.mark.parametrize(("metadata", "wire"), METADATA, ids=repr)
def test_metadata_converts_both_ways(metadata, wire):
    assert metadata.to_proto().hex() == wire
    assert TensorMetadata.from_proto(bytes.fromhex(wire)) == metadata
    assert TensorMetadata.from_bytes(metadata.to_bytes()) == metadata == pickle.loads(pickle.dumps(metadata))
    assert metadata.has_tensor_shape == wire.startswith("12")


@pytest.mark.heavy
def test_tensorflow_agrees_on_metadata():
    from tensorflow.core.protobuf import snapshot_pb2

    for metadata, _ in METADATA:
        theirs = snapshot_pb2.TensorMetadata.FromString(metadata.to_proto())
        assert theirs.HasField("tensor_shape") == metadata.has_tensor_shape
        assert tuple(dim.size for dim in theirs.tensor_shape.dim) == (metadata.tensor_shape or ())
        assert TensorMetadata.from_proto(theirs.SerializeToString()) == metadata


def test_metadata_checks_its_fields():
    assert TensorMetadata([2, 3], dtype="float16").tensor_size_bytes == 12
    assert TensorMetadata([None, 3], dtype="float16").tensor_shape == (-1, 3)
    for arguments in [((-2,),), ((1.5,),), ((1,), -1), ((1,), "8"), ([1] * 100,)]:
        with pytest.raises(InvalidArgumentError):
            TensorMetadata(*arguments)
    for load in (TensorMetadata.from_bytes, TensorMetadata.from_proto):
        with pytest.raises(CorruptDataError):
            load(b"\x12\xff")


@pytest.mark.parametrize("dtype", NUMERIC)
def test_dense_views_share_the_buffer(dtype):
    buffer = bytearray(200)
    mapper, raw = TensorMapper.for_dtype(dtype), RawTensor(buffer, TensorMetadata((2, 3), dtype=dtype))
    mapper.map_dense(raw)[1, 2] = 1
    assert np.frombuffer(buffer, as_dtype(dtype), 6).tolist() == [0, 0, 0, 0, 0, 1]
    assert mapper.native_handle(raw) == buffer[: 6 * as_dtype(dtype).itemsize]
    assert pickle.loads(pickle.dumps(mapper)) is mapper


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors(shape):
    mapper = TensorMapper.for_dtype("int32")
    assert np.array_equal(mapper.map_dense(mapper.to_raw(np.full(shape, 7))), np.full(shape, 7))


def test_bfloat16_rounds_and_keeps_nan():
    mapper = TensorMapper.for_dtype("bfloat16")
    low_nan = np.array([0x7F800001], np.uint32).view(np.float32)[0]
    view = mapper.map_dense(mapper.to_raw(np.array([1.0 + 0.75 / 128, low_nan], np.float32)))
    assert view[0] == 1 + 1 / 128 and np.isnan(view[1])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [256]),
        ("int8", np.array([200])),
        ("int64", [1.5]),
        ("f4", [1j]),
        ("f4", ["1.5"]),
        ("f4", [None]),
        ("f2", [1e9]),
    ],
)
def test_a_change_of_value_is_refused(dtype, values):
    with pytest.raises(InvalidTypeError):
        TensorMapper.for_dtype(dtype).to_raw(values)


def test_buffers_that_cannot_hold_the_tensor_are_refused():
    with pytest.raises(InvalidArgumentError, match="23 bytes is too small"):
        RawTensor(bytes(23), TensorMetadata((2, 3), 24, "float32"))
    with pytest.raises(InvalidArgumentError, match="needs at least 24"):
        RawTensor(bytes(99), TensorMetadata((2, 3), 20, "float32"))
    with pytest.raises(InvalidArgumentError, match="needs at least 48"):
        TensorMapper.for_dtype("int64").map_dense(RawTensor(bytes(99), TensorMetadata((2, 3), 24)))
    with pytest.raises(InvalidArgumentError, match="fully known shape"):
        RawTensor(bytes(99), TensorMetadata((-1, 3), 24, "float32"))
    for buffer in ("text", np.zeros(99)[::2], memoryview(bytes(99))[::2], np.zeros(9, object)):
        with pytest.raises(InvalidTypeError):
            RawTensor(buffer, TensorMetadata((2,), dtype="int8"))
    with pytest.raises(InvalidTypeError, match="int32 cannot map a tensor of float32"):
        TensorMapper.for_dtype("int32").map_dense(RawTensor(bytes(4), TensorMetadata((), 4, "float32")))


def test_a_view_outlives_release_close_and_unlink():
    segment, mapper = SharedMemory(create=True, size=4096), TensorMapper.for_dtype("int64")
    with mapper.to_raw([1, 2, 3], segment) as raw:
        view = mapper.map_dense(raw)
    assert segment.buf[8] == 2
    segment.close()
    segment.unlink()
    for use in (mapper.native_handle, mapper.map_dense, lambda raw: RawTensor(segment, raw.metadata)):
        with pytest.raises(ResourceClosedError):
            use(raw)
    del raw
    gc.collect()
    view += 1
    assert view.tolist() == [2, 3, 4]


def test_strings_are_read_in_place_from_an_unaligned_copy():
    items = np.array([["a\0", b"\xff\0", ""], ["é\ud800", "x" * 300, b""]], object)
    mapper = TensorMapper.for_dtype("string")
    raw = mapper.to_raw(items)
    buffer = bytearray(b"." + mapper.native_handle(raw))
    view = mapper.map_dense(RawTensor(memoryview(buffer)[1:], raw.metadata))
    assert view.tolist() == items.tolist() == [row.tolist() for row in view]
    assert view[1, 0] == "é\ud800" and view[:, ::-2].tolist() == items[:, ::-2].tolist()
    buffer[1 + 48] = ord("b")
    assert view[0, 0] == "b\0"
    with pytest.raises(OutOfRangeError):
        view[2]
    with pytest.raises(InvalidTypeError):
        mapper.to_raw(["a", 1])
    assert mapper.map_dense(mapper.to_raw("one"))[()] == "one"


@pytest.mark.parametrize("word", [2**63, 4 * 100, 4 * 3 + 2, 4 * 8 + 3])
def test_damaged_string_offsets_raise_and_nothing_is_unpickled(word):
    raw = RawTensor(word.to_bytes(8, "little") + b"K\x01.\0\0\0\0\0", TensorMetadata((1,), 16, bytes))
    with pytest.raises(CorruptDataError):
        TensorMapper.for_dtype(bytes).map_dense(raw)[0]


def test_map_sparse_joins_three_raw_tensors_without_copying():
    int64, float32 = TensorMapper.for_dtype("int64"), TensorMapper.for_dtype("float32")
    parts = int64.to_raw([[0, 1], [2, 0]]), float32.to_raw([1.5, 2.5]), int64.to_raw([3, 2])
    sparse = float32.map_sparse(*parts)
    assert np.shares_memory(sparse.values, parts[1].memory) and np.shares_memory(sparse.indices, parts[0].memory)
    assert sparse.nbytes == sum(part.nbytes for part in parts)
    for part in parts:
        part.release()
    assert sparse.to_dense().tolist() == [[0, 1.5], [0, 0], [2.5, 0]]


def test_times_are_not_cut_to_a_coarser_unit():
    seconds = TensorMapper.for_dtype("M8[s]")
    assert seconds.convert(np.array([2000, "NaT"], "M8[ms]")).astype(str).tolist() == ["1970-01-01T00:00:02", "NaT"]
    with pytest.raises(InvalidTypeError, match="unit"):
        seconds.convert(np.array([2001], "M8[ms]"))


@pytest.mark.parametrize(
    ("dtype", "fits", "wraps"),
    [
        ("int4", np.array([7]), np.array([8])),
        ("i1,f4", np.array([(127, 0.1)], "i8,f8"), np.array([(128, 0.1)], "i8,f8")),
    ],
)
def test_no_kind_of_integer_wraps(dtype, fits, wraps):
    mapper = TensorMapper.for_dtype(dtype)
    assert mapper.convert(fits).tobytes() == fits.astype(mapper.dtype).tobytes()
    with pytest.raises(TypeError, match="would change"):
        mapper.convert(wraps)


@pytest.mark.parametrize(("dtype", "exact"), [("float32", 2**24), ("float64", 2**53), ("bfloat16", 256), ("c8", 2**24)])
def test_an_integer_is_not_rounded_to_a_float(dtype, exact):
    mapper = TensorMapper.for_dtype(dtype)
    assert complex(mapper.convert([exact])[0]) == exact
    for given in ([exact + 1], np.array([exact + 1]), pa.array([1, None])):
        with pytest.raises(InvalidTypeError, match=r"rounded|null"):
            mapper.convert(given)
