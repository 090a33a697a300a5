"""Old contents last as long as a call or an iteration is in them, and no longer."""

import _thread
import operator
import os
import signal
from functools import partial

import numpy as np
import pytest

import shmrt
from shmrt import DenseHashTable
from tests.support.processes import Child, in_child, segment_files
from tests.support.stepping import at_each_write

KEYS = np.arange(50_000)


@pytest.fixture
def table(nothing_left_behind):
    with DenseHashTable("int64", "int64", data=(KEYS, KEYS)) as table:
        yield table


@pytest.fixture
def is_kept(table):
    """Whether the table's first contents still take memory. They stay open, as in an idle process."""
    [part] = (path for path in segment_files() if path.name.startswith(f"{table.segment_name}."))
    with open(part, "rb") as file:
        yield lambda: os.fstat(file.fileno()).st_blocks * 512 > KEYS.nbytes


def values_of(batches):
    return np.sort(np.concatenate([values for _, values in batches]))


@pytest.mark.parametrize("change", [DenseHashTable.clear, lambda table: table.reserve(10 * len(KEYS))])
def test_an_idle_handle_keeps_nothing(table, is_kept, change):
    assert table[7] == 7 and is_kept()
    expected = in_child(lambda: change(table) or table.get(7))
    assert not is_kept()
    assert table.get(7) == expected


@pytest.mark.parametrize("count", [1, 100])
def test_the_last_iteration_to_end_frees_the_old_contents(table, is_kept, count):
    iterations = [table.export_batches(1000) for _ in range(count)]
    in_child(table.clear)
    for batches in iterations:
        assert is_kept()
        assert np.array_equal(values_of(batches), KEYS)
    assert not is_kept()


def test_more_iterations_than_seats(table):
    iterations = [table.export_batches() for _ in range(300)]
    in_child(table.clear)
    assert all(np.array_equal(values_of(batches), KEYS) for batches in iterations)


def test_dead_readers_keep_nothing(table, is_kept):
    def iterate(pipe):
        iterations = [table.export_batches() for _ in range(100)]
        pipe.send(len(iterations))
        pipe.recv()

    for _ in range(3):  # together they leave more dead tokens than there are seats
        with Child(iterate, talks=True) as reader:
            reader.receive()
    table.clear()
    assert not is_kept()


def test_a_stopped_reader_keeps_what_it_is_reading(table, is_kept):
    with next(at_each_write()).stopped_during(lambda: table[7]):
        table.clear()
        assert is_kept()


def test_an_iteration_crosses_a_fork(table):
    def finish(pipe):
        first = next(batches)
        pipe.send(None)
        pipe.recv()
        return values_of([first, *batches])

    batches = table.export_batches(1000)
    with Child(finish, talks=True) as child:
        child.receive()
        assert np.array_equal(values_of(batches), KEYS)
        table.clear()
        child.send()
        assert np.array_equal(child.result(), KEYS)


def test_an_inherited_iteration_of_replaced_contents_raises(table):
    def finish():
        with pytest.raises(shmrt.ResourceGoneError, match="after the fork"):
            next(batches)

    batches = table.export_batches(1000)
    table.clear()
    in_child(finish)
    assert np.array_equal(values_of(batches), KEYS)


def test_an_inherited_iteration_touches_no_freed_page(table):
    """In a full /dev/shm that would be a bus error."""

    def begin(pipe):
        pipe.recv()
        with pytest.raises(shmrt.ResourceGoneError) as raised:
            next(iterations[0])
        pipe.send(raised.typename)
        pipe.recv()  # the traceback keeps the view, whose end would free the pages again

    [part] = (path for path in segment_files() if path.name.startswith(f"{table.segment_name}."))
    iterations = [table.export_batches(1000)]
    with open(part, "rb") as file, Child(begin, talks=True) as child:
        iterations.clear()
        table.clear()
        blocks = os.fstat(file.fileno()).st_blocks
        child.send()
        child.receive()
        assert os.fstat(file.fileno()).st_blocks == blocks


def test_a_lookup_that_a_signal_handler_forks_gives_no_wrong_answer(table):
    def fork(*_):
        reading, writing = os.pipe()
        if os.fork():
            os._exit(0)
        os.close(writing)
        os.read(reading, 1)  # until the parent has gone, and its seat with it
        table.clear()

    def look_up():
        signal.signal(signal.SIGUSR1, fork)
        calls = partial(_thread.interrupt_main, signal.SIGUSR1), partial(table.lookup, np.tile(KEYS, 30), -1)
        with pytest.raises(shmrt.ResourceGoneError, match="after the fork"):
            list(map(operator.call, calls))  # with no bytecode between them, the handler runs inside the lookup

    in_child(look_up)
