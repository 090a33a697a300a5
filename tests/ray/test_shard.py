"""Routing, saves and the journal, none of which needs Ray."""

import itertools
import json
import os
import signal
import sys
from functools import partial

import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable
from shmrt.ray import saves
from shmrt.ray.routing import as_column, gather, route
from shmrt.ray.saves import Save
from shmrt.ray.shard import Shard, Stamp
from tests.support.stepping import at_each_write


def shards_of(keys, count, key_dtype="int64", **settings):
    with DenseHashTable(key_dtype, **settings) as table:
        column = table._keys.pack(keys)
        homes = np.full(column.count, -1)
        for shard, positions in enumerate(route(table._keys, column, count, 0, column.count)):
            homes[positions] = shard
        return homes


def share(codec, items):
    column = codec.pack(items)
    return gather(codec, column, np.arange(column.count))


def split_mix(data):
    state = len(data)
    for start in range(0, len(data), 8):
        state ^= int.from_bytes(data[start : start + 8], "little")
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


def test_keys_stay_in_the_shards_where_saved_tables_have_them():
    words = ["", "a", "é" * 4, "fifteen bytes..", "sixteen bytes...", "long " * 40]
    assert shards_of(words, 1000, str).tolist() == [(split_mix(w.encode()) >> 32) * 1000 >> 32 for w in words]
    for dtype in ("int8", "int32", "uint64"):
        keys = np.arange(100).astype(dtype)
        assert shards_of(keys, 7, dtype).tolist() == [(split_mix(key.tobytes()) >> 32) * 7 >> 32 for key in keys]


@pytest.mark.parametrize("stride", [1, 16, 2**40])
def test_patterned_keys_spread_evenly(stride):
    assert np.bincount(shards_of(np.arange(160_000) * stride, 16)) == pytest.approx(10_000, rel=0.05)


def test_a_share_keeps_text_whole():
    words = ["", "a\0", "long " * 40, "é"]
    with DenseHashTable(str) as table:
        assert table._keys.to_array(as_column(table._keys, share(table._keys, words))).tolist() == words


def save_in_shards(folder, keys, count):
    homes = shards_of(keys, count)
    with saves.new_files(str(folder), count) as files:
        for shard, file in enumerate(files):
            with DenseHashTable("int64", "int64", data=(keys[homes == shard], -keys[homes == shard])) as table:
                table.save(file)
    saves.commit(str(folder), Save(files, 7))


@pytest.mark.parametrize(("old", "new"), [(1, 3), (3, 1), (3, 5), (5, 3), (2, 4), (3, 3)])
def test_every_key_finds_its_new_shard(tmp_path, old, new):
    keys = np.arange(3000)
    save_in_shards(tmp_path, keys, old)
    save = Save.open(tmp_path)
    for shard in range(new):
        with DenseHashTable("int64", "int64", data=save.batches(save.spec(), shard, new)) as table:
            assert dict(table.items()) == {key: -key for key in keys[shards_of(keys, new) == shard].tolist()}


def test_a_failed_save_leaves_the_one_before(tmp_path):
    save_in_shards(tmp_path, np.arange(10), 2)
    before = set(tmp_path.iterdir())
    with pytest.raises(shmrt.PathNotFoundError, match="all share"), saves.new_files(str(tmp_path), 2) as files:
        open(files[0], "w").close()
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("change", [{"version": 2}, {"files": ["../x"]}, {"files": []}, {"files": 3}, {"next_id": "1"}])
def test_a_bad_manifest_is_refused(tmp_path, change):
    with pytest.raises(shmrt.PathNotFoundError, match="manifest"):
        Save.open(tmp_path)
    save_in_shards(tmp_path, np.arange(10), 1)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(shmrt.CorruptDataError, match="manifest"):
        Save.open(tmp_path)


def tables(**contents):
    small = {"initial_num_buckets": 16}
    return DenseHashTable(str, "int8", data=contents, **small), DenseHashTable(str, bytes, **small)


def dies(action, is_fatal):
    """Run `action` in a child, which is killed at the first line of the shard's code that `is_fatal(frame)`."""

    def trace(frame, *_):
        if frame.f_globals["__name__"] != Shard.__module__:
            return None
        if is_fatal(frame):
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    if not (pid := os.fork()):
        try:
            sys.settrace(trace)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def at_each_line():
    """Yields a function that runs an action and kills it one line later than the last, until one finishes."""
    outcomes = []

    def kill_during(action):
        lines = itertools.count()
        outcomes.append(dies(action, lambda _: next(lines) == len(outcomes)))

    while all(outcomes):
        yield kill_during
    assert len(outcomes) > 10
    shmrt.collect_garbage()


def request(table, caller, operation, keys, values):
    return Stamp(caller, 0), operation, share(table._keys, keys), values and share(table._values, values)


def die_after_the_intent(table, journal, write):
    assert dies(partial(Shard(table, journal).write, *write), lambda frame: frame.f_code.co_name == "_apply")


@pytest.mark.parametrize(
    ("operation", "values", "expected", "result"),
    [
        ("add", [1, 2, 4, 100], {"a": 15, "b": 100, "c": 12}, shmrt.IntegerOverflowError),
        ("insert", [1, 2, 4, 8], {"a": 4, "b": 8, "c": 12}, None),
        ("remove", None, {"c": 10}, 2),
    ],
)
def test_a_write_counts_once_wherever_the_actor_dies(operation, values, expected, result):
    """Another caller gets in before the retry, and its write must not be undone or counted into the first."""
    for kill_during in at_each_line():
        table, journal = tables(a=10, b=100)
        with table, journal:
            mine = request(table, "me", operation, ["a", "c", "a", "b"], values)
            other = request(table, "other", "add", ["c"], [10])
            kill_during(partial(Shard(table, journal).write, *mine))
            had_begun = len(journal)
            successor = Shard(table, journal)
            if had_begun:
                successor.write(*other)
            outcome = successor.write(*mine)
            successor.write(*other)
            assert dict(table.items()) == expected
            assert outcome == result or type(outcome) is result


def test_an_add_that_was_cut_short_is_completed():
    states = set()
    for death in at_each_write():
        table, journal = tables(a=10)
        with table, journal:
            mine = request(table, "me", "add", ["a", "b", "a"], [1, 2, 4])
            die_after_the_intent(table, journal, mine)
            death.during(partial(table.add, ["a", "b", "a"], [1, 2, 4]))
            states.add((table["a"], table.get("b")))
            Shard(table, journal).write(*mine)
            assert dict(table.items()) == {"a": 15, "b": 2}
    assert states > {(10, None), (15, 2)}, "no death fell in mid-batch"


def test_a_death_while_redoing_changes_nothing():
    for kill_during in at_each_line():
        table, journal = tables(a=10)
        with table, journal:
            mine = request(table, "me", "add", ["a", "b", "a"], [1, 2, 4])
            die_after_the_intent(table, journal, mine)
            table.add(["a"], 1)
            kill_during(partial(Shard, table, journal))
            Shard(table, journal).write(*mine)
            assert dict(table.items()) == {"a": 15, "b": 2}


def test_no_id_is_skipped_wherever_the_actor_dies():
    for kill_during in at_each_line():
        table, journal = tables()
        with table, journal:
            kill_during(partial(Shard(table, journal).assign_ids, share(table._keys, ["a", "b", "a"])))
            successor = Shard(table, journal)
            successor.assign_ids(share(table._keys, ["c", "b"]))
            successor.assign_ids(share(table._keys, ["a", "b", "a"]))
            assert sorted(table.values()) == [0, 1, 2]
