"""A file that cannot be read raises an error that names it and the cause. None crashes or hangs."""

import os
import random
import struct

import pytest

import shmrt
from shmrt import LMDBDataset
from tests.datasets.databases import ENGINES, make, mixed, numbered, open_for_writing
from tests.support.processes import in_child

engines = pytest.mark.parametrize("engine", ENGINES)


def good_bytes(tmp_path, engine=0):
    return make(tmp_path / "good", mixed(300), subdir=False, lib_version=engine).read_bytes()


def patched(data, offset, patch):
    return data[:offset] + patch + data[offset + len(patch) :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"key,value\n" * 2000, "not an LMDB file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:22], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:4096], "truncated"),
        (lambda data: data[:4150], "truncated"),
        (lambda data: patched(data, 16, struct.pack(">II", 0xBEEFC0DE, 1)), "other byte order"),
        (lambda data: data[4:], "32-bit"),
        (lambda data: patched(data, 20, b"\2"), "format 2"),
        (lambda data: patched(data, 40, bytes(4)), "damaged"),
        (lambda data: patched(data, 4096, bytes(4096)), "damaged"),
    ],
)
def test_a_file_that_is_no_readable_lmdb(tmp_path, change, cause):
    path = tmp_path / "suspect.lmdb"
    path.write_bytes(content := change(good_bytes(tmp_path)))
    for lock in (None, True):
        with pytest.raises(shmrt.CorruptDataError, match=f"suspect.lmdb.*{cause}"):
            LMDBDataset([tmp_path / "good", path], lock=lock)
    assert list(tmp_path.glob("suspect*")) == [path]
    assert path.read_bytes() == content


def test_paths_that_lead_to_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.*does not exist"):
        LMDBDataset(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"glob\.glob"):
        LMDBDataset(tmp_path / "*.lmdb")
    with pytest.raises(FileNotFoundError, match=r"no data\.mdb"):
        LMDBDataset(tmp_path)
    assert list(tmp_path.iterdir()) == []
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(shmrt.CorruptDataError, match="not a regular file"):
        LMDBDataset(tmp_path / "pipe")
    for filenames in ([], "", "a\0b", None, [3]):
        with pytest.raises(shmrt.InvalidArgumentError):
            LMDBDataset(filenames)


@engines
def test_every_truncation_is_refused_on_opening(tmp_path, engine):
    path = tmp_path / "cut"
    path.write_bytes(good_bytes(tmp_path, engine))
    size = path.stat().st_size
    for length in sorted([*range(8192, size, 4096), size - 1, size - 2000, size // 2 + 1, 8000], reverse=True):
        os.truncate(path, length)
        with pytest.raises(shmrt.CorruptDataError, match=f"cut.* is truncated: it has {length:,} of {size:,}"):
            LMDBDataset(path)


@engines
def test_a_valid_file_that_lacks_free_pages_at_its_end(tmp_path, engine):
    short = 0
    for count in range(200, 3000, 200):
        path = tmp_path / str(count)
        with open_for_writing(path, lib_version=engine) as environment:
            for _ in range(4):
                with environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(numbered(count, size=300))
                    for key, _ in numbered(count)[50:]:
                        transaction.delete(key)
            short += (path / "data.mdb").stat().st_size < (environment.info()["last_pgno"] + 1) * 4096
        assert LMDBDataset(path)[:] == numbered(50, size=300)
    assert short


def read_damaged_copies(path, original):
    draw, refused = random.Random(0), 0
    for _ in range(600):
        data = bytearray(original)
        for _ in range(draw.choice([1, 3, 30])):
            within = draw.choice([draw.randrange(160), draw.randrange(4094)])
            at = draw.randrange(len(data) // 4096) * 4096 + within
            data[at : at + 2] = draw.choice([b"\0\0", b"\xff\xff", b"\2\0", draw.randbytes(2)])
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        for db in (None, "duplicates", "packed"):
            try:
                with LMDBDataset(path, db) as dataset:
                    dataset.get(b"00000007")
                    assert list(dataset) == dataset[:]
            except (shmrt.CorruptDataError, shmrt.MissingKeyError) as error:
                assert path.name in str(error)
                refused += 1
    return refused


@engines
def test_damage_anywhere_gives_records_or_an_error(tmp_path, engine):
    path = make(tmp_path / "good", [*numbered(150, size=60), (b"big", bytes(5000))], subdir=False, lib_version=engine)
    with open_for_writing(path, subdir=False) as environment:
        trees = [
            environment.open_db(b"duplicates", dupsort=True),
            environment.open_db(b"packed", dupsort=True, dupfixed=True),
        ]
        with environment.begin(write=True) as transaction:
            for tree in trees:
                for number in range(900):
                    transaction.put(b"%d" % min(number // 5, 10), b"%08d" % number, db=tree)
    assert in_child(read_damaged_copies, tmp_path / "damaged", path.read_bytes()) > 100


def test_a_tree_that_leads_back_to_its_root(tmp_path):
    path = make(tmp_path / "loop", numbered(2000), subdir=False)
    data = path.read_bytes()
    [root] = struct.unpack_from("=Q", data, 4096 + 128)
    [node] = struct.unpack_from("=H", data, root * 4096 + 18)
    path.write_bytes(patched(data, root * 4096 + node, struct.pack("=I", root)))
    for use in (len, list):
        with pytest.raises(shmrt.CorruptDataError, match=r"loop.* is damaged"):
            use(LMDBDataset(path))
