"""Keeps a pool's workers supplied with the next batches of one pass, within a bound in bytes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from shmrt.errors import WorkerError
from shmrt.loader.batches import Skips, blamed
from shmrt.loader.reports import NO_SAMPLE, REQUEST_NANOSECONDS, RESULT_BYTES, Casualty, Failure
from shmrt.loader.sampling import Plan, Request, as_indices

if TYPE_CHECKING:
    from shmrt.loader.pool import WorkerPool

PREFETCH_BYTES = 2**30

# Cheap batches are handed out in runs, so that the cost of a task is shared. These are a run's limits.
_RUN_NANOSECONDS = 1_000_000
_RUN_BYTES = 2**20
_RUN_BATCHES = 64


@dataclass(frozen=True)
class Pacing:
    runs_per_worker: int
    most_bytes: int
    in_order: bool
    in_turns: bool = False  # step k goes to worker k mod n, as in PyTorch; otherwise to whichever has least to do


class Raised:
    """The result of a step that failed. The pass can go on."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        if isinstance(error, StopIteration):  # it would pass for the end of the epoch
            self.error = WorkerError(f"the dataset raised StopIteration in sample {vars(error).get('sample_index')!r}.")
            self.error.__cause__ = error


class Prefetch:
    """Yields `(step, result)` for each request."""

    def __init__(self, pool: "WorkerPool", pacing: Pacing, plan: Plan, requests: Iterator[Request], skip: bool) -> None:
        self._pool, self._pacing, self._plan, self._requests, self._skip = pool, pacing, plan, requests, skip
        self._due: deque[int] = deque()  # the steps submitted and not yet yielded
        self._refill_at = 0  # that many due steps leave room for another run
        self._skips: dict[int, Skips] = {}  # by step: samples left out for killing or stalling workers
        self._refill()

    def __next__(self) -> tuple[int, Any]:
        pool, due = self._pool, self._due
        if not due:
            raise StopIteration
        while True:
            step, result = pool.collect(due[0] if self._pacing.in_order else None)
            if type(result) is Failure:
                result = Raised(result.exception())
            elif type(result) is Casualty and (result := self._after_casualty(step, result)) is None:
                continue
            break
        pool.release(step)
        due.remove(step)
        if self._skips and type(result) is not Raised:
            result[1].extend(self._skips.pop(step, ()))
        if len(due) <= self._refill_at:
            self._refill()
        return step, result

    def _after_casualty(self, step: int, casualty: Casualty) -> Any:
        """The step's result, or None if it has been submitted again without the bad sample."""
        indices = self._plan.indices(step, self._pool.request(step))
        indices = None if indices is None else as_indices(indices)
        error = blamed(casualty, indices)
        if indices is None or not self._skip or casualty.position == NO_SAMPLE:
            return Raised(error)
        index = indices.pop(casualty.position)
        self._skips.setdefault(step, []).append((index, f"{type(error).__name__}: {error}"))
        if not indices:
            return [], []
        self._submit([(step, indices)])
        return None

    def _refill(self) -> None:
        pool, pacing = self._pool, self._pacing
        weight, duration = max(pool.readings(RESULT_BYTES)), max(pool.readings(REQUEST_NANOSECONDS))
        run, window = 1, pool.size  # until a batch has been weighed
        if weight:
            if duration and pacing.in_order and pacing.runs_per_worker > 1:  # 1 asks for the least reading ahead
                run = max(1, min(_RUN_NANOSECONDS // duration, _RUN_BYTES // weight, _RUN_BATCHES))
            window = max(1, min(run * pacing.runs_per_worker * pool.size, pacing.most_bytes // weight))
        together = min(run * pool.size if pacing.in_turns and run > 1 else run, window)
        self._refill_at = window - together
        while len(self._due) <= self._refill_at:
            if not (requests := list(islice(self._requests, together))):
                self._refill_at = -1
                return
            self._submit(requests)
            self._due.extend([step for step, _ in requests])

    def _submit(self, requests: list[Request]) -> None:
        pool = self._pool
        if not self._pacing.in_turns:
            pool.submit(pool.least_busy(), self._plan, requests)
            return
        shares: dict[int, list[Request]] = {}
        for request in requests:
            shares.setdefault(request[0] % pool.size, []).append(request)
        for worker, share in shares.items():
            pool.submit(worker, self._plan, share)
