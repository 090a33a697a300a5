import collections
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import shmrt
from shmrt import RaggedTensor, SparseTensor, snapshot
from shmrt.snapshot import TensorSpec
from tests.snapshot.support import DATASETS, plain, plain_list
from tests.support.processes import Child, in_child, run_python, unshare
from tests.support.stepping import at_each_system_call

NAMES = sorted(path.name for path in DATASETS.iterdir())

pytestmark = pytest.mark.filterwarnings("ignore:.*stored_index")
FORMATS = [(2, "none"), (2, "gzip"), (2, "zlib"), (2, "snappy"), (1, "snappy"), (1, "none"), (1, "gzip")]
Pair = collections.namedtuple("Pair", "z a")


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(("version", "compression"), FORMATS)
def test_every_dataset_survives_a_rewrite(version, compression, tmp_path):
    for name in NAMES:
        original = snapshot.read(DATASETS / name)
        assert snapshot.write(tmp_path, original, version=version, compression=compression, shards=2) == len(original)
        again = snapshot.read(tmp_path)
        assert plain_list(again) == plain_list(again[:]) == plain_list(original), name
        assert (again.version, again.compression or "none") == (version, compression) or name == "empty"
        assert len(files_in(tmp_path)) == 3


@pytest.mark.parametrize("name", ["basic_none", "dtypes", "strings", "variable_shapes"])
def test_our_bytes_are_tensorflows(name, tmp_path):
    snapshot.write(tmp_path, snapshot.read(DATASETS / name))
    (ours,), (theirs,) = tmp_path.rglob("*.snapshot"), (DATASETS / name).rglob("*.snapshot")
    assert ours.read_bytes() == theirs.read_bytes()


def test_python_values_become_tensors_and_shapes_widen(tmp_path):
    def element(size):
        return {
            "pair": Pair(size, 0.1),
            "text": ("é\0", [b"a\0", "b"][:size]),
            "swapped": np.arange(4, dtype=">i2")[::2],
            "rank": np.ones([2] * size, bool),
            "sparse": scipy.sparse.eye_array(2, 1 + size),
            "none": None,
        }

    snapshot.write(tmp_path, [element(2), element(0)])
    data = snapshot.read(tmp_path)
    assert data.spec == {
        "pair": (TensorSpec((), "int64"), TensorSpec((), "float64")),
        "text": (TensorSpec((), "string"), TensorSpec((None,), "string")),
        "swapped": TensorSpec((2,), "int16"),
        "rank": TensorSpec(None, "bool"),
        "sparse": TensorSpec((2, None), "float64", "sparse"),
        "none": None,
    }
    first = data[0]
    assert (first["pair"], first["text"][0], first["text"][1].tolist()) == ((2, 0.1), "é\0".encode(), [b"a\0", b"b"])
    assert first["swapped"].tolist() == [0, 2]


def test_a_stated_spec_converts_and_checks(tmp_path):
    spec = {"x": TensorSpec((None,), "float32"), "y": TensorSpec((), "uint8")}
    snapshot.write(tmp_path, [], spec=spec)
    assert snapshot.read(tmp_path).spec == spec and list(snapshot.read(tmp_path)) == []
    snapshot.write(tmp_path, [{"x": [1, 2], "y": 3}], spec=spec)
    assert plain(snapshot.read(tmp_path)[0]) == plain({"x": np.array([1, 2], "f4"), "y": np.uint8(3)})
    for wrong in ({"x": [[1]], "y": 3}, {"x": [1], "y": 300}, {"x": ["a"], "y": 3}):
        with pytest.raises(shmrt.InvalidTypeError, match="element 0"):
            snapshot.write(tmp_path, [wrong], spec=spec)


def cycle():
    nest = {}
    nest["again"] = nest
    return nest


@pytest.mark.parametrize(
    ("elements", "complaint"),
    [
        ([1, 1.5], "element 1.*float64.*int64"),
        ([{"a": 1}, {"b": 1}], "keys"),
        ([(1, 2), (1,)], "tuple of 2"),
        ([Pair(1, 2), (1, 2)], "fields"),
        ([(1, None), (1, 2)], "expected None"),
        ([1, (1,)], "expected a tensor"),
        ([[1], SparseTensor([[0]], [1], [1])], "sparse"),
        ([{1: 1}], "keys of its dicts"),
        ([None], "at least one tensor"),
        ([[[1], [1, 2]]], "rectangular"),
        ([object()], "not a number or string"),
        ([2**70], "not a number or string"),
        ([["a", 1]], "not a number or string"),
        (["\ud800"], "not valid Unicode"),
        ([np.datetime64("2020")], "no dtype for datetime64"),
        ([np.ma.masked_less([1, 2], 2)], "lose its mask"),
        ([cycle()], "contains itself"),
        ({"a": [1]}, "iterable of elements"),
    ],
)
def test_bad_elements_are_named_and_change_nothing(elements, complaint, tmp_path):
    snapshot.write(tmp_path, [7])
    before = files_in(tmp_path)
    with pytest.raises(shmrt.InvalidArgumentError, match=complaint):
        snapshot.write(tmp_path, elements)
    assert list(snapshot.read(tmp_path)) == [7] and files_in(tmp_path) == before


@pytest.mark.parametrize(
    "options",
    [{"version": 3}, {"compression": "AUTO"}, {"version": 1, "compression": "zlib"}, {"shards": 0}, {"spec": 1}],
)
def test_bad_options(options, tmp_path):
    with pytest.raises(shmrt.InvalidArgumentError):
        snapshot.write(tmp_path, [1], **options)
    assert not files_in(tmp_path)


def test_an_error_in_the_input_passes_through(tmp_path):
    snapshot.write(tmp_path, [7])
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        snapshot.write(tmp_path, (path.stat().st_ino for path in (tmp_path, tmp_path / "absent")))
    assert not isinstance(caught.value, shmrt.ShmrtError)
    assert list(snapshot.read(tmp_path)) == [7]


def test_a_snapshot_can_replace_itself_and_spares_other_files(tmp_path):
    folder = shutil.copytree(DATASETS / "multi_shard", tmp_path / "data")
    stale = snapshot.read(folder)
    snapshot.write(folder, ({"n": number} for number in stale))
    assert [element["n"] for element in snapshot.read(folder)] == list(range(14))
    assert "expected.json" in files_in(folder) and len(files_in(folder)) == 4
    with pytest.raises(shmrt.PathNotFoundError, match="saved again"):
        list(stale)


@pytest.mark.parametrize("new", [[3, 4], [{"other": b"spec"}]], ids=["same spec", "new spec"])
def test_a_kill_at_any_step_leaves_the_old_data_or_the_new(new, tmp_path):
    seen = []
    for death in at_each_system_call():
        snapshot.write(tmp_path, [1, 2])
        assert len(files_in(tmp_path)) == 3 and not any(path.is_symlink() for path in tmp_path.iterdir())
        death.during(lambda: snapshot.write(tmp_path, new))
        seen.append(list(snapshot.read(tmp_path)))
    # The allocator's own calls vary from turn to turn, so the switch need not fall at one place.
    assert seen.index(new) > 10 and seen[-1] == new and all(outcome in ([1, 2], new) for outcome in seen)


def write_slowly(pipe, folder):
    snapshot.write(folder, (pipe.send(None) or pipe.recv() for _ in range(2)))


def test_of_two_writers_the_last_to_finish_wins(tmp_path):
    with Child(write_slowly, tmp_path, talks=True) as slow:
        slow.receive()
        slow.send(b"a")
        slow.receive()
        snapshot.write(tmp_path, [1])
        assert list(snapshot.read(tmp_path)) == [1]
        slow.send(b"b")
        slow.result()
    assert list(snapshot.read(tmp_path)) == [b"a", b"b"] and len(os.listdir(tmp_path)) == 3


@pytest.mark.heavy
@pytest.mark.parametrize(("version", "compression"), FORMATS)
def test_tensorflow_loads_what_we_write(version, compression, tmp_path):
    import tensorflow as tf

    narrow = RaggedTensor(np.ones((3, 2), "f4"), np.array([0, 1, 3], "i4"))
    sources = {name: snapshot.read(DATASETS / name) for name in NAMES} | {"narrow": [narrow, narrow[:1]]}
    if (version, compression) == (1, "snappy"):
        del sources["variable_shapes"]  # in this format TensorFlow crashes on an array of size zero
    for name, elements in sources.items():
        snapshot.write(tmp_path / name, elements, version=version, compression=compression)
        options = {} if compression == "none" else {"compression": compression.upper()}
        assert plain_list(tf.data.Dataset.load(str(tmp_path / name), **options)) == plain_list(elements), name


@pytest.mark.heavy
def test_we_read_what_this_tensorflow_writes(tmp_path):
    import tensorflow as tf

    numbers = tf.data.Dataset.range(1, 9)
    sparse = numbers.map(lambda n: tf.sparse.from_dense(tf.range(n) % 3))
    ragged = numbers.map(lambda n: tf.ragged.range(tf.range(n), row_splits_dtype=tf.int32))
    datasets = [
        sparse.batch(2).batch(2),
        ragged.batch(3),
        ragged.batch(2).batch(2),
        numbers.map(lambda n: tf.ones((n, 2))).ragged_batch(3),
        tf.data.Dataset.from_tensor_slices(tf.ragged.constant([["a", "b" * 200], [], ["c"]])),
    ]
    for number, dataset in enumerate(datasets):
        dataset.save(str(tmp_path / str(number)))
        assert plain_list(snapshot.read(tmp_path / str(number))) == plain_list(dataset), number

    some = tf.data.Dataset.from_tensors(tf.experimental.Optional.from_value({"a": tf.constant(3)}))
    none = tf.data.Dataset.from_tensors(tf.experimental.Optional.empty({"a": tf.TensorSpec((), tf.int32)}))
    some.concatenate(none).save(str(tmp_path / "optional"))
    assert list(snapshot.read(tmp_path / "optional")) == [{"a": 3}, None]

    pairs = numbers.map(lambda n: (n, n * n))
    for name, options in {"default": {}, "by parity": {"shard_func": lambda n, _: n % 2}}.items():
        list(pairs.snapshot(str(tmp_path / name), **options))
        stored_index = True if name == "default" else None  # with one CPU there is one shard, which leaves doubt
        assert sorted(snapshot.read(tmp_path / name, stored_index=stored_index)) == list(pairs.as_numpy_iterator())


@pytest.mark.heavy
def test_tensorflows_files_do_not_say_whose_the_counting_component_is(tmp_path):
    import tensorflow as tf

    values = tf.data.Dataset.from_tensor_slices([0.5] * 7)
    list(values.snapshot(str(tmp_path / "hidden")))
    list(values.enumerate().snapshot(str(tmp_path / "own"), shard_func=lambda n, _: n % os.cpu_count()))
    hidden, own = (
        snapshot.read(tmp_path / "hidden", stored_index=True),
        snapshot.read(tmp_path / "own", stored_index=False),
    )
    assert list(own) == [(n, *element) for n, element in enumerate(hidden)]
    files = [[file.read_bytes() for file in sorted(data.run.rglob("*.snapshot"))] for data in (hidden, own)]
    assert files[0] == files[1] and hidden.run.parent.name == own.run.parent.name  # the pipeline's hash too


def test_lists_of_large_integers_are_not_rounded(tmp_path):
    snapshot.write(tmp_path, [[2**63 + 1, 1]])
    assert snapshot.read(tmp_path)[0].tolist() == [2**63 + 1, 1]
    with pytest.raises(shmrt.InvalidTypeError):
        snapshot.write(tmp_path, [[2**63 + 1, -1]])


def test_minus_one_is_a_size_that_varies():
    assert snapshot.TensorSpec([-1, 2], "int32") == snapshot.TensorSpec((None, 2), "int32")
    with pytest.raises(shmrt.InvalidArgumentError, match="negative"):
        snapshot.TensorSpec((-2,), "int32")


def test_a_disk_that_fills_at_any_step(tmp_path):
    source = """
        import errno, os, subprocess, sys, pytest, shmrt
        disk = sys.argv[1]
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
        shmrt.snapshot.write(disk, [7])
        staging, before = shmrt.OrderedStagingMap(), sorted(os.listdir(disk))
        staging.put(1, bytes(5000))
        sizes = [f"size={pages * 4}k" for pages in range(3, 8)]
        for limit in sizes + [f"size=1m,nr_inodes={files}" for files in range(6, 16)]:
            subprocess.run(["mount", "-o", f"remount,{limit}", disk], check=True)
            with pytest.raises(shmrt.PathAccessError, match=f"{disk}.*No space") as caught:
                shmrt.snapshot.save_staging(disk, staging)
            assert caught.value.errno == errno.ENOSPC
            assert list(shmrt.snapshot.read(disk)) == [7] and sorted(os.listdir(disk)) == before, limit
    """
    run_python(source, tmp_path, prefix=unshare("--mount"))


def use_as_an_ordinary_user(folder):
    if os.geteuid() == 0:
        os.setuid(65534)
    assert snapshot.read(folder / "read-only")[:] == [7]
    with pytest.raises(shmrt.PathAccessError, match=r"read-only.*Permission denied"):
        snapshot.write(folder / "read-only", [8])
    for name in ("closed", "closed data"):
        with pytest.raises(shmrt.PathAccessError, match=f"{name}.*Permission denied"):
            snapshot.read(folder / name)


def test_folders_that_the_user_may_not_write_or_read():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        (folder := Path(name)).chmod(0o755)
        for name, mode in {"read-only": 0o555, "closed": 0, "closed data": 0o755}.items():
            snapshot.write(folder / name, [7])
            (folder / name).chmod(mode)
        next((folder / "closed data").rglob("*.snapshot")).chmod(0)
        assert list(snapshot.read(folder / "read-only")) == [7]  # and the child finds its modules loaded
        in_child(use_as_an_ordinary_user, folder)


def test_a_folder_that_cannot_be_made(tmp_path):
    with pytest.raises(shmrt.PathAccessError, match=r"cannot save to .* too long"):
        snapshot.write(tmp_path / ("x" * 300), [1])
