"""A read-only list with one copy for all processes.

Invariant: nothing changes once the resource is visible. The body holds the number of records, and part 0 holds their
`ends` and then their `data` (see records.py). Both are written while the resource is being built, so a creator that
dies leaves nothing to attach to.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shmrt.errors import CorruptDataError, InvalidTypeError, ResourceMismatchError
from shmrt.memory.names import IfExists, Naming
from shmrt.memory.resource import Resource
from shmrt.tensor.dtypes import Array
from shmrt.tensor.records import ListCore, Records, pack


class SharedList(ListCore, Resource, Sequence[Any]):
    """Millions of paths, labels or other records, which readers index without gaining private memory.

    `records` is an iterable, or a function that returns one; a function or an iterator is used only by the creator.
    `str`, `bytes` and `int` are stored directly and anything else is pickled, so each read gives a new object.
    Indexing takes an integer, a slice, or a sequence of integers.
    """

    kind = "SharedList"

    def __init__(
        self,
        records: Iterable[Any] | Callable[[], Iterable[Any]],
        shared_name: str | None = None,
        container: str = "",
        name: str | None = None,
        use_node_name_sharing: bool = False,
        temporary: bool = False,
        if_exists: IfExists = "attach",
    ) -> None:
        built = False

        def build() -> None:
            nonlocal built
            self._store(*_packed(records() if callable(records) else records))
            built = True

        naming = Naming(shared_name, container, name, use_node_name_sharing, temporary, if_exists)
        self._open(naming, {}, size=8, build=build)
        if not built and isinstance(records, Collection):
            try:
                self._require_same(*_packed(records))
            except BaseException:
                self.close()
                raise

    def _count(self) -> Array:
        attachment = self._segment.attachment
        return np.frombuffer(attachment.mapping, np.uint64, 1, attachment.body_offset)

    def _store(self, ends: Array, data: Array) -> None:
        if len(ends):
            part: Any = self._segment.create_part(0, len(ends) + len(data))
            np.concatenate([ends, data], out=np.frombuffer(part, np.uint8))
            self._count()[0] = len(ends) // 8
            self._bind()

    def _bind(self) -> None:
        boundary = 8 * int(self._count()[0])
        part: Any = self._segment.open_part(0) if boundary else b""
        if part is None:
            self._check()
            raise CorruptDataError(f"{self._segment.header.label} has lost its contents. Unlink it and make it again.")
        self._contents = np.frombuffer(part, np.uint8)
        self._use(self._segment.attachment, Records(self._contents[:boundary], self._contents[boundary:], trusted=True))

    def _unbind(self) -> None:
        self._contents = np.empty(0, np.uint8)
        self._use(self._segment.attachment, Records(b"", b""))

    def _require_same(self, ends: Array, data: Array) -> None:
        if len(ends) == 8 * len(self):
            mine = np.split(self._contents, [len(ends)])
            if np.array_equal(mine[0], ends) and np.array_equal(mine[1], data):
                return
            # Equal objects may pickle differently.
            if not any(map(_differ, self, map(Records(ends, data, trusted=True).get, range(len(self))))):
                return
        raise ResourceMismatchError(
            f"{self._segment.header.label} holds {len(self):,} records that differ from these {len(ends) // 8:,}. "
            'Use another name, or if_exists="replace" to discard it.'
        )

    def _stats(self) -> dict[str, Any]:
        return {"entries": len(self), "nbytes": self._contents.nbytes}


def _differ(one: Any, other: Any) -> bool:
    """Whether two records are known to differ. NaN does not, nor does an object that cannot be compared by value."""
    if type(one) is not type(other):
        return True
    if isinstance(one, dict):
        return one.keys() != other.keys() or any(_differ(item, other[key]) for key, item in one.items())
    if isinstance(one, list | tuple):
        return len(one) != len(other) or any(map(_differ, one, other))
    with suppress(Exception):  # the object's own comparison may refuse in any way
        if hasattr(one, "shape"):
            return one.shape != other.shape or bool(np.any(np.asarray((one != other) & (one == one))))
        return one.__eq__(other) is not NotImplemented and bool(one != other and one == one)
    return False


def _packed(records: Any) -> tuple[Array, Array]:
    if isinstance(records, str | bytes | Mapping) or not np.iterable(records):
        raise InvalidTypeError(
            f"records must be a list or another iterable of records, not a {type(records).__name__}."
        )
    if hasattr(records, "to_pylist"):  # Arrow
        records = records.to_pylist()
    elif hasattr(records, "columns"):
        raise InvalidTypeError("iterating a data frame gives its columns. Pass one column, or a list of its rows.")
    elif getattr(records, "ndim", None) == 1 and hasattr(records, "tolist") and _has_python_items(records):
        records = records.tolist()
    return pack(records)


def _has_python_items(vector: Any) -> bool:
    """Whether `tolist` keeps the items' meaning: it turns NumPy's dates into integers and records into tuples."""
    return getattr(vector.dtype, "kind", "") not in ("m", "M", "V")
