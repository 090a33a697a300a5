"""One shard: a table, and a journal through which each write counts once, whenever the writer dies.

Invariant: only the shard's actor writes, one request at a time, and it finishes a dead predecessor's request before it
takes another. The journal is a table too, so each of these steps is one atomic change:

    1  store the intent: the request, and what it needs of the state before it       until here, nothing has happened
    2  change the table                                                              a successor does it again
    3  store the caller's receipt: the request's number, and its outcome             a retry gets that outcome
    4  delete the intent

Step 2 can be repeated because it comes to the same absolute values: an `add` is redone from the values in its intent.
Readers therefore never see a sum go back or overshoot.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmrt.errors import IntegerOverflowError, ShmrtError
from shmrt.ray.routing import as_batch, as_column, gather
from shmrt.table.table import DenseHashTable

Share = tuple[Any, Any]  # keys or values, as `routing.gather` packs them
INTENT, IDS, RECEIPT = "intent", "ids", "receipt "
TOKEN = "token "  # starts the name of a caller that is a user's token


class Stamp(NamedTuple):
    """A caller's requests have rising numbers, and it sends one only after the reply to the one before."""

    caller: str
    number: int


class Intent(NamedTuple):
    stamp: Stamp
    operation: str
    keys: Share
    values: Share | None
    before: Any


def read(table: DenseHashTable, operation: str, keys: Share, defaults: Share | None = None) -> Any:
    """What any process on the shard's node may do. Missing text and objects come as `...`, which is never a value."""
    column = as_column(table._keys, keys)
    if operation == "contains":
        return table.contains(column)
    if operation == "get":  # of one key: whether it is there, and its value
        value = table.get(column.reshaped(()), ...)
        return value is not ..., value
    if operation == "lookup_or_mark":
        return table.lookup(column, ...)
    if defaults is None:
        return table.lookup(column)
    given = as_batch(table._values, defaults)
    return table.lookup(column, given[0] if len(given) == 1 else given)


class Shard:
    """`reserve_ids` reaches that method of the shard which keeps the table's id counter, if that is another one."""

    def __init__(
        self,
        table: DenseHashTable,
        journal: DenseHashTable,
        reserve_ids: Callable[[Stamp, int], int] | None = None,
    ) -> None:
        self.table, self.journal = table, journal
        self._reserve_ids = reserve_ids or self.reserve_ids
        if intent := self._recall(INTENT):
            if self._receipt(intent.stamp) is None:
                self._finish(intent, is_redo=True)
            self.journal.pop(INTENT, None)

    def _recall(self, entry: str, default: Any = None) -> Any:
        stored = self.journal.get(entry)
        return default if stored is None else pickle.loads(stored)

    def _note(self, entry: str, value: Any) -> None:
        self.journal[entry] = pickle.dumps(value, protocol=5)

    def _receipt(self, stamp: Stamp) -> tuple[int, Any] | None:
        receipt = self._recall(RECEIPT + stamp.caller)
        return receipt if receipt and receipt[0] >= stamp.number else None

    def _columns(self, keys: Share, values: Share | None) -> tuple[Any, Any]:
        return as_column(self.table._keys, keys), values and as_batch(self.table._values, values)

    def read(self, operation: str, keys: Share, defaults: Share | None = None) -> Any:
        return read(self.table, operation, keys, defaults)

    def write(self, stamp: Stamp, operation: str, keys: Share, values: Share | None = None) -> Any:
        """`insert`, `add` or `remove`, unless it has been done. Returns the result or the error, the same each time."""
        if receipt := self._receipt(stamp):
            return receipt[1]
        before = self.table.lookup(as_column(self.table._keys, keys), 0) if operation == "add" else len(self.table)
        return self._carry_out(Intent(stamp, operation, keys, values, before))

    def _carry_out(self, intent: Intent) -> Any:
        self._note(INTENT, intent)
        try:
            return self._finish(intent, is_redo=False)
        finally:
            del self.journal[INTENT]

    def _finish(self, intent: Intent, *, is_redo: bool) -> Any:
        try:
            outcome: Any = self._apply(intent, is_redo)
        except ShmrtError as error:
            outcome = error
        self._note(RECEIPT + intent.stamp.caller, (intent.stamp.number, outcome))
        return outcome

    def _apply(self, intent: Intent, is_redo: bool) -> int | None:
        keys, values = self._columns(intent.keys, intent.values)
        match intent.operation:
            case "insert":
                self.table.insert(keys, values)
            case "remove":
                self.table.remove(keys)
                return intent.before - len(self.table)
            case "add" if not is_redo:
                self.table.add(keys, values)
            case "add":
                with self._scratch(self.table.value_dtype, self.table.value_shape) as sums:
                    sums.insert(keys, intent.before)
                    try:
                        sums.add(keys, values)
                    finally:  # an overflow is raised after the other deltas are in
                        self.table.insert(keys, sums.lookup(keys))
            case "assign_ids":
                places = intent.before
                first = self._reserve_ids(intent.stamp, int(places.max()) + 1)
                self.table.insert(keys, first + places)
        return None

    def _scratch(self, value_dtype: Any, value_shape: Any = ()) -> DenseHashTable:
        table = self.table
        return DenseHashTable(table.key_dtype, value_dtype, key_shape=table.key_shape, value_shape=value_shape)

    def lookup_or_insert(self, keys: Share, values: Share) -> Any:
        """Needs no journal, as a repeat changes nothing."""
        return self.table.lookup_or_insert(*self._columns(keys, values))

    def assign_ids(self, keys: Share) -> Any:
        """Its intent keeps ids that have been reserved from being skipped. A repeat finds no key missing."""
        column = as_column(self.table._keys, keys)
        if (missing := np.flatnonzero(~self.table.contains(column))).size:
            fresh = gather(self.table._keys, column, missing)
            with self._scratch("int64") as numbering:
                places = numbering.assign_ids(as_column(self.table._keys, fresh))
            me = self.journal._segment.header.instance
            stamp = Stamp(me, self._recall(RECEIPT + me, [0])[0] + 1)
            if error := self._carry_out(Intent(stamp, "assign_ids", fresh, None, places)):
                raise error
        return self.table.lookup(column)

    def reserve_ids(self, stamp: Stamp, count: int) -> int:
        """The first of `count` unused ids; the same, if a shard asks again."""
        next_id, latest = self._recall(IDS, (0, {}))
        number, first = latest.get(stamp.caller, (0, 0))
        if number == stamp.number:
            return first
        if next_id + count - 1 > np.iinfo(self.table.value_dtype).max:
            raise IntegerOverflowError(f"the table has no ids left that fit {self.table.value_dtype}. Use a wider one.")
        self._note(IDS, (next_id + count, latest | {stamp.caller: (stamp.number, next_id)}))
        return next_id

    def next_id(self) -> int:
        return self._recall(IDS, [0])[0]

    def start_ids_at(self, next_id: int) -> None:
        self._note(IDS, (next_id, {}))

    def past_largest(self) -> int:
        """The lowest id above all the values here."""
        return max([0, *(int(values.max()) + 1 for _, values in self.table.export_batches())])

    def replace(self, shares: list[tuple[Share, Share | None]]) -> None:
        self.table.replace(self._columns(*share) for share in shares)

    def export(self) -> Any:
        return self.table.export()

    def items(self) -> list[tuple[Any, Any]]:
        return list(self.table.items())

    def size(self) -> int:
        return len(self.table)

    def save(self, path: str, tokens_path: str) -> None:
        """The tokens go too, since the loss of a node is just when Ray runs old tasks again."""
        self.table.save(path)
        numbers = {entry: self._recall(entry)[0] for entry in self.journal if entry.startswith(RECEIPT + TOKEN)}
        with DenseHashTable(str, "int64", data=numbers) as tokens:
            tokens.save(tokens_path)

    def load_tokens(self, path: str) -> None:
        with DenseHashTable.load(path) as tokens:
            for entry, number in tokens.items():
                if str(entry).startswith(RECEIPT + TOKEN):
                    self._note(entry, (number, None))
