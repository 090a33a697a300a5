"""Tables and datasets across the nodes of a Ray cluster. Ray carries every byte between hosts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shmrt.extras import require

# Names load on first use, so that a sweeper process starts without Ray or NumPy.
_HOMES = {
    "LMDBDatasource": "shmrt.ray.datasource",
    "ReplicatedTable": "shmrt.ray.replicated",
    "ShardedTable": "shmrt.ray.sharded",
    "read_lmdb": "shmrt.ray.datasource",
    "replicate": "shmrt.ray.replicated",
}

__all__ = ["LMDBDatasource", "ReplicatedTable", "ShardedTable", "read_lmdb", "replicate"]

if TYPE_CHECKING:
    from shmrt.ray.datasource import LMDBDatasource, read_lmdb
    from shmrt.ray.replicated import ReplicatedTable, replicate
    from shmrt.ray.sharded import ShardedTable
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shmrt.ray' has no attribute {name!r}")
        require("ray", extra="ray")
        return getattr(import_module(_HOMES[name]), name)
