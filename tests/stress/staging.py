"""Producers and consumers of a bounded map, killed at random.

A consumer that claims records the key inside its claim, so no acknowledged put may go missing. One that takes can die
between the take and its record, so each such death excuses one key; in return, no key may be recorded twice.
"""

import contextlib
import functools

import numpy as np

import shmrt
from tests.stress.crew import Crew, shared_array

PRODUCERS, CONSUMERS, KEYS = 3, 2, 1 << 24
SIZES = (1, 30, 500, 9_000, 70_000)
NO_LUCK = (shmrt.WaitTimeoutError, shmrt.PeerDiedError)


def run_round(kills, rng, tally):
    claims, several = rng.integers(2, size=2).astype(bool)
    staging = shmrt.OrderedStagingMap(["int64"] * 2 if several else None, capacity=8, memory_limit=3 << 20)
    acknowledged, delivered = shared_array(KEYS), shared_array((CONSUMERS, KEYS))
    stopping = shared_array(1)  # until then, only a call that succeeds counts as moving
    begun, is_taking, excused = shared_array(PRODUCERS), shared_array(PRODUCERS + CONSUMERS), []

    def produce(producer, rng):
        while True:
            begun[producer] += 1
            key, size = int(begun[producer]) * PRODUCERS + producer, rng.choice(SIZES)
            with contextlib.suppress(*NO_LUCK):
                if key % 4:
                    staging.put(key, (np.full(size, key), np.full(2, key)), timeout=0.1)
                else:
                    with staging.reserve(key, [(size,), (2,)], "int64", timeout=0.1) as arrays:
                        arrays[0][:] = arrays[1][:] = key
                acknowledged[key] = 1
            if acknowledged[key] or stopping[0]:
                yield

    def record(consumer, key, value):
        assert all((array == key).all() for array in value), "a torn value"
        delivered[consumer, key] += 1

    def receive(consumer, timeout):
        try:
            if claims:
                with staging.claim(timeout=timeout) as (key, value):
                    record(consumer, key, value)
            else:
                is_taking[PRODUCERS + consumer] = 1
                key, value = staging.take_smallest(timeout=timeout)
                record(consumer, key, value)
                is_taking[PRODUCERS + consumer] = 0
        except shmrt.PoisonedEntryError as error:
            record(consumer, key := error.key, value := error.load())
        return key, value

    def consume(consumer, rng):
        kept = {}
        while True:
            try:
                kept[rng.integers(4)] = receive(consumer, 0.1)
            except NO_LUCK:
                if not stopping[0]:
                    continue
            assert all(value[0][-1] == key for key, value in kept.values()), "an array changed under its holder"
            yield

    jobs = [functools.partial(produce, producer) for producer in range(PRODUCERS)]
    jobs += [functools.partial(consume, consumer) for consumer in range(CONSUMERS)]
    with staging, Crew(jobs, rng, tally) as crew:
        for _ in range(kills):
            crew.kill_one(lambda slot: excused.append(is_taking[slot]))
        stopping[0] = 1
        crew.stop()
        for _ in range(len(staging)):
            receive(0, timeout=0)
        used = (begun.max() + 1) * PRODUCERS
        times = delivered[:, :used].sum(axis=0)
        assert claims or times.max() == 1, "take delivered an entry twice"
        assert np.count_nonzero(acknowledged[:used] > times) <= sum(excused), "an acknowledged put was lost"
        staging.clear()
        stats = staging.stats()
        assert (stats["size"], stats["held"], stats["bytes"], stats["waiters"]) == (0, 0, 0, [])
        assert stats["used_bytes"] < 512, "a dead process's memory did not come back"
        assert stats["shared_bytes"] < 40 << 20
