"""Whole batches in one call, from datasets that are arrays underneath."""

import math
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from shmrt.loader.arguments import is_one_of
from shmrt.loader.collation import IN_PLACE_BYTES
from shmrt.tensor import pytorch
from shmrt.tensor.blank import Blank
from shmrt.tensor.dtypes import Array

if TYPE_CHECKING:
    from shmrt.loader.worker import Desk

_BYTES_PER_THREAD = 2**20  # less is copied before a thread has woken
_HEAD_START_BYTES = 2**19  # the caller's extra share, so that it finishes last and need not be woken in turn
_MOST_THREADS = 4  # enough to use up the memory's bandwidth


class Gather(Protocol):
    """Reads a collated batch in one call, with no Python object for each sample."""

    row_bytes: int

    def read(self, indices: Any) -> Any: ...

    def publish(self, desk: "Desk", indices: Any) -> None: ...


class ArrayGather:
    """Rows of an array, or of an LMDB of arrays."""

    def __init__(self, source: Any, tensor: bool = False) -> None:
        self._source, self._tensor = source, tensor
        self._is_lmdb = is_one_of(source, "LMDBArrays")
        self._shape = source.shape if self._is_lmdb else source.shape[1:]
        self.row_bytes = math.prod(self._shape) * source.dtype.itemsize

    @staticmethod
    def suits(dataset: Any) -> bool:
        return is_one_of(dataset, "ndarray", "memmap", "LMDBArrays", "SharedTensor") and dataset.dtype.kind not in "OT"

    def read(self, indices: Any) -> Any:
        rows = self._rows(indices, None)
        return pytorch.from_array(rows) if self._tensor else rows

    def publish(self, desk: "Desk", indices: Any) -> None:
        if len(indices) * self.row_bytes < IN_PLACE_BYTES:
            desk.put(self.read(indices))
            return
        with desk.reserve(Blank((len(indices), *self._shape), self._source.dtype, self._tensor)) as out:
            self._rows(indices, pytorch.to_array(out) if self._tensor else out)

    def _rows(self, indices: Any, out: Array | None) -> Array:
        if self._is_lmdb:
            return self._source.read_batch(indices, out)
        source, indices = np.asarray(self._source), np.asarray(indices)
        if not indices.size:
            return np.empty((0, *self._shape), source.dtype)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise TypeError("only integers can be gathered")
        if not (source.flags.c_contiguous and source.flags.aligned):  # `take` would copy the whole array first
            if out is None:
                return np.ascontiguousarray(source[indices])
            out[...] = source[indices]
            return out
        # With its own bounds check, `take` fills a buffer and copies that.
        in_bounds = out is not None and -len(source) <= indices.min() and indices.max() < len(source)
        return source.take(indices, 0, out, "wrap" if in_bounds else "raise")


class ThreadedGather(ArrayGather):
    """Splits a large batch among the cores when it is read in this process.

    For plain copying that beats workers, whose prefetched batches push one another out of the cache.
    """

    def __init__(self, source: Any, cores: int) -> None:
        super().__init__(source)
        self._threads = min(cores, _MOST_THREADS)
        self._jobs: dict[int, SimpleQueue[Any]] = {}  # by process, since threads do not survive a fork
        self._spare: deque[Array] = deque(maxlen=2)  # the memory of batches that have been dropped

    def read(self, indices: Any) -> Any:
        if (shares := min(self._threads, len(indices) * self.row_bytes // _BYTES_PER_THREAD, len(indices))) < 2:
            return self._rows(indices, None)
        out = self._allocate(len(indices))
        lead = min(_HEAD_START_BYTES // self.row_bytes, len(indices) - shares)
        bounds = [0, *(lead + (len(indices) - lead) * share // shares for share in range(1, shares + 1))]
        own, *others = ((indices[start:stop], out[start:stop]) for start, stop in pairwise(bounds))
        jobs, outcomes = self._helpers(), SimpleQueue[Exception | None]()
        for share in others:
            jobs.put([partial(self._rows, *share), outcomes])
        self._rows(*own)
        with suppress(Empty):
            while True:  # every other core is busy
                _run(jobs.get_nowait())
        for _ in others:
            if (error := outcomes.get()) is not None:
                raise error
        return out

    def _helpers(self) -> SimpleQueue[Any]:
        """The queue of this process's threads. An executor's futures would add a tenth to each batch."""
        if (jobs := self._jobs.get(os.getpid())) is None:
            self._jobs = {os.getpid(): (jobs := SimpleQueue())}
            for _ in range(self._threads - 1):
                threading.Thread(target=_help, args=[jobs], name="shmrt-gather", daemon=True).start()
                weakref.finalize(self, jobs.put, None).atexit = False
        return jobs

    def _allocate(self, rows: int) -> Array:
        """Reuses memory that malloc might hand back to the kernel, which then has to clear it for the next batch."""
        size = rows * self.row_bytes
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        batch = np.frombuffer(memory.data, self._source.dtype)  # over a memoryview, so that all views refer to it
        weakref.finalize(batch, self._spare.append, memory).atexit = False
        return batch.reshape(rows, *self._shape)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_jobs": {}, "_spare": deque(maxlen=self._spare.maxlen)}


def _help(jobs: SimpleQueue[Any]) -> None:
    while (job := jobs.get()) is not None:
        _run(job)


def _run(job: list[Any]) -> None:
    outcomes = job.pop()
    try:
        job.pop()()  # popped, so that an idle thread keeps neither the batch nor the loader
    except Exception as error:
        outcomes.put(error)
    else:
        outcomes.put(None)
