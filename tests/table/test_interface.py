"""What each call promises, within one process."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64", "longdouble", "complex64", "complex128"]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_no_integer_is_reserved_or_changed(dtype):
    limits = np.iinfo(dtype)
    numbers = sorted({limits.min, limits.max, limits.max - 1, 0, 1, max(limits.min, -1)})
    table = DenseHashTable(dtype, dtype, data=(numbers, numbers[::-1]))
    assert table.lookup(np.array(numbers, dtype)).tolist() == [table[number] for number in numbers] == numbers[::-1]
    assert sorted(table) == numbers
    assert table.export()[0].dtype == table.key_dtype == table.value_dtype == dtype
    for beyond in (limits.min - 1, limits.max + 1):
        assert beyond not in table
        with pytest.raises(OverflowError, match=str(beyond)):
            table[beyond] = 0
        with pytest.raises(OverflowError, match=str(beyond)):
            table.insert([0, 1], [0, beyond])


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 9)])
@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_add_sums_as_numpy_does(dtype, shape):
    random = np.random.default_rng(0)
    keys = random.integers(0, 40, 300)
    deltas = (random.random((300, *shape)) * 7).astype(dtype)
    expected = np.zeros((40, *shape), dtype)
    for key, delta in zip(keys, deltas, strict=True):
        expected[key] += delta
    table = DenseHashTable("int64", dtype, value_shape=shape)
    table.add(keys, deltas)
    assert table.lookup(np.arange(40)).dtype == dtype
    assert np.array_equal(table.lookup(np.arange(40)), expected)
    assert np.array_equal(table[7], expected[7])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_number_adds_as_in_numpy(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    for others in (np.random.default_rng(0).permutation(every), every, np.roll(every, 2**15 + 1)):
        table = DenseHashTable("int8", dtype, value_shape=every.shape, data={0: every})
        table.add(0, others)
        with np.errstate(all="ignore"):
            assert np.array_equal(table[0].astype("f4"), (every + others).astype("f4"), equal_nan=True)


@pytest.mark.parametrize("shape", [(), (20,)])
def test_add_never_wraps(shape):
    table = DenseHashTable(str, "uint8", value_shape=shape)
    with pytest.raises(OverflowError, match="'big' does not fit uint8"):
        table.add(["big", "big", "big", "small"], 100)
    assert np.array_equal(table.lookup(["big", "small"]).T, np.broadcast_to([200, 100], (*shape, 2)))


def test_text_keeps_every_character():
    words = ["", "\0", "a\0", "a\0\0", "é", "😀" * 4, "\udcff", "x" * 15, "x" * 16, "x" * 100_000, "\xff" * 15]
    table = DenseHashTable("string", str, data=(words, words[::-1]))
    assert table.lookup(words).tolist() == words[::-1]
    assert sorted(table) == sorted(words)
    raw = [b"", b"\0", b"\xff" * 15, b"\xff" * 16, b"a\0"]
    assert dict(DenseHashTable(bytes, bytes, data=(raw, list(map(bytearray, raw))))) == dict(zip(raw, raw, strict=True))


def test_objects_come_back_equal():
    values = [None, (1, (2, [3])), [], (), {(1, 2): b"x", 3: "y"}, 2**64 - 1, collections.Counter("aab"), np.float32(2)]
    table = DenseHashTable("int64", object, data=(range(8), values))
    assert table.lookup(range(8)).tolist() == values
    table.insert([[10, 11], [12, 13]], [[[1, 2], [3, 4]], [[5, 6], "x"]])
    assert (table[11], table[13]) == ([3, 4], "x")
    assert table.lookup_or_insert([20, 21], {"one": "for all"}).tolist() == [{"one": "for all"}] * 2
    endless = []
    endless.append(endless)
    for value in ({1, 2}, 2**64, object(), np.zeros(2), endless):
        with pytest.raises(TypeError, match="cannot be stored"):
            table.insert([30, 31], [0, value])
    assert 30 not in table


def test_defaults():
    table = DenseHashTable("int64", "float32", value_shape=(2,), data={1: [1, 1]})
    with pytest.raises(KeyError, match=r"lacks the key 7 \(2 of 3"):
        table.lookup([1, 7, 8])
    assert table.lookup([7, 1], default=9).tolist() == [[9, 9], [1, 1]]
    assert table.lookup([7, 1], default=[8, 9]).tolist() == [[8, 9], [1, 1]]
    assert table.lookup([7, 1, 8], default=[[2, 3], [4, 5], [6, 7]]).tolist() == [[2, 3], [1, 1], [6, 7]]
    table = DenseHashTable("int64", "float32", default_value=[5, 6])
    assert (table.value_shape, table.lookup(0).tolist(), table.lookup(0, default=1).tolist()) == ((2,), [5, 6], [1, 1])
    with pytest.raises(KeyError):
        table[0]
    assert table.get(0) is None


def test_defaults_of_text_and_objects():
    table = DenseHashTable("int64", str, default_value="?", data={1: "one"})
    assert table.lookup([1, 2]).tolist() == ["one", "?"]
    assert table.lookup([1, 2], default=None).tolist() == ["one", None]
    assert table.lookup([2, 1, 3], default=["a", "b", "c\0"]).tolist() == ["a", "one", "c\0"]
    table = DenseHashTable("int64", object, default_value=[])
    table.lookup([1])[0].append("spoilt")
    assert table.lookup([1]).tolist() == [[]]
    with pytest.raises(KeyError):
        DenseHashTable("int64", object).lookup([1])


def test_batches_of_any_shape_and_stride():
    keys = np.arange(24).reshape(2, 3, 4)
    table = DenseHashTable("int64", "int32", data=(keys.T, -keys.T))
    for batch in (keys, keys[:, ::-1, ::2], keys.astype(">u2"), keys[0, 0, 0], keys[:0], keys.tolist(), range(5), []):
        assert np.array_equal(table.lookup(batch), -np.asarray(batch, int))
        assert np.shape(table.contains(batch)) == np.shape(batch)
    misaligned = np.frombuffer(b"\0" + keys.tobytes(), np.int64, offset=1)
    assert np.array_equal(table.lookup(misaligned), -misaligned)
    words = DenseHashTable(str, "int8")
    assert words.assign_ids([["a", "b"], ["b", "c"]]).tolist() == [[0, 1], [1, 2]]
    assert words.lookup(np.array(["c", "a"])).tolist() == words.lookup(("c", "a")).tolist() == [2, 0]


def test_out():
    keys = np.arange(5000)
    table = DenseHashTable("int64", "int64", data=(keys, keys + 1))
    for out in (np.zeros(5000, int), np.zeros(10_000, int)[::2]):
        assert table.lookup(keys, out=out) is out
        assert np.array_equal(out, keys + 1)
    both = keys * 2
    table.lookup(both, default=both, out=both)
    assert np.array_equal(both, keys * 2 + (keys < 2500))
    for wrong in (np.zeros(5000, "i4"), np.zeros(4999, int), [0] * 5000, np.broadcast_to(0, 5000)):
        with pytest.raises(shmrt.InvalidArgumentError, match="out "):
            table.lookup(keys, out=wrong)


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        ([1.0, 2.0], [1, 2]),
        (np.array([1.0, 2.0]), [1, 2]),
        ([1, 2.0], [1, 2]),
        ([1, None], [1, 2]),
        ([1, "2"], [1, 2]),
        ([1, True], [1, 2]),
        (np.array([True, False]), [1, 2]),
        ([1, [2]], [1, 2]),
        ([1, 2**63], [1, 2]),
        ([1, 10**5000], [1, 2]),
        (np.array([1, 2**63], "u8"), [1, 2]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, 2]),
        (None, 1),
        ({1: 2}, [1]),
        ([1, 2], [1]),
        ([1, 2], 1),
        ([1, 2], [[1], [2]]),
        ([1, 2], [1, None]),
        ([1, 2], None),
        ([1, 2], [1, 2.5]),
        ([1, 2], [1, float("nan")]),
        ([1, 2], [1, 2**31]),
        ([1, 2], np.array([1, 2.0**31])),
        ([1, 2], [1, 2j]),
        ([1, 2], ["1", "2"]),
    ],
    ids=lambda _: "",
)
def test_a_bad_batch_changes_nothing(keys, values):
    table = DenseHashTable("int64", "int32", data={1: 10})
    for write in (table.insert, table.replace):
        with pytest.raises(shmrt.InvalidArgumentError):
            write(keys, values)
    assert dict(table) == {1: 10}


@pytest.mark.parametrize("keys", [["a", b"b"], ["a", 1], ["a", None], ["a", ["b"]], np.arange(2), b"ab"], ids=repr)
def test_text_keys_are_not_guessed(keys):
    table = DenseHashTable(str, "int64")
    with pytest.raises(TypeError, match="keys must be str"):
        table.assign_ids(keys)
    assert not table


def test_floats_are_rounded_but_integers_are_not():
    table = DenseHashTable("int64", "float32")
    table.insert([0, 1, 2, 3], [0.1, 2**24, float("inf"), 2**100])
    assert table.lookup(range(4)).tolist() == [np.float32(0.1), 2**24, float("inf"), 2**100]
    for lossy in ([2**24 + 1], [0.5, 2**24 + 1], np.array([2**63 - 1]), [1e300], [2**100 + 1], [10**400]):
        with pytest.raises(OverflowError):
            table.insert(range(len(lossy)), lossy)
    with pytest.raises(OverflowError):
        table[0] = 1e300
    with pytest.raises(OverflowError):
        DenseHashTable("int64", "bool").insert([1], [2])


def test_a_set_of_keys():
    seen = DenseHashTable(str, data=["a", "b" * 40])
    seen.insert({"c", "a"})
    assert seen.contains(["a", "z", "b" * 40]).tolist() == [True, False, True]
    assert (sorted(seen), seen["a"], seen.export()[1], seen.value_dtype) == (["a", "b" * 40, "c"], None, None, None)
    seen.replace(iter([["x"], ("y", "z")]))
    assert sorted(seen) == ["x", "y", "z"]
    for misuse in (lambda: seen.lookup(["x"]), lambda: seen.insert(["x"], [1]), lambda: seen.add(["x"], 1)):
        with pytest.raises(TypeError, match="set of keys"):
            misuse()


def test_the_mapping_interface():
    table = DenseHashTable("int32", "int64", key_shape=(2,))
    table.update({(n, -n): n for n in range(500)})
    assert table == {(n, -n): n for n in range(500)}
    assert list(zip(table.keys(), table.values(), strict=True)) == list(table.items())
    assert (table.setdefault((1, -1), 9), table.setdefault((1, 1), 9), table.pop((1, 1))) == (1, 9, 9)
    assert type(table[3, -3]) is int
    del table[0, 0]
    with pytest.raises(KeyError) as caught:
        del table[0, 0]
    assert caught.value.args == ((0, 0),)
    with pytest.raises(ValueError, match="one key"):
        table[[(1, -1)]]
    assert sorted(table.popitem()[1] for _ in range(499)) == list(range(1, 500))
    with pytest.raises(KeyError, match="empty"):
        table.popitem()


def test_ids_follow_the_contents():
    table = DenseHashTable(str, "uint8", data={"<pad>": 0, "the": 7})
    assert table.assign_ids(["new", "the", "newer", "new"]).tolist() == [8, 7, 9, 8]
    del table["newer"]
    assert table.assign_ids("newer") == 10
    table["<unk>"] = 20
    assert (table.setdefault("the", 99), table.assign_ids("newest")) == (7, 21)
    table.clear()
    with pytest.raises(OverflowError, match="no id left"):
        table.assign_ids(list(map(str, range(300))))
    assert dict(table) == {str(n): n for n in range(256)}
    with pytest.raises(TypeError, match="single integers"):
        DenseHashTable(str, "float32").assign_ids(["a"])


@pytest.mark.parametrize("batch_size", [1, 7, 1000, None])
def test_export_in_batches(batch_size):
    table = DenseHashTable("int64", str, data={n: str(n) for n in range(3000)})
    batches = table.export_batches(batch_size)
    table.replace({0: "new"})
    keys, values = zip(*batches, strict=True)
    assert 0 < min(map(len, keys)) <= max(map(len, keys)) <= (batch_size or 3000)
    assert sorted(zip(np.concatenate(keys), np.concatenate(values), strict=True)) == [(n, str(n)) for n in range(3000)]


def test_a_failed_replace_keeps_the_contents_and_frees_its_draft():
    table = DenseHashTable("int64", "int64", data={1: 1})
    before = table.stats()

    def batches(last):
        yield np.arange(50_000), np.arange(50_000)
        yield last()

    with pytest.raises(ZeroDivisionError):
        table.replace(batches(lambda: 1 / 0))
    assert table._segment.usage()["shared_bytes"] == before["shared_bytes"]
    with pytest.raises(shmrt.InvalidArgumentError, match="own stream"):
        table.replace(batches(table.clear))
    with pytest.raises(TypeError, match="tuple"):
        table.replace([[1, 2], [3, 4]])
    with pytest.raises(shmrt.InvalidArgumentError, match="two batches"):
        table.replace(((1, 2), (3, 4)))
    assert (dict(table), table.stats()) == ({1: 1}, before)


def test_a_stream_may_read_and_grow_the_table_that_it_replaces():
    table = DenseHashTable("int64", "int64", data=(range(500), range(500)))

    def doubled():
        for keys, values in list(table.export_batches(100)):
            table.insert(keys * 100 + np.arange(100)[:, None] + 1000, np.zeros((100, len(keys)), int))
            yield keys, 2 * values

    generation = table.stats()["generation"]
    table.replace(doubled())
    assert table == {n: 2 * n for n in range(500)}
    assert table.stats()["generation"] > generation


@pytest.mark.parametrize(
    "options",
    [
        {"key_dtype": "float32"},
        {"key_dtype": "bool"},
        {"key_dtype": object},
        {"key_dtype": "S8"},
        {"key_dtype": str, "key_shape": (2,)},
        {"key_shape": (0,)},
        {"value_dtype": "no such type"},
        {"value_dtype": "datetime64[s]"},
        {"value_dtype": None, "default_value": 0},
        {"value_dtype": str, "default_value": 0},
        {"value_shape": (-1,)},
        {"value_shape": (2**20, 2**20)},
        {"value_shape": (2**62, 2**62)},
        {"value_shape": (1,) * 100},
        {"value_shape": (2.5,)},
        {"value_shape": (2,), "default_value": [1, 2, 3]},
        {"default_value": 0.5},
        *({"initial_num_buckets": count} for count in (0, -4, 1000, 2**70, 16.0, True)),
        *({"max_load_factor": factor} for factor in (0, 1, -0.5, 1.5, float("nan"), "0.5")),
        {"max_load_factor": 1e-300, "data": {1: 1}},
        {"data": 5},
    ],
    ids=str,
)
def test_absurd_settings_are_refused(options, container):
    with pytest.raises(shmrt.InvalidArgumentError):
        DenseHashTable(**{"key_dtype": "int64", "value_dtype": "int64"} | options, shared_name="t", container=container)
    assert not shmrt.resources(container)


def test_an_attacher_must_agree_on_what_it_states(container):
    named = {"shared_name": "t", "container": container}
    DenseHashTable("int64", "float32", value_shape=(2,), default_value=float("nan"), max_load_factor=0.5, **named)
    same = DenseHashTable(np.int64, ">f4", value_shape=2, data=lambda: 1 / 0, **named)
    assert same.max_load_factor == 0.5
    assert np.isnan(same.lookup([1])).all()
    DenseHashTable("int64", "float32", default_value=[np.nan, np.nan], **named)
    for change in ({"key_dtype": "int32"}, {"value_shape": 3}, {"default_value": 0}, {"max_load_factor": 0.8}):
        with pytest.raises(shmrt.ResourceMismatchError, match=next(iter(change))):
            DenseHashTable(**{"key_dtype": "int64", "value_dtype": "float32", "value_shape": 2} | change, **named)


def test_readonly(container):
    made = DenseHashTable("int64", "int64", data={1: 1}, readonly=True, shared_name="t", container=container)
    for table in (made, shmrt.attach("t", container, readonly=True), pickle.loads(pickle.dumps(made))):
        assert table[1] == 1
        for method in ("insert", "add", "lookup_or_insert", "replace", "setdefault", "__setitem__"):
            with pytest.raises(shmrt.ReadOnlyError):
                getattr(table, method)(2, 2)
        for method in ("remove", "assign_ids", "pop", "__delitem__", "reserve", "restore"):
            with pytest.raises(shmrt.ReadOnlyError):
                getattr(table, method)(1)


def test_closed_and_unlinked_handles_raise(container):
    closed = DenseHashTable("int64", "int64", data={1: 1}, shared_name="t", container=container)
    gone = shmrt.attach("t", container)
    assert gone[1] == 1
    closed.unlink()
    for table, error in ((closed, shmrt.ResourceClosedError), (gone, shmrt.ResourceGoneError)):
        for call in (len, list, DenseHashTable.export, DenseHashTable.clear, lambda t: t[1], lambda t: t.add(1, 1)):
            with pytest.raises(error):
                call(table)
