"""Finds and opens LMDB data files."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from functools import cache

from shmrt.datasets.meta import Meta, TreeInfo, read_meta
from shmrt.errors import (
    CorruptDataError,
    InvalidArgumentError,
    InvalidTypeError,
    PathNotFoundError,
)
from shmrt.paths import naming

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
SHARD_SUFFIXES = (".lmdb", ".aselmdb", ".mdb")


def absolute_paths(filenames: AnyPath | Iterable[AnyPath]) -> list[str]:
    try:
        given = [filenames] if isinstance(filenames, str | bytes | os.PathLike) else list(filenames)
        paths = [os.fsdecode(path) for path in given]
    except TypeError as error:
        raise InvalidTypeError(f"filenames must be a path or a list of paths: {error}.") from None
    if not paths:
        raise InvalidArgumentError("filenames is empty: give at least one LMDB file or directory.")
    if not all(paths) or any("\0" in path for path in paths):
        raise InvalidArgumentError("a path cannot be empty or hold a NUL character.")
    here = "" if all(map(os.path.isabs, paths)) else os.getcwd()
    return [os.path.join(here, path) for path in paths]  # `abspath` would misread ".." after a symbolic link


def find_data_files(paths: list[str]) -> list[str]:
    """The real path of each data file, in order."""
    return [os.path.realpath(found) for path in paths for found in _data_files_at(path)]


def _data_files_at(path: str) -> list[str]:
    with naming(path):
        if not stat.S_ISDIR(os.stat(path).st_mode):
            return [path]
        if os.path.lexists(inside := os.path.join(path, "data.mdb")):
            return [inside]
        found = []
        for name in sorted(name for name in os.listdir(path) if not name.startswith(".")):
            shard = os.path.join(path, name)
            if name.endswith(SHARD_SUFFIXES) and name != "lock.mdb":
                found += _data_files_at(shard)
            elif os.path.lexists(inside := os.path.join(shard, "data.mdb")):
                found.append(inside)
    if not found:
        raise PathNotFoundError(f"{path!r} is a directory with no data.mdb and no LMDB files or directories in it.")
    return found


@contextlib.contextmanager
def open_data_file(path: str) -> Iterator[tuple[int, Meta, TreeInfo]]:
    """A descriptor, the newest snapshot and its tree of free pages. Raises if the file is no LMDB."""
    with naming(path):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise CorruptDataError(f"{path!r} is not an LMDB file: it is not a regular file.")
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # what follows the meta pages may be values
            meta, free_tree = read_meta(descriptor, path)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL)
            yield descriptor, meta, free_tree
        finally:
            os.close(descriptor)


@cache
def memory_limit() -> int:
    """The most that the page cache could hold for this process: the host's memory, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            limits.append(int(file.read()))
    return min(limits)
