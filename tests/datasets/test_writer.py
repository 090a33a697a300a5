import os
import random
import resource
import signal

import lmdb.verify
import numpy as np
import pyarrow as pa
import pytest

import shmrt
from shmrt import LMDBDataset, write_lmdb
from tests.datasets.databases import mixed, numbered, read_with_cursor
from tests.support.processes import Child, in_child
from tests.support.stepping import at_each_system_call


@pytest.mark.parametrize("subdir", [True, False])
def test_records_in_any_order_read_back_through_py_lmdb(tmp_path, subdir):
    records, path = mixed(2000), tmp_path / "new" / "données"
    assert write_lmdb(path, iter(random.Random(0).sample(records, len(records))), subdir=subdir) == len(records)
    assert read_with_cursor(path) == records
    assert lmdb.verify.verify(str(path)) == []
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["data.mdb" if subdir else "données"]


@pytest.mark.parametrize("step", [1, -1])
def test_the_map_grows(tmp_path, step):
    records = [(b"%04d" % number, bytes([number]) * 700_000) for number in range(100)]
    write_lmdb(tmp_path, records[::step])
    assert read_with_cursor(tmp_path) == records


def test_forms_of_records(tmp_path):
    def one_buffer_refilled():
        buffer = np.zeros(2, "<u2")
        for number in range(11):
            buffer[:] = number
            yield buffer

    write_lmdb(tmp_path / "bare", one_buffer_refilled())
    assert read_with_cursor(tmp_path / "bare") == [(b"%010d" % n, bytes([n, 0, n, 0])) for n in range(11)]
    write_lmdb(tmp_path / "map", {"é": "ü", b"a": bytearray(b"x"), "t": np.arange(4, dtype="u1").reshape(2, 2).T})
    assert read_with_cursor(tmp_path / "map") == [(b"a", b"x"), (b"t", b"\0\2\1\3"), ("é".encode(), "ü".encode())]
    assert write_lmdb(tmp_path / "copy", LMDBDataset(tmp_path / "map")) == 3
    assert read_with_cursor(tmp_path / "copy") == read_with_cursor(tmp_path / "map")
    assert write_lmdb(tmp_path / "empty", []) == 0
    assert list(LMDBDataset(tmp_path / "empty")) == []


@pytest.mark.parametrize(
    ("records", "error", "cause"),
    [
        ([(b"a", b"1"), (b"b", b"2"), ("a", b"3")], shmrt.DuplicateKeyError, "b'a' comes twice"),
        ([(b"a", bytes(9 << 20)), (b"a", b"")], shmrt.DuplicateKeyError, "b'a' comes twice"),
        ([(b"", b"1")], ValueError, "record 0 has a key of 0 bytes"),
        ([(b"k" * 512, b"1")], ValueError, "key of 512 bytes"),
        ([(1, b"1")], TypeError, "record 0, the key"),
        ([b"fine", {"a": 1}], TypeError, "record 1, the value"),
        ([np.array([None])], TypeError, "plain data"),
        ("text", TypeError, "records must be"),
        (None, TypeError, "records must be"),
        ((b"%d" % (1 // number) for number in (1, 0)), ZeroDivisionError, "zero"),
    ],
)
def test_bad_records_leave_nothing(tmp_path, records, error, cause):
    with pytest.raises(error, match=cause):
        write_lmdb(tmp_path / "deep" / "db", records)
    assert list(tmp_path.iterdir()) == []


def test_an_existing_database_is_replaced_only_on_request_and_whole(tmp_path):
    write_lmdb(tmp_path, numbered(10))
    reader = LMDBDataset(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_lmdb(tmp_path, numbered(5))
    with pytest.raises(FileExistsError, match="subdir=True"):
        write_lmdb(tmp_path, numbered(5), subdir=False, overwrite=True)
    with pytest.raises(TypeError):
        write_lmdb(tmp_path, [b"fine", 3], overwrite=True)
    assert read_with_cursor(tmp_path) == numbered(10)
    write_lmdb(tmp_path, ((key, value.upper() + b"!") for key, value in reader), overwrite=True)
    assert reader[:] == numbered(10)
    reader.refresh()
    assert reader[:] == [(key, value + b"!") for key, value in numbered(10)]


def write_and_wait(pipe, path):
    def records():
        yield from numbered(20, size=1 << 20)
        pipe.send("halfway")
        pipe.recv()

    with pytest.raises(shmrt.PathExistsError):
        write_lmdb(path, records())


def test_a_killed_writer_leaves_nothing(tmp_path):
    with Child(write_and_wait, tmp_path, talks=True) as writer:
        writer.receive()
    assert os.listdir(tmp_path) == []


def test_a_slow_writer_does_not_replace_what_another_has_finished(tmp_path):
    with Child(write_and_wait, tmp_path, talks=True) as writer:
        writer.receive()
        write_lmdb(tmp_path, numbered(3))
        writer.send()
        writer.result()
    assert read_with_cursor(tmp_path) == numbered(3)


def test_a_writer_killed_at_any_step_leaves_the_old_records_or_the_new(tmp_path):
    old, new = numbered(50, mark=1), numbered(90, mark=2)
    for death in at_each_system_call():
        write_lmdb(tmp_path, old, overwrite=True)
        assert os.listdir(tmp_path) == ["data.mdb"]
        finished = death.during(lambda: write_lmdb(tmp_path, new, overwrite=True))
        assert read_with_cursor(tmp_path) in ([new] if finished else [old, new])


def write_past_the_limit(path, limit):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(shmrt.PathAccessError, match=r"cannot write .*db/data\.mdb"):
        write_lmdb(path, numbered(100, size=100_000))


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_a_full_disk_leaves_nothing(tmp_path, limit):
    in_child(write_past_the_limit, tmp_path / "db", limit)
    assert list(tmp_path.iterdir()) == []


def test_a_mask_is_not_lost(tmp_path):
    with pytest.raises(shmrt.InvalidTypeError, match="record 0, a masked array"):
        shmrt.write_lmdb(tmp_path, [np.ma.array([1, 2], mask=[False, True])])


def test_a_table_of_columns_is_not_taken_for_its_records(tmp_path):
    with pytest.raises(shmrt.InvalidTypeError, match="columns"):
        shmrt.write_lmdb(tmp_path / "out", pa.table({"text": ["a"]}))
    assert not list(tmp_path.iterdir())
