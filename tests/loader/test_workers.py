import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl

import shmrt
from shmrt import Loader
from shmrt.loader.cores import default_workers
from tests.loader.datasets import Blocks, Noisy, Numbers, Pids, epoch_of, flat
from tests.support.processes import PATIENCE, in_child, run_python, small_shm


class Counted(Blocks):
    def __init__(self, length, size, context=multiprocessing):
        super().__init__(length, size)
        self.reads = context.Value("i")

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().__getitem__(index)


class Gated(Numbers):
    """Sample 0 waits for an event."""

    def __init__(self, length):
        super().__init__(length)
        self.gate = multiprocessing.Event()

    def __getitem__(self, index):
        assert index or self.gate.wait(PATIENCE)
        return index


def library_threads(_):
    import scipy.linalg  # noqa: F401

    return max(library["num_threads"] for library in threadpoolctl.threadpool_info())


def have_ended(pids, patience=5):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while any(map(runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not any(map(runs, pids))


def test_every_start_method_gives_the_same_batches(context):
    with Loader(Noisy(40), 4, True, 0, 2, start_method=context) as loader:
        assert epoch_of(loader) == epoch_of(Loader(Noisy(40), 4, True, 0, 0))


def test_a_dataset_may_hold_multiprocessings_locks_and_libraries_use_one_thread(context):
    dataset = Counted(3, 1, context)
    with Loader(dataset, 3, num_workers=1, transform=library_threads, start_method=context) as loader:
        assert flat(loader) == [1, 1, 1]
    assert dataset.reads.value == 3


def test_a_forked_worker_multiplies_matrices_on_its_only_thread():
    def multiply(_):
        product = np.ones((400, 400)) @ np.ones((400, 400))
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        return product.min(), max(psutil.Process().num_threads(), *(library.num_threads for library in libraries), 1)

    with Loader(Numbers(1), num_workers=1, transform=multiply, start_method="fork") as loader:
        assert epoch_of(loader) == [[[400], [1]]]


def test_what_cannot_be_pickled_for_a_worker_is_explained():
    with pytest.raises(shmrt.InvalidTypeError, match="top level of a module"):
        iter(Loader(Numbers(3), num_workers=1, transform=lambda x: x, start_method="spawn"))


def test_a_script_without_a_main_guard_fails_at_once_however_large_its_dataset(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import shmrt\nlist(shmrt.Loader([bytes(10**6)], num_workers=1, start_method='spawn'))")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert "WorkerDiedError: worker 0 exited with status 1 while starting" in done.stderr


def test_workers_persist_across_epochs_breaks_and_exceptions():
    with Loader(Pids(200), 2, num_workers=2) as loader:
        pids = set(flat(loader))
        assert os.getpid() not in pids
        for _ in loader:
            break
        with pytest.raises(ZeroDivisionError):
            [1 / 0 for _ in loader]
        gc.collect()
        assert pids | set(flat(loader)) <= set(loader.stats()["worker_pids"])
        assert len(loader.stats()["worker_pids"]) == 2
    assert have_ended(pids)


def test_a_dataset_may_grow_between_epochs():
    dataset = [0]
    with Loader(dataset, num_workers=1) as loader:
        assert flat(loader) == [0]
        dataset.append(1)
        assert flat(loader) == [0, 1]


@pytest.mark.parametrize("in_order", [True, False])
def test_an_abandoned_pass_leaves_nothing_in_the_next(in_order):
    reference = Loader(Noisy(90), 3, True, 0, 0)
    with Loader(Noisy(90), 3, True, 0, 2, in_order=in_order) as loader:
        for stop in range(12):
            list(itertools.islice(loader, stop))
            reference.set_epoch(2 * stop + 1)
            assert sorted(epoch_of(loader)) == sorted(epoch_of(reference))


def test_passes_may_overlap():
    with Loader(Numbers(30), 3, num_workers=2) as loader:
        one, other = zip(*zip(loader, loader, strict=True), strict=True)
        assert flat(one) == flat(other) == list(range(30))
        assert len(loader.stats()["worker_pids"]) == 2


def test_out_of_order_batches_pass_a_slow_one_and_resume_exactly():
    dataset = Gated(40)
    with Loader(dataset, 2, num_workers=2, in_order=False) as loader:
        batches = iter(loader)
        early = flat(itertools.islice(batches, 10))
        state = loader.state_dict()
        assert 0 not in early
        dataset.gate.set()
        assert sorted(early + flat(batches)) == list(range(40))
    again = Loader(dataset, 2, num_workers=0)
    again.load_state_dict(state)
    assert sorted(early + flat(again)) == list(range(40))


@pytest.mark.parametrize("size", [1, 100_000])
def test_batches_are_writable_and_safe_to_keep(size):
    with Loader(Blocks(300, size), 2, num_workers=2) as loader:
        kept = list(loader)
        for batch in loader:
            batch[...] = 255
    assert all((batch == np.array([[2 * step], [2 * step + 1]]) % 251).all() for step, batch in enumerate(kept))


def test_keeping_the_labels_does_not_keep_the_images():
    def allocated():
        files = [file for file in Path("/proc/self/fd").iterdir() if "memfd" in os.path.realpath(file)]
        return sum(file.stat().st_blocks * 512 for file in files)

    with Loader(Blocks(400, 2**19), 2, num_workers=1, transform=lambda image: (image, 1)) as loader:
        before = allocated()
        labels = [label for _, label in loader]
        assert len(labels) == 200
        assert 2**20 < allocated() - before < 100 * 2**20


def test_prefetch_is_bounded_in_bytes():
    dataset = Counted(100, 2**20)
    with Loader(dataset, num_workers=2, prefetch_factor=50, prefetch_bytes=4 * 2**20) as loader:
        for delivered, _ in enumerate(itertools.islice(loader, 20), 1):
            time.sleep(0.005)
            assert dataset.reads.value <= delivered + 4


def test_a_batch_larger_than_dev_shm_needs_no_option():
    script = """
        import os, shmrt
        from tests.loader.datasets import Blocks
        for step, batch in enumerate(shmrt.Loader(Blocks(24, 10 * 10**6), 8, num_workers=2)):
            assert batch.shape == (8, 10 * 10**6) and batch[:, -1].tolist() == list(range(8 * step, 8 * step + 8))
        print(step, os.listdir("/dev/shm"))
    """
    assert run_python(script, prefix=small_shm()) == "2 []"


@pytest.mark.parametrize("leave", ["break", "raise LookupError", "sys.exit()"])
def test_leaving_a_loop_without_closing_prints_nothing_and_leaks_nothing(leave):
    script = f"""
        import sys, shmrt
        from tests.loader.datasets import Blocks
        loader = shmrt.Loader(Blocks(1000, 10**5), 4, num_workers=2)
        batches = iter(loader)
        try:
            for batch in batches:
                print(*loader.stats()["worker_pids"])
                {leave}
        except LookupError:
            pass
    """
    assert have_ended([int(pid) for pid in run_python(script).split()], patience=0)


def test_dropped_loaders_give_back_their_processes_and_descriptors_without_a_collection():
    def use():
        for _ in Loader(Blocks(100, 10**5), 4, num_workers=2):
            break
        return psutil.Process().num_fds(), len(multiprocessing.active_children())

    gc.collect()
    gc.disable()
    try:
        use()
        before = psutil.Process().num_fds()
        for _ in range(3):
            use()
        assert (psutil.Process().num_fds(), multiprocessing.active_children()) == (before, [])
    finally:
        gc.enable()


def start_script(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)


def test_workers_die_with_their_parent_even_when_stuck_and_when_it_has_other_children(context):
    with start_script(f"""
        import os, sys, time, shmrt
        from tests.loader.datasets import Troubled, hang_with_the_gil
        dataset = Troubled(9, [1], hang_with_the_gil)
        loader = shmrt.Loader(dataset, num_workers=2, start_method={context.get_start_method()!r})
        batches = iter(loader)
        next(batches)
        if os.fork():
            print(*loader.stats()["worker_pids"], flush=True)
        time.sleep(100)
    """) as parent:
        try:
            pids = [int(pid) for pid in parent.stdout.readline().split()]
            assert len(pids) == 2
            parent.kill()
            assert have_ended(pids)
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


def test_ctrl_c_interrupts_only_the_parent_and_the_loader_can_resume():
    with start_script("""
        import os, time, shmrt
        stuck = True
        def sample(index):
            if index == 3 and stuck:
                os.killpg(0, 2)
                time.sleep(100)
            return index
        loader, seen = shmrt.Loader(range(6), num_workers=1, prefetch_factor=1, transform=sample), []
        try:
            for batch in loader:
                seen.append(batch)
        except KeyboardInterrupt:
            stuck = False
        loader.load_state_dict(loader.state_dict())
        print([int(batch[0]) for batch in loader][-3:])
    """) as parent:
        assert parent.communicate(timeout=PATIENCE) == ("[3, 4, 5]\n", "")


def test_workers_outlive_the_thread_that_started_them():
    with Loader(Numbers(8), 4, num_workers=1) as loader:
        thread = threading.Thread(target=list, args=[loader])
        thread.start()
        thread.join()
        assert flat(loader) == list(range(8))
        assert loader.stats()["restarts"] == 0


def test_a_forked_child_gets_workers_of_its_own():
    with Loader(Pids(8), num_workers=1) as loader:
        ours = flat(loader)
        assert not set(in_child(flat, loader)) & set(ours)
        assert flat(loader) == ours


def test_a_loader_in_use_can_be_pickled():
    with Loader(Noisy(8), 2, True, num_workers=1) as loader:
        list(loader)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert epoch_of(copy) == epoch_of(loader)


def test_loading_an_array_here_imports_neither_the_workers_nor_the_other_datasets():
    script = "import sys, numpy, shmrt; list(shmrt.Loader(numpy.arange(9), 2, True)); print(*sys.modules)"
    assert not {"shmrt.datasets", "shmrt.staging", "threadpoolctl"} & set(run_python(script).split())


def test_a_closed_loader_says_so():
    with Loader(Numbers(8), num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
    for use in (lambda: next(batches), lambda: iter(loader)):
        with pytest.raises(shmrt.ResourceClosedError, match="closed"):
            use()
    assert loader.state_dict()["position"] == 1


def test_what_workers_print_is_not_lost():
    script = "import shmrt; list(shmrt.Loader(['a', 'b'], num_workers=1, transform=print))"
    assert run_python(script) == "a\nb"


def test_the_default_worker_count_follows_the_cores_and_the_work():
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return Loader(Numbers(99)).num_workers

    assert in_child(on_one_core) == Loader(Numbers(1)).num_workers == 1
    assert Loader(Numbers(99)).num_workers == default_workers()
    assert Loader(np.zeros((99, 8))).num_workers == Loader([(1, 2)] * 99).num_workers == 0
    with multiprocessing.get_context("fork").Pool(1) as daemons:
        assert daemons.apply(load_by_default) == [0, 1, 2]


def load_by_default():
    return flat(Loader(Numbers(3)))


def test_gathering_moves_to_workers_once_it_waits_for_the_disk(monkeypatch):
    monkeypatch.setattr("shmrt.loader.engine._disk_reads", itertools.count(0, 1000).__next__)
    with Loader(np.arange(500), 5, True, 0) as loader:
        assert loader.num_workers == 0
        assert flat(loader) == flat(Loader(np.arange(500), 5, True, 0, 0))
        assert len(loader.stats()["worker_pids"]) == loader.num_workers > 0


def test_a_list_moves_to_workers_once_it_is_slow_to_collate(monkeypatch):
    monkeypatch.setattr("shmrt.loader.engine._SLOW_SECONDS", 0)
    with Loader(list(range(500)), 5) as loader:
        assert flat(loader) == list(range(500))
        assert loader.num_workers > 0
        next(iter(loader))
        assert loader.num_workers > 0


def test_large_batches_are_gathered_by_threads_here_and_in_a_forked_child():
    rows = np.random.default_rng(0).integers(0, 255, (12, 2**20), np.uint8)
    order = epoch_of(Loader(range(12), 5, True, 0, 0))

    def check():
        loader.set_epoch(0)
        assert all(np.array_equal(batch, rows[indices]) for batch, indices in zip(loader, order, strict=True))

    with Loader(rows, 5, True, 0) as loader:
        check()
        in_child(check)
        loader.set_epoch(0)
        kept = [batch[1:].T for batch in loader]
        list(loader)
        assert all(np.array_equal(view.T, rows[indices[1:]]) for view, indices in zip(kept, order, strict=True))
    with pytest.raises(IndexError, match="in sample 12"):
        list(Loader(rows, 4, sampler=[0, 1, 2, 12]))


def test_the_gathering_threads_end_with_their_loader():
    before = set(threading.enumerate())
    loader = Loader(np.zeros((4, 2**20), np.uint8), 4)
    list(loader)
    threads = set(threading.enumerate()) - before
    del loader
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("slow", ["loader", "consumer"])
def test_stats_name_the_bottleneck(workers, slow):
    transform = (lambda _: time.sleep(0.03)) if slow == "loader" else None
    with Loader(Numbers(8), num_workers=workers, transform=transform) as loader:
        assert loader.stats()["bottleneck"] is None
        for _ in loader:
            time.sleep(0.05 * (slow == "consumer"))
        assert loader.stats().items() >= {"bottleneck": slow, "batches": 8, "workers": workers, "epoch": 1}.items()
