"""The Ray actor that serves one shard. All that it knows is in its node's shared memory, so a restart loses nothing."""

from contextlib import ExitStack, suppress
from typing import Any

import ray

from shmrt.errors import ResourceGoneError, ShmrtError
from shmrt.memory.inventory import reset
from shmrt.ray.calls import Call, checked, decode, encode, lost
from shmrt.ray.guard import keep
from shmrt.ray.nodes import JOURNAL, Part, this_node
from shmrt.ray.receipts import Stamp
from shmrt.ray.saves import Save
from shmrt.ray.shard import Shard, new_journal
from shmrt.table.table import DenseHashTable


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

    def _reserve_ids(self, stamp: Stamp, count: int, floor: int) -> int:
        """Shard 0 keeps the counter. It never calls another shard, so no two wait for each other."""
        return checked(Call(self._whole, 0, "reserve_ids", stamp, count, floor).outcome())

    def call(self, *pieces: bytes) -> Any:
        """Runs a method of this class or of `Shard`. Errors that are the caller's to handle go back as results."""
        method, arguments, reply_count = decode(pieces)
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
        """A shard exists once its journal does. From then on others may write to it, so a retry builds nothing."""
        keep(self._part)
        if self._shard is None:
            entries = new_journal(save.next_id, save.tokens(self._number, shards)) if save else new_journal(0, {})
            with ExitStack() as undo:
                table = undo.enter_context(self._part.create(spec, save and save.batches(spec, self._number, shards)))
                journal = self._part.create_table(JOURNAL, key_dtype=str, value_dtype=bytes, data=entries)
                undo.enter_context(journal)
                keep(self._part)
                self._serve(table, journal)
                undo.pop_all()

    def discard(self) -> None:
        self._shard = None
        reset(self._part.container())

    def stats(self) -> dict[str, Any]:
        if self._shard is None:
            raise lost(self._number)
        return self._shard.table.stats() | {"node_id": this_node(), "actor_name": self._part.name}
