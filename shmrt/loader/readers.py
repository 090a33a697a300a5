"""Reader processes that any number of threads share."""

import itertools
import os
import queue
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from shmrt.datasets import LMDBDataset, unpack_records
from shmrt.errors import ResourceClosedError, WaitTimeoutError
from shmrt.loader.arguments import StartMethod, check_dataset, context_for, whole
from shmrt.loader.batches import BatchMaker, blamed
from shmrt.loader.cores import default_workers
from shmrt.loader.gathering import ArrayGather
from shmrt.loader.pool import WorkerPool
from shmrt.loader.reports import Casualty, Failure
from shmrt.loader.sampling import Plan, as_indices
from shmrt.loader.seeding import random_key
from shmrt.loader.worker import Desk
from shmrt.tensor.blank import Blank


class _Records:
    """Gathers an `LMDBDataset`'s records as their sizes and one array of bytes."""

    def __init__(self, dataset: LMDBDataset) -> None:
        self._dataset = dataset

    def start(self, worker: int) -> None:
        pass

    def serve(self, desk: Desk, context: Any, number: int, indices: Any) -> None:
        sizes = self._dataset.record_sizes(indices)
        with desk.reserve((sizes, Blank(int(sizes.sum()), "uint8"))) as (_, data):
            self._dataset.read_packed(indices, data)


class ReaderPool:
    """`num_workers` processes that read from `dataset` for any number of threads, through shared memory.

    A caller waits while all the readers are busy. A reader that dies is replaced, and its request is served again.
    """

    def __init__(self, dataset: Any, num_workers: int | None = None, *, start_method: StartMethod = None) -> None:
        check_dataset(dataset)
        self.dataset = dataset
        self.num_workers = default_workers() if num_workers is None else whole("num_workers", num_workers, 1)
        len(dataset)  # an LMDB builds its index here, once for all the readers
        self._packs = type(dataset) is LMDBDataset
        self._context = context_for(start_method)
        self._numbers = itertools.count()
        self._closed = False
        self._crews: dict[int, _Crew] = {}  # by process: a forked child starts readers of its own
        self._starting = threading.Lock()
        self._crew()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.read_batch(range(len(self))[index])
        return self.read_batch([index])[0]

    def read_batch(self, indices: Sequence[Any], timeout: float | None = None) -> Any:
        """The samples at `indices`: one array if the dataset is an array or `as_array`, and otherwise a list.

        `timeout` covers both the wait for a free reader and the read.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        indices, crew = as_indices(indices), self._crew()
        try:
            reader = crew.free.get(timeout=None if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX / 2))
        except queue.Empty:
            raise WaitTimeoutError(f"all {self.num_workers} readers stayed busy for {timeout:g} s.") from None
        try:
            result = self._ask(crew, reader, indices, deadline)
        finally:
            crew.free.put(reader)
        if type(result) is Failure:
            raise result.exception()
        if type(result) is Casualty:
            raise blamed(result, indices)
        return unpack_records(*result) if self._packs else result

    def _ask(self, crew: "_Crew", reader: int, indices: list[Any], deadline: float | None) -> Any:
        number = next(self._numbers)
        try:
            crew.pool.submit(reader, crew.plan, [(number, indices)])
            result = crew.pool.collect(number, deadline)[1]
        except BaseException:
            crew.pool.withdraw(number)
            raise
        crew.pool.release(number)
        return result

    def _crew(self) -> "_Crew":
        if self._closed:
            raise ResourceClosedError("the reader pool has been closed.")
        if (crew := self._crews.get(os.getpid())) is not None:
            return crew
        with self._starting:
            if os.getpid() not in self._crews:
                self._crews = {os.getpid(): _Crew(WorkerPool(self._job(), self.num_workers, self._context))}
        return self._crews[os.getpid()]

    def _job(self) -> _Records | BatchMaker:
        if self._packs:
            return _Records(self.dataset)
        if ArrayGather.suits(self.dataset):
            return BatchMaker(self.dataset, gather=ArrayGather(self.dataset))
        return BatchMaker(self.dataset, collate_fn=list)

    def stats(self) -> dict[str, Any]:
        crew = self._crew()
        return {
            "workers": self.num_workers,
            "busy": self.num_workers - crew.free.qsize(),
            "worker_pids": crew.pool.pids(),
            "restarts": crew.pool.restarts,
        }

    def close(self) -> None:
        """End the readers. Callers that wait get `ResourceClosedError`; what was read stays valid."""
        self._closed = True
        for crew in self._crews.values():
            crew.pool.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts readers of its own."""
        return partial(ReaderPool, start_method=self._context), (self.dataset, self.num_workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Crew:
    def __init__(self, pool: WorkerPool) -> None:
        self.pool, self.plan = pool, Plan(random_key())
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()  # the readers that no caller is using
        for reader in range(pool.size):
            self.free.put(reader)
