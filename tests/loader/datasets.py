"""Datasets for the loader's tests, importable by spawned workers."""

import ctypes
import os
import random
import signal
import time
from pathlib import Path

import numpy as np


class Numbers:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Noisy(Numbers):
    """Augments from the global generators."""

    def __getitem__(self, index):
        return index, random.random(), random.gauss(0, 1), np.random.randn(3)


class SelfSeeded(Numbers):
    """Augments from generators of its own, two of which keep in step."""

    def __init__(self, length, make):
        super().__init__(length)
        self.image, self.steps = make(0), [{"mask": make(0)}, make(1).random]

    def __getitem__(self, index):
        return [self.image.random(), self.steps[0]["mask"].random(), self.steps[1]()]


class Pids(Numbers):
    def __getitem__(self, index):
        return os.getpid()


class Blocks(Numbers):
    def __init__(self, length, size):
        super().__init__(length)
        self.size = size

    def __getitem__(self, index):
        return np.full(self.size, index % 251, np.uint8)


class Troubled(Noisy):
    """Calls `trouble` at the `bad` indices: each time, or only as often as there are files in `tokens`."""

    def __init__(self, length, bad, trouble, tokens=None):
        super().__init__(length)
        self.bad, self.trouble, self.tokens = bad, trouble, tokens

    def __getitem__(self, index):
        if index in self.bad and (self.tokens is None or spend(self.tokens)):
            self.trouble()
        return super().__getitem__(index)


class TroubledInBatches(Troubled):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def tokens_in(folder, count):
    for number in range(count):
        Path(folder, f"token-{number}").touch()
    return folder


def spend(folder):
    for token in Path(folder).glob("token-*"):
        try:
            token.unlink()
        except FileNotFoundError:
            continue
        return True
    return False


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def hang_here():
    time.sleep(1000)


def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def raise_value_error():
    raise ValueError("a bad record")


def plain(batch):
    """`batch` as lists, which compare with ==."""
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [plain(part) for part in batch]
    return batch.tolist() if hasattr(batch, "tolist") else batch


def epoch_of(loader):
    return [plain(batch) for batch in loader]


def flat(batches):
    return [item for batch in batches for item in plain(batch)]
