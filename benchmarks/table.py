"""DenseHashTable beside TensorFlow's table, cykhash, pandas and dict."""

import collections
import multiprocessing
import os
import pickle
import tempfile
import time

import numpy as np
import psutil

import shmrt
from benchmarks.harness import Cost, case, compare, timed
from shmrt import DenseHashTable

RANDOM = np.random.default_rng(0)
FORK = multiprocessing.get_context("fork")


def random_keys(count):
    """Distinct, since an odd multiplier permutes the integers."""
    scrambled = RANDOM.permutation(count).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (scrambled ^ scrambled >> np.uint64(29)).view(np.int64)


def on_warm_pages(contender):
    """A virtual machine may hand idle pages back to its host, and whoever touches them first pays dearly."""

    def run():
        np.ones(1 << 30, np.uint8)
        return contender()

    return run


def tensorflow():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow

    return tensorflow


def tensorflow_table(keys, values):
    tf = tensorflow()
    unused = ("\0empty", "\0deleted") if keys.dtype == tf.string else (-1, -2)
    default = tf.zeros(values.shape[1:], values.dtype)
    table = tf.lookup.experimental.DenseHashTable(keys.dtype, values.dtype, default, *unused)
    table.insert(keys, values)
    return table


def in_batches(call, batches):
    def run():
        for batch in batches:
            result = call(batch)
        return result

    return timed(run, np.asarray)


def integer_lookups(size, sizes_of_batch):
    import cykhash
    import pandas as pd

    tf = tensorflow()
    keys, values = random_keys(size), np.arange(size)
    ours = DenseHashTable("int64", "int64", data=(keys, values))
    theirs = tensorflow_table(tf.constant(keys), tf.constant(values))
    khash, index = cykhash.Int64toInt64Map_from_buffers(keys, values), pd.Index(keys)
    index.get_indexer(keys[:1])

    def khash_lookup(batch):
        out = np.empty(len(batch), np.int64)
        cykhash.Int64toInt64Map_to(khash, batch, out)
        return out

    for batch_size in sizes_of_batch:
        count = min(1_000_000, 20_000 * batch_size)
        batches = list(RANDOM.choice(keys, count).reshape(-1, batch_size))
        few = batches[-1000:]  # for the peers whose calls are slow
        counts = {
            "shmrt": count,
            "cykhash": count,
            "TensorFlow": len(few) * batch_size,
            "pandas": len(few) * batch_size,
        }
        yield compare(
            f"Look up int64 keys among {size:,}, {batch_size:,} a call",
            "keys",
            counts,
            {
                "shmrt": in_batches(ours.lookup, batches),
                "cykhash": in_batches(khash_lookup, batches),
                "TensorFlow": in_batches(theirs.lookup, [tf.constant(batch) for batch in few]),
                "pandas": in_batches(lambda batch: values.take(index.get_indexer(batch)), few),
            },
            target=3 if batch_size == 1_000_000 else None,
            rounds=9,
        )


@case
def lookup_100k():
    yield from integer_lookups(100_000, [1_000_000])


@case
def lookup_10m():
    yield from integer_lookups(10_000_000, [1_000_000, 1000, 32, 1])


@case
def insert():
    import cykhash
    import pandas as pd

    tf = tensorflow()
    keys, values = random_keys(10_000_000), np.arange(10_000_000)
    tensors = tf.constant(keys), tf.constant(values)

    def ours():
        table = DenseHashTable("int64", "int64")
        table.insert(keys, values)
        return table

    def pandas_index():
        index = pd.Index(keys)
        index.get_indexer(keys[:1])  # builds its hash table
        return index

    contenders = {
        "shmrt": timed(ours, len),
        "cykhash": timed(lambda: cykhash.Int64toInt64Map_from_buffers(keys, values), len),
        "TensorFlow": timed(lambda: tensorflow_table(*tensors), lambda table: int(table.size())),
        "pandas": timed(pandas_index, len),
    }
    contenders = {name: on_warm_pages(contender) for name, contender in contenders.items()}
    yield compare("Insert 10M int64 pairs into an empty table", "keys", len(keys), contenders, target=2, rounds=3)


@case
def insert_in_batches():
    tf = tensorflow()
    for batch_size, count in ((1000, 4_000_000), (32, 320_000)):
        keys = random_keys(count).reshape(-1, batch_size)
        batches, tensors, lists = list(keys), [tf.constant(batch) for batch in keys], keys.tolist()

        def fill(table, insert, batches):
            for batch in batches:
                insert(table, batch)
            return table

        def into(make, insert, batches, size=len):
            return timed(lambda: fill(make(), insert, batches), size)

        yield compare(
            f"Insert {count:,} int64 pairs, {batch_size:,} a call",
            "keys",
            count,
            {
                "shmrt": into(lambda: DenseHashTable("int64", "int64"), lambda t, b: t.insert(b, b), batches),
                "TensorFlow": into(
                    lambda first=tensors[0]: tensorflow_table(first, first),
                    lambda t, b: t.insert(b, b),
                    tensors,
                    lambda table: int(table.size()),
                ),
                "dict": into(dict, lambda t, b: t.update(zip(b, b, strict=True)), lists),
            },
            rounds=3,
        )


@case
def rows():
    import pandas as pd

    tf = tensorflow()
    keys, values = random_keys(2_000_000), RANDOM.random((2_000_000, 64), np.float32)
    ours = DenseHashTable("int64", "float32", value_shape=(64,), data=(keys, values))
    theirs, index = tensorflow_table(tf.constant(keys), tf.constant(values)), pd.Index(keys)
    index.get_indexer(keys[:1])
    batches = list(RANDOM.choice(keys, (250, 4096)))
    yield compare(
        "Look up 64 x float32 rows among 2M, 4,096 a call",
        "keys",
        250 * 4096,
        {
            "shmrt": in_batches(ours.lookup, batches),
            "TensorFlow": in_batches(theirs.lookup, [tf.constant(batch) for batch in batches]),
            "pandas": in_batches(lambda batch: values.take(index.get_indexer(batch), axis=0), batches),
        },
        target=2,
    )
    ratio = ours.stats()["shared_bytes"] / values.nbytes
    yield Cost("Shared memory, 2M rows of 256 B", f"{ratio:.2f}x the payload", "1.25x", ratio <= 1.25)


@case
def strings():
    tf = tensorflow()
    for kind, pattern, target in (("short", "token{}", 2), ("40-byte", "https://example.org/items/{:014}", 2)):
        words, ids = [pattern.format(n) for n in RANDOM.permutation(2_000_000).tolist()], np.arange(2_000_000)
        ours, plain = DenseHashTable(str, "int64", data=(words, ids)), dict(zip(words, ids.tolist(), strict=True))
        theirs = tensorflow_table(tf.constant(words), tf.constant(ids))
        asked = [words[n] for n in RANDOM.integers(0, len(words), 1_000_000).tolist()]
        yield compare(
            f"Look up a list of {kind} `str` among 2M",
            "keys",
            len(asked),
            {
                "shmrt": in_batches(ours.lookup, [asked]),
                "TensorFlow (tensor made beforehand)": in_batches(theirs.lookup, [tf.constant(asked)]),
                "dict": in_batches(lambda batch, plain=plain: list(map(plain.__getitem__, batch)), [asked]),
            },
            target=target,
        )


@case
def one_key():
    keys, values = random_keys(10_000_000), np.arange(10_000_000)
    ours = DenseHashTable("int64", "int64", data=(keys, values))
    plain, asked = dict(zip(keys.tolist(), values.tolist(), strict=True)), RANDOM.choice(keys, 500_000).tolist()

    def loop(table):
        total = 0
        for key in asked:
            total += table[key]
        return total

    contenders = {"shmrt": timed(lambda: loop(ours)), "dict": timed(lambda: loop(plain))}
    yield compare("`t[key]` in a Python loop, among 10M", "keys", len(asked), contenders, target=2)


@case
def words():
    """Skewed keys: a few are most of the batch."""
    tokens = [f"w{n}" for n in RANDOM.zipf(1.2, 2_000_000).tolist()]

    def dict_ids():
        ids = {}
        return [ids.setdefault(token, len(ids)) for token in tokens]

    def our_counts():
        table = DenseHashTable(str, "int64")
        table.add(tokens, 1)
        return table

    ids = {"shmrt": timed(lambda: DenseHashTable(str, "int64").assign_ids(tokens)), "dict": timed(dict_ids, np.array)}
    yield compare("Turn 2M words into ids", "keys", len(tokens), ids)
    counts = {
        "shmrt": timed(our_counts, lambda t: dict(t.items())),
        "Counter": timed(lambda: collections.Counter(tokens)),
    }
    yield compare("Count 2M words", "keys", len(tokens), counts)


@case
def patterns():
    """No kind of key may be much slower than random ones."""
    count = 2_000_000
    steps = np.arange(count)
    kinds = {"random": random_keys(count), "sequential": steps, "strided": steps * 4096, "high bits": steps << 42}
    seconds = collections.defaultdict(list)
    for _ in range(3):
        for kind, keys in kinds.items():
            table = DenseHashTable("int64", "int64", default_value=0)
            seconds["insert", kind].append(timed(lambda t=table, k=keys: t.insert(k, k))()[0])
            seconds["lookup", kind].append(timed(lambda t=table, k=keys: t.lookup(k))()[0])
        seconds["lookup", "absent"].append(timed(lambda t=table: t.lookup(kinds["random"]))()[0])
    slowdowns = {key: min(times) / min(seconds[key[0], "random"]) for key, times in seconds.items()}
    call, kind = max(slowdowns, key=slowdowns.__getitem__)
    worst = slowdowns[call, kind]
    yield Cost(
        "Sequential, strided, high-bit or absent keys, at worst",
        f"{worst:.2f}x the time of random ones ({call}, {kind})",
        "about 1x",
        worst < 1.5,
    )


def side_by_side(jobs):
    """The seconds that forked processes take over `jobs`, from a common start. Each job first warms itself up."""
    start, (results, sender) = FORK.Barrier(len(jobs)), FORK.Pipe(duplex=False)

    def run(core, job):
        os.sched_setaffinity(0, {core})
        work = job()
        start.wait()
        began = time.perf_counter()
        work()
        sender.send((began, time.perf_counter()))

    cores = sorted(os.sched_getaffinity(0)) * 2
    processes = [FORK.Process(target=run, args=pair) for pair in zip(cores, jobs, strict=False)]
    for process in processes:
        process.start()
    starts, ends = zip(*(results.recv() for _ in processes), strict=True)
    for process in processes:
        process.join()
    return max(ends) - min(starts)


@case
def two_processes():
    keys = random_keys(10_000_000)
    full, twin = (DenseHashTable("int64", "int64", data=(keys, keys)) for _ in range(2))

    def share(table, method, part):
        batches = list(part.reshape(-1, 10_000))

        def job():
            table.contains(part)  # maps the pages
            if method == "lookup":
                return lambda: [len(table.lookup(batch)) for batch in batches]
            return lambda: [getattr(table, method)(batch, batch >> 8) for batch in batches]

        return job

    def scaling(what, make_table, method, target, control=None):
        """`control` is a second table, to show what the memory system allows two processes that share nothing."""
        seconds = collections.defaultdict(list)
        for _ in range(5):
            for count, other in [(1, None), (2, None)] + [(2, control)] * (control is not None):
                table = make_table()
                tables = [table, table if other is None else other]
                jobs = [share(each, method, part) for each, part in zip(tables, np.split(keys, count), strict=False)]
                seconds[count, other is None].append(side_by_side(jobs))
        # With every core in use, any other process spoils a round, so the best ones are compared.
        one, two, *apart = (min(times) for times in seconds.values())
        measured = f"{one / two:.2f}x one" + "".join(f" ({one / each:.2f}x with a table each)" for each in apart)
        return Cost(what, measured, f"{target}x" if target else "", one / two >= target)

    def presized():
        return DenseHashTable("int64", "int64", initial_num_buckets=2**24)

    yield scaling("Two readers on two cores", lambda: full, "lookup", 1.8, twin)
    cached = DenseHashTable("int64", "int64", data=(keys[:20_000], keys[:20_000]), default_value=0)
    yield scaling("Two readers on two cores, of a table that fits the cache", lambda: cached, "lookup", 1.8)
    yield scaling("Two writers on two cores, overwriting", lambda: full, "insert", 1.5, twin)
    yield scaling("Two writers on two cores, inserting", presized, "insert", 1.5)
    yield scaling("Two writers on two cores, growing a table", lambda: DenseHashTable("int64", "int64"), "insert", 0)


def private_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def read_everything(name, sender):
    before = private_memory()
    table = shmrt.attach(name)
    for start in range(0, len(table), 10_000):
        table.lookup(np.arange(start, start + 10_000))
    sender.send(private_memory() - before)


@case
def memory():
    name, keys = f"benchmark-{os.getpid()}", np.arange(10_000_000)
    with (
        DenseHashTable("int64", "int64", data=(keys, keys), shared_name=name, temporary=True) as large,
        DenseHashTable("int64", "int64", data={0: 0}, shared_name=name[::-1], temporary=True) as small,
    ):
        each = large.stats()["shared_bytes"] / len(keys)
        yield Cost("Shared memory, 10M int64 pairs", f"{each:.1f} B a pair", "40 B", each <= 40)

        spawn = multiprocessing.get_context("spawn")
        results, sender = spawn.Pipe(duplex=False)
        reader = spawn.Process(target=read_everything, args=(name, sender))
        reader.start()
        gained = results.recv()
        reader.join()
        yield Cost("Private memory of a process that reads 10M pairs", f"{gained / 1e6:.1f} MB", "5 MB", gained < 5e6)

        def attach(table):
            return min(timed(lambda: shmrt.attach(table.shared_name)[0])()[0] for _ in range(50))

        times, sizes = (
            [attach(table) for table in (small, large)],
            [len(pickle.dumps(table)) for table in (small, large)],
        )
        yield Cost(
            "Attach to a table of 1 and of 10M pairs and read one; its pickle",
            f"{times[0] * 1e6:.0f} and {times[1] * 1e6:.0f} µs; {sizes[0]} and {sizes[1]} B",
            "the same",
            times[1] < 2 * times[0] and sizes[0] == sizes[1],
        )


@case
def save_and_load():
    """Beside plain arrays in NumPy's own archive, from which the user would then have to rebuild a table."""
    keys, values = random_keys(1_000_000), RANDOM.random((1_000_000, 32), np.float32)
    table = DenseHashTable("int64", "float32", value_shape=32, data=(keys, values))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = f"{folder}/table.npz", f"{folder}/arrays.npz"

        def savez():
            with open(theirs, "wb") as file:
                np.savez(file, keys=keys, values=values)
                os.fsync(file.fileno())

        def load_dict():
            with np.load(theirs) as archive:
                return dict(zip(archive["keys"].tolist(), archive["values"], strict=True))

        saving = {"shmrt": timed(lambda: table.save(ours)), "numpy.savez of ready arrays": timed(savez)}
        yield compare("Save 1M rows of 128 B", "keys", len(keys), saving, rounds=3)
        loading = {"shmrt": timed(lambda: DenseHashTable.load(ours), len), "numpy.load + dict": timed(load_dict, len)}
        yield compare("Load 1M rows of 128 B", "keys", len(keys), loading, rounds=3)
