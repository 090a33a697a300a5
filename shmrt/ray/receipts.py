"""What a shard remembers of each caller's writes, and how a save carries that over for users' tokens."""

from typing import Any, NamedTuple, Self

import numpy as np

from shmrt.errors import ClusterError, CorruptDataError, IntegerOverflowError
from shmrt.table.table import DenseHashTable

TOKEN = "token "  # starts the name of a caller that is a user's token
FAILED = -1
LAST = 2**63 - 1  # no request has a higher number


class Stamp(NamedTuple):
    """A caller's requests have rising numbers, and it sends one only after the reply to the one before."""

    caller: str
    number: int
    total: int = 0  # keys in the whole batch, for all shards and rounds


class Receipt(NamedTuple):
    """A token's batch is complete when `applied`, over all shards, comes to `total`."""

    number: int = -1
    applied: int = 0  # keys, or FAILED
    total: int = 0
    outcome: Any = None

    def after(self, stamp: Stamp, count: int, outcome: Any) -> Self:
        has_failed = isinstance(outcome, Exception) and not isinstance(outcome, IntegerOverflowError)
        return type(self)(stamp.number, FAILED if has_failed else self.applied + count, stamp.total, outcome)


def tokens_file(shard_file: str) -> str:
    return shard_file.removesuffix(".npz") + ".tokens.npz"


def save_tokens(shard_file: str, receipts: dict[str, Receipt]) -> None:
    rows = np.array([receipt[:3] for receipt in receipts.values()], np.int64).reshape(-1, 3)
    with DenseHashTable(str, "int64", value_shape=(3,), data=(list(receipts), rows)) as tokens:
        tokens.save(tokens_file(shard_file))


def _saved(shard_file: str) -> dict[str, Receipt]:
    with DenseHashTable.load(tokens_file(shard_file)) as tokens:
        if tokens.value_shape != (3,):
            raise CorruptDataError(f"{tokens_file(shard_file)!r} is not as `save` wrote it. Use another save.")
        return {caller: Receipt(*row.tolist()) for caller, row in tokens.items()}


def load_tokens(shard_files: list[str], shard: int, shards: int) -> dict[str, Receipt]:
    """Another count of shards splits a batch another way, so all that carries over is whether it was complete."""
    if len(shard_files) == shards:
        receipts = _saved(shard_files[shard])
    else:
        lacking: dict[str, int] = {}
        for file in shard_files:
            for caller, receipt in _saved(file).items():
                lacking[caller] = lacking.get(caller, receipt.total) - receipt.applied
        receipts = {caller: Receipt(LAST, FAILED if count else 0) for caller, count in lacking.items()}
    return {
        caller: receipt._replace(outcome=_unfinished(caller)) if receipt.applied == FAILED else receipt
        for caller, receipt in receipts.items()
    }


def _unfinished(caller: str) -> ClusterError:
    return ClusterError(
        f"the batch with the token {caller.removeprefix(TOKEN)!r} was only partly added when the table was saved, and "
        "nothing tells which part. Load an earlier save or, unless that `add` failed, use the saved number of shards."
    )
