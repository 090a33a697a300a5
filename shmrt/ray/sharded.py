"""`ShardedTable`: its methods, and the life of its shards. scatter.py carries the batches."""

import itertools
import operator
import os
from collections.abc import ItemsView, Iterator, Sequence, ValuesView
from contextlib import suppress
from typing import Any, Self

import numpy as np
import ray

from shmrt.errors import IntegerOverflowError, InvalidArgumentError, InvalidTypeError, MissingKeyError
from shmrt.memory.names import require_text
from shmrt.ray import saves
from shmrt.ray.actor import ShardActor
from shmrt.ray.guard import guard_on
from shmrt.ray.handle import ClusterTable
from shmrt.ray.nodes import Part, clear_everywhere, find_method, live_nodes
from shmrt.ray.routing import as_batch, as_column, gather
from shmrt.ray.saves import Save
from shmrt.ray.scatter import Shards
from shmrt.table.base import WritableTable
from shmrt.table.columns import Column
from shmrt.table.files import Path
from shmrt.table.schema import UNSET, Items, make_spec
from shmrt.tensor.dtypes import Array

MOST_SHARDS = 4096


class ShardedTable(ClusterTable, WritableTable):
    """A table whose keys are spread over Ray actors, each with a `DenseHashTable` in its node's shared memory.

    The methods and settings are `DenseHashTable`'s; `initial_num_buckets` is for each shard. The shards are dealt in
    turn to `nodes`, a list of Ray's node ids that defaults to all. `num_shards` defaults to one for each of them.
    """

    _last_save: Path | None = None

    def __init__(
        self,
        key_dtype: Any,
        value_dtype: Any = None,
        *,
        num_shards: int | None = None,
        nodes: Sequence[str] | None = None,
        key_shape: Any = (),
        value_shape: Any = None,
        default_value: Any = UNSET,
        initial_num_buckets: int | None = None,
        max_load_factor: float | None = None,
        data: Any = None,
    ) -> None:
        kinds = key_dtype, key_shape, value_dtype, value_shape
        spec = make_spec(*kinds, default_value, initial_num_buckets, max_load_factor)
        self._start(spec, num_shards, nodes, data=data)

    @classmethod
    def load(cls, path: Path, *, num_shards: int | None = None, nodes: Sequence[str] | None = None) -> Self:
        """A table, with any number of shards, from a folder of `save` or a file of `DenseHashTable.save`."""
        save, table = Save.open(path), cls.__new__(cls)
        table._start(save.spec(), num_shards, nodes, save=save)
        table._last_save = os.path.abspath(path)
        return table

    def _start(
        self,
        spec: dict[str, Any],
        num_shards: int | None,
        nodes: Sequence[str] | None,
        save: Save | None = None,
        data: Any = None,
    ) -> None:
        part, places = Part.new(), _checked_nodes(nodes)
        count = len(places) if num_shards is None else num_shards
        if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MOST_SHARDS:
            raise InvalidArgumentError(f"num_shards must be an integer from 1 to {MOST_SHARDS:,}; got {count!r}.")
        self._bind(part, spec, num_shards=operator.index(count))
        self._nodes = nodes and places
        self._scatter.is_own = True
        self._own([self._start_actor(shard, node) for shard, node in zip(range(count), itertools.cycle(places))])
        try:
            for node in places[:count]:
                guard_on(node)  # so that they start alongside the shards' actors
            self._shards.ask_all("create", spec, self.num_shards, save)
            for keys, values in () if data is None else self._batches(data() if callable(data) else data):
                self.insert(keys, values)
        except BaseException:
            self.close()
            raise

    def _bind(self, part: Part, spec: dict[str, Any], **settings: Any) -> None:
        super()._bind(part, spec, **settings)
        self._scatter = Shards(part, self.num_shards, self._keys, self._values)

    def _start_actor(self, shard: int, node: str) -> Any:
        return self._part.shard(shard).start(ShardActor, node, self._part, shard)

    def _discard(self, actors: list[Any]) -> None:
        for call in [self._scatter.call(shard, "discard") for shard in self._scatter.numbers]:
            call.outcome()

    @property
    def num_shards(self) -> int:
        return self._state["num_shards"]

    @property
    def _shards(self) -> Shards:
        self._check()
        return self._scatter

    def _values_for(self, method: str) -> Items:
        if self._values is None:
            raise InvalidTypeError(f"this table is a set of keys, so it has no {method}. Give it a value_dtype.")
        return self._values

    def lookup(self, keys: Any, default: Any = UNSET, out: Any = None) -> Any:
        """As `DenseHashTable.lookup`."""
        codec, packed = self._values_for("lookup"), self._keys.pack(keys)
        if out is not None:
            codec.target(out, packed, None)
        if codec.text is not None and default is not UNSET:
            result = self._shards.read("lookup_or_mark", packed, None, codec.dtype, ())
            codec.fill_missing(result, np.asarray(result != ...), default)
        else:
            defaults = None if default is UNSET or default is None else codec.pack(default, packed.shape, True)
            result = self._shards.read("lookup", packed, defaults, codec.dtype, codec.shape)
        if out is None:
            return result if result.ndim else result[()]
        codec.copy_out(result, out)
        return out

    def contains(self, keys: Any) -> Any:
        """As `DenseHashTable.contains`."""
        return self._shards.read("contains", self._keys.pack(keys), None, np.dtype(bool), ())[()]

    def insert(self, keys: Any, values: Any = None) -> None:
        """As `DenseHashTable.insert`."""
        self._shards.write("insert", *self._entries(keys, values))

    def _entries(self, keys: Any, values: Any) -> tuple[Column, Column | None]:
        packed = self._keys.pack(keys)
        if self._values is None and values is None:
            return packed, None
        return packed, self._values_for("values").pack(values, packed.shape)

    def add(self, keys: Any, deltas: Any, *, token: str | None = None) -> None:
        """As `DenseHashTable.add`. Each delta counts once, however often the shards' actors die during the call.

        If the caller itself may be run again, as Ray's tasks are, give the batch a `token` that no other batch has.
        Of all calls with that token and batch, from any process, each delta counts once.
        """
        codec = self._values_for("add")
        if codec.dtype.kind in "bO":
            raise InvalidTypeError(f"`add` needs integer, float or complex values, and these are {codec.name}.")
        if token is not None:
            require_text("token", token)
        packed = self._keys.pack(keys)
        self._shards.write("add", packed, codec.pack(deltas, packed.shape, True), token)

    def remove(self, keys: Any) -> int:
        """As `DenseHashTable.remove`."""
        return sum(self._shards.write("remove", self._keys.pack(keys)))

    def lookup_or_insert(self, keys: Any, values: Any) -> Any:
        """As `DenseHashTable.lookup_or_insert`."""
        packed = self._keys.pack(keys)
        offered = self._values_for("lookup_or_insert").pack(values, packed.shape, True)
        return self._shards.fetch("lookup_or_insert", packed, offered)[()]

    def assign_ids(self, keys: Any) -> Any:
        """As `DenseHashTable.assign_ids`, except that one batch's new ids go shard by shard, not in its order."""
        if not self._has_ids:
            name = self._values_for("assign_ids").name
            raise InvalidTypeError(f"`assign_ids` needs values that are single integers, and these are {name}.")
        packed, unknown = self._keys.pack(keys), np.iinfo(self._values.dtype).max
        ids = self._shards.read("lookup", packed, self._values.pack(unknown, (), True), self._values.dtype, ())
        if (at := np.flatnonzero(ids == unknown)).size:
            new_keys = as_column(self._keys, gather(self._keys, packed, at))
            ids.flat[at] = self._shards.fetch("assign_ids", new_keys, None, max(self._shards.ask_all("next_id")))
        return ids[()]

    @property
    def _has_ids(self) -> bool:
        return self._values is not None and self._values.is_integer and not self._values.shape

    def export(self) -> tuple[Array, Any]:
        """As `DenseHashTable.export`: the whole table, in this process."""
        keys, values = zip(*self._shards.ask_all("export"), strict=True)
        return np.concatenate(keys), None if self._values is None else np.concatenate(values)

    def export_batches(self) -> Iterator[tuple[Array, Any]]:
        """The same as `export`, one shard at a time."""
        return (self._shards.ask([shard], "export")[0] for shard in self._shards.numbers)

    def replace(self, keys: Any, values: Any = None) -> None:
        """As `DenseHashTable.replace`, but atomic for each shard rather than for the whole table."""
        shards, next_id = self._shards, 0
        contents: list[list[Any]] = [[] for _ in shards.numbers]
        for batch in self._batches(keys if values is None else (keys, values)):
            columns = self._entries(*batch)
            for shard, _, *share in itertools.chain.from_iterable(shards.rounds(*columns)):
                contents[shard].append(share)
                if self._has_ids and (numbers := share[1]):
                    next_id = max(next_id, int(as_batch(self._values, numbers).max()) + 1)
        shards.ask_all("start_ids_at", next_id)  # first, or an id that is given meanwhile could be given again
        shards.results([shards.call(shard, "replace", shares) for shard, shares in enumerate(contents)])

    def clear(self) -> None:
        self.replace({})

    def save(self, path: Path) -> None:
        """Have every shard write its file into the folder `path`, which all their nodes must share.

        The previous save there stays until this one is whole. Each shard is saved as it is between two writes.
        """
        shards, folder = self._shards, os.path.abspath(os.fsdecode(path))

        def write_files(files: list[str]) -> int:
            shards.results([shards.call(shard, "save", file) for shard, file in enumerate(files)])
            return max(shards.ask_all("next_id"))

        saves.write(folder, self.num_shards, write_files)
        self._last_save = folder

    def lost_shards(self) -> list[int]:
        """The numbers of the shards that need `restore`."""
        return [shard for shard, stats in enumerate(self._shards.survey()) if stats is None]

    def restore(self, path: Path | None = None) -> list[int]:
        """Bring the lost shards back as they were saved, on the live nodes that have fewest. Returns their numbers.

        `path` defaults to where this handle last saved or was loaded from. The other shards stay as they are, and all
        handles go on working. Only the handle that created the table can do this.
        """
        survey, path = self._shards.survey(), self._last_save if path is None else path
        if self._actors is None:
            raise InvalidArgumentError("only the handle that created the table can restore it, as it owns the actors.")
        lost = [shard for shard, stats in enumerate(survey) if stats is None]
        if not lost:
            return lost
        if path is None:
            raise InvalidArgumentError("this handle has not saved the table. Give restore() the path of a save.")
        save = Save.open(path)
        self._require_same_kinds(save.spec(), f"the save in {path!r}", "Give a save of this table.")
        for shard in lost:
            ray.kill(self._actors[shard])  # which frees its name, if only its memory was lost
        alive = clear_everywhere(list(map(self._part.shard, lost)))  # or their old nodes could still read them
        places = [node for node in self._nodes or () if node in alive] or alive
        used = [stats["node_id"] for stats in survey if stats]
        for shard in lost:
            used.append(min(places, key=used.count))
            self._actors[shard] = self._start_actor(shard, used[-1])
        find_method.cache_clear()
        survivors = [shard for shard, stats in enumerate(survey) if stats]
        save = save._replace(next_id=max([save.next_id, *self._shards.ask(survivors, "next_id")]))
        self._shards.ask(lost, "create", self._spec, self.num_shards, save)
        return lost

    def stats(self) -> dict[str, Any]:
        """Totals, and under "shards" each shard's `DenseHashTable.stats()` with its `node_id` and `actor_name`."""
        shards = self._shards.ask_all("stats")
        totals = {name: sum(shard[name] for shard in shards) for name in ("size", "shared_bytes")}
        return {"num_shards": self.num_shards, **totals, "shards": shards}

    def __len__(self) -> int:
        return sum(self._shards.ask_all("size"))

    def _one(self, key: Any) -> Column:
        try:
            packed = self._keys.pack(key)
        except IntegerOverflowError:
            raise MissingKeyError(key) from None
        if packed.shape:
            raise InvalidArgumentError(f"this takes one key, and got a batch of shape {packed.shape}. Use `lookup`.")
        return packed

    def __contains__(self, key: object) -> bool:
        with suppress(MissingKeyError):
            return bool(self.contains(self._one(key)))
        return False

    def __getitem__(self, key: Any) -> Any:
        is_there, value = self._shards.read_one(self._one(key))
        if not is_there:
            raise MissingKeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._keys.pack(key)  # an integer that is out of range is an error here, not a miss
        self.insert(self._one(key), value)

    def __delitem__(self, key: Any) -> None:
        if not self.remove(self._one(key)):
            raise MissingKeyError(key)

    def pop(self, key: Any, default: Any = UNSET) -> Any:
        """As `DenseHashTable.pop`: of racing callers only one gets the value."""
        with suppress(MissingKeyError):
            [(was_there, value)] = self._shards.write("pop", self._one(key))
            if was_there:
                return value
        if default is UNSET:
            raise MissingKeyError(key)
        return default

    def popitem(self) -> tuple[Any, Any]:
        for shard in self._shards.numbers:
            while items := self._shards.ask([shard], "items", 1)[0]:
                with suppress(MissingKeyError):
                    return items[0][0], self.pop(items[0][0])
        raise MissingKeyError("popitem(): the table is empty.")

    def setdefault(self, key: Any, default: Any = None) -> Any:
        """As `DenseHashTable.setdefault`."""
        packed, offered = self._entries(self._one(key), default)
        if offered is None:
            return self.insert(packed)
        value = self.lookup_or_insert(packed, offered)
        return value.item() if isinstance(value, np.generic) else value

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self.items())

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)


class _Items(ItemsView[Any, Any]):
    _mapping: ShardedTable

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for shard in self._mapping._shards.numbers:
            yield from self._mapping._shards.ask([shard], "items")[0]


class _Values(ValuesView[Any]):
    _mapping: ShardedTable

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())


def _checked_nodes(nodes: Sequence[str] | None) -> list[str]:
    alive = live_nodes()
    if nodes is None:
        return alive
    if not isinstance(nodes, list | tuple) or not nodes or any(node not in alive for node in nodes):
        raise InvalidArgumentError(f"nodes must be a list of the ids of live nodes, out of {alive}; got {nodes!r}.")
    return list(nodes)
