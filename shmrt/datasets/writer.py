"""Packs records into a new LMDB.

The data goes to an unnamed file beside its destination, which takes its name only when complete and on disk.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shmrt.datasets.chunks import sorted_chunks
from shmrt.datasets.files import AnyPath, absolute_paths
from shmrt.datasets.pins import lock_path
from shmrt.errors import DuplicateKeyError, InvalidTypeError, PathAccessError, PathExistsError
from shmrt.paths import naming, replacing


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
    if hasattr(records, "columns"):
        raise InvalidTypeError(f"iterating a {type(records).__name__} gives its columns. Pass zip(keys, values).")
    with _draft(target, overwrite) as draft:
        return _fill(draft, target, records.items() if isinstance(records, Mapping) else records)


@contextlib.contextmanager
def _draft(target: str, overwrite: bool) -> Iterator[str]:
    """A path to write to. The system's errors are named here, but not the block's, since it runs a caller's code."""

    def require_vacancy() -> None:
        if not overwrite and os.path.lexists(target):
            raise PathExistsError(f"{target!r} exists already. Pass overwrite=True to replace it.")

    require_vacancy()
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as publish:
        with naming(target, "write"):
            for missing in _missing_folders(os.path.dirname(target)):
                os.makedirs(missing, exist_ok=True)
                undo.callback(_remove_if_empty, missing)
            file = publish.enter_context(replacing(target))
        yield f"/proc/self/fd/{file.fileno()}"
        with naming(target, "write"):
            os.fsync(file.fileno())
            require_vacancy()  # another writer may have finished meanwhile
            with contextlib.suppress(FileNotFoundError):
                os.unlink(lock_path(target))  # its transaction numbers are the old file's
            publish.close()
        undo.pop_all()


def _missing_folders(folder: str) -> list[str]:
    return [] if os.path.lexists(folder) else [*_missing_folders(os.path.dirname(folder)), folder]


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _fill(draft: str, target: str, records: Iterable[Any]) -> int:
    import lmdb

    count, last_key = 0, b""
    with _blaming(target):
        # Without `lib_version`, an environment variable could choose a format that most other programs cannot read.
        environment = lmdb.open(draft, subdir=False, lock=False, sync=False, lib_version=0)
    with environment:
        for chunk, size in sorted_chunks(records):
            with _blaming(target):
                # Mostly room enough. Growing only on failure would do a large chunk's work several times.
                room = 2 * (os.path.getsize(draft) + size)
                environment.set_mapsize(max(environment.info()["map_size"], room))
                while True:
                    try:
                        _commit(environment, chunk, append=chunk[0][0] > last_key)
                        break
                    except lmdb.MapFullError:
                        environment.set_mapsize(2 * environment.info()["map_size"])
            count, last_key = count + len(chunk), max(last_key, chunk[-1][0])
    return count


@contextlib.contextmanager
def _blaming(target: str) -> Iterator[None]:
    import lmdb

    try:
        yield
    except lmdb.Error as error:
        raise PathAccessError(f"cannot write {target!r}: {str(error).rpartition(': ')[2]}.") from None


def _commit(environment: Any, chunk: list[tuple[bytes, bytes]], *, append: bool) -> None:
    with environment.begin(write=True) as transaction:
        _, added = transaction.cursor().putmulti(chunk, overwrite=False, append=append)
        if added == len(chunk):
            return
        transaction.abort()
    with environment.begin() as before:
        keys = itertools.pairwise([b"", *(key for key, _ in chunk)])
        repeated = next(key for previous, key in keys if key == previous or before.get(key) is not None)
    raise DuplicateKeyError(f"the key {repeated!r} comes twice among the records. Nothing was written.")
