"""LMDB datasets beside py-lmdb, which gets one open transaction, no locking, and its keys made beforehand."""

import io
import json
import os
import pickle
import resource
import shutil
import tempfile
import time
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import lmdb
import msgpack
import numpy as np

import shmrt
from benchmarks.harness import Cost, case, compare, timed

SIZES = {"128 B": (128, 1_000_000), "3 KiB": (3072, 100_000), "147 KiB": (150_528, 4_000)}
BATCH = 64


def key_of(number):
    return b"%010d" % number


def records(size, count):
    noise = np.random.default_rng(0).bytes(size + 4096)
    return ((key_of(number), noise[number % 4096 :][:size]) for number in range(count))


@contextmanager
def database(contents):
    with tempfile.TemporaryDirectory() as folder:
        shmrt.write_lmdb(path := f"{folder}/0000.lmdb", contents, subdir=False)
        yield path


def open_peer(path, **options):
    return lmdb.open(str(path), subdir=False, readonly=True, lock=False, **options)


def shuffled_batches(count, reads):
    """Batches of positions, and the same as keys."""
    batches = np.resize(np.random.default_rng(1).permutation(count), (reads // BATCH, BATCH))
    return list(batches), [[key_of(number) for number in batch.tolist()] for batch in batches]


def last(iterable):
    return deque(iterable, maxlen=1).pop()


def consume(iterable):
    """A user's loop."""
    for _key, value in iterable:  # noqa: B007
        pass
    return value


def random_reads(label, path, size, count, reads, target):
    batches, keys = shuffled_batches(count, reads)
    with shmrt.LMDBDataset(path) as dataset, open_peer(path) as environment, environment.begin() as transaction:
        get, getmulti, arrays = transaction.get, transaction.cursor().getmulti, dataset.as_array("uint8", size)
        contenders = {
            "shmrt": timed(lambda: last(map(dataset.read_batch, batches)), lambda pairs: [pair[1] for pair in pairs]),
            "py-lmdb get": timed(lambda: last([get(key) for key in batch] for batch in keys)),
            "py-lmdb getmulti": timed(lambda: last(map(getmulti, keys)), lambda pairs: [pair[1] for pair in pairs]),
        }
        yield compare(f"LMDB random read_batch, {label}", "records", len(batches) * BATCH, contenders, target=target)

        def stack(batch):
            return np.frombuffer(b"".join([view(key) for key in batch]), np.uint8).reshape(BATCH, size)

        view = environment.begin(buffers=True).get
        contenders = {
            "shmrt": timed(lambda: last(map(arrays.read_batch, batches))),
            "py-lmdb": timed(lambda: last(map(stack, keys))),
        }
        yield compare(f"LMDB random batches as arrays, {label}", "records", len(batches) * BATCH, contenders)


def iteration(label, path, count):
    with shmrt.LMDBDataset(path) as dataset, open_peer(path) as environment, environment.begin() as transaction:
        contenders = {"shmrt": timed(lambda: consume(dataset)), "py-lmdb": timed(lambda: consume(transaction.cursor()))}
        yield compare(f"LMDB plain iteration, {label}", "records", count, contenders, target=1)


def indexing(label, path, count, rounds=3):
    def ours():
        with shmrt.LMDBDataset(path) as dataset:
            return len(dataset)

    def list_keys():
        with open_peer(path) as environment, environment.begin() as transaction:
            return len(list(transaction.cursor().iternext(values=False)))

    contenders = {"shmrt": timed(ours), "py-lmdb key list": timed(list_keys)}
    yield compare(f"LMDB open and index, {label}", "records", count, contenders, rounds=rounds)


@case
def warm():
    for label, (size, count) in SIZES.items():
        with database(records(size, count)) as path:
            yield from iteration(f"{label} records", path, count)
            yield from random_reads(
                f"{label} records", path, size, count, min(count, 200_000), 3 if size == 128 else None
            )


@case
def one_at_a_time():
    size, count = SIZES["128 B"]
    positions = np.random.default_rng(1).integers(count, size=200_000).tolist()
    keys = [key_of(position) for position in positions]
    with database(records(size, count)) as path, shmrt.LMDBDataset(path) as dataset, open_peer(path) as environment:
        transaction = environment.begin()
        peer = timed(lambda: last(transaction.get(key) for key in keys))
        ours = timed(lambda: last(dataset[position] for position in positions)[1])
        yield compare("LMDB ds[i], 128 B records", "records", len(keys), {"shmrt": ours, "py-lmdb": peer})
        ours = timed(lambda: last(dataset.get(key) for key in keys))
        yield compare("LMDB ds.get(key), 128 B records", "records", len(keys), {"shmrt": ours, "py-lmdb": peer})


@case
def ten_million():
    size, count = 128, 10_000_000
    with database(records(size, count)) as path:
        yield from indexing("10M records of 128 B", path, count, rounds=2)
        yield from random_reads("10M records of 128 B", path, size, count, 200_000, 3)
        with shmrt.LMDBDataset(path) as dataset:
            len(dataset)
            shared = sum(index.shared_bytes for index in shmrt.resources("lmdb"))
            yield Cost("LMDB position index, 10M records of 128 B", f"{shared / count:.1f} B a record")
            pickled = len(pickle.dumps(dataset))
            yield Cost("Pickled LMDB dataset, 10M records", f"{pickled} B", "under 1 KB", pickled < 1000)


@case
def thousand_files():
    files, each = 1000, 1000
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # py-lmdb keeps a descriptor for each file
    with database(records(128, each)) as path:
        paths = [path] + [shutil.copy(path, Path(path).with_stem(f"{number:04}")) for number in range(1, files)]
        batches, _ = shuffled_batches(files * each, 200_000)
        keys = [[(number // each, key_of(number % each)) for number in batch.tolist()] for batch in batches]

        def open_ours():
            with shmrt.LMDBDataset(paths) as dataset:
                return len(dataset)

        def open_theirs():
            with open_all(paths) as transactions:
                return sum(len(list(one.cursor().iternext(values=False))) for one in transactions)

        contenders = {"shmrt": timed(open_ours), "py-lmdb key list": timed(open_theirs)}
        yield compare("LMDB open and index, 1,000 files", "files", files, contenders, rounds=3)
        with shmrt.LMDBDataset(paths) as dataset, open_all(paths) as transactions:
            contenders = {
                "shmrt": timed(lambda: consume(dataset)),
                "py-lmdb": timed(lambda: last(consume(one.cursor()) for one in transactions)),
            }
            yield compare("LMDB plain iteration, 1,000 files", "records", files * each, contenders, target=1)
            contenders = {
                "shmrt": timed(lambda: last(map(dataset.read_batch, batches)), lambda pairs: [v for _, v in pairs]),
                "py-lmdb": timed(lambda: last([transactions[file].get(key) for file, key in batch] for batch in keys)),
            }
            yield compare("LMDB random read_batch, 1,000 files", "records", len(batches) * BATCH, contenders, target=3)
            pickled = len(pickle.dumps(dataset))
            yield Cost("Pickled LMDB dataset, 1,000 files", f"{pickled} B", "under 1 KB", pickled < 1000)


@contextmanager
def open_all(paths):
    environments = [open_peer(path) for path in paths]
    yield [environment.begin() for environment in environments]
    for environment in environments:
        environment.close()


def from_storage(path, work):
    """A contender that starts with the file out of the page cache, and pays for opening it."""

    def run():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(work)()

    return run


def cold_reads(label, path, count):
    def rows(work, units, ours, theirs):
        def run_ours():
            with shmrt.LMDBDataset(path) as dataset:
                return ours(dataset)

        def run_theirs(readahead):
            with open_peer(path, readahead=readahead) as environment, environment.begin() as transaction:
                return theirs(transaction)

        contenders = {
            "shmrt": from_storage(path, run_ours),
            "py-lmdb": from_storage(path, lambda: run_theirs(True)),
            "py-lmdb without readahead": from_storage(path, lambda: run_theirs(False)),
        }
        return compare(f"LMDB {work}, cold cache, {label} records", "records", units, contenders, rounds=3)

    yield rows("plain iteration", count, consume, lambda transaction: consume(transaction.cursor()))
    for work, reads in (("first ten shuffled batches", 10 * BATCH), ("shuffled epoch", count)):
        batches, keys = shuffled_batches(count, reads)
        yield rows(
            work,
            len(batches) * BATCH,
            lambda dataset, batches=batches: last(map(dataset.read_batch, batches))[-1][1],
            lambda transaction, keys=keys: last([transaction.get(key) for key in batch] for batch in keys)[-1],
        )


@case
def cold():
    for label, (size, count) in SIZES.items():
        with database(records(size, count // 4)) as path:
            yield from cold_reads(label, path, count // 4)


def npy_file(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@case
def samples():
    count = 100_000
    encodings = {
        "msgpack": (lambda number: msgpack.packb({"id": number, "text": "words " * 10}), msgpack.unpackb),
        "JSON": (lambda number: json.dumps({"id": number, "text": "words " * 10}).encode(), json.loads),
        ".npy": (lambda number: npy_file(np.full(32, number)), lambda value: np.load(io.BytesIO(value))),
    }
    batches, _ = shuffled_batches(count, 20_000)
    keys = [[b"%d" % number for number in batch.tolist()] for batch in batches]
    for name, (encode, decode) in encodings.items():
        with (
            database((b"%d" % number, encode(number)) for number in range(count)) as path,
            shmrt.LMDBSamples(path) as dataset,
            open_peer(path) as environment,
        ):
            get = environment.begin().get
            contenders = {
                "shmrt": timed(lambda: last(map(dataset.read_batch, batches)), repr),
                "py-lmdb": timed(lambda get=get, decode=decode: last([decode(get(k)) for k in b] for b in keys), repr),
            }
            yield compare(f"LMDB random samples, {name}", "samples", len(batches) * BATCH, contenders, rounds=3)


@case
def writing():
    def writer(write, contents):
        def run():
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                write(folder, contents)
                return time.perf_counter() - start, len(shmrt.LMDBDataset(folder))

        return run

    def put_each(folder, contents):
        with lmdb.open(folder, map_size=1 << 36) as environment, environment.begin(write=True) as transaction:
            for key, value in contents:
                transaction.put(key, value)

    def put_rows(folder, rows):
        put_each(folder, ((b"%010d" % number, row.tobytes()) for number, row in enumerate(rows)))

    ordered = list(records(128, 500_000))
    shuffled = [ordered[position] for position in np.random.default_rng(0).permutation(len(ordered))]
    for order, contents in {"ordered": ordered, "shuffled": shuffled}.items():
        contenders = {"shmrt": writer(shmrt.write_lmdb, contents), "py-lmdb": writer(put_each, contents)}
        yield compare(f"LMDB writing, {order} keys", "records", len(contents), contenders, rounds=3)
    rows = np.zeros((500_000, 32), np.float32)
    contenders = {"shmrt": writer(shmrt.write_lmdb, rows), "py-lmdb": writer(put_rows, rows)}
    yield compare("LMDB writing, an array's rows", "records", len(rows), contenders, rounds=3)
