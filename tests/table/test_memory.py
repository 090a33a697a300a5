"""How much memory a table takes, and what happens when there is no more."""

import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable
from tests.support.processes import run_python, segment_files, small_shm


@pytest.mark.parametrize(("buckets", "factor"), [(1, 0.5), (8, 0.8), (1024, 0.25), (2**15, 0.8), (2**13, 0.99)])
def test_buckets_double_exactly_when_the_load_factor_would_be_passed(buckets, factor):
    table = DenseHashTable("int64", initial_num_buckets=buckets, max_load_factor=factor)
    limit = int(buckets * factor)
    for batch in np.array_split(np.arange(limit), 10):
        table.insert(batch)
    table.insert(np.arange(limit))
    assert table.num_buckets == buckets
    table.insert(-1)
    assert table.num_buckets == 2 * buckets
    table.reserve(int(8 * buckets * factor))
    assert (table.num_buckets, len(table)) == (8 * buckets, limit + 1)


@pytest.mark.parametrize(("distinct", "buckets"), [(1, 16), (100, 128), (3000, 4096), (100_000, 2**17)])
@pytest.mark.parametrize("call", ["insert", "add", "lookup_or_insert"])
def test_repeated_keys_take_no_buckets(call, distinct, buckets):
    table = DenseHashTable("int64", "int64", initial_num_buckets=16)
    keys = np.arange(500_000) % distinct
    getattr(table, call)(keys, keys)
    assert (len(table), table.num_buckets) == (distinct, buckets)
    assert table.stats()["generation"] <= 3


@pytest.mark.parametrize("form", ["pairs", "rows", "text", "drifting text"])
def test_endless_churn_keeps_memory_level(form):
    random = np.random.default_rng(0)
    is_text = "text" in form
    table = DenseHashTable(*[str if is_text else "int64"] * 2, value_shape=(16,) if form == "rows" else ())

    def keys(round):
        numbers = range(round * 500, round * 500 + 500)
        return [f"{n:0{n % 50}}" for n in numbers] if is_text else numbers

    sizes = []
    for round in range(300):
        lengths = random.integers(0, 600, 500) if form == "text" else [100 + round * 3] * 500
        table.insert(keys(round), ["v" * n for n in lengths] if is_text else np.zeros((500, *table.value_shape), int))
        table.remove(keys(round - 6)) if round >= 6 else None
        sizes.append(table.stats()["shared_bytes"])
    assert (len(table), table.num_buckets) == (3000, 8192)
    assert max(sizes) < (3 * 3500 * 1000 if form == "drifting text" else 1.3 * sizes[20])


def test_evicting_the_first_listed_keys_does_not_pile_up_the_rest():
    """What stays is ever more alike in hash. The table must notice, and not answer with more buckets."""
    table = DenseHashTable("int64", data=range(6000))
    for start in range(6000, 200_000, 500):
        table.remove(table.export()[0][:500])
        table.insert(range(start, start + 500))
    assert (len(table), table.num_buckets) == (6000, 8192)
    assert table.contains(table.export()[0]).all()


def test_a_table_copied_in_its_own_order_needs_no_more_buckets():
    table = DenseHashTable("int64", "int64", data=(range(100_000), range(100_000)))
    table.replace(table.export_batches(1000))
    assert (len(table), table.num_buckets) == (100_000, 2**17)


def test_rows_cost_little_more_than_their_payload_and_clear_gives_it_back():
    rows = np.zeros((1000, 64), "f4")
    table = DenseHashTable("int64", "float32", value_shape=64)
    for start in range(0, 200_000, 1000):
        table.insert(range(start, start + 1000), rows)
    assert table.stats()["shared_bytes"] < 1.25 * 200 * rows.nbytes
    table.clear()
    assert table.stats()["shared_bytes"] < 100_000


def test_a_reader_needs_no_private_copy(container):
    keys = np.arange(5_000_000)
    DenseHashTable("int64", "int64", data=(keys, keys), shared_name="t", container=container)
    source = """
        import sys, numpy as np, shmrt
        from tests.support.processes import private_memory
        before = private_memory()
        table = shmrt.attach("t", sys.argv[1])
        for start in range(0, 5_000_000, 10_000):
            assert table.lookup(np.arange(start, start + 10_000))[0] == start
        print(private_memory() - before)
    """
    assert int(run_python(source, container)) < 5e6


def test_a_full_dev_shm_refuses_a_whole_batch_and_leaves_nothing_behind():
    source = """
        import os, numpy as np, pytest, shmrt

        def refused(call):
            files = os.listdir("/dev/shm")
            with pytest.raises(shmrt.SharedMemoryFullError, match="bytes are needed and .* are free. Nothing"):
                call()
            assert os.listdir("/dev/shm") == files

        refused(lambda: shmrt.DenseHashTable("int64", "int64", initial_num_buckets=2**23))
        refused(lambda: shmrt.DenseHashTable("int64", "int64", data=(np.arange(2**22), np.arange(2**22))))
        forms = {
            "pairs": (("int64", "int64"), {}, 50_000, lambda keys: (keys, keys)),
            "rows": (("int64", "int64"), {"value_shape": 100}, 1000, lambda keys: (keys, np.tile(keys[:, None], 100))),
            "text": ((str, str), {}, 1000, lambda keys: ([f"{n:500}" for n in keys], [f"{n:999}" for n in keys])),
        }
        for dtypes, options, step, batch in forms.values():
            with shmrt.DenseHashTable(*dtypes, **options) as table:
                count = 0
                with pytest.raises(shmrt.SharedMemoryFullError):
                    while True:
                        table.insert(*batch(np.arange(count, count + step)))
                        count += step
                assert table.stats()["shared_bytes"] > 16e6
                refused(lambda: table.insert(*batch(np.arange(count, count + step))))
                refused(lambda: table.replace(batch(np.arange(n, n + step)) for n in range(0, 10**9, step)))
                keys, values = batch(np.arange(count))
                assert len(table) == count and (table.lookup(keys) == np.array(values, table.value_dtype)).all()
                table.remove(keys[:step])
                table.insert(*batch(np.arange(count, count + step)))  # what was freed serves again
        assert not os.listdir("/dev/shm")
    """
    run_python(source, prefix=small_shm("64m"))


@pytest.mark.parametrize("damage", ["deleted", "truncated", "emptied", *range(0, 88, 8), 128, 256, 264, 320])
def test_a_damaged_part_is_reported(damage, container):
    table = DenseHashTable(str, str, data={"k" * 30: "v"}, shared_name="t", container=container)
    [part] = (path for path in segment_files() if path.name.startswith(f"{table.segment_name}."))
    table.close()
    data = part.read_bytes()
    if damage == "deleted":
        part.unlink()
    elif isinstance(damage, str):
        part.write_bytes(data[: 4096 if damage == "truncated" else 0])
    else:
        part.write_bytes(data[:damage] + b"\xfe" * 8 + data[damage + 8 :])
    try:
        assert shmrt.attach("t", container)["k" * 30] == "v"
    except shmrt.CorruptDataError as error:
        assert "damaged" in str(error)


def test_a_nearly_full_dev_shm_refuses_nothing_that_fits():
    source = """
        import numpy as np, shmrt
        keys = np.arange(36_000)
        with shmrt.DenseHashTable("int64", "uint8", value_shape=1000) as table:
            for _ in range(2):
                table.insert(keys, np.ones((len(keys), 1000), "u1"))
                table.add(keys, 1)
                assert table.remove(keys) == len(keys)
        with shmrt.DenseHashTable("int64", bytes) as table:
            for letter in b"ab":
                table.insert(keys, [bytes([letter]) * 1000] * len(keys))
            assert set(table.lookup_or_insert(keys, b"c" * 2000)) == {b"b" * 1000}
        with shmrt.DenseHashTable("int64", "int64", initial_num_buckets=2**21, data={1: 1}) as table:
            table.clear()
            assert not table
    """
    run_python(source, prefix=small_shm("64m"))


def test_a_large_key_with_a_large_value():
    table = DenseHashTable(bytes, bytes)
    table[b"k" * 400_000] = b"v" * 2_000_000
    assert table == {b"k" * 400_000: b"v" * 2_000_000}


def test_rationed_address_space():
    source = """
        import resource, numpy as np, psutil, shmrt
        limit = psutil.Process().memory_info().vms + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with shmrt.DenseHashTable("int64", "float32", value_shape=(3, 512, 512)) as table:
            for key in range(12):
                table[key] = np.full(table.value_shape, key, "f4")
            assert table[5][0, 0, 0] == 5
    """
    run_python(source)
