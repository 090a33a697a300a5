"""Reading and writing tf.data's saved datasets, beside TensorFlow. TensorFlow writes the files that both read."""

import os
import pickle
import tempfile

import numpy as np

import shmrt
from benchmarks.harness import OURS, case, compare, timed


def tensorflow():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    return tensorflow


def pixels(count, size):
    """Bytes that compress to about a half."""
    return np.random.default_rng(0).integers(0, 16, (count, size // 4), np.uint8).repeat(4, axis=1)


def reading(work, dataset, count, label_of, *, target=None, compression=None, shards=1, rounds=3):
    """`label_of` picks a number from an element; the sums must agree."""
    tf = tensorflow()
    with tempfile.TemporaryDirectory() as folder:
        dataset.save(folder, compression, None if shards == 1 else lambda label, *_: label % shards)
        loaded = tf.data.Dataset.load(folder, compression=compression)
        peers = {"tf.data": loaded, "tf.data, prefetching": loaded.prefetch(16)}

        def total(elements):
            return sum(int(label_of(element)) for element in elements)

        contenders = {name: timed(lambda peer=peer: total(peer)) for name, peer in peers.items()}
        contenders[OURS] = timed(lambda: total(shmrt.snapshot.read(folder)))
        return compare(work, "elements", count, contenders, target=target, rounds=rounds)


def labelled(arrays):
    return tensorflow().data.Dataset.from_tensor_slices((np.arange(len(arrays)), arrays))


def first(element):
    return element[0]


@case
def small():
    dataset = labelled(np.random.default_rng(0).random((10_000, 16), np.float32))
    yield reading("Read a snapshot of (int64, 16 x float32)", dataset, 10_000, first, target=2)
    yield reading("The same in 8 gzip shards", dataset, 10_000, first, target=2, compression="GZIP", shards=8)


@case
def large():
    dataset = labelled(pixels(300, 1 << 20))
    yield reading("Read a snapshot of 1 MB arrays", dataset, 300, first, target=1)
    yield reading("The same in 4 shards", dataset, 300, first, target=1, shards=4)
    yield reading("The same in gzip", dataset.take(40), 40, first, target=1, compression="GZIP")
    yield reading("The same in 4 gzip shards", dataset.take(40), 40, first, target=1, compression="GZIP", shards=4)


@case
def varied():
    tf = tensorflow()
    numbers = tf.data.Dataset.range(5000)
    text = numbers.map(lambda n: (n, {"id": tf.strings.as_string(n), "words": tf.fill([n % 50], "word")}))
    yield reading("Read a snapshot of strings in nests", text, 5000, first, target=2)
    uneven = numbers.map(lambda n: (n, tf.sparse.from_dense(tf.range(n % 50) % 3), tf.ragged.range([n % 5, 3])))
    yield reading("Read a snapshot of sparse and ragged tensors", uneven, 5000, first, target=2)
    wide = numbers.take(300).map(lambda n: (n, {f"column {k}": tf.fill([4], n + k) for k in range(200)}))
    yield reading("Read a snapshot of 200 small columns", wide, 300, first, target=2)
    blobs = labelled([row.tobytes()[number * 100 :] for number, row in enumerate(pixels(300, 1 << 20))])
    yield reading("Read a snapshot of 1 MB strings", blobs, 300, first, target=1)
    arrays = labelled(pixels(1000, 100_000))
    yield reading("Read a snapshot of 100 kB arrays in snappy", arrays, 1000, first, target=1, compression="SNAPPY")


@case
def writing():
    tf = tensorflow()
    for work, arrays in {"64 B": pixels(10_000, 64), "1 MB": pixels(100, 1 << 20)}.items():
        specs = (tf.TensorSpec((), tf.int64), tf.TensorSpec(arrays.shape[1:], tf.uint8))
        generated = tf.data.Dataset.from_generator(lambda arrays=arrays: enumerate(arrays), output_signature=specs)

        def save(write):
            with tempfile.TemporaryDirectory() as folder:
                seconds, _ = timed(lambda: write(folder))()
                return seconds, len(shmrt.snapshot.read(folder))

        contenders = {
            OURS: lambda arrays=arrays: save(lambda folder: shmrt.snapshot.write(folder, enumerate(arrays))),
            "tf.data": lambda generated=generated: save(generated.save),
        }
        yield compare(f"Write a snapshot of {work} arrays from Python", "elements", len(arrays), contenders, rounds=3)


@case
def staging():
    """Beside a stream of pickles, which has no checksums and is not checked before the first put."""
    count = 10_000
    with shmrt.OrderedStagingMap() as staged, tempfile.TemporaryDirectory() as folder:
        for key in range(count):
            staged.put(key, {"features": np.zeros(16, np.float32), "label": np.int64(key)})

        def through_pickle():
            with open(f"{folder}/pickles", "w+b") as file, shmrt.OrderedStagingMap() as restored:
                for key in staged.keys():  # noqa: SIM118
                    pickle.dump((key, staged.peek(key)), file, 5)
                file.seek(0)
                os.fsync(file.fileno())
                for _ in range(count):
                    restored.put(*pickle.load(file))
                return restored.keys()

        def through_snapshot():
            shmrt.snapshot.save_staging(f"{folder}/snapshot", staged)
            with shmrt.snapshot.restore_staging(f"{folder}/snapshot") as restored:
                return restored.keys()

        contenders = {OURS: timed(through_snapshot), "pickle": timed(through_pickle)}
        yield compare("Save and restore a staging map of small nests", "entries", count, contenders)
