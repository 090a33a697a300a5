"""A writer dies, or stops, at each step of each change. What do the survivors see?"""

import os
import signal
import threading
from itertools import islice

import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable
from tests.support.processes import segment_files
from tests.support.stepping import at_each_system_call, at_each_write

LONG = "a key that is too long to lie in its slot, "
FORMS = {
    "pairs": ({"key_dtype": "int64", "value_dtype": "int64"}, int, int),
    "rows": ({"key_dtype": "int64", "value_dtype": "int64", "value_shape": 2}, int, lambda n: [n, n]),
    "text": ({"key_dtype": str, "value_dtype": str}, lambda n: f"{LONG}{n}", lambda n: f"{n} " * 20),
}


def filled(form, count=10, **options):
    """Keys 0 to `count`, in so few buckets that some lie beyond their homes, and with something on the free lists."""
    settings, key, value = FORMS[form]
    table = DenseHashTable(**settings, **{"initial_num_buckets": 16} | options)
    table.update({key(n): value(n) for n in range(count + 1)})
    del table[key(count)]
    return table, key, value


def contents(table):
    """By every way of reading, which must all agree."""
    keys, values = table.export()
    assert len(keys) == len(set(keys.tolist())) == len(table)
    assert table.lookup(keys).tolist() == values.tolist()
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def assert_usable(table, key, value):
    """Reuses whatever the dead writer left on a free list or in a slot, and then grows."""
    expected = contents(table)
    for n in range(100, 130):
        table[key(n)] = expected[key(n)] = value(n)
        if n % 3:
            oldest = next(iter(expected))
            del table[oldest], expected[oldest]
        assert contents(table) == expected


def parts_of(table):
    return [path for path in segment_files() if path.name.startswith(f"{table.segment_name}.")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", ["insert", "overwrite", "remove"])
def test_a_change_is_whole_or_absent(form, change):
    for death in at_each_write():
        table, key, value = filled(form)
        with table:
            before = contents(table)
            chosen, new = key(50 if change == "insert" else 3), np.array(value(77), table.value_dtype)
            new = new if table.value_shape else new.item()
            after = before | {chosen: value(77)}
            if change == "remove":
                del after[chosen]
                finished = death.during(lambda t=table, k=chosen: t.remove(k))
            else:
                finished = death.during(lambda t=table, k=chosen, v=new: t.insert(k, v))
            assert contents(table) in ([after] if finished else [before, after])
            assert_usable(table, key, value)


@pytest.mark.parametrize("form", ["pairs", "rows"])
def test_each_delta_is_added_whole_or_not_at_all(form):
    for death in at_each_write():
        table, key, value = filled(form)
        with table:
            keys, deltas = np.array([3, 3]), np.array([value(10), value(100)])
            finished = death.during(lambda t=table, k=keys, d=deltas: t.add(k, d))
            assert contents(table)[3] in map(value, [113] if finished else [3, 13, 113])
            assert_usable(table, key, value)


def assert_dense_ids(table):
    known = contents(table)
    assert sorted(known.values()) == list(range(len(known)))
    assert table.stats()["next_id"] == len(known)
    ids = table.assign_ids([*known, 1000, 1001, 1002])
    assert ids.tolist() == [*known.values(), *range(len(known), len(known) + 3)]


@pytest.mark.parametrize("buckets", [16, 2048])
def test_ids_stay_dense(buckets):
    for death in at_each_write():
        with DenseHashTable("int64", "int64", initial_num_buckets=buckets) as table:
            table.assign_ids([7, 8])
            death.during(lambda t=table: t.assign_ids(1))
            had_id = 1 in table
            assert table.assign_ids(2) == 2 + had_id  # as likely as not, in another stripe
            assert_dense_ids(table)


def test_an_id_is_not_given_twice_when_its_entry_goes_before_the_repair():
    for death in at_each_write():
        with DenseHashTable("int64", "int64", initial_num_buckets=4) as table:
            death.during(lambda t=table: t.assign_ids(1))
            had_id = table.remove(1)
            table[5] = -1  # takes the same slot
            assert table.assign_ids(2) == had_id


def test_a_death_while_repairing_after_a_death():
    def assigning(table, key):
        return lambda: table.assign_ids(key)

    for first in at_each_write():
        with DenseHashTable("int64", "int64", initial_num_buckets=4) as table:
            first.during(assigning(table, 1))
            needs_repair = table._store.current().header["ids"] & 0xFF
        for second in at_each_write() if needs_repair else ():
            with DenseHashTable("int64", "int64", initial_num_buckets=4) as table:
                first.during(assigning(table, 1))
                second.during(assigning(table, 2))
                assert_dense_ids(table)
            if second.step == 6:  # the seat, both locks, the repair, and the start of its own work
                break


@pytest.mark.parametrize("form", FORMS)
def test_growth(form):
    for death in at_each_system_call():
        table, key, value = filled(form, count=11)
        with table:
            table[key(11)] = value(11)
            before = contents(table)
            after = before | {key(50): value(50)}
            finished = death.during(lambda t=table, k=key, v=value: t.insert(k(50), v(50)))
            assert contents(table) in ([after] if finished else [before, after])
            assert table.stats()["num_buckets"] in ([32] if finished else [16, 32])
            assert len(parts_of(table)) == 1
            assert_usable(table, key, value)


def test_the_move_into_a_new_generation():
    """Locking, copying and publishing make no system call, so they are stepped through apart from the rest."""
    for death in at_each_write(stride=3):
        table, key, value = filled("text", count=2)
        with table:
            before, store = contents(table), table._store
            old = store.current()
            death.during(
                lambda new, s=store, o=old: s.migrate(o, new),
                prepare=lambda t=table, s=store: t._keeper._create(s, 32, 1000, 1),
            )
            assert contents(table) == before
            assert_usable(table, key, value)


def test_growth_of_the_heap():
    for death in at_each_system_call():
        table, key, value = filled("text")
        with table:
            before, large = contents(table), "x" * 100_000
            death.during(lambda t=table, k=key, v=large: t.insert(k(3), v))
            assert contents(table) in (before, before | {key(3): large})
            table[key(4)] = large * 2
            assert table[key(4)] == large * 2
            assert_usable(table, key, value)


def test_replace():
    for death in at_each_system_call():
        table, key, value = filled("pairs")
        with table:
            before, after = contents(table), {n: -n for n in range(20, 40)}
            finished = death.during(lambda t=table, new=after: t.replace(new))
            assert contents(table) in ([after] if finished else [before, after])
            assert len(parts_of(table)) == 1  # any call clears up
            table.replace(before)
            assert_usable(table, key, value)


def test_a_death_while_clearing_up_after_a_death():
    def dying_stream():
        yield np.arange(100), np.arange(100)
        os.kill(os.getpid(), signal.SIGKILL)

    for death in at_each_system_call():
        table, key, value = filled("pairs")
        with table:
            before = contents(table)
            if not (pid := os.fork()):
                table.replace(dying_stream())
            os.waitpid(pid, 0)
            assert len(parts_of(table)) == 2
            death.during(lambda t=table: t._keeper.tidy(t._store))
            assert table.stats()["size"] == len(before)
            assert len(parts_of(table)) == 1
            assert_usable(table, key, value)


def test_a_dead_builder_leaves_no_half_filled_table(container):
    def build(count):
        data = np.arange(count), np.arange(count)
        return DenseHashTable("int64", "int64", initial_num_buckets=4, data=data, shared_name="t", container=container)

    build(1).unlink()
    for death in at_each_system_call(stride=3):
        death.during(lambda: build(50))
        table = build(60)
        assert len(table) in (50, 60)
        shmrt.collect_garbage()
        assert len(parts_of(table)) == 1
        table.unlink()


def test_save(tmp_path):
    table, _, _ = filled("text")
    path, before = tmp_path / "table.npz", contents(table)
    table.save(path)
    earlier = path.read_bytes()
    table["new"] = "entry"
    for death in at_each_system_call():
        path.write_bytes(earlier)
        finished = death.during(lambda: table.save(path))
        assert contents(DenseHashTable.load(path)) in [contents(table)] + [before] * (not finished)
    assert list(tmp_path.iterdir()) == [path]  # a later save removes a draft that was named but not yet renamed


@pytest.mark.parametrize("form", ["pairs", "rows"])
def test_a_stopped_writer_holds_up_no_reader(form):
    for stop in at_each_write():
        table, _, value = filled(form)
        delta = np.array(value(10))
        with table, stop.stopped_during(lambda t=table, d=delta: t.add(3, d)):
            assert contents(table)[3] in (value(3), value(13))


class Alarm(Exception):
    pass


def test_a_stopped_lock_holder_is_never_robbed():
    table, _, _ = filled("pairs")
    waiter = threading.Thread(target=table.add, args=(3, 100))
    _, locking = islice(at_each_write(always=True), 2)  # a call takes a seat, and then the lock

    def ring(*_):
        raise Alarm

    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        with locking.stopped_during(lambda: table.add(3, 10)):
            waiter.start()
            threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            with pytest.raises(Alarm):  # a wait stays open to signals, such as Ctrl-C
                table.add(3, 1000)
            assert waiter.is_alive()
            assert table[3] == 3
    finally:
        signal.signal(signal.SIGUSR1, previous)
    waiter.join()
    assert table[3] == 103
