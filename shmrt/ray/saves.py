"""A saved `ShardedTable`: a folder with a manifest, and two saved tables a shard: its entries and its tokens.

Each save writes files under new names and then replaces the manifest, so a kill leaves the previous save whole. Savers
take turns by a lock, so each can remove whatever the manifest does not name.
"""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple, Self

from shmrt.errors import CorruptDataError, InvalidArgumentError, PathNotFoundError
from shmrt.paths import replacing
from shmrt.ray.receipts import Receipt, load_tokens, tokens_file
from shmrt.ray.routing import as_batch, gather, route
from shmrt.table.files import Path, SavedTable
from shmrt.table.schema import codecs

FORMAT, VERSION = "shmrt.ShardedTable", 1
MANIFEST, LOCK = "manifest.json", ".lock"
_SHARD_FILE = re.compile(r"shard-\d+-[0-9a-f]+\.npz")
_WRITTEN_FILE = re.compile(r"shard-\d+-[0-9a-f]{16}(\.tokens)?\.npz")


class Save(NamedTuple):
    files: list[str]
    next_id: int
    is_folder: bool = True

    @classmethod
    def open(cls, path: Path) -> Self:
        """A file of `DenseHashTable.save` counts as a save of one shard."""
        path = os.path.abspath(os.fsdecode(path))
        if not os.path.isdir(path):
            with closing(SavedTable(path)) as saved:
                return cls([path], saved.next_id, is_folder=False)
        try:
            with open(os.path.join(path, MANIFEST), "rb") as file:
                manifest = json.load(file)
            if (manifest["format"], manifest["version"]) != (FORMAT, VERSION):
                raise ValueError(f"it is not {FORMAT} of version {VERSION}, which is what this release reads")
            names, next_id = manifest["files"], manifest["next_id"]
            if not names or not all(map(_SHARD_FILE.fullmatch, names)) or type(next_id) is not int or next_id < 0:
                raise ValueError("its entries are out of range")
        except FileNotFoundError:
            raise PathNotFoundError(f"{path!r} has no {MANIFEST}. Give the folder that `save` was given.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise CorruptDataError(f"cannot use the {MANIFEST} in {path!r}: {error}.") from error
        return cls([os.path.join(path, name) for name in names], next_id)

    def tokens(self, shard: int, shards: int) -> dict[str, Receipt]:
        return load_tokens(self.files, shard, shards) if self.is_folder else {}

    def spec(self) -> dict[str, Any]:
        with closing(SavedTable(self.files[0])) as saved:
            return saved.spec

    def batches(self, spec: dict[str, Any], shard: int, shards: int) -> Iterator[tuple[Any, Any]]:
        """The entries of `shard` out of `shards`, from the files whose ranges of hashes overlap its own."""
        count, sides = len(self.files), [codec for codec in codecs(spec) if codec is not None]
        for path in self.files[shard * count // shards : -(-(shard + 1) * count // shards)]:
            with closing(SavedTable(path)) as saved:
                for batch in saved.batches():
                    columns = [codec.pack(items) for codec, items in zip(sides, batch, strict=False)]
                    mine = route(sides[0], columns[0], shards, 0, columns[0].count)[shard]
                    kept = [as_batch(c, gather(c, column, mine)) for c, column in zip(sides, columns, strict=True)]
                    yield kept[0], kept[1] if len(kept) > 1 else None


def write(folder: str, shards: int, write_files: Callable[[list[str]], int]) -> None:
    """`write_files` has the shards save themselves at the paths that it is given, and returns the next id."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InvalidArgumentError(f"cannot save to {folder!r}, which is a file. A ShardedTable is saved as a folder.")
    os.makedirs(folder, exist_ok=True)
    token = os.urandom(8).hex()
    names = [f"shard-{shard}-{token}.npz" for shard in range(shards)]
    files = [os.path.join(folder, name) for name in names]
    unshared = PathNotFoundError(f"not every node sees this {folder!r}. Save to a file system that all share.")
    with open(os.path.join(folder, LOCK), "wb") as lock:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            try:
                next_id = write_files(files)
            except PathNotFoundError as error:
                raise unshared from error
            if not all(map(os.path.exists, files)):
                raise unshared
            manifest = {"format": FORMAT, "version": VERSION, "files": names, "next_id": next_id}
            with replacing(os.path.join(folder, MANIFEST)) as file:
                file.write(json.dumps(manifest, indent=1).encode())
        finally:
            _remove_strays(folder)


def _remove_strays(folder: str) -> None:
    """The files of the save before, and of any that failed or was killed."""
    try:
        wanted = {path for file in Save.open(folder).files for path in (file, tokens_file(file))}
    except PathNotFoundError:
        wanted = set()
    except CorruptDataError:  # perhaps of a later release, which can still read it
        return
    for name in filter(_WRITTEN_FILE.fullmatch, os.listdir(folder)):
        if (path := os.path.join(folder, name)) not in wanted:
            os.unlink(path)
