import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

import shmrt
from shmrt import Loader
from tests.loader.datasets import (
    Blocks,
    Noisy,
    Numbers,
    Troubled,
    TroubledInBatches,
    die,
    epoch_of,
    flat,
    hang_here,
    hang_with_the_gil,
    plain,
    raise_value_error,
    segfault,
    tokens_in,
)
from tests.support.processes import run_python

both_kinds = pytest.mark.parametrize("kind", [Troubled, TroubledInBatches])


def undisturbed(length, size):
    return epoch_of(Loader(Noisy(length), size, True, 0, 0))


@both_kinds
@pytest.mark.parametrize("in_order", [True, False])
def test_a_killed_worker_is_replaced_and_the_epoch_is_unchanged(tmp_path, kind, in_order):
    with Loader(kind(60, [17], die, tokens_in(tmp_path, 3)), 4, True, 0, 2, in_order=in_order) as loader:
        arrange = list if in_order else sorted
        assert arrange(epoch_of(loader)) == arrange(undisturbed(60, 4))
        assert loader.stats()["restarts"] == 3


def test_replacements_start_under_every_method(tmp_path, context):
    with Loader(Troubled(20, [7], die, tokens_in(tmp_path, 1)), 4, True, 0, 1, start_method=context) as loader:
        assert epoch_of(loader) == undisturbed(20, 4)


def test_workers_killed_between_epochs_are_replaced():
    with Loader(Numbers(40), 4, num_workers=2) as loader:
        list(loader)
        for pid in loader.stats()["worker_pids"]:
            os.kill(pid, signal.SIGKILL)
        assert flat(loader) == list(range(40))


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("size", [8, 200_000])
def test_kills_at_random_moments_change_nothing(size, in_order):
    chance = random.Random(size)
    with Loader(Blocks(1500, size), 3, num_workers=3, in_order=in_order) as loader:
        firsts = []
        for step, batch in enumerate(loader):
            assert (batch == (batch[0, 0] + np.arange(3)[:, None]) % 251).all()
            firsts.append(int(batch[0, 0]))
            if step % 25 == 0:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(chance.choice(loader.stats()["worker_pids"]), signal.SIGKILL)
        arrange = list if in_order else sorted
        assert arrange(firsts) == arrange(index % 251 for index in range(0, 1500, 3))
        assert loader.stats()["restarts"] > 0


@both_kinds
@pytest.mark.parametrize(
    ("trouble", "message"),
    [(die, "SIGKILL"), (segfault, "SIGSEGV(.|\n)*in segfault"), (sys.exit, "exited with status 0")],
)
def test_a_sample_that_keeps_killing_workers_is_named(kind, trouble, message):
    with Loader(kind(24, [13], trouble), 4, num_workers=2) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 3))) == 3
        with pytest.raises(shmrt.WorkerDiedError, match=f"sample 13 has killed 4 workers.*{message}") as caught:
            next(batches)
        assert caught.value.sample_index == 13
        assert [batch[0][0] for batch in batches] == [16, 20]


def test_a_collate_fn_that_keeps_killing_workers_is_reported_with_its_batch():
    loader = Loader(Numbers(3), 3, num_workers=1, collate_fn=lambda _: die(), on_error="skip")
    with loader, pytest.raises(shmrt.WorkerDiedError, match=r"batch of samples \[0, 1, 2\]"):
        list(loader)


@both_kinds
@pytest.mark.parametrize("trouble", [hang_here, hang_with_the_gil])
def test_a_stuck_sample_is_named_with_the_workers_stack(kind, trouble):
    loader = Loader(kind(24, [13], trouble), 4, num_workers=2, timeout=0.4)
    with loader, pytest.raises(TimeoutError, match=f"(?s)sample 13 took longer.*0.4 s.*in {trouble.__name__}"):
        list(loader)


def test_the_timeout_is_for_one_sample_and_not_for_the_batch():
    with Loader([0.1] * 8, 8, num_workers=1, transform=threading.Event().wait, timeout=0.5) as loader:
        assert flat(loader) == [False] * 8


class Locked(Noisy):
    def __init__(self, length):
        super().__init__(length)
        self.lock = threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


def test_a_worker_forked_while_a_lock_was_held_is_replaced():
    dataset = Locked(20)
    with Loader(dataset, 4, True, 0, 2, start_method="fork") as loader:
        with dataset.lock:
            batches = iter(loader)
        assert epoch_of(batches) == undisturbed(20, 4)
        assert loader.stats()["restarts"] == 2


def test_a_lock_that_is_held_at_every_fork_is_reported_and_no_sample_is_skipped_for_it():
    dataset = Locked(1)
    loader = Loader(dataset, num_workers=1, start_method="fork", on_error="skip")
    with loader, dataset.lock, pytest.raises(shmrt.WorkerDiedError, match=r"(?s)forkserver.*in __getitem__"):
        list(loader)


def test_a_worker_that_waits_for_its_own_thread_or_for_another_process_is_left_alone():
    event = multiprocessing.Event()

    def wait(index):
        (timer := threading.Timer(0.2, event.wait)).start()
        timer.join()
        return index

    with Loader(Numbers(1), num_workers=1, transform=wait, start_method="fork") as loader:
        batches = iter(loader)
        (release := threading.Timer(0.5, event.set)).start()
        assert (flat(batches), loader.stats()["restarts"]) == ([0], 0)
        release.join()


def test_workers_that_are_all_killed_before_they_begin_end_in_an_error():
    loader = Loader(Numbers(1), num_workers=1, worker_init_fn=lambda _: die(), start_method="fork")
    with loader, pytest.raises(shmrt.WorkerDiedError, match=r"failed to start 16 times.*SIGKILL"):
        list(loader)


def test_a_forked_replacement_has_nothing_to_import_before_it_delivers():
    script = """
        import sys, shmrt
        from tests.loader.datasets import Blocks
        modules = lambda sample: (sample, " ".join(sys.modules))
        for _, (names,) in shmrt.Loader(Blocks(3, 10**5), num_workers=1, transform=modules, start_method="fork"):
            print(*set(names.split()) - set(sys.modules))
    """
    assert run_python(script) == ""


def test_a_stopped_worker_is_replaced_after_the_timeout():
    with Loader(Numbers(8), 4, num_workers=1, timeout=0.3) as loader:
        list(loader)
        os.kill(loader.stats()["worker_pids"][0], signal.SIGSTOP)
        assert flat(loader) == list(range(8))


@both_kinds
@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_arrives_in_its_turn_with_type_index_and_traceback(kind, workers):
    with Loader(kind(24, [13], raise_value_error), 4, num_workers=workers) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 3))) == 3
        with pytest.raises(ValueError, match=r"a bad record \(in sample 13\)") as caught:
            next(batches)
        assert caught.value.sample_index == 13
        assert "in raise_value_error" in "".join(traceback.format_exception(caught.value))
        assert loader.state_dict()["position"] == 12
        assert [batch[0][0] for batch in batches] == [16, 20]


class Awkward(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.line, self.lock = line, threading.Lock()


def error_from(error, workers=1):
    def throw():
        raise error

    with Loader(Troubled(2, [1], throw), 2, num_workers=workers) as loader, pytest.raises(Exception) as caught:
        list(loader)
    return caught.value


def test_exceptions_keep_what_handlers_look_at():
    missing = error_from(FileNotFoundError(errno.ENOENT, "No such file", "a.jpg"))
    assert (type(missing), missing.errno, missing.filename) == (FileNotFoundError, errno.ENOENT, "a.jpg")
    assert missing.__notes__ == ["Raised in sample 1."]
    assert error_from(KeyError("label")).args == ("label",)
    awkward = error_from(Awkward("a.txt", line=3))
    assert (type(awkward), awkward.line, str(awkward)) == (Awkward, 3, "a.txt:3 (in sample 1)")


def test_an_exception_whose_class_cannot_travel_is_named():
    class Local(Exception):
        pass

    error = error_from(Local("trouble"))
    assert type(error) is shmrt.WorkerError
    assert str(error).endswith("Local: trouble (in sample 1)")


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_sample_does_not_end_the_epoch_quietly(workers):
    assert "StopIteration in sample 1" in str(error_from(StopIteration(), workers))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("width", [1, 20_000])
def test_a_bad_index_into_an_array_is_named(workers, width):
    loader = Loader(np.zeros((4, width)), 2, sampler=[0, 4], num_workers=workers)
    with loader, pytest.raises(IndexError, match="in sample 4"):
        list(loader)


def test_skipping_never_leaves_a_rank_a_batch_short():
    loader = Loader(Troubled(4, [2], raise_value_error), num_workers=0, on_error="skip", rank=0, world_size=2)
    with pytest.raises(shmrt.WorkerError, match=r"every sample of a batch is bad \(\[2\]"):
        list(loader)


def test_skipping_does_not_hide_a_dataset_that_is_gone(tmp_path):
    shmrt.write_lmdb(tmp_path / "records", [b"a", b"b"])
    with shmrt.LMDBDataset(tmp_path / "records") as dataset:
        batches = iter(Loader(dataset, num_workers=0, on_error="skip"))
    with pytest.raises(shmrt.ResourceClosedError):
        next(batches)


def test_a_death_is_noticed_while_other_workers_keep_delivering(tmp_path):
    with Loader(Troubled(10**9, [0], die, tokens_in(tmp_path, 1)), num_workers=2, in_order=False) as loader:
        assert any(batch[0] == 0 for batch in loader)


def test_a_batch_that_cannot_be_sent_is_an_error():
    loader = Loader(Numbers(2), num_workers=1, transform=lambda _: threading.Lock())
    with loader, pytest.raises(TypeError, match="cannot be passed to another process"):
        list(loader)


def test_an_exception_in_worker_init_fn_arrives():
    loader = Loader(Numbers(2), num_workers=1, worker_init_fn=lambda worker: 1 / worker)
    with loader, pytest.raises(ZeroDivisionError, match="while worker 0 was starting"):
        list(loader)


@both_kinds
@pytest.mark.parametrize(
    ("trouble", "options", "reason"),
    [
        (raise_value_error, {"num_workers": 0}, "ValueError: a bad record"),
        (raise_value_error, {"num_workers": 2}, "ValueError: a bad record"),
        (die, {"num_workers": 2}, "WorkerDiedError"),
        (hang_here, {"num_workers": 2, "timeout": 0.25}, "SampleTimeoutError"),
    ],
)
def test_bad_samples_can_be_skipped_and_listed(kind, trouble, options, reason):
    with Loader(kind(7, [1, 4, 5], trouble), 2, on_error="skip", **options) as loader:
        assert [plain(batch[0]) for batch in loader] == [[0], [2, 3], [6]]
        assert [(sample.index, sample.epoch) for sample in loader.skipped] == [(1, 0), (4, 0), (5, 0)]
        assert all(sample.reason.startswith(reason) for sample in loader.skipped)
        assert loader.stats()["skipped"] == 3
