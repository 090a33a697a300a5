"""Beside a writer, a reader sees one snapshot or raises DatasetChangedError."""

import itertools
import os
import pickle
import shutil
import time

import numpy as np
import pytest

import shmrt
from shmrt import DatasetChangedError, LMDBDataset
from shmrt.datasets import pins
from tests.datasets.databases import ENGINES, make, numbered, open_for_writing
from tests.support.processes import Child, in_child, run_python, unshare

engines = pytest.mark.parametrize("engine", ENGINES)
COUNT = 200


def generation(number):
    """Every record differs from one commit to the next, and so does the tree's shape."""
    return numbered(COUNT, size=(40, 3000, 700)[number % 3], mark=number)


def commit(environment, number):
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(generation(number))


def write_on_request(pipe, path):
    with open_for_writing(path) as environment:
        numbers = itertools.count(1)
        pipe.send("open")
        while True:
            for _ in range(pipe.recv()):
                commit(environment, next(numbers))
            pipe.send(environment.readers())


def advance(writer, commits):
    writer.send(commits)
    return writer.receive()


def ways_to_read(dataset):
    return [
        lambda: list(dataset),
        lambda: dataset[:],
        lambda: [dataset[position] for position in range(COUNT)],
        lambda: [(key, dataset.get(key)) for key, _ in numbered(COUNT)],
        lambda: shmrt.datasets.unpack_records(dataset.record_sizes(range(COUNT)), dataset.read_packed(range(COUNT))),
        lambda: list(zip(dataset.keys(), map(bytes, dataset.as_array("u1").read_batch(np.arange(COUNT))), strict=True)),
    ]


@engines
def test_a_writer_that_comes_later_ends_the_snapshot(tmp_path, engine):
    path = make(tmp_path / "db", generation(0), lib_version=engine)
    with LMDBDataset(path) as dataset, Child(write_on_request, path, talks=True) as writer:
        writer.receive()
        iterator, pickled = iter(dataset), pickle.dumps(dataset)
        next(iterator)
        advance(writer, 1)
        for read in ways_to_read(dataset) + ways_to_read(pickle.loads(pickled)):
            assert read() == generation(0)
        advance(writer, 1)
        late = pickle.loads(pickled)
        for read in [*ways_to_read(dataset), *ways_to_read(late), iterator.__next__]:
            with pytest.raises(DatasetChangedError, match=r"db/data\.mdb.*refresh\(\)"):
                read()
        for stale in (dataset, late):
            stale.refresh()
        advance(writer, 5)
        assert dataset[:] == list(late) == generation(2)


def read_on_request(pipe, dataset):
    while True:
        pipe.recv()
        try:
            pipe.send((list(dataset), dataset[:]))
        except DatasetChangedError:
            pipe.send("changed")


@engines
def test_a_writer_that_was_there_first_is_held_back(tmp_path, engine, context):
    path = make(tmp_path / "db", generation(0), lib_version=engine)
    with Child(write_on_request, path, talks=True) as writer:
        writer.receive()
        with LMDBDataset(path) as dataset, Child(read_on_request, dataset, talks=True, context=context) as child:
            advance(writer, 10)
            for read in ways_to_read(dataset):
                assert read() == generation(0)
            child.send()
            assert child.receive() == (generation(0), generation(0))
            del read
            dataset.close()
            child.send()
            assert child.receive() == "changed"
            assert "no active readers" in advance(writer, 0)
    shmrt.collect_garbage()  # the index's last holder was killed


def hold_a_snapshot(pipe, path):
    with LMDBDataset(path):
        pipe.send("holding")
        pipe.recv()


def test_the_slot_of_a_killed_reader_is_cleared(tmp_path):
    path = make(tmp_path / "db", generation(0))
    with Child(write_on_request, path, talks=True) as writer:
        writer.receive()
        with Child(hold_a_snapshot, path, talks=True) as reader:
            reader.receive()
        assert f" {reader.pid} " in advance(writer, 0)
        LMDBDataset(path).close()
        assert "no active readers" in advance(writer, 0)


def write_without_pause(pipe, path, lock):
    with open_for_writing(path, lock=lock) as environment:
        pipe.send("open")
        for number in itertools.count(1):
            commit(environment, number % 30)


def race(path, lock):
    generations, outcomes = [generation(number) for number in range(30)], set()
    turn, deadline = 0, time.monotonic() + 0.7
    while time.monotonic() < deadline or "read" not in outcomes:
        turn += 1
        try:
            with LMDBDataset(path, lock=lock) as dataset:
                read = ways_to_read(dataset)[turn % 6]
                first = read()
                assert first in generations
                outcomes.add("read")
                for _ in range(20):
                    assert read() == first
        except DatasetChangedError:
            outcomes.add("changed")
    return outcomes


@engines
@pytest.mark.parametrize(("writer_locks", "reader_locks"), [(True, None), (True, False), (False, True)])
def test_racing_a_writer_never_gives_wrong_bytes(tmp_path, engine, writer_locks, reader_locks):
    path = make(tmp_path / "db", generation(0), lib_version=engine)
    with Child(write_without_pause, path, writer_locks, talks=True) as writer:
        writer.receive()
        outcomes = in_child(race, path, reader_locks)
        assert outcomes == {"read"} or reader_locks is not None


def test_a_slot_that_the_writer_ignores_is_not_trusted(tmp_path):
    path = make(tmp_path / "db", generation(0))
    with LMDBDataset(path, lock=True) as dataset:
        (path / "lock.mdb").unlink()
        with Child(write_on_request, path, talks=True) as writer:
            writer.receive()
            advance(writer, 5)
        with pytest.raises(DatasetChangedError):
            dataset[0]


def write_without_locking(path, commits):
    with open_for_writing(path, lock=False) as environment:
        for number in range(commits):
            commit(environment, 20 + number)


@engines
@pytest.mark.parametrize("commits", [1, 4])
def test_a_writer_that_ignores_the_slot_after_one_that_heeded_it(tmp_path, engine, commits, monkeypatch):
    monkeypatch.setattr(pins, "COMMIT_SECONDS", 0.01)
    path = make(tmp_path / "db", generation(0), lib_version=engine)
    with Child(write_on_request, path, talks=True) as writer:
        writer.receive()
        with LMDBDataset(path) as dataset, pickle.loads(pickle.dumps(dataset)) as copy:
            advance(writer, 3)
            assert dataset[:] == copy[:] == generation(0)
            in_child(write_without_locking, path, commits)
            for read in ways_to_read(dataset) + ways_to_read(copy):
                with pytest.raises(DatasetChangedError):
                    read()


def test_a_copy_of_a_held_snapshot_opens_during_a_commit(tmp_path):
    path = make(tmp_path / "db", generation(0))
    with LMDBDataset(path, lock=True) as dataset:
        os.utime(path / "data.mdb", (0, 0))  # all that shows of a commit until it writes its meta page
        with pickle.loads(pickle.dumps(dataset)) as copy:
            assert copy[:] == generation(0)


def test_a_writer_behind_a_read_only_mount(tmp_path):
    path, mount = make(tmp_path / "db", generation(0)), tmp_path / "mount"
    mount.mkdir()
    source = """
        import subprocess, sys, lmdb, pytest, shmrt
        path, mount = sys.argv[1:]
        subprocess.run(["mount", "--bind", "-o", "ro", path, mount], check=True)
        dataset = shmrt.LMDBDataset(mount)
        with pytest.raises(shmrt.DatasetLockError, match="read-only"):
            shmrt.LMDBDataset(mount, lock=True)
        with lmdb.open(path) as environment:
            for value in (b"1", b"2"):
                with environment.begin(write=True) as transaction:
                    transaction.put(b"key", value)
        with pytest.raises(shmrt.DatasetChangedError):
            dataset.get(b"key")
    """
    with Child(write_on_request, path, talks=True) as writer:
        writer.receive()
        run_python(source, path, mount, prefix=unshare("--mount"))


def test_a_pickle_of_a_file_that_was_replaced_or_overwritten(tmp_path):
    path = make(tmp_path / "db", numbered(COUNT, mark=1), subdir=False)
    twin = make(tmp_path / "twin", numbered(COUNT, mark=2), subdir=False)
    for replace in (shutil.copyfile, shutil.move):
        pickled = pickle.dumps(LMDBDataset(path))
        replace(twin, path)
        with pickle.loads(pickled) as late:
            with pytest.raises(DatasetChangedError):
                late[0]
            late.refresh()
            assert late[:] == numbered(COUNT, mark=2)
