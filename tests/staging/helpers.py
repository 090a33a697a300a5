import os

import numpy as np


def payload(key, size=1000):
    """An array that tells which key it belongs to, in every item."""
    return np.full(size, key, np.int64)


def until_waiting(staging, waiters=1):
    """Return once that many calls are asleep in the map."""
    while len(staging.stats()["waiters"]) < waiters:
        os.sched_yield()
