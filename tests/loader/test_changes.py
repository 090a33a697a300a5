"""Workers persist across epochs, and yet an edit of the dataset between two reaches them."""

import numpy as np
import pytest

from shmrt import Loader

SCALE = 1


class Labelled:
    def __init__(self, labels):
        self.labels, self.epoch = labels, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.labels[54_321 + index] * SCALE + self.epoch


@pytest.mark.parametrize("container", [list, np.array, lambda labels: dict(enumerate(labels))])
def test_one_label_in_many_and_a_global_are_noticed(container, monkeypatch):
    dataset = Labelled(container([1] * 100_000))
    with Loader(dataset, 4, num_workers=1, start_method="fork") as loader:
        assert [batch.tolist() for batch in loader] == [[1, 1, 1, 1]]
        workers = loader.stats()["worker_pids"]
        monkeypatch.setitem(globals(), "epoch", 7)  # it only shares its name with an attribute
        list(loader)
        assert loader.stats()["worker_pids"] == workers
        dataset.labels[54_322] = 2
        assert [batch.tolist() for batch in loader] == [[1, 2, 1, 1]]
        monkeypatch.setitem(globals(), "SCALE", 3)
        assert [batch.tolist() for batch in loader] == [[3, 6, 3, 3]]
