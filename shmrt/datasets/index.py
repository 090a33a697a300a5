"""The position index: where each run of records lies. A run is as a rule a whole leaf page, so the index is small.

    totals      files + 1 positions at which the files start, then the fields of `Totals`
    runs        `Run` structs in order of position
    directory   for every 2**shift-th position, and once more at the end, the number of the run that holds it

It holds file offsets, so it is valid only for the snapshots whose identities are in its name.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmrt.datasets.tree import RUN_WORDS, Tree

LAYOUT = 1  # part of the name, so that releases with different layouts can share a host


class Totals(NamedTuple):
    key_bytes: int
    value_bytes: int
    smallest_value: int
    largest_value: int
    run_count: int
    shift: int


class Index:
    """A view of the words that `build_index` made for `files` files."""

    def __init__(self, words: NDArray[np.int64], files: int) -> None:
        runs_at = _runs_at(files)
        self.starts = words[: files + 1]
        self.totals = Totals(*words[files + 1 :][: len(Totals._fields)].tolist())
        # The size that every value has, if they all have the same.
        self.value_size = self.totals.largest_value if self.totals.smallest_value == self.totals.largest_value else None
        self.records = int(self.starts[-1])
        self.runs, self.directory = np.split(words[runs_at:], [self.totals.run_count * RUN_WORDS])


def _runs_at(files: int) -> int:
    return -(-(files + 1 + len(Totals._fields)) // RUN_WORDS) * RUN_WORDS  # no run straddles a cache line


def build_index(trees: Sequence[Tree]) -> list[NDArray[np.int64]]:
    chunks, counts, starts = [], [], [0]
    for number, tree in enumerate(trees):
        runs, (records, *sizes) = tree.scan(number, starts[-1])
        chunks += runs
        counts.append(sizes)
        starts.append(starts[-1] + records)
    firsts = np.concatenate([chunk[:, 0] for chunk in chunks])
    shift = (starts[-1] // max(len(firsts), 1)).bit_length()
    directory = np.searchsorted(firsts, np.arange((starts[-1] >> shift) + 2) << shift, side="right") - 1
    keys, values, smallest, largest = zip(*counts, strict=True)
    totals = Totals(sum(keys), sum(values), min(*smallest, max(largest)), max(largest), len(firsts), shift)
    head = np.zeros(_runs_at(len(trees)), np.int64)
    head[: len(starts) + len(totals)] = *starts, *totals
    return [head, *chunks, directory]
