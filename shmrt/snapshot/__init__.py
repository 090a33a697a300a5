"""Reads and writes the files of `tf.data.Dataset.save` and `snapshot`, without TensorFlow."""

from shmrt.snapshot.reader import Snapshot, read
from shmrt.snapshot.spec import TensorSpec
from shmrt.snapshot.staging import restore_staging, save_staging
from shmrt.snapshot.writer import write

__all__ = ["Snapshot", "TensorSpec", "read", "restore_staging", "save_staging", "write"]
