"""LMDB files as a Ray Data source."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from shmrt.datasets.dataset import LMDBDataset
from shmrt.datasets.files import AnyPath
from shmrt.datasets.keys import Key
from shmrt.datasets.outlines import Outline, outlines, positions_in
from shmrt.errors import InvalidArgumentError
from shmrt.extras import require

pa = require("pyarrow", extra="ray")
data = require("ray.data", extra="ray")

TASK_BYTES = 128 << 20
BLOCK_BYTES = 32 << 20
BLOCK_RECORDS = 1 << 18


def read_lmdb(source: LMDBDataset | AnyPath | Iterable[AnyPath], db: Key | None = None, **options: Any) -> Any:
    """A Ray dataset of the records, with the binary columns "key" and "value". `options` go to `read_datasource`."""
    datasource = LMDBDatasource(source, db)
    # Ray's own choice of 200 tasks or more would spend most of the time on starting them.
    cores = ray.cluster_resources().get("CPU", 1)
    tasks = max(2 * cores, datasource.estimate_inmemory_data_size() // TASK_BYTES, 1)
    return data.read_datasource(datasource, **{"override_num_blocks": int(tasks), **options})


class LMDBDatasource(data.Datasource):  # type: ignore[name-defined]
    """The records of an `LMDBDataset`, or of the files to open as one, as ranges that Ray reads in parallel.

    Every node must see the files, or exact copies, at the same paths. A task raises `DatasetChangedError` if its file
    has been written to since the dataset was opened.
    """

    def __init__(self, source: LMDBDataset | AnyPath | Iterable[AnyPath], db: Key | None = None) -> None:
        super().__init__()
        if not isinstance(source, LMDBDataset):
            with LMDBDataset(source, db) as dataset:
                self._files = _describe(dataset)
        elif db is None:
            self._files = _describe(source)
        else:
            raise InvalidArgumentError("db= is for paths. An LMDBDataset has chosen its sub-database already.")

    def estimate_inmemory_data_size(self) -> int:
        return sum(_size(file) for file, _ in self._files)

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, **_options: Any) -> list[Any]:
        total, tasks = self.estimate_inmemory_data_size(), []
        for file, words in self._files:
            count = min(math.ceil(parallelism * _size(file) / max(total, 1)), file.records)
            for number in range(count):
                wanted = range(file.records * number // count, file.records * (number + 1) // count)
                wanted = wanted[:per_task_row_limit]
                size = _size(file) * len(wanted) // file.records
                metadata = data.block.BlockMetadata(
                    num_rows=len(wanted), size_bytes=size, input_files=[file.path], exec_stats=None
                )
                tasks.append(data.ReadTask(partial(_read, file, words, wanted), metadata))
        return tasks


def _describe(dataset: LMDBDataset) -> list[tuple[Outline, Any]]:
    """The indexes go into Ray's object store, so that no task has to scan a file."""
    return [(file, ray.put(words)) for file, words in outlines(dataset)]


def _size(file: Outline) -> int:
    return file.size + 16 * file.records  # with Arrow's offsets


def _read(file: Outline, words: Any, wanted: range) -> Iterator[Any]:
    with positions_in(file, ray.get(words)) as positions:
        while wanted:
            ends = np.cumsum(positions.sizes(wanted[:BLOCK_RECORDS]), axis=0)
            count = max(int(np.searchsorted(ends.sum(axis=1), BLOCK_BYTES)), 1)
            block, wanted = wanted[:count], wanted[count:]
            keys = pa.array(positions.keys(block), pa.large_binary())
            yield pa.table({"key": keys, "value": _binary(ends[:count, 1], positions.gather(block, False, None))})


def _binary(ends: NDArray[np.int64], packed: NDArray[np.uint8]) -> Any:
    buffers = [None, pa.py_buffer(np.concatenate([[0], ends])), pa.py_buffer(packed)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends), buffers)
