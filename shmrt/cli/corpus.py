"""The demo's input, as an LMDB of text records: the user's own, or one that is packed from text files."""

import os
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import shmrt
from shmrt.cli import output
from shmrt.errors import InvalidArgumentError

RECORD_BYTES = 1 << 16
_HELD_BYTES = 16 << 20  # a larger file is read twice, as none of it may count unless all of it is text
_NOT_THE_LIBRARY = ("site-packages", "dist-packages", "__pycache__", "test", "tests", "idle_test")
_LMDB_ENDINGS = (".lmdb", ".mdb", "-lock")


class Corpus(NamedTuple):
    source: Path
    records: shmrt.LMDBDataset
    files: int | None  # None for an LMDB
    skipped: dict[str, str]  # files, and what is wrong with each


@contextmanager
def opened(path: Path | None) -> Iterator[Corpus]:
    """`path` is an LMDB or a folder of text files. None means the standard library's source."""
    if path is not None and (not path.is_dir() or _holds_lmdb(path)):
        with shmrt.LMDBDataset(path) as records:
            yield Corpus(path, records, None, {})
        return
    folder, skipped = path or Path(sysconfig.get_path("stdlib")), dict[str, str]()
    files = _files_in(str(folder), skipped, only_source=path is None)
    unlisted = len(skipped)
    with tempfile.TemporaryDirectory(prefix="shmrt-demo-") as scratch:
        if not shmrt.write_lmdb(scratch, _records_of(files, skipped)):
            example = next((f" For example, {file!r} {fault}." for file, fault in skipped.items()), "")
            raise InvalidArgumentError(f"{str(folder)!r} holds no LMDB and no UTF-8 text.{example}")
        records = shmrt.LMDBDataset(scratch)
    with records:  # its file has no name any more, so not even a kill leaves it behind
        yield Corpus(folder, records, len(files) - len(skipped) + unlisted, skipped)


def _holds_lmdb(folder: Path) -> bool:
    """Whether the folder is an LMDB, or has nothing in it but LMDBs."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    are_shards = (entry.name.endswith(_LMDB_ENDINGS) or os.path.exists(entry / "data.mdb") for entry in entries)
    return (folder / "data.mdb").exists() or (bool(entries) and all(are_shards))


def _files_in(folder: str, skipped: dict[str, str], *, only_source: bool) -> list[str]:
    """The regular files at any depth, in order, without hidden ones."""

    def note(error: OSError) -> None:
        skipped[error.filename] = f"cannot be read: {error.strerror}"

    left_out = _NOT_THE_LIBRARY if only_source else ()
    files = []
    for parent, folders, names in os.walk(folder, onerror=note):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in left_out]
        wanted = (name for name in names if not name.startswith(".") and (name.endswith(".py") or not only_source))
        files += [file for name in wanted if os.path.isfile(file := os.path.join(parent, name))]
    return sorted(files)


def _records_of(files: list[str], skipped: dict[str, str]) -> Iterator[bytes]:
    with output.progress("Packing", len(files)) as advance:
        for file in files:
            try:
                yield from _checked_pieces(file)
            except UnicodeError:
                skipped[file] = "is not UTF-8 text"
            except OSError as error:
                skipped[file] = f"cannot be read: {error.strerror}"
            advance(1)


def _checked_pieces(file: str) -> Iterable[bytes]:
    if os.path.getsize(file) <= _HELD_BYTES:
        return list(map(_checked, _pieces(file)))
    for piece in _pieces(file):
        _checked(piece)
    return _pieces(file)


def _checked(piece: bytes) -> bytes:
    if not piece.isascii():
        piece.decode()
    return piece


def _pieces(file: str) -> Iterator[bytes]:
    """The file, cut at ASCII white space, which is inside no word or character, into about a record's size."""
    with open(file, "rb") as stream:
        word: list[bytes] = []  # the one that the last chunks ended in
        while chunk := stream.read(RECORD_BYTES):
            if b"\0" in chunk:  # at once, since such a file may have no white space at all
                raise UnicodeError
            is_cut = len(chunk) == RECORD_BYTES and not chunk[-1:].isspace()
            end = len(chunk) - len(chunk.rsplit(maxsplit=1)[-1]) if is_cut else len(chunk)
            if end:
                yield b"".join([*word, chunk[:end]])
                word.clear()
            word.append(chunk[end:])
        if last := b"".join(word):
            yield last
