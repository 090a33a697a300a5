"""One dataset in many processes and threads: sharing, pickles, limits and kills."""

import gc
import os
import pickle
import resource
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import lmdb
import numpy as np
import psutil
import pytest

import shmrt
from shmrt import LMDBDataset, LMDBSamples
from shmrt.datasets import index
from tests.datasets.databases import evict, make, mixed, numbered, open_for_writing
from tests.support.processes import Child, in_child, private_memory, run_python, segment_files, small_shm
from tests.support.stepping import at_each_system_call


def everything(dataset):
    return list(dataset), dataset[:]


def test_one_file_opened_twice_once_through_a_symlink(tmp_path):
    records = mixed(200)
    (tmp_path / "link").symlink_to(make(tmp_path / "db", records))
    with LMDBDataset(tmp_path / "db", lock=True) as first, LMDBDataset(tmp_path / "link", lock=True) as second:
        assert first[:] == records
        segments = segment_files()
        assert second[:] == records
        assert segment_files() == segments
        first.close()
        assert everything(second) == (records, records)


@pytest.mark.parametrize("lock", [None, True])
def test_read_in_the_parent_and_then_in_a_child(tmp_path, context, lock, monkeypatch):
    records = numbered(500)
    monkeypatch.chdir(tmp_path)
    with LMDBDataset(make(Path("db"), records), lock=lock) as dataset:
        monkeypatch.undo()
        assert everything(dataset) == in_child(everything, dataset, context=context) == (records, records)
        assert everything(dataset) == (records, records)


def read_without_building(path):
    index.build_index = None
    return LMDBDataset(path)[-1]


def test_a_second_process_reuses_the_index(tmp_path):
    with LMDBDataset(make(tmp_path / "db", numbered(500))) as dataset:
        assert dataset[-1] == in_child(read_without_building, tmp_path / "db")


def stall_while_building(pipe, path):
    def stall(*_):
        pipe.send("building")
        pipe.recv()

    index.build_index = stall
    len(LMDBDataset(path))


def test_a_waiter_takes_over_from_a_killed_builder(tmp_path):
    path = make(tmp_path / "db", numbered(500))
    with Child(stall_while_building, path, talks=True) as builder, ThreadPoolExecutor(1) as pool:
        builder.receive()
        with LMDBDataset(path) as dataset:
            waiter = pool.submit(everything, dataset)
            builder.kill()
            assert waiter.result() == (numbered(500), numbered(500))


def test_a_builder_killed_at_any_step_misleads_nobody(tmp_path):
    path = make(tmp_path / "db", {b"%d" % number: b"%d" % number for number in range(500)})
    before = segment_files()
    for death in at_each_system_call():
        death.during(lambda: LMDBSamples(path, decode=int))
        with LMDBSamples(path, decode=int) as samples:
            assert samples[:] == list(range(500))
        assert segment_files() == before


def open_and_close_in_a_loop(pipe, path, lock):
    pipe.recv()
    descriptors = set()
    for turn in range(60):
        with LMDBDataset(path, lock=lock) as dataset:
            assert (len(dataset), dataset[turn]) == (300, numbered(turn + 1)[-1])
        descriptors.add(psutil.Process().num_fds())
    return len(descriptors)


@pytest.mark.parametrize("lock", [None, True])
def test_eight_processes_open_and_close_in_a_loop(tmp_path, lock):
    path = make(tmp_path / "db", numbered(300))
    with ExitStack() as stack:
        children = [stack.enter_context(Child(open_and_close_in_a_loop, path, lock, talks=True)) for _ in range(8)]
        for child in children:
            child.send()
        assert [child.result() for child in children] == [1] * 8


def read_as_an_ordinary_user(path):
    if os.geteuid() == 0:
        os.setuid(65534)
    with pytest.raises(shmrt.DatasetLockError, match="Leave out lock=True"):
        LMDBDataset(path, lock=True)
    with pytest.raises(shmrt.PathAccessError, match=r"secret.*Permission denied"):
        LMDBDataset(path / "secret")
    with LMDBDataset(path) as dataset:
        return everything(dataset)


@pytest.mark.parametrize("keep_lock_file", [True, False])
def test_a_directory_that_the_user_cannot_write(keep_lock_file):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        path = make(Path(folder), numbered(100))
        (path / "lock.mdb").chmod(0o444) if keep_lock_file else (path / "lock.mdb").unlink()
        (path / "secret").touch(0)
        path.chmod(0o555)
        assert everything(LMDBDataset(path)) == in_child(read_as_an_ordinary_user, path)


def is_locked(path):
    return run_python(
        """
        import fcntl, os, sys
        try:
            fcntl.lockf(os.open(sys.argv[1], os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
        except OSError:
            print("locked")
        """,
        path,
    )


def test_beside_the_callers_own_environment(tmp_path):
    path = make(tmp_path / "db", numbered(100))
    with LMDBDataset(path) as earlier, open_for_writing(path) as environment, LMDBDataset(path) as later:
        assert everything(earlier) == everything(later) == (numbered(100), numbered(100))
        with pytest.raises(shmrt.DatasetLockError, match=r"already open.*Leave out lock=True"):
            LMDBDataset(path, lock=True)
        assert is_locked(path / "lock.mdb")
        with environment.begin(write=True) as transaction:
            transaction.put(b"new", b"record")
        later.refresh()
        assert (len(earlier), len(later)) == (100, 101)


def read_a_thousand_files(paths):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with LMDBDataset(paths) as dataset:
        assert everything(dataset) == (numbered(3) * 1000, numbered(3) * 1000)
        pickled = pickle.dumps(dataset.as_array("uint8"))
        assert len(pickled) < 1000
        with pickle.loads(pickled) as arrays:
            assert arrays[2999].tobytes() == numbered(3)[2][1]


def test_a_thousand_files_need_few_descriptors_and_a_small_pickle(tmp_path):
    original = make(tmp_path / "db", numbered(3), subdir=False)
    in_child(read_a_thousand_files, [shutil.copy(original, tmp_path / os.urandom(8).hex()) for _ in range(1000)])


def test_pickles_are_small_and_outlive_their_sender(tmp_path):
    path = make(tmp_path / "db", numbered(20_000))
    with LMDBSamples(path, decode="text") as samples:
        pickles = [pickle.dumps(view) for view in (samples, samples.dataset, samples.dataset.as_array("S16"))]
    assert max(map(len, pickles)) < 1000
    key, value = numbered(8)[7]
    assert [pickle.loads(pickled)[7] for pickled in pickles[:2]] == [value.decode(), (key, value)]
    assert pickle.loads(pickles[2])[7] == value
    with pytest.raises(shmrt.ResourceClosedError):
        pickle.dumps(samples)


def test_a_pickle_of_many_files_after_its_sender_has_closed(tmp_path):
    original, folder = make(tmp_path / "db", numbered(3), subdir=False), tmp_path / "shards"
    folder.mkdir()
    paths = [shutil.copy(original, folder / f"{os.urandom(8).hex()}.lmdb") for _ in range(100)]
    with LMDBSamples(folder, decode="raw") as by_folder, LMDBDataset(paths) as by_list:
        pickles, expected = [pickle.dumps(by_folder), pickle.dumps(by_list)], by_folder[:]
    assert max(map(len, pickles)) < 1000
    with pickle.loads(pickles[0]) as copy, pickle.loads(pickle.dumps(copy)) as second:
        assert copy[:] == second[:] == expected
    with pytest.raises(shmrt.ResourceGoneError, match="by their folder"):
        pickle.loads(pickles[1])
    os.unlink(paths[0])
    with pickle.loads(pickles[0]) as stale:
        with pytest.raises(shmrt.DatasetChangedError, match="refresh"):
            stale[0]
        stale.refresh()
        assert len(stale) == 297


def test_an_index_that_does_not_fit_in_shared_memory(tmp_path):
    shmrt.write_lmdb(tmp_path, ((b"%d" % number, b"%d" % number) for number in range(100_000)))
    source = """
        import os, pickle, sys, shmrt
        samples = shmrt.LMDBSamples(sys.argv[1], decode=int)
        print(samples[:] == pickle.loads(pickle.dumps(samples))[:] == list(range(100_000)), os.listdir("/dev/shm"))
    """
    assert run_python(source, tmp_path, prefix=small_shm("16k")) == "True []"


def memory_to_read_everything(dataset):
    arrays = pickle.loads(dataset)
    gc.collect()
    before = private_memory()
    for start in range(0, len(arrays), 1000):
        arrays.read_batch(np.arange(start, start + 1000)[::-1])
    return private_memory() - before


def test_a_reader_keeps_no_copy_of_the_index(tmp_path):
    shmrt.write_lmdb(tmp_path, (bytes(8) for _ in range(400_000)))
    with LMDBDataset(tmp_path).as_array("int64") as arrays:
        assert in_child(memory_to_read_everything, pickle.dumps(arrays)) < 1 << 20


def bytes_read_for_the_index(path):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    with LMDBDataset(path) as dataset:
        assert len(dataset.as_array("uint8", 100_000)) == len(list(dataset.keys())) == 500
        indexed = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        dataset.read_batch([400, 3, 77])
    return (indexed - before) * 512, (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - indexed) * 512


def test_building_the_index_reads_no_value(tmp_path):
    path = make(tmp_path / "db", numbered(500, size=100_000), subdir=False)
    len(LMDBDataset(make(tmp_path / "loads the code", numbered(1))).as_array("uint8"))
    evict(path)
    for_index, for_batch = in_child(bytes_read_for_the_index, path)
    if not for_batch:
        pytest.skip("this file system does not count reads")
    assert for_index <= 10 * 4096


def test_threads_read_while_another_refreshes_and_closes(tmp_path):
    records = numbered(400, size=3000)
    path = make(tmp_path / "db", records)

    def read(dataset, seed):
        draw = np.random.default_rng(seed)
        with suppress(shmrt.ResourceClosedError):
            arrays = dataset.as_array("uint8")
            while True:
                order = draw.integers(400, size=64)
                assert arrays.read_batch(order).tobytes() == b"".join(records[position][1] for position in order)
                assert dataset[order[0]] == records[order[0]]

    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            with LMDBDataset(path) as dataset:
                readers = [pool.submit(read, dataset, seed) for seed in range(4)]
                for _ in range(3):
                    assert dataset[:] == records
                    dataset.refresh()
            for reader in readers:
                reader.result()


def test_nothing_stays_open_or_mapped_after_close(tmp_path):
    path = make(tmp_path / "db", numbered(10))
    with LMDBDataset(path, lock=True) as dataset:
        dataset.read_batch([1])
    assert str(path) not in Path("/proc/self/maps").read_text()
    lmdb.open(str(path)).close()
