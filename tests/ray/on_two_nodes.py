"""The cluster's features, on two real nodes. test_cluster.py runs this file."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import psutil
import pytest
import ray

import shmrt
from shmrt import DenseHashTable
from shmrt.ray import ShardedTable, read_lmdb, replicate, replicated, scatter
from tests.ray.clusters import NODE, eventually, here, nodes, run_on, start_on, two_nodes
from tests.support.processes import segment_files

KEYS = np.random.default_rng(0).permutation(60_000) * 7919 - 10**6


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster


def anyone_maps_a_table():
    """A file that has been unlinked still takes memory while it is mapped."""
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            if any("/dev/shm/" in line and "plasma" not in line for line in maps.read_text().splitlines()):
                return True
        except OSError:
            continue
    return False


@pytest.fixture(autouse=True)
def nothing_stays(cluster):
    yield
    eventually(lambda: not segment_files() and not anyone_maps_a_table(), 10)


def actor_processes(title):
    found = [
        each for each in psutil.process_iter(["cmdline"]) if f"ray::{title}" in " ".join(each.info["cmdline"] or [])
    ]
    return [each for each in found if each.ppid() in {child.pid for child in psutil.Process().children()}]


def kill_actors(title):
    victims = actor_processes(title)
    for victim in victims:
        victim.kill()
    return len(victims)


def as_dict(table):
    keys, values = table.export()
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def test_each_node_reads_its_own_replica(cluster):
    with DenseHashTable("int64", "int64", default_value=-1, data=(KEYS, KEYS * 2)) as source:
        with replicate(source) as table:
            assert len(pickle.dumps(table)) < 1000
            for node in nodes():
                found, container = run_on(node, lambda t: (t.lookup([*KEYS[:9], 5]), t.local().container), table)
                assert found.tolist() == [*KEYS[:9] * 2, -1]
                assert container.endswith(node)
            assert len(shmrt.resources()) == 3
            assert (len(table), table[KEYS[0]], table.get(5), 5 in table) == (len(KEYS), KEYS[0] * 2, None, False)
            with pytest.raises(shmrt.ReadOnlyError):
                table.local().insert([1], [2])
            with DenseHashTable(str, "int64") as other, pytest.raises(shmrt.ResourceMismatchError, match="key_dtype"):
                table.refresh(other)
            copy = pickle.loads(pickle.dumps(table))
        assert len(shmrt.resources()) == 1
    with pytest.raises(shmrt.ResourceClosedError):
        table.lookup([1])
    with pytest.raises(shmrt.ResourceGoneError):
        copy.lookup([1])


def test_a_refresh_is_atomic_and_survives_the_publishers_death(cluster):
    def watch(table):
        seen = set()
        while 4 not in seen:
            [version] = np.unique(table.lookup(KEYS))
            seen.add(version)
        return seen

    with DenseHashTable("int64", "int8", data=(KEYS, np.zeros_like(KEYS))) as source, replicate(source) as table:
        watcher = start_on(nodes()[1], watch, table)
        for version in range(1, 5):
            if version == 3:
                assert kill_actors("_Publisher") == 1
            source.insert(KEYS, np.full(len(KEYS), version))
            table.refresh()
            assert table[KEYS[0]] == version
        assert 4 in ray.get(watcher)


def test_a_refresh_that_fails_on_one_node_leaves_them_all_alike(cluster, monkeypatch):
    """Only the other node can take the new contents in, as if their sender had died just after it had them."""

    class Choosy:
        def __init__(self, shares, node):
            self.shares, self.node = shares, node

        def __iter__(self):
            if here() != self.node:
                raise shmrt.SharedMemoryFullError("no room")
            return iter(self.shares)

    with DenseHashTable("int64", "int64", data={1: 2}) as source, replicate(source) as table:
        source[1] = 3
        batches = [ray.put(Choosy(ray.get(batch), nodes()[1])) for batch in replicated._put(source)]
        monkeypatch.setattr(replicated, "_put", lambda _: batches)
        with pytest.raises(shmrt.SharedMemoryFullError):
            table.refresh()
        assert [run_on(node, table.get, 1) for node in nodes()] == [2, 2]


def test_a_late_node_gets_the_newest_contents_and_a_dead_one_is_passed_over(cluster):
    with DenseHashTable(str, object, data={"é": [1]}) as source, replicate(source) as table:
        early = pickle.dumps(table)
        source["b"] = {"x": None}
        table.refresh()
        late = cluster.add_node(**NODE)
        assert run_on(late.node_id, lambda: dict(pickle.loads(early).items())) == {"é": [1], "b": {"x": None}}
        assert len(shmrt.resources()) == 4
        cluster.remove_node(late, allow_graceful=False)
        source["c"] = 3
        table.refresh()
        assert run_on(nodes()[1] if len(nodes()) == 2 else here(), len, table) == 3
        eventually(lambda: len(shmrt.resources()) == 3 and len(nodes()) == 2)


def test_a_table_ends_when_its_only_handle_is_dropped(cluster):
    tables = [ShardedTable("int64"), replicate(DenseHashTable("int64"))]
    assert len(shmrt.resources()) == 7
    tables.clear()
    eventually(lambda: not shmrt.resources())


def numbers(dtype, shape=(), high=100):
    return lambda rng, count: rng.integers(0, high, (count, *shape)).astype(dtype)


def words(rng, count):
    return [f"é{n}\0" * (n % 9) for n in rng.integers(0, 80, count).tolist()]


def objects(rng, count):
    return [[None, {"a": (n, b"")}, [n], ""][n % 4] for n in rng.integers(0, 80, count).tolist()]


KINDS = {
    "integers": ({"key_dtype": "int32", "value_dtype": "int64"}, numbers("int64"), numbers("int64"), -1),
    "rows": (
        {"key_dtype": "uint8", "key_shape": (3,), "value_dtype": "float32", "value_shape": (2, 2)},
        numbers("uint8", (3,), 4),
        numbers("float32", (2, 2)),
        0.5,
    ),
    "bfloat16": ({"key_dtype": "int64", "value_dtype": "bfloat16"}, numbers("int64"), numbers("float32"), 0.5),
    "text": ({"key_dtype": str, "value_dtype": str, "default_value": "?"}, words, words, None),
    "objects": ({"key_dtype": str, "value_dtype": object}, words, objects, "none"),
}


def outcome(table, method, *arguments):
    try:
        result = getattr(table, method)(*arguments)
    except shmrt.ShmrtError as error:
        return type(error)
    return (result.dtype, result.shape, result.tolist()) if isinstance(result, np.ndarray) else (type(result), result)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_table_agrees_with_a_local_one(cluster, kind, monkeypatch, tmp_path):
    settings, make_keys, make_values, default = KINDS[kind]
    rng = np.random.default_rng(1)
    monkeypatch.setattr(scatter, "WRITE_BYTES", 300)
    monkeypatch.setattr(scatter, "READ_BYTES", 100)
    with ShardedTable(**settings) as table, DenseHashTable(**settings) as model:
        for count in [0, 1, *rng.integers(2, 70, 6)]:
            for method, *rest in [
                ("insert", "values"),
                ("lookup",),
                ("lookup", default),
                ("lookup", "values"),
                ("contains",),
                ("add", "values"),
                ("add", 2),
                ("remove",),
                ("lookup_or_insert", "values"),
                ("insert", [1, 2, 3] * 50),
            ]:
                batch = make_keys(rng, count), *(make_values(rng, count) if it == "values" else it for it in rest)
                assert outcome(table, method, *batch) == outcome(model, method, *batch), (method, count)
            key, value = make_keys(rng, 1)[0], make_values(rng, 1)[0]
            for method, *rest in [
                ("get",),
                ("lookup", default),
                ("__setitem__", value),
                ("__getitem__",),
                ("lookup",),
                ("contains",),
                ("pop",),
                ("pop", 7),
                ("__contains__",),
                ("__delitem__",),
                ("setdefault", value),
            ]:
                assert outcome(table, method, key, *rest) == outcome(model, method, key, *rest), method
            assert len(table) == len(model)
        for bad in (None, [1.5], [2**70], [1, "a"]):
            assert outcome(table, "lookup", bad) == outcome(model, "lookup", bad)
        keys, values = model.export()
        assert repr(sorted(table.items(), key=lambda item: item[0])) == repr(sorted(model.items(), key=lambda i: i[0]))
        assert run_on(nodes()[1], table.lookup, keys).tolist() == values.tolist()
        table.save(tmp_path)
        table.replace(keys[:3], values[:3])
        assert len(table.export()[0]) == 3
        with ShardedTable.load(tmp_path, num_shards=1) as loaded:
            assert loaded.lookup(keys).tolist() == values.tolist()
            assert loaded.default_value == model.default_value


def test_a_set_of_keys_from_a_local_tables_file(cluster, tmp_path):
    with DenseHashTable(bytes, data=[b"a", b"", b"b" * 99]) as source:
        source.save(tmp_path / "set")
    with ShardedTable.load(tmp_path / "set") as table:
        table.insert([b"c"])
        assert (table.setdefault(b"d"), table.remove([b"a", b"z"]), table[b"c"]) == (None, 1, None)
        assert sorted(table) == sorted(table.export()[0]) == [b"", b"b" * 99, b"c", b"d"]
        with pytest.raises(shmrt.InvalidTypeError, match="set of keys"):
            table.lookup([b"a"])
        assert table.popitem()[0] not in table and len(table) == 3
        table.clear()
        assert not table


def test_large_batches_and_local_shards(cluster):
    keys = np.arange(1_200_000).reshape(1000, -1)
    with ShardedTable("int64", "int64", data=(keys, -keys)) as table:
        for batch in (keys[:1], keys[:100, ::2], keys):
            out = np.empty_like(batch)
            assert table.lookup(batch, out=out) is out
            assert np.array_equal(out, -batch)
        shards = table.stats()["shards"]
        assert {shard["node_id"] for shard in shards} == set(nodes())
        assert all(shard["size"] == pytest.approx(600_000, rel=0.01) for shard in shards)
        with shmrt.attach("table", next(each["container"] for each in shards if each["node_id"] == here())) as mine:
            near = mine.export()[0]
        actors = actor_processes("ShardActor")
        for actor in actors:
            actor.suspend()
        try:
            assert len(actors) == 2
            assert np.array_equal(table.lookup(near), -near)
        finally:
            for actor in actors:
                actor.resume()
        with pytest.raises(shmrt.IntegerOverflowError):
            table.add([5, *range(100, 120)], [-(2**63), *[1] * 20])
        assert table.lookup([5, *range(100, 120)]).tolist() == [-5, *range(-99, -119, -1)]
        copy = pickle.loads(pickle.dumps(table))
    assert not segment_files()
    with pytest.raises(shmrt.ResourceGoneError):
        copy.lookup([1, 2, 3, 4])


def test_adds_count_once_while_actors_are_killed_in_mid_batch(cluster):
    keys = np.tile(np.arange(100_000), 4)
    with ShardedTable("int64", "int64") as table:
        journals = [shmrt.attach("journal", shard["container"], readonly=True) for shard in table.stats()["shards"]]
        calls, enough = [0, 0], threading.Event()

        def keep_adding(me):
            while not enough.is_set():
                table.add(keys, 1)
                calls[me] += 1

        threads = [threading.Thread(target=keep_adding, args=(me,)) for me in range(2)]
        for thread in threads:
            thread.start()
        interrupted = 0
        try:
            for turn in range(6):
                journal = journals[turn % 2]
                holders = set(journal.stats()["processes"])
                [actor] = [each for each in actor_processes("ShardActor") if each.pid in holders]
                while "intent" not in journal:
                    os.sched_yield()
                os.kill(actor.pid, signal.SIGKILL)
                interrupted += "intent" in journal
                before = sum(calls)
                eventually(lambda before=before: sum(calls) > before + 2, 60)
        finally:
            enough.set()
            for thread in threads:
                thread.join()
        for journal in journals:
            journal.close()
        assert interrupted
        assert np.unique(table.lookup(keys)).tolist() == [4 * sum(calls)]


def test_a_token_covers_a_task_that_ray_runs_again(cluster, tmp_path):
    def add_then_die_once(table, mark):
        table.add(KEYS, 1, token="batch 0")
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    with ShardedTable("int64", "float32") as table:
        run_on(nodes()[1], add_then_die_once, table, tmp_path / "died")
        assert set(table.lookup(KEYS)) == {1}
        assert kill_actors("ShardActor") == 2
        table.add(KEYS, 1, token="batch 0")
        table.add(KEYS, 1, token="batch 1")
        assert set(table.lookup(KEYS)) == {2}
        table.save(tmp_path / "save")
    with ShardedTable.load(tmp_path / "save", num_shards=1) as table:
        table.add(KEYS, 1, token="batch 1")
        assert set(table.lookup(KEYS)) == {2}


def test_nothing_is_lost_when_the_guards_are_killed_and_then_the_actors(cluster):
    with (
        ShardedTable("int64", "int64", data=(KEYS, KEYS)) as table,
        DenseHashTable("int64", "int64", data={1: 2}) as source,
        replicate(source) as replicas,
    ):
        with replicas.local() as home:  # the other node's copy may go, and is sent again when it is wanted
            wanted = {home.container, *(shard["container"] for shard in table.stats()["shards"])}
        killed = actor_processes("_Guard")
        for guard in killed:
            guard.kill()

        def is_guarded_again():
            guards = {guard.pid for guard in actor_processes("_Guard") if guard not in killed}
            return all(guards & set(row.processes) for row in shmrt.resources() if row.container in wanted)

        eventually(is_guarded_again)
        assert (len(killed), kill_actors("ShardActor"), kill_actors("_Publisher")) == (2, 2, 1)
        assert len(table) == len(KEYS)
        assert [run_on(node, replicas.get, 1) for node in nodes()] == [2, 2]


def test_threads_that_race_and_threads_that_come_and_go(cluster):
    with ShardedTable(str, "int64", num_shards=1, nodes=nodes()[1:]) as table:
        for _ in range(40):
            table["prize"] = 1
            with ThreadPoolExecutor(2) as threads:
                assert sum(threads.map(table.pop, ["prize"] * 2, [0] * 2)) == 1
        with shmrt.attach("journal", table.stats()["shards"][0]["container"]) as journal:
            assert len(journal) < 10


def test_ids_are_dense_and_go_on_after_a_load_with_another_shard_count(cluster, tmp_path):
    folder, vocabulary = tmp_path / "sauvé", [f"word {n % 900}" for n in range(2000)]
    with ShardedTable(str, "int32", num_shards=2) as table:
        answers = ray.get([start_on(node, table.assign_ids, vocabulary) for node in nodes()])
        assert np.array_equal(*answers)
        assert sorted(table.values()) == list(range(900))
        table.save(folder)
        del table["word 0"]
        table.save(folder)
        expected = as_dict(table)
    assert len(list(folder.glob("*.npz"))) == 4
    with ShardedTable.load(folder, num_shards=3) as loaded:
        assert as_dict(loaded) == expected
        assert loaded.lookup(list(expected)).tolist() == list(expected.values())
        assert loaded.assign_ids(["new"]).tolist() == [900]
        for number in range(1, 7):  # whichever shard has the largest value
            loaded[f"inserted {number}"] = 1000 * number
            assert loaded.assign_ids(f"after {number}") == 1000 * number + 1
        loaded.replace({"a": 4})
        assert loaded.assign_ids([["a", "b"], ["b", "a"]]).tolist() == [[4, 5], [5, 4]]
    damaged = min(folder.glob("shard-1-*"))
    damaged.write_bytes(damaged.read_bytes()[:-200])
    with pytest.raises(shmrt.CorruptDataError):
        ShardedTable.load(folder)
    for settings in ({"num_shards": 0}, {"num_shards": 2.0}, {"nodes": ["elsewhere"]}):
        with pytest.raises(shmrt.InvalidArgumentError):
            ShardedTable(str, **settings)


def test_a_lost_node_is_an_error_until_it_is_restored(cluster, tmp_path):
    doomed, home = cluster.add_node(**NODE), here()
    with ShardedTable("int64", "int64", nodes=[doomed.node_id, home], data=(KEYS, np.arange(len(KEYS)))) as table:
        copy = pickle.loads(pickle.dumps(table))
        with shmrt.attach("table", table.stats()["shards"][1]["container"]) as survivor:
            kept = survivor.contains(KEYS)
        table.add(KEYS, 10, token="saved")
        table.save(tmp_path)
        copy.add(KEYS, 1)
        cluster.remove_node(doomed, allow_graceful=False)
        for handle in (table, copy):
            with pytest.raises(shmrt.ShardLostError, match=r"shard 0 .* restore\(\)"):
                handle.lookup(KEYS)
        assert table.contains(KEYS[kept]).all()
        assert table.lost_shards() == [0]
        with pytest.raises(shmrt.InvalidArgumentError, match="created the table"):
            copy.restore(tmp_path)
        assert table.restore() == [0]
        copy.add(KEYS, 10, token="saved")
        for node in nodes():
            assert np.array_equal(run_on(node, copy.lookup, KEYS), np.arange(len(KEYS)) + 10 + kept)
        assert table.assign_ids([3]) >= len(KEYS)

        ray.kill(ray.get_actor(table.stats()["shards"][1]["actor_name"]))
        eventually(lambda: table.lost_shards() == [1])
        assert table.restore() == [1]
        assert np.array_equal(copy.lookup(KEYS), np.arange(len(KEYS)) + 10)


def test_lmdb_as_a_ray_data_source(cluster, tmp_path):
    records = [(b"%06d" % n, bytes([n % 256]) * (n * 37 % 5000)) for n in range(3000)]
    paths = [tmp_path / name for name in "abc"]
    for path, part in zip(paths, (records[:2500], [], records[2500:]), strict=True):
        with lmdb.open(str(path), map_size=1 << 26) as environment, environment.begin(write=True) as writing:
            writing.cursor().putmulti(part)
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    with shmrt.LMDBDataset(paths) as dataset:
        blocks = read_lmdb(dataset, override_num_blocks=6).materialize()
    assert blocks.num_blocks() >= 6
    assert [(row["key"], row["value"]) for row in blocks.iter_rows()] == records
    assert read_lmdb(paths).count() == 3000
    assert read_lmdb(paths[1]).take_all() == []

    [task] = shmrt.ray.LMDBDatasource(paths[2]).get_read_tasks(1)
    with lmdb.open(str(paths[2]), map_size=1 << 26) as environment, environment.begin(write=True) as writing:
        writing.put(b"later", b"")
    with pytest.raises(shmrt.DatasetChangedError):
        list(task())
