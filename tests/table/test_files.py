"""Saving and loading."""

import errno
import json
import os
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable
from tests.support.processes import run_python, small_shm

SAVED = Path(__file__).parent / "saved"
# Files under these names, as format version 1 has them, are in `SAVED`. Every later release must open them.
EXAMPLES = {
    "rows": (
        {"key_dtype": "uint64", "value_dtype": "float32", "default_value": [0.5, -1], "max_load_factor": 0.5},
        {0: [1, 2], 2**64 - 1: [3, 4]},
    ),
    "vocabulary": ({"key_dtype": str, "value_dtype": "int32"}, {"": 0, "é\0": 1, "long " * 9: 2}),
    "objects": ({"key_dtype": bytes, "value_dtype": object, "default_value": None}, {b"\xff": (1, [2.5, {"a": b"b"}])}),
    "set": ({"key_dtype": "int16", "key_shape": (3,)}, {(1, -2, 3): None}),
    "halves": ({"key_dtype": "int8", "value_dtype": "bfloat16", "default_value": 2}, {-1: 1.5}),
    "empty": ({"key_dtype": "int64", "value_dtype": str}, {}),
}


def described(table):
    entries = {key: np.asarray(value).tolist() if table.value_shape else value for key, value in table.items()}
    stats = {name: table.stats()[name] for name in ("key_dtype", "key_shape", "value_dtype", "value_shape", "next_id")}
    return entries, stats, repr(table.default_value), table.max_load_factor


@pytest.mark.parametrize("name", EXAMPLES)
def test_round_trip_and_files_of_version_1(name, tmp_path):
    settings, data = EXAMPLES[name]
    table = DenseHashTable(**settings, data=data)
    table.save(tmp_path / "é no suffix")
    assert os.listdir(tmp_path) == ["é no suffix"]
    for path in (tmp_path / "é no suffix", SAVED / f"{name}.npz"):
        assert described(DenseHashTable.load(path)) == described(table)
        assert described(table)[0] == data


def test_numpy_opens_it(tmp_path):
    keys = np.arange(100_000)
    DenseHashTable("int64", "int64", value_shape=9, data=(keys, np.tile(keys[:, None], 9))).save(tmp_path / "t.npz")
    with np.load(tmp_path / "t.npz") as saved:
        assert json.loads(saved["header"].item())["count"] == len(keys)
        assert np.array_equal(np.sort(saved["keys"]), keys)
        assert np.array_equal(saved["values"], np.tile(saved["keys"][:, None], 9))


def test_long_text_in_many_chunks(tmp_path):
    data = {f"{n:0{n % 70}}": "é" * (3_000_000 if n % 20_000 == 0 else n % 200) for n in range(50_000)}
    DenseHashTable(str, str, data=data).save(tmp_path / "t")
    assert dict(DenseHashTable.load(tmp_path / "t").items()) == data


def test_the_id_counter_is_kept(tmp_path):
    table = DenseHashTable(str, "int64")
    table.assign_ids(["a", "b", "c"])
    del table["c"]
    table.save(tmp_path / "t")
    other = DenseHashTable(str, "int64", data={"z": 50})
    other.restore(tmp_path / "t")
    for copy in (DenseHashTable.load(tmp_path / "t"), other):
        assert copy.assign_ids(["b", "z"]).tolist() == [1, 3]
    with pytest.raises(shmrt.ResourceMismatchError, match="value_dtype='int32', but the file has 'int64'"):
        DenseHashTable(str, "int32").restore(tmp_path / "t")


def test_load_under_a_name_that_exists(tmp_path, container):
    DenseHashTable("int64", "int64", data={1: 1}).save(tmp_path / "t")
    DenseHashTable.load(tmp_path / "t", "t", container)[2] = 2
    assert DenseHashTable.load(tmp_path / "t", "t", container) == {1: 1, 2: 2}
    assert DenseHashTable.load(tmp_path / "t", "t", container, if_exists="replace") == {1: 1}


def test_bad_paths(tmp_path):
    table = DenseHashTable("int64")
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(shmrt.PathNotFoundError):
            DenseHashTable.load(path)
    with pytest.raises(shmrt.PathNotFoundError, match="folder"):
        table.save(tmp_path / "absent" / "t")
    with pytest.raises(shmrt.InvalidArgumentError, match="not a regular file"):
        table.save(tmp_path)
    assert not os.listdir(tmp_path)


def test_saving_again_keeps_the_mode_and_follows_a_link(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    DenseHashTable("int64", data=[1]).save(tmp_path / "link")
    assert (list(DenseHashTable.load(tmp_path / "real")), (tmp_path / "real").stat().st_mode & 0o777) == ([1], 0o600)


def test_a_file_system_without_unnamed_files(tmp_path, monkeypatch):
    def refusing(path, flags, *args, original=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return original(path, flags, *args, **options)

    table = DenseHashTable("int64", data=[1])
    monkeypatch.setattr(os, "open", refusing)
    table.save(tmp_path / "t")
    monkeypatch.undo()
    assert (os.listdir(tmp_path), list(DenseHashTable.load(tmp_path / "t"))) == (["t"], [1])


def test_a_cut_or_a_flipped_bit_is_refused_or_harmless(tmp_path):
    whole, path = (SAVED / "vocabulary.npz").read_bytes(), tmp_path / "t"
    expected = described(DenseHashTable.load(SAVED / "vocabulary.npz"))
    table = DenseHashTable(str, "int32", data={"old": 1})
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(shmrt.CorruptDataError):
            table.restore(path)
    assert table == {"old": 1}
    for position in range(0, len(whole), 5):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :])
        try:
            assert described(DenseHashTable.load(path)) == expected  # zip has fields that nothing reads, such as dates
        except shmrt.CorruptDataError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"format": "other"}, "another format"),
        ({"count": 2**40}, "header says"),
        ({"count": -1}, "out of range"),
        ({"next_id": "x"}, "out of range"),
        ({"value_shape": [2**40, 2**40]}, "shape"),
        ({"value_dtype": "int64"}, "header says"),
        ({"key_dtype": "float32"}, "key_dtype"),
        ({"max_load_factor": 7}, "max_load_factor"),
        ({"default_value": "91a178"}, "damaged"),
        ({"key_lengths": np.array([0, 0, 0]), "key_bytes": np.zeros(0, "u1")}, "repeat"),
        ({"key_lengths": np.array([0, 1, 2**40])}, "out of range"),
        ({"key_lengths": np.array([0, 1, -1])}, "out of range"),
        ({"key_lengths": np.array([0, 1, 2**31])}, "cut short"),
        ({"key_lengths": np.array([0, 1, 2]), "key_bytes": np.frombuffer(b"abcd", "u1")}, "more text"),
        ({"key_lengths": np.array([0, 1, 2]), "key_bytes": np.frombuffer(b"\xffab", "u1")}, "utf-8"),
        ({"values": np.array([0, 1, print], object)}, "header says"),
        ({"header": np.arange(3)}, "not text"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_altered_file_with_good_checksums_is_refused(change, complaint, tmp_path, container):
    with np.load(SAVED / "vocabulary.npz") as saved:
        arrays = dict(saved)
    header = json.loads(arrays["header"].item())
    arrays["header"] = np.array(json.dumps({name: change.get(name, value) for name, value in header.items()}))
    np.savez(tmp_path / "t.npz", **{name: change.get(name, array) for name, array in arrays.items()})
    with pytest.raises(shmrt.CorruptDataError, match=complaint):
        DenseHashTable.load(tmp_path / "t.npz", "t", container)
    assert not shmrt.resources(container)


def test_files_of_other_kinds(tmp_path):
    np.savez(tmp_path / "arrays.npz", keys=[1])
    np.save(tmp_path / "array.npy", [1])
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    for path in tmp_path.iterdir():
        with pytest.raises(shmrt.CorruptDataError, match="not a saved table"):
            DenseHashTable.load(path)


def test_save_and_load_stream(tmp_path):
    source = """
        import sys, tracemalloc, numpy as np, shmrt
        rows = np.ones((1000, 250), "f4")
        table = shmrt.DenseHashTable("int64", "f4", value_shape=250, initial_num_buckets=2**17)
        for start in range(0, 100_000, 1000):
            table.insert(range(start, start + 1000), rows)
        tracemalloc.start()
        table.save(sys.argv[1])
        table.close()
        assert len(shmrt.DenseHashTable.load(sys.argv[1])) == 100_000
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(source, tmp_path / "t")) < 25e6
    (tmp_path / "t").unlink()


def test_other_zip_readers_accept_the_file(tmp_path):
    """They trust the checksum in front of each member, which Python's reader passes over."""
    DenseHashTable(str, bytes, data={f"key {n}": bytes(n) for n in range(1000)}).save(tmp_path / "table.npz")
    data = (tmp_path / "table.npz").read_bytes()
    with zipfile.ZipFile(tmp_path / "table.npz") as archive:
        for entry in archive.infolist():
            assert int.from_bytes(data[entry.header_offset + 14 :][:4], "little") == zlib.crc32(archive.read(entry))


def test_a_full_disk_is_named_and_leaves_the_earlier_file():
    source = """
        import numpy as np, pytest, shmrt
        table = shmrt.DenseHashTable("int64", "uint8", value_shape=1000)
        table.save("/dev/shm/table.npz")
        table.insert(range(10_000), np.zeros((10_000, 1000), "u1"))
        with pytest.raises(shmrt.PathAccessError, match="table.npz.*No space"):
            table.save("/dev/shm/table.npz")
        assert not shmrt.DenseHashTable.load("/dev/shm/table.npz")
    """
    run_python(source, prefix=small_shm("16m"))
