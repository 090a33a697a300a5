"""Batches from datasets, made by worker processes that may be killed at any moment.

sampling, permutation   which samples make up each batch
seeding                 what the generators give while a batch is made
batches, collation      reading and stacking one batch
gathering, streams      the same for arrays, and for iterable datasets
pool, worker, reports   the processes, and what happens when one dies
cores, deadlock         what the system says about them
engine, prefetch        one pass over the data
reach                   whether the workers' copies are up to date, and which generators they hold
loader, readers         what users call
"""

from shmrt.loader.batches import SkippedSample
from shmrt.loader.collation import VariableLength, collate

__all__ = ["SkippedSample", "VariableLength", "collate"]
