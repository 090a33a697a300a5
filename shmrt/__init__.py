"""Named shared-memory resources: one copy of the data, any number of processes, and any of them may be killed."""

import os
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if sys.platform != "linux":
    raise ImportError(f"shmrt runs only on Linux, since it relies on /dev/shm and file locks; this is {sys.platform}.")
if not os.path.exists(f"{__path__[0]}/memory/mapping{EXTENSION_SUFFIXES[0]}"):
    raise ImportError("shmrt is not compiled for this Python: run `make build` or `pip install .` in its checkout.")

from shmrt import errors
from shmrt.errors import *  # noqa: F403

# Names load on first use, so that a web worker with one table does not import the loader.
_HOMES = {
    "Loader": "shmrt.loader.loader",
    "LMDBDataset": "shmrt.datasets.dataset",
    "LMDBSamples": "shmrt.datasets.samples",
    "Blank": "shmrt.tensor.blank",
    "DenseHashTable": "shmrt.table.table",
    "OrderedStagingMap": "shmrt.staging.map",
    "RaggedTensor": "shmrt.tensor.ragged",
    "RawTensor": "shmrt.tensor.raw",
    "ReaderPool": "shmrt.loader.readers",
    "SharedList": "shmrt.tensor.shared_list",
    "SharedTensor": "shmrt.tensor.shared_tensor",
    "SparseTensor": "shmrt.tensor.sparse",
    "StringTensor": "shmrt.tensor.strings",
    "TensorMapper": "shmrt.tensor.mapper",
    "TensorMetadata": "shmrt.tensor.metadata",
    "VariableLength": "shmrt.loader.collation",
    "attach": "shmrt.registry",
    "collect_garbage": "shmrt.memory.inventory",
    "reset": "shmrt.memory.inventory",
    "resources": "shmrt.memory.inventory",
    "unlink": "shmrt.memory.inventory",
    "write_lmdb": "shmrt.datasets.writer",
}
_SUBMODULES = ("ray", "snapshot", "torch")

if TYPE_CHECKING:
    from shmrt import ray as ray
    from shmrt import snapshot as snapshot
    from shmrt import torch as torch
    from shmrt.datasets.dataset import LMDBDataset as LMDBDataset
    from shmrt.datasets.samples import LMDBSamples as LMDBSamples
    from shmrt.datasets.writer import write_lmdb as write_lmdb
    from shmrt.loader.collation import VariableLength as VariableLength
    from shmrt.loader.loader import Loader as Loader
    from shmrt.loader.readers import ReaderPool as ReaderPool
    from shmrt.memory.inventory import collect_garbage as collect_garbage
    from shmrt.memory.inventory import reset as reset
    from shmrt.memory.inventory import resources as resources
    from shmrt.memory.inventory import unlink as unlink
    from shmrt.registry import attach as attach
    from shmrt.staging.map import OrderedStagingMap as OrderedStagingMap
    from shmrt.table.table import DenseHashTable as DenseHashTable
    from shmrt.tensor.blank import Blank as Blank
    from shmrt.tensor.mapper import TensorMapper as TensorMapper
    from shmrt.tensor.metadata import TensorMetadata as TensorMetadata
    from shmrt.tensor.ragged import RaggedTensor as RaggedTensor
    from shmrt.tensor.raw import RawTensor as RawTensor
    from shmrt.tensor.shared_list import SharedList as SharedList
    from shmrt.tensor.shared_tensor import SharedTensor as SharedTensor
    from shmrt.tensor.sparse import SparseTensor as SparseTensor
    from shmrt.tensor.strings import StringTensor as StringTensor
else:
    __all__ = [*(name for name in vars(errors) if name.endswith("Error")), *_HOMES]

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"shmrt.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'shmrt' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
