# cython: language_level=3
"""Reads and decodes samples, given where their parts lie."""

from typing import Any

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.shmrt.datasets.batch import Batch, from_start, new_batch

from shmrt.datasets.decoders import DECODERS, explain


@cython.final
@cython.cclass
class Rows:
    """`length` samples. `table` has the position of each part of each, or -1; without it, sample i is record i.

    `steps` are, for each part, the decoders to apply in turn. A sample of one part is no tuple.
    """

    positions = cython.declare(object, visibility="readonly")
    layout = cython.declare(str, visibility="readonly")
    length = cython.declare(int64_t, visibility="readonly")
    table = cython.declare(object, visibility="readonly")
    steps = cython.declare(list, visibility="readonly")
    _table: cython.const[int64_t][:, ::1]  # type: ignore[valid-type]

    def __init__(self, positions: Any, layout: str, length: int64_t, table: Any, steps: list[Any]) -> None:
        self.positions, self.layout, self.length, self.steps = positions, layout, length, steps
        self.table = self._table = table

    @cython.cfunc
    @cython.exceptval(check=False)
    def position(self, row: int64_t, part: cython.Py_ssize_t) -> int64_t:
        return row if self.table is None else self._table[row, part]

    @cython.cfunc
    def decoded(self, value: Any, part: cython.Py_ssize_t, position: int64_t) -> object:
        steps: tuple[Any, ...] = self.steps[part]
        for step in steps:
            try:
                value = step(value) if not isinstance(step, str) else value if step == "raw" else DECODERS[step](value)
            except Exception as error:
                raise explain(error, step, self.positions.describe(position))  # noqa: B904
        return value

    def key(self, index: object) -> bytes:
        row: int64_t = from_start(index, self.length)
        return self.positions.keys([row] if self.table is None else self.table[row][self.table[row] >= 0])[0]

    def one(self, index: object) -> Any:
        part: cython.Py_ssize_t
        row: int64_t = from_start(index, self.length)
        parts: list[Any] = [None] * len(self.steps)
        for part in range(len(self.steps)):
            position: int64_t = self.position(row, part)
            if position >= 0:
                parts[part] = self.decoded(self.positions.record(position, False), part, position)
        return parts[0] if len(parts) == 1 else tuple(parts)

    def many(self, indices: object) -> list[Any]:
        rows: Batch = new_batch(indices, self.length)
        parts = [self.column(rows, part) for part in range(len(self.steps))]
        return parts[0] if len(parts) == 1 else list(zip(*parts))  # noqa: B905

    @cython.cfunc
    def column(self, rows: Batch, part: cython.Py_ssize_t) -> object:
        at: cython.Py_ssize_t
        present: Batch = Batch(rows.count)
        present.count = 0
        for at in range(rows.count):
            present.found[present.count].position = self.position(rows.found[at].position, part)
            present.count += present.found[present.count].position >= 0
        values = iter(self.positions.records(present, False))
        results: list[Any] = [None] * rows.count
        for at in range(rows.count):
            position: int64_t = self.position(rows.found[at].position, part)
            if position >= 0:
                results[at] = self.decoded(next(values), part, position)
        return results
