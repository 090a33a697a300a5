"""LMDB datasets: records, arrays and samples by position, and a writer."""

from shmrt.datasets.arrays import LMDBArrays
from shmrt.datasets.dataset import LMDBDataset
from shmrt.datasets.positions import unpack_records
from shmrt.datasets.samples import LMDBSamples
from shmrt.datasets.writer import write_lmdb

__all__ = ["LMDBArrays", "LMDBDataset", "LMDBSamples", "unpack_records", "write_lmdb"]
