"""A saved `ShardedTable`: a folder with a manifest, and two saved tables a shard: its entries and its tokens.

Each save writes files under new names and then replaces the manifest, so a kill leaves the previous save whole.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, Self

from shmrt.errors import CorruptDataError, InvalidArgumentError, PathNotFoundError, ShmrtError
from shmrt.ray.routing import as_batch, gather, route
from shmrt.table.files import Path, SavedTable, replacing
from shmrt.table.schema import codecs

FORMAT, VERSION = "shmrt.ShardedTable", 1
MANIFEST = "manifest.json"
_SHARD_FILE = re.compile(r"shard-\d+-[0-9a-f]+\.npz")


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

    def has_tokens_for(self, shards: int) -> bool:
        """A shard's tokens say nothing about a batch that is split another way."""
        return len(self.files) == shards and self.is_folder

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


def tokens_of(file: str) -> str:
    return file.removesuffix(".npz") + ".tokens.npz"


@contextmanager
def new_files(folder: str, shards: int) -> Iterator[list[str]]:
    """The paths for a new save. Whatever they hold is removed if the block fails."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InvalidArgumentError(f"cannot save to {folder!r}, which is a file. A ShardedTable is saved as a folder.")
    os.makedirs(folder, exist_ok=True)
    token = os.urandom(8).hex()
    files = [os.path.join(folder, f"shard-{shard}-{token}.npz") for shard in range(shards)]
    unshared = PathNotFoundError(f"not every node sees this {folder!r}. Save to a file system that all share.")
    try:
        try:
            yield files
        except PathNotFoundError as error:
            raise unshared from error
        if not all(map(os.path.exists, files)):
            raise unshared
    except BaseException:
        _remove(files)
        raise


def commit(folder: str, save: Save) -> None:
    superseded = []
    with suppress(ShmrtError):
        superseded = Save.open(folder).files
    names = list(map(os.path.basename, save.files))
    manifest = {"format": FORMAT, "version": VERSION, "files": names, "next_id": save.next_id}
    with replacing(os.path.join(folder, MANIFEST)) as file:
        file.write(json.dumps(manifest, indent=1).encode())
    _remove(superseded)


def _remove(files: list[str]) -> None:
    for path in [*files, *map(tokens_of, files)]:
        with suppress(FileNotFoundError):
            os.unlink(path)
