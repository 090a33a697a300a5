"""The loader beside PyTorch's DataLoader, Grain and SPDL. Each contender lives in a process of its own."""

import collections
import contextlib
import io
import multiprocessing
import os
import statistics
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lmdb
import numpy as np
import psutil

import shmrt
from benchmarks.harness import OURS, Cost, case, compare, timed

BATCH = 64
WORKERS = 2


def key_of(index):
    return b"%09d" % index


@contextlib.contextmanager
def database(values):
    with tempfile.TemporaryDirectory() as folder:
        shmrt.write_lmdb(f"{folder}/records", ((key_of(index), value) for index, value in enumerate(values)))
        yield f"{folder}/records"


def random_records(count, size):
    generator = np.random.default_rng(0)
    return (generator.bytes(size) for _ in range(count))


def samples_of(batch):
    return batch[0] if isinstance(batch, tuple | list) else batch


def checksum(batches):
    """Of every byte of every sample, whatever their order."""
    return sum(zlib.crc32(np.ascontiguousarray(row)) for batch in batches for row in np.asarray(samples_of(batch)))


def serve(pipe, make):
    """Time an epoch of `make()` whenever asked. An untimed first epoch gives the checksum."""
    loader = make()
    answer = checksum(loader)
    while pipe.recv():
        start, count = time.perf_counter(), 0
        for batch in loader:
            count += samples_of(batch).shape[0]
        pipe.send((time.perf_counter() - start - getattr(loader, "start_seconds", 0), (count, answer)))


@contextlib.contextmanager
def alone(makers):
    """A contender for each of `makers`."""
    context, pipes, processes = multiprocessing.get_context("fork"), {}, []

    def epoch(pipe):
        pipe.send(True)
        return pipe.recv()

    try:
        for name, make in makers.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, make)))
            processes[-1].start()
            theirs.close()
            epoch(pipes[name])
        yield {name: lambda pipe=pipe: epoch(pipe) for name, pipe in pipes.items()}
    finally:
        for pipe in pipes.values():
            with contextlib.suppress(OSError):
                pipe.send(False)
        for process in processes:
            process.join()


def race(work, count, makers, target=None, rounds=5):
    with alone(makers) as contenders:
        return compare(work, "records", count, contenders, target=target, rounds=rounds)


class Records:
    """An LMDB dataset as people write one for PyTorch."""

    def __init__(self, path, count):
        self.path, self.count, self.transaction = path, count, None

    def __len__(self):
        return self.count

    def reader(self):
        if self.transaction is None:
            self.transaction = lmdb.open(self.path, readonly=True, lock=False, readahead=False).begin(buffers=True)
        return self.transaction.get


class BatchedRecords(Records):
    """The quickest way to feed DataLoader: keys made beforehand, and one copy of each batch."""

    def __init__(self, path, count):
        super().__init__(path, count)
        self.keys = [key_of(index) for index in range(count)]

    def __getitems__(self, indices):
        import torch

        data = bytearray().join(map(self.reader(), map(self.keys.__getitem__, indices)))
        return torch.frombuffer(data, dtype=torch.uint8).view(len(indices), -1)


class LabelledTensors(Records):
    def __getitem__(self, index):
        import torch

        return torch.from_numpy(np.frombuffer(self.reader()(key_of(index)), np.uint8).copy()), index % 10


class Photographs(Records):
    def __getitem__(self, index):
        from PIL import Image

        image = Image.open(io.BytesIO(self.reader()(key_of(index))))
        left, top = index % 32, index // 32 % 32
        return np.array(image.crop((left, top, left + 224, top + 224))), index % 10

    def __repr__(self):
        return "Photographs"  # Grain wants one that does not vary


def unchanged(batch):
    return batch


def data_loader(dataset, workers, kind=None, **options):
    import torch

    options = {"batch_size": BATCH, "shuffle": True, "persistent_workers": workers > 0, **options}
    return (kind or torch.utils.data.DataLoader)(dataset, num_workers=workers, **options)


def adapter(dataset, workers, **options):
    return data_loader(dataset, workers, shmrt.torch.DataLoader, **options)


def fixed_size(label, count, size, target):
    import torch  # noqa: F401  (once, for all the contenders)

    with database(random_records(count, size)) as path:
        makers = {
            OURS: lambda: shmrt.Loader(shmrt.LMDBDataset(path).as_array("uint8"), BATCH, shuffle=True),
            "DataLoader, no workers": lambda: data_loader(BatchedRecords(path, count), 0, collate_fn=unchanged),
            "DataLoader, 2 workers": lambda: data_loader(BatchedRecords(path, count), WORKERS, collate_fn=unchanged),
        }
        yield race(f"Shuffled batches of {label} records from an LMDB", count, makers, target)
        makers[OURS] = lambda: shmrt.Loader(shmrt.LMDBDataset(path).as_array("uint8"), BATCH, True, None, WORKERS)
        del makers["DataLoader, 2 workers"]
        yield race(f"The same of {label}, made to use 2 workers", count, makers)


@case
def small():
    yield from fixed_size("128 B", 200_000, 128, 5)


@case
def medium():
    yield from fixed_size("3 KiB", 60_000, 3072, 3)


@case
def large():
    yield from fixed_size("147 KiB", 6400, 224 * 224 * 3, 2)


@case
def pytorch_dataset():
    import torch  # noqa: F401

    count = 40_000
    with database(random_records(count, 3072)) as path:
        dataset, work = LabelledTensors(path, count), "An unchanged PyTorch dataset of 3 KiB records"
        peer = {"DataLoader": lambda: data_loader(dataset, WORKERS)}
        ours = partial(shmrt.Loader, dataset, BATCH, shuffle=True, num_workers=WORKERS)
        yield race(f"{work}, 2 workers each", count, {OURS: partial(ours, persistent_workers=True)} | peer, 4)
        yield race("The same, with only the peer's workers told to persist", count, {OURS: ours} | peer, 4)
        yield race(
            "The same through shmrt.torch.DataLoader", count, {OURS: lambda: adapter(dataset, WORKERS)} | peer, 4
        )
        makers = {OURS: lambda: adapter(dataset, 0), "DataLoader": lambda: data_loader(dataset, 0)}
        yield race("The same with no workers", count, makers)


def jpegs(count):
    """Smooth colours with some grain, which compress about as photographs do."""
    from PIL import Image

    generator, files = np.random.default_rng(0), []
    for _ in range(64):
        smooth = Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)).resize((256, 256), Image.BICUBIC)
        pixels = np.clip(np.asarray(smooth) + generator.normal(0, 6, (256, 256, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return (files[index % len(files)] for index in range(count))


class Restarted:
    """A pipeline that is built anew for each epoch. The wait for its first batch is left off its clock."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        start, batches = time.perf_counter(), self.batches()
        first = next(batches)
        self.start_seconds = time.perf_counter() - start
        yield first
        yield from batches


def grain_batches(dataset, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(dataset).shuffle(seed=0).batch(BATCH)
    if processes:
        batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0))
        yield from batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS))
    else:
        dataset.reader()
        yield from batches.to_iter_dataset(grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=2 * WORKERS))


def spdl_batches(dataset):
    from spdl.pipeline import PipelineBuilder

    def load(indices):
        images, labels = zip(*map(dataset.__getitem__, indices), strict=True)
        return np.stack(images), np.array(labels)

    dataset.reader()
    order = np.random.default_rng().permutation(len(dataset)).reshape(-1, BATCH).tolist()
    pipeline = (
        PipelineBuilder().add_source(order).pipe(load, concurrency=WORKERS).add_sink(2).build(num_threads=WORKERS)
    )
    with pipeline.auto_stop():
        yield from pipeline


@case
def jpeg():
    import torch  # noqa: F401

    count = 48 * BATCH
    with database(jpegs(count)) as path:
        dataset = Photographs(path, count)
        makers = {
            OURS: lambda: shmrt.Loader(dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True),
            "DataLoader": lambda: data_loader(dataset, WORKERS),
            "Grain, processes": lambda: Restarted(lambda: grain_batches(dataset, processes=True)),
            "Grain, threads": lambda: Restarted(lambda: grain_batches(dataset, processes=False)),
            "SPDL": lambda: Restarted(lambda: spdl_batches(dataset)),
        }
        yield (row := race("JPEG decode and crop, 2 workers each", count, makers, 1.5, rounds=5))
        decoding = timed(lambda: collections.deque(map(dataset.__getitem__, range(count)), maxlen=0))
        ceiling = WORKERS * count / statistics.median(decoding()[0] for _ in range(3))
        yield Cost(
            "The most that 2 cores could decode, with no loader and no batches",
            f"{ceiling / row.rates[row.best_peer]:.2f}x the fastest peer",
        )


@case
def other_shapes():
    """Work that the loader was not tuned for, through the one-line swap."""
    import torch

    def tokens(count):
        generator = np.random.default_rng(0)
        return [torch.from_numpy(generator.integers(0, 50_000, generator.integers(8, 256))) for _ in range(count)]

    def pad(samples):
        return torch.nn.utils.rnn.pad_sequence([*samples, torch.zeros(256, dtype=torch.int64)], batch_first=True)[:-1]

    # Made by NumPy: a contender forked after PyTorch has used its threads would hang on using them itself.
    features = torch.from_numpy(np.arange(100_000 * 32, dtype=np.float32).reshape(-1, 32))
    nests = [(row, {"id": str(i), "box": [i, 1.5], "mask": row > 9}) for i, row in enumerate(features[:20_000].numpy())]
    for work, dataset, workers, options in (
        ("A TensorDataset, no workers", torch.utils.data.TensorDataset(features, features[:, 0]), 0, {}),
        ("Batches of 1, no workers", torch.utils.data.Subset(features, range(5000)), 0, {"batch_size": 1}),
        ("Batches of 1, 2 workers", torch.utils.data.Subset(features, range(1000)), 2, {"batch_size": 1}),
        ("Nests of arrays, text and numbers, 2 workers", nests, 2, {}),
        ("Token sequences with a collate_fn that pads, 2 workers", tokens(20_000), 2, {"collate_fn": pad}),
        ("The nests on 8 workers, started for each epoch", nests, 8, {"persistent_workers": False}),
    ):
        makers = {
            name: lambda make=make, given=(dataset, workers), options=options: make(*given, **options)
            for name, make in ((OURS, adapter), ("DataLoader", data_loader))
        }
        yield race(work, len(dataset), makers, rounds=3)


class PlainLoop:
    """What people write with no loader: shuffle, index and stack."""

    def __init__(self, dataset, size):
        self.dataset, self.size = dataset, size

    def __iter__(self):
        order, dataset = np.random.permutation(len(self.dataset)), self.dataset
        for start in range(0, len(order), self.size):
            indices = order[start : start + self.size]
            if isinstance(dataset, np.ndarray):
                yield dataset[indices]
            else:
                yield [np.array(field) for field in zip(*map(dataset.__getitem__, indices.tolist()), strict=True)]


class Doubled:
    """A dataset of the user's own, whose samples cost next to nothing."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] * 2, index


class Repeated:
    def __init__(self, loader, epochs):
        self.loader, self.epochs = loader, epochs

    def __iter__(self):
        for _ in range(self.epochs):
            yield from self.loader


@case
def defaults():
    """`Loader` as it comes, on inputs that it was not tuned for."""
    import torch  # noqa: F401

    rows = np.random.default_rng(0).random((2_000_000, 16), np.float32)
    pairs, captions = [(row, 1) for row in rows[:100_000]], [(row, f"caption {row[0]}") for row in rows[:100_000]]
    for work, dataset, size, epochs, options in (
        ("An array of 2M rows", rows, BATCH, 1, {}),
        ("An array, in batches of 2", rows[:50_000], 2, 1, {}),
        ("An array, in epochs of 4 batches", rows[:256], BATCH, 500, {}),
        ("A list of (array, label)", pairs, BATCH, 1, {}),
        ("A list of (array, text)", captions, BATCH, 1, {}),
        ("A list, in epochs of 64 batches", pairs[:4096], BATCH, 10, {}),
        ("A cheap dataset class", Doubled(rows[:100_000]), BATCH, 1, {}),
        ("The same on 8 workers", Doubled(rows[:100_000]), BATCH, 1, {"num_workers": 8}),
        ("The same in epochs of 4 batches", Doubled(rows[:256]), BATCH, 100, {}),
        ("The same in batches of 2", Doubled(rows[:10_000]), 2, 1, {}),
        ("The same in batches of 2, no workers", Doubled(rows[:10_000]), 2, 1, {"num_workers": 0}),
    ):
        loaders = {
            OURS: partial(shmrt.Loader, dataset, size, shuffle=True, **options),
            "a plain loop": partial(PlainLoop, dataset, size),
        }
        if len(dataset) < 10**6:
            loaders["DataLoader, no workers"] = partial(data_loader, dataset, 0, batch_size=size)
        makers = {name: lambda make=make, epochs=epochs: Repeated(make(), epochs) for name, make in loaders.items()}
        yield race(work, len(dataset) * epochs, makers, rounds=3)


def tf_batches(path, count):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    return tf.data.Dataset.load(path).shuffle(count).batch(BATCH).prefetch(2)


@case
def snapshot():
    for label, count, size in (("64 B", 20_000, 64), ("147 KiB", 1280, 224 * 224 * 3)):
        with tempfile.TemporaryDirectory() as folder:
            records = (np.frombuffer(record, np.uint8) for record in random_records(count, size))
            shmrt.snapshot.write(folder, ((record, np.int64(1)) for record in records))
            makers = {
                OURS: lambda: shmrt.Loader(shmrt.snapshot.read(folder), BATCH, shuffle=True),
                "a plain loop": lambda: PlainLoop(shmrt.snapshot.read(folder), BATCH),
                "tf.data": partial(tf_batches, folder, count),
            }
            yield race(f"Shuffled batches of {label} elements from a snapshot", count, makers, rounds=3)


@case
def start_and_memory():
    import torch  # noqa: F401

    def measure(make):
        start = time.perf_counter()
        batches = iter(make())
        next(batches)
        seconds = time.perf_counter() - start
        for _ in zip(range(300), batches, strict=False):
            pass
        workers = multiprocessing.active_children()
        return seconds * 1e3, statistics.mean(psutil.Process(x.pid).memory_full_info().uss for x in workers) / 1e6

    count = 1_000_000
    with database(random_records(count, 128)) as path:
        dataset = LabelledTensors(path, count)
        makers = {
            "shmrt": lambda: shmrt.Loader(dataset, BATCH, shuffle=True, num_workers=WORKERS),
            "shmrt.torch": lambda: adapter(dataset, WORKERS),
            "DataLoader": lambda: data_loader(dataset, WORKERS),
        }
        rounds = [[measure(make) for make in makers.values()] for _ in range(5)]
    for what, unit, figures in zip(
        ("Time to the first batch of 1M shuffled records, 2 forked workers", "Private memory of each of those workers"),
        ("ms", "MB"),
        np.median(rounds, axis=0).T,
        strict=True,
    ):
        yield Cost(what, ", ".join(f"{name} {x:.3g} {unit}" for name, x in zip(makers, figures, strict=True)))


@case
def reader_pool():
    count, threads = 60_000, 4
    batches = np.random.default_rng(0).integers(0, count, (2000, BATCH)).tolist()
    with (
        database(random_records(count, 3072)) as path,
        ThreadPoolExecutor(threads) as callers,
        shmrt.LMDBDataset(path) as dataset,
        shmrt.ReaderPool(dataset, WORKERS) as ours,
        multiprocessing.get_context("fork").Pool(WORKERS, open_in_reader, [path, count]) as theirs,
    ):

        def contender(read):
            return timed(lambda: list(callers.map(lambda indices: read(indices)[-1], batches)))

        contenders = {
            OURS: contender(ours.read_batch),
            "multiprocessing.Pool": contender(lambda indices: theirs.apply(read_in_reader, [indices])),
        }
        work = f"ReaderPool: batches of 3 KiB records for {threads} threads"
        yield compare(work, "records", len(batches) * BATCH, contenders, rounds=3)


def open_in_reader(path, count):
    global reader
    reader = Records(path, count).reader()


def read_in_reader(indices):
    return [(key, bytes(reader(key))) for key in map(key_of, indices)]
