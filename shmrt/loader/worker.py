"""What runs inside a worker process."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import mmap
import os
import pickle
import signal
import sys
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import DupFd
from typing import Any, Protocol

import threadpoolctl

from shmrt.errors import PeerDiedError, StagingAbortedError
from shmrt.loader.reports import (
    BUSY_NANOSECONDS,
    CELLS,
    IDLE,
    NO_SAMPLE,
    POSITION,
    REQUEST_NANOSECONDS,
    RESULT_BYTES,
    ROUND,
    SERVED,
    TICKET,
    Failure,
)
from shmrt.staging.map import OrderedStagingMap
from shmrt.tensor.nest import flatten

STACK_SIGNAL = signal.SIGURG  # ignored by default, so harmless to a worker that is still starting

_WEIGH_EVERY = 16
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Boards:
    """The boards of a pool's workers, in memory that has no name. It can be an argument of a new process."""

    def __init__(self, workers: int, inherited: Any = None) -> None:
        self._workers, size = workers, workers * CELLS * 8
        self._descriptor = os.memfd_create("shmrt-boards") if inherited is None else inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, size)
        self._cells = memoryview(mmap.mmap(self._descriptor, size)).cast("q")

    def __getitem__(self, worker: int) -> memoryview:
        return self._cells[worker * CELLS : (worker + 1) * CELLS]

    def __reduce__(self) -> tuple[Any, ...]:
        return Boards, (self._workers, DupFd(self._descriptor))


class Job(Protocol):
    """What a pool's workers do. Each gets a copy."""

    def start(self, worker: int) -> None:
        """Prepare worker number `worker`, or its replacement."""

    def serve(self, desk: "Desk", context: Any, number: int, request: Any) -> None:
        """Publish one result on `desk`, or raise."""


class Desk:
    """A job's means, inside a worker, to show its progress and to publish the result of the request in hand."""

    def __init__(self, results: OrderedStagingMap, board: memoryview) -> None:
        self.board = board
        self.ticket = IDLE
        self.is_retry = False  # an earlier worker died or stalled on this request
        self._results = results
        self._until_weighing = 0

    def put(self, result: Any) -> None:
        self._weigh(result)
        self._results.put(self.ticket, result)

    def reserve(self, result: Any) -> Any:
        """A context manager that yields `result` with shared memory in place of each `Blank`, then publishes it."""
        self._weigh(result)
        return self._results.reserve_like(self.ticket, result)

    def _weigh(self, result: Any) -> None:
        self._until_weighing -= 1
        if self._until_weighing < 0:
            self._until_weighing = _WEIGH_EVERY
            self.board[RESULT_BYTES] = max(flatten(result)[2], self.board[RESULT_BYTES] * 7 // 8, 1)


def prepare_to_fork() -> None:
    """In the parent: do once what each forked worker would otherwise do before its first batch."""
    import numpy.random  # noqa: F401

    threadpoolctl.ThreadpoolController()  # remembers the libraries' real paths


def work(
    number: int,
    job: Job | None,
    tasks: OrderedStagingMap,
    key: int,
    results: OrderedStagingMap,
    boards: Boards,
    lifeline: Connection,
    stacks: Connection,
) -> None:
    """Serve the tasks under `key`, `key + 1`, ... until the pool closes. A job that is None waits under `key - 1`."""
    _die_with_parent(lifeline)
    _take_over_signals(stacks)
    board = boards[number]
    desk = Desk(results, board)
    serve = _start(number, job, lambda: tasks.take(key - 1))
    with contextlib.suppress(StagingAbortedError, PeerDiedError):
        while True:
            board[TICKET] = IDLE
            _serve_task(serve, desk, *pickle.loads(tasks.take(key)))
            key += 1


def _start(number: int, job: Job | None, fetch: Callable[[], bytes]) -> Callable[..., None]:
    """Prepare the process and its job. If that fails, every request gets the exception."""
    try:
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # for libraries that are not loaded yet
        job = job or pickle.loads(fetch())
        _limit_threads()
        _keep_heap()
        gc.freeze()  # collections would otherwise copy every inherited page that holds an object
        job.start(number)
    except Exception as error:
        error.add_note(f"Raised while worker {number} was starting.")
        failure = Failure.of(error)
        return lambda desk, *_: desk.put(failure)
    return job.serve


def _serve_task(serve: Callable[..., None], desk: Desk, first: int, context: Any, retried: Any, requests: Any) -> None:
    board, served, began = desk.board, 0, time.perf_counter_ns()
    for number, request in requests:
        if first == board[ROUND]:
            board[POSITION] = NO_SAMPLE
            board[TICKET] = desk.ticket = first + number
            desk.is_retry = number in retried
            try:
                serve(desk, context, number, request)
            except Exception as error:
                desk.put(Failure.of(error))
            served += 1
        board[SERVED] += 1
    if served:
        elapsed = time.perf_counter_ns() - began
        board[BUSY_NANOSECONDS] += elapsed
        board[REQUEST_NANOSECONDS] = max(elapsed // served, board[REQUEST_NANOSECONDS] // 4)
    with contextlib.suppress(AttributeError, OSError, ValueError):  # a worker may be killed with no time to flush
        sys.stdout.flush()


def _die_with_parent(lifeline: Connection) -> None:
    """Have the kernel kill this process when the pipe's other end closes, whatever the process is stuck in.

    PR_SET_PDEATHSIG would fire when the starting thread ends, and would watch the wrong process under forkserver.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(0)


def _take_over_signals(stacks: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's business
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not the parent's handler, which may save a checkpoint
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.enable(stacks.fileno(), all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks.fileno())


def _limit_threads() -> None:
    """The workers are the parallelism: a thread pool in each would oversubscribe the cores."""
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if library.num_threads == 1:
            continue
        if getattr(library, "threading_layer", None) != "pthreads":
            library.set_num_threads(1)
        # After a fork, OpenBLAS's own setter first starts a thread for every core, and each spins for 0.1 s.
        elif hasattr(library.dynlib, "blas_cpu_number"):
            ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number").value = 1
        else:
            library.set_num_threads(1)
            _fork_for_nothing()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)


def _fork_for_nothing() -> None:
    """OpenBLAS ends its threads before a fork. Newer builds export no other way to have it do so."""
    libc = ctypes.PyDLL(None)
    if not (child := libc.fork()):
        libc._exit(0)
    if child > 0:
        libc.waitpid(child, None, 0)


def _keep_heap() -> None:
    """Stop glibc from returning each batch's samples to the kernel, only to fault the pages in again for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
