import contextlib
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmrt
from shmrt import ReaderPool
from tests.loader.datasets import Troubled, die, hang_here
from tests.loader.test_workers import Gated
from tests.support.processes import in_child

RECORDS = [(b"%04d" % i, bytes([i % 256]) * (i * 7 % 3000)) for i in range(500)]


@pytest.fixture
def dataset(tmp_path):
    shmrt.write_lmdb(tmp_path / "records", RECORDS)
    with shmrt.LMDBDataset(tmp_path / "records") as opened:
        yield opened


def check_random_batches(pool, seed, count=40):
    chance = np.random.default_rng(seed)
    for _ in range(count):
        indices = chance.integers(0, len(RECORDS), chance.integers(0, 50))
        assert pool.read_batch(indices) == [RECORDS[index] for index in indices]


def test_readers_give_what_the_dataset_gives(dataset, context):
    with ReaderPool(dataset, 1, start_method=context) as pool:
        check_random_batches(pool, 0)
        assert (len(pool), pool[-1], pool[2:4]) == (500, RECORDS[-1], RECORDS[2:4])
        assert pool.read_batch([]) == []
        assert list(pool) == RECORDS


def test_arrays_come_back_as_one_array_that_outlives_the_pool(tmp_path):
    rows = np.arange(60_000, dtype=np.int32).reshape(6, 100, 100)
    shmrt.write_lmdb(tmp_path / "rows", [row.tobytes() for row in rows])
    with shmrt.LMDBDataset(tmp_path / "rows").as_array("int32", (100, 100)) as arrays, ReaderPool(arrays, 2) as pool:
        batch = pool.read_batch([5, 0, 5])
        assert pool.read_batch([]).shape == (0, 100, 100)
    assert np.array_equal(batch, rows[[5, 0, 5]])


def test_many_threads_share_few_readers_while_they_are_killed(dataset):
    with ReaderPool(dataset, 2) as pool, ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(check_random_batches, pool, seed) for seed in range(24)]
        for number, call in enumerate(calls):
            call.result()
            if number % 4 == 0:
                os.kill(pool.stats()["worker_pids"][0], signal.SIGKILL)
        assert pool.stats()["restarts"] > 0


def test_callers_wait_while_all_readers_are_busy():
    dataset = Gated(9)
    with ReaderPool(dataset, 1) as pool, ThreadPoolExecutor(2) as threads:
        first = threads.submit(pool.read_batch, [0])
        while not pool.stats()["busy"]:
            os.sched_yield()
        second = threads.submit(pool.read_batch, [1, 2])
        with pytest.raises(shmrt.WaitTimeoutError, match="stayed busy"):
            pool.read_batch([3], timeout=0.05)
        dataset.gate.set()
        assert (first.result(), second.result()) == ([0], [1, 2])


def test_errors_leave_the_pool_usable(dataset):
    with ReaderPool(dataset, 1) as pool:
        with pytest.raises(IndexError, match="500"):
            pool.read_batch([1, 500])
        with pytest.raises(TypeError):
            pool.read_batch([1.5])
        assert pool[1] == RECORDS[1]
    with ReaderPool(Troubled(9, [4], die), 1) as pool:
        with pytest.raises(shmrt.WorkerDiedError, match="sample 4"):
            pool.read_batch([3, 4])
        assert pool[3][0] == 3
    with ReaderPool(Troubled(9, [4], hang_here), 1) as pool:
        with pytest.raises(shmrt.WaitTimeoutError):
            pool.read_batch([4], timeout=0.1)
        assert pool[3][0] == 3


def test_short_timeouts_do_not_keep_a_replacement_from_starting():
    with ReaderPool(Troubled(9, [4], hang_here), 1, start_method="spawn") as pool:
        assert pool.read_batch([0], timeout=float("inf"))[0][0] == 0
        with pytest.raises(shmrt.WaitTimeoutError):
            pool.read_batch([4], timeout=0.1)
        batch = None
        while batch is None:
            with contextlib.suppress(shmrt.WaitTimeoutError):
                batch = pool.read_batch([3], timeout=0.05)
        assert batch[0][0] == 3


def test_closing_releases_every_waiting_caller():
    with ThreadPoolExecutor(3) as threads:
        with ReaderPool(Troubled(9, [0], hang_here), 1) as pool:
            calls = [threads.submit(pool.read_batch, [0]) for _ in range(3)]
            while not pool.stats()["busy"]:
                os.sched_yield()
        assert [type(call.exception()) for call in calls] == [shmrt.ResourceClosedError] * 3


def test_a_forked_child_gets_readers_of_its_own(dataset):
    with ReaderPool(dataset, 1) as pool:
        assert in_child(pool.read_batch, [7]) == pool.read_batch([7]) == [RECORDS[7]]
        with pickle.loads(pickle.dumps(pool)) as copy:
            assert copy[7] == RECORDS[7]
