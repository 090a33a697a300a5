"""Packs records into a new LMDB.

The data goes to a hidden draft beside its destination, which takes its name only when complete and on disk. A writer
holds a lock on the draft, so the next one takes over a killed writer's draft and refuses a live one's.
"""

import contextlib
import fcntl
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shmrt.datasets.files import AnyPath, absolute_paths, naming
from shmrt.datasets.keys import Key, as_bytes
from shmrt.datasets.pins import lock_path
from shmrt.errors import (
    DatasetLockError,
    DuplicateKeyError,
    InvalidArgumentError,
    InvalidTypeError,
    PathAccessError,
    PathExistsError,
)

Pair = tuple[bytes, bytes]
# Bytes in one transaction. Keys out of order rewrite pages all over the tree, so they are sorted in larger chunks.
ORDERED_CHUNK, UNORDERED_CHUNK = 8 << 20, 256 << 20
RECORD_OVERHEAD = 128
MAX_KEY_SIZE = 511
MAX_VALUE_SIZE = (1 << 32) - 1


def write_lmdb(
    path: AnyPath, records: Mapping[Any, Any] | Iterable[Any], *, subdir: bool = True, overwrite: bool = False
) -> int:
    """Write a new LMDB at `path` (a directory, or one file with `subdir=False`) and return the number of records.

    `records` is a mapping, (key, value) pairs in any order, or bare values, which get the keys 0000000000, 0000000001
    and so on. Keys are bytes or str; values are those or NumPy arrays. If anything fails, nothing is changed.
    """
    [home] = absolute_paths([path])
    target = os.path.realpath(os.path.join(home, "data.mdb") if subdir else home)
    if os.path.lexists(home) and os.path.isdir(home) != subdir:
        raise PathExistsError(
            f"{home!r} exists and is {'not ' if subdir else ''}a directory. Pass subdir={not subdir}."
        )
    if isinstance(records, str | bytes) or (not hasattr(records, "__iter__") and not hasattr(records, "__getitem__")):
        raise InvalidTypeError(f"records must be a mapping or an iterable of records, not {type(records).__name__}.")
    with _draft(target, overwrite) as draft:
        return _fill(draft, records.items() if isinstance(records, Mapping) else records)


@contextlib.contextmanager
def _draft(target: str, overwrite: bool) -> Iterator[str]:
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name}.draft")
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as holding:
        with naming(target):
            for missing in _missing_folders(folder):
                os.makedirs(missing, exist_ok=True)
                undo.callback(_remove_if_empty, missing)
            descriptor = _claim(draft, target)
        holding.callback(os.close, descriptor)
        try:
            if not overwrite and os.path.lexists(target):
                raise PathExistsError(f"{target!r} exists already. Pass overwrite=True to replace it.")
            yield draft
            with naming(target):
                os.fsync(descriptor)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(lock_path(target))  # its transaction numbers are the old file's
        except BaseException:
            os.unlink(draft)
            raise
        os.rename(draft, target)
        undo.pop_all()


def _missing_folders(folder: str) -> list[str]:
    return [] if os.path.lexists(folder) else [*_missing_folders(os.path.dirname(folder)), folder]


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _claim(draft: str, target: str) -> int:
    """Open and lock an empty draft."""
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(draft)):  # or its writer has just published it
            os.ftruncate(descriptor, 0)
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    except BaseException:
        os.close(descriptor)
        raise
    os.close(descriptor)
    raise DatasetLockError(f"another process is writing {target!r}. Wait for it, or choose another path.")


def _fill(draft: str, records: Iterable[Any]) -> int:
    import lmdb

    count, last_key = 0, b""
    # Without `lib_version`, an environment variable could choose a format that most other programs cannot read.
    with lmdb.open(draft, subdir=False, lock=False, sync=False, lib_version=0) as environment:
        for chunk, size in _chunks(records):
            chunk.sort(key=operator.itemgetter(0))
            # Mostly room enough. Growing only on failure would do a large chunk's work several times.
            room = 2 * (os.path.getsize(draft) + size)
            environment.set_mapsize(max(environment.info()["map_size"], room))
            while True:
                try:
                    _commit(environment, chunk, append=chunk[0][0] > last_key)
                    break
                except lmdb.MapFullError:
                    environment.set_mapsize(2 * environment.info()["map_size"])
                except lmdb.Error as error:
                    raise PathAccessError(f"cannot write {draft!r}: {error}.") from None
            count, last_key = count + len(chunk), max(last_key, chunk[-1][0])
    return count


def _commit(environment: Any, chunk: list[Pair], *, append: bool) -> None:
    with environment.begin(write=True) as transaction:
        _, added = transaction.cursor().putmulti(chunk, overwrite=False, append=append)
        if added == len(chunk):
            return
        transaction.abort()
    with environment.begin() as before:
        keys = itertools.pairwise([b"", *(key for key, _ in chunk)])
        repeated = next(key for previous, key in keys if key == previous or before.get(key) is not None)
    raise DuplicateKeyError(f"the key {repeated!r} comes twice among the records. Nothing was written.")


def _chunks(records: Iterable[Any]) -> Iterator[tuple[list[Pair], int]]:
    chunk: list[Pair] = []
    size, limit, previous = 0, ORDERED_CHUNK, b""
    for number, record in enumerate(records):
        key, value = record if type(record) is tuple and len(record) == 2 else (None, None)
        if type(key) is not bytes or type(value) is not bytes:
            key, value = record = _as_pair(record, number)
        key_size, value_size = len(key), len(value)
        if not 0 < key_size <= MAX_KEY_SIZE or value_size > MAX_VALUE_SIZE:
            raise InvalidArgumentError(
                f"record {number} has a key of {key_size:,} bytes and a value of {value_size:,}. "
                f"LMDB takes keys of 1 to {MAX_KEY_SIZE} bytes and values under 4 GiB."
            )
        if key < previous:
            limit = UNORDERED_CHUNK
        previous = key
        chunk.append(record)
        size += key_size + value_size + RECORD_OVERHEAD
        if size >= limit:
            yield chunk, size
            chunk, size = [], 0
    if chunk:
        yield chunk, size


def _as_pair(record: object, number: int) -> Pair:
    key, value = record if isinstance(record, (tuple, list)) and len(record) == 2 else (b"%010d" % number, record)
    try:
        return key if type(key) is bytes else as_bytes(key, "the key"), _value_bytes(value)
    except InvalidArgumentError as error:
        raise type(error)(f"in record {number}, {error}") from None


def _value_bytes(value: object) -> bytes:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise InvalidTypeError("a masked array would lose its mask. Pass array.filled(value) instead.")
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, str) and not value.dtype.hasobject:
        return value.tobytes()
    if isinstance(value, Key):
        return as_bytes(value, "the value")
    raise InvalidTypeError(
        f"the value must be bytes, str or a NumPy array of plain data, not {type(value).__name__}. "
        "Encode it first, for example with msgpack or JSON."
    )
