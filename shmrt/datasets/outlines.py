"""What another host needs to read a file by position without scanning it: the same file there has another inode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmrt.datasets.dataset import LMDBDataset
from shmrt.datasets.index import Index, build_index
from shmrt.datasets.positions import Positions
from shmrt.errors import DatasetChangedError


class Outline(NamedTuple):
    path: str
    db: bytes | None
    stamp: bytes  # tells one committed state of the file from another, on any host
    records: int
    size: int  # of all keys and values


def outlines(dataset: LMDBDataset) -> Iterator[tuple[Outline, NDArray[np.int64]]]:
    """Each file's outline, and the words of its index."""
    for tree in dataset._contents.open():
        words = np.concatenate(build_index([tree]), axis=None)
        index = Index(words, 1)
        size = index.totals.key_bytes + index.totals.value_bytes
        yield Outline(tree.snapshot.path, dataset.db, tree.snapshot.meta.stamp, index.records, size), words


@contextmanager
def positions_in(file: Outline, words: NDArray[np.int64]) -> Iterator[Positions]:
    with LMDBDataset(file.path, file.db) as dataset:
        trees = dataset._contents.open()
        if trees[0].snapshot.meta.stamp != file.stamp:
            raise DatasetChangedError(
                f"{file.path!r} on this node is not as it was when the dataset was opened. Read it anew once its "
                "writer has finished and every node has the same copy."
            )
        yield Positions(trees, Index(words, 1))
