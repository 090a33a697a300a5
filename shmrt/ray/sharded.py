"""`ShardedTable`: splitting a batch among shards, and putting their answers together."""

import itertools
import math
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, Sequence, ValuesView
from contextlib import suppress
from typing import Any, Self

import numpy as np
import ray

from shmrt.errors import (
    IntegerOverflowError,
    InvalidArgumentError,
    InvalidTypeError,
    MissingKeyError,
    ResourceGoneError,
    ResourceMismatchError,
    ShardLostError,
)
from shmrt.memory.names import new_instance, require_text
from shmrt.ray import saves
from shmrt.ray.actor import ShardActor
from shmrt.ray.calls import Call, checked, results
from shmrt.ray.handle import ClusterTable
from shmrt.ray.nodes import Part, answering_nodes, find_method, forget, gone, live_nodes, nearby
from shmrt.ray.routing import gather, route, size_of
from shmrt.ray.saves import Save
from shmrt.ray.shard import TOKEN, Share, Stamp, read
from shmrt.table.base import WritableTable
from shmrt.table.columns import Column
from shmrt.table.files import Path
from shmrt.table.schema import UNSET, Items, make_spec
from shmrt.tensor.dtypes import Array, DType, Shape

MOST_SHARDS = 4096
WRITE_BYTES = 2 << 20  # to one shard at a time, which bounds its journal
READ_BYTES = 2 << 20  # small enough to stay in cache, and to travel inside the call
ROUNDS_AHEAD = 3  # reads in flight to one shard
TEXT_BYTES = 24  # a guess at one item in a reply

# For each shard that has keys in a round: its number, their positions, and its shares of the keys and the values.
Round = list[tuple[int, Array, Share, Share | None]]


class _Caller(threading.local):
    """A thread has one write in flight at most, so a shard needs to remember only its latest."""

    def __init__(self) -> None:
        self.name, self.numbers = new_instance(), itertools.count()


_caller = _Caller()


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

        def fill() -> None:
            if data is not None:
                for keys, values in self._batches(data() if callable(data) else data):
                    self.insert(keys, values)
                self._restart_ids(0)

        self._start(spec, num_shards, nodes, None, fill)

    @classmethod
    def load(cls, path: Path, *, num_shards: int | None = None, nodes: Sequence[str] | None = None) -> Self:
        """A table, with any number of shards, from a folder of `save` or a file of `DenseHashTable.save`."""
        save, table = Save.open(path), cls.__new__(cls)
        table._start(save.spec(), num_shards, nodes, save, lambda: table._ask([0], "start_ids_at", save.next_id))
        table._last_save = os.path.abspath(path)
        return table

    def _start(
        self,
        spec: dict[str, Any],
        num_shards: int | None,
        nodes: Sequence[str] | None,
        save: Save | None,
        finish: Callable[[], object],
    ) -> None:
        part, places = Part.new(), _checked_nodes(nodes)
        count = len(places) if num_shards is None else num_shards
        if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MOST_SHARDS:
            raise InvalidArgumentError(f"num_shards must be an integer from 1 to {MOST_SHARDS:,}; got {count!r}.")
        self._bind(part, spec, num_shards=operator.index(count))
        self._nodes = nodes and places
        self._own([self._start_actor(shard, node) for shard, node in zip(self._all, itertools.cycle(places))])
        try:
            self._ask(self._all, "create", spec, self.num_shards, save)
            finish()
        except BaseException:
            self.close()
            raise

    def _start_actor(self, shard: int, node: str) -> Any:
        return self._part.shard(shard).start(ShardActor, node, self._part, shard)

    def _discard(self, actors: list[Any]) -> None:
        for call in [Call(self._part, shard, "discard") for shard in self._all]:
            call.outcome()

    @property
    def num_shards(self) -> int:
        return self._state["num_shards"]

    @property
    def _all(self) -> range:
        return range(self.num_shards)

    def _ask(self, shards: Iterable[int], method: str, *arguments: Any) -> list[Any]:
        self._check()
        return self._results([Call(self._part, shard, method, *arguments) for shard in shards])

    def _results(self, calls: list[Call]) -> list[Any]:
        try:
            return results(calls)
        except ShardLostError:
            if self._actors is None and len(self.lost_shards()) == self.num_shards:
                raise gone("sharded table, or every node that had a shard of it,") from None
            raise

    def _values_for(self, method: str) -> Items:
        if self._values is None:
            raise InvalidTypeError(f"this table is a set of keys, so it has no {method}. Give it a value_dtype.")
        return self._values

    def _rounds(
        self, keys: Column, values: Column | None = None, reply_width: int = 0, limit: int | None = None
    ) -> Iterator[Round]:
        """Each round moves about `limit` bytes to and from a shard."""
        self._check()
        size = size_of(keys) + (0 if values is None else size_of(values)) + keys.count * reply_width
        step = max(math.ceil(keys.count / (size // ((limit or WRITE_BYTES) * self.num_shards) + 1)), 1)
        for start in range(0, keys.count, step):
            yield [
                (shard, at, gather(self._keys, keys, at), None if values is None else gather(self._values, values, at))
                for shard, at in enumerate(route(self._keys, keys, self.num_shards, start, start + step))
                if len(at)
            ]

    def _read(self, operation: str, keys: Column, defaults: Column | None, dtype: DType, shape: Shape) -> Array:
        """Remote shards work while this process reads those on its own node."""
        answer = _Answer(keys, dtype, shape)
        single = None if defaults is None or defaults.shape else gather(self._values, defaults, np.zeros(1, np.int64))
        pending: deque[tuple[Array, Call]] = deque()

        def collect(keeping: int) -> None:
            while len(pending) > keeping:
                at, call = pending.popleft()
                answer.put(at, *self._results([call]))

        for shares in self._rounds(keys, None if single else defaults, answer.width, READ_BYTES):
            for shard, at, *share in sorted(shares, key=lambda each: nearby(self._part.shard(each[0])) is not None):
                request = operation, share[0], single or share[1]
                if (found := self._read_nearby(shard, request)) is not None:
                    answer.put(at, found)
                else:
                    pending.append((at, Call(self._part, shard, "read", *request, reply_bytes=answer.bytes_for(at))))
            collect(ROUNDS_AHEAD * (self.num_shards - 1 or 1))
        collect(0)
        return answer.array

    def _read_nearby(self, shard: int, request: tuple[Any, ...]) -> Any:
        part = self._part.shard(shard)
        try:
            return None if (table := nearby(part)) is None else read(table, *request)
        except ResourceGoneError:  # its actor knows more
            forget(part)
            return None

    def _write(self, operation: str, keys: Column, values: Column | None, token: str | None = None) -> list[Any]:
        caller, numbers = (_caller.name, _caller.numbers) if token is None else (TOKEN + token, itertools.count())
        outcomes, overflow = [], None
        for shares in self._rounds(keys, values):
            stamp = Stamp(caller, next(numbers))
            calls = [Call(self._part, shard, "write", stamp, operation, *share) for shard, _, *share in shares]
            try:
                outcomes += self._results(calls)
            except IntegerOverflowError as error:  # all other deltas still count
                overflow = error
        return checked(overflow or outcomes)

    def _fetch(self, method: str, keys: Column, values: Column | None) -> Any:
        """A write that answers with a value for each key."""
        answer = _Answer(keys, self._values_for(method).dtype, self.value_shape)
        for shares in self._rounds(keys, values, answer.width):
            calls = [
                Call(self._part, shard, method, *filter(None, share), reply_bytes=answer.bytes_for(at))
                for shard, at, *share in shares
            ]
            for (_, at, *_), found in zip(shares, self._results(calls), strict=True):
                answer.put(at, found)
        return answer.array[()]

    def lookup(self, keys: Any, default: Any = UNSET, out: Any = None) -> Any:
        """As `DenseHashTable.lookup`."""
        codec, packed = self._values_for("lookup"), self._keys.pack(keys)
        if out is not None:
            codec.target(out, packed, None)
        if codec.text is not None and default is not UNSET:
            result = self._read("lookup_or_mark", packed, None, codec.dtype, ())
            codec.fill_missing(result, np.asarray(result != ...), default)
        else:
            defaults = None if default is UNSET or default is None else codec.pack(default, packed.shape, True)
            result = self._read("lookup", packed, defaults, codec.dtype, codec.shape)
        if out is None:
            return result if result.ndim else result[()]
        codec.copy_out(result, out)
        return out

    def contains(self, keys: Any) -> Any:
        """As `DenseHashTable.contains`."""
        return self._read("contains", self._keys.pack(keys), None, np.dtype(bool), ())[()]

    def insert(self, keys: Any, values: Any = None) -> None:
        """As `DenseHashTable.insert`."""
        self._write("insert", *self._entries(keys, values))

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
        self._write("add", packed, codec.pack(deltas, packed.shape, True), token)

    def remove(self, keys: Any) -> int:
        """As `DenseHashTable.remove`."""
        return sum(self._write("remove", self._keys.pack(keys), None))

    def lookup_or_insert(self, keys: Any, values: Any) -> Any:
        """As `DenseHashTable.lookup_or_insert`."""
        packed = self._keys.pack(keys)
        offered = self._values_for("lookup_or_insert").pack(values, packed.shape, True)
        return self._fetch("lookup_or_insert", packed, offered)

    def assign_ids(self, keys: Any) -> Any:
        """As `DenseHashTable.assign_ids`, except that one batch's new ids go shard by shard, not in its order."""
        if not self._has_ids:
            name = self._values_for("assign_ids").name
            raise InvalidTypeError(f"`assign_ids` needs values that are single integers, and these are {name}.")
        return self._fetch("assign_ids", self._keys.pack(keys), None)

    @property
    def _has_ids(self) -> bool:
        return self._values is not None and self._values.is_integer and not self._values.shape

    def _restart_ids(self, lowest: int) -> None:
        if self._has_ids:
            self._ask([0], "start_ids_at", max(lowest, *self._ask(self._all, "past_largest")))

    def export(self) -> tuple[Array, Any]:
        """As `DenseHashTable.export`: the whole table, in this process."""
        keys, values = zip(*self._ask(self._all, "export"), strict=True)
        return np.concatenate(keys), None if self._values is None else np.concatenate(values)

    def export_batches(self) -> Iterator[tuple[Array, Any]]:
        """The same as `export`, one shard at a time."""
        return (self._ask([shard], "export")[0] for shard in self._all)

    def replace(self, keys: Any, values: Any = None) -> None:
        """As `DenseHashTable.replace`, but atomic for each shard rather than for the whole table."""
        contents: list[list[Any]] = [[] for _ in self._all]
        for batch in self._batches(keys if values is None else (keys, values)):
            for shard, _, *share in itertools.chain.from_iterable(self._rounds(*self._entries(*batch))):
                contents[shard].append(share)
        self._check()
        self._results([Call(self._part, shard, "replace", shares) for shard, shares in enumerate(contents)])
        self._restart_ids(0)

    def clear(self) -> None:
        self.replace({})

    def save(self, path: Path) -> None:
        """Have every shard write its file into the folder `path`, which all their nodes must share.

        The previous save there stays until this one is whole. Each shard is saved as it is between two writes.
        """
        self._check()
        folder = os.path.abspath(os.fsdecode(path))
        with saves.new_files(folder, self.num_shards) as files:
            self._results(
                [Call(self._part, shard, "save", file, saves.tokens_of(file)) for shard, file in enumerate(files)]
            )
            [next_id] = self._ask([0], "next_id")
        saves.commit(folder, Save(files, next_id))
        self._last_save = folder

    def lost_shards(self) -> list[int]:
        """The numbers of the shards that need `restore`."""
        return [shard for shard, stats in enumerate(self._survey()) if stats is None]

    def _survey(self) -> list[dict[str, Any] | None]:
        self._check()
        outcomes = [call.outcome() for call in [Call(self._part, shard, "stats") for shard in self._all]]
        return [None if isinstance(outcome, ShardLostError) else checked(outcome) for outcome in outcomes]

    def restore(self, path: Path | None = None) -> list[int]:
        """Bring the lost shards back as they were saved, on the live nodes that have fewest. Returns their numbers.

        `path` defaults to where this handle last saved or was loaded from. The other shards stay as they are, and all
        handles go on working. Only the handle that created the table can do this.
        """
        survey, path = self._survey(), self._last_save if path is None else path
        if self._actors is None:
            raise InvalidArgumentError("only the handle that created the table can restore it, as it owns the actors.")
        lost = [shard for shard in self._all if survey[shard] is None]
        if not lost:
            return lost
        if path is None:
            raise InvalidArgumentError("this handle has not saved the table. Give restore() the path of a save.")
        save = Save.open(path)
        saved = save.spec()
        if any(saved[kind] != self._spec[kind] for kind in ("key_dtype", "key_shape", "value_dtype", "value_shape")):
            raise ResourceMismatchError(f"the table in {path!r} has other dtypes or shapes than {self!r}.")
        alive, used = answering_nodes(), [stats["node_id"] for stats in survey if stats]
        places = [node for node in self._nodes or () if node in alive] or alive
        for shard in lost:
            used.append(min(places, key=used.count))
            ray.kill(self._actors[shard])  # which frees its name, if only its memory was lost
            self._actors[shard] = self._start_actor(shard, used[-1])
        find_method.cache_clear()
        self._ask(lost, "create", self._spec, self.num_shards, save)
        if 0 in lost:
            self._restart_ids(save.next_id)
        return lost

    def stats(self) -> dict[str, Any]:
        """Totals, and under "shards" each shard's `DenseHashTable.stats()` with its `node_id` and `actor_name`."""
        shards = self._ask(self._all, "stats")
        totals = {name: sum(shard[name] for shard in shards) for name in ("size", "shared_bytes")}
        return {"num_shards": self.num_shards, **totals, "shards": shards}

    def __len__(self) -> int:
        return sum(self._ask(self._all, "size"))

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
        packed = self._one(key)
        [[(shard, _, share, _)]] = self._rounds(packed)
        is_there, value = self._read_nearby(shard, ("get", share)) or self._ask([shard], "read", "get", share)[0]
        if not is_there:
            raise MissingKeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._keys.pack(key)  # an integer that is out of range is an error here, not a miss
        self.insert(self._one(key), value)

    def __delitem__(self, key: Any) -> None:
        if not self.remove(self._one(key)):
            raise MissingKeyError(key)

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
        for shard in self._mapping._all:
            yield from self._mapping._ask([shard], "items")[0]


class _Values(ValuesView[Any]):
    _mapping: ShardedTable

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())


class _Answer:
    """The result of a batch, filled in shard by shard."""

    def __init__(self, keys: Column, dtype: DType, shape: Shape) -> None:
        self.array = np.empty(keys.shape + shape, dtype)
        self._rows = self.array.reshape(keys.count, *shape)
        self.width = TEXT_BYTES if dtype.hasobject else dtype.itemsize * math.prod(shape)

    def bytes_for(self, positions: Array) -> int:
        return len(positions) * self.width + 200

    def put(self, positions: Array, found: Array) -> None:
        self._rows[positions] = found


def _checked_nodes(nodes: Sequence[str] | None) -> list[str]:
    alive = live_nodes()
    if nodes is None:
        return alive
    if not isinstance(nodes, list | tuple) or not nodes or any(node not in alive for node in nodes):
        raise InvalidArgumentError(f"nodes must be a list of the ids of live nodes, out of {alive}; got {nodes!r}.")
    return list(nodes)
