"""Batches from an iterable dataset, of which each worker runs its own copy.

Step k is batch k // n of worker k mod n. A replacement gets back to where the dead worker was by running the dataset
again from its beginning, under the same seed.
"""

import contextlib
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from shmrt.errors import WorkerDiedError
from shmrt.loader.batches import BatchMaker, publish
from shmrt.loader.collation import Collator
from shmrt.loader.engine import OMIT, STOP
from shmrt.loader.sampling import Plan
from shmrt.loader.seeding import seed_globals
from shmrt.loader.worker import MEMO, POSITION, Desk
from shmrt.tensor.nest import flatten


class StreamPlan(Plan):
    def __init__(self, key: int, workers: int, batch_size: int, drop_last: bool, reseed: bool) -> None:
        super().__init__(key)
        self.workers, self.batch_size, self.drop_last = workers, batch_size, drop_last
        self.reseed = reseed  # whether the workers may have served an earlier pass


class StreamMaker(BatchMaker):
    """Each result is a list of the batch, or an empty list once the worker's stream has ended."""

    _round = -1
    _samples: Iterator[Any]
    _batches_made = _samples_read = 0
    _strayed = False

    def serve(self, desk: Desk, plan: StreamPlan, step: int, listed: None) -> None:  # type: ignore[override]
        number, worker = divmod(step, plan.workers)
        if self._round != desk.ticket - step:
            self._round = desk.ticket - step
            self._begin(desk, plan, worker, number)
        if self._strayed:
            raise WorkerDiedError(
                f"worker {worker} died, and its replacement cannot go on from there, since the dataset yields other "
                "samples the second time. Make it depend only on get_worker_info() and on the global generators."
            )
        while self._batches_made < number:
            with contextlib.suppress(Exception):  # it has been reported before
                self._next(desk, plan, self._collator())
        collator = self._collator(in_place=number > 0)
        batch = self._next(desk, plan, collator)
        if not number:
            desk.board[MEMO] = _checksum(batch)
        publish(desk, batch, collator)

    def _begin(self, desk: Desk, plan: StreamPlan, worker: int, number: int) -> None:
        if plan.reseed:
            seed_globals(plan.seed(worker))
        self._batches_made = self._samples_read = 0
        self._samples = iter(())  # in case the next line raises
        self._samples = iter(self.dataset)
        if not number:
            desk.board[MEMO] = 0
        elif desk.board[MEMO]:
            self._strayed = True  # in case the next line raises
            self._strayed = _checksum(self._next(desk, plan, self._collator())) != desk.board[MEMO]

    def _next(self, desk: Desk, plan: StreamPlan, collator: Collator) -> list[Any]:
        self._batches_made += 1
        samples = []
        desk.board[POSITION] = self._samples_read
        for desk.board[POSITION], sample in enumerate(islice(self._samples, plan.batch_size), self._samples_read + 1):
            samples.append(sample)
        self._samples_read += len(samples)
        if len(samples) < plan.batch_size:
            self._samples = iter(())
            if plan.drop_last or not samples:
                return []
        return [self.collated(samples, collator)]


class StreamEnds:
    """Unwraps a pass's results, and stops it when every worker's stream has ended."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._ended: set[int] = set()

    def __call__(self, step: int, result: list[Any]) -> Any:
        if result:
            return result[0]
        self._ended.add(step % self._workers)
        return STOP if len(self._ended) == self._workers else OMIT


def _checksum(batch: Any) -> int:
    """Never 0."""
    structure, arrays, _ = flatten(batch)
    checksum = zlib.crc32(structure)
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum + 1
