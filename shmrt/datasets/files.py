"""Finds LMDB data files and opens one snapshot of each."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from shmrt.datasets.meta import TREE, Meta, TreeInfo, read_meta
from shmrt.datasets.pins import Pin
from shmrt.datasets.tree import Cursor, FileMapping, Tree, find_first
from shmrt.errors import (
    CorruptDataError,
    DatasetChangedError,
    InvalidArgumentError,
    InvalidTypeError,
    MissingKeyError,
    PathAccessError,
    PathNotFoundError,
    ShmrtError,
)
from shmrt.memory.limits import refusal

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
def naming(path: str) -> Iterator[None]:
    """Turn a bare `OSError` into one of ours, which names `path`."""
    try:
        yield
    except ShmrtError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise PathNotFoundError(f"{path!r} does not exist.") from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENOMEM):
            raise refusal(error.errno, f"open {path!r}") from None
        raise PathAccessError(error.errno, f"cannot use {path!r}: {error.strerror}.") from None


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


class Version(NamedTuple):
    """What another process needs to open the same snapshot."""

    path: str
    inode: int
    modified: int
    meta: Meta
    pin: Pin | None


class Snapshot:
    """One committed state of a data file: the newest, or that of `version`. It holds no descriptor."""

    def __init__(self, path: str, readahead: bool | None, pin: Pin | None, version: Version | None = None) -> None:
        self.path = path
        with open_data_file(path) as (descriptor, newest, self._free_tree):
            status = os.fstat(descriptor)  # after the meta page, so that the size covers what it describes
            scattered = FileMapping(descriptor, status.st_size, bool(readahead))
            sequential = FileMapping(descriptor, status.st_size, True) if readahead is None else scattered
        self.mappings = scattered, sequential
        self.device, self.size = status.st_dev, status.st_size
        self.version = version or Version(path, status.st_ino, status.st_mtime_ns, newest, pin)
        self.meta = self.version.meta
        if version is None:
            self._check_length()
        elif status.st_ino != version.inode or not self._leads_to(newest, status.st_mtime_ns):
            raise self._changed()

    def _leads_to(self, newest: Meta, modified: int) -> bool:
        """Whether the file has been left to LMDB's writers since this snapshot, and not overwritten with another."""
        if newest != self.meta:
            return newest[:2] == self.meta[:2] and newest.transaction > self.meta.transaction
        # A commit under way moves the time alone, but so does a look-alike file. A pin shows that it is still in use.
        return modified == self.version.modified or self._is_pinned(newest.transaction)

    def _is_pinned(self, newest: int) -> bool:
        return self.version.pin is not None and self.version.pin.protects(newest)

    def open_tree(self, name: bytes | None) -> tuple[Tree, TreeInfo]:
        """The main database, or the sub-database of that name."""
        info = self.meta.main_tree
        if name is not None:
            main = [self._tree(info)]
            # LMDB 1.0 stores a name with its closing NUL.
            description = find_first(main, name + b"\0", names=True) or find_first(main, name, names=True)
            if description is None:
                raise MissingKeyError(
                    f"{self.path!r} has no sub-database named {name!r}; it has {list(self.databases())[:20] or 'none'}."
                )
            info = self._describe(description)
        return self._tree(info), info

    def databases(self) -> dict[bytes, TreeInfo]:
        info = self.meta.main_tree
        cursor = Cursor(self._tree(info), names=True, dense=self.is_dense(info))
        return {name.removesuffix(b"\0"): self._describe(description) for name, description in cursor}

    def is_dense(self, info: TreeInfo) -> bool:
        """Whether reading ahead while visiting this tree's keys would bring in little else."""
        return info.overflow_pages * 8 <= info.leaf_pages and info.leaf_pages * 2 >= self.meta.page_count

    def require_pin(self, newest: int) -> None:
        """Called when a writer, now at commit `newest`, may reuse this snapshot's pages unless a pin holds it back."""
        if newest <= self.meta.transaction or not self._is_pinned(newest):
            raise self._changed()

    def damage(self) -> CorruptDataError:
        expected = self.meta.page_count * self.meta.page_size
        if self.size < expected:
            return CorruptDataError(
                f"{self.path!r} is truncated: it has {self.size:,} of {expected:,} bytes. Copy or download it again."
            )
        return CorruptDataError(f"{self.path!r} is damaged: one of its pages makes no sense. Restore it from a copy.")

    def _changed(self) -> DatasetChangedError:
        return DatasetChangedError(
            f"{self.path!r} has been written to since the dataset was opened, at transaction {self.meta.transaction}. "
            "Call refresh() to read what it holds now, or open it with lock=True to keep a snapshot beside a writer."
        )

    def _tree(self, info: TreeInfo) -> Tree:
        return Tree(self, info.root, info.flags)

    def _describe(self, description: bytes) -> TreeInfo:
        if len(description) != TREE.size:
            raise self.damage()
        return TreeInfo(*TREE.unpack(description))

    def _check_length(self) -> None:
        """A file may lack free pages at its end, so a short one is refused only if a page in use is missing."""
        if self.size < self.meta.page_count * self.meta.page_size:
            if self.size % self.meta.page_size or self.size < 2 * self.meta.page_size:
                raise self.damage()
            for info in (self._free_tree, self.meta.main_tree, *self.databases().values()):
                self._tree(info).scan(0, 0, self.is_dense(info))
