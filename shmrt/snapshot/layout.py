"""A snapshot's folder: finding its live files, and replacing them all at once.

    snapshot.metadata                       names the live run; the rest of the folder is dead
    dataset_spec.pb                         the spec, if there is one
    <run>/<shard>.shard/<n>.snapshot        or, from TensorFlow's version 1, <run>/<n>.snapshot

Invariant: the first two always belong together, and name a complete run. A writer fills a new run, holding a lock on
its folder, and then renames new metadata into place. If the spec changes too, both files first become links through
one further link, which a single rename redirects, and then become plain files again. A death at any step leaves the old
data or the new. The next writer removes what it left. A lock on the snapshot's folder orders commits and opens.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from shmrt.errors import CorruptDataError, InvalidArgumentError, InvalidTypeError, PathNotFoundError
from shmrt.paths import naming
from shmrt.snapshot.protos import messages
from shmrt.tensor.protos import parse

METADATA, SPEC = "snapshot.metadata", "dataset_spec.pb"
MAX_SMALL_FILE_BYTES = 1 << 26

_SWITCH = ".shmrt-commit"
_OUR_RUN = re.compile(r"shmrt-[0-9a-f]{16}")

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Shard(NamedTuple):
    number: int
    files: tuple[str, ...]


class Listing(NamedTuple):
    folder: Path  # the one that holds the metadata
    metadata: Any
    spec: bytes | None
    shards: tuple[Shard, ...]


def as_path(path: PathLike) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise InvalidTypeError(f"a snapshot's path is a str or a Path, not a {type(path).__name__}.") from None
    if not text or "\0" in text or "://" in text:
        raise InvalidArgumentError(f"{text!r} is not the path of a local folder.")
    return Path(text).absolute()


def data_file(run: Path, shard: int) -> Path:
    return run / f"{shard:08}.shard" / "00000000.snapshot"


def find(path: Path) -> Listing:
    """The live files of the snapshot that TensorFlow was given `path` for."""
    with naming(path), _locked(folder := _metadata_folder(path), fcntl.LOCK_SH):
        metadata = _read_metadata(folder)
        spec = read_small_file(folder / SPEC) if (folder / SPEC).exists() else None
        return Listing(folder, metadata, spec, _list_shards(folder, metadata))


def read_small_file(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > MAX_SMALL_FILE_BYTES:
        raise CorruptDataError(f"{path} is not a regular file of at most {MAX_SMALL_FILE_BYTES:,} bytes.")
    with naming(path):
        return path.read_bytes()


def _metadata_folder(path: Path) -> Path:
    if not path.exists():
        raise PathNotFoundError(f"there is no snapshot at {path}: the path does not exist.")
    if not path.is_dir():
        raise InvalidArgumentError(f"{path} is a file. Pass the folder that the snapshot was saved to.")
    if (path / METADATA).exists():
        return path
    found = sorted(file.parent for file in path.glob(f"*/{METADATA}"))  # `snapshot()` adds a folder for each pipeline
    if not found:
        raise PathNotFoundError(f"{path / METADATA} is missing: this is no snapshot, or its first save never finished.")
    if len(found) > 1:
        names = ", ".join(folder.name for folder in found[:10])
        raise InvalidArgumentError(f"{path} holds {len(found)} snapshots ({names}). Pass the folder of one of them.")
    return found[0]


def _read_metadata(folder: Path) -> Any:
    file = folder / METADATA
    if (folder / "streams").is_dir() and (folder / "chunks").is_dir():
        raise CorruptDataError(f"{file} is from the tf.data service's distributed save, which shmrt cannot read.")
    data = read_small_file(file)
    try:
        metadata = parse(messages.SnapshotMetadata, data)
    except CorruptDataError as error:
        raise CorruptDataError(f"{file} is damaged: {error}.") from error
    if not metadata.finalized:
        raise CorruptDataError(f"{file} is not finalized: the save is still running, or it never finished.")
    if metadata.version not in (1, 2):
        raise CorruptDataError(f"{file} has format version {metadata.version}; shmrt reads versions 1 and 2.")
    if not metadata.dtype or not re.fullmatch(r"[\w-]{1,200}", metadata.run_id, re.ASCII):
        raise CorruptDataError(f"{file} is damaged: it has no dtypes, or no valid name of a run.")
    return metadata


def _list_shards(folder: Path, metadata: Any) -> tuple[Shard, ...]:
    run = folder / metadata.run_id
    shards = tuple(Shard(number, _list_files(path)) for number, path in _numbered(run, ".shard"))
    if not shards and _numbered(run, ".snapshot"):
        shards = (Shard(0, _list_files(run)),)
    # Only `save` records a count, and a copy of an empty save may have lost its empty run folder.
    may_be_empty = metadata.num_elements == 0 and (not metadata.graph_hash or (metadata.version == 2 and run.is_dir()))
    if not shards and not may_be_empty:
        raise CorruptDataError(f"{run} is missing or has no shards, though {folder / METADATA} names it.")
    return shards


def _list_files(folder: Path) -> tuple[str, ...]:
    files = _numbered(folder, ".snapshot")
    for expected, (number, _) in enumerate(files or [(-1, folder)]):
        if number != expected:
            raise CorruptDataError(f"{folder / f'{expected:08}.snapshot'} is missing.")
    for _, path in files:
        if not path.is_file():
            raise CorruptDataError(f"{path} is not a regular file.")
    return tuple(str(path) for _, path in files)


def _numbered(folder: Path, suffix: str) -> list[tuple[int, Path]]:
    """In the order of their names, as in TensorFlow. Strays, such as macOS's `._` files, are passed over."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [(int(path.stem), path) for path in paths if path.suffix == suffix and path.stem.isdecimal()]


@contextmanager
def new_run(folder: Path) -> Iterator[Path]:
    """An empty run folder, which is removed at the end unless it has been committed."""
    with naming(folder, "save to"):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise InvalidArgumentError(f"cannot save to {folder}: a file is in the way of that folder.") from None
    run = folder / f"shmrt-{os.urandom(8).hex()}"
    try:
        with ExitStack() as hold:
            with naming(folder, "save to"), _locked(folder, fcntl.LOCK_EX):
                _tidy(folder)
                run.mkdir()
                hold.enter_context(_locked(run, fcntl.LOCK_EX))
            yield run
    finally:
        with suppress(OSError), _locked(folder, fcntl.LOCK_EX):
            _tidy(folder)


def commit(run: Path, metadata: bytes, spec: bytes) -> None:
    """Make `run` the live one, and remove the one before."""
    folder = run.parent
    for written in (*run.iterdir(), run):
        _sync(written)
    with _locked(folder, fcntl.LOCK_EX):
        _settle(folder)
        previous, switch = _live_run(folder), folder / _SWITCH
        old, new = switch / "old", switch / "new"
        new.mkdir(parents=True)
        _write_durably(new / METADATA, metadata)
        _write_durably(new / SPEC, spec)
        if not (folder / METADATA).exists() or ((folder / SPEC).exists() and (folder / SPEC).read_bytes() == spec):
            (new / SPEC).replace(folder / SPEC)
            (new / METADATA).replace(folder / METADATA)
        else:
            old.mkdir()
            for name in (SPEC, METADATA):
                if (folder / name).exists():
                    _write_durably(old / name, (folder / name).read_bytes())
            _relink(switch / "live", "old", switch)
            for name in (SPEC, METADATA):
                _relink(folder / name, f"{_SWITCH}/live/{name}", switch)
            _relink(switch / "live", "new", switch)
        _settle(folder)
        _sync(folder)
        if previous and previous.isdecimal():  # TensorFlow's; ours go in `_tidy`
            shutil.rmtree(folder / previous, ignore_errors=True)


def _relink(link: Path, target: str, scratch: Path) -> None:
    (scratch / "link").symlink_to(target)
    (scratch / "link").replace(link)


def _settle(folder: Path) -> None:
    """Turn a commit's links back into plain files."""
    switch = folder / _SWITCH
    if not switch.exists():
        return
    for path in (folder / SPEC, folder / METADATA):
        if path.is_symlink() and path.exists():
            _write_durably(switch / "copy", path.read_bytes())
            (switch / "copy").replace(path)
        elif path.is_symlink():
            path.unlink()
    shutil.rmtree(switch)


def _tidy(folder: Path) -> None:
    """Remove the runs that shmrt wrote and that are neither live nor being written."""
    _settle(folder)
    live = _live_run(folder)
    for run in folder.iterdir():
        if _OUR_RUN.fullmatch(run.name) and run.name != live:
            with suppress(OSError), _locked(run, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(run)


def _live_run(folder: Path) -> str | None:
    with suppress(CorruptDataError):
        return parse(messages.SnapshotMetadata, read_small_file(folder / METADATA)).run_id
    return None


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, mode)
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile
    finally:
        os.close(fd)


def _write_durably(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    _sync(path)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
