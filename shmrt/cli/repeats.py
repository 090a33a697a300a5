"""Finding a repeated key before a file goes into a table, where the later entry would silently win."""

from collections.abc import Callable, Hashable

import numpy as np

from shmrt.tensor.dtypes import Array


def first_repeat(hashes: Array, key_at: Callable[[int], Hashable]) -> tuple[int, int] | None:
    """The position of the first key that has come before, and where. Sorting is far smaller and quicker than a set."""
    ordered, firsts = np.sort(hashes), dict[Hashable, int]()
    suspects = ordered[1:][ordered[1:] == ordered[:-1]]
    for position in map(int, np.flatnonzero(np.isin(hashes, suspects))):
        if (first := firsts.setdefault(key_at(position), position)) != position:
            return position, first
    return None
