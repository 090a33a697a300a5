"""Calls to shards' actors.

Ray sends a value of under 100 KiB inside the call or its reply, and a larger one through both nodes' object stores,
which takes several times longer for anything below a few megabytes. So a message in between goes as several values.
"""

import pickle
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, ActorUnschedulableError, RayActorError

from shmrt.errors import ClusterError, ShardLostError
from shmrt.ray.nodes import Part, find_method

PIECE_BYTES = 96_000
MOST_PIECES = 32


def piece_count(size: int) -> int:
    count = size // PIECE_BYTES + 1
    return count if count <= MOST_PIECES else 1


def encode(message: Any, count: int | None = None) -> list[bytes]:
    data = pickle.dumps(message, protocol=5)
    count = count or piece_count(len(data))
    return [data[len(data) * i // count : len(data) * (i + 1) // count] for i in range(count)]


def decode(pieces: list[bytes] | tuple[bytes, ...]) -> Any:
    return pickle.loads(b"".join(pieces))


def lost(shard: int) -> ShardLostError:
    return ShardLostError(
        f"shard {shard} of the table is lost: its node has died, or its actor was killed for good. The other shards "
        "still work. Call restore() on the handle that created the table to bring it back from a save."
    )


class Call:
    """A method of `Shard`, under way in its actor. `reply_bytes` is a guess that affects only the speed."""

    def __init__(self, table: Part, shard: int, method: str, *arguments: Any, reply_bytes: int = 0) -> None:
        self._part, self._shard = table.shard(shard), shard
        self._reply_count = piece_count(reply_bytes)
        self._pieces = encode((method, arguments, self._reply_count))  # Ray serializes nothing as quickly as bytes
        self._send()

    def _send(self) -> None:
        self._replies = None
        try:
            method = find_method(self._part, "call", self._reply_count)
        except ValueError:
            return
        replies = method.remote(*self._pieces)
        self._replies = replies if self._reply_count > 1 else [replies]

    def outcome(self) -> Any:
        """Wait for the result, or for the error, which is returned too."""
        for is_last in (False, True):
            try:
                return lost(self._shard) if self._replies is None else decode(ray.get(self._replies))
            except ActorUnavailableError:
                return ClusterError(
                    f"the actor of shard {self._shard} keeps dying or cannot be reached, so this call may or may not "
                    "have been applied there. Look for a lack of memory in Ray's logs."
                )
            except (RayActorError, ActorUnschedulableError):
                if not is_last:  # the shard may have been restored, under another actor
                    find_method.cache_clear()
                    self._send()
        return lost(self._shard)


def checked(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
