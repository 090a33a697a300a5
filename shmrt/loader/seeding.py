"""The global generators of `random`, NumPy and PyTorch: seeded for each batch, and handed back as they were."""

import ctypes
import hashlib
import random
import struct
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

_WORD = 2**32 - 1
_TWISTER = struct.Struct("624Ii")  # the state of np.random.MT19937: its words, and a position among them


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


class SavedGlobals:
    """Leaving the `with` block undoes what it did to the global generators."""

    __slots__ = ("_python", "_restore_numpy", "_torch")

    def __enter__(self) -> None:
        self._python = random.getstate()
        self._restore_numpy = _save_numpy()
        torch = sys.modules.get("torch")
        self._torch = None if torch is None else torch.default_generator.get_state()

    def __exit__(self, *_: object) -> None:
        random.setstate(self._python)
        self._restore_numpy()
        if self._torch is not None:
            sys.modules["torch"].default_generator.set_state(self._torch)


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
