"""Batches from an iterable dataset, of which each worker runs its own copy.

Step k is batch k // n of worker k mod n. A replacement gets back to where the dead worker was by running the dataset
again from its beginning, under the same seed, and checks that it got what the dead worker had.
"""

import contextlib
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from shmrt.errors import WorkerDiedError
from shmrt.loader.batches import BatchMaker
from shmrt.loader.engine import OMIT, STOP
from shmrt.loader.reports import MEMO, POSITION
from shmrt.loader.sampling import Plan
from shmrt.loader.seeding import reseeder
from shmrt.loader.worker import Desk
from shmrt.tensor.nest import flatten

# A worker's trail is how many batches it has made in the pass, shifted by 32 bits, and a checksum of them.
_TRAIL, _TRAIL_ROUND, _HAS_CHANGED = MEMO, MEMO + 1, MEMO + 2
_CHECKED_ITEMS = 4096  # of each array, evenly spread


class StreamPlan(Plan):
    def __init__(self, key: int, workers: int, batch_size: int, drop_last: bool, reseed: bool) -> None:
        super().__init__(key)
        self.workers, self.batch_size, self.drop_last = workers, batch_size, drop_last
        self.reseed = reseed  # whether the workers may have served an earlier pass


class StreamMaker(BatchMaker):
    """Each result is a list of the batch, or an empty list once the worker's stream has ended."""

    _round = -1
    _samples: Iterator[Any]
    _batches_made = _samples_read = _checksum = 0
    _strayed = False

    def serve(self, desk: Desk, plan: StreamPlan, step: int, listed: None) -> None:  # type: ignore[override]
        number, worker = divmod(step, plan.workers)
        if self._round != desk.ticket - step:
            self._begin(desk, plan, worker, desk.ticket - step)
        while self._batches_made < number and not self._strayed:
            with contextlib.suppress(Exception):  # it has been reported before
                self._checked_next(desk, plan)
        batch = None if self._strayed else self._checked_next(desk, plan)
        if self._strayed:
            raise WorkerDiedError(
                f"worker {worker} died, and its replacement cannot go on from there, since the dataset yields other "
                "samples the second time. Make it depend only on get_worker_info() and on the global generators."
            )
        desk.put(batch)

    def _begin(self, desk: Desk, plan: StreamPlan, worker: int, round_: int) -> None:
        if is_new := self._round < 0:
            self._as_started, self._reseed = self._condition(), reseeder()
        # What earlier passes did to the dead worker's copy of the dataset cannot be done again.
        self._strayed = is_new and bool(round_ and desk.board[_HAS_CHANGED])
        if desk.board[_TRAIL_ROUND] != round_:
            desk.board[_TRAIL] = 0
            desk.board[_TRAIL_ROUND] = round_
        if plan.reseed:  # to go on drawing, as PyTorch does, would leave a replacement no way to follow
            self._reseed(plan.key)
        self._round, self._batches_made, self._samples_read, self._checksum = round_, 0, 0, 0
        self._samples = iter(())  # in case the next line raises
        self._samples = iter(self.dataset)

    def _checked_next(self, desk: Desk, plan: StreamPlan) -> list[Any]:
        try:
            batch = self._next(desk, plan)
            self._checksum = _checksum(batch, self._checksum)
            return batch
        finally:
            if self._batches_made > desk.board[_TRAIL] >> 32:
                desk.board[_TRAIL] = self._batches_made << 32 | self._checksum
            elif self._batches_made == desk.board[_TRAIL] >> 32:
                self._strayed = self._checksum != desk.board[_TRAIL] & 0xFFFFFFFF
            desk.board[_HAS_CHANGED] = desk.board[_HAS_CHANGED] or self._condition() != self._as_started

    def _condition(self) -> Any:
        """Enough to notice a dataset that counts its epochs, or shuffles with a generator of its own."""
        counters = {name: value for name, value in getattr(self.dataset, "__dict__", {}).items() if type(value) is int}
        return counters, self._generators.own_fingerprints()

    def _next(self, desk: Desk, plan: StreamPlan) -> list[Any]:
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
        return [self.collated(samples, self._collator())]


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


def _checksum(batch: Any, checksum: int) -> int:
    structure, arrays, _ = flatten(batch)
    checksum = zlib.crc32(structure, checksum)
    for array in arrays:
        checksum = zlib.crc32(array.reshape(-1)[:: array.size // _CHECKED_ITEMS | 1].tobytes(), checksum)
    return checksum
