"""Staging beside other ways to pass arrays between processes.

Every contender does the same work: the producer stamps an array and sends a copy of it, and the consumer gets an array
(a view, where the peer offers one) and adds up the stamps. Each round forks both and is timed by the consumer, from its
first array after a warm-up to its last.
"""

import asyncio
import ctypes
import functools
import heapq
import multiprocessing
import os
import time
import uuid

import numpy as np

import shmrt
from benchmarks.harness import Cost, case, compare, timed

DEPTH = 16
WARM_UP = 64
FORK = multiprocessing.get_context("fork")


class Shmrt:
    def __init__(self, example, **options):
        self.staging = shmrt.OrderedStagingMap(capacity=DEPTH, **options)

    def sender(self):
        return self.staging.put

    def receiver(self):
        take_smallest = self.staging.take_smallest
        return lambda: take_smallest()[1]

    def close(self):
        self.staging.close()


class Queue:
    """Anything with `put` and `get`."""

    def __init__(self, queue, **timeout):
        self.queue, self.timeout = queue, timeout

    def sender(self):
        put, timeout = self.queue.put, self.timeout
        return lambda _, value: put(value, **timeout)

    def receiver(self):
        get, timeout = self.queue.get, self.timeout
        return lambda: get(**timeout)

    def close(self):
        pass


class Multiprocessing(Queue):
    def __init__(self, example):
        super().__init__(FORK.Queue(DEPTH))

    def sender(self):
        # This queue pickles later, in a thread, so the value must be safe from the next stamp.
        return lambda _, value: self.queue.put(copy_of(value))


class Torch(Queue):
    def __init__(self, example):
        import torch.multiprocessing

        super().__init__(torch.multiprocessing.get_context("fork").Queue(DEPTH))

    def sender(self):
        import torch

        torch.set_num_threads(1)
        return lambda _, array: self.queue.put(torch.from_numpy(array).share_memory_())

    def receiver(self):
        return lambda: self.queue.get().numpy()


def faster_fifo(example):
    import faster_fifo

    queue = faster_fifo.Queue(max_size_bytes=room_for(example), maxsize=DEPTH)
    return Queue(queue, timeout=60)


def dejaq(example):
    import dejaq

    return Queue(dejaq.DejaQueue(buffer_bytes=room_for(example)))


class Iceoryx2:
    """Publish and subscribe without loss, polled, with samples loaned in shared memory and read in place."""

    def __init__(self, example):
        self.name, self.example = f"shmrt-benchmark/{uuid.uuid4().hex}", example
        self.publishing = FORK.Event()

    def service(self):
        import iceoryx2 as iox2

        iox2.set_log_level(iox2.LogLevel.Error)
        self.node = iox2.NodeBuilder.new().create(iox2.ServiceType.Ipc)
        fields = [("data", ctypes.c_uint8 * self.example.nbytes)]
        self.payload = type("Payload", (ctypes.Structure,), {"_fields_": fields})
        builder = self.node.service_builder(iox2.ServiceName.new(self.name)).publish_subscribe(self.payload)
        builder = builder.subscriber_max_buffer_size(DEPTH).enable_safe_overflow(False).history_size(0)
        return builder.max_publishers(1).max_subscribers(1).open_or_create()

    def sender(self):
        import iceoryx2 as iox2

        builder = (
            self.service().publisher_builder().backpressure_strategy(iox2.BackpressureStrategy.RetryUntilDelivered)
        )
        publisher, size = builder.create(), self.example.nbytes
        self.publishing.set()
        address, memmove = self.example.ctypes.data, ctypes.memmove  # the producer always sends this array

        def send(*_):
            sample = publisher.loan_uninit()
            memmove(sample.payload_ptr, address, size)
            sample.assume_init().send()

        return send

    def receiver(self):
        service, dtype = self.service(), self.example.dtype
        subscriber = service.subscriber_builder().create()
        self.publishing.wait()
        subscriber.has_samples()  # connects; until then, a full buffer would drop samples
        at_address, sample = self.payload.from_address, None

        def receive():
            nonlocal sample
            sample = None
            while sample is None:
                sample = subscriber.receive()
            return np.frombuffer(at_address(sample.payload_ptr), dtype)

        return receive

    def close(self):
        pass


PICKLERS = {"faster-fifo": faster_fifo, "dejaq": dejaq, "multiprocessing": Multiprocessing}


def room_for(value):
    return DEPTH * (sum(array.nbytes + 300 for array in arrays_of(value)) + 300)


def arrays_of(value):
    return value.values() if isinstance(value, dict) else [value]


def copy_of(value):
    return {name: array.copy() for name, array in value.items()} if isinstance(value, dict) else value.copy()


def run_all(*jobs):
    """Run each job in a process of its own, and keep them all alive until every one has its result."""
    done, results = FORK.Barrier(len(jobs)), FORK.SimpleQueue()
    processes = [
        FORK.Process(target=lambda index=index, job=job: (results.put((index, job())), done.wait()))
        for index, job in enumerate(jobs)
    ]
    for process in processes:
        process.start()
    outcome = dict(results.get() for _ in jobs)
    for process in processes:
        process.join()
    return [outcome[index] for index in range(len(jobs))]


def stream(make_channel, value, count, pairs=1):
    """A contender that sends `count` values through a channel, over `pairs` producers and as many consumers."""
    is_nest, share = isinstance(value, dict), count // pairs

    def run():
        channel, connected = make_channel(value), FORK.Barrier(2 * pairs)
        keep = []  # a sender must outlive its last array

        def produce(first):
            send, stamp = channel.sender(), memoryview(value["label"] if is_nest else value)
            keep.append(send)
            connected.wait()
            for key in range(first, (WARM_UP + share) * pairs, pairs):
                stamp[0] = key
                send(key, value)

        def consume():
            receive = channel.receiver()
            connected.wait()
            total = sum(int(receive()["label"][0] if is_nest else receive()[0]) for _ in range(WARM_UP))
            start = time.perf_counter()
            for _ in range(share):
                total += (receive()["label"] if is_nest else receive()).item(0)
            return start, time.perf_counter(), total

        producers = [functools.partial(produce, first) for first in range(pairs)]
        starts, ends, totals = zip(*run_all(*[consume] * pairs, *producers)[:pairs], strict=True)
        channel.close()
        return max(ends) - min(starts), sum(totals) == sum(range((WARM_UP + share) * pairs))

    return run


def race(work, value, channels, counts, *, target=None, pairs=1):
    counts = {name: counts.get(name, counts["others"]) for name in channels}
    contenders = {name: stream(channel, value, counts[name], pairs) for name, channel in channels.items()}
    return compare(work, "values" if isinstance(value, dict) else "arrays", counts, contenders, target=target)


def array_of(nbytes):
    return np.arange(nbytes // 8)


EVERYONE = {"shmrt": Shmrt, "iceoryx2": Iceoryx2, **PICKLERS, "torch": Torch}


@case
def tiny():
    counts = {"shmrt": 400_000, "iceoryx2": 80_000, "torch": 500, "others": 10_000}
    yield race("Stage 64 B, process to process", array_of(64), EVERYONE, counts, target=3)


@case
def medium():
    counts = {"shmrt": 150_000, "iceoryx2": 60_000, "torch": 400, "others": 4_000}
    yield race("Stage 64 KiB", array_of(64 << 10), EVERYONE, counts, target=2)


@case
def large():
    value, counts = array_of(4 << 20), {"shmrt": 3_000, "iceoryx2": 3_000, "dejaq": 400, "others": 60}
    yield race("Stage 4 MiB, beside iceoryx2", value, {"shmrt": Shmrt, "iceoryx2": Iceoryx2}, counts, target=1)
    queues = {name: channel for name, channel in EVERYONE.items() if name != "iceoryx2"}
    yield race("Stage 4 MiB, beside the queues", value, queues, counts, target=3)


@case
def nest():
    batch = {"image": np.zeros((8, 3, 32, 32), np.float32), "mask": np.zeros((8, 128), bool), "label": np.arange(8)}
    yield race(
        "Stage a dict of 3 arrays, 97 KiB", batch, {"shmrt": Shmrt, **PICKLERS}, {"shmrt": 50_000, "others": 3_000}
    )


@case
def crowded():
    counts = {"shmrt": 200_000, "others": 12_000}
    work = "Stage 4 KiB, 4 producers and 4 consumers"
    yield race(work, array_of(4096), {"shmrt": Shmrt, **PICKLERS}, counts, pairs=4)


@case
def round_trip():
    value = array_of(64)

    def bounce(make_channel, count):
        def run():
            there, back, connected = make_channel(value), make_channel(value), FORK.Barrier(2)

            def play(inbox, outbox, serves):
                send, receive = outbox.sender(), inbox.receiver()
                connected.wait()
                start = time.perf_counter()
                for key in range(count):
                    if serves:
                        send(key, value)
                    last = receive().item(-1)
                    if not serves:
                        send(key, value)
                elapsed = time.perf_counter() - start
                connected.wait()
                return elapsed, last

            result = run_all(lambda: play(back, there, True), lambda: play(there, back, False))[0]
            there.close()
            back.close()
            return result

        return run

    counts = {"shmrt": 100_000, "iceoryx2": 40_000} | dict.fromkeys(PICKLERS, 3_000)
    yield compare(
        "Round trip of 64 B", "trips", counts, {name: bounce(EVERYONE[name], n) for name, n in counts.items()}
    )


@case
def deep():
    """Ordered staging in one process, beside a private heap: nothing shared keeps order."""
    array = array_of(64)

    def through_map(keys):
        with shmrt.OrderedStagingMap() as staging:
            for key in keys:
                staging.put(key, array)
            return [staging.take_smallest()[0] for _ in keys]

    def through_heap(keys):
        heap = []
        for key in keys:
            heapq.heappush(heap, (key, array.copy()))
        return [heapq.heappop(heap)[0] for _ in keys]

    rows = []
    for count in (100_000, 1_000_000):
        keys = np.random.default_rng(0).permutation(count).tolist()
        contenders = {
            "shmrt": timed(lambda k=keys: through_map(k)),
            "private heapq": timed(lambda k=keys: through_heap(k)),
        }
        rows.append(compare(f"Stage {count:,} keys in random order, then drain", "keys", count, contenders, rounds=3))
    yield from rows
    ours, heap = (10 * rows[0].rates[name] / rows[1].rates[name] for name in contenders)
    yield Cost("Ten times the keys", f"{ours:.0f}x the time (heapq: {heap:.0f}x)", "about 10x", ours < 15)


@case
def waiters():
    async def serve(count):
        with shmrt.OrderedStagingMap(capacity=DEPTH) as staging:
            takers = asyncio.gather(*(staging.take_async(key) for key in range(count)))
            await asyncio.sleep(0)
            for key in reversed(range(count)):
                staging.put(key, key)
            await takers

    few, many = (min(timed(lambda n=n: asyncio.run(serve(n)))()[0] for _ in range(5)) for n in (1_000, 10_000))
    yield Cost("Ten times the waiting keys, from 1,000", f"{many / few:.0f}x the time", "about 10x", many / few < 15)


@case
def blocked():
    with shmrt.OrderedStagingMap() as staging:
        start = time.process_time()
        try:
            staging.take(os.getpid(), timeout=3)
        except TimeoutError:
            share = (time.process_time() - start) / 3
    yield Cost("A blocked process", f"{share:.2%} of a core", "under 1%", share < 0.01)
