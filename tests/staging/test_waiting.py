"""Blocking, waking and the ways in which a wait ends."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmrt
from tests.staging.helpers import payload, until_waiting
from tests.support.processes import Child, in_child


@pytest.mark.parametrize("limits", [{"capacity": 3}, {"memory_limit": 50_000}, {}], ids=str)
def test_four_producers_and_three_consumers_deliver_each_entry_once(make, limits):
    staging = make(producers=4, **limits)

    def produce(first):
        for key in range(first, 6000, 4):
            staging.put(key, payload(key, key % 7 * 300 + 1))
        staging.finish()

    def consume():
        return [key for key, value in staging if (value == key).all()]

    consumers, producers = [Child(consume) for _ in range(3)], [Child(produce, first) for first in range(4)]
    assert sorted(key for consumer in consumers for key in consumer.result()) == list(range(6000))
    assert [producer.result() for producer in producers] == [None] * 4


@pytest.mark.parametrize("limits", [{"capacity": 2}, {"memory_limit": 16_000}], ids=str)
@pytest.mark.parametrize("first_to_wait", ["taker", "putter"])
def test_awaited_key_is_admitted_to_a_full_map(make, limits, first_to_wait):
    staging = make(**limits)
    staging.put(1, payload(1))
    staging.put(2, payload(2))
    calls = [lambda: staging.take(0)[0], lambda: staging.put(0, payload(0))]
    with Child(calls[first_to_wait == "putter"]) as first:
        until_waiting(staging)
        assert {calls[first_to_wait == "taker"](), first.result()} == {0, None}
    with pytest.raises(TimeoutError):
        staging.put(0, payload(0), timeout=0.01)


def test_memory_limit_is_exact(make):
    staging = make(memory_limit=1000)
    with pytest.raises(shmrt.EntryTooLargeError, match=r"1001 bytes.*memory_limit=1000"):
        staging.put(0, np.zeros(1001, np.uint8))
    staging.put(0, {"a": np.zeros(600, np.uint8), "b": np.zeros(100, np.float32)})
    with pytest.raises(TimeoutError):
        staging.put(1, np.zeros(1, np.uint8), timeout=0)
    kept = staging.take(0)
    staging.put(1, np.zeros(1000, np.uint8), timeout=0)
    assert kept["a"].size == 600


def test_in_sequence_orders_passes_skips_and_reports_gaps(make):
    staging = make(capacity=2, producers=3)

    def produce(first):
        for key in range(first, 300, 3):
            staging.skip(key) if key % 10 == 0 else staging.put(key, key)
        staging.finish()

    producers = [Child(produce, first) for first in range(3)]
    assert list(staging.in_sequence()) == [(key, key) for key in range(300) if key % 10]
    assert [producer.result() for producer in producers] == [None] * 3

    gappy = make()
    gappy.put(1, "late")
    gappy.finish()
    with pytest.raises(shmrt.MissingKeyError, match="without key 0"):
        next(gappy.in_sequence())
    assert gappy.take(1) == "late"

    halves = make(["int8", "int8"])
    halves.put(0, [1], indices=[0])
    halves.finish()
    with pytest.raises(shmrt.MissingKeyError, match="lack components"):
        next(halves.in_sequence())


@pytest.mark.parametrize("call", ["take", "take_smallest", "put"])
@pytest.mark.parametrize(
    ("event", "error"),
    [
        ("finish", shmrt.StagingFinishedError),
        ("abort", shmrt.StagingAbortedError),
        ("close", shmrt.ResourceClosedError),
        ("unlink", shmrt.ResourceGoneError),
    ],
)
def test_each_ending_has_its_own_error(make, call, event, error):
    staging = make(capacity=1)
    if call == "put":
        staging.put(9, 9)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(getattr(staging, call), *{"take": (0,), "take_smallest": (), "put": (0, 0)}[call])
        until_waiting(staging)
        in_child(staging.unlink) if event == "unlink" else getattr(staging, event)()
        assert type(waiting.exception()) is error


def test_abort_carries_the_cause(staging):
    staging.put(0, 0)
    in_child(staging.abort, ValueError("bad shard"))
    with pytest.raises(shmrt.StagingAbortedError, match="ValueError: bad shard"):
        list(staging)


@pytest.mark.parametrize("fails", [False, True])
def test_map_is_not_drained_while_a_claim_or_reservation_is_open(staging, fails):
    staging.put(0, 0)
    with ThreadPoolExecutor() as pool:
        try:
            with staging.claim(), staging.reserve(1, (1,), "int8"):
                assert (staging.keys(), staging.keys(claimed=True)) == ([], [0])
                staging.finish()
                rest = pool.submit(lambda: sorted(key for key, _ in staging))
                until_waiting(staging)
                1 / (not fails)
        except ZeroDivisionError:
            pass
        assert rest.result() == ([0] if fails else [1])


def test_join_waits_for_entries_and_claims(staging):
    staging.put(0, 0)
    with staging.claim(), pytest.raises(shmrt.WaitTimeoutError):
        staging.join(timeout=0.01)
    staging.put(1, 1)
    with Child(staging.take, 1):
        staging.join()
    staging.put(2, 2)
    staging.abort("no more")
    with pytest.raises(shmrt.StagingAbortedError):
        staging.join()


def test_clear_frees_putters_and_ends_claims(make):
    staging = make(capacity=2)
    staging.put(0, 0)
    staging.put(1, 1)
    with Child(staging.put, 2, 2) as putter, pytest.raises(ZeroDivisionError), staging.claim():
        until_waiting(staging)
        staging.clear()
        putter.result()
        1 / 0  # noqa: B018
    assert staging.keys() == [2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("call", ["take", "put"])
def test_signals_end_a_wait(make, number, call):
    staging = make(capacity=1)
    staging.put(9, 9)

    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        try:
            staging.take(0) if call == "take" else staging.put(0, 0)
        except (KeyboardInterrupt, SystemExit) as error:
            return type(error), staging.stats()["waiters"]

    with Child(wait) as child:
        until_waiting(staging)
        os.kill(child.pid, number)
        assert child.result() == (KeyboardInterrupt if number == signal.SIGINT else SystemExit, [])


def test_threads_share_one_handle(make):
    staging = make(capacity=4, producers=3)

    def produce(first):
        for key in range(first, 900, 3):
            staging.put(key, payload(key, 40_000 if key % 50 == 0 else 300))
        staging.finish()

    with ThreadPoolExecutor(6) as pool:
        consumers = [pool.submit(lambda: [key for key, value in staging if value[-1] == key]) for _ in range(3)]
        list(pool.map(produce, range(3)))
        assert sorted(key for consumer in consumers for key in consumer.result()) == list(range(900))


def test_cancelled_coroutines_lose_nothing(make):
    staging, received, sent = make(capacity=2), [], []

    async def churn(call, done, rounds):
        for turn in range(rounds):
            task = asyncio.create_task(call(turn))
            for _ in range(turn % 4):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                done(turn, task.result())

    async def main():
        await asyncio.gather(
            churn(lambda key: staging.put_async(key, key), lambda key, _: sent.append(key), 900),
            churn(lambda _: staging.take_smallest_async(), lambda _, item: received.append(item[1]), 600),
        )
        staging.finish()
        received.extend([value async for _, value in staging])

    asyncio.run(main())
    assert 0 < len(sent) < 900 and sorted(received) == sent
    assert staging.stats()["waiters"] == []


def test_many_coroutines_wait_without_threads(make):
    staging, threads = make(capacity=1), threading.active_count()

    async def main():
        with pytest.raises(shmrt.WaitTimeoutError):
            await staging.take_async(0, timeout=0.01)
        takers = asyncio.gather(*(staging.take_async(key) for key in range(1500)))
        await asyncio.sleep(0)
        for key in reversed(range(1500)):
            staging.put(key, key, timeout=0)  # every one is awaited, and so admitted
        assert threading.active_count() == threads
        return await takers

    assert asyncio.run(main()) == list(range(1500))
