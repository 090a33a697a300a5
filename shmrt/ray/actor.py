"""The Ray actor that serves one shard. All that it knows is in its node's shared memory, so a restart loses nothing."""

from contextlib import ExitStack, closing, suppress
from typing import Any

import ray

from shmrt.errors import ResourceGoneError, ShmrtError
from shmrt.memory.inventory import reset
from shmrt.ray.calls import Call, checked, decode, encode, lost
from shmrt.ray.nodes import TABLE, Part
from shmrt.ray.saves import Save, tokens_of
from shmrt.ray.shard import Shard, Stamp
from shmrt.table.table import DenseHashTable

JOURNAL = "journal"


@ray.remote
class ShardActor:
    def __init__(self, part: Part, whole: Part, number: int) -> None:
        self._part, self._whole, self._number = part, whole, number
        self._shard: Shard | None = None
        with suppress(ResourceGoneError):
            table, journal = part.attach(), part.attach(JOURNAL)
            if table is not None and journal is not None:
                self._serve(table, journal)

    def _serve(self, table: DenseHashTable, journal: DenseHashTable) -> None:
        self._shard = Shard(table, journal, self._reserve_ids if self._number else None)

    def _reserve_ids(self, stamp: Stamp, count: int) -> int:
        """Shard 0 keeps the counter. It never calls another shard, so no two wait for each other."""
        return checked(Call(self._whole, 0, "reserve_ids", stamp, count).outcome())

    def call(self, reply_count: int, *pieces: bytes) -> Any:
        """Runs a method of this class or of `Shard`. Errors that are the caller's to handle go back as results."""
        method, arguments = decode(pieces)
        try:
            if self._shard is None and not hasattr(self, method):
                raise lost(self._number)
            outcome = getattr(self if hasattr(self, method) else self._shard, method)(*arguments)
        except ResourceGoneError:
            outcome = lost(self._number)
        except (ShmrtError, OSError) as error:
            outcome = error
        reply = encode(outcome, reply_count)
        return reply if reply_count > 1 else reply[0]

    def create(self, spec: dict[str, Any], shards: int, save: Save | None) -> None:
        with ExitStack() as undo:
            guard = undo.enter_context(closing(self._part.start_guard(ray.get_runtime_context().get_actor_id())))
            table = undo.enter_context(self._part.create(spec, save and save.batches(spec, self._number, shards)))
            journal = undo.enter_context(self._part.create_table(JOURNAL, key_dtype=str, value_dtype=bytes))
            if save and save.has_tokens_for(shards):
                Shard(table, journal).load_tokens(tokens_of(save.files[self._number]))
            guard.hold(TABLE, JOURNAL)
            self._serve(table, journal)
            self._held = undo.pop_all()

    def discard(self) -> None:
        self._shard = None
        reset(self._part.container())

    def stats(self) -> dict[str, Any]:
        if self._shard is None:
            raise lost(self._number)
        where = {"node_id": ray.get_runtime_context().get_node_id(), "actor_name": self._part.name}
        return self._shard.table.stats() | where
