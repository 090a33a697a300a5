"""Workers persist across epochs, and yet every edit of the dataset between two reaches them."""

import array
import collections
import functools
import os
import threading
import types

import numpy as np
import pytest

import shmrt
from shmrt import Loader
from tests.loader.datasets import Numbers, flat

SCALE = 0
settings = types.ModuleType("settings")
settings.shift = 0


def pids_after_a_pass(loader):
    list(loader)
    return loader.stats()["worker_pids"]


@pytest.mark.parametrize("length", [100, 3_000_000])
@pytest.mark.parametrize(
    "container",
    [list, np.array, bytearray, lambda labels: array.array("b", labels), lambda x: np.frombuffer(bytearray(x), "u1")],
)
def test_one_label_in_any_number_is_noticed(container, length):
    labels = container([1] * length)
    with Loader(labels, sampler=[77], num_workers=1) as loader:
        assert flat(loader) == [1]
        labels[77] = 2
        assert flat(loader) == [2]


@pytest.mark.parametrize("length", [100, 100_000])
def test_an_edit_inside_an_item_is_noticed(length, context):
    records = [{"label": 1} for _ in range(length)]
    with Loader(records, None, sampler=[77], num_workers=1, start_method=context) as loader:
        assert list(loader) == [{"label": 1}]
        records[77]["class"] = records[77].pop("label")
        assert list(loader) == [{"class": 1}]


class Slotted:
    __slots__ = ("value",)


class Sum(Numbers):
    bias = 0

    def __init__(self):
        super().__init__(1)
        self.offset, self.slotted, self.ordered = 0, Slotted(), collections.OrderedDict(a=0, b=1)
        self.slotted.value, self.objects = 0, np.array([{"n": 0}])

    @property
    def scaled(self):
        return sum(SCALE for _ in range(1))

    def __getitem__(self, index):
        own = self.offset + self.slotted.value + next(iter(self.ordered.values())) + self.objects[0]["n"]
        return own + self.bias + self.scaled + settings.shift + len(os.environ.get("SHMRT_TEST_EDIT", ""))


def test_workers_are_replaced_after_an_edit_and_only_then(monkeypatch):
    dataset, extra = Sum(), [0]
    edits = [
        lambda: setattr(dataset, "offset", 1),
        lambda: setattr(dataset.slotted, "value", 1),
        lambda: dataset.ordered.move_to_end("a"),
        lambda: dataset.objects[0].update(n=1),
        lambda: monkeypatch.setattr(Sum, "bias", 1),
        lambda: monkeypatch.setitem(globals(), "SCALE", 1),
        lambda: monkeypatch.setattr(settings, "shift", 1),
        lambda: monkeypatch.setenv("SHMRT_TEST_EDIT", "x"),
        lambda: extra.append(1),
    ]
    transform = functools.partial(lambda base, total: base + total + sum(extra), 0)
    with Loader(dataset, num_workers=1, transform=transform, start_method="fork") as loader:
        for total, edit in enumerate(edits, 1):
            pids = pids_after_a_pass(loader)
            monkeypatch.setitem(globals(), "offset", total)  # it only shares its name with an attribute
            assert pids_after_a_pass(loader) == pids != []
            edit()
            assert flat(loader) == [total]


def halve(row):
    row /= 2
    return row


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_that_works_in_place_gets_rows_of_its_own(workers):
    with shmrt.SharedTensor((4, 1), "float32") as shared:
        shared[:] = 8
        for rows in (np.full((4, 1), 8.0), shared):
            with Loader(rows, num_workers=workers, transform=halve) as loader:
                assert [np.ravel(list(loader)).tolist() for _ in range(3)] == [[4] * 4] * 3
            assert rows[:].tolist() == [[8]] * 4


def test_workers_that_have_altered_their_copy_are_replaced(context):
    rows = [np.full(1, 8.0) for _ in range(4)]
    with Loader(rows, shuffle=True, num_workers=2, transform=halve, start_method=context) as loader:
        assert [np.ravel(list(loader)).tolist() for _ in range(3)] == [[4] * 4] * 3


def test_reading_shared_data_does_not_count_as_altering_it(tmp_path, context):
    shmrt.write_lmdb(tmp_path, [b"a", b"b"])
    with shmrt.LMDBSamples(tmp_path, decode="raw") as samples, shmrt.SharedList([b"a"]) as listed:
        for dataset in (samples, samples.dataset, samples.dataset.as_array("uint8"), listed):
            with Loader(dataset, num_workers=1, transform=len, start_method=context) as loader:
                assert pids_after_a_pass(loader) == pids_after_a_pass(loader) != []


def test_an_edit_during_a_pass_reaches_the_pass_after_an_overlapping_one():
    labels = [1]
    with Loader(labels, num_workers=1) as loader:
        earlier = iter(loader)
        labels[0] = 2
        later = iter(loader)
        assert (flat(earlier), flat(later), flat(loader)) == ([1], [2], [2])


def test_what_cannot_be_seen_into_gets_new_workers_unless_they_are_told_to_persist():
    dataset = Numbers(1)
    dataset.lock = threading.Lock()
    with Loader(dataset, num_workers=1, start_method="fork") as loader:
        assert pids_after_a_pass(loader) == []
    with Loader(dataset, num_workers=1, start_method="fork", persistent_workers=True) as loader:
        assert pids_after_a_pass(loader) == pids_after_a_pass(loader) != []
    with Loader(Numbers(1), num_workers=1, persistent_workers=False) as loader:
        assert pids_after_a_pass(loader) == []


def test_shared_data_of_any_size_keeps_its_workers_until_it_is_refreshed(tmp_path, context):
    shmrt.write_lmdb(tmp_path / "records", [b"a"])
    with shmrt.LMDBSamples(tmp_path / "records", decode="raw") as samples, shmrt.SharedTensor(2**24, "uint8") as tensor:
        dataset = Numbers(1)
        dataset.parts = samples, samples.dataset.as_array("uint8"), tensor
        with Loader(dataset, num_workers=1, start_method=context) as loader:
            pids = pids_after_a_pass(loader)
            assert pids_after_a_pass(loader) == pids != []
            samples.refresh()
            assert pids_after_a_pass(loader) != pids
