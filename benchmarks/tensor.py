"""SharedList beside the usual ways to keep a dataset's records from being copied into every worker."""

import multiprocessing
import pickle

import numpy as np
import psutil
import pyarrow

import shmrt
from benchmarks.harness import OURS, Cost, case, compare, timed
from shmrt.tensor.nest import flatten, unflatten

COUNT = 2_000_000


class PickledList:
    """Records pickled into one array: the common recipe against copy-on-read in forked workers."""

    def __init__(self, records):
        pickles = [pickle.dumps(record, 5) for record in records]
        self.ends = np.cumsum([0, *map(len, pickles)])
        self.data = memoryview(b"".join(pickles))

    def __getitem__(self, index):
        return pickle.loads(self.data[self.ends[index] : self.ends[index + 1]])


def paths():
    extras = np.random.default_rng(1).integers(0, 20, COUNT).tolist()
    return [f"/data/train/n{number % 1000:08}/{'x' * extra}{number}.jpeg" for number, extra in enumerate(extras)]


@case
def shared_list():
    records = paths()
    shared, arrow, fixed = shmrt.SharedList(records), pyarrow.array(records), np.array(records, "S")
    pickled = PickledList(records)
    positions = np.random.default_rng(0).integers(0, COUNT, 200_000).tolist()
    batches = [positions[start : start + 64] for start in range(0, len(positions), 64)]
    singly = {
        OURS: lambda: [shared[i] for i in positions],
        "pyarrow": lambda: [arrow[i].as_py() for i in positions],
        "NumPy bytes": lambda: [fixed[i].decode() for i in positions],
        "pickles in an array": lambda: [pickled[i] for i in positions],
    }
    batched = {
        OURS: lambda: [shared.__getitems__(batch) for batch in batches],
        "pyarrow": lambda: [arrow.take(batch).to_pylist() for batch in batches],
        "NumPy bytes": lambda: [[item.decode() for item in fixed[batch].tolist()] for batch in batches],
    }
    for work, contenders in {"`paths[i]` among 2M shared strings": singly, "The same, 64 a call": batched}.items():
        yield compare(work, "records", len(positions), {name: timed(run) for name, run in contenders.items()})


def memory_gained(records, pipe):
    before = own_memory()
    sum(map(len, records))
    pipe.send(own_memory() - before)


def own_memory():
    return sum(area.private_dirty for area in psutil.Process().memory_maps() if "/dev/shm" not in area.path)


@case
def worker_memory():
    context, gained = multiprocessing.get_context("fork"), []
    for records in (shmrt.SharedList(paths), paths()):
        ours, theirs = context.Pipe()
        worker = context.Process(target=memory_gained, args=(records, theirs))
        worker.start()
        gained.append(ours.recv() / 1e6)
        worker.join()
    measured = f"{gained[0]:.1f} MB (a list: {gained[1]:.0f} MB)"
    yield Cost("Private memory of a worker that reads 2M strings", measured, "under 5 MB", gained[0] < 5)


@case
def codec():
    value = {"image": np.zeros((3, 8, 8), np.uint8), "boxes": np.ones((5, 4), np.float32), "label": 3, "path": "a.jpg"}

    def ours():
        for _ in range(20_000):
            structure, arrays, _ = flatten(value)
            result = unflatten(structure, arrays)
        return repr(result)

    def out_of_band():
        for _ in range(20_000):
            buffers = []
            result = pickle.loads(pickle.dumps(value, 5, buffer_callback=buffers.append), buffers=buffers)
        return repr(result)

    contenders = {OURS: timed(ours), "pickle 5": timed(out_of_band)}
    yield compare("Encode and decode a dict of arrays", "values", 20_000, contenders)
