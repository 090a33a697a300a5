"""One committed state of a data file, and whether it can still be read."""

import os
from contextlib import suppress
from typing import NamedTuple

from shmrt.datasets.files import open_data_file
from shmrt.datasets.mapping import FileMapping
from shmrt.datasets.meta import TREE, Meta, TreeInfo
from shmrt.datasets.pins import Pin
from shmrt.datasets.tree import Cursor, Tree, find_first
from shmrt.errors import CorruptDataError, DatasetChangedError, MissingKeyError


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
            self.version = version or Version(path, status.st_ino, status.st_mtime_ns, newest, pin)
            self.meta = self.version.meta
            self._used = min(self.meta.page_count * self.meta.page_size, status.st_size)
            self.mapping = FileMapping(descriptor, status.st_size, self._used, readahead)
        self.device, self.size = status.st_dev, status.st_size
        if version is None:
            self._check_length()
        elif status.st_ino != version.inode:
            raise DatasetChangedError(
                f"{path!r} has been replaced since the dataset was opened. Call refresh() to read the new file."
            )
        elif not self._leads_to(newest, status.st_mtime_ns):
            raise self._changed()

    def _leads_to(self, newest: Meta, modified: int) -> bool:
        """Whether the file has been left to LMDB's writers since this snapshot, and not overwritten with another."""
        if newest != self.meta:
            return newest[:2] == self.meta[:2] and newest.transaction > self.meta.transaction
        # A commit under way moves the time alone, but so does a look-alike file. A pin shows that it is still in use.
        return modified == self.version.modified or self._is_pinned(newest.transaction)

    def _is_pinned(self, newest: int) -> bool:
        return self.version.pin is not None and self.version.pin.protects(newest)

    def open_tree(self, name: bytes | None, roomy: bool) -> Tree:
        """The main database, or the sub-database of that name."""
        info = self.meta.main_tree
        if name is not None:
            main = [Tree(self, info)]
            # LMDB 1.0 stores a name with its closing NUL.
            description = find_first(main, name + b"\0", names=True) or find_first(main, name, names=True)
            if description is None:
                raise MissingKeyError(
                    f"{self.path!r} has no sub-database named {name!r}; it has {list(self.databases())[:20] or 'none'}."
                )
            info = self._describe(description)
        return Tree(self, info, roomy)

    def databases(self) -> dict[bytes, TreeInfo]:
        cursor = Cursor([Tree(self, self.meta.main_tree)], names=True)
        return {name.removesuffix(b"\0"): self._describe(description) for name, description in cursor}

    def require_pin(self, newest: int) -> None:
        """Called when a writer, now at commit `newest`, may reuse this snapshot's pages unless a pin holds it back."""
        if newest <= self.meta.transaction or not self._is_pinned(newest):
            raise self._changed()

    def has_shrunk(self) -> bool:
        """False if the file no longer has its name."""
        with suppress(OSError):
            status = os.stat(self.path)
            return (status.st_dev, status.st_ino) == (self.device, self.version.inode) and status.st_size < self._used
        return False

    def damage(self) -> CorruptDataError:
        expected = self.meta.page_count * self.meta.page_size
        if self.size < expected:
            return CorruptDataError(
                f"{self.path!r} is truncated: it has {self.size:,} of {expected:,} bytes. Copy or download it again."
            )
        return CorruptDataError(f"{self.path!r} is damaged: one of its pages makes no sense. Restore it from a copy.")

    def overwritten(self) -> DatasetChangedError:
        return DatasetChangedError(
            f"{self.path!r} has been cut short or copied over since the dataset was opened, or its storage has failed. "
            "Call refresh() to read what it holds now. To replace a file under its readers, rename the new one onto it."
        )

    def _changed(self) -> DatasetChangedError:
        return DatasetChangedError(
            f"{self.path!r} has been written to since the dataset was opened, at transaction {self.meta.transaction}. "
            "Call refresh() to read what it holds now, or open it with lock=True to keep a snapshot beside a writer."
        )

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
                Tree(self, info).scan(0, 0)
