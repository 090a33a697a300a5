import multiprocessing
import os
import pickle
import random
import re
import resource
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

import shmrt
from shmrt import snapshot
from shmrt.snapshot import formats, index, tensors
from shmrt.snapshot.protos import messages
from tests.snapshot.support import DATASETS, expectations, plain_list
from tests.support.processes import Child, in_child

NAMES = sorted(path.name for path in DATASETS.iterdir())

pytestmark = pytest.mark.filterwarnings("ignore:.*stored_index")


def copy_of(name, tmp_path):
    folder = shutil.copytree(DATASETS / name, tmp_path / "données [1]")
    live = snapshot.read(folder).run
    return folder, sorted(live.rglob("*.snapshot"))


def assert_refused(folder, culprit):
    """Both ways of reading raise, and name the file."""
    for use in (lambda data: [element for element in data], lambda data: data[:]):  # noqa: C416 (list() calls len)
        with pytest.raises(shmrt.CorruptDataError, match=re.escape(str(culprit))):
            use(snapshot.read(folder))


@pytest.mark.parametrize("order", ["round_robin", "sequential"])
@pytest.mark.parametrize("name", NAMES)
def test_what_tensorflow_wrote(name, order):
    expected, data = expectations(name), snapshot.read(DATASETS / name, order=order)
    elements = expected["elements"]
    elements = [elements[position] for position in expected["orders"][order]] if "orders" in expected else elements
    assert plain_list(data) == plain_list(data[:]) == plain_list(pickle.loads(pickle.dumps(data))) == elements
    summary = data.summary()
    assert (summary["version"], summary["elements"]) == (expected["format_version"], len(elements))
    assert summary["compression"] == (expected["compression"] and expected["compression"].lower())
    assert summary["stored_index"] == expected.get("stored_index", False)


def test_all_the_datasets_are_here():
    assert len(NAMES) == 24


def test_elements_are_writable_and_picklable():
    element = snapshot.read(DATASETS / "nested")[1]
    assert pickle.loads(pickle.dumps(element))["pair"]._fields == ("z", "a")
    number, matrix = snapshot.read(os.fsencode(DATASETS / "basic_none"))[-1]
    assert type(number) is np.int64 and matrix.flags.writeable and matrix.flags.aligned


def test_without_a_spec_elements_are_tuples(tmp_path):
    folder, _ = copy_of("sparse", tmp_path)
    (folder / "dataset_spec.pb").unlink()
    assert plain_list(sparse for (sparse,) in snapshot.read(folder)) == expectations("sparse")["elements"]


def test_the_stored_index_can_be_kept():
    assert [element[0] for element in snapshot.read(DATASETS / "snapshot_default", stored_index=False)] == [*range(6)]


def as_from_dataset_snapshot(path, elements, shards):
    snapshot.write(path, elements, shards=shards)
    (path / "dataset_spec.pb").unlink()
    metadata = messages.SnapshotMetadata.FromString((path / "snapshot.metadata").read_bytes())
    metadata.graph_hash, metadata.num_elements = "1", 0
    (path / "snapshot.metadata").write_bytes(metadata.SerializeToString())
    return path


@pytest.mark.filterwarnings("error")
def test_a_counting_component_is_never_dropped_silently(tmp_path):
    counting = [(number, 0.5) for number in range(7)]
    with pytest.raises(shmrt.InvalidArgumentError, match="stored_index=False"):
        snapshot.read(as_from_dataset_snapshot(tmp_path, counting, shards=1))
    assert list(snapshot.read(tmp_path, stored_index=False)) == counting
    with pytest.warns(UserWarning, match="stored_index=False") as caught:
        assert list(snapshot.read(as_from_dataset_snapshot(tmp_path, counting, shards=3))) == [(0.5,)] * 7
    assert caught[0].filename == __file__
    assert list(snapshot.read(tmp_path, stored_index=True)) == [(0.5,)] * 7
    assert list(snapshot.read(as_from_dataset_snapshot(tmp_path, counting[1:], shards=1))) == counting[1:]
    with pytest.warns(UserWarning), pytest.raises(shmrt.CorruptDataError, match="stored_index=False"):
        list(snapshot.read(as_from_dataset_snapshot(tmp_path, [*counting, (9, 0.5)], shards=2)))


def test_wrong_paths_and_positions(tmp_path):
    with pytest.raises(shmrt.PathNotFoundError, match="does not exist"):
        snapshot.read(tmp_path / "nothing")
    with pytest.raises(shmrt.PathNotFoundError, match=r"snapshot\.metadata is missing"):
        snapshot.read(tmp_path)
    with pytest.raises(shmrt.InvalidArgumentError, match="is a file"):
        snapshot.read(DATASETS / "empty" / "snapshot.metadata")
    with pytest.raises(shmrt.InvalidArgumentError, match="Pass the folder of one"):
        snapshot.read(DATASETS)
    data = snapshot.read(DATASETS / "basic_none")
    for position in (6, -7, 2**63, 2**70):
        with pytest.raises(shmrt.OutOfRangeError):
            data[position]
    with pytest.raises(shmrt.InvalidTypeError):
        data[1.0]


def test_an_unfinished_save(tmp_path):
    folder, _ = copy_of("basic_none", tmp_path)
    metadata = messages.SnapshotMetadata.FromString((folder / "snapshot.metadata").read_bytes())
    metadata.finalized = False
    (folder / "snapshot.metadata").write_bytes(metadata.SerializeToString())
    assert_refused(folder, folder / "snapshot.metadata")


@pytest.mark.parametrize("which", [0, -1])
@pytest.mark.parametrize("name", ["multi_shard", "snapshot_default", "checkpointed", "basic_none", "v1_none"])
def test_a_missing_shard(name, which, tmp_path):
    folder, files = copy_of(name, tmp_path)
    run = snapshot.read(folder).run
    shutil.rmtree(files[which].parent)
    assert_refused(folder, run)


@pytest.mark.parametrize(("name", "which"), [("checkpointed", 0), ("checkpointed", 1), ("multi_shard", 1)])
def test_a_missing_file(name, which, tmp_path):
    folder, files = copy_of(name, tmp_path)
    files[which].unlink()
    assert_refused(folder, files[which])


@pytest.mark.parametrize("name", ["basic_none", "basic_gzip", "basic_zlib", "basic_snappy", "snapshot_default"])
def test_a_file_cut_anywhere(name, tmp_path):
    folder, (file, *_) = copy_of(name, tmp_path)
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        assert_refused(folder, file)


@pytest.mark.parametrize("name", ["v1_none", "v1_gzip", "v1_snappy"])
def test_a_version_1_file_cut_inside_an_element(name, tmp_path):
    folder, (file,) = copy_of(name, tmp_path)
    whole = file.stat().st_size
    for size in reversed(range(1, whole)):
        os.truncate(file, size)
        try:
            count = len(list(snapshot.read(folder)))
        except shmrt.CorruptDataError as error:
            assert str(file) in str(error)
        else:  # TensorFlow records no count here, so a cut between two elements cannot be seen
            assert name != "v1_gzip" and abs(size - count * whole / 4) < 8


def test_any_flipped_byte_fails_a_checksum(tmp_path):
    folder, (file,) = copy_of("basic_none", tmp_path)
    whole = file.read_bytes()
    for position in range(len(whole)):
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        assert_refused(folder, file)


@pytest.mark.parametrize("length", [2**31, 2**42, 2**64 - 1])
@pytest.mark.parametrize("name", ["basic_none", "v1_none"])
def test_a_length_that_claims_too_much(name, length, tmp_path):
    folder, (file,) = copy_of(name, tmp_path)
    header = struct.pack("<Q", length)
    file.write_bytes(file.read_bytes() + header + formats.checksum(header) + bytes(99))
    tracemalloc.start()
    try:
        assert_refused(folder, file)
        assert tracemalloc.get_traced_memory()[1] < 3 * formats.READ_STEP
    finally:
        tracemalloc.stop()


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        data[start : start + chance.choice([0, 1, 1, 1, 4])] = chance.randbytes(chance.choice([0, 1, 1, 1, 9]))
    return bytes(data)


def mutate_one_record(data, chance):
    """With valid checksums, so that the damage reaches the decoder."""
    payloads = []
    while data:
        length = int.from_bytes(data[:8], "little")
        payloads.append(data[12 : 12 + length])
        data = data[16 + length :]
    victim = chance.randrange(len(payloads))
    payloads[victim] = mutate(payloads[victim], chance)
    return b"".join(piece for payload in payloads for piece in formats.checked_frame(payload))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "empty" and "block" not in name])
def test_fuzzed_files_read_or_raise_our_error(name, tmp_path):
    folder, files = copy_of(name, tmp_path)
    chance, data = random.Random(name), snapshot.read(folder)
    has_plain_records = data.version == 2 and data.compression is None
    for _ in range(120):
        file = chance.choice([*files * 4, *folder.rglob("snapshot.metadata"), *folder.glob("*.pb")])
        whole = file.read_bytes()
        file.write_bytes((mutate_one_record if has_plain_records and file in files else mutate)(whole, chance))
        try:
            list(snapshot.read(folder))
        except shmrt.CorruptDataError as error:
            assert str(folder) in str(error)
        file.write_bytes(whole)


def test_tensors_of_one_size_keep_their_own_shapes(tmp_path):
    arrays = [np.arange(6).reshape(shape) + turn for turn, shape in enumerate([(2, 3), (2, 3), (3, 2), (2, 3)])]
    snapshot.write(tmp_path, arrays)
    assert plain_list(snapshot.read(tmp_path)) == plain_list(arrays)


def test_short_typed_lists_repeat_their_last_value():
    def decoded(code, size, **values):
        return tensors.decode(messages.Tensor(dtype=code, tensor_shape={"dim": [{"size": size}]}, **values), code)

    assert decoded(3, 3, int_val=[1, 2]).tolist() == [1, 2, 2]
    assert decoded(1, 2).tolist() == [0, 0]
    assert decoded(7, 2, string_val=[b"a\0"]).tolist() == [b"a\0", b"a\0"]
    with pytest.raises(shmrt.CorruptDataError):
        decoded(3, 2**40, int_val=[1])


def read_with_few_descriptors(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    snapshot.write(folder, range(700), shards=200, compression="gzip")
    data = snapshot.read(folder)
    return list(data), data[:]


def test_more_shards_than_file_descriptors(tmp_path):
    assert in_child(read_with_few_descriptors, tmp_path) == (list(range(700)),) * 2


@pytest.mark.parametrize("compression", ["none", "gzip", "snappy"])
def test_memory_does_not_grow_with_the_dataset(compression, tmp_path):
    snapshot.write(tmp_path, (np.full(200_000, i, np.uint8) for i in range(250)), compression=compression)
    tracemalloc.start()
    try:
        assert sum(int(element[-1]) for element in snapshot.read(tmp_path)) == sum(range(250))
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", ["gzip", "snappy"])
def test_large_shards_are_expanded_ahead(compression, tmp_path):
    rows = np.random.default_rng(0).integers(0, 256, (80, 100_000), np.uint8)
    snapshot.write(tmp_path, rows, compression=compression, shards=2)
    assert np.array_equal(list(snapshot.read(tmp_path)), rows)

    def go_on():
        with pytest.raises(shmrt.ResourceClosedError, match="forked child"):
            list(elements)

    elements = iter(snapshot.read(tmp_path))
    for _ in range(2):  # before the second shard has been opened, and after
        next(elements)
        in_child(go_on)
    file = next(tmp_path.rglob("*.snapshot"))
    os.truncate(file, 3_000_000)
    assert_refused(tmp_path, file)


def read_without_scanning(data):
    index.scan = None
    return data.__getitems__([2999, 0])


def test_workers_share_one_index(context, tmp_path):
    snapshot.write(tmp_path, (np.full(100, i) for i in range(3000)), shards=2, compression="snappy")
    data = snapshot.read(tmp_path)
    assert in_child(snapshot.Snapshot.__getitem__, data, 1501, context=context)[0] == 1501
    assert [element[0] for element in in_child(read_without_scanning, data, context=context)] == [2999, 0]


def index_and_stall(pipe, data):
    def stall(*_):
        pipe.send(None)
        multiprocessing.Event().wait()

    data._check_counts = stall
    data[0]


def test_a_worker_killed_while_indexing_is_replaced(tmp_path):
    snapshot.write(tmp_path, range(50), shards=3, compression="zlib")
    data = snapshot.read(tmp_path)
    with Child(index_and_stall, data, talks=True) as child:
        child.receive()
    assert data[:] == list(range(50))


def test_a_pickle_outlives_its_sender(tmp_path):
    snapshot.write(tmp_path, range(5), compression="gzip")
    assert pickle.loads(in_child(lambda: pickle.dumps(snapshot.read(tmp_path))))[3] == 3


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_snapshot_feeds_a_loader(compression, tmp_path):
    snapshot.write(tmp_path, ({"x": np.full(3, n), "n": n} for n in range(100)), shards=3, compression=compression)
    with shmrt.Loader(snapshot.read(tmp_path), batch_size=32, shuffle=True, seed=0, num_workers=2) as loader:
        batches = list(loader)
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(100))
    assert all(np.array_equal(batch["x"][:, 2], batch["n"]) for batch in batches)
