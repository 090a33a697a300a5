"""`OrderedStagingMap`: the public face of a board."""

import operator
import os
import time
import traceback
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import count
from typing import Any, Literal

from shmrt.errors import (
    DuplicateKeyError,
    InvalidArgumentError,
    KeySkippedError,
    MissingKeyError,
    StagingFinishedError,
    WaitTimeoutError,
)
from shmrt.memory.arena import keeper_of
from shmrt.memory.names import IfExists, Naming
from shmrt.memory.resource import Resource
from shmrt.memory.segment import polls
from shmrt.memory.waiting import deadline_after
from shmrt.staging import control, schema
from shmrt.staging.board import BODY_SIZE, Board, format_board
from shmrt.staging.moves import SMALLEST, Get, HotCalls, Indices, Put, as_key
from shmrt.tensor.dtypes import DType


class OrderedStagingMap(HotCalls, Resource):
    """Values under int64 keys, passed from any number of producers to any number of consumers, smallest key first.

    With `dtypes`, a value is a tuple of components (a dict, with `names`) that may be put and taken separately; in
    `shapes`, None is a size that varies. Without, it is an array, or any nest of arrays, tensors and picklable objects.

    `capacity` bounds the complete entries and `memory_limit` the bytes of all entries; 0 means no limit. `producers` is
    the number of `finish` calls after which consumers stop. When the name exists already, what is left at its default
    here is taken from it, and what is stated must agree. `backing="memfd"` keeps a private map outside /dev/shm.

    Every `timeout` is in seconds: None waits for ever and 0 does not wait. A wait ends with `WaitTimeoutError`,
    `StagingFinishedError`, `StagingAbortedError` or `PeerDiedError`. A call that is refused has changed nothing.
    """

    kind = "OrderedStagingMap"
    _private_to = 0  # the process that made it, if it has no name

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Sequence[Sequence[int | None] | None] | None = None,
        names: Sequence[str] | None = None,
        capacity: int = 0,
        memory_limit: int = 0,
        producers: int = 1,
        shared_name: str | None = None,
        container: str = "",
        name: str | None = None,
        use_node_name_sharing: bool = False,
        temporary: bool = False,
        if_exists: IfExists = "attach",
        backing: Literal["shm", "memfd"] = "shm",
    ) -> None:
        if backing not in ("shm", "memfd"):
            raise InvalidArgumentError(f'backing must be "shm" or "memfd"; got {backing!r}.')
        limits = {
            "capacity": _limit("capacity", capacity, 0),
            "memory_limit": _limit("memory_limit", memory_limit, 0),
            "producers": _limit("producers", producers, 1),
        }
        spec = schema.describe(dtypes, shapes, names) | limits
        stated = [setting for setting, value in spec.items() if value and (setting, value) != ("producers", 1)]
        naming = Naming(shared_name, container, name, use_node_name_sharing, temporary, if_exists)
        self._open(naming, spec, size=BODY_SIZE, stated=stated, memfd=backing == "memfd")
        self._private_to = os.getpid() if self.shared_name is None else 0

    def peek(self, key: int, indices: Indices = None, timeout: float | None = None) -> Any:
        """Wait for `key`, and return a copy of its value."""
        return self._value(self._get(key, indices, "peek").start(timeout))

    def reserve(
        self, key: int, shapes: Any = None, dtypes: Any = None, timeout: float | None = None
    ) -> AbstractContextManager[Any]:
        """A `with` block that yields uninitialised arrays to fill in place, and publishes them at its end.

        One shape gives an array, a list of shapes a tuple, and a dict a dict; `dtypes` is one for all, or one each.
        A map with declared components gives its own kind of value. On an exception nothing is published.
        The arrays are the entry itself, so after the block they are the consumer's.
        """
        return self.reserve_like(key, self._schema.blanks(shapes, dtypes), timeout)

    def reserve_like(self, key: int, value: Any, timeout: float | None = None) -> AbstractContextManager[Any]:
        """`reserve` for any value in which some leaves are `Blank(shape, dtype)`. The other leaves are copied."""
        return _Reservation(self, self._put(key, value, None, reserve=True), timeout)

    def claim(self, key: int | None = None, timeout: float | None = None) -> AbstractContextManager[tuple[int, Any]]:
        """A `with` block that yields `(key, value)`, read-only, and removes the entry at its end.

        Without `key` it is the smallest. If the block raises or the process dies, the entry goes back. After three
        deaths the next caller gets `PoisonedEntryError` instead.
        """
        return _Claim(self, self._get(SMALLEST if key is None else key, None, "claim"), timeout)

    async def put_async(self, key: int, value: Any, indices: Indices = None, timeout: float | None = None) -> None:
        """`put` for asyncio. If it is cancelled, nothing was put."""
        await _complete(self._put(key, value, indices), timeout)

    async def take_async(self, key: int, indices: Indices = None, timeout: float | None = None) -> Any:
        """`take` for asyncio. If it is cancelled, nothing was taken."""
        return self._value(await _complete(self._get(key, indices, "take"), timeout), True)

    async def take_smallest_async(self, indices: Indices = None, timeout: float | None = None) -> tuple[int, Any]:
        """`take_smallest` for asyncio. If it is cancelled, nothing was taken."""
        request = await _complete(self._get(SMALLEST, indices, "take"), timeout)
        return request.key, self._value(request, True)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Take the smallest entry present, again and again, until the map is finished and drained."""
        with suppress(StagingFinishedError):
            while True:
                yield self.take_smallest()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        with suppress(StagingFinishedError):
            while True:
                yield await self.take_smallest_async()

    def in_sequence(self, start: int = 0, timeout: float | None = None) -> Iterator[tuple[int, Any]]:
        """Take `start`, `start + 1` and so on, passing over skipped keys, until the map is finished. For one consumer.

        If the producers finish with a gap or an incomplete entry, this raises `MissingKeyError`.
        """
        for key in count(as_key(start)):
            try:
                yield key, self.take(key, timeout=timeout)
            except KeySkippedError:
                continue
            except StagingFinishedError:
                if incomplete := self.incomplete_size():
                    raise MissingKeyError(
                        f"the producers finished without a whole entry under key {key}, and {incomplete:,} entries "
                        "lack components. A producer that gives up on a key must call skip(key)."
                    ) from None
                if later := [other for other in self.keys() if other > key]:
                    raise MissingKeyError(
                        f"the producers finished without key {key}, and {len(later):,} later entries remain. "
                        "A producer that leaves a key out must call skip(key)."
                    ) from None
                return

    def __len__(self) -> int:
        """The number of complete entries that can be taken now."""
        return control.count(self._open_board(), complete=True)

    def __contains__(self, key: int) -> bool:
        return control.contains(self._open_board(), as_key(key))

    def keys(self, *, claimed: bool = False) -> list[int]:
        """The keys that can be taken now, in order. With `claimed`, also those that are claimed and may come back."""
        return control.keys(self._open_board(), claimed=claimed)

    def incomplete_size(self) -> int:
        """The number of keys that still lack components."""
        return control.count(self._open_board(), complete=False)

    def clear(self) -> None:
        """Drop every entry, and give spare memory back. Open reservations go ahead; open claims do not come back."""
        control.clear(self._open_board(to_write=True))

    def skip(self, key: int) -> None:
        """Declare that `key` will not come, dropping it if it is there. `in_sequence` passes over it."""
        if not control.skip(self._open_board(to_write=True), as_key(key)):
            raise DuplicateKeyError(f"key {key} is reserved or claimed just now, so it cannot be skipped.")

    def finish(self) -> None:
        """Say that one producer is done. After `producers` calls, consumers drain the map and stop."""
        control.finish(self._open_board(to_write=True))

    def join(self, timeout: float | None = None) -> None:
        """Wait until every complete entry has been taken and no reservation or claim is open.

        A temporary map goes with its last holder, so a producer calls this before it leaves one.
        """
        deadline = deadline_after(timeout)
        for _ in polls():
            if control.is_drained(self._open_board()):
                return
            if time.monotonic_ns() >= deadline:
                raise WaitTimeoutError(f"{self!r} is not drained after {timeout} s. Is a consumer running?")

    def abort(self, error: BaseException | str = "no reason was given") -> None:
        """Make every put and take, now and later, raise `StagingAbortedError` with the text of `error`."""
        text = str(error)
        if isinstance(error, BaseException):
            text = "".join([*traceback.format_exception_only(error), *traceback.format_tb(error.__traceback__, -8)])
        control.abort(self._open_board(to_write=True), text.rstrip().encode(errors="backslashreplace"))

    @property
    def dtypes(self) -> tuple[DType, ...] | None:
        return self._schema.dtypes

    @property
    def shapes(self) -> tuple[schema.PartialShape, ...] | None:
        return self._schema.shapes

    @property
    def names(self) -> tuple[str, ...] | None:
        return self._schema.names

    @property
    def capacity(self) -> int:
        return self._spec["capacity"]

    @property
    def memory_limit(self) -> int:
        return self._spec["memory_limit"]

    @property
    def producers(self) -> int:
        return self._spec["producers"]

    def _put(self, key: int, value: Any, indices: Indices, *, reserve: bool = False) -> Put:
        parcels = tuple(self._schema.pack(value, indices))
        if reserve and len(parcels) != len(self._schema.select(None)):
            raise InvalidArgumentError("a reservation fills in a whole entry: give every component.")
        return Put(self._open_board(), key, parcels, reserve=reserve)

    def _get(self, key: object, indices: Indices, mode: str) -> Get:
        return Get(self._open_board(), key, self._schema.select(indices), mode)

    def _open_board(self, *, to_write: bool = False) -> Any:
        board = self._board
        self._check()
        if to_write:
            self._check_writable()
        return board

    def _format(self) -> None:
        format_board(self._segment.attachment)

    def _bind(self) -> None:
        self._schema = schema.FreeForm() if self._spec["dtypes"] is None else schema.Declared(self._spec)
        attachment = self._segment.attachment
        keeper = keeper_of(self._segment.header.instance, attachment)
        self._declared, self._names = self._schema.declared, self._schema.names
        self._board = Board(attachment, keeper, self._spec, self._readonly)
        self._board.is_private = self.shared_name is None
        if self.shared_name is not None and not self._readonly:
            self._board.announce()

    def _depart(self, *, failed: bool | None) -> None:
        if failed is None and self.closed and self.shared_name is None:
            import multiprocessing  # slow to import, and loaded by now

            if multiprocessing.active_children():  # the exit waits for them, and they may wait to be left alone
                failed = False
        if failed and not self.closed and self._private_to == os.getpid():
            self._board.announce()  # its children wait for it even if it has yet to put or take
        if self._board and failed is None:
            control.depart_at_exit(self._board)
        elif self._board:
            control.depart(self._board, failed=bool(failed))

    def _unbind(self) -> None:
        self._board = None

    def _stats(self) -> dict[str, Any]:
        return control.census(self._open_board(), timeout=1.0)


class _Claim(AbstractContextManager[Any]):
    """Holds an entry for the length of a `with` block. Dropping the request, as an interrupt would, cancels it."""

    def __init__(self, staging: OrderedStagingMap, request: Any, timeout: float | None) -> None:
        self._staging, self._request, self._timeout = staging, request, timeout

    def __enter__(self) -> Any:
        request, self._request = self._request, None
        if request is None:
            raise InvalidArgumentError("this block has been entered before. Call reserve or claim again.")
        try:
            value = self._view(request.start(self._timeout))
        except BaseException:
            request.cancel()
            raise
        self._held = request
        return value

    def _view(self, request: Any) -> Any:
        return request.key, self._staging._value(request)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        request = self.__dict__.pop("_held")
        try:
            if kind is None:
                request.complete()
        finally:
            request.cancel()


class _Reservation(_Claim):
    def _view(self, request: Any) -> Any:
        self._arrays: list[Any] = []
        value = self._staging._value(request, False, self._arrays)
        self._handed_out = [(container, _items_of(container)) for container in _containers_in(value)]
        return value

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        while self._arrays:
            self._arrays.pop().flags.writeable = False  # a late write would reach the consumer
        handed_out, self._handed_out = self._handed_out, []
        if kind is None and any([*map(id, _items_of(now))] != [*map(id, items)] for now, items in handed_out):
            super().__exit__(InvalidArgumentError)
            raise InvalidArgumentError(
                "an item of the reserved value was replaced, added or removed, which cannot reach the entry, so "
                "nothing was published. Fill the arrays in place: `value[name][...] = data`."
            )
        super().__exit__(kind, *details)


def _containers_in(value: Any) -> list[Any]:
    found, waiting = {}, [value]
    for item in waiting:
        if isinstance(item, (dict, list, tuple)) and id(item) not in found:
            found[id(item)] = item
            waiting += _items_of(item)
    return list(found.values())


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


async def _complete(request: Any, timeout: float | None) -> Any:
    """Every attempt runs on the event loop between two awaits, so a cancellation never meets a half-done call."""
    import asyncio

    started, deadline = time.monotonic_ns(), deadline_after(timeout)
    try:
        while not request.poll(is_last=(moment := time.monotonic_ns()) >= deadline):
            # Pausing for a fraction of the time waited keeps both the added delay and the idle cost small.
            pause = min((moment - started) / 8, 25e6, deadline - moment) / 1e9
            await asyncio.sleep(pause if pause > 1e-4 else 0)
    finally:
        request.withdraw()
    return request


def _limit(argument: str, value: Any, lowest: int) -> int:
    if value is None or (isinstance(value, float) and value.is_integer()):
        value = int(value or 0)
    with suppress(TypeError):
        if lowest <= operator.index(value) < 2**62:
            return operator.index(value)
    raise InvalidArgumentError(f"{argument} must be an integer from {lowest} to 2**62; got {value!r}.")
