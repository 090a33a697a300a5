"""Which samples make up each batch of a pass. A pass numbers its batches 0, 1, 2, ...: its steps."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.loader.permutation import shuffled
from shmrt.loader.seeding import Generators, derive, seed_globals
from shmrt.tensor.pytorch import is_tensor

# A step, and its indices unless the pass's plan computes them.
Request = tuple[int, Any]

_DRAWN_AT_ONCE = 16  # batches from a sampler for each seeding


@dataclass
class Progress:
    """The steps that the consumer has been given: all before `done`, and those in `ahead`."""

    done: int = 0
    ahead: set[int] = field(default_factory=set)
    finished: bool = False  # the consumer has seen the end

    def add(self, step: int) -> None:
        if step != self.done:
            self.ahead.add(step)
            return
        self.done += 1
        while self.done in self.ahead:
            self.ahead.remove(self.done)
            self.done += 1

    def remaining(self, requests: Iterator[Request]) -> Iterator[Request]:
        done, ahead = self.done, frozenset(self.ahead)
        if not (done or ahead):
            return requests
        return (request for request in requests if request[0] >= done and request[0] not in ahead)


class Plan:
    """What a worker needs, besides a request, to make any batch of one pass."""

    def __init__(self, key: int) -> None:
        self.key = key

    def seed(self, step: int) -> int:
        return self.key + step

    def indices(self, step: int, listed: Any) -> Any:
        return listed


@dataclass(frozen=True)
class Batching:
    """How a dataset is cut into batches and dealt to the ranks."""

    length: int
    batch_size: int
    shuffle_block: int  # 0 for no shuffle, 1 for a full one
    drop_last: bool
    rank: int
    world_size: int


class Order(Plan):
    """The plan of a pass without a sampler, from position `start` of the epoch on.

    The epoch is one sequence of all the samples, whatever the batch size and the ranks. Each step deals the next
    `batch_size * world_size` of them to the ranks in turn. If fewer than one each would be left for the last step, it
    borrows from the step before; only where that has none to spare does it repeat samples from the epoch's beginning.
    """

    def __init__(self, batching: Batching, seed: int, epoch: int, start: int = 0) -> None:
        super().__init__(derive(seed, epoch, batching.rank))
        self.start = start
        self._length, self._block = batching.length, batching.shuffle_block
        self._rank, self._ranks = batching.rank, batching.world_size
        self._shuffle_key = derive(seed, epoch)
        self._stride = batching.batch_size * self._ranks
        self.steps, rest = divmod(self._length - start, self._stride)
        self._end = self._length - rest
        self._last = self._end - self._stride
        if rest and not batching.drop_last:
            can_borrow = self.steps and batching.batch_size > 1
            self._last = min(self._end, self._length - self._ranks) if can_borrow else self._end
            self._end = max(self._length, self._last + self._ranks)
            self.steps += 1

    def position(self, step: int) -> int:
        """Where in the epoch `step` begins."""
        if step < self.steps - 1:
            return self.start + step * self._stride
        return self._last if step < self.steps else self._end

    def seed(self, step: int) -> int:
        return self.key + self.position(step)

    def indices(self, step: int, listed: Any) -> Any:
        if listed is not None:
            return listed
        first, stop = self.position(step) + self._rank, self.position(step + 1)
        if self._block:
            return shuffled(self._length, self._shuffle_key, self._block, first, stop, self._ranks)
        positions = np.arange(first, stop, self._ranks)
        return positions % self._length if stop > self._length else positions


class Sampling:
    """One pass over a user's sampler, and what it takes to repeat that pass in another interpreter.

    A PyTorch generator of the sampler's own is saved as it was when the pass began. Any other hidden state is caught
    by a checksum of the first batch.
    """

    def __init__(self, generators: list[Any], saved: dict[str, Any] | None = None) -> None:
        self._checksum = None if saved is None else saved["checksum"]
        if saved is not None:
            if len(saved["generators"]) != len(generators):
                raise InvalidArgumentError("the state was saved by a loader with another sampler or generator.")
            for generator, state in zip(generators, saved["generators"], strict=True):
                generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(state))))
        self._states = [generator.get_state() for generator in generators]

    def state(self) -> dict[str, Any]:
        return {"checksum": self._checksum, "generators": [state.numpy().tobytes().hex() for state in self._states]}

    def requests(self, batches: Iterable[Any]) -> Iterator[Request]:
        for step, indices in enumerate(batches):
            if not step:
                self._check(indices)
            if type(indices) is list and indices and is_tensor(indices[0]):  # a view would pickle its whole storage
                indices = [index.clone() if is_tensor(index) else index for index in indices]
            yield step, indices

    def _check(self, indices: Any) -> None:
        if any(isinstance(index, bool | np.bool_) for index in indices):
            raise InvalidTypeError("a sampler gives indices, not a mask. Pass np.flatnonzero(mask).")
        checksum = zlib.crc32(repr([index for index in indices if isinstance(index, int | str | np.integer)]).encode())
        if self._checksum not in (None, checksum):
            raise InvalidArgumentError(
                "the pass cannot be resumed, since the sampler now gives another order than when the state was saved. "
                "Make its order depend only on its seed and on set_epoch."
            )
        self._checksum = checksum


def generators_of(*owners: Any) -> list[Any]:
    """The PyTorch generators of `owners` and of the samplers that they wrap."""
    found: list[Any] = []
    for owner in layers_of(*owners):
        generator = getattr(owner, "generator", None)
        if hasattr(generator, "manual_seed") and not any(generator is other for other in found):
            found.append(generator)
    return found


def announce_epoch(sampler: Any, epoch: int, announced: int) -> bool:
    """Call `set_epoch` on the outermost layer that has it, unless the user has moved it on from `announced`."""
    for layer in layers_of(sampler):
        if hasattr(layer, "set_epoch"):
            if getattr(layer, "epoch", None) not in (None, announced):
                return False
            layer.set_epoch(epoch)
            return True
    return False


def layers_of(*samplers: Any) -> Iterator[Any]:
    for sampler in samplers:
        while sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", None)


def in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    iterator = iter(items)
    while (batch := list(islice(iterator, size))) and (len(batch) == size or not drop_last):
        yield batch


def drawn_under(key: int, batches: Iterator[Any]) -> Iterator[Any]:
    """`batches`, whose sampler finds the global generators seeded from `key` whenever it runs."""
    for number in count():
        with Generators().borrowed():
            seed_globals(key + number)
            drawn = list(islice(batches, _DRAWN_AT_ONCE))
        yield from drawn
        if len(drawn) < _DRAWN_AT_ONCE:
            return


def as_indices(batch: Any) -> Any:
    """A batch sampler's batch as a list, copied, since the sampler may reuse it. A mapping is for `__getitems__`."""
    if type(batch) is not list and isinstance(batch, Mapping):
        return copy.copy(batch)
    return batch.tolist() if hasattr(batch, "tolist") else list(batch)
