"""Splitting a batch among a table's shards, and putting their answers together."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shmrt.errors import IntegerOverflowError, ResourceGoneError, ShardLostError
from shmrt.memory.names import new_instance
from shmrt.ray.calls import Call, checked
from shmrt.ray.nodes import Part, forget, gone, nearby
from shmrt.ray.receipts import TOKEN, Stamp
from shmrt.ray.routing import Share, gather, route, size_of
from shmrt.ray.shard import read
from shmrt.table.columns import Column
from shmrt.table.schema import Items
from shmrt.tensor.dtypes import Array, DType, Shape

WRITE_BYTES = 2 << 20  # to one shard at a time, which bounds its journal
READ_BYTES = 2 << 20  # small enough to stay in cache, and to travel inside the call
ROUNDS_AHEAD = 3  # reads in flight to one shard
TEXT_BYTES = 24  # a guess at one item in a reply

# For each shard that has keys in a round: its number, their positions, and its shares of the keys and the values.
Round = list[tuple[int, Array, Share, Share | None]]

_idle_callers: list[tuple[str, Iterator[int]]] = []


@contextmanager
def _caller(token: str | None) -> Iterator[tuple[str, Iterator[int]]]:
    """A name and its numbers, for one write at a time. Shards remember each name for good, so they are used again."""
    if token is not None:
        yield TOKEN + token, itertools.count()
        return
    try:
        caller = _idle_callers.pop()
    except IndexError:
        caller = new_instance(), itertools.count()
    try:
        yield caller
    finally:
        _idle_callers.append(caller)


class Shards:
    """The shards of one table, as any process in the cluster reaches them."""

    def __init__(self, part: Part, count: int, keys: Items, values: Items | None) -> None:
        self._part, self._keys, self._values = part, keys, values
        self._parts = [part.shard(number) for number in range(count)]
        self.numbers = range(count)
        self.is_own = False  # in the creator, which knows that the table has not been closed

    def call(self, shard: int, method: str, *arguments: Any, reply_bytes: int = 0) -> Call:
        return Call(self._part, shard, method, *arguments, reply_bytes=reply_bytes)

    def ask(self, shards: Iterable[int], method: str, *arguments: Any) -> list[Any]:
        return self.results([self.call(shard, method, *arguments) for shard in shards])

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.ask(self.numbers, method, *arguments)

    def results(self, calls: list[Call]) -> list[Any]:
        """Waits for every call before it raises the error of any."""
        outcomes = [call.outcome() for call in calls]
        for outcome in outcomes:
            if isinstance(outcome, Exception) and not isinstance(outcome, IntegerOverflowError):  # which stops nothing
                if isinstance(outcome, ShardLostError) and not self.is_own and not any(self.survey()):
                    raise gone("sharded table, or every node that had a shard of it,")
                raise outcome
        return list(map(checked, outcomes))

    def survey(self) -> list[dict[str, Any] | None]:
        """Each shard's stats, or None if it is lost."""
        outcomes = [call.outcome() for call in [self.call(shard, "stats") for shard in self.numbers]]
        return [None if isinstance(outcome, ShardLostError) else checked(outcome) for outcome in outcomes]

    def rounds(
        self, keys: Column, values: Column | None = None, reply_width: int = 0, limit: int | None = None
    ) -> Iterator[Round]:
        """Each round moves about `limit` bytes to and from a shard."""
        size = size_of(keys) + (0 if values is None else size_of(values)) + keys.count * reply_width
        step = max(math.ceil(keys.count / (size // ((limit or WRITE_BYTES) * len(self._parts)) + 1)), 1)
        for start in range(0, keys.count, step):
            yield [
                (shard, at, gather(self._keys, keys, at), None if values is None else gather(self._values, values, at))
                for shard, at in enumerate(route(self._keys, keys, len(self._parts), start, start + step))
                if len(at)
            ]

    def read(self, operation: str, keys: Column, defaults: Column | None, dtype: DType, shape: Shape) -> Array:
        """Remote shards work while this process reads those on its own node."""
        answer = _Answer(keys, dtype, shape)
        single = None if defaults is None or defaults.shape else gather(self._values, defaults, np.zeros(1, np.int64))
        pending: deque[tuple[Array, Call]] = deque()

        def collect(keeping: int) -> None:
            while len(pending) > keeping:
                at, call = pending.popleft()
                answer.put(at, *self.results([call]))

        for shares in self.rounds(keys, None if single else defaults, answer.width, READ_BYTES):
            for shard, at, *share in sorted(shares, key=lambda each: nearby(self._parts[each[0]]) is not None):
                request = operation, share[0], single or share[1]
                if (found := self._read_nearby(shard, request)) is not None:
                    answer.put(at, found)
                else:
                    pending.append((at, self.call(shard, "read", *request, reply_bytes=answer.bytes_for(at))))
            collect(ROUNDS_AHEAD * (len(self._parts) - 1 or 1))
        collect(0)
        return answer.array

    def read_one(self, key: Column) -> tuple[bool, Any]:
        """Whether it is there, and its value."""
        [[(shard, _, share, _)]] = self.rounds(key)
        return self._read_nearby(shard, ("get", share)) or self.ask([shard], "read", "get", share)[0]

    def _read_nearby(self, shard: int, request: tuple[Any, ...]) -> Any:
        try:
            return None if (table := nearby(self._parts[shard])) is None else read(table, *request)
        except ResourceGoneError:  # its actor knows more
            forget(self._parts[shard])
            return None

    def write(self, operation: str, keys: Column, values: Column | None = None, token: str | None = None) -> list[Any]:
        """The outcomes of all requests, each of which counts once."""
        outcomes, overflow = [], None
        with _caller(token) as (caller, numbers):
            for shares in self.rounds(keys, values):
                stamp = Stamp(caller, next(numbers), keys.count)
                calls = [self.call(shard, "write", stamp, operation, *share) for shard, _, *share in shares]
                try:
                    outcomes += self.results(calls)
                except IntegerOverflowError as error:  # all other deltas still count
                    overflow = error
        return checked(overflow or outcomes)

    def fetch(self, method: str, keys: Column, values: Column | None, *arguments: Any) -> Array:
        """A write that is safe to repeat, and answers with a value for each key."""
        assert self._values is not None
        answer = _Answer(keys, self._values.dtype, self._values.shape)
        for shares in self.rounds(keys, values, answer.width):
            calls = [
                self.call(shard, method, *arguments, *filter(None, share), reply_bytes=answer.bytes_for(at))
                for shard, at, *share in shares
            ]
            for (_, at, *_), found in zip(shares, self.results(calls), strict=True):
                answer.put(at, found)
        return answer.array


class _Answer:
    """The result of a batch, filled in shard by shard."""

    def __init__(self, keys: Column, dtype: DType, shape: Shape) -> None:
        self.array = np.empty(keys.shape + shape, dtype)
        self.width = TEXT_BYTES if dtype.hasobject else dtype.itemsize * math.prod(shape)
        self._rows = self.array.reshape(-1)
        if not dtype.hasobject:  # NumPy moves single items much faster than rows, and integers fastest
            self._rows = self._rows.view(f"u{self.width}" if self.width in (1, 2, 4, 8) else f"V{self.width}")

    def bytes_for(self, positions: Array) -> int:
        return len(positions) * self.width + 200

    def put(self, positions: Array, found: Any) -> None:
        """`found` is an array, or the bytes of one."""
        self._rows[positions] = found if self._rows.dtype.hasobject else np.frombuffer(found, self._rows.dtype)
