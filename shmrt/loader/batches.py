"""Makes one batch: reads its samples, transforms and collates them, and finds the sample to blame for an exception."""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmrt.errors import (
    DatasetChangedError,
    ResourceClosedError,
    ResourceGoneError,
    SampleTimeoutError,
    WorkerDiedError,
)
from shmrt.loader.arguments import is_one_of
from shmrt.loader.collation import Collator
from shmrt.loader.gathering import Gather
from shmrt.loader.reach import generators_in
from shmrt.loader.reports import NO_SAMPLE, POSITION, Casualty
from shmrt.loader.sampling import Plan, as_indices
from shmrt.loader.seeding import Generators

if TYPE_CHECKING:
    from shmrt.loader.worker import Desk

# Reading these runs none of the user's code, so it needs no seeding.
_PLAIN_DATASETS = ("ndarray", "memmap", "LMDBArrays", "LMDBDataset", "SharedList", "SharedTensor", "Snapshot")
_NOT_THE_SAMPLES_FAULT = (DatasetChangedError, ImportError, ResourceClosedError, ResourceGoneError)  # never skipped

Skips = list[tuple[Any, str]]  # indices, and what was wrong with each


class SkippedSample(NamedTuple):
    """A sample that was left out of its batch, and why."""

    index: Any
    epoch: int
    reason: str


class BatchMaker:
    """The job of a loader's workers; also what a loader without workers calls.

    With `single`, each request has one index, and the result is the sample itself. With `skip`, the result is a
    pair: a list of the batch, which is empty if no sample was good, and the samples left out.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        collator: Callable[..., Collator] = Collator,
        gather: Gather | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        single: bool = False,
        skip: bool = False,
        seeded: bool = True,
    ) -> None:
        self.dataset, self.gather, self.skip = dataset, gather, skip
        self.given = dataset, transform, collate_fn, worker_init_fn  # what is the user's
        self._generators = Generators()
        self._transform, self._collate_fn, self._collator = transform, collate_fn, collator
        self._worker_init_fn, self._single = worker_init_fn, single
        self._reads_batches = not single and bool(getattr(dataset, "__getitems__", None))
        is_plain = type(dataset) in (list, tuple, range) or is_one_of(dataset, *_PLAIN_DATASETS)
        self.runs_users_code = not (is_plain and transform is None and collate_fn is None)
        self._copies_rows = transform is not None and is_one_of(dataset, "ndarray", "memmap", "SharedTensor")
        self._needs_seeding = seeded and self.runs_users_code

    def find_generators(self) -> None:
        """Call in the process that will make batches, before the first."""
        if self._needs_seeding:
            self._generators = Generators(generators_in(self.given[:3]))

    def start(self, worker: int) -> None:
        self.find_generators()
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)

    def make(self, plan: Plan, step: int, listed: Any) -> Any:
        """The batch, in this process, whose generators stay as they are."""
        indices = plan.indices(step, listed)
        if self.gather is not None:
            try:
                return ([self.gather.read(indices)], []) if self.skip else self.gather.read(indices)
            except Exception:
                pass  # reading one sample at a time finds which is at fault
        if not self._needs_seeding:
            return self._batch(as_indices(indices), [NO_SAMPLE], self._collator(), None)
        with self._generators.borrowed():
            return self._batch(as_indices(indices), [NO_SAMPLE], self._collator(), plan.seed(step))

    def serve(self, desk: "Desk", plan: Plan, step: int, listed: Any) -> None:
        indices = plan.indices(step, listed)
        if self.gather is not None and not self.skip:
            try:
                return self.gather.publish(desk, indices)
            except Exception:
                pass  # as in `make`
        indices = as_indices(indices)
        if desk.is_retry and self._reads_batches:  # if a sample kills this worker too, the board will say which
            self._generators.seed(plan.seed(step))
            self._each(self._read_one, indices, indices, desk.board, [])
        collator, seed = self._collator(in_place=True), plan.seed(step) if self._needs_seeding else None
        batch = self._batch(indices, desk.board, collator, seed)
        if not collator.blanks:
            return desk.put(batch)
        with desk.reserve(batch) as reserved:
            collator.fill(batch, reserved)

    def collated(self, samples: Any, collator: Collator) -> Any:
        if self._single:
            return samples[0] if self._collate_fn is None else self._collate_fn(samples[0])
        return collator.collate(samples) if self._collate_fn is None else self._collate_fn(samples)

    def _batch(self, indices: list[Any], board: Any, collator: Collator, seed: int | None) -> Any:
        skips: Skips | None = [] if self.skip else None
        had_torch = "torch" in sys.modules
        if seed is not None:
            self._generators.seed(seed)
        good, samples = self._read(indices, board, skips)
        if seed is not None and not had_torch and "torch" in sys.modules:  # the dataset found it unseeded
            return self._batch(indices, board, collator, seed)
        if skips and not good:
            return [], skips
        try:
            batch = self.collated(samples, collator)
        except Exception as error:
            error.add_note(f"Raised while collating {_name(good)}.")
            raise
        return batch if skips is None else ([batch], skips)

    def _read(self, indices: list[Any], board: Any, skips: Skips | None) -> tuple[list[Any], Any]:
        """The indices that could be read, and their samples, transformed."""
        dataset, transform = self.dataset, self._transform
        if not self._reads_batches:
            fetch = partial(_own_row, dataset) if self._copies_rows else dataset.__getitem__
            read = fetch if transform is None else lambda index: transform(fetch(index))
            return self._each(read, indices, indices, board, skips)
        try:
            samples = dataset.__getitems__(indices)
        except Exception as error:
            failure = error
        else:
            return (indices, samples) if transform is None else self._each(transform, samples, indices, board, skips)
        try:
            read = self._read_one if transform is None else lambda index: transform(self._read_one(index))
            found = self._each(read, indices, indices, board, skips)
            if skips:
                return found
            failure.add_note(f"Raised while reading {_name(indices)}, though each can be read alone.")
            raise failure
        finally:
            del failure  # or its traceback and this frame would keep each other alive

    def _read_one(self, index: Any) -> Any:
        samples = self.dataset.__getitems__([index])
        return samples[0] if isinstance(samples, Sequence) else samples

    @staticmethod
    def _each(
        function: Callable[[Any], Any], items: Any, indices: list[Any], board: Any, skips: Skips | None
    ) -> tuple[list[Any], list[Any]]:
        results, failed = [], set()
        for board[POSITION], item in enumerate(items):
            try:
                results.append(function(item))
            except Exception as error:
                if skips is None or isinstance(error, _NOT_THE_SAMPLES_FAULT):
                    _blame(error, indices[board[POSITION]])
                    raise
                skips.append((indices[board[POSITION]], "".join(traceback.format_exception_only(error)).strip()))
                failed.add(board[POSITION])
        board[POSITION] = NO_SAMPLE
        return [
            index for position, index in enumerate(indices) if position not in failed
        ] if failed else indices, results


def _own_row(array: Any, index: Any) -> Any:
    """A view would let a transform that works in place alter the dataset, or the file behind it."""
    row = array[index]
    return row.copy() if isinstance(row, np.ndarray | np.void) else row


def blamed(casualty: Casualty, indices: list[Any] | None) -> Exception:
    """The error for a batch that kills or stalls workers, which names the sample if it is known."""
    kind = SampleTimeoutError if casualty.stalled else WorkerDiedError
    if indices is None:
        return kind(f"sample {max(casualty.position, 0)} of a worker's stream {casualty.account}")
    if casualty.position == NO_SAMPLE:
        return kind(f"{_name(indices)} {casualty.account}")
    error = kind(f"sample {indices[casualty.position]!r} {casualty.account}")
    vars(error)["sample_index"] = indices[casualty.position]
    return error


def _name(indices: Sequence[Any]) -> str:
    return f"the batch of samples {list(indices)[:64]}" + (
        f" and {len(indices) - 64:,} more" if len(indices) > 64 else ""
    )


def _blame(error: Exception, index: Any) -> None:
    """Name the sample, without changing the exception's type or what handlers look at."""
    vars(error)["sample_index"] = index
    if type(error).__str__ is BaseException.__str__ and [*map(type, error.args)] == [str]:
        error.args = (f"{error.args[0]} (in sample {index!r})",)
    else:
        error.add_note(f"Raised in sample {index!r}.")
