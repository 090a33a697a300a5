"""The records of one or more LMDB files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmrt.datasets.arrays import LMDBArrays
from shmrt.datasets.base import Indices, View
from shmrt.datasets.contents import Contents, Settings
from shmrt.datasets.files import AnyPath, absolute_paths
from shmrt.datasets.keys import Key, as_bytes
from shmrt.datasets.positions import Positions
from shmrt.datasets.tree import Cursor, find_first
from shmrt.errors import MissingKeyError

Record = tuple[bytes, bytes]
Default = TypeVar("Default")


class LMDBDataset(View):
    """The (key, value) pairs of LMDB files, file by file and in each file's key order.

    `filenames` is one path or many: data files, directories with a data.mdb, or folders of either. `db` names a
    sub-database. The dataset is a snapshot: whatever it returns is a copy of what the files held when it was opened,
    or else the call raises `DatasetChangedError`. It works from many threads, across a fork and through pickle.

    `lock=True` keeps the snapshot readable beside a writer by taking a slot in LMDB's reader table; by default that is
    done where another process has the file open. `readahead` overrides the choice by access pattern.
    """

    def __init__(
        self,
        filenames: AnyPath | Iterable[AnyPath],
        db: Key | None = None,
        *,
        lock: bool | None = None,
        readahead: bool | None = None,
    ) -> None:
        name = None if db is None else as_bytes(db, "db")
        self._contents = Contents.newest(Settings(absolute_paths(filenames), name, readahead, lock))

    @property
    def filenames(self) -> list[str]:
        """The data files, in order."""
        return [tree.snapshot.path for tree in self._contents.open()]

    @property
    def db(self) -> bytes | None:
        return self._contents.settings.db

    def __iter__(self) -> Iterator[Record]:
        return self.items()

    def items(self, prefix: Key = b"") -> Iterator[Record]:
        """The records whose keys start with `prefix`, in order. Needs no index."""
        return Cursor(self._contents.open(), prefix)

    def keys(self, prefix: Key = b"") -> Iterator[bytes]:
        """Like `items`, without reading the values."""
        return Cursor(self._contents.open(), prefix, True, False)

    def values(self, prefix: Key = b"") -> Iterator[bytes]:
        return Cursor(self._contents.open(), prefix, False, True)

    @overload
    def get(self, key: Key) -> bytes | None: ...
    @overload
    def get(self, key: Key, default: Default) -> bytes | Default: ...
    def get(self, key: Key, default: Any = None) -> Any:
        """The first value under `key` (text is encoded as UTF-8), or `default`. Needs no index."""
        value = find_first(self._contents.trees or self._contents.open(), key)
        return default if value is None else value

    def get_all(self, key: Key) -> list[bytes]:
        """Every value under `key`: its duplicates, in every file."""
        return list(Cursor(self._contents.open(), key, False, True, True))

    def __contains__(self, key: Key) -> bool:
        return find_first(self._contents.trees or self._contents.open(), key) is not None

    def _positions(self) -> Positions:
        contents = self._contents
        return contents.positions or contents.index()

    def __len__(self) -> int:
        return self._positions().count

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    @overload
    def __getitem__(self, index: bytes | str) -> bytes: ...
    def __getitem__(self, index: Any) -> Any:
        """The record at a position, those in a slice, or the first value under a key (which `dict` asks for)."""
        if type(index) is not int:
            if isinstance(index, (bytes, str)):
                if (value := find_first(self._contents.trees or self._contents.open(), index)) is None:
                    raise MissingKeyError(f"{self!r} has no key {index!r}.")
                return value
            if type(index) is slice:
                return self.read_batch(range(len(self))[index])
        return (self._contents.positions or self._positions()).record(index, True)

    def read_batch(self, indices: Indices) -> list[Record]:
        """The records at these positions, in the order given."""
        return self._positions().records(indices, True)

    __getitems__ = read_batch

    def record_sizes(self, indices: Indices) -> NDArray[np.int64]:
        """For each of these positions, the sizes of its key and its value. No value is read."""
        return self._positions().sizes(indices)

    def read_packed(self, indices: Indices, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        """`read_batch` as one array of bytes, each key followed by its value. `unpack_records` takes it apart."""
        return self._positions().gather(indices, True, out)

    def as_array(self, dtype: DTypeLike, shape: int | Sequence[int] | None = None) -> LMDBArrays:
        """The values as a dataset of arrays. Every value must have exactly that size; `shape=None` means flat."""
        return LMDBArrays(self, dtype, shape)

    def databases(self) -> list[bytes]:
        """The names of the files' sub-databases."""
        trees = self._contents.open()
        return list(dict.fromkeys(name for tree in trees for name in tree.snapshot.databases()))

    def summary(self) -> dict[str, Any]:
        """Counts and sizes, from the index."""
        index, snapshots = self._positions().index, [tree.snapshot for tree in self._contents.open()]
        return {
            "files": len(snapshots),
            "file_bytes": sum(snapshot.size for snapshot in snapshots),
            "format_versions": sorted({snapshot.meta.version for snapshot in snapshots}),
            "databases": self.databases(),
            "records": index.records,
            "key_bytes": index.totals.key_bytes,
            "value_bytes": index.totals.value_bytes,
            "smallest_value": index.totals.smallest_value,
            "largest_value": index.totals.largest_value,
        }

    def refresh(self) -> None:
        """Move on to what the files hold now. Positions may change; iterators under way keep the old snapshot."""
        old = self._contents
        old.require_open()
        self._contents = Contents.newest(old.settings)
        old.release()

    def close(self) -> None:
        """Let go of the files and the index. What was read stays valid. Closing twice is harmless."""
        self._contents.close()

    def __repr__(self) -> str:
        first, *others = self._contents.settings.filenames
        more = f" and {len(others)} more" if others else ""
        return f"<{'closed ' if self._contents.closed else ''}{type(self).__name__} {first!r}{more}>"
