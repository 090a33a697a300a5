import pickle

import numpy as np
import pandas
import pyarrow
import pytest

import shmrt
from shmrt import SharedList, SharedTensor, TensorMapper
from tests.support.processes import Child, in_child, private_memory, run_python
from tests.support.stepping import at_each_system_call

RECORDS = ["", "a\0", "é\ud800", b"", b"\xff", 0, -(2**63), 2**63, True, None, 1.5, ("path.jpg", 3), {"boxes": [1]}]


def increment(tensor):
    tensor.numpy()[...] += 1


def test_a_tensor_is_shared_with_children(context):
    with SharedTensor((2, 3), "int32", data=[1, 2, 3]) as tensor:
        in_child(increment, tensor, context=context)
        assert np.array(tensor).tolist() == [[2, 3, 4]] * 2


def test_a_tensor_is_shared_with_unrelated_processes(container):
    tensor = SharedTensor(3, "bfloat16", shared_name="weights", container=container)
    run_python("import shmrt, sys; shmrt.attach('weights', sys.argv[1])[1] = 1.5", container)
    assert tensor[:].tolist() == [0, 1.5, 0]
    assert TensorMapper.for_dtype("bfloat16").map_dense(tensor.raw())[1] == 1.5
    with pytest.raises(shmrt.ResourceMismatchError, match=r"bfloat16.*float32"):
        SharedTensor(3, "float32", shared_name="weights", container=container)


@pytest.mark.parametrize(
    "array", [np.array(5), np.zeros((0, 2)), np.arange(6, dtype=">i2")[::2], np.ones(2, "u1,M8[s]")], ids=repr
)
def test_from_array(array):
    with SharedTensor.from_array(array) as tensor:
        assert tensor.numpy().dtype == array.dtype and np.array_equal(tensor, array)
        assert tensor.numpy().flags.aligned


def test_arrays_outlive_the_tensor(container):
    tensor = SharedTensor(1 << 20, "uint8", "gone", container, data=7)
    other, array, exported = shmrt.attach("gone", container), tensor.numpy(), np.from_dlpack(tensor)
    tensor.unlink()
    with pytest.raises(shmrt.ResourceClosedError):
        tensor.numpy()
    with pytest.raises(shmrt.ResourceGoneError):
        other[0]
    del tensor, other
    array[-1] = 8
    assert exported.sum() == (7 << 20) + 1


def test_a_readonly_handle_cannot_write(container):
    reader = SharedTensor(2, "int8", "r", container, data=3, readonly=True)
    for handle in (reader, shmrt.attach("r", container, readonly=True)):
        with pytest.raises(shmrt.ReadOnlyError):
            handle[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            handle.numpy().flags.writeable = True
        assert handle[0] == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda **name: SharedTensor(2, "string", **name),
        lambda **name: SharedTensor((2**40, 2**20), "int8", **name),
        lambda **name: SharedTensor(2, "int8", data=[1, 2, 3], **name),
        lambda **name: SharedTensor(2, "int8", data=[1, 300], **name),
        lambda **name: SharedList("abc", **name),
        lambda **name: SharedList(5, **name),
        lambda **name: SharedList(pandas.DataFrame({"a": [1]}), **name),
        lambda **name: SharedList([1, lambda: 2], **name),
    ],
)
def test_bad_arguments_leave_nothing(make, container):
    with pytest.raises(shmrt.InvalidArgumentError):
        make(shared_name="bad", container=container)
    assert not shmrt.resources(container)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_pytorch_shares_the_memory(dtype):
    import torch

    with SharedTensor((2, 2), getattr(torch, dtype)) as tensor:
        exported, direct = torch.from_dlpack(tensor), tensor.torch()
        exported[0, 1] = 1
        assert tensor[0, 1] == 1
    assert direct[0, 1] == 1 and direct.dtype == exported.dtype == getattr(torch, dtype)


def test_a_list_behaves_like_its_records(context):
    with SharedList(iter(RECORDS * 20)) as shared:
        assert repr(list(shared)) == repr(in_child(list, shared, context=context)) == repr(RECORDS * 20)
        assert shared[-1] == RECORDS[-1] and shared[np.int32(1)] == "a\0" and shared[4:1:-2] == RECORDS[4:1:-2]
        assert shared[[2, -2]] == shared.__getitems__(np.array([2, -2])) == [RECORDS[2], RECORDS[-2]]
        assert (shared.index(None), shared.count("a\0"), b"\xff" in shared, shared.__getitems__([])) == (
            9,
            20,
            True,
            [],
        )
        assert len(pickle.dumps(shared)) < 300 and shared.stats()["entries"] == 260
        for index in (260, -261, 2**70, [0, 260]):
            with pytest.raises(shmrt.OutOfRangeError):
                shared[index]
        for index in (1.0, "a", None, np.array([True, False])):
            with pytest.raises(shmrt.InvalidTypeError):
                shared[index]
    with pytest.raises(shmrt.ResourceClosedError):
        shared[0]


@pytest.mark.parametrize("column", [np.array, pandas.Series, pyarrow.array, lambda items: lambda: items])
@pytest.mark.parametrize("items", [["a", "bc"], [1, 2], []])
def test_columns_become_python_values(column, items):
    with SharedList(column(items)) as shared:
        assert repr(list(shared)) == repr(items)


def test_a_named_list_is_built_once_and_never_stale(container):
    first = SharedList(["a", "b"], "paths", container)
    assert list(SharedList(pytest.fail, "paths", container)) == list(SharedList(["a", "b"], "paths", container))
    for other in (["a"], ["a", "c"]):
        with pytest.raises(shmrt.ResourceMismatchError, match="differ"):
            SharedList(other, "paths", container)
    SharedList(["c"], "paths", container, if_exists="replace")
    assert list(shmrt.attach("paths", container)) == ["c"]
    with pytest.raises(shmrt.ResourceGoneError):
        first[0]


def test_a_killed_creator_leaves_a_whole_list_or_none(container):
    SharedList(["warm"]).close()
    for death in at_each_system_call():
        death.during(lambda: SharedList(["a", "b"], "list", container))
        shared = SharedList(lambda: ["c"], "list", container)
        assert list(shared) in (["a", "b"], ["c"])
        shared.unlink()


def read_everything(shared):
    before = private_memory()
    total = sum(len(shared[index]) for index in range(len(shared))) + sum(map(len, shared))
    return total, private_memory() - before


def test_readers_of_a_million_strings_gain_no_private_memory():
    with SharedList(f"/data/train/{number:07}.jpg" for number in range(1_000_000)) as shared:
        workers = [Child(read_everything, shared) for _ in range(4)]
        for worker in workers:
            with worker:
                total, gained = worker.result()
            assert total == 46_000_000 and gained < 5_000_000


def test_a_named_list_of_pickled_records_is_not_served_stale(container):
    def records(label=0, box=1.0, twice=("ab",) * 2):
        return [("cat.jpg", label), {"boxes": np.array([box, np.nan]), "score": float("nan")}, object(), twice]

    with shmrt.SharedList(records(), "samples", container):
        shmrt.SharedList(records(twice=("ab", "AB".lower())), "samples", container).close()  # equal, but other bytes
        for changed in (records(label=1), records(box=2.0), records(twice=("ab",))):
            with pytest.raises(shmrt.ResourceMismatchError):
                shmrt.SharedList(changed, "samples", container)


def test_a_read_only_tensor_is_not_exported_for_writing(container):
    with SharedTensor(2, "int8", shared_name="t", container=container, temporary=True):
        reader = shmrt.attach("t", container, readonly=True)
        with reader, pytest.raises(shmrt.ReadOnlyError):
            reader.__dlpack__()


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["int64", "bfloat16"])
def test_a_list_of_views_does_not_repeat_their_storage(dtype):
    import torch

    rows = torch.arange(32_000).reshape(2000, 16).to(getattr(torch, dtype))
    with SharedList(zip(rows, rows[:, 3], strict=True)) as records:
        assert records.stats()["shared_bytes"] < 2000 * 1000
        row, label = records[7]
        assert torch.equal(row, rows[7]) and torch.equal(label, rows[7, 3])
        row += 1
        assert torch.equal(records[7][0], rows[7])
