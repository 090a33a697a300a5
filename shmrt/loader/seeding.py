"""The generators of `random`, NumPy and PyTorch: seeded for each batch, and handed back as they were."""

import ctypes
import hashlib
import os
import pickle
import random
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

_WORD = 2**32 - 1
_TWISTER = struct.Struct("624Ii")  # the state of np.random.MT19937: its words, and a position among them

_borrowing = threading.RLock()  # loaders in several threads take turns with the generators
os.register_at_fork(after_in_child=lambda: globals().update(_borrowing=threading.RLock()))


def derive(*numbers: int) -> int:
    """A 64-bit key that depends on all of `numbers`, and is the same in every release."""
    text = ",".join(map(str, numbers))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def random_key() -> int:
    return random.SystemRandom().getrandbits(63)


def seed_globals(seed: int) -> None:
    """Seed all three from a key plus a batch's number.

    NumPy and PyTorch run one algorithm on a 32-bit seed, so each gets its own half of the key. Counting upward from
    there, no two batches of an epoch share a seed.
    """
    random.seed(seed)
    np.random.seed(seed & _WORD)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed((seed + (seed >> 32)) & _WORD)  # torch.manual_seed visits every device


class Generators:
    """The global generators, and a dataset's `own`, of which each worker would otherwise repeat the others' draws."""

    def __init__(self, own: Iterable[Any] = ()) -> None:
        # Those that start alike stay alike: that is how people crop an image and its mask in one place.
        numbers: dict[int, int] = {}
        self._own = [
            (generator, numbers.setdefault(_fingerprint(generator), len(numbers)))
            for generator in own
            if generator not in _globals()
        ]

    def own_fingerprints(self) -> list[int]:
        return [_fingerprint(generator) for generator, _ in self._own]

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        for generator, number in self._own:
            _seed(generator, derive(seed, number))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leaving the `with` block undoes what it did to them."""
        with _borrowing:
            torch = sys.modules.get("torch")
            generators = [random, *([torch.default_generator] if torch else []), *(own for own, _ in self._own)]
            states, restore_numpy = list(map(_state, generators)), _save_numpy()
            try:
                yield
            finally:
                restore_numpy()
                for generator, state in zip(generators, states, strict=True):
                    _restore(generator, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generators, ()  # each process finds its own


def reseeder() -> Callable[[int], None]:
    """Seeds each global generator from a key and its present state, so that those of two processes that agree now
    agree then, and others do not.
    """
    origins = [(generator, _fingerprint(generator)) for generator in _globals()]

    def reseed(key: int) -> None:
        for generator, origin in origins:
            _seed(generator, derive(key, origin))

    return reseed


def _globals() -> list[Any]:
    functions: list[Any] = [random.random, np.random.random]
    torch = sys.modules.get("torch")
    return [*(function.__self__ for function in functions), *([torch.default_generator] if torch else [])]


def _fingerprint(generator: Any) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(_plain(_state(generator))), digest_size=8).digest())


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _plain(state: Any) -> Any:
    return state.tolist() if hasattr(state, "tolist") else state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        _restore(generator, type(generator._bit_generator)(seed).state)  # type: ignore[union-attr]
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def _save_numpy() -> Callable[[], None]:
    """Returns what puts the state back. `get_state` and `set_state` would take longer than a cheap batch."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    memory = _memory_of(generator)
    saved = memory.raw
    normal = np.random.standard_normal()  # normals are made in pairs, and a spare one comes without a draw
    if memory.raw == saved:
        *words, position = _TWISTER.unpack(saved)
        state: Any = ("MT19937", words, position, True, normal)
        return partial(np.random.set_state, state)

    def restore() -> None:
        np.random.set_bit_generator(generator)  # type: ignore[attr-defined]  # drops any spare normal
        memory.raw = saved

    return restore


@lru_cache(maxsize=1)
def _memory_of(generator: "np.random.MT19937") -> Any:
    return (ctypes.c_char * _TWISTER.size).from_address(generator.ctypes.state_address)
