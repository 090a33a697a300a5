"""`DenseHashTable`: making, listing, replacing, saving and loading one. Its per-key calls are in core.py."""

import operator
import os
import sys
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shmrt.errors import InvalidArgumentError, MissingKeyError, ResourceMismatchError
from shmrt.memory.names import IfExists, Naming
from shmrt.memory.resource import Resource
from shmrt.table.base import KINDS, WritableTable
from shmrt.table.columns import Column
from shmrt.table.core import TableCore
from shmrt.table.generations import Keeper
from shmrt.table.schema import UNSET, codecs, make_spec
from shmrt.table.store import ROOT_BYTES, Store
from shmrt.table.views import View
from shmrt.tensor.dtypes import Array

if TYPE_CHECKING:
    from shmrt.table.files import Path, SavedTable

BATCH_BYTES = 4 << 20


class DenseHashTable(TableCore, Resource, WritableTable):
    """A hash table in shared memory, which any number of processes and threads read and write at once.

    Keys are integers (vectors of them, with `key_shape`), `str` or `bytes`. Values are numbers of any `value_shape`,
    `str`, `bytes`, or `object` for whatever msgpack holds; with no `value_dtype` the table is a set of keys.
    It starts with `initial_num_buckets` (1,024), which double whenever the load would pass `max_load_factor` (0.8).

    `data` is what `replace` takes, or a function that returns it. Only the process that creates the table uses it, and
    the others wait until the table is full.

    A batch is checked before its first write. It is atomic per key: a killed writer's batch may be partly applied.
    """

    kind = "DenseHashTable"

    _store: Any  # None once closed
    _values: Any  # None in a set of keys

    def __init__(
        self,
        key_dtype: Any,
        value_dtype: Any = None,
        *,
        key_shape: Any = (),
        value_shape: Any = None,
        default_value: Any = UNSET,
        initial_num_buckets: int | None = None,
        max_load_factor: float | None = None,
        data: Any = None,
        readonly: bool = False,
        shared_name: str | None = None,
        container: str = "",
        name: str | None = None,
        use_node_name_sharing: bool = False,
        temporary: bool = False,
        if_exists: IfExists = "attach",
    ) -> None:
        spec = make_spec(
            key_dtype, key_shape, value_dtype, value_shape, default_value, initial_num_buckets, max_load_factor
        )
        given = {
            "default_value": spec["default_value"] or None,
            "initial_num_buckets": initial_num_buckets,
            "max_load_factor": max_load_factor,
        }
        self._start(
            Naming(shared_name, container, name, use_node_name_sharing, temporary, if_exists),
            spec,
            [setting for setting, value in given.items() if value is not None],
            readonly,
            lambda store: None if data is None else self._fill(store, data() if callable(data) else data),
        )

    def _start(
        self, naming: Naming, spec: dict[str, Any], stated: list[str], readonly: bool, fill: Callable[[Store], None]
    ) -> None:
        def build() -> None:
            self._keeper.begin(self._store)
            fill(self._store)

        self._open(naming, spec, size=ROOT_BYTES, build=build, stated=[*KINDS, *stated], readonly=readonly)
        self._is_readonly = self._readonly

    def _bind(self) -> None:
        self._keys, self._values = codecs(self._spec)
        if self._values is not None and self._values.has_default and self._values.text is None:
            self._default = self._values.pack(self._values.default(), (), True)
        self._is_readonly = self._readonly
        self._keeper = Keeper(self._segment, self._keys, self._values)
        self._store = self._keeper.store()

    def _unbind(self) -> None:
        self._store = None
        self.__dict__.pop("_keeper", None)

    def _stats(self) -> dict[str, Any]:
        keeper, store = self._parts()
        keeper.tidy(store)
        view = store.current()
        size, header = len(view), view.header
        return {
            **{setting: self._spec[setting] for setting in KINDS},
            "size": size,
            "num_buckets": header["plan"]["buckets"],
            "load_factor": size / header["plan"]["buckets"],
            "max_load_factor": self.max_load_factor,
            "generation": header["serial"],
            "next_id": view.next_id,
        }

    def _parts(self) -> tuple[Keeper, Store]:
        """Both, or an error if any thread has closed the handle."""
        keeper, store = self.__dict__.get("_keeper"), self._store
        self._check()
        return keeper, store  # type: ignore[return-value]

    @property
    def max_load_factor(self) -> float:
        return self._spec["max_load_factor"]

    @property
    def num_buckets(self) -> int:
        return self._parts()[1].current().header["plan"]["buckets"]

    def reserve(self, count: int) -> None:
        """Grow now to the buckets that `count` entries need, rather than step by step as they arrive."""
        self._check_writable()
        self._reserve(self._parts()[1], _whole_number("count", count, 0))

    def _reserve(self, store: Store, count: int) -> None:
        while (view := store.current()).header["plan"]["limit"] < count:
            self._parts()[0].make_room(store, view, count)

    def export(self) -> tuple[Array, Any]:
        """Copies of all keys and of their values (None, for a set), in no particular order. See `export_batches`."""
        view = self._parts()[1].current()
        batches = [self._arrays(*columns) for columns in self._scan(view, len(view) + 64, sys.maxsize)]
        if len(batches) == 1:
            return batches[0]
        keys, values = zip(*batches, strict=True)
        return np.concatenate(keys), None if self._values is None else np.concatenate(values)

    def export_batches(self, batch_size: int | None = None) -> Iterator[tuple[Array, Any]]:
        """The same as `export`, in batches of at most `batch_size` entries (by default, a few megabytes).

        Writers go on meanwhile. An entry that is there throughout comes once, any other at most once, and each value
        is whole. After a `replace` the rest still comes from the old contents.
        """
        size = self._batch_size() if batch_size is None else _whole_number("batch_size", batch_size, 1)
        view = self._parts()[1].current()
        room = min(size, len(view) + 64)  # now, since the first batch may be asked for in a forked child

        def batches() -> Iterator[tuple[Array, Any]]:
            for columns in self._scan(view, room, BATCH_BYTES if batch_size is None else sys.maxsize):
                keys, values = self._arrays(*columns)
                for start in range(0, len(keys), size):
                    yield keys[start : start + size], None if values is None else values[start : start + size]

        return batches()

    def _batch_size(self) -> int:
        widths = [128 if codec.text else codec.width for codec in (self._keys, self._values) if codec is not None]
        return max(BATCH_BYTES // sum(widths), 1)

    def _scan(
        self, view: View, room: int, budget: int, *, most: int = 0, cursor: int = 0, with_values: bool = True
    ) -> Iterator[tuple[Column, Column | None]]:
        """Batches of up to `room` entries, which grows to `most`, or of about `budget` bytes of text."""
        while cursor < view.group_count:
            keys = self._keys.blank((room,))
            values = self._values.blank((room,)) if with_values and self._values is not None else None
            start, cursor = cursor, view.scan(cursor, keys, values, budget)
            if cursor == start:  # the entries of one group come together
                room *= 2
            else:
                yield keys, values
                room = max(room, min(4 * room, most))

    def _arrays(self, keys: Column, values: Column | None) -> tuple[Array, Any]:
        return self._keys.to_array(keys), None if values is None else self._values.to_array(values)

    def _entries(self, *, with_values: bool, cursor: int = 0) -> Iterator[tuple[list[Any], list[Any]]]:
        """Lists of keys and values, as the mapping interface gives them. They start short, for those who want one."""
        view, most = self._parts()[1].current(), min(4096, self._batch_size())
        for columns in self._scan(view, 8, BATCH_BYTES // 4, most=most, cursor=cursor, with_values=with_values):
            key_array, value_array = self._arrays(*columns)
            key_list = list(map(_as_tuple, key_array.tolist())) if self.key_shape else key_array.tolist()
            if value_array is None:
                yield key_list, [None] * len(key_list)
            else:
                yield key_list, list(value_array) if self.value_shape else value_array.tolist()

    def __iter__(self) -> Iterator[Any]:
        for keys, _ in self._entries(with_values=False):
            yield from keys

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def popitem(self) -> tuple[Any, Any]:
        """Remove and return some entry. Of racing callers only one gets it."""
        self._check_writable()
        somewhere = int.from_bytes(os.urandom(8)) % self._parts()[1].current().group_count  # the start would wear thin
        for cursor in (somewhere, 0):
            for keys, _ in self._entries(with_values=False, cursor=cursor):
                for key in keys:
                    if (value := self.pop(key, self)) is not self:
                        return key, value
        raise MissingKeyError("popitem(): the table is empty.")

    def clear(self) -> None:
        """Remove everything at once, and give the memory back. Ids start from 0 again."""
        self.replace({})

    def replace(self, keys: Any, values: Any = None, *, next_id: int | None = None) -> None:
        """Swap in new contents, so that each lookup batch anywhere sees all of the old or all of the new.

        Takes `(keys, values)`, or one argument: a mapping, another table, or an iterable of `(keys, values)` batches,
        which is read as it comes. If anything fails the old contents stay. `assign_ids` goes on from `next_id`, which
        by default is one past the largest new value.
        """
        self._check_writable()
        first_id = None if next_id is None else _whole_number("next_id", next_id, 0)
        keeper, store = self._parts()
        keeper.replace(store, lambda draft: self._fill(draft, keys if values is None else (keys, values), first_id))

    def _fill(self, store: Store, data: Any, next_id: int | None = None) -> None:
        for keys, values in self._batches(data):
            self._insert(store, keys, values)
        if next_id is not None:
            store.current().start_ids_at(next_id)

    def save(self, path: "Path") -> None:
        """Write the entries, settings and id counter to a file that `numpy.load` can open too.

        The file takes the place of any other at `path` only once it is whole. Writers go on, as in `export_batches`.
        """
        from shmrt.table import files  # zipfile is slow to import

        view = self._parts()[1].current()
        files.write(path, self._spec, view, self._scan(view, self._batch_size(), BATCH_BYTES))

    @classmethod
    def load(
        cls,
        path: "Path",
        shared_name: str | None = None,
        container: str = "",
        *,
        readonly: bool = False,
        name: str | None = None,
        use_node_name_sharing: bool = False,
        temporary: bool = False,
        if_exists: IfExists = "attach",
    ) -> Self:
        """A table from a saved file. Like `data=`, it is read only by the process that creates the table.

        To put a file's entries into a table that exists and is in use, see `restore`.
        """
        from shmrt.table.files import SavedTable

        table = cls.__new__(cls)
        naming = Naming(shared_name, container, name, use_node_name_sharing, temporary, if_exists)
        with closing(SavedTable(path)) as saved:
            table._start(naming, saved.spec, [], readonly, lambda store: table._read(store, saved))
        return table

    def restore(self, path: "Path") -> None:
        """`replace` the contents and the id counter with those of a saved file, whose dtypes and shapes must match."""
        from shmrt.table.files import SavedTable

        self._check_writable()
        keeper, store = self._parts()
        with closing(SavedTable(path)) as saved:
            if setting := self._first_other_kind(saved.spec):
                raise ResourceMismatchError(
                    f"{self._segment.header.label} has {setting}={self._spec[setting]!r}, but the file has "
                    f'{saved.spec[setting]!r}. Load it under another name, or with if_exists="replace".'
                )
            keeper.replace(store, lambda draft: self._read(draft, saved))

    def _read(self, store: Store, saved: "SavedTable") -> None:
        self._reserve(store, saved.count)
        self._fill(store, saved.batches(), saved.next_id)
        if len(store.current()) != saved.count:
            raise saved.damaged("some of its keys repeat")


class _Items(ItemsView[Any, Any]):
    """Reads keys and values together, so that a key removed meanwhile raises nothing."""

    _mapping: DenseHashTable

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for keys, values in self._mapping._entries(with_values=True):
            yield from zip(keys, values, strict=True)


class _Values(ValuesView[Any]):
    _mapping: DenseHashTable

    def __iter__(self) -> Iterator[Any]:
        for _, values in self._mapping._entries(with_values=True):
            yield from values


def _as_tuple(key: Any) -> Any:
    return tuple(map(_as_tuple, key)) if isinstance(key[0], list) else tuple(key)


def _whole_number(argument: str, value: Any, lowest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < lowest:
        raise InvalidArgumentError(f"{argument} must be an integer of {lowest} or more; got {value!r}.")
    return operator.index(value)
