"""What goes in comes out, and what cannot is refused."""

import datetime
import gc

import numpy as np
import pytest

import shmrt
from shmrt.staging import control
from tests.support.processes import in_child

GRID = np.arange(6000, dtype=np.float32).reshape(20, 300)
ARRAYS = {
    "empty": np.empty((0, 3), np.int16),
    "0-d": np.array(2.5),
    "half": GRID[:2].astype(np.float16),
    "strided": GRID[::2, ::-3],
    "tiny strided": GRID[:2, :2],
    "broadcast": np.broadcast_to(np.int8(3), (5, 4)),
    "fortran": np.asfortranarray(GRID),
    "big-endian": GRID.astype(">f8"),
    "datetime": np.array(["2020-01-01", "NaT"], "datetime64[ms]"),
    "structured": np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", (2,))]),
    "text": np.array(["a", "ünï"]),
    "large": np.arange(1 << 20),
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_round_trip(make, name, declared):
    array = ARRAYS[name]
    staging = make([array.dtype] if declared else None)
    staging.put(1, (array,) if declared else array)
    for value in (staging.peek(1), staging.take(1)):
        got = value[0] if declared else value
        assert (type(got), got.dtype, got.shape, got.tobytes()) == (
            np.ndarray,
            array.dtype,
            array.shape,
            array.tobytes(),
        )
        assert got.flags.writeable and got.flags.aligned


def test_nests_cross_every_start_method(staging, context):
    sparse = shmrt.SparseTensor([[0, 1]], [2.0], [2, 2])
    rest = {"n": 2**70, 3: [None, ("a\0", b"b")], "when": datetime.date(2020, 1, 1), "sparse": sparse}
    in_child(shmrt.OrderedStagingMap.put, staging, -(2**63), {"x": GRID, **rest}, context=context)
    key, value = staging.take_smallest()
    assert key == -(2**63)
    assert np.array_equal(value.pop("x"), GRID)
    assert value == rest


@pytest.mark.heavy
def test_torch_tensors_stay_tensors(make):
    import torch

    tensor = torch.arange(2000).to(torch.bfloat16)
    free, declared = make(), make(["bfloat16"])
    free.put(0, [tensor])
    declared.put(0, (tensor,))
    assert torch.equal(free.take(0)[0], tensor) and torch.equal(declared.take(0)[0], tensor)


def test_put_copies_and_peek_copies(staging):
    array = np.zeros(1000)
    staging.put(0, array)
    array[:] = 1
    staging.peek(0)[:] = 2
    assert not staging.take(0).any()


def test_named_components_come_and_go_separately(make):
    staging = make(["float32", "int64", "string"], shapes=[(None, 2), (), None], names=["x", "y", "text"])
    staging.put(5, {"y": 7})
    staging.put(5, {"text": ["a", "b\0"]})
    assert (len(staging), staging.incomplete_size()) == (0, 1)
    with pytest.raises(TimeoutError):
        staging.peek(5, ["y"], timeout=0)
    staging.put(5, [[[1, 2]]], indices=[0])
    assert (len(staging), staging.incomplete_size()) == (1, 0)
    assert staging.take(5, ["y"]) == {"y": 7}
    with pytest.raises(shmrt.InvalidArgumentError, match="taken already"):
        staging.take(5)
    rest = staging.take(5, [0, 2])
    assert rest["x"].dtype == np.float32 and rest["text"].tolist() == ["a", "b\0"]
    assert len(staging) == staging.stats()["bytes"] == 0


def test_smallest_passes_over_entries_that_lack_the_components(make):
    staging = make(["int64", "int64"])
    for key in (1, 2, 3):
        staging.put(key, (key, -key))
    assert [staging.take_smallest([0])[0] for _ in range(2)] == [1, 2]
    staging.put(0, (0, 0))
    assert [staging.take_smallest([0])[0] for _ in range(2)] == [0, 3]
    assert [staging.take_smallest([1])[0] for _ in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("value", "indices", "message"),
    [
        ((np.zeros(2), 1), None, "float32 but got float64"),
        (([1, 2], 1.5), None, "cannot be stored as int8"),
        (([1, 2], 300), None, "cannot be stored as int8"),
        (([1, 2, 3], 1), None, r"shape \(2,\) but has \(3,\)"),
        (([1, 2],), None, "2 component"),
        ((1,), [2], "indices"),
        ((1, [1, 2]), [1, 0], "indices"),
        ((), [], "indices"),
    ],
)
def test_rejected_put_changes_nothing(make, value, indices, message):
    staging = make(["float32", "int8"], shapes=[(2,), ()])
    with pytest.raises(shmrt.InvalidArgumentError, match=message):
        staging.put(0, value, indices)
    assert len(staging) == staging.incomplete_size() == staging.stats()["bytes"] == 0


@pytest.mark.parametrize("key", [1.0, "1", None, 2**63, -(2**63) - 1, np.uint64(2**63), np.arange(2)])
def test_bad_keys_are_refused(staging, key):
    for call in (lambda: staging.put(key, 0), lambda: staging.take(key), lambda: staging.skip(key)):
        with pytest.raises(shmrt.InvalidArgumentError, match="staging key"):
            call()


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_bad_timeouts_are_refused(staging, timeout):
    with pytest.raises(shmrt.InvalidArgumentError, match="timeout"):
        staging.put(0, 0, timeout=timeout)
    assert len(staging) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": -1},
        {"memory_limit": 1.5},
        {"producers": 0},
        {"dtypes": []},
        {"dtypes": ["nonsense"]},
        {"dtypes": ["int8"] * 65},
        {"names": ["a"]},
        {"dtypes": ["int8"] * 2, "names": ["a", "a"]},
        {"dtypes": ["int8"], "shapes": [(1,), (2,)]},
        {"dtypes": ["int8"], "shapes": [(1,) * 100]},
        {"backing": "memfd", "shared_name": "x"},
    ],
    ids=str,
)
def test_bad_settings_are_refused(options):
    with pytest.raises(shmrt.InvalidArgumentError):
        shmrt.OrderedStagingMap(**options)


def test_stated_settings_must_agree_and_the_rest_are_adopted(make, container):
    naming = {"shared_name": "s", "container": container}
    make(["int8"], capacity=2, producers=3, **naming)
    assert (make(**naming).capacity, shmrt.attach("s", container).dtypes) == (2, (np.int8,))
    with pytest.raises(shmrt.ResourceMismatchError, match=r"capacity=2.*capacity=4"):
        make(capacity=4, **naming)
    with pytest.raises(shmrt.ResourceMismatchError, match=r"int8.*int16"):
        make(["int16"], **naming)


def test_readonly_handle_only_looks(make, container):
    make(shared_name="s", container=container).put(0, "x")
    viewer = shmrt.attach("s", container, readonly=True)
    for call in (lambda: viewer.put(1, 1), lambda: viewer.take(0), viewer.clear, viewer.finish, viewer.unlink):
        with pytest.raises(shmrt.ReadOnlyError):
            call()
    assert (viewer.peek(0), viewer.keys(), 0 in viewer) == ("x", [0], True)


@pytest.mark.parametrize(
    "edit",
    [
        lambda value: value.update(x=np.ones(900)),
        lambda value: value.update(other=1),
        lambda value: value.pop("x"),
        lambda value: value["nested"][0].__setitem__(0, 5),
    ],
)
def test_replacing_a_reserved_array_publishes_nothing(staging, edit):
    blanks = {"x": shmrt.Blank(900, "float64"), "nested": ([shmrt.Blank((), "int8")],)}
    with pytest.raises(shmrt.InvalidArgumentError, match="in place"), staging.reserve_like(0, blanks) as value:
        edit(value)
    assert staging.keys() == []
    with staging.reserve_like(0, blanks) as value:
        value["x"][:] = 1
        value["x"] += 1
    assert staging.take(0)["x"].sum() == 1800


def test_reserve_gives_the_form_that_it_was_asked_in(make):
    free, declared = make(), make(["int8", "float32"], shapes=[(2,), (900,)], names=["a", "b"])
    with free.reserve(0, (2, 3), "int8") as array:
        array[:] = 1
    with free.reserve(1, [(2,), ()], ["int8", "float32"]) as (first, second):
        first[:], second[...] = 2, 3
    with free.reserve_like(2, {"x": shmrt.Blank((900,), "float32"), "id": "abc"}) as value:
        value["x"][:] = 4
    with declared.reserve(3) as arrays:
        arrays["a"][:], arrays["b"][:] = 5, 6
        assert len(declared) == 0
    assert not arrays["b"].flags.writeable
    assert free.take(0).tolist() == [[1] * 3] * 2
    assert [part.tolist() for part in free.take(1)] == [[2, 2], 3]
    assert (free.peek(2)["x"].sum(), free.peek(2)["id"]) == (3600, "abc")
    assert {name: part.sum() for name, part in declared.take(3).items()} == {"a": 10, "b": 5400}


@pytest.mark.parametrize("shape", [(2**40,), (2**31, 2**31), (-1,), (1,) * 100])
def test_absurd_reservations_are_refused_at_once(staging, shape):
    with pytest.raises((shmrt.InvalidArgumentError, shmrt.SharedMemoryFullError)), staging.reserve(0, shape, "int8"):
        pass
    assert staging.stats()["shared_bytes"] < 1 << 20


class Moody:
    willing = False

    def __reduce__(self):
        return rebuild_moody, ()


def rebuild_moody():
    return 1 / Moody.willing


def test_value_that_will_not_unpickle_is_not_lost(staging, monkeypatch):
    staging.put(4, [Moody()])
    with pytest.raises(shmrt.UnreadableEntryError, match="ZeroDivisionError") as caught:
        staging.take_smallest()
    monkeypatch.setattr(Moody, "willing", True)
    assert (caught.value.key, caught.value.load()) == (4, [1])


def test_finalizers_never_meet_the_lock(staging):
    owners, thresholds = [], gc.get_threshold()
    gc.callbacks.append(watch := lambda *_: owners.append(control.glance(staging._board)["lock_holder"]))
    gc.set_threshold(1)
    try:
        for key in range(2):
            litter = [(key,) * size for size in range(2, 8) for _ in range(2100)]  # empties the tuples' free lists
            staging.put(key, {"x": GRID})
            with staging.claim():
                len(staging), staging.keys(), staging.stats(), staging.skip(-1), staging.clear()
            del litter
    finally:
        gc.callbacks.remove(watch)
        gc.set_threshold(*thresholds)
    assert set(owners) == {None}
