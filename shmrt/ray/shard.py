"""One shard: a table, and a journal through which each write counts once, whenever the writer dies.

Invariant: only the shard's actor writes, one request at a time, and it finishes the request in the journal, if there is
one, before it takes another. The journal is a table too, so each of these steps is one atomic change:

    1  store the intent: the request, and what it needs of the state before it       until here, nothing has happened
    2  change the table                                                              a successor does it again
    3  store the caller's receipt: the request's number, and its outcome             a retry gets that outcome
    4  delete the intent

Step 2 can be repeated because it comes to the same absolute values: an `add` is redone from the values in its intent.
Readers therefore never see a sum go back or overshoot. Having no room for step 3 is the same as dying before it.

Shard 0 hands out ids. It knows nothing of the values that were inserted elsewhere, so whoever wants new ids first asks
every shard for `next_id`, and names the highest as the floor.
"""

import pickle
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shmrt.errors import IntegerOverflowError, ShmrtError
from shmrt.memory.names import new_instance
from shmrt.ray.receipts import TOKEN, Receipt, Stamp, save_tokens
from shmrt.ray.routing import Share, as_batch, as_column, gather, unpack_shares
from shmrt.table.base import codecs_of
from shmrt.table.table import DenseHashTable

NAME, INTENT, IDS, RECEIPT = "name", "intent", "ids", "receipt "


class Intent(NamedTuple):
    stamp: Stamp
    operation: str
    keys: Share
    values: Share | None
    before: Any


def new_journal(next_id: int, receipts: dict[str, Receipt]) -> dict[str, bytes]:
    """What a journal starts with."""
    entries: dict[str, Any] = {RECEIPT + caller: receipt for caller, receipt in receipts.items()}
    entries |= {NAME: new_instance(), IDS: (next_id, {})}
    return {entry: pickle.dumps(value) for entry, value in entries.items()}


def read(table: DenseHashTable, operation: str, keys: Share, defaults: Share | None = None) -> Any:
    """What any process on the shard's node may do. Missing text and objects come as `...`, which is never a value."""
    key_codec, value_codec = codecs_of(table)
    column = as_column(key_codec, keys)
    if operation == "contains":
        return table.contains(column)
    if operation == "get":  # of one key: whether it is there, and its value
        value = table.get(column.reshaped(()), ...)
        return value is not ..., value
    if operation == "lookup_or_mark":
        return table.lookup(column, ...)
    if defaults is None:
        return table.lookup(column)
    given = as_batch(value_codec, defaults)
    return table.lookup(column, given[0] if len(given) == 1 else given)


class Shard:
    """`reserve_ids` reaches that method of shard 0, if this is another one."""

    def __init__(
        self,
        table: DenseHashTable,
        journal: DenseHashTable,
        reserve_ids: Callable[[Stamp, int, int], int] | None = None,
    ) -> None:
        self.table, self.journal = table, journal
        self._codecs = codecs_of(table)
        self._reserve_ids = reserve_ids or self.reserve_ids

    def _recall(self, entry: str, default: Any = None) -> Any:
        stored = self.journal.get(entry)
        return default if stored is None else pickle.loads(stored)

    def _note(self, entry: str, value: Any) -> None:
        self.journal[entry] = pickle.dumps(value, protocol=5)

    def _receipt(self, caller: str) -> Receipt:
        return self._recall(RECEIPT + caller, Receipt())

    def _settle(self) -> None:
        if intent := self._recall(INTENT):
            self._finish(intent, is_redo=True)

    def read(self, operation: str, keys: Share, defaults: Share | None = None) -> Any:
        """Numbers go back as bare bytes, which take a fraction of the time to pickle."""
        found = read(self.table, operation, keys, defaults)
        is_numbers = isinstance(found, np.ndarray) and not found.dtype.hasobject
        return pickle.PickleBuffer(found.view(np.uint8)) if is_numbers else found

    def write(self, stamp: Stamp, operation: str, keys: Share, values: Share | None = None) -> Any:
        """`insert`, `add`, `remove` or `pop`, unless it is done. Returns the result or error, the same each time."""
        self._settle()
        if (receipt := self._receipt(stamp.caller)).number >= stamp.number:
            return receipt.outcome
        if operation == "add":
            before = self.table.lookup(as_column(self._codecs[0], keys), 0)
        else:
            before = self.read("get", keys) if operation == "pop" else len(self.table)
        return self._carry_out(Intent(stamp, operation, keys, values, before))

    def _carry_out(self, intent: Intent) -> Any:
        self._note(INTENT, intent)
        return self._finish(intent, is_redo=False)

    def _finish(self, intent: Intent, *, is_redo: bool) -> Any:
        stamp = intent.stamp
        if (receipt := self._receipt(stamp.caller)).number < stamp.number:
            keys, values = unpack_shares(self._codecs, intent.keys, intent.values)
            try:
                outcome = self._apply(intent, keys, values, is_redo)
            except ShmrtError as error:
                outcome = error
            receipt = receipt.after(stamp, keys.count, outcome)
            self._note(RECEIPT + stamp.caller, receipt)
        del self.journal[INTENT]
        return receipt.outcome

    def _apply(self, intent: Intent, keys: Any, values: Any, is_redo: bool) -> Any:
        match intent.operation:
            case "insert":
                self.table.insert(keys, values)
            case "remove":
                self.table.remove(keys)
                return intent.before - len(self.table)
            case "pop":
                self.table.remove(keys)
                return intent.before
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
                places, floor = intent.before
                self.table.insert(keys, self._reserve_ids(intent.stamp, int(places.max()) + 1, floor) + places)
        return None

    def _scratch(self, value_dtype: Any, value_shape: Any = ()) -> DenseHashTable:
        table = self.table
        return DenseHashTable(table.key_dtype, value_dtype, key_shape=table.key_shape, value_shape=value_shape)

    def lookup_or_insert(self, keys: Share, values: Share) -> Any:
        """Needs no intent, as a repeat changes nothing."""
        self._settle()
        return self.table.lookup_or_insert(*unpack_shares(self._codecs, keys, values))

    def assign_ids(self, floor: int, keys: Share) -> Any:
        """Its intent keeps ids that have been reserved from being skipped. A repeat finds no key missing."""
        self._settle()
        column = as_column(self._codecs[0], keys)
        if (missing := np.flatnonzero(~self.table.contains(column))).size:
            fresh = gather(self._codecs[0], column, missing)
            with self._scratch("int64") as numbering:
                places = numbering.assign_ids(as_column(self._codecs[0], fresh))
            me = self._recall(NAME)
            stamp = Stamp(me, self._receipt(me).number + 1)
            if error := self._carry_out(Intent(stamp, "assign_ids", fresh, None, (places, floor))):
                raise error
        return self.table.lookup(column)

    def reserve_ids(self, stamp: Stamp, count: int, floor: int) -> int:
        """The first of `count` unused ids; the same, if a shard asks again."""
        next_id, latest = self._recall(IDS)
        number, first = latest.get(stamp.caller, (None, 0))
        if number == stamp.number:
            return first
        first = max(next_id, floor)
        if first + count - 1 > min(np.iinfo(self.table.value_dtype).max, np.iinfo(np.int64).max):
            raise IntegerOverflowError(f"the table has no ids left that fit {self.table.value_dtype}. Use a wider one.")
        self._note(IDS, (first + count, latest | {stamp.caller: (stamp.number, first)}))
        return first

    def next_id(self) -> int:
        """The lowest id above all that this shard has held or handed out."""
        self._settle()
        return max(self._recall(IDS)[0], self.table.stats()["next_id"])

    def start_ids_at(self, next_id: int) -> None:
        self._note(IDS, (next_id, self._recall(IDS)[1]))

    def replace(self, shares: list[tuple[Share, Share | None]]) -> None:
        self._settle()
        self.table.replace(unpack_shares(self._codecs, *share) for share in shares)

    def export(self) -> Any:
        return self.table.export()

    def items(self, most: int | None = None) -> list[tuple[Any, Any]]:
        return list(islice(self.table.items(), most))

    def size(self) -> int:
        return len(self.table)

    def save(self, path: str) -> None:
        """The tokens go too, since the loss of a node is just when Ray runs old tasks again."""
        self._settle()
        self.table.save(path)
        callers = (entry.removeprefix(RECEIPT) for entry in self.journal if entry.startswith(RECEIPT + TOKEN))
        save_tokens(path, {caller: self._receipt(caller) for caller in callers})
