"""Lookups from Ray tasks on two nodes, beside Ray actors that hold a dict or a pandas index.

Ray probes outside addresses, so each case runs itself again in a network namespace that has only loopback.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import shmrt
from benchmarks.harness import OURS, Cost, Speed, case, compare, timed

ENTRIES = 5_000_000
Rows = Iterator[Speed | Cost]


@case
def replicated() -> Iterable[Speed | Cost]:
    return isolated(time_replicas)


@case
def sharded() -> Iterable[Speed | Cost]:
    return isolated(time_shards)


@case
def costs() -> Iterable[Speed | Cost]:
    return isolated(time_costs)


def isolated(work: Callable[[], Rows]) -> list[Speed | Cost]:
    import pytest

    from tests.support.processes import loopback_only

    try:
        prefix = loopback_only()
    except pytest.skip.Exception:
        return [Cost("Ray", "not measured: this user may not create a network namespace")]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "HOME": folder}
        command = [*prefix, sys.executable, "-m", "benchmarks.cluster", work.__name__, f"{folder}/rows"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)  # Ray is talkative
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return pickle.loads(Path(folder, "rows").read_bytes())


def entries(count: int = ENTRIES) -> tuple[Any, Any]:
    """Distinct keys that look random."""
    return (np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64), np.arange(count)


class PandasHolder:
    def __init__(self, shard: int, shards: int) -> None:
        import pandas as pd

        keys, values = entries()
        self.index, self.values = pd.Index(keys[keys % shards == shard]), values[keys % shards == shard]

    def lookup(self, keys: Any) -> Any:
        return self.values.take(self.index.get_indexer(keys))


class DictHolder:
    def __init__(self, shard: int, shards: int) -> None:
        keys, values = entries()
        mine = keys % shards == shard
        self.entries = dict(zip(keys[mine].tolist(), values[mine].tolist(), strict=True))

    def lookup(self, keys: Any) -> Any:
        return np.fromiter(map(self.entries.__getitem__, keys.tolist()), np.int64, len(keys))


class Actors:
    """What one writes without shmrt: one holder on each of `nodes`, all asked at once."""

    def __init__(self, holder: type, nodes: list[str]) -> None:
        import ray

        from tests.ray.clusters import on

        make = ray.remote(num_cpus=0)(holder)
        self.actors = [make.options(**on(node)).remote(shard, len(nodes)) for shard, node in enumerate(nodes)]

    def lookup(self, keys: Any) -> Any:
        import ray

        if len(self.actors) == 1:
            return ray.get(self.actors[0].lookup.remote(keys))
        homes, found = keys & 1, np.empty(len(keys), np.int64)  # there are two
        places = [np.flatnonzero(homes == shard) for shard in range(2)]
        calls = [actor.lookup.remote(keys.take(at)) for actor, at in zip(self.actors, places, strict=True)]
        for at, values in zip(places, ray.get(calls), strict=True):
            found[at] = values
        return found


def look_up(table: Any, size: int, batches: int) -> tuple[float, int]:
    """A task's work. Drawing the keys is not timed."""
    picks = np.random.default_rng(size).integers(0, ENTRIES, (batches, size), np.uint64)
    keys = (picks * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
    start = time.perf_counter()
    found = [table.lookup(batch) for batch in keys]
    return time.perf_counter() - start, int((np.concatenate(found) * np.arange(keys.size)).sum())


def race(work: str, tables: dict[str, Any], node: str, target: float) -> Rows:
    from tests.ray.clusters import run_on

    for size, batches in ((1000, 100), (20_000, 25), (100_000, 6), (1_000_000, 1)):
        contenders = {
            name: lambda a=(table, size, batches): run_on(node, look_up, *a) for name, table in tables.items()
        }
        yield compare(f"{work}, {size:,} of 5M int64 keys a call", "keys", size * batches, contenders, target=target)


def time_replicas() -> Rows:
    from tests.ray.clusters import nodes

    node = nodes()[1]  # the actors share the task's node, which is their best case
    peers = {"actor with pandas": Actors(PandasHolder, [node]), "actor with dict": Actors(DictHolder, [node])}
    with shmrt.DenseHashTable("int64", "int64", data=entries()) as source, shmrt.ray.replicate(source) as table:
        yield from race("Replicated lookup in a Ray task", {OURS: table, **peers}, node, 5)


def time_shards() -> Rows:
    from tests.ray.clusters import nodes

    peers = {"actors with pandas": Actors(PandasHolder, nodes()), "actors with dict": Actors(DictHolder, nodes())}
    with shmrt.ray.ShardedTable("int64", "int64", data=entries()) as table:
        yield from race("Sharded lookup in a Ray task, 2 nodes", {OURS: table, **peers}, nodes()[1], 2)


def time_costs() -> Rows:
    """What the estimate in docs/clusters.md rests on: one shard, on another node than the caller's."""
    from tests.ray.clusters import nodes

    def median(work: Callable[[], Any], rounds: int) -> float:
        return float(np.median([timed(work)()[0] for _ in range(rounds)]))

    keys, values = entries(7_812_500)  # an eighth of 62.5M, so that the buckets are just as full
    batch = np.random.default_rng(0).choice(keys, 100_000)
    with shmrt.ray.ShardedTable("int64", "int64", nodes=nodes()[1:]) as table, tempfile.TemporaryDirectory() as folder:
        yield Cost(
            "Remote shard: insert", f"{median(lambda: table.insert(keys, values), 1) / len(keys) * 1e9:.0f} ns a key"
        )
        yield Cost("Remote shard: a call with 1 key", f"{median(lambda: table.lookup(batch[:1]), 200) * 1e3:.2f} ms")
        yield Cost(
            "Remote shard: lookup, 100,000 a call", f"{median(lambda: table.lookup(batch), 30) * 1e4:.0f} ns a key"
        )
        yield Cost("Remote shard: add, 100,000 a call", f"{median(lambda: table.add(batch, 1), 30) * 1e4:.0f} ns a key")
        yield Cost("Remote shard: shared memory", f"{table.stats()['shared_bytes'] / len(keys):.1f} B a key")
        yield Cost("Remote shard: save", f"{median(lambda: table.save(folder), 1) / len(keys) * 1e9:.0f} ns a key")
        seconds = median(lambda: shmrt.ray.ShardedTable.load(folder, nodes=nodes()[1:]).close(), 1)
        yield Cost("Remote shard: start an actor and load", f"{seconds / len(keys) * 1e9:.0f} ns a key")


def main(work: str, result: str) -> None:
    import ray

    from tests.ray.clusters import two_nodes

    with two_nodes(object_store_memory=500 << 20) as cluster:
        ray.init(cluster.address, logging_level="error")
        Path(result).write_bytes(pickle.dumps(list(globals()[work]())))


if __name__ == "__main__":
    main(*sys.argv[1:])
