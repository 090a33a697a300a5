"""Deaths: at every write of every protocol, and what each means for the survivors."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmrt
from tests.staging.helpers import payload, until_waiting
from tests.support.processes import PATIENCE, Child, in_child, run_python
from tests.support.stepping import at_each_system_call, at_each_write

SIZE = 300  # too large to be copied under the lock, and small enough to step through


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until_dead(action):
    with Child(action) as child, pytest.raises(EOFError):
        child.receive()


def value_for(staging, key):
    return [payload(key, SIZE)] * len(staging.dtypes) if staging.dtypes else payload(key, SIZE)


def drain(staging):
    """Empty the map, check that it still works and has all its memory back, and return the keys that it had."""
    found = staging.keys()
    staging.put(99, value_for(staging, 99), timeout=0)
    for key in [*found, 99]:
        smallest, value = staging.take_smallest(timeout=0)
        assert smallest == key and (np.array(value) == key).all()
    del value
    staging.clear()
    stats = staging.stats()
    assert (stats["size"], stats["held"], stats["bytes"], stats["waiters"]) == (0, 0, 0, [])
    assert stats["used_bytes"] < 512
    return found


def warm(staging):
    """Get a child's one-off set-up out of the way, so that the steps are those of the call itself."""
    with contextlib.suppress(TimeoutError):
        staging.take(-1, timeout=0)
    with contextlib.suppress(shmrt.DuplicateKeyError):
        staging.put(1, value_for(staging, 1))


def entered(block):
    value = block.__enter__()
    if isinstance(value, np.ndarray):
        value[:] = 2
    return block, value


def leave(kind):
    return lambda opened: opened[0].__exit__(kind, None, None)


def reservation(staging):
    return staging.reserve(2, (SIZE,), "int64")


SMALL, LARGE = payload(2, 4), payload(2, SIZE)
# What to set up, the action on that, and the keys that are there once the finished child has been killed.
PROTOCOLS = {
    "tiny put": (lambda staging: staging, lambda staging: staging.put(2, SMALL), [1, 2, 3]),
    "put": (lambda staging: staging, lambda staging: staging.put(2, LARGE), [1, 2, 3]),
    "take and release": (lambda staging: staging, lambda staging: staging.take(3).size, [1]),
    "skip": (lambda staging: staging, lambda staging: staging.skip(3), [1]),
    "reserve": (lambda staging: reservation(staging)._request, lambda request: request.start(None), [1, 3]),
    "publish": (lambda staging: entered(reservation(staging)), leave(None), [1, 2, 3]),
    "cancel": (lambda staging: entered(reservation(staging)), leave(ValueError), [1, 3]),
    "claim": (lambda staging: staging.claim(3)._request, lambda request: request.start(None), [1, 3]),
    "acknowledge": (lambda staging: entered(staging.claim(3)), leave(None), [1]),
    "put back": (lambda staging: entered(staging.claim(3)), leave(ValueError), [1, 3]),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_death_at_each_write(staging, protocol):
    prepare, action, after = PROTOCOLS[protocol]
    outcomes = []
    for death in at_each_write():
        staging.put(1, payload(1, SIZE))
        staging.put(3, payload(3, SIZE))
        death.during(action, prepare=lambda: (warm(staging), prepare(staging))[1])
        outcomes.append(drain(staging))
    assert outcomes[0] == [1, 3] and outcomes[-1] == after
    assert all(outcome in ([1, 3], after) for outcome in outcomes)


def test_death_in_a_put_of_several_components(make):
    staging = make(["int64"] * 2)

    def prepare():
        warm(staging)
        return staging._put(2, (LARGE, LARGE), None)

    for death in at_each_write(stride=2):
        staging.put(1, [payload(1, SIZE)] * 2)
        finished = death.during(lambda request: request.start(None), prepare)
        assert staging.incomplete_size() == 0
        assert drain(staging) in ([[1, 2]] if finished else [[1], [1, 2]])


def test_death_while_repairing_an_earlier_death(staging):
    def start(death):
        staging.put(1, payload(1, SIZE))
        staging.put(3, payload(3, SIZE))
        with death.stopped_during(lambda _: staging.put(2, SMALL), prepare=lambda: warm(staging)):
            return shmrt.staging.control.glance(staging._board)["size"] == 3  # counted, but not yet committed

    for first in at_each_write(stride=2, always=True):
        if start(first):
            break
        drain(staging)
    assert drain(staging) == [1, 3]
    for second in at_each_write(stride=2):
        start(first)
        second.during(lambda: len(staging))
        assert drain(staging) == [1, 3]


def test_death_while_sweeping(staging):
    for death in at_each_write(stride=2):
        for key in range(6):
            staging.put(key, payload(key, SIZE))
        until_dead(lambda: (staging.take(1), staging.take(2), staging.take(4), die()))
        death.during(lambda: staging.take(0))  # enrolling finds the dead consumer
        assert drain(staging) in ([0, 3, 5], [3, 5])


def test_death_while_growing(make):
    large = payload(2, 600_000)
    for death in at_each_system_call():
        staging = make()
        staging.put(1, payload(1, SIZE))
        finished = death.during(lambda: staging.put(2, large))  # noqa: B023
        staging.put(3, payload(3, 70_000))
        assert drain(staging) in ([[1, 2, 3]] if finished else [[1, 3], [1, 2, 3]])
        assert staging.stats()["shared_bytes"] <= 2 << 20


def test_stopped_lock_holder_is_not_robbed_and_timeouts_fire(staging):
    staging.put(1, payload(1, SIZE))
    death = next(at_each_write())  # the first write takes the lock
    with death.stopped_during(lambda _: staging.put(2, SMALL), prepare=lambda: warm(staging)) as pid:
        with pytest.raises(shmrt.WaitTimeoutError, match=f"process {pid} has it locked"):
            staging.take(1, timeout=0.05)
        assert staging.stats()["lock_holder"] == pid
    assert drain(staging) == [1]


def test_waiter_learns_that_its_key_died_with_its_producer(staging):
    def reserve_and_pause(pipe):
        with staging.reserve(0, (5,), "int8"):
            pipe.send(None)
            pipe.recv()

    with Child(reserve_and_pause, talks=True) as producer, ThreadPoolExecutor() as pool:
        producer.receive()
        waiting = pool.submit(staging.take, 0)
        until_waiting(staging)
        producer.kill()
        with pytest.raises(shmrt.PeerDiedError, match="reserved key 0"):
            waiting.result()
    staging.put(0, "again")
    assert staging.take(0) == "again"


@pytest.mark.parametrize("end", [die, lambda: 1 / 0], ids=["killed", "exception"])
def test_consumer_drains_and_then_learns_that_the_producer_died(staging, end):
    with Child(lambda: (staging.put(0, "sent"), end())) as producer:
        entries = iter(staging)
        assert next(entries) == (0, "sent")
        with pytest.raises(shmrt.PeerDiedError, match="producer"):
            next(entries)
        producer.kill()
    in_child(staging.put, 1, "from its replacement")
    assert staging.take(1) == "from its replacement"
    with pytest.raises(shmrt.WaitTimeoutError):
        staging.take(2, timeout=0.01)


def test_wait_is_not_hopeless_while_another_producer_may_come(make):
    staging = make(producers=2)
    until_dead(lambda: (staging.put(0, 0), die()))
    with pytest.raises(shmrt.WaitTimeoutError):
        staging.take(1, timeout=0.01)
    staging.finish()
    with pytest.raises(shmrt.PeerDiedError):
        staging.take(1)


def test_putter_learns_that_the_consumer_died(make):
    staging = make(capacity=1)
    staging.put(0, 0)
    until_dead(lambda: (staging.take(0), die()))
    staging.put(1, 1)
    with pytest.raises(shmrt.PeerDiedError, match="consumer"):
        staging.put(2, 2)


def test_dead_waiter_no_longer_admits_its_key(make):
    staging = make(capacity=1)
    staging.put(1, 1)
    with Child(staging.take, 0):
        until_waiting(staging)
    with pytest.raises(shmrt.WaitTimeoutError):
        staging.put(0, 0, timeout=0)


def test_entry_that_keeps_killing_its_claimers_is_reported(staging):
    def claim_and_die():
        with staging.claim():
            die()

    staging.put(0, payload(0))
    staging.put(1, "next")
    for _ in range(3):
        assert len(staging) == 2
        until_dead(claim_and_die)
    with pytest.raises(shmrt.PoisonedEntryError, match="key 0") as caught, staging.claim():
        pass
    assert caught.value.key == 0 and np.array_equal(caught.value.load(), payload(0))
    assert staging.take_smallest() == (1, "next")


def test_late_producer_does_not_pass_for_a_dead_ones_replacement(make):
    staging = make(producers=2)
    until_dead(lambda: (staging.put(0, 0), die()))
    in_child(lambda: (staging.put(1, 1), staging.finish()))
    with staging.claim(0), pytest.raises(shmrt.PeerDiedError):
        staging.take(2)


def test_poller_learns_in_the_end_that_a_process_of_several_producers_died(make):
    staging = make(producers=2)
    until_dead(lambda: (staging.put(0, 0), die()))
    with pytest.raises(shmrt.PeerDiedError):
        while True:
            with contextlib.suppress(TimeoutError):
                staging.take(1, timeout=0)


def test_dead_producers_key_does_not_deadlock_the_survivor_behind_a_full_map(make):
    staging = make(capacity=2, producers=2)
    until_dead(lambda: (staging.put(0, 0), die()))
    with Child(lambda: [staging.put(key, key) for key in range(1, 100, 2)]), pytest.raises(shmrt.PeerDiedError):
        list(staging.in_sequence())


def test_producer_that_dies_before_its_first_put_does_not_hang_its_parent():
    source = """
        import multiprocessing, os, shmrt
        staging = shmrt.OrderedStagingMap()
        multiprocessing.get_context("fork").Process(target=os._exit, args=(1,)).start()
        try:
            list(staging)
        except shmrt.PeerDiedError as error:
            print(error)
    """
    assert "every other process" in run_python(source)


@pytest.mark.parametrize("ending", ["1 / 0", "staging.put(0, 0); 1 / 0", "with staging: sys.exit(1)"])
def test_a_parent_that_fails_does_not_wait_for_a_child_that_waits_for_it(ending):
    source = f"""if True:
        import multiprocessing, sys, shmrt
        staging = shmrt.OrderedStagingMap()
        multiprocessing.get_context("fork").Process(target=list, args=[staging]).start()
        {ending}
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and "PeerDiedError" in done.stderr


def put_and_divide(staging, divisor):
    staging.put(0, 0)
    1 / divisor


@pytest.mark.parametrize("divisor", [0, 1])
def test_only_a_child_that_ends_in_an_exception_counts_as_dead(staging, context, divisor):
    process = context.Process(target=put_and_divide, args=(staging, divisor))
    process.start()
    process.join()
    assert staging.stats()["dead_producers"] == (not divisor)


@pytest.mark.parametrize("code", [None, 0, 3, "bad input"])
@pytest.mark.parametrize(
    "program",
    [
        "staging = opened(); sys.exit(code)",
        "def main(staging): sys.exit(code)\nmain(opened())",
        "with opened(): sys.exit(code)",
    ],
    ids=["global", "local", "with"],
)
def test_a_program_that_exits_with_a_failing_status_counts_as_dead(make, container, program, code):
    staging = make(shared_name="map", container=container)
    start = f"import sys, shmrt\ncode = {code!r}\n"
    start += f"def opened(): (staging := shmrt.attach('map', {container!r})).put(0, 0); return staging\n"
    done = subprocess.run([sys.executable, "-c", start + program], capture_output=True, text=True)
    assert done.stderr.strip() == (code if isinstance(code, str) else "")
    assert (staging.take(0), staging.stats()["dead_producers"]) == (0, bool(code))


@pytest.mark.parametrize(
    "program",
    [
        "atexit.register(lambda: staging.put(1, bytes(2**25))); staging = opened(0)",
        "kept = []; atexit.register(lambda: kept.append(opened(1))); opened(0)",
        "atexit.register(lambda: staging.close()); staging = opened(0); sys.exit(3)",
        "atexit.register(lambda: staging.finish()); staging = opened(0); sys.exit(3)",
        "staging = opened(0); atexit._run_exitfuncs(); os._exit(0)",
        "staging = opened(0); sys.last_value = ValueError()",
        "sys.orig_argv.clear(); staging = opened(0); sys.exit(30)",
    ],
    ids=["late put", "late attach", "late close", "late finish", "handlers by hand", "error shown", "embedded"],
)
def test_a_program_that_ends_in_good_order_is_not_dead(make, container, program):
    staging = make(shared_name="map", container=container)
    start = "import atexit, os, sys, shmrt\n"
    start += f"def opened(key): (staging := shmrt.attach('map', {container!r})).put(key, 0); return staging\n"
    done = subprocess.run([sys.executable, "-c", start + program], capture_output=True, text=True)
    assert (done.stderr, staging.take(0), staging.stats()["dead_producers"]) == ("", 0, 0)


def put_after_returning(staging):
    staging.put(0, 0)
    threading.Thread(target=lambda: (threading.main_thread().join(), staging.put(1, 1))).start()


def test_a_child_whose_thread_outlasts_its_target_is_not_dead(staging, context):
    process = context.Process(target=put_after_returning, args=(staging,))
    process.start()
    process.join()
    assert (len(staging), staging.stats()["dead_producers"]) == (2, 0)


def test_a_parent_that_exits_leaves_its_child_alone_with_a_private_map():
    source = """
        import multiprocessing, sys, shmrt
        def consume(staging):
            try:
                list(staging)
            except shmrt.PeerDiedError as error:
                print(error)
        def main(staging):
            multiprocessing.get_context("fork").Process(target=consume, args=(staging,)).start()
            staging.put(0, 0)
            sys.exit()
        main(shmrt.OrderedStagingMap())
    """
    assert "every other process" in run_python(source)


def test_a_program_does_not_look_dead_while_its_interpreter_shuts_down(make, container):
    staging = make(shared_name="map", container=container)
    source = f"""if True:
        import os, shmrt
        class Last:
            def __del__(self, os=os):
                os.write(1, b".")
                os.read(0, 1)
        staging = shmrt.attach("map", {container!r})
        staging.put(0, 0)
        last = Last()
    """
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        assert program.stdout.read(1) == b"."
        assert staging.stats()["dead_producers"] == 0
    assert (program.returncode, staging.stats()["dead_producers"]) == (0, 0)


def open_and_pause(pipe, container):
    with shmrt.attach("map", container):
        pipe.send(None)
        pipe.recv()


@pytest.mark.parametrize(
    "wait", [lambda staging: staging.take(1), lambda staging: staging.put(1, 1)], ids=["take", "put"]
)
def test_peer_that_dies_before_its_first_call_does_not_hang_a_named_map(make, container, wait):
    staging = make(capacity=1, shared_name="map", container=container)
    staging.put(0, 0)
    staging.close()
    staging = shmrt.attach("map", container)
    with Child(open_and_pause, container, talks=True) as peer:
        peer.receive()
    with staging, pytest.raises(shmrt.PeerDiedError, match="a process that had opened"):
        wait(staging)


def test_dead_newcomer_is_not_missed_while_another_may_be_the_producer(make, container):
    staging = make(shared_name="map", container=container)
    with Child(open_and_pause, container, talks=True) as slow_producer:
        slow_producer.receive()
        with Child(open_and_pause, container, talks=True) as bystander:
            bystander.receive()
        with pytest.raises(shmrt.WaitTimeoutError):
            staging.take(0, timeout=2.5)


def test_newcomer_that_died_before_this_one_came_is_not_missed(container):
    until_dead(lambda: (shmrt.OrderedStagingMap(shared_name="map", container=container), die()))
    with shmrt.attach("map", container) as staging, pytest.raises(shmrt.WaitTimeoutError):
        staging.take(0, timeout=2.5)


def test_another_consumer_does_not_hide_a_dead_newcomer(make, container):
    staging = make(shared_name="map", container=container)
    with pytest.raises(shmrt.WaitTimeoutError):
        staging.take(0, timeout=0)
    with Child(open_and_pause, container, talks=True) as producer:
        producer.receive()
    with shmrt.attach("map", container) as latecomer, pytest.raises(shmrt.PeerDiedError):
        latecomer.take(1, timeout=10)


def divide(staging, divisor):
    1 / divisor


def attach_and_divide(container, divisor):
    divide(shmrt.attach("map", container), divisor)


@pytest.mark.parametrize("target", [divide, attach_and_divide])
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_child_that_raises_before_its_first_call_counts_as_dead(make, container, method, target):
    staging = make(shared_name="map", container=container)
    with pytest.raises(shmrt.WaitTimeoutError):
        staging.take(0, timeout=0)
    argument = staging if target is divide else container
    process = multiprocessing.get_context(method).Process(target=target, args=(argument, 0))
    process.start()
    process.join()
    with pytest.raises(shmrt.PeerDiedError):
        staging.take(0, timeout=10)
