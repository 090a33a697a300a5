import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import shmrt
from shmrt import OrderedStagingMap, snapshot
from shmrt.snapshot import restore_staging, save_staging
from tests.tensor.test_nest import FIXED_WIDTH, OTHERS, assert_same

KEYS = [-(2**63), -1, 5, 2**63 - 1]


def filled(entries, **options):
    staging = OrderedStagingMap(**options)
    for key, value in entries:
        staging.put(key, value)
    return staging


def contents(staging):
    return [(key, staging.peek(key)) for key in staging.keys()]  # noqa: SIM118


def test_tensors_are_saved_as_plain_pairs(tmp_path):
    entries = [(key, {"a": np.arange(key % 3), "b": (np.float32(key), b"\0")}) for key in KEYS]
    with filled(reversed(entries)) as staging:
        assert save_staging(tmp_path, staging) == len(staging) == 4
    assert_same([(int(key), value) for key, value in snapshot.read(tmp_path)], entries)
    assert_same(contents(restore_staging(tmp_path)), entries)


@pytest.mark.parametrize("text", ["string", bytes])
def test_declared_components_are_restored(text, tmp_path, container):
    declared = {"dtypes": ["bfloat16", "int64", text], "shapes": [(None,), (), ()], "names": ["z", "n", "text"]}
    value = {"z": [1.5, 2], "n": 7, "text": "é\0" if text == "string" else b"\xff\0"}
    with filled([(key, value) for key in KEYS], **declared) as staging:
        save_staging(tmp_path, staging)
        restore_staging(tmp_path, shared_name="again", container=container).close()
        with OrderedStagingMap(**declared, shared_name="again", container=container) as again:
            assert_same(contents(again), contents(staging))


def test_any_value_comes_back_exactly(tmp_path):
    values = [*FIXED_WIDTH, *OTHERS, {"b": b"", "a": b""}]
    for group in [values, [], *([value] for value in values), [np.ones(1, "f4"), np.ones(1, "f8")]]:
        with filled(enumerate(group)) as staging:
            save_staging(tmp_path, staging)
        with restore_staging(tmp_path, allow_pickle=True) as again:
            assert_same(contents(again), list(enumerate(group)))


def test_pickles_load_only_on_request(tmp_path):
    with filled(enumerate([[1, "a"], {1, 2}])) as staging, OrderedStagingMap() as target:
        save_staging(tmp_path, staging)
        with pytest.raises(shmrt.InvalidArgumentError, match=r"key 1 .*allow_pickle=True"):
            restore_staging(tmp_path, target)
        assert len(target) == 0


@pytest.mark.parametrize("compression", ["none", "gzip"], ids=["read once", "read twice"])
def test_a_refused_restore_changes_nothing(tmp_path, compression):
    snapshot.write(tmp_path, [(1, b"a"), (2, b"b")], compression=compression)
    assert contents(restore_staging(tmp_path)) == [(1, b"a"), (2, b"b")]
    with filled([(2, "mine")]) as clashing, filled([(0, "mine")], capacity=2) as small:
        for target, error in ((clashing, shmrt.DuplicateKeyError), (small, shmrt.InvalidArgumentError)):
            with pytest.raises(error):
                restore_staging(tmp_path, target)
            assert len(target) == 1
        snapshot.write(tmp_path, [1, 2])
        with pytest.raises(shmrt.InvalidTypeError, match="not pairs"):
            restore_staging(tmp_path, small)


def test_partial_entries_are_not_dropped_silently(tmp_path):
    with OrderedStagingMap(["int64", "int64"]) as staging:
        staging.put(0, (1,), indices=[0])
        with pytest.raises(shmrt.InvalidArgumentError, match="lack components"):
            save_staging(tmp_path, staging)
        staging.put(0, (2,), indices=[1])
        staging.take(0, indices=[0])
        with pytest.raises(shmrt.ShmrtError, match="taken already"):
            save_staging(tmp_path, staging)


@pytest.mark.parametrize("fails", [True, False])
def test_a_claimed_entry_is_saved_if_it_comes_back(tmp_path, fails):
    with filled(enumerate([b"a", b"b", b"c"])) as staging, ThreadPoolExecutor(1) as pool:
        with suppress(ZeroDivisionError), staging.claim(1):
            with pytest.raises(shmrt.WaitTimeoutError, match=r"key 1 .* still claimed"):
                save_staging(tmp_path, staging, timeout=0)
            assert list(tmp_path.iterdir()) == []
            saving = pool.submit(save_staging, tmp_path, staging)
            while not (staging.stats()["waiters"] or saving.done()):
                time.sleep(0.001)
            if fails:
                raise ZeroDivisionError
        assert saving.result() == 2 + fails
        assert contents(restore_staging(tmp_path)) == contents(staging)


def test_an_entry_whose_claims_keep_failing_is_always_saved(tmp_path):
    def fail_again_and_again():
        while not done.is_set():
            with suppress(ZeroDivisionError), staging.claim(0):
                time.sleep(0)
                raise ZeroDivisionError
            time.sleep(0)

    done = threading.Event()
    with filled(enumerate([b"a", b"b"])) as staging, ThreadPoolExecutor(1) as pool:
        failing = pool.submit(fail_again_and_again)
        try:
            assert {save_staging(tmp_path, staging) for _ in range(20)} == {2}
        finally:
            done.set()
        failing.result()


VERSION_1_VALUE = [
    *(None, True, 2**70, 1j, "\ud800", b"x" * 2000, (1.5,), np.float16(2), bytearray(b"a")),
    {"dates": np.array(["2020"], "M8[Y]"), "words": np.array(["a", b"b"], object), "any": np.array([1, None])},
    collections.OrderedDict(sparse=shmrt.SparseTensor([[1]], [2], [3]), ragged=shmrt.RaggedTensor([1], [0, 0, 1])),
]


def test_a_file_from_the_first_release_still_opens():
    with restore_staging(Path(__file__).parent / "saved_staging_v1") as staging:
        assert_same(contents(staging), [(7, VERSION_1_VALUE)])
