"""Whole jobs killed, interrupts, forks beside threads, namespaces, and exhausted descriptors or memory."""

import contextlib
import gc
import os
import random
import resource
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import psutil
import pytest

import shmrt
from tests.support.processes import in_child, run_python, segment_files, small_shm, unshare

JOB = """
    import numpy as np, shmrt
    table = shmrt.DenseHashTable("int64", "int64", shared_name="job", container={container!r}, temporary=True)
    assert len(table) == 0
    table.insert(np.arange(50_000), np.arange(50_000))
    staging = shmrt.OrderedStagingMap()
    staging.put(0, np.ones(100_000))
    batches = iter(shmrt.Loader(shmrt.SharedList(["a"] * 1000), batch_size=4, num_workers=2))
    next(batches)
    print(flush=True)
    input()
"""


def start(source, prefix=()):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, text=True)


def kill_whole(job):
    family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.communicate()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                os.sched_yield()


def test_ten_killed_jobs_leave_no_build_up_and_spare_a_neighbour(container):
    neighbour = shmrt.DenseHashTable("str", "int64", data={"kept": 1})
    before, counts = segment_files(), []
    for _ in range(10):
        job = start(JOB.format(container=container))
        assert job.stdout.readline() == "\n"
        kill_whole(job)
        counts.append(len(segment_files() - before))
    assert len(set(counts)) == 1
    shmrt.collect_garbage()
    assert segment_files() == before
    assert in_child(neighbour.__getitem__, "kept") == 1


def test_interrupts_at_random_moments_leave_everything_usable(container):
    table = shmrt.DenseHashTable("int64", "int64", value_shape=(8,), initial_num_buckets=16)
    staging, keys, rng = shmrt.OrderedStagingMap(capacity=4), np.arange(300), random.Random(0)

    def work(turn):
        table.insert(keys + turn % 50 * 100, np.full((300, 8), turn))
        table.remove(keys[::3])
        with contextlib.suppress(shmrt.WaitTimeoutError):
            staging.put(2 * turn, np.full(600, 2 * turn), timeout=0)
            with staging.reserve(2 * turn + 1, (600,), "int64", timeout=0) as array:
                array[:] = 2 * turn + 1
        while len(staging) > 1:
            with staging.claim() as (key, value):
                assert (value == key).all()
        shmrt.OrderedStagingMap(shared_name="churn", container=container, temporary=True).close()

    def work_until_interrupted(turns):
        """A function, since Python 3.13.0 leaves a loop's jump back outside the `try` around it."""
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1.5e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            work(next(turns))

    def suffer():
        sys.unraisablehook = lambda _: None  # an interrupt inside a destructor is printed and dropped
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        descriptors, turns, interrupts = psutil.Process().num_fds(), iter(range(10**9)), 0
        for _ in range(600):
            try:
                work_until_interrupted(turns)
            except KeyboardInterrupt:
                interrupts += 1
        gc.collect()
        in_child(work, next(turns))  # while this process lives, so that nothing it still held would be recovered
        return interrupts, staging.stats()["held"], psutil.Process().num_fds() - descriptors

    interrupts, held, leaked_descriptors = in_child(suffer)
    assert interrupts > 300 and held == 0 and leaked_descriptors < 5
    rows = table.export()[1]
    assert len(rows) == len(table) and (rows == rows[:, :1]).all()


def test_fork_while_other_threads_are_inside_calls(container):
    table, staging = shmrt.DenseHashTable("int64", "int64", initial_num_buckets=16), shmrt.OrderedStagingMap()
    keys, stop = np.arange(20_000), threading.Event()

    def use(key):
        table.add(keys, np.ones_like(keys))
        staging.put(key, np.full(70_000, key))
        shmrt.DenseHashTable("int64", "int64", shared_name="churn", container=container, temporary=True).close()
        return (staging.take(key) == key).all()

    def keep_using(key, results):
        while not stop.is_set():
            results.append(use(key))

    results = []
    threads = [threading.Thread(target=keep_using, args=(key, results)) for key in (1, 2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(30):
            results.append(in_child(use, 3))
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert all(results) and (table.lookup(keys) == len(results)).all()


def test_twins_with_equal_process_ids_are_told_apart(container):
    staging = shmrt.OrderedStagingMap(shared_name="s", container=container)
    staging.put(0, "first")
    staging.put(1, "second")
    source = f"""
        import os, shmrt
        with shmrt.attach("s", {container!r}).claim() as (key, _):
            print(os.getpid(), key, flush=True)
            input()
    """
    twins = []
    for key in range(2):
        twins.append(start(source, unshare("--pid", "--fork", "--mount-proc")))
        assert twins[-1].stdout.readline() == f"1 {key}\n"
    kill_whole(twins[0])
    assert staging.keys() == [0]
    twins[1].communicate("\n")
    assert (twins[1].returncode, staging.keys(), staging.stats()["held"]) == (0, [0], 0)


@pytest.mark.parametrize("spare", range(7))
def test_running_out_of_descriptors_is_a_clear_error_that_loses_nothing(container, spare):
    table = shmrt.DenseHashTable("int64", "int64", shared_name="t", container=container, data={-1: -1})
    staging = shmrt.OrderedStagingMap(shared_name="s", container=container)
    staging.put(0, np.ones(1000))
    calls = [
        lambda: shmrt.attach("t", container)[-1],
        lambda: table.insert(np.arange(100_000), np.arange(100_000)),
        lambda: staging.put(1, np.ones(5_000_000)),
        lambda: staging.peek(0),
        lambda: shmrt.DenseHashTable("str", "int64", shared_name="new", container=container, data={"a": 1}),
        lambda: shmrt.OrderedStagingMap().close(),
    ]

    def starve():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        hoard = []
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(0))
        for _ in range(spare):
            os.close(hoard.pop())
        messages = []
        for call in calls:
            try:
                call()
            except shmrt.SystemLimitError as error:
                messages.append(str(error))
        while hoard:
            os.close(hoard.pop())
        return messages

    messages = in_child(starve)
    assert all("ulimit -n" in message for message in messages) and (messages or spare)
    assert table[-1] == -1 and staging.take(0).sum() == 1000
    assert len(table) == len(table.export()[0])
    assert shmrt.DenseHashTable("str", "int64", shared_name="new", container=container, data={"a": 1})["a"] == 1


def test_creating_past_a_small_shm_names_the_sizes_and_leaves_nothing():
    source = """
        import os, re, numpy as np, shmrt
        keys = np.arange(5_000_000)
        for create in (
            lambda: shmrt.SharedTensor((100 << 20,), "uint8", shared_name="x"),
            lambda: shmrt.SharedList([b"x" * 1000] * 100_000, shared_name="x"),
            lambda: shmrt.DenseHashTable("int64", "int64", initial_num_buckets=1 << 24, shared_name="x"),
            lambda: shmrt.DenseHashTable("int64", "int64", data=(keys, keys), shared_name="x"),
        ):
            try:
                create()
            except shmrt.SharedMemoryFullError as error:
                print(bool(re.search(r"[0-9,]+ bytes are needed and [0-9,]+ are free.*--shm-size", str(error))))
            assert os.listdir("/dev/shm") == []
    """
    assert run_python(source, prefix=small_shm()).split() == ["True"] * 4


def test_a_signal_during_a_workers_start_leaves_no_worker():
    source = """
        import os, signal, sys, psutil, shmrt
        fork = os.fork

        def fork_and_signal():
            if pid := fork():
                signal.raise_signal(signal.SIGTERM)
            return pid

        os.fork = fork_and_signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            next(iter(shmrt.Loader(range(10), num_workers=1, start_method="fork")))
        except SystemExit:
            print(psutil.Process().children())
    """
    assert run_python(source, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) == "[]"
