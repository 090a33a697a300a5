"""Every error that shmrt raises. Each derives from `ShmrtError` and from the built-in that a caller would expect."""

from collections.abc import Callable
from typing import Any


class ShmrtError(Exception):
    """Base of all shmrt's errors."""


class InvalidArgumentError(ShmrtError, ValueError):
    """An argument has a value or shape that cannot be used. Nothing was changed."""


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An argument has a type or dtype that cannot be used without loss. Nothing was changed."""


class IntegerOverflowError(InvalidArgumentError, OverflowError):
    """A number does not fit the dtype that has to hold it."""


class OutOfRangeError(ShmrtError, IndexError):
    """A position lies outside the sequence."""


class MissingKeyError(ShmrtError, KeyError):
    """The key is not there."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class MissingExtraError(ShmrtError, ImportError):
    """An optional package is needed. The message gives the command that installs it."""


class PathNotFoundError(ShmrtError, FileNotFoundError):
    """A file or directory does not exist."""


class PathExistsError(ShmrtError, FileExistsError):
    """A file is in the way. Nothing was changed."""


class PathAccessError(ShmrtError, OSError):
    """The system refused to read or write a file. `errno` says why."""


class CorruptDataError(ShmrtError, ValueError):
    """A file or a segment is damaged, cut short or of another format."""


class ResourceNotFoundError(ShmrtError, FileNotFoundError, KeyError):
    """No resource has that name."""


class ResourceExistsError(ShmrtError, FileExistsError):
    """A resource has that name already, and `if_exists` is "error"."""


class ResourceMismatchError(ShmrtError, ValueError):
    """The resource of that name has another kind, dtype, shape, limit or layout version."""


class ResourceGoneError(ShmrtError, FileNotFoundError):
    """The resource behind a handle or a pickle has been unlinked or replaced."""


class ResourceClosedError(ShmrtError, ValueError):
    """This process closed or released the object."""


class ResourcePermissionError(ShmrtError, PermissionError):
    """A segment under this user's name is not private to this user."""


class ReadOnlyError(ShmrtError, PermissionError, ValueError):
    """The handle was opened with `readonly=True`."""


class SharedMemoryFullError(ShmrtError, OSError):
    """There is no room for the memory that the call needs. The resource is unchanged."""


class SystemLimitError(ShmrtError, OSError):
    """The system refused something else: a file descriptor, address space, or access to /dev/shm."""


class WaitTimeoutError(ShmrtError, TimeoutError):
    """The timeout passed first. Nothing was changed."""


class PeerDiedError(ShmrtError, ConnectionError):
    """The death of another process has made this wait hopeless."""


class DuplicateKeyError(ShmrtError, KeyError, ValueError):
    """The staging map holds that key already, or it comes twice among the records for a file."""

    __str__ = Exception.__str__


class KeySkippedError(MissingKeyError):
    """The key was passed to `skip`, so it will never come."""


class EntryTooLargeError(InvalidArgumentError):
    """The entry could never fit, as it alone exceeds `memory_limit`."""


class RemovedEntryError(ShmrtError):
    """An entry has left its staging map without being delivered. `key` is its key, and `load()` gives its value."""

    key: int
    load: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"key": self.key}


class PoisonedEntryError(RemovedEntryError, PeerDiedError):
    """Every process that claimed the entry died."""


class UnreadableEntryError(RemovedEntryError, ValueError):
    """The entry holds an object that this process could not unpickle."""


class StagingFinishedError(ShmrtError, EOFError):
    """Every producer has finished, and what was asked for will never come."""


class StagingAbortedError(ShmrtError, RuntimeError):
    """A process called `abort` on the staging map."""


class DatasetChangedError(ShmrtError, RuntimeError):
    """A writer has moved on from the snapshot that an LMDB dataset reads. `refresh()` follows it."""


class DatasetLayoutError(ShmrtError, ValueError):
    """An LMDB's layout or encoding cannot be told, or is not the one asked for. The message names the argument."""


class DatasetLockError(ShmrtError, OSError):
    """An LMDB cannot be locked."""


class WorkerError(ShmrtError, RuntimeError):
    """A loader's worker could not deliver, or raised an exception whose own class cannot be raised here."""


class WorkerDiedError(WorkerError):
    """A sample keeps killing a loader's workers, or they cannot start."""


class SampleTimeoutError(WorkerError, TimeoutError):
    """A sample took longer than the loader's `timeout`. The message holds the worker's stack."""


class ClusterError(ShmrtError, ConnectionError):
    """Ray is not running, or a shard's actor cannot be reached."""


class ShardLostError(PeerDiedError):
    """A shard's memory has gone with its node. `ShardedTable.restore` brings it back from a save."""


__all__ = [name for name in dir() if name.endswith("Error")]
