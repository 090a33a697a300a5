"""Routing, saves and the journal, none of which needs Ray."""

import fcntl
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
from shmrt.ray.receipts import TOKEN, Stamp, load_tokens
from shmrt.ray.routing import as_column, gather, route
from shmrt.ray.saves import Save
from shmrt.ray.shard import Shard, new_journal
from tests.support.processes import Child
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

    def write_files(files):
        for shard, file in enumerate(files):
            with DenseHashTable("int64", "int64", data=(keys[homes == shard], -keys[homes == shard])) as table:
                table.save(file)
        return 7

    saves.write(str(folder), count, write_files)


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
    with pytest.raises(shmrt.PathNotFoundError, match="all share"):
        saves.write(str(tmp_path), 2, lambda files: open(files[0], "w").close())
    assert set(tmp_path.iterdir()) == before


def test_savers_take_turns_and_remove_what_a_killed_one_left(tmp_path):
    def begin_to_save(pipe):
        saves.write(str(tmp_path), 1, lambda files: (open(files[0], "w").close(), pipe.send(files[0]), pipe.recv()))

    (tmp_path / "notes.npz").touch()
    with Child(begin_to_save, talks=True) as saver:
        assert os.path.exists(saver.receive())
        with open(tmp_path / saves.LOCK) as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    save_in_shards(tmp_path, np.arange(10), 1)
    assert set(map(str, tmp_path.glob("*.npz"))) == {*Save.open(tmp_path).files, str(tmp_path / "notes.npz")}


@pytest.mark.parametrize("change", [{"version": 2}, {"files": ["../x"]}, {"files": []}, {"files": 3}, {"next_id": "1"}])
def test_a_bad_manifest_is_refused(tmp_path, change):
    with pytest.raises(shmrt.PathNotFoundError, match="manifest"):
        Save.open(tmp_path)
    save_in_shards(tmp_path, np.arange(10), 1)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(shmrt.CorruptDataError, match="manifest"):
        Save.open(tmp_path)


def tables(receipts=None, **contents):
    small = {"initial_num_buckets": 16}
    journal = DenseHashTable(str, bytes, data=new_journal(0, receipts or {}), **small)
    return DenseHashTable(str, "int8", data=contents, **small), journal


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


def request(table, caller, operation, keys, values, total=None):
    stamp = Stamp(caller, 0, total or len(keys))
    return stamp, operation, share(table._keys, keys), values and share(table._values, values)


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
            had_begun = len(journal) > len(new_journal(0, {}))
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
            kill_during(Shard(table, journal).next_id)
            Shard(table, journal).write(*mine)
            assert dict(table.items()) == {"a": 15, "b": 2}


def test_no_id_is_skipped_wherever_the_actor_dies():
    for kill_during in at_each_line():
        table, journal = tables()
        with table, journal:
            kill_during(partial(Shard(table, journal).assign_ids, 0, share(table._keys, ["a", "b", "a"])))
            successor = Shard(table, journal)
            successor.assign_ids(0, share(table._keys, ["c", "b"]))
            successor.assign_ids(0, share(table._keys, ["a", "b", "a"]))
            assert sorted(table.values()) == [0, 1, 2]


def test_a_pop_gives_its_value_wherever_the_actor_dies():
    for kill_during in at_each_line():
        table, journal = tables(a=10)
        with table, journal:
            mine = request(table, "me", "pop", ["a"], None)
            kill_during(partial(Shard(table, journal).write, *mine))
            assert Shard(table, journal).write(*mine) == (True, 10)
            assert not table


class NoRoom:
    """A table, but for one kind of write."""

    def __init__(self, table):
        self._table = table

    def __getattr__(self, name):
        return getattr(self._table, name)

    def add(self, *_):
        raise shmrt.SharedMemoryFullError("no room")

    def __setitem__(self, entry, value):
        if entry != "intent":
            self.add()
        self._table[entry] = value

    def __delitem__(self, entry):
        del self._table[entry]


def test_an_add_counts_once_if_there_was_no_room_for_its_receipt():
    table, journal = tables(a=10)
    with table, journal:
        mine = request(table, TOKEN + "t", "add", ["a"], [1])
        with pytest.raises(shmrt.SharedMemoryFullError):
            Shard(table, NoRoom(journal)).write(*mine)
        Shard(table, journal).write(*mine)
        assert table["a"] == 11


@pytest.mark.parametrize("counts", [[2], [1], [3], [3, 3], [3, 2]])
def test_saved_tokens_never_count_twice_or_pass_for_complete(tmp_path, counts):
    files = [str(tmp_path / f"{shard}.npz") for shard in range(2)]
    for shard, file in enumerate(files):
        table, journal = tables()
        with table, journal:
            Shard(table, journal).write(*request(table, TOKEN + "whole", "add", ["a"], [1], total=2))
            failing = Shard(NoRoom(table) if shard else table, journal)
            failing.write(*request(table, TOKEN + "failed", "add", ["a"], [1], total=2))
            if not shard:
                Shard(table, journal).write(*request(table, TOKEN + "half", "add", ["a"], [1], total=2))
            Shard(table, journal).save(file)
    for turn, count in enumerate(counts):
        loaded = [load_tokens(files, shard, count) for shard in range(count)]
        files = [str(tmp_path / f"{turn}-{shard}.npz") for shard in range(count)]
        for receipts, file in zip(loaded, files, strict=True):
            table, journal = tables(receipts)
            with table, journal:
                Shard(table, journal).save(file)
    table, journal = tables(loaded[-1])
    with table, journal:
        whole, failed, half = (
            Shard(table, journal).write(*request(table, TOKEN + token, "add", [token], [1], total=2))
            for token in ("whole", "failed", "half")
        )
        assert whole is None and isinstance(failed, shmrt.ClusterError)
        assert half is None if counts == [2] else isinstance(half, shmrt.ClusterError)
        assert list(table) == (["half"] if counts == [2] else [])
