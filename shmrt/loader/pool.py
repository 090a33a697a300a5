"""Worker processes that turn numbered requests into results in shared memory, and are replaced when they die.

Invariant: the parent remembers each request, and which worker has it, until the result has been collected. Tasks and
results travel through two private staging maps, where a death leaves an entry whole or absent. So after a death, the
dead worker's requests that have no result are exactly the ones to send to its replacement.

Several threads may use a pool if no two use one worker at the same time.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmrt.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    PeerDiedError,
    ResourceClosedError,
    StagingAbortedError,
    WaitTimeoutError,
    WorkerDiedError,
)
from shmrt.loader import worker as child
from shmrt.loader.deadlock import helpless_sleep
from shmrt.loader.reports import IDLE, NO_SAMPLE, POSITION, ROUND, SERVED, STARTING, TICKET, Casualty
from shmrt.loader.worker import Job
from shmrt.staging.map import OrderedStagingMap

DEATHS_PER_SAMPLE = 4  # fewer might be chance, such as the kernel's choice when memory runs out
DEATHS_ELSEWHERE = 16  # while starting or between samples, where a kill is more likely to have come from outside
_POLL_SECONDS = 0.02  # how often a wait looks at the workers
_PAUSE_SECONDS = 0.002  # in place of a wait that the map refuses, as it does while no live worker has published
_START_SECONDS = 120.0  # what a start may take, on top of the timeout
_EXIT_SECONDS = 0.25  # what a closing pool gives busy workers
_ROUND_SHIFT = 40  # a ticket is the round, shifted by this, plus the request's number
_CLOSED = "the workers have been closed."
_DEADLOCKED = (
    "waited for a lock that nothing in it could release. A forked worker inherits the locks that other threads hold: "
    "start the workers with 'forkserver'"
)

# Only the parent may hold the writing end of a lifeline. The lock keeps a fork from finding one that is not listed.
_lifelines: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_forking = threading.RLock()


def _drop_lifelines() -> None:
    global _forking
    _forking = threading.RLock()
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(
    before=lambda: _forking.acquire(), after_in_parent=lambda: _forking.release(), after_in_child=_drop_lifelines
)


class _Parcel:
    """Pickles as None, and sends the job through the task map instead.

    In a process's arguments, a large job would block `start` until the child had read it, and for ever if the child
    died first. It is still pickled during `start`, the only time when multiprocessing's locks and values allow it.
    """

    def __init__(self, job: Job, tasks: OrderedStagingMap, key: int) -> None:
        self._job, self._tasks, self._key = job, tasks, key

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickled = bytes(ForkingPickler.dumps(self._job, pickle.HIGHEST_PROTOCOL))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InvalidTypeError(
                f"this start method pickles the dataset and its functions for the workers, which failed: {error}. "
                "Define them at the top level of a module, or start the workers with 'fork'."
            ) from error
        self._tasks.put(self._key, pickled)
        return type(None), ()


class _Worker:
    """The parent's side of one worker, and of its replacements."""

    process: Any = None
    lifeline: Connection
    stacks: Connection  # what faulthandler prints in the worker
    next_key: int  # of its next task

    def __init__(self, number: int, board: memoryview) -> None:
        self.number, self.board = number, board
        self.assigned = 0
        self.failed_starts = 0  # processes in a row that had work, and died before they began any
        self.sleep: list[str] | None = None  # at the last look
        self.sighting: tuple[Any, float] = (None, 0.0)  # its state, and since when

    def has_ended(self, patience: float = 0.0) -> bool:
        # The sentinel tells even if someone else reaped the process, and the exit code even if its children live on.
        return bool(wait([self.process.sentinel], patience)) or self.process.exitcode is not None

    def is_deadlocked(self) -> bool:
        before, self.sleep = self.sleep, helpless_sleep(self.process.pid)
        return self.sleep is not None and self.sleep == before

    def ask_for_stacks(self) -> str:
        os.kill(self.process.pid, child.STACK_SIGNAL)
        return self.read_stacks(patience=1.0)

    def read_stacks(self, patience: float = 0.0) -> str:
        text = b""
        while self.stacks.poll(patience) and (more := os.read(self.stacks.fileno(), 65536)):
            text, patience = text + more, min(patience, 0.05)
        return text.decode(errors="replace").strip()

    def end(self) -> int:
        """Kill the process if it still runs, and return its exit code."""
        process, self.process = self.process, None
        process.kill()
        process.join()
        self.lifeline.close()
        self.stacks.close()
        return process.exitcode or 0


class WorkerPool:
    """`size` processes that run `job`. A worker that makes no progress for `timeout` seconds is replaced too."""

    def __init__(self, job: Job, size: int, context: Any, timeout: float | None = None) -> None:
        if multiprocessing.current_process().daemon:
            raise InvalidArgumentError(
                "a daemonic process, such as a loader's worker, may not start workers. "
                "There, give a loader num_workers=0, and read from a dataset instead of from a ReaderPool."
            )
        self.size, self.restarts, self._owner = size, 0, os.getpid()
        self._job, self._context, self._timeout = job, context, timeout
        self._forks = context.get_start_method() == "fork"
        self._first = 0  # the ticket of this round's request 0
        self._pending: dict[int, tuple[_Worker, Any, Any]] = {}  # by number: worker, context and request
        self._settled: dict[int, Any] = {}  # by number: results that a death brought to light
        self._deaths: dict[int, list[int]] = {}  # by number: the positions at which workers died
        self._task_keys = itertools.count(1, 2**_ROUND_SHIFT)
        self._next_look = 0.0
        self._replacing = threading.RLock()
        self._tasks, self._results = OrderedStagingMap(backing="memfd"), OrderedStagingMap(backing="memfd")
        self._boards = child.Boards(size)
        self._workers = [_Worker(number, self._boards[number]) for number in range(size)]
        self._finalizer = weakref.finalize(self, _shut_down, self._owner, self._workers, self._tasks, self._results)
        try:
            if self._forks:
                child.prepare_to_fork()
            for worker in self._workers:
                self._start(worker)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the workers. Results that have been collected stay valid."""
        with self._replacing:
            self._finalizer()

    @property
    def is_usable(self) -> bool:
        return self._finalizer.alive and self._owner == os.getpid()

    def pids(self) -> list[int]:
        return [process.pid for worker in self._workers if (process := worker.process)]

    def readings(self, cell: int) -> list[int]:
        """One cell of every worker's board."""
        return [worker.board[cell] for worker in self._workers]

    def least_busy(self) -> int:
        backlogs = [worker.assigned - worker.board[SERVED] for worker in self._workers]
        return backlogs.index(min(backlogs))

    def submit(self, worker_number: int, context: Any, requests: list[tuple[int, Any]]) -> None:
        """Queue `(number, request)` pairs for one worker. `context` is what they have in common."""
        worker = self._workers[worker_number]
        for number, request in requests:
            self._pending[number] = worker, context, request
        try:
            self._send(worker, context, requests, ())
        except (StagingAbortedError, ResourceClosedError):
            raise ResourceClosedError(_CLOSED) from None

    def request(self, number: int) -> Any:
        """The request whose result has not been released yet."""
        return self._pending[number][2]

    def collect(self, number: int | None, deadline: float | None = None) -> tuple[int, Any]:
        """Wait for the result of one request, or of any: what the job published, a `Failure` or a `Casualty`.

        Afterwards `release` the request, or `submit` it again.
        """
        if number is None and time.monotonic() > self._next_look:  # the others' results would hide a death
            self._next_look = time.monotonic() + _POLL_SECONDS
            self._supervise()
        while True:
            if self._settled:
                found = min(self._settled) if number is None else number
                if found in self._settled:
                    return found, self._settled.pop(found)
            try:
                if number is not None:
                    return number, self._results.take(self._first + number, None, _POLL_SECONDS)
                ticket, result = self._results.take_smallest(None, _POLL_SECONDS)
                if ticket >= self._first:
                    return ticket - self._first, result
            except (WaitTimeoutError, PeerDiedError) as refusal:
                if not self._supervise(number) and isinstance(refusal, PeerDiedError):
                    time.sleep(_PAUSE_SECONDS)
                if deadline is not None and time.monotonic() > deadline:
                    raise WaitTimeoutError("the worker did not answer within the timeout.") from None
            except (StagingAbortedError, ResourceClosedError):
                raise ResourceClosedError(_CLOSED) from None

    def release(self, number: int) -> None:
        del self._pending[number]
        if self._deaths:
            self._deaths.pop(number, None)

    def withdraw(self, number: int) -> None:
        """Give up on a worker's only request, and release it. The worker is replaced only if it is busy with it."""
        with self._replacing:
            worker = self._pending[number][0]
            if self._finalizer.alive and worker.process is not None and not self._take_back(worker, number):
                worker.end()
                self._rescue(worker)
            self._settled.pop(number, None)
            self.release(number)
            if self._finalizer.alive and worker.process is None:
                self._restart(worker)

    def _take_back(self, worker: _Worker, number: int) -> bool:
        """Remove the request's task if the worker has not begun it, or its result if it has finished."""
        with contextlib.suppress(WaitTimeoutError, PeerDiedError):
            if worker.assigned:
                self._tasks.take(worker.next_key - 1, None, 0)
                worker.next_key, worker.assigned = worker.next_key - 1, worker.assigned - 1
                return True
        self._rescue(worker)
        return number in self._settled

    def next_round(self) -> None:
        """Forget every request, so that numbers can be used again. Workers pass over what they have not begun."""
        self._first += 1 << _ROUND_SHIFT
        for worker in self._workers:
            worker.board[ROUND] = self._first
        for book in (self._pending, self._settled, self._deaths):
            book.clear()
        for ticket in self._results.keys():  # noqa: SIM118
            self._results.take(ticket)  # `clear` would give back memory that the next round needs

    def _supervise(self, number: int | None = None) -> bool:
        """Replace the worker that has request `number`, or any, if it has died or is stuck. Returns whether one was."""
        restarts = self.restarts
        for worker in self._workers if number is None else [self._pending[number][0]]:
            with self._replacing:
                if not self._finalizer.alive:
                    raise ResourceClosedError(_CLOSED)
                if worker.process is None:  # its last start was refused
                    self._rescue(worker)
                    self._restart(worker)
                elif worker.has_ended():
                    self._replace(worker, worker.read_stacks())
                elif self._forks and worker.is_deadlocked():
                    self._replace(worker, worker.ask_for_stacks(), deadlocked=True)
                elif self._has_stalled(worker):
                    self._replace(worker, worker.ask_for_stacks(), stalled=True)
        return self.restarts != restarts

    def _has_stalled(self, worker: _Worker) -> bool:
        if self._timeout is None:
            return False
        state, now = tuple(worker.board[cell] for cell in (TICKET, POSITION, SERVED)), time.monotonic()
        if state != worker.sighting[0] or worker.assigned == worker.board[SERVED]:
            worker.sighting = state, now
        return now - worker.sighting[1] > self._timeout + (_START_SECONDS if state[0] == STARTING else 0)

    def _replace(self, worker: _Worker, stack: str, *, stalled: bool = False, deadlocked: bool = False) -> None:
        code, board, stack = worker.end(), worker.board, f"\n{stack}" if stack else ""
        ending = "stalled" if stalled else _DEADLOCKED if deadlocked else _describe(code)
        # The signal that asks for the stack may have cut a stall short, so the board is not to be trusted after one.
        ticket, position = worker.sighting[0][:2] if stalled else (board[TICKET], board[POSITION])
        if deadlocked:  # the moment of the fork is to blame, and no sample
            position = NO_SAMPLE
        never_began = ticket == STARTING or (ticket == IDLE and worker.assigned and not board[SERVED])
        worker.failed_starts = worker.failed_starts + 1 if never_began else 0
        if worker.failed_starts >= DEATHS_ELSEWHERE:
            raise WorkerDiedError(
                f"worker {worker.number} has failed to start {DEATHS_ELSEWHERE} times; the last {ending}.{stack}"
            )
        if ticket == STARTING and (stalled or code >= 0):
            raise WorkerDiedError(
                f"worker {worker.number} {ending} while starting; see what it printed. Under 'spawn' and "
                f"'forkserver', a script must keep its work under `if __name__ == '__main__':`.{stack}"
            )
        self._rescue(worker)
        number = ticket - self._first
        if stalled:
            self._settled.pop(number, None)
        if number in self._owed_by(worker):
            deaths = self._deaths.setdefault(number, [])
            deaths.append(position)
            limit = DEATHS_ELSEWHERE if position == NO_SAMPLE and code == -signal.SIGKILL else DEATHS_PER_SAMPLE
            # A stall outside any one sample gets one more try, in which the job can narrow it down.
            if stalled and (position != NO_SAMPLE or len(deaths) > 1):
                account = f"took longer than the timeout of {self._timeout:g} s, so its worker was replaced.{stack}"
                self._settled[number] = Casualty(position, True, account)
            elif deaths.count(position) >= limit:
                account = f"has killed {limit} workers; the last {ending}.{stack}"
                self._settled[number] = Casualty(position, False, account)
            if number in self._settled:
                del self._deaths[number]
        self._restart(worker)

    def _owed_by(self, worker: _Worker) -> list[int]:
        pending = self._pending.copy()  # other threads change it
        return sorted(number for number in pending if pending[number][0] is worker and number not in self._settled)

    def _rescue(self, worker: _Worker) -> None:
        """Take what a dead worker finished, and clear away what it had only reserved."""
        for number in self._owed_by(worker):
            ticket = self._first + number
            with contextlib.suppress(WaitTimeoutError, PeerDiedError):  # a timeout alone might mean a busy lock
                self._settled[number] = self._results.take(ticket, None, None if ticket in self._results else 0)

    def _restart(self, worker: _Worker) -> None:
        for key in self._tasks.keys():  # noqa: SIM118
            if key >> _ROUND_SHIFT == worker.next_key >> _ROUND_SHIFT:
                self._tasks.take(key)
        self._start(worker)
        self.restarts += 1
        for number in self._owed_by(worker):
            _, context, request = self._pending[number]
            self._send(worker, context, [(number, request)], [number] if number in self._deaths else ())

    def _start(self, worker: _Worker) -> None:
        worker.next_key = key = next(self._task_keys)
        worker.assigned = worker.board[SERVED] = 0
        worker.board[TICKET] = STARTING
        worker.sighting, worker.sleep = (None, 0.0), None
        method = self._context.get_start_method()
        job = self._job if self._forks else _Parcel(self._job, self._tasks, key - 1)
        with _forking:
            lifeline, worker.lifeline = multiprocessing.Pipe(duplex=False)
            _lifelines.add(worker.lifeline)
        worker.stacks, stacks = multiprocessing.Pipe(duplex=False)
        process = self._context.Process(
            target=child.work,
            args=(worker.number, job, self._tasks, key, self._results, self._boards, lifeline, stacks),
            name=f"shmrt-worker-{worker.number}",
            daemon=True,
        )
        # A handler that raised in `start` would leave a child that nobody ends. The child inherits the mask, so that
        # it runs none of the parent's handlers. A fork server would keep it.
        handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
        with lifeline, stacks, _blocked([] if method == "forkserver" else [signal.SIGINT, *handled]):
            process.start()
            worker.process = process

    def _send(self, worker: _Worker, context: Any, requests: list[tuple[int, Any]], retried: Iterable[int]) -> None:
        task = pickle.dumps((self._first, context, retried, requests), pickle.HIGHEST_PROTOCOL)
        self._tasks.put(worker.next_key, task)
        worker.next_key += 1
        worker.assigned += len(requests)


@contextlib.contextmanager
def _blocked(signals: list[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (", as happens when memory runs out" if -code == signal.SIGKILL else "")


def _shut_down(owner: int, workers: list[_Worker], tasks: OrderedStagingMap, results: OrderedStagingMap) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.board[ROUND] = -1
    tasks.abort("the pool has closed")
    deadline = time.monotonic() + _EXIT_SECONDS
    for worker in workers:
        if worker.process is not None:
            if worker.board[TICKET] != STARTING:
                worker.has_ended(max(0.0, deadline - time.monotonic()))
            worker.end()
    results.clear()  # a batch that is kept must not keep the memory of all the others
    tasks.close()
    results.close()
