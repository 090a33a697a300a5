"""LMDBDataset gives what a py-lmdb cursor gives, by every way in."""

import os
import random
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shmrt
from shmrt import LMDBDataset
from shmrt.datasets import unpack_records
from tests.datasets.databases import (
    ENGINES,
    evict,
    make,
    make_empty,
    mixed,
    numbered,
    open_for_writing,
    read_with_cursor,
)
from tests.support.processes import segment_files

engines = pytest.mark.parametrize("engine", ENGINES)


def assert_serves(dataset, records):
    assert list(dataset) == records
    assert list(dataset.keys()) == [key for key, _ in records]
    assert list(dataset.values()) == [value for _, value in records]
    assert len(dataset) == len(records)
    assert dataset[:] == records
    order = random.Random(0).choices(range(-len(records), len(records)), k=min(len(records), 1500))
    shuffled = [records[position] for position in order]
    assert [dataset[position] for position in order] == shuffled
    assert dataset.read_batch(order) == dataset.__getitems__(np.array(order, np.int64)) == shuffled
    assert unpack_records(dataset.record_sizes(order), dataset.read_packed(order)) == shuffled
    values = {}
    for key, value in records:
        values.setdefault(key, []).append(value)
    for key in {key for key, _ in shuffled[:200]}:
        assert (dataset.get(key), dataset.get_all(key), key in dataset) == (values[key][0], values[key], True)
        for near in (key + b"\0", key[:-1], key[::-1]):
            assert dataset.get_all(near) == values.get(near, [])
            assert dataset.get(near, "absent") == values.get(near, ["absent"])[0]
    for key, _ in shuffled[:10]:
        for prefix in (key[:1], key[:-1], key, key + b"\xff"):
            assert list(dataset.items(prefix)) == [record for record in records if record[0].startswith(prefix)]


@engines
@pytest.mark.parametrize("subdir", [True, False])
def test_every_way_in_agrees_with_a_cursor(tmp_path, engine, subdir):
    path = make(tmp_path / "données", mixed(3000), lib_version=engine, subdir=subdir)
    with LMDBDataset(path) as dataset:
        assert_serves(dataset, read_with_cursor(path))
        assert dict(dataset) == dict(read_with_cursor(path))
        assert dataset.summary()["format_versions"] == [1 + 2 * engine]


@pytest.mark.parametrize(("engine", "page_size"), [(0, 16384), (0, 32768), (1, 16384), (1, 32768), (1, 65536)])
def test_files_from_machines_with_larger_pages(tmp_path, engine, page_size):
    path = make_empty(tmp_path / "db", page_size, engine)
    records = dict(mixed(1500)) | {b"%d" % size: bytes(size) for size in range(page_size // 2 - 40, 2 * page_size, 997)}
    with open_for_writing(path, subdir=False) as environment:
        assert environment.stat()["psize"] == page_size
        trees = {
            name: environment.open_db(name, dupsort=True, dupfixed=name == b"packed") for name in (b"loose", b"packed")
        }
        with environment.begin(write=True) as transaction:
            transaction.cursor().putmulti(records.items())
            for tree in trees.values():
                for number in range(12_000):
                    transaction.put(b"%d" % number.bit_length(), b"%08d" % number, db=tree)
    assert_serves(LMDBDataset(path), sorted(records.items()))
    for name in trees:
        assert_serves(LMDBDataset(path, name), read_with_cursor(path, name))


@engines
def test_a_deep_tree_with_the_longest_keys(tmp_path, engine):
    records = [(b"%d" % number * 511, b"%d" % number) for number in range(3000)]
    path = make(
        tmp_path / "db", [(key[: 511 - len(value)] + value, value) for key, value in records], lib_version=engine
    )
    assert_serves(LMDBDataset(path), read_with_cursor(path))


TREES = [
    {},
    {"reverse_key": True},
    {"integerkey": True},
    {"dupsort": True},
    {"dupsort": True, "dupfixed": True},
    {"dupsort": True, "integerdup": True, "integerkey": True},
]


@engines
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(flags=st.sampled_from(TREES), seed=st.integers(0, 1000), commits=st.integers(1, 4))
def test_sub_databases_of_every_kind_after_puts_and_deletes(tmp_path_factory, engine, flags, seed, commits):
    path, draw = tmp_path_factory.mktemp("db"), random.Random(seed)
    fixed = flags.get("dupfixed") or flags.get("integerdup")
    keys = [draw.randbytes(8 if flags.get("integerkey") else draw.randint(1, 30)) for _ in range(300)]
    with open_for_writing(path, lib_version=engine) as environment:
        tree = environment.open_db(b"tree", **flags)
        for _ in range(commits):
            with environment.begin(write=True, db=tree) as transaction:
                for key in draw.sample(keys, 30):
                    transaction.delete(key)
                # A few keys get so many duplicates that they need a tree of their own.
                for key in draw.choices(keys, [300, 100, 10, 10] + [1] * 296, k=1500):
                    transaction.put(key, draw.randbytes(8 if fixed else draw.randint(1, 200)))
    with LMDBDataset(path, "tree") as dataset:
        assert_serves(dataset, read_with_cursor(path, b"tree"))


@engines
def test_names_of_sub_databases_are_never_records(tmp_path, engine):
    records = [*numbered(500), (b"looks like a tree", bytes(40) + b"\xff" * 8)]
    path = make(tmp_path / "db", records, lib_version=engine)
    names = [b"0", b"00000250x", "zèbre".encode()]
    with open_for_writing(path) as environment:
        for name in names:
            tree = environment.open_db(name)
            with environment.begin(write=True, db=tree) as transaction:
                transaction.put(b"inner", name)
    with LMDBDataset(path) as dataset:
        assert_serves(dataset, records)
        assert dataset.databases() == names
        assert [dataset.get(name + end) for name in names for end in (b"", b"\0")] == [None] * 6
    assert list(LMDBDataset(path, db="zèbre")) == [(b"inner", "zèbre".encode())]
    for name in ("absent", "looks like a tree"):
        with pytest.raises(shmrt.MissingKeyError, match=r"no sub-database named .*00000250x"):
            LMDBDataset(path, db=name)


@engines
def test_an_empty_database_yields_nothing(tmp_path, engine):
    open_for_writing(tmp_path, lib_version=engine).close()
    with LMDBDataset(tmp_path) as dataset:
        assert_serves(dataset, [])
        assert dataset.get(b"key") is None
        assert dataset.as_array("float32", (3,)).read_batch([]).shape == (0, 3)
        assert list(shmrt.LMDBSamples(tmp_path)) == []
        with pytest.raises(IndexError):
            dataset[0]


def test_many_files_of_both_formats_and_forms(tmp_path):
    parts = [mixed(300, seed=1), [], numbered(1), mixed(500, seed=2), []]
    paths = [
        make(tmp_path / f"{number}.lmdb", records, lib_version=number % 2, subdir=number % 3 == 0)
        for number, records in enumerate(parts)
    ]
    (tmp_path / "notes.txt").write_text("not a shard")
    assert_serves(LMDBDataset(tmp_path), [record for part in parts for record in part])
    spelled = (os.fsencode(paths[3] / "data.mdb"), str(paths[2]), paths[3])
    assert_serves(LMDBDataset(iter(spelled)), parts[3] + parts[2] + parts[3])


def test_real_databases_agree_with_a_cursor(shared_data):
    folders = sorted((shared_data / "lmdb").iterdir())
    before = sorted(shared_data.glob("lmdb/*/*"))
    for folder in folders:
        assert_serves(LMDBDataset(folder), read_with_cursor(folder))
    assert len(folders) >= 6
    assert sorted(shared_data.glob("lmdb/*/*")) == before


def test_iteration_and_keys_need_no_index(tmp_path):
    before = segment_files()
    with LMDBDataset(make(tmp_path / "db", [("é".encode(), b"accent"), *numbered(100)])) as dataset:
        assert sum(1 for _ in dataset) == 101
        assert dataset.get("é") == dataset.get(bytearray("é".encode())) == b"accent"
        assert segment_files() == before
        assert len(dataset) == 101
        assert segment_files() > before
    assert segment_files() == before


def test_positions_come_in_any_integer_form(tmp_path):
    records = numbered(100)
    dataset = LMDBDataset(make(tmp_path / "db", records))
    expected = [records[9], records[6], records[3]]
    forms = [(9, 6, 3), range(9, 0, -3), [np.int8(9), 6, 3], np.arange(10)[9:0:-3]]
    for indices in forms + [np.array([9, 6, 3], dtype) for dtype in ("u1", "i4", "u8", ">i8")]:
        assert dataset.read_batch(indices) == expected
    assert dataset[9:0:-3] == expected
    assert dataset[np.uint8(9)] == records[9]
    for indices in ([100], [-101], [1 << 70], [0, -(1 << 70)], np.array([(1 << 64) - 1], np.uint64), range(1 << 50)):
        with pytest.raises(shmrt.OutOfRangeError):
            dataset.read_batch(indices)
    for indices in ([1.0], np.array([True, False]), [[1]], [[1], 2], 3, None, "12", [b"00000001"]):
        with pytest.raises(shmrt.InvalidTypeError, match="integers"):
            dataset.read_batch(indices)
    with pytest.raises(shmrt.InvalidTypeError, match="integer"):
        dataset[1.0]
    with pytest.raises(shmrt.MissingKeyError, match="absent"):
        dataset["absent"]
    with pytest.raises(shmrt.InvalidTypeError, match="bytes or str"):
        dataset.get(1)


def test_what_was_read_outlives_close(tmp_path):
    records = numbered(100, size=5000)
    dataset = LMDBDataset(make(tmp_path / "db", records))
    arrays = dataset.as_array("uint8")
    record, batch, array, iterator = dataset[3], dataset.read_batch([4]), arrays[5], iter(dataset)
    dataset.close()
    dataset.close()
    assert (record, batch, array.tobytes(), list(iterator)) == (records[3], [records[4]], records[5][1], records)
    for use in (len, list, lambda d: d[0], lambda d: d.get(b"a"), LMDBDataset.refresh, lambda _: arrays[0]):
        with pytest.raises(shmrt.ResourceClosedError):
            use(dataset)


def test_summary(tmp_path):
    path = make(tmp_path / "db", {b"a": b"12345", b"bc": bytes(9000)})
    assert LMDBDataset([path, make(tmp_path / "empty", {})]).summary() == {
        "files": 2,
        "file_bytes": sum(file.stat().st_size for file in tmp_path.glob("*/data.mdb")),
        "format_versions": [1],
        "databases": [],
        "records": 2,
        "key_bytes": 3,
        "value_bytes": 9005,
        "smallest_value": 5,
        "largest_value": 9000,
    }


def test_packed_batches_check_their_buffers(tmp_path):
    dataset = LMDBDataset(make(tmp_path / "db", {b"k": b"value"}))
    assert dataset.read_packed([0], out=np.zeros(6, np.uint8)).tobytes() == b"kvalue"
    for out in (np.zeros(5, np.uint8), np.zeros(12, np.uint8)[::2], np.frombuffer(bytes(6), np.uint8), bytearray(6)):
        with pytest.raises(shmrt.InvalidArgumentError, match="out must"):
            dataset.read_packed([0], out=out)
    for sizes in ([[1, 6]], [[-1, 2]], [[2, -1]]):
        with pytest.raises(shmrt.InvalidArgumentError, match="more bytes"):
            unpack_records(np.array(sizes), np.zeros(6, np.uint8))


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (2, 3)), (">i2", (5000,)), ("int64", ()), ("u1,f4", (2,))])
def test_as_array(tmp_path, dtype, shape):
    expected = np.arange(300 * np.prod(shape, dtype=int)).astype(dtype).reshape(300, *shape)
    path = make(tmp_path / "db", {struct.pack(">I", n): expected[n : n + 1].tobytes() for n in range(300)})
    with LMDBDataset(path).as_array(dtype, shape) as arrays:
        order = np.random.default_rng(0).permutation(300)
        assert (len(arrays), arrays.dtype, arrays.shape) == (300, np.dtype(dtype), shape)
        for batch in (arrays.read_batch(order), arrays[order], np.stack(arrays.__getitems__(order.tolist()))):
            np.testing.assert_array_equal(batch, expected[order])
        np.testing.assert_array_equal(arrays[-1], expected[-1], strict=True)
        np.testing.assert_array_equal(arrays[5:9], expected[5:9], strict=True)
        np.testing.assert_array_equal(np.stack(list(arrays)), expected)
        out = np.empty_like(expected)
        assert arrays.read_batch(order, out=out) is out
        np.testing.assert_array_equal(out, expected[order])


def test_as_array_checks_every_size_and_its_arguments(tmp_path):
    good = make(tmp_path / "good", numbered(5000, size=8))
    bad = make(tmp_path / "bad", [*numbered(5000, size=8), (b"00004321", bytes(9))])
    with pytest.raises(ValueError, match=r"8 bytes.*position 9321 \(the record b'00004321' of .*bad.* has 9"):
        LMDBDataset([good, bad]).as_array("int32", 2)
    dataset = LMDBDataset(good)
    assert dataset.as_array("int16").shape == (4,)
    assert dataset.as_array(np.dtype(("int16", (2,))), 2).shape == (2, 2)
    for dtype, shape in [(object, 1), ("S", 8), ("nonsense", 1), ("u1", (-2, -4)), ("u1", 8.0), ("u1", (1 << 62, 4))]:
        with pytest.raises(shmrt.InvalidArgumentError):
            dataset.as_array(dtype, shape)
    for out in (np.empty((2, 2), "f4"), np.empty((4,), "i4"), np.empty((2, 2), "i4", order="F"), [0, 0]):
        with pytest.raises(shmrt.InvalidArgumentError, match="out must"):
            dataset.as_array("int32", 2).read_batch([0, 1], out=out)


def test_a_subclass_that_decodes_is_not_bypassed_by_batches(tmp_path):
    class Lengths(LMDBDataset):
        def __getitem__(self, index):
            return len(super().__getitem__(index)[1])

    assert Lengths(make(tmp_path / "db", {b"a": b"1", b"b": b"22"})).__getitems__([1, 0]) == [2, 1]


@pytest.mark.parametrize("readahead", [None, True, False])
def test_from_a_cold_cache(tmp_path, readahead):
    records = mixed(2000)
    evict(path := make(tmp_path / "db", records, subdir=False))
    with LMDBDataset(path, readahead=readahead) as dataset:
        order = np.random.default_rng(0).permutation(len(records))
        for batch in np.array_split(order, 40):
            assert dataset.read_batch(batch) == [records[position] for position in batch]
        assert_serves(dataset, records)


def test_arrays_take_any_spelling_of_a_dtype_but_no_tuple_of_indices(tmp_path):
    arrays = LMDBDataset(make(tmp_path / "db", numbered(3))).as_array("bfloat16", (2, 4))
    assert arrays[[0, 1]].dtype.name == "bfloat16"
    with pytest.raises(shmrt.InvalidTypeError, match="pass a list"):
        arrays[0, 1]
