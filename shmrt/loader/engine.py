"""Runs passes over a dataset, in this process or on workers, and accounts for them."""

import resource
import sys
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from shmrt.errors import ResourceClosedError, WorkerError
from shmrt.loader.batches import BatchMaker, SkippedSample
from shmrt.loader.prefetch import Pacing, Prefetch, Raised
from shmrt.loader.reach import Likeness
from shmrt.loader.reports import BUSY_NANOSECONDS
from shmrt.loader.sampling import Plan, Progress, Request

if TYPE_CHECKING:
    from shmrt.loader.pool import WorkerPool
    from shmrt.loader.worker import Desk

# What a pass's `finish` returns for a result that is no batch.
OMIT, STOP = object(), object()

# A pass that begins in this process moves to workers when two stretches in a row, of this many steps, are slow:
# they read the disk, or collating them takes longer than this.
_PROBE_STEPS = 8
_SLOW_SECONDS = 0.004


class Engine:
    """What a loader keeps between passes: its settings, its idle workers and its figures.

    Each pass under way has a pool to itself, so that passes may overlap. With `start_inline`, each pass runs in this
    process until it finds that slow. With `persistent=None`, workers serve another pass only if the maker's likeness
    has stayed the same, both here and in each of them.
    """

    def __init__(
        self,
        maker: BatchMaker,
        workers: int,
        context: Any,
        pacing: Pacing,
        timeout: float | None,
        *,
        persistent: bool | None,
        start_inline: bool = False,
    ) -> None:
        self.maker, self.workers, self.pacing, self.start_inline = maker, workers, pacing, start_inline
        self.workers_in_use = 0 if start_inline else workers
        self._context, self._timeout, self._persistent = context, timeout, persistent
        self._idle: list[WorkerPool] = []
        self._pools: weakref.WeakKeyDictionary[WorkerPool, Likeness | None] = weakref.WeakKeyDictionary()
        self._past_restarts = self._past_nanoseconds = 0  # of the pools that have been closed
        self.closed = False
        self.skipped: list[SkippedSample] = []
        self.batches = 0
        self.first_batch_seconds = self.waiting_seconds = self.consumer_seconds = 0.0

    def borrow_pool(self) -> "WorkerPool":
        from shmrt.loader.pool import WorkerPool  # slow to import, and many loaders need no workers

        forked = self._context.get_start_method() == "fork"
        likeness = Likeness(self.maker.given, forked) if self._persistent is None else None
        if likeness is not None and not likeness.is_complete:  # it would fail again, and that takes time
            self.dismiss_idle_workers()
            self._persistent, likeness = False, None
        while self._idle:
            pool, is_fit = self._idle.pop(), False
            try:
                is_fit = pool.is_usable and self._is_up_to_date(pool, likeness)  # a forked child needs its own
            finally:
                if not is_fit:
                    self.return_pool(pool, reusable=False)
            if is_fit:
                return pool
        job = _Watched(self.maker, forked) if likeness and self.maker.runs_users_code else self.maker
        pool = WorkerPool(job, self.workers, self._context, self._timeout)
        self._pools[pool] = likeness
        return pool

    def _is_up_to_date(self, pool: "WorkerPool", likeness: Likeness | None) -> bool:
        return likeness is None or (
            likeness.matches(self._pools[pool]) and (not self.maker.runs_users_code or _Watched.are_unchanged(pool))
        )

    def return_pool(self, pool: "WorkerPool", reusable: bool) -> None:
        if not pool.is_usable:
            return
        # A replacement was copied later than the pool's likeness, and may differ from it.
        persists = not pool.restarts if self._persistent is None else self._persistent
        if reusable and persists and not self._idle:
            pool.next_round()
            self._idle.append(pool)
            return
        pool.close()
        self._past_restarts += pool.restarts
        self._past_nanoseconds += sum(pool.readings(BUSY_NANOSECONDS))

    def dismiss_idle_workers(self) -> None:
        while self._idle:
            self.return_pool(self._idle.pop(), reusable=False)

    def close(self) -> None:
        self.closed = True
        self._idle.clear()
        for pool in list(self._pools):
            self.return_pool(pool, reusable=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a loader starts workers of its own."""
        return {**vars(self), "_idle": [], "_pools": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pools=weakref.WeakKeyDictionary())

    def stats(self) -> dict[str, Any]:
        pools = [pool for pool in self._pools if pool.is_usable]
        workers = self.workers_in_use
        waiting, total = self.waiting_seconds, self.waiting_seconds + self.consumer_seconds
        busy = self._past_nanoseconds + sum(sum(pool.readings(BUSY_NANOSECONDS)) for pool in pools)
        # Workers that keep up leave next to nothing to wait for; without them, the two sides take turns.
        bottleneck = "loader" if waiting > total * (0.1 if workers else 0.5) else "consumer"
        return {
            "bottleneck": bottleneck if total else None,
            "batches": self.batches,
            "first_batch_seconds": self.first_batch_seconds,
            "waiting_seconds": waiting,
            "consumer_seconds": self.consumer_seconds,
            "worker_seconds": busy / 1e9,
            "workers": workers,
            "worker_pids": [pid for pool in pools for pid in pool.pids()],
            "restarts": self._past_restarts + sum(pool.restarts for pool in pools),
            "skipped": len(self.skipped),
        }


class _Watched:
    """A maker whose workers notice if the user's code alters their copy, as a transform that works in place does."""

    def __init__(self, maker: BatchMaker, forked: bool) -> None:
        self._maker, self._forked = maker, forked

    def start(self, worker: int) -> None:
        self._maker.start(worker)
        self._at_start = Likeness(self._maker.given, self._forked)

    def serve(self, desk: "Desk", plan: Plan | None, step: int, listed: Any) -> None:
        if plan is None:
            desk.put(Likeness(self._maker.given, self._forked).matches(self._at_start))
        else:
            self._maker.serve(desk, plan, step, listed)

    @staticmethod
    def are_unchanged(pool: "WorkerPool") -> bool:
        for worker in range(pool.size):
            pool.submit(worker, None, [(worker, None)])
        answer = all(pool.collect(worker)[1] is True for worker in range(pool.size))
        pool.next_round()
        return answer


class Pass:
    """An iterator over one epoch. It can go on after a sample's exception, and frees its workers when dropped.

    `finish(step, result)` turns each result into the batch to yield, `OMIT` or `STOP`.
    """

    _pool: "WorkerPool | None" = None

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        requests: Iterator[Request],
        progress: Progress,
        length: Callable[[], int],
        finish: Callable[[int, Any], Any] | None = None,
    ) -> None:
        if engine.closed:
            raise ResourceClosedError("the loader has been closed.")
        began = perf_counter()
        self._engine, self._plan, self._progress, self._length, self._finish = engine, plan, progress, length, finish
        self._requests = progress.remaining(requests)
        self._prefetch: Prefetch | None = None
        self._interrupted = False
        self._yielded_at = 0.0
        self._until_probe = _PROBE_STEPS if engine.workers and engine.start_inline else -1
        self._probed, self._was_slow = (_disk_reads(), engine.waiting_seconds), False
        engine.workers_in_use = 0
        if engine.workers and not engine.start_inline:
            self._start_workers()
        else:
            engine.maker.find_generators()
        self._setup_seconds = perf_counter() - began

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        engine, progress, began = self._engine, self._progress, perf_counter()
        if progress.finished:
            raise StopIteration
        if engine.closed or self._interrupted:
            cause = "the loader has been closed" if engine.closed else "this pass was interrupted by an exception"
            raise ResourceClosedError(f"{cause}; its state_dict() says where to resume.")
        batch = OMIT
        while batch is OMIT:
            try:
                step, batch = self._make_inline() if self._prefetch is None else self._prefetch.__next__()
            except StopIteration:
                batch = STOP
                break
            except BaseException:  # such as Ctrl-C, which may have struck between any two lines
                self._interrupted = True
                self._free_workers(reusable=False)
                raise
            if type(batch) is Raised:
                try:
                    raise batch.error
                finally:
                    del self, batch  # a traceback that is kept must not keep the workers from the next pass
            if self._finish is not None:
                batch = self._finish(step, batch)
            progress.add(step)
        if batch is STOP:
            progress.finished = True
            self._free_workers(reusable=True)
            raise StopIteration
        now = perf_counter()
        engine.batches += 1
        if self._yielded_at:
            engine.consumer_seconds += began - self._yielded_at
            engine.waiting_seconds += now - began
        else:
            engine.first_batch_seconds = self._setup_seconds + now - began
        self._yielded_at = now
        return batch

    def __del__(self) -> None:
        self._free_workers(reusable=True)

    def _make_inline(self) -> tuple[int, Any]:
        step, listed = next(self._requests)
        self._until_probe -= 1
        if not self._until_probe:
            self._probe()
        try:
            return step, self._engine.maker.make(self._plan, step, listed)
        except Exception as error:
            return step, Raised(error)

    def _probe(self) -> None:
        (reads, waited), engine = self._probed, self._engine
        self._probed, self._until_probe = (_disk_reads(), engine.waiting_seconds), _PROBE_STEPS
        # Workers do not speed up a gather, which is a plain copy.
        is_slow = self._probed[0] > reads or (engine.maker.gather is None and self._probed[1] > waited + _SLOW_SECONDS)
        if is_slow and self._was_slow:
            engine.start_inline = engine.maker.gather is not None  # files get cached, but collating stays slow
            self._start_workers()
        self._was_slow = is_slow

    def _start_workers(self) -> None:
        engine = self._engine
        self._pool, engine.workers_in_use = engine.borrow_pool(), engine.workers
        try:
            self._prefetch = Prefetch(self._pool, engine.pacing, self._plan, self._requests, engine.maker.skip)
        except BaseException:
            self._free_workers(reusable=False)
            raise

    def _free_workers(self, *, reusable: bool) -> None:
        pool, self._pool, self._prefetch = self._pool, None, None
        if pool is not None:
            self._engine.return_pool(pool, reusable)


def note_skips(skipped: list[SkippedSample], epoch: int, ranks: int, _step: int, result: Any) -> Any:
    """The `finish` of a pass whose maker skips bad samples."""
    batches, skips = result
    skipped.extend(SkippedSample(index, epoch, reason) for index, reason in skips)
    if batches:
        return batches[0]
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        ranks = max(ranks, distributed.get_world_size())
    if ranks > 1:
        raise WorkerError(
            f"every sample of a batch is bad ({[index for index, _ in skips]}; see `skipped`). Leaving the batch out "
            "would give this rank fewer than the others, which would then wait for it for ever."
        )
    return OMIT


def _disk_reads() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_majflt + usage.ru_inblock
