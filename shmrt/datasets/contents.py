"""What a dataset holds between two refreshes: one snapshot of each file, and what is worked out from them."""

import contextlib
import hashlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shmrt.datasets import index
from shmrt.datasets.files import find_data_files, memory_limit
from shmrt.datasets.pins import take_pins
from shmrt.datasets.positions import Positions
from shmrt.datasets.shared import LMDBIndex, share
from shmrt.datasets.snapshots import Snapshot, Version
from shmrt.datasets.tree import Tree
from shmrt.errors import DatasetChangedError, ResourceClosedError, ResourceGoneError, SharedMemoryFullError

INLINE_BYTES = 560  # a longer list of files travels through shared memory, so that any pickle stays under 1 KB


class Settings(NamedTuple):
    filenames: list[str]
    db: bytes | None
    readahead: bool | None
    lock: bool | None


class Contents:
    """An unpickled one opens its files on first use, so that an error reaches the code that reads.

    Without `versions` it looks for the files again, and takes them only if they still have that `digest`.
    """

    def __init__(self, settings: Settings, versions: list[Version], digest: str) -> None:
        self.settings = settings
        self.versions = versions
        self._digest = digest
        self.positions: Positions | None = None
        self.closed = False
        self.trees: list[Tree] | None = None
        self._handles: list[LMDBIndex] = []
        self._pickled: tuple[Any, ...] | None = None

    @classmethod
    def newest(cls, settings: Settings) -> Self:
        paths = find_data_files(settings.filenames)
        # A pin protects its own snapshot and every later one, so it is taken first.
        pins = take_pins(paths, settings.lock)
        snapshots = [Snapshot(path, settings.readahead, pin) for path, pin in zip(paths, pins, strict=True)]
        contents = cls(settings, [snapshot.version for snapshot in snapshots], _digest_of(snapshots, settings.db))
        contents.trees = contents._open_trees(snapshots)
        return contents

    def require_open(self) -> None:
        if self.closed:
            raise ResourceClosedError(f"the LMDB dataset {self.settings.filenames[0]!r} is closed.")

    def open(self) -> list[Tree]:
        """Each file's tree."""
        trees = self.trees
        if trees is None:
            versions, (filenames, db, readahead, _) = self.versions, self.settings
            self.require_open()
            if versions:
                snapshots = [Snapshot(version.path, readahead, version.pin, version) for version in versions]
            else:
                snapshots = [Snapshot(path, readahead, None) for path in find_data_files(filenames)]
                if _digest_of(snapshots, db) != self._digest:
                    raise DatasetChangedError(
                        f"the files in {filenames} have changed since the dataset was opened. "
                        "Call refresh() to read what they hold now."
                    )
            trees = self.trees = self._open_trees(snapshots)
            self._stay_closed()
        return trees

    def _open_trees(self, snapshots: list[Snapshot]) -> list[Tree]:
        roomy = self.settings.readahead
        if roomy is None:
            roomy = 2 * sum(snapshot.size for snapshot in snapshots) <= memory_limit()
        return [snapshot.open_tree(self.settings.db, roomy) for snapshot in snapshots]

    def index(self) -> Positions:
        """Attach to the position index, or build it. Callers try `positions` first."""
        trees = self.open()
        words = self.share("positions", lambda: index.build_index(trees))
        positions = Positions(trees, index.Index(words, len(trees)))
        self.positions = positions
        self._stay_closed()
        return positions

    def _stay_closed(self) -> None:
        """Undo what was just set up, if another thread has closed the dataset meanwhile."""
        if self.closed:
            self.close()

    def share(self, what: str, build: Callable[[], list[NDArray[np.int64]]]) -> NDArray[np.int64]:
        """Something worked out from these very snapshots, once for the whole host."""
        words, handle = share(f"{what} {self._digest}", build)
        if handle:
            self._handles.append(handle)
            self._stay_closed()
        return words

    def close(self) -> None:
        """Calls and iterators that are under way hold their own references to the mappings, and finish."""
        self.closed = True
        self.trees, self.positions, self.versions = None, None, []
        self.release()

    def release(self) -> None:
        """Stop offering the shared arrays to other processes. They stay readable here."""
        while self._handles:
            with contextlib.suppress(IndexError):  # another thread is closing too
                self._handles.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        self._pickled = self._pickled or self._describe()
        return self._pickled

    def _describe(self) -> tuple[Any, ...]:
        manifest = _packed(self.settings, self.versions, self._digest)
        if len(manifest) > INLINE_BYTES:
            with contextlib.suppress(SharedMemoryFullError):
                self._handles.append(shared := LMDBIndex(None, lambda: [np.frombuffer(manifest, np.uint8)]))
                reference, outline = pickle.dumps(shared), _packed(self.settings, [], self._digest)
                return _follow, (reference, outline if len(reference) + len(outline) <= INLINE_BYTES else None)
        return _unpack, (manifest,)


def _digest_of(snapshots: list[Snapshot], db: bytes | None) -> str:
    digest = hashlib.blake2b(repr((index.LAYOUT, db)).encode(), digest_size=12)
    for snapshot in snapshots:
        version = snapshot.version
        digest.update(b"%d %d %d %b" % (snapshot.device, version.inode, version.modified, version.meta.stamp))
    return digest.hexdigest()


def _packed(*arguments: object) -> bytes:
    return zlib.compress(pickle.dumps(arguments))


def _unpack(manifest: bytes) -> Contents:
    return Contents(*pickle.loads(zlib.decompress(manifest)))


def _follow(reference: bytes, outline: bytes | None) -> Contents:
    """The sender's manifest while it lasts, and after that what the paths lead to."""
    with contextlib.suppress(ResourceGoneError), pickle.loads(reference) as shared:
        return _unpack(bytes(shared.contents()))
    if outline is None:
        raise ResourceGoneError(
            "this LMDB dataset's list of paths is too long for a pickle, and went when the original was closed or "
            "refreshed. Keep the original open until its copies are loaded, or open the files by their folder."
        )
    return _unpack(outline)
