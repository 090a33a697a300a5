"""Many processes and threads in one table."""

import contextlib
import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable
from tests.support.processes import Child, in_child, run_python

FORK = multiprocessing.get_context("fork")


@contextlib.contextmanager
def children(count, target, *args):
    """They start together. Each gets its number."""
    barrier = FORK.Barrier(count)

    def run(number):
        barrier.wait()
        return target(number, *args)

    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Child(run, number)) for number in range(count)]


def grow_and_count(table):
    table.add([f"word {n}" for n in range(5000)], 1)
    return len(table)


def test_a_handle_travels(context):
    with DenseHashTable(str, "int64", data={"word 0": 10}) as table:
        assert in_child(grow_and_count, table, context=context) == 5000
        assert (table["word 0"], table["word 4999"]) == (11, 1)


def test_unrelated_interpreters(container):
    create = (
        "import shmrt, sys; shmrt.DenseHashTable(str, object, data={'é': [1]}, shared_name='t', container=sys.argv[1])"
    )
    run_python(create, container)
    for _ in range(2):
        assert run_python("import shmrt, sys; print(shmrt.attach('t', sys.argv[1])['é'])", container) == "[1]"


@pytest.mark.parametrize(
    "as_keys", [np.asarray, lambda numbers: [f"{n:0{n % 32}}" for n in numbers]], ids=["int", "str"]
)
def test_eight_writers_and_a_reader(as_keys):
    count = 12_000
    key_dtype = "int64" if as_keys is np.asarray else str
    rows = DenseHashTable(key_dtype, "int64", value_shape=24, initial_num_buckets=16)
    ids, sums, winners = (DenseHashTable(key_dtype, "int64", initial_num_buckets=16) for _ in range(3))
    steady = as_keys(range(count, count + 10))
    rows.insert(steady, np.zeros((10, 24), int))

    def write(number):
        seen = np.empty((2, count), int)
        for batch in np.array_split(np.random.default_rng(number).permutation(count), 60):
            keys = as_keys(batch.tolist())
            rows.insert(keys, np.repeat(batch[:, None] * 8 + number, 24, axis=1))
            rows.add(steady, 1)
            sums.add(keys, number + 1)
            seen[:, batch] = ids.assign_ids(keys), winners.lookup_or_insert(keys, number)
        return seen

    everything, was_there = as_keys(range(count)), np.zeros(count, bool)
    with children(8, write) as writers, ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [writer.result() for writer in writers])
        while not results.done():
            found = rows.lookup(everything, default=-8)
            is_there = found[:, 0] >= 0
            assert (found == found[:, :1]).all(), "a torn row"
            assert (found[is_there, 0] // 8 == np.flatnonzero(is_there)).all(), "another key's row"
            assert (is_there | ~was_there).all(), "a false miss"
            assert not np.ptp(rows.lookup(steady), axis=1).any()
            was_there = is_there
    for seen in results.result():
        assert np.array_equal(seen, [ids.lookup(everything), winners.lookup(everything)])
    assert np.array_equal(np.sort(ids.lookup(everything)), np.arange(count))
    assert (sums.lookup(everything) == 36).all()
    assert (rows.lookup(steady) == 8 * 60).all()
    assert len(rows) - 10 == len(ids) == len(sums) == len(winners) == count


@pytest.mark.parametrize("form", ["pairs", "text"])
def test_readers_beside_slots_and_records_that_are_reused(form):
    key = int if form == "pairs" else lambda n: f"{n:0{n % 40}}"
    value = int if form == "pairs" else lambda n: f"{n}," * (n % 9)
    dtype = "int64" if form == "pairs" else str
    table = DenseHashTable(dtype, dtype, initial_num_buckets=64, data={key(n): value(n) for n in range(20)})
    keys, values = [key(n) for n in range(200)], [value(n) for n in range(200)]
    expected = dict(zip(keys, values, strict=True))

    def churn(pipe):
        many = keys[:20] * 100, values[:20] * 100
        pipe.send(None)
        while True:
            for start in range(20, 200, 30):
                table.insert(keys[start : start + 30], values[start : start + 30])
                table.remove(keys[start : start + 30])
            if form == "text":
                table.insert(*many)

    with Child(churn, talks=True) as writer:
        writer.receive()
        for _ in range(1500):
            assert table.lookup(keys, default=values).tolist() == values
            assert table.contains(keys[:20]).all()
            listed, found = table.export()
            assert len(set(listed)) == len(listed)
            assert set(listed) >= set(keys[:20])
            assert found.tolist() == [expected[each] for each in listed]


def test_a_reader_is_not_starved_by_a_writer_of_one_wide_value():
    table = DenseHashTable("int64", "int64", value_shape=100_000, data={0: np.zeros(100_000, int)})

    def rewrite():
        while True:
            table.add(np.zeros(50, int), 1)

    with Child(rewrite):
        seen = set()
        while len(seen) < 20:
            for row in (table[0], table.export()[1][0]):
                assert not np.ptp(row)
                seen.add(row[0])


def test_racing_workers_build_once(container):
    builds = FORK.Value("i", 0)

    def batches():
        with builds.get_lock():
            builds.value += 1
        for start in range(0, 50_000, 500):
            yield np.arange(start, start + 500), np.ones(500)

    def worker(_):
        table = DenseHashTable("int64", "float32", data=batches, readonly=True, shared_name="t", container=container)
        return len(table), table.lookup(np.arange(50_000)).sum()

    with children(6, worker) as workers:
        assert [each.result() for each in workers] == [(50_000, 50_000)] * 6
    assert builds.value == 1


def test_a_lookup_sees_all_old_or_all_new():
    keys = np.arange(20_000)
    table = DenseHashTable("int64", "int64", data=(keys, keys * 0))
    generation = table.stats()["generation"]

    def refresh(number):
        for version in range(1, 16):
            table.replace((part, np.full(len(part), 2 * version + number)) for part in np.split(keys, 4))

    with children(2, refresh) as writers, ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: [writer.result() for writer in writers])
        while not done.done():
            assert not np.ptp(table.lookup(keys))
    done.result()
    assert (table.stats()["generation"], table[0] // 2) == (generation + 30, 15)


def test_writers_killed_at_random_lose_nothing_that_was_acknowledged():
    rows = DenseHashTable("int64", "int64", value_shape=40, initial_num_buckets=16)
    ids = DenseHashTable(str, "int64", initial_num_buckets=16)
    acknowledged, chance = FORK.RawArray("q", 2), random.Random(0)

    def write(pipe, number):
        pipe.send(None)
        while True:
            start = acknowledged[number]
            keys = np.arange(start, start + 50) * 2 + number
            rows.insert(keys, np.repeat(keys[:, None], 40, axis=1))
            rows.add(np.full(200, -1), 1)
            ids.assign_ids([f"{key // 2:020}" for key in keys.tolist()])
            acknowledged[number] = start + 50

    for _ in range(40):
        with Child(write, 0, talks=True) as one, Child(write, 1, talks=True) as other:
            one.receive(), other.receive()
            time.sleep(chance.random() * 0.005)
    keys = np.concatenate([np.arange(acknowledged[number]) * 2 + number for number in (0, 1)])
    assert (rows.lookup(keys) == keys[:, None]).all()
    assert not np.ptp(rows[-1])
    assert rows[-1][0] >= len(keys) * 4
    assert len(rows) == len(rows.export()[0])
    assert sorted(ids.values()) == list(range(len(ids))) == list(range(ids.stats()["next_id"]))


def test_threads_share_a_handle():
    table = DenseHashTable("int64", "int64", initial_num_buckets=2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: table.add(np.arange(size), 1), [10, 1000, 30_000] * 8))
    assert table.lookup([0, 10, 1000]).tolist() == [24, 16, 8]


@pytest.mark.parametrize("call", ["lookup", "insert", "replace", "export"])
def test_close_while_another_thread_is_in_a_call(call):
    keys = np.arange(30_000)

    def use(table, started):
        with pytest.raises(shmrt.ResourceClosedError):
            for round in range(1, 10**6):
                started.set()
                if call == "lookup":
                    assert np.array_equal(table.lookup(keys), keys)
                elif call == "export":
                    assert np.array_equal(*table.export())
                else:
                    getattr(table, call)(keys + round * len(keys), keys)

    with ThreadPoolExecutor(1) as pool:
        for turn in range(15):
            table, started = DenseHashTable("int64", "int64", data=(keys, keys)), threading.Event()
            user = pool.submit(use, table, started)
            started.wait()
            time.sleep(turn * 0.0001)
            table.close()
            user.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_is_in_a_call():
    table, keys, stop = DenseHashTable("int64", "int64"), np.arange(20_000), threading.Event()

    def write():
        rounds = 0
        while not stop.is_set():
            table.add(keys, 1)
            table.insert(keys[:5000] + len(table), keys[:5000])
            rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        for _ in range(20):
            if not (pid := os.fork()):
                table.add(keys, 1)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
    assert (table.lookup(keys) == writer.result() + 20).all()


def test_a_child_that_is_forked_in_a_stream_and_unwinds_leaves_the_draft_alone():
    table, parent = DenseHashTable("int64", "int64"), os.getpid()

    def batches():
        yield [1], [1]
        if not (pid := os.fork()):
            raise SystemExit
        os.waitpid(pid, 0)
        yield np.arange(2, 5000), np.arange(2, 5000)

    try:
        table.replace(batches())
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert len(table) == 4999
