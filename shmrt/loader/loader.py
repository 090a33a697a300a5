"""The data loader: its arguments, its epochs and its saved state."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any, Literal, Self

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.extras import require
from shmrt.loader.arguments import StartMethod, check_dataset, check_on_error, check_state, context_for, whole
from shmrt.loader.batches import BatchMaker, SkippedSample
from shmrt.loader.collation import Collator
from shmrt.loader.cores import default_workers, usable_cores
from shmrt.loader.engine import Engine, Pass, note_skips
from shmrt.loader.gathering import ArrayGather, ThreadedGather
from shmrt.loader.prefetch import PREFETCH_BYTES, Pacing
from shmrt.loader.sampling import (
    Batching,
    Order,
    Plan,
    Progress,
    Request,
    Sampling,
    announce_epoch,
    as_indices,
    drawn_under,
    generators_of,
    in_batches,
)
from shmrt.loader.seeding import derive, random_key

STATE_VERSION = 1
_INLINE_BYTES = 2**24  # a cached batch of up to this size is gathered in under a millisecond, and needs no workers


@dataclasses.dataclass
class _Epoch:
    """An epoch that is under way, or about to begin."""

    number: int
    start: int = 0  # the samples that were delivered before this pass, where there is no sampler
    progress: Progress = dataclasses.field(default_factory=Progress)
    saved_sampling: dict[str, Any] | None = None
    order: Order | None = None  # one of these two is set when the pass begins
    sampling: Sampling | None = None

    @property
    def has_begun(self) -> bool:
        return self.order is not None or self.sampling is not None


class Loader:
    """Batches of `dataset`, which is anything with `__len__` and `__getitem__`. Each pass is the next epoch.

    For one `seed` the batches are the same at any `num_workers`, after `load_state_dict`, and after a worker has been
    killed, even if the dataset draws from generators of `random`, NumPy or PyTorch, global or its own. Batches are
    writable and safe to keep. No worker outlasts `close`, the loader, or this process.

    batch_size: None yields the samples one by one, uncollated.
    shuffle_block: shuffle runs of this many neighbouring samples, 16 runs at a time, for storage that seeks slowly.
    num_workers: None chooses; 0 loads in this process.
    transform: is applied to each whole sample. collate_fn: turns a list of samples into a batch.
    pad_value: pads arrays of different shapes, which otherwise collate to a `RaggedTensor`.
    in_order: False yields each batch as soon as it is ready.
    rank, world_size: this process's share. "auto" for either reads both from `torch.distributed`.
    timeout: the seconds that a worker may spend on one sample, or on one call of `__getitems__` or `collate_fn`.
    on_error: "skip" leaves out samples that raise, kill workers or time out, and lists them in `skipped`.
    prefetch_factor, prefetch_bytes: how far the workers run ahead, in batches each and in bytes together.
    persistent_workers: None keeps the workers for the next pass if the dataset is seen to be as they have it.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        seed: int | None = None,
        num_workers: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        in_order: bool = True,
        rank: int | Literal["auto"] | None = None,
        world_size: int | Literal["auto"] | None = None,
        *,
        shuffle_block: int | None = None,
        pad_value: Any = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        prefetch_factor: int = 2,
        prefetch_bytes: int = PREFETCH_BYTES,
        persistent_workers: bool | None = None,
        start_method: StartMethod = None,
        worker_init_fn: Callable[[int], object] | None = None,
    ) -> None:
        check_dataset(dataset)
        for name, function in (
            ("transform", transform),
            ("collate_fn", collate_fn),
            ("worker_init_fn", worker_init_fn),
        ):
            if function is not None and not callable(function):
                raise InvalidTypeError(f"{name} must be callable, not a {type(function).__name__}.")
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise InvalidArgumentError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size, 1)
        self.rank, self.world_size = _ranks(rank, world_size)
        self.seed = random_key() if seed is None else whole("seed", seed)
        block = int(bool(shuffle)) if shuffle_block is None else min(whole("shuffle_block", shuffle_block, 1), 2**48)
        self._batching = Batching(
            len(dataset), self.batch_size or 1, block, bool(drop_last), self.rank, self.world_size
        )
        sampled = sampler is not None or batch_sampler is not None
        _refuse(
            (sampled and not _is_iterable(self._sampler), "a sampler or batch_sampler must be iterable"),
            (
                isinstance(dataset, Mapping) and not sampled and len(dataset) and 0 not in dataset,
                "a mapping is no dataset of columns: pass list(zip(*columns.values())), or its keys as the sampler",
            ),
            (sampled and block, "a sampler decides the order, so it cannot be combined with shuffle"),
            (sampled and self.world_size > 1, "a sampler decides this rank's share: leave out rank and world_size"),
            (
                batch_sampler is not None and (batch_size != 1 or sampler is not None or drop_last),
                "batch_sampler cannot be combined with batch_size, sampler or drop_last",
            ),
            (block and self.world_size > 1 and seed is None, "ranks must shuffle alike: give them all the same seed="),
            (pad_value is not None and collate_fn is not None, "pad_value has no effect beside a collate_fn"),
            (timeout is not None and num_workers == 0, "timeout needs workers, since only they can be stopped"),
        )
        single = batch_size is None
        gather = None
        if transform is None and collate_fn is None and not single and ArrayGather.suits(dataset):
            gather = ThreadedGather(dataset, usable_cores()) if num_workers is None else ArrayGather(dataset)
        maker = BatchMaker(
            dataset,
            transform=transform,
            collate_fn=collate_fn,
            collator=partial(Collator, pad_value),
            gather=gather,
            worker_init_fn=worker_init_fn,
            single=single,
            skip=check_on_error(on_error) == "skip",
        )
        is_cheap = not maker.runs_users_code and (
            gather is None or gather.row_bytes * self._batching.batch_size <= _INLINE_BYTES
        )
        self._engine = Engine(
            maker,
            self._choose_workers() if num_workers is None else whole("num_workers", num_workers, 0),
            context_for(start_method),
            Pacing(whole("prefetch_factor", prefetch_factor, 1), whole("prefetch_bytes", prefetch_bytes, 1), in_order),
            timeout,
            persistent=persistent_workers,
            start_inline=is_cheap and num_workers is None and timeout is None and worker_init_fn is None,
        )
        self._epoch = _Epoch(0)
        self._announced = 0  # the epoch that the sampler was last told

    def _choose_workers(self) -> int:
        import multiprocessing

        if multiprocessing.current_process().daemon:  # it may have no children
            return 0
        return default_workers() if self._sampler is not None else max(1, min(default_workers(), len(self)))

    @property
    def _sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def num_workers(self) -> int:
        """How many workers are loading: what was asked for, or else the latest choice."""
        return self._engine.workers_in_use

    @property
    def epoch(self) -> int:
        """The number of the pass under way, or else of the next."""
        return self._epoch.number + self._epoch.progress.finished

    @property
    def skipped(self) -> list[SkippedSample]:
        """The samples that `on_error="skip"` has left out so far."""
        return self._engine.skipped

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        if self.batch_sampler is not None:
            return len(self.batch_sampler)  # type: ignore[arg-type]
        length = len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]
        return Order(dataclasses.replace(self._batching, length=length), 0, 0).steps

    def __iter__(self) -> Iterator[Any]:
        epoch = _Epoch(self._epoch.number + 1) if self._epoch.has_begun else self._epoch
        if (length := len(self.dataset)) != self._batching.length:
            self._batching = dataclasses.replace(self._batching, length=length)
            self._engine.dismiss_idle_workers()  # they hold the dataset as it was
        epoch = dataclasses.replace(epoch)
        plan, requests = self._order(epoch) if self._sampler is None else self._sample(epoch)
        finish = partial(note_skips, self.skipped, epoch.number, self.world_size) if self._engine.maker.skip else None
        batches = Pass(self._engine, plan, requests, epoch.progress, self.__len__, finish)
        self._epoch = epoch
        return batches

    def _order(self, epoch: _Epoch) -> tuple[Plan, Iterator[Request]]:
        epoch.order = Order(self._batching, self.seed, epoch.number, min(epoch.start, self._batching.length))
        return epoch.order, zip(range(epoch.order.steps), repeat(None))

    def _sample(self, epoch: _Epoch) -> tuple[Plan, Iterator[Request]]:
        if announce_epoch(self._sampler, epoch.number, self._announced):
            self._announced = epoch.number
        epoch.sampling = Sampling(generators_of(self._sampler), epoch.saved_sampling)
        batches = _batches_of(self._sampler, self.batch_sampler is not None, self._batching)
        requests = epoch.sampling.requests(drawn_under(derive(self.seed, epoch.number), batches))
        return Plan(derive(self.seed, epoch.number, self.rank)), requests

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A loaded state keeps its place if it is of the same epoch."""
        if whole("epoch", epoch, 0) != self._epoch.number or self._epoch.has_begun:
            self._epoch = _Epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass stands, or the beginning of the next if it has ended. Small, and fit for JSON."""
        epoch = _Epoch(self._epoch.number + 1) if self._epoch.progress.finished else self._epoch
        done, batching = epoch.progress.done, self._batching
        state = {
            "version": STATE_VERSION,
            "seed": self.seed,
            "epoch": epoch.number,
            "ahead": sorted(step - done for step in epoch.progress.ahead),
            **dataclasses.asdict(batching),
        }
        if self._sampler is None:
            position = epoch.start if epoch.order is None or not done else epoch.order.position(done)
            return {**state, "position": min(position, batching.length), "sampling": None}
        if epoch.sampling is None and epoch.saved_sampling is not None:
            return {**state, "position": done, "sampling": epoch.saved_sampling}
        sampling = epoch.sampling or Sampling(generators_of(self._sampler))
        return {**state, "position": done, "sampling": sampling.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what the saved one had not, and later passes follow on. Takes over the seed.

        The worker count may differ. Without a sampler so may the batch size and the ranks, as long as the saved pass
        had delivered its batches in order.
        """
        check_state(state, STATE_VERSION, self.state_dict())
        seed, number, position = whole("seed", state["seed"]), *(whole(x, state[x], 0) for x in ("epoch", "position"))
        ahead = [whole("ahead", step, 1) for step in state["ahead"]]
        if (state["sampling"] is None) != (self._sampler is None):
            raise InvalidArgumentError("of this loader and the one that saved the state, only one has a sampler.")
        ours = dataclasses.asdict(dataclasses.replace(self._batching, length=len(self.dataset)))
        binding = ours if ahead or (position and self._sampler is not None) else ("length", "shuffle_block")
        for name in binding:
            if state[name] != ours[name]:
                remedy = " It was saved with batches out of order, so each rank needs its own state." if ahead else ""
                raise InvalidArgumentError(
                    f"the state has {name}={state[name]!r}, but this loader {ours[name]!r}.{remedy}"
                )
        done = 0 if self._sampler is None else position
        self.seed = seed
        self._epoch = _Epoch(number, position, Progress(done, {done + step for step in ahead}), state["sampling"])

    def stats(self) -> dict[str, Any]:
        """Figures over all passes so far. "bottleneck" is "loader" or "consumer", or None before two batches."""
        return {**self._engine.stats(), "epoch": self.epoch}

    def close(self) -> None:
        """End the workers. Batches that were yielded stay valid."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_iterable(value: Any) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _refuse(*cases: tuple[object, str]) -> None:
    for applies, message in cases:
        if applies:
            raise InvalidArgumentError(f"{message}.")


def _ranks(rank: Any, world_size: Any) -> tuple[int, int]:
    if "auto" in (rank, world_size):
        distributed = require("torch.distributed", extra="torch")
        if not (distributed.is_available() and distributed.is_initialized()):
            raise InvalidArgumentError("rank='auto' needs torch.distributed.init_process_group() to be called first.")
        return distributed.get_rank(), distributed.get_world_size()
    if rank is None and world_size is None:
        return 0, 1
    if rank is None or world_size is None:
        raise InvalidArgumentError("rank and world_size go together: give both, or 'auto'.")
    if whole("rank", rank, 0) >= whole("world_size", world_size, 1):
        raise InvalidArgumentError(f"rank must be less than world_size, {world_size}, not {rank}.")
    return int(rank), int(world_size)


def _batches_of(sampler: Any, batched: bool, batching: Batching) -> Iterator[list[Any]]:
    """A generator, so that even the sampler's `__iter__` runs only when the first batch is drawn."""
    if batched:
        yield from map(as_indices, sampler)
    else:
        indices = sampler.tolist() if hasattr(sampler, "tolist") else sampler
        yield from in_batches(indices, batching.batch_size, batching.drop_last)
