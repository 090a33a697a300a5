"""A file that is cut short or copied over while it is open raises. Every other bus error takes its course."""

import faulthandler
import itertools
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import shmrt
from shmrt import DatasetChangedError, LMDBDataset
from tests.datasets.databases import make, numbered
from tests.support.processes import Child, in_child

OLD, NEW = (numbered(300, size=3000, mark=mark) for mark in (1, 2))  # their trees and meta pages are the same
READS = {
    "iteration": list,
    "key": lambda dataset: dataset.get(OLD[-1][0]),
    "position": lambda dataset: dataset[-1],
    "batch": lambda dataset: dataset[:],
    "arrays": lambda dataset: dataset.as_array("uint8")[:],
}


def read_after_the_change(dataset, read):
    faulthandler.enable(sys.__stderr__)  # as a worker does, in place of the handler that it inherited
    with pytest.raises(DatasetChangedError, match=r"db' has been cut short or copied over.*refresh\(\)"):
        READS[read](dataset)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("size", [0, 5000, 500_001, None], ids=["empty", "in the meta pages", "halfway", "copied over"])
def test_every_kind_of_read_raises(tmp_path, size, read):
    path, twin = make(tmp_path / "db", OLD, subdir=False), make(tmp_path / "twin", NEW, subdir=False)
    with LMDBDataset(path) as dataset:
        assert dataset[:] == OLD
        shutil.copyfile(twin, path) if size is None else os.truncate(path, size)
        in_child(read_after_the_change, dataset, read)
        shutil.copyfile(twin, path)
        dataset.refresh()
        assert dataset[:] == NEW


@pytest.mark.parametrize("read", READS)
def test_a_cut_inside_the_last_page_raises(tmp_path, read):
    path = make(tmp_path / "db", OLD, subdir=False)
    with LMDBDataset(path) as dataset:
        assert dataset[:] == OLD
        os.truncate(path, len(Path(path).read_bytes().rstrip(b"\0")) - 1)
        in_child(read_after_the_change, dataset, read)


def cut_a_held_file(path):
    with LMDBDataset(path, lock=True) as dataset:
        os.truncate(path, 0)
        with pytest.raises(DatasetChangedError):
            len(dataset)
        for reopen in (dataset.refresh, lambda: LMDBDataset(path)):
            with pytest.raises(shmrt.CorruptDataError, match="is empty"):
                reopen()


def test_a_held_snapshot_is_no_different(tmp_path):
    in_child(cut_a_held_file, make(tmp_path / "db", OLD, subdir=False))


def read_until_changed(pipe, path):
    for read in itertools.cycle([list, READS["batch"]]):
        pipe.recv()
        with LMDBDataset(path) as dataset, pytest.raises(DatasetChangedError):
            pipe.send(first := dataset[:])
            while True:
                assert read(dataset) == first
        pipe.send("changed")


def test_copying_in_the_middle_of_reads(tmp_path):
    sources = [make(tmp_path / name, records, subdir=False) for name, records in (("old", OLD), ("new", NEW))]
    path = shutil.copyfile(sources[0], tmp_path / "db")
    with Child(read_until_changed, path, talks=True) as reader:
        for turn in range(20):
            reader.send()
            assert reader.receive() == (OLD, NEW)[turn % 2]
            shutil.copyfile(sources[1 - turn % 2], path)
            assert reader.receive() == "changed"


@pytest.mark.parametrize("cause", ["file.truncate(0); memory[0]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_other_bus_errors_are_still_reported_and_fatal(tmp_path, cause):
    source = f"""
        import faulthandler, mmap, os, resource, signal, shmrt
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        first = shmrt.LMDBDataset("db")
        faulthandler.enable()
        second = shmrt.LMDBDataset("db")
        file = open("other", "r+b")
        memory = mmap.mmap(file.fileno(), 0)
        {cause}
    """
    make(tmp_path / "db", OLD)
    (tmp_path / "other").write_bytes(b"x")
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGBUS and done.stderr.count("Fatal Python error: Bus error") == 1
