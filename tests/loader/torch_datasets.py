"""PyTorch datasets for the adapter's tests, importable by spawned workers."""

import collections
import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tests.loader.datasets import die, spend

Pair = collections.namedtuple("Pair", "left right")


class Mixed(Dataset):
    """Every kind of field that `default_collate` knows, in sizes that are copied and sizes that are filled in place."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        image = torch.arange(3 * 64 * 64.0).view(64, 64, 3).permute(2, 0, 1) + index
        return image, {
            "array": np.full((100, 90), index, np.int16).T,
            "half": image.bfloat16(),
            "small": [torch.tensor(index), np.array(index), np.float32(index), np.arange(2.0)],
            "numbers": (index, index / 2, index % 2 == 0),
            "text": (f"é{index}", b"x" * index),
            "name": str(index),
            "pair": Pair(index, image),
            "ordered": collections.OrderedDict(a=image),
        }


class Augmented(Dataset):
    def __init__(self, tokens=None):
        self.tokens = tokens

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if index == 11 and self.tokens and spend(self.tokens):
            die()
        return index, torch.rand(2), np.random.rand(), random.random()


class WhoAmI(Dataset):
    tag = -1

    def __len__(self):
        return 400

    def __getitem__(self, index):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed % 2**32, info.dataset is self, self.tag, torch.get_num_threads()


def tag_worker(worker):
    get_worker_info().dataset.tag = worker * 1000 + int(torch.randint(1000, ()))


class Stream(IterableDataset):
    """Each worker has a share of another length, and draws from the global generators."""

    def __init__(self, tokens=None, repeatable=True):
        self.tokens, self.repeatable = tokens, repeatable

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        for number in range(5 + 12 * worker):
            if number == 9 and self.tokens and spend(self.tokens):
                die()
            noise = random.random() if self.repeatable else int.from_bytes(os.urandom(7))
            yield 100 * worker + number, torch.rand(3000), np.random.rand(), noise


class Dealt(IterableDataset):
    """Right only if every worker shuffles alike."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        order, worker = list(range(20)), get_worker_info()
        (self.generator or random).shuffle(order)
        return iter(order[worker.id :: worker.num_workers])


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype
        assert ours.is_contiguous() or not theirs.is_contiguous()
        assert torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert np.array_equal(ours, theirs)
