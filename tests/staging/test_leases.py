"""An array never changes or dangles under its holder, and its memory comes back afterwards."""

import gc
import os

import numpy as np
import pytest

import shmrt
from tests.staging.helpers import payload
from tests.support.processes import Child, run_python, small_shm


def churn(staging, size=1000, rounds=50):
    for key in range(100, 100 + rounds):
        staging.put(key, payload(-1, size))
        staging.take(key)[:] = -2


def test_take_does_not_copy(staging):
    with staging.reserve(0, (1000,), "int64") as produced:
        produced[:] = 1
    assert np.shares_memory(staging.take(0), produced)


@pytest.mark.parametrize("ending", ["close", "unlink"])
def test_array_outlives_the_map(staging, ending):
    staging.put(1, payload(1))
    kept = staging.take(1)[10:20]
    churn(staging, size=6_000_000, rounds=1)  # the map outgrows its first mapping
    churn(staging)
    getattr(staging, ending)()
    assert (kept == 1).all()


def test_kept_labels_do_not_pin_their_images(staging):
    labels = []
    for key in range(50):
        staging.put(key, {"image": payload(key, 100_000), "label": payload(key, 64)})
        labels.append(staging.take(key)["label"])
    assert [label[-1] for label in labels] == list(range(50))
    assert staging.stats()["used_bytes"] < 1000


def test_twenty_thousand_slices_with_few_descriptors():
    source = """
        import multiprocessing, resource, numpy as np, shmrt
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        staging = shmrt.OrderedStagingMap(capacity=4, memory_limit=1 << 16)
        def produce():
            for key in range(20_000):
                staging.put(key, np.full(512, key))
            staging.finish()
        multiprocessing.get_context("fork").Process(target=produce).start()
        kept = [value[5:9] for _, value in staging.in_sequence()]
        print(sum((part == key).all() for key, part in enumerate(kept)))
    """
    assert run_python(source) == "20000"


def test_forked_child_keeps_an_array_that_its_parent_drops(staging):
    staging.put(1, payload(1))
    kept = [staging.take(1)]
    with Child(lambda pipe: (pipe.recv(), (kept[0] == 1).all())[1], talks=True) as child:
        kept.clear()
        churn(staging)
        assert staging.stats()["used_bytes"] > 8000
        child.send()
        assert child.result()
    assert staging.stats()["used_bytes"] < 8000


def test_parent_keeps_an_array_that_its_child_drops(staging):
    staging.put(1, payload(1))
    kept = [staging.take(1)]
    with Child(lambda: (kept.clear(), churn(staging))) as child:
        child.result()
    churn(staging)
    assert (kept[0] == 1).all()


def test_claimed_array_is_read_only_and_stays_intact_after_it_goes_back(staging):
    staging.put(1, payload(1))
    with pytest.raises(ValueError, match="read-only"), staging.claim() as (_, claimed):
        claimed[0] = 0
    staging.take(1)[:] = 7
    churn(staging)
    assert (claimed == 1).all()


def test_mixed_sizes_do_not_fragment_without_bound(staging):
    rng, source, kept = np.random.default_rng(1), np.zeros(1 << 20, np.uint8), {}
    footprints = []
    for key in range(30_000):
        staging.put(key, source[: int(2 ** rng.uniform(0, 20))])
        kept[rng.integers(16)] = staging.take(key)
        if key % 10_000 == 9_999:
            footprints.append(staging.stats()["shared_bytes"])
    assert footprints[-1] <= 1.5 * footprints[0] and footprints[-1] < 24 << 20


def test_clear_gives_memory_back(staging):
    for key in range(20):
        staging.put(key, payload(key, 500_000))
    staging.clear()
    assert staging.stats()["shared_bytes"] <= 2 << 20
    churn(staging, size=500_000, rounds=2)


def test_full_shm_is_an_error_and_memfd_is_not_bound_by_it():
    source = """
        import itertools, numpy as np, shmrt
        staging = shmrt.OrderedStagingMap()
        for size in (5_000_000, 30_000, 100):
            try:
                for key in itertools.count(len(staging)):
                    staging.put(key, np.full(size, key % 251, np.uint8))
            except shmrt.SharedMemoryFullError as error:
                assert "needed" in str(error) and "free" in str(error) and "--shm-size" in str(error)
        assert staging.stats()["bytes"] > 58 << 20
        assert all((staging.take(key, timeout=0) == key % 251).all() for key in range(len(staging)))
        staging.put(0, np.ones(50 << 20, np.uint8))
        outside = shmrt.OrderedStagingMap(backing="memfd")
        outside.put(0, np.ones(80 << 20, np.uint8))
        print(outside.take(0).sum() >> 20)
    """
    assert run_python(source, prefix=small_shm()) == "80"


def test_closed_handle_refuses(staging):
    staging.close()
    for call in (lambda: staging.put(0, 0), staging.take_smallest, staging.keys, staging.stats, staging.finish):
        with pytest.raises(shmrt.ResourceClosedError):
            call()


@pytest.mark.parametrize("between", ["os.waitpid(os.fork() or os._exit(0), 0)", "pass"], ids=["forks", "handles"])
def test_kept_arrays_do_not_use_up_descriptors(between):
    source = f"""
        import os, pickle, resource, numpy as np, shmrt
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        staging, kept = shmrt.OrderedStagingMap(), []
        for key in range(100):
            with pickle.loads(pickle.dumps(staging)) as handle:
                handle.put(key, np.full(1000, key))
                kept.append(handle.take(key))
            {between}
        print(all((array == key).all() for key, array in enumerate(kept)))
    """
    assert run_python(source, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) == "True"


def test_array_dropped_beside_a_fork_comes_back_though_another_is_kept(staging):
    for key, size in enumerate((1000, 1_000_000)):
        staging.put(key, payload(key, size))
    small, large = staging.take(0), staging.take(1)
    with Child(lambda pipe: pipe.recv(), talks=True):
        del large
        assert staging.stats()["used_bytes"] > 8_000_000
    assert staging.stats()["used_bytes"] < 10_000
    churn(staging)
    assert not small.any()


def test_racing_large_puts_wait_rather_than_fill_a_small_shm():
    source = """
        import multiprocessing, numpy as np, shmrt
        staging = shmrt.OrderedStagingMap(capacity=1, producers=4)
        def produce(first):
            for key in range(first, 12, 4):
                staging.put(key, np.ones(18 << 20, np.uint8))
            staging.finish()
        for first in range(4):
            multiprocessing.get_context("fork").Process(target=produce, args=(first,)).start()
        print(sum(1 for _ in staging))
    """
    assert run_python(source, prefix=small_shm()) == "12"


def test_arrays_and_open_claims_in_a_reference_cycle_are_released(staging):
    staging.put(0, payload(0))
    staging.put(1, payload(1))
    cycle = [staging.take(0), staging.claim()]
    cycle += [cycle[1].__enter__(), cycle]
    del cycle
    gc.collect()
    assert staging.keys() == [1] and staging.stats()["used_bytes"] < 9000
