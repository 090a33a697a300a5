"""`torch.utils.data.DataLoader`, with the same arguments and the same batches, on shmrt's workers."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.extras import require
from shmrt.loader.arguments import check_on_error, check_state, context_for, whole
from shmrt.loader.batches import BatchMaker, SkippedSample
from shmrt.loader.collation import Collator
from shmrt.loader.engine import OMIT, STOP, Engine, Pass, note_skips
from shmrt.loader.gathering import ArrayGather, Gather
from shmrt.loader.prefetch import PREFETCH_BYTES, Pacing
from shmrt.loader.sampling import Plan, Progress, Request, Sampling, as_indices, generators_of
from shmrt.loader.seeding import derive
from shmrt.loader.streams import StreamEnds, StreamMaker, StreamPlan
from shmrt.loader.worker import Desk

if not TYPE_CHECKING:
    require("torch", extra="torch")

import torch
from torch.utils import data
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import pin_memory as torch_pin_memory
from torch.utils.data._utils import worker as torch_worker

__all__ = ["DataLoader", "get_worker_info"]

STATE_VERSION = 1

Sample = TypeVar("Sample", covariant=True)
Finish = Callable[[int, Any], Any]


@dataclass
class _Epoch:
    """A pass that is under way, or about to begin."""

    number: int = 0
    kept_seed: int | None = None  # PyTorch draws a base seed for each new set of workers, and persistent ones keep it
    progress: Progress = field(default_factory=Progress)
    saved_sampling: dict[str, Any] | None = None
    seed: int | None = None  # these two are set when the pass begins
    sampling: Sampling | None = None


class DataLoader(data.DataLoader[Sample]):
    """A drop-in replacement: under one seed, it yields the samples in PyTorch's order, collated as PyTorch does.

    In workers, a map-style dataset finds the generators seeded for each batch instead of for each worker. So
    its augmentation is the same at any `num_workers` from 1 up, after a resume, and after a worker was killed.
    `timeout` applies to each sample. `on_error` is as in `shmrt.Loader`.
    """

    _engine: Engine | None = None

    def __init__(
        self,
        dataset: data.Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if check_on_error(on_error) == "skip" and self._is_iterable:
            raise InvalidArgumentError(
                "on_error='skip' needs a map-style dataset: an iterator ends at its first error."
            )
        if timeout and not num_workers:
            raise InvalidArgumentError("timeout needs workers, since only they can be stopped.")
        self.on_error = on_error
        self._epoch = _Epoch()

    @property
    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def skipped(self) -> list[SkippedSample]:
        """The samples that `on_error="skip"` has left out so far."""
        return self._current_engine().skipped

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe) or (
            self._is_iterable and not self.num_workers
        ):
            return super().__iter__()
        epoch = replace(self._epoch) if self._epoch.seed is None else self._following()
        current = torch.get_rng_state()
        epoch.sampling = Sampling(self._generators(), epoch.saved_sampling)
        rewound = not torch.equal(current, torch.get_rng_state())
        try:
            epoch.seed, requests = self._draw(epoch, epoch.sampling)
        finally:
            if rewound:  # a resumed pass draws its order from the global generator as it was, but may not leave it so
                torch.set_rng_state(current)
        engine = self._current_engine()
        engine.maker = self._maker(epoch.seed)
        key = derive(epoch.seed, 0 if epoch.kept_seed is None else epoch.number)
        finish: Finish | None = partial(note_skips, engine.skipped, epoch.number, 1) if engine.maker.skip else None
        plan = Plan(key)
        if self._is_iterable:
            plan = StreamPlan(key, self.num_workers, self.batch_size or 1, self.drop_last, epoch.kept_seed is not None)
            finish = StreamEnds(self.num_workers)
        if self.pin_memory and torch.accelerator.is_available():
            finish = partial(_pinned, finish)
        batches = Pass(engine, plan, requests, epoch.progress, self.__len__, finish)
        self._epoch = epoch
        return batches

    def _following(self) -> _Epoch:
        return _Epoch(self._epoch.number + 1, self._epoch.seed if self.persistent_workers else None)

    def _generators(self) -> list[torch.Generator]:
        return [torch.default_generator, *generators_of(self, self.batch_sampler)]

    def _draw(self, epoch: _Epoch, sampling: Sampling) -> tuple[int, Iterator[Request]]:
        """The base seed and the requests, with the same draws from the generators as in PyTorch, in the same order."""
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        items, seed = iter(sampler), epoch.kept_seed
        if seed is None:
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
            if self.num_workers:
                items = iter(sampler)
        if self._is_iterable:
            return seed, zip(count(), repeat(None))
        requests = sampling.requests(
            ([item] for item in items) if self.batch_sampler is None else map(as_indices, items)
        )
        if not self.num_workers and epoch.saved_sampling is None:
            return seed, requests  # without workers, PyTorch's sampler first runs when a batch is asked for
        return seed, chain(list(islice(requests, 1)), requests)

    def _maker(self, seed: int) -> BatchMaker:
        single = self.batch_sampler is None
        is_default = not single and self.collate_fn is data.default_collate and _collates_as_stock()
        return (StreamMaker if self._is_iterable else BatchMaker)(
            self.dataset,
            collate_fn=None if is_default else self.collate_fn,
            collator=_TorchCollator,
            gather=_gather_for(self.dataset) if is_default else None,
            worker_init_fn=partial(_become_torch_worker, self.dataset, self.num_workers, seed, self.worker_init_fn),
            single=single,
            skip=self.on_error == "skip",
            seeded=self.num_workers > 0,
        )

    def _current_engine(self) -> Engine:
        """People assign to `num_workers` and the like between epochs, which calls for a new one."""
        pacing = Pacing(self.prefetch_factor or 2, PREFETCH_BYTES, self.in_order, self.in_order or self._is_iterable)
        settings = self.num_workers, context_for(self.multiprocessing_context), pacing, self.timeout or None
        if self._engine is None or settings != self._settings:
            self._engine = Engine(self._maker(0), *settings, persistent=self.persistent_workers)
            self._settings: tuple[Any, ...] = settings
        return self._engine

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass stands, or the beginning of the next if it has ended. Fit for JSON."""
        if self._is_iterable or isinstance(self.dataset, data.MapDataPipe):
            raise InvalidTypeError("only a loader of a map-style Dataset has a state to save.")
        epoch = self._following() if self._epoch.progress.finished else self._epoch
        return {
            "version": STATE_VERSION,
            "epoch": epoch.number,
            "kept_seed": epoch.kept_seed,
            "batch_size": self.batch_size,
            "position": epoch.progress.done,
            "ahead": sorted(epoch.progress.ahead),
            "sampling": epoch.saved_sampling or (epoch.sampling or Sampling(self._generators())).state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what the saved one had not. The worker count may differ."""
        check_state(state, STATE_VERSION, self.state_dict())
        if state["batch_size"] != self.batch_size:
            raise InvalidArgumentError(
                f"the state has batch_size={state['batch_size']}, but this loader {self.batch_size}."
            )
        progress = Progress(whole("position", state["position"], 0), set(state["ahead"]))
        self._epoch = _Epoch(whole("epoch", state["epoch"], 0), state["kept_seed"], progress, state["sampling"])
        self._current_engine().dismiss_idle_workers()  # they were started under another seed

    def stats(self) -> dict[str, Any]:
        """As `shmrt.Loader.stats`."""
        return self._current_engine().stats()

    def close(self) -> None:
        """End the workers. Another pass would start new ones."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _become_torch_worker(
    dataset: Any, workers: int, base_seed: int, worker_init_fn: Callable[[int], None] | None, worker: int
) -> None:
    seed = base_seed + worker
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    np.random.seed(np.random.SeedSequence([worker, base_seed % 2**32, base_seed >> 32, 0]).generate_state(4))
    torch_worker._worker_info = torch_worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)
    if torch_collate.default_collate_fn_map[torch.Tensor] is torch_collate.collate_tensor_fn:
        torch_collate.default_collate_fn_map[torch.Tensor] = _stack_privately
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _stack_privately(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """In a worker, `default_collate` would put each batch into a new file in /dev/shm, where it may not fit."""
    if batch[0].layout is torch.strided and not batch[0].is_nested:
        return torch.stack(batch)
    return torch_collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)


def _collates_as_stock() -> bool:
    """Whether nobody has registered a collation of their own with PyTorch."""
    functions = torch_collate.default_collate_fn_map.values()
    return all(getattr(function, "__module__", None) == torch_collate.__name__ for function in functions)


class _TorchCollator(Collator):
    """`default_collate`, except that it stacks the tensors and arrays of plain nests faster, and in place."""

    def collate(self, samples: Sequence[Any]) -> Any:
        return self.column(samples, "")

    def column(self, items: Any, path: str) -> Any:
        first = items[0]
        if type(first) is dict:
            return {key: self.column([item[key] for item in items], path) for key in first}
        if type(first) in (tuple, list) and len(set(map(len, items))) == 1:
            return [self.column(part, path) for part in zip(*items, strict=True)]
        if type(first) is torch.Tensor and first.layout is torch.strided and not first.is_nested:
            return self.stack_tensors(items)
        if (
            type(first) is np.ndarray
            and _suits_torch(first.dtype)
            and set(map(type, items)) == {np.ndarray}
            and len(set(map(attrgetter("shape", "dtype"), items))) == 1
        ):
            return self.stack_arrays(items, first.dtype, tensor=True)
        return data.default_collate(items)


def _suits_torch(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "?bBhHiIlLqQefdFD" and dtype.isnative


class _TensorGather:
    """Rows of a `TensorDataset`, or of subsets of one."""

    def __init__(self, tensors: Sequence[torch.Tensor], subsets: list[Any]) -> None:
        self._tensors, self._subsets = tensors, [np.asarray(subset) for subset in subsets]
        self.row_bytes = sum(math.prod(tensor.shape[1:]) * tensor.itemsize for tensor in tensors)

    def read(self, indices: Any) -> list[torch.Tensor]:
        rows = np.asarray(indices)
        for subset in self._subsets:
            rows = subset[rows]
        chosen = torch.from_numpy(rows)
        return [tensor.index_select(0, chosen) for tensor in self._tensors]

    def publish(self, desk: Desk, indices: Any) -> None:
        desk.put(self.read(indices))


def _gather_for(dataset: Any) -> Gather | None:
    if ArrayGather.suits(dataset) and _suits_torch(dataset.dtype):
        return ArrayGather(dataset, tensor=True)
    subsets = []
    while type(dataset) is data.Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is data.TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided for tensor in dataset.tensors
    ):
        return _TensorGather(dataset.tensors, subsets)
    return None


def _pinned(finish: Finish | None, step: int, result: Any) -> Any:
    batch = result if finish is None else finish(step, result)
    return batch if batch is OMIT or batch is STOP else torch_pin_memory.pin_memory(batch)
