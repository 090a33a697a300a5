"""Lookups from Ray tasks on two nodes, beside Ray actors that hold a dict or a pandas index.

Ray probes outside addresses, so each case runs itself again in a network namespace that has only loopback.
"""

import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import shmrt
from benchmarks.harness import OURS, Cost, Speed, case, compare, timed

Rows = Iterator[Speed | Cost]


@case
def replicated() -> Iterable[Speed | Cost]:
    return isolated(time_replicas)


@case
def sharded() -> Iterable[Speed | Cost]:
    return isolated(time_shards)


@case
def replicated_kinds() -> Iterable[Speed | Cost]:
    return isolated(time_other_replicas)


@case
def sharded_kinds() -> Iterable[Speed | Cost]:
    return isolated(time_other_shards)


@case
def refresh() -> Iterable[Speed | Cost]:
    return isolated(time_refresh)


@case
def lmdb_source() -> Iterable[Speed | Cost]:
    return isolated(time_lmdb)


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


class Kind(NamedTuple):
    """A table's types, and its keys and values as functions of the entries' numbers."""

    label: str
    count: int
    settings: dict[str, Any]
    keys: Callable[[Any], Any]
    values: Callable[[Any], Any]


def scrambled(numbers: Any) -> Any:
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def words(numbers: Any) -> list[str]:
    return [f"user-{number * 7919}" for number in numbers.tolist()]


def pairs(numbers: Any) -> Any:
    return np.stack([scrambled(numbers), numbers], axis=1)


def rows(numbers: Any) -> Any:
    return np.add.outer(numbers, np.arange(64)).astype(np.float32)


_TO_IDS = {"value_dtype": "int64"}
INTEGERS = Kind("5M int64 keys", 5_000_000, {"key_dtype": "int64", **_TO_IDS}, scrambled, np.asarray)
OTHER_KINDS = [
    Kind("1M str keys", 1_000_000, {"key_dtype": str, **_TO_IDS}, words, np.asarray),
    Kind("1M int64 pairs", 1_000_000, {"key_dtype": "int64", "key_shape": (2,), **_TO_IDS}, pairs, np.asarray),
    Kind(
        "500k rows of 64 float32",
        500_000,
        {"key_dtype": "int64", "value_dtype": "float32", "value_shape": (64,)},
        scrambled,
        rows,
    ),
]


def homes_of(keys: Any) -> Any:
    """Which of two holders has each key. `hash` of text differs between processes."""
    if isinstance(keys, list):
        return np.fromiter((ord(key[-1]) & 1 for key in keys), np.int8, len(keys))
    return (keys if keys.ndim == 1 else keys[:, 0]) & 1


def taken(keys: Any, at: Any) -> Any:
    return [keys[i] for i in at.tolist()] if isinstance(keys, list) else keys.take(at, axis=0)


def contents(kind: Kind, shard: int = 0, shards: int = 1) -> tuple[Any, Any]:
    numbers = np.arange(kind.count)
    if shards > 1:
        numbers = np.flatnonzero(homes_of(kind.keys(numbers)) == shard)
    return kind.keys(numbers), kind.values(numbers)


def hashable(keys: Any) -> list[Any]:
    if isinstance(keys, list):
        return keys
    return keys.tolist() if keys.ndim == 1 else keys.view("V16").ravel().tolist()


class PandasHolder:
    def __init__(self, *which: Any) -> None:
        keys, self.values = contents(*which)
        self.index = self.as_index(keys)

    def as_index(self, keys: Any) -> Any:
        import pandas as pd

        if isinstance(keys, list):
            return pd.Index(keys, object)
        return pd.Index(keys) if keys.ndim == 1 else pd.Index(hashable(keys), object)

    def lookup(self, keys: Any) -> Any:
        return self.values.take(self.index.get_indexer(self.as_index(keys)), axis=0)


class DictHolder:
    def __init__(self, *which: Any) -> None:
        keys, self.values = contents(*which)
        self.is_flat = self.values.ndim == 1
        self.entries = dict(
            zip(hashable(keys), self.values.tolist() if self.is_flat else itertools.count(), strict=False)
        )

    def lookup(self, keys: Any) -> Any:
        found = np.fromiter(map(self.entries.__getitem__, hashable(keys)), np.int64, len(keys))
        return found if self.is_flat else self.values.take(found, axis=0)


class Actors:
    """What one writes without shmrt: one holder on each of `nodes`, all asked at once."""

    def __init__(self, holder: type, kind: Kind, nodes: list[str]) -> None:
        import ray

        from tests.ray.clusters import on

        make = ray.remote(num_cpus=0, enable_task_events=False)(holder)
        self.actors = [make.options(**on(node)).remote(kind, shard, len(nodes)) for shard, node in enumerate(nodes)]

    def lookup(self, keys: Any) -> Any:
        import ray

        if len(self.actors) == 1:
            return ray.get(self.actors[0].lookup.remote(keys))
        homes = homes_of(keys)
        places = [np.flatnonzero(homes == shard) for shard in range(2)]
        answers = ray.get([actor.lookup.remote(taken(keys, at)) for actor, at in zip(self.actors, places, strict=True)])
        found = np.empty((len(keys), *answers[0].shape[1:]), answers[0].dtype)
        for at, values in zip(places, answers, strict=True):
            found[at] = values
        return found


def look_up(table: Any, kind: Kind, size: int, batches: int) -> tuple[float, int]:
    """A task's work. Drawing the keys and checking the answers are not timed."""
    seconds, checksum = 0.0, 0
    for keys in list(map(kind.keys, np.random.default_rng(size).integers(0, kind.count, (batches, size)))):
        start = time.perf_counter()
        found = table.lookup(keys)
        seconds += time.perf_counter() - start
        checksum = zlib.crc32(found, checksum)
    return seconds, checksum


def race(work: str, kind: Kind, tables: dict[str, Any], target: float) -> Rows:
    from tests.ray.clusters import nodes, run_on

    sizes = (
        {1000: 200, 20_000: 25, 100_000: 6, 1_000_000: 1} if kind.count == INTEGERS.count else {1000: 100, 100_000: 6}
    )
    for size, batches in sizes.items():
        contenders = {
            name: partial(run_on, nodes()[1], look_up, table, kind, size, batches) for name, table in tables.items()
        }
        yield compare(f"{work}, {size:,} of {kind.label} a call", "keys", size * batches, contenders, target=target)


def peers(kind: Kind, nodes: list[str]) -> dict[str, Actors]:
    actors = "actors" if len(nodes) > 1 else "actor"
    return {f"{actors} with {name}": Actors(holder, kind, nodes) for name, holder in HOLDERS.items()}


HOLDERS = {"pandas": PandasHolder, "dict": DictHolder}


def time_replicas(kinds: Iterable[Kind] = (INTEGERS,)) -> Rows:
    from tests.ray.clusters import nodes

    for kind in kinds:
        others = peers(kind, nodes()[1:])  # the actors share the task's node, which is their best case
        with shmrt.DenseHashTable(**kind.settings, data=contents(kind)) as source, shmrt.ray.replicate(source) as table:
            yield from race("Replicated lookup in a Ray task", kind, {OURS: table, **others}, 5)


def time_other_replicas() -> Rows:
    return time_replicas(OTHER_KINDS)


def time_shards(kinds: Iterable[Kind] = (INTEGERS,)) -> Rows:
    from tests.ray.clusters import nodes

    for kind in kinds:
        others = peers(kind, nodes())
        with shmrt.ray.ShardedTable(**kind.settings, data=contents(kind)) as table:
            yield from race("Sharded lookup in a Ray task, 2 nodes", kind, {OURS: table, **others}, 2)


def time_other_shards() -> Rows:
    return time_shards(OTHER_KINDS)


def time_refresh() -> Rows:
    """New contents reach a task on each node. Without shmrt each further worker there would unpickle them again."""
    import ray

    from tests.ray.clusters import nodes, start_on

    def sizes(table: Any) -> list[int]:
        return ray.get([start_on(node, len, table) for node in nodes()])

    for kind in (INTEGERS._replace(label="1M int64 keys", count=1_000_000), OTHER_KINDS[0]):
        keys, values = contents(kind)
        mapping = dict(zip(hashable(keys), values.tolist(), strict=True))
        with shmrt.DenseHashTable(**kind.settings, data=(keys, values)) as source, shmrt.ray.replicate(source) as table:
            contenders = {
                OURS: timed(lambda table=table: table.refresh() or sizes(table)),
                "`ray.put` of a dict": timed(lambda mapping=mapping: sizes(ray.put(mapping))),
            }
            yield compare(f"Refresh {kind.label} on 2 nodes", "keys", kind.count, contenders, target=1)


def read_with_py_lmdb(block: dict[str, Any], path: str) -> Any:
    """Ray Data has no source for LMDB, so one gives each task the key that its range starts at."""
    import lmdb
    import pyarrow as pa

    with lmdb.open(path, readonly=True, lock=False) as environment, environment.begin() as reading:
        for first, count in zip(block["first"], block["count"], strict=True):
            cursor = reading.cursor()
            cursor.set_key(first)
            keys, values = zip(*itertools.islice(cursor, count), strict=True)
            yield pa.table({"key": pa.array(keys, pa.large_binary()), "value": pa.array(values, pa.large_binary())})


def time_lmdb() -> Rows:
    import ray

    def value_bytes(dataset: Any) -> int:
        import pyarrow.compute as pc

        def measure(block: Any) -> dict[str, Any]:
            return {"bytes": [pc.sum(pc.binary_length(block["value"])).as_py()]}

        return sum(row["bytes"] for row in dataset.map_batches(measure, batch_format="pyarrow").take_all())

    ray.data.DataContext.get_current().enable_progress_bars = False
    for size, count in ((128, 2_000_000), (3072, 150_000)):
        with tempfile.TemporaryDirectory() as path:
            shmrt.write_lmdb(path, ((b"%08d" % number, bytes(size)) for number in range(count)))
            ranges = [{"first": b"%08d" % first, "count": count // 16} for first in range(0, count, count // 16)]
            read = partial(read_with_py_lmdb, path=path)  # its keys are known, which spares it a scan
            contenders = {
                OURS: timed(lambda path=path: value_bytes(shmrt.ray.read_lmdb(path))),
                "py-lmdb in `map_batches`": timed(
                    lambda ranges=ranges, read=read: value_bytes(
                        ray.data.from_items(ranges, override_num_blocks=4).map_batches(read)
                    )
                ),
            }
            yield compare(f"Ray Data over an LMDB of {size:,} B records", "records", count, contenders, target=1)


def time_costs() -> Rows:
    """What the estimate in docs/clusters.md rests on: one shard, on another node than the caller's."""
    from tests.ray.clusters import nodes

    def median(work: Callable[[], Any], rounds: int) -> float:
        return float(np.median([timed(work)()[0] for _ in range(rounds)]))

    keys, values = contents(INTEGERS._replace(count=7_812_500))  # an eighth of 62.5M: the buckets are as full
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
