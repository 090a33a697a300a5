"""Saved tables: an uncompressed `.npz` archive, whose every member has a CRC-32.

    header                      JSON text: the format's name and version, the settings, `count` and `next_id`
    keys, values                numbers, as arrays of `count` items. A set of keys has no values
    key_lengths, key_bytes      text instead: each item's length, and all items end to end. `str` is UTF-8
    value_lengths, value_bytes  the same; objects are msgpack (objects.py)

Both directions stream. A file gets its name only once it is whole and on disk.
"""

import json
import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from shmrt.errors import CorruptDataError, MissingExtraError, PathNotFoundError
from shmrt.memory.header import pack, unpack
from shmrt.paths import naming, replacing
from shmrt.table.columns import Column
from shmrt.table.schema import UNSET, Items, codecs, make_spec
from shmrt.table.views import View
from shmrt.tensor.dtypes import Array, DType, Shape, is_plain

FORMAT, VERSION = "shmrt.DenseHashTable", 1
CHUNK_BYTES = 4 << 20
LONGEST_HEADER = 160 << 20

Path = str | bytes | os.PathLike[str]


def _members(codec: Items) -> dict[str, tuple[DType, Shape]]:
    """The dtype and item shape of each array that holds these keys or values."""
    if codec.text is not None:
        side = codec.what.removesuffix("s")
        return {f"{side}_lengths": (np.dtype("<i8"), ()), f"{side}_bytes": (np.dtype("u1"), ())}
    return {codec.what: (codec.dtype if is_plain(codec.dtype) else np.dtype(f"u{codec.dtype.itemsize}"), codec.shape)}


def write(path: Path, spec: dict[str, Any], view: View, batches: Iterable[tuple[Column, Any]]) -> None:
    """An archive takes one array at a time. So the last, usually the largest, goes straight in and the others wait."""
    path = os.path.realpath(os.fsdecode(path))
    sides = [codec for codec in codecs(spec) if codec is not None]
    members = {name: form for codec in sides for name, form in _members(codec).items()}
    *others, last = members
    with naming(path, "write"), replacing(path) as file, zipfile.ZipFile(file, "w") as archive, ExitStack() as stack:
        spools = {name: stack.enter_context(tempfile.TemporaryFile(dir=os.path.dirname(path))) for name in others}
        count = 0
        with _array_member(archive, file, last, *members[last], len(view)) as member:
            sinks = spools | {last: member}
            for columns in batches:
                count += columns[0].count
                for codec, column in zip(sides, columns, strict=False):
                    arrays = codec.unpack_spans(column) if codec.text else [codec.to_array(column)]
                    for name, array in zip(_members(codec), arrays, strict=True):
                        sinks[name].write(array.reshape(-1).view(np.uint8))
        for name, spool in spools.items():
            with spool, _array_member(archive, file, name, *members[name], count) as member:
                spool.seek(0)
                shutil.copyfileobj(spool, member, 1 << 20)
        settings = spec | {"default_value": pack(spec["default_value"]).hex()}
        header = {"format": FORMAT, "version": VERSION, **settings, "count": count, "next_id": view.next_id}
        with archive.open("header.npy", "w") as member:
            npy.write_array(member, np.array(json.dumps(header)))


@contextmanager
def _array_member(
    archive: zipfile.ZipFile, file: IO[bytes], name: str, dtype: DType, shape: Shape, guess: int
) -> Iterator[Any]:
    """A member to write items into. Their number comes first but is known last, so a wrong `guess` is mended."""

    def describe(target: IO[bytes], length: int) -> None:  # NumPy leaves room for any length
        npy.write_array_header_1_0(target, {"descr": dtype.str, "fortran_order": False, "shape": (length, *shape)})

    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        start = file.tell()
        describe(member, guess)
        first_item = file.tell()
        yield member
    entry, end = archive.getinfo(f"{name}.npy"), file.tell()
    if (length := (end - first_item) // (dtype.itemsize * math.prod(shape))) == guess:
        return
    file.seek(start)
    describe(file, length)
    file.seek(start)
    entry.CRC = 0
    while chunk := file.read(1 << 18):
        entry.CRC = zlib.crc32(chunk, entry.CRC)
    file.seek(entry.header_offset)
    file.write(entry.FileHeader(zip64=True))
    file.seek(end)


class SavedTable:
    """An open file whose header has been checked. Its entries are checked as they are read."""

    def __init__(self, path: Path) -> None:
        self._path = os.fsdecode(path)
        if not os.path.isfile(self._path):
            cause = "is not a file" if os.path.exists(self._path) else "does not exist"
            raise PathNotFoundError(f"the saved table {self._path!r} {cause}. Give the path that `save` was given.")
        with self._checking():
            self._archive = zipfile.ZipFile(self._path)
        try:
            with self._checking():
                self._read_header()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._archive.close()

    def _read_header(self) -> None:
        with self._archive.open("header.npy") as member:
            npy.read_magic(member)
            shape, _, dtype = npy.read_array_header_1_0(member)
            if shape or dtype.kind != "U" or dtype.itemsize > LONGEST_HEADER:
                raise ValueError("its header is not text")
            header = json.loads(_read(member, dtype, 1).item())
        if header["format"] != FORMAT:
            raise ValueError("its header is of another format")
        if header["version"] != VERSION:
            raise CorruptDataError(
                f"the saved table {self._path!r} has format version {header['version']!r:.20}, and this release reads "
                f"version {VERSION}. Upgrade shmrt."
            )
        self.count: int = header["count"]
        self.next_id: int = header["next_id"]
        if not all(type(number) is int and 0 <= number < 2**63 for number in (self.count, self.next_id)):
            raise ValueError("its counters are out of range")
        kinds = [header[name] for name in ("key_dtype", "key_shape", "value_dtype", "value_shape")]
        limits = header["initial_num_buckets"], header["max_load_factor"]
        stored = make_spec(*kinds, UNSET, *limits) | {"default_value": unpack(bytes.fromhex(header["default_value"]))}  # type: ignore[call-arg]
        values = codecs(stored)[1]
        self.spec = make_spec(*kinds, values.default() if values and values.has_default else UNSET, *limits)  # type: ignore[call-arg]
        self._sides = [codec for codec in codecs(self.spec) if codec is not None]
        for codec in self._sides:  # before anything is allocated on the header's word
            for name, form in _members(codec).items():
                self._open(name, *form).close()

    def _open(self, name: str, dtype: DType, item_shape: Shape) -> IO[bytes]:
        """The member, at the start of its data."""
        entry = self._archive.getinfo(f"{name}.npy")
        member = self._archive.open(entry)
        npy.read_magic(member)
        shape, is_fortran, found = npy.read_array_header_1_0(member)
        wanted = (shape[0] if name.endswith("_bytes") else self.count, *item_shape)
        if (shape, found) != (wanted, dtype) or is_fortran:
            raise ValueError(
                f"its {name} are {found} of shape {shape}, where its header says {dtype} of shape {wanted}"
            )
        if entry.file_size - member.tell() != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its {name} have the wrong size")
        return member

    def batches(self) -> Iterator[tuple[Any, Any]]:
        """Keys and values, as `insert` takes them."""
        with self._checking(), ExitStack() as stack:
            sides = [
                (codec, [stack.enter_context(self._open(name, *form)) for name, form in _members(codec).items()])
                for codec in self._sides
            ]
            step = max(CHUNK_BYTES // sum(128 if codec.text else codec.width for codec in self._sides), 1)
            for start in range(0, self.count, step):
                yield from _chunks(sides, min(step, self.count - start))
            if any(member.read(1) for _, members in sides for member in members):  # which also checks the last CRC
                raise ValueError("it has more text than its lengths add up to")

    def damaged(self, cause: object) -> CorruptDataError:
        return CorruptDataError(
            f"{self._path!r} is damaged or is not a saved table: {str(cause).rstrip('.'):.300}. "
            "Use a file as `DenseHashTable.save` wrote it."
        )

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except (CorruptDataError, MissingExtraError, PermissionError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib, json, msgpack and NumPy's parser each fail in their own ways
            raise self.damaged(error) from error


def _chunks(sides: list[tuple[Items, list[IO[bytes]]]], count: int) -> Iterator[tuple[Any, Any]]:
    """The next `count` entries, cut up further where their text is long."""
    lengths = [_read(members[0], np.dtype("<i8"), count) if codec.text else None for codec, members in sides]
    sizes = sum((each for each in lengths if each is not None), np.zeros(count, np.int64))
    if any(each is not None and not 0 <= each.min() <= each.max() <= 2**31 for each in lengths):
        raise ValueError("a length is out of range")
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // CHUNK_BYTES)) + 1
    for start, stop in zip([0, *cuts], [*cuts, count], strict=True):
        arrays: list[Any] = [None, None]
        for side, ((codec, members), each) in enumerate(zip(sides, lengths, strict=True)):
            if each is None:
                items = _read(members[0], codec.dtype, (stop - start) * math.prod(codec.shape))
                arrays[side] = items.reshape(-1, *codec.shape)
            else:
                offsets = np.concatenate([[0], np.cumsum(each[start:stop])])
                arrays[side] = codec.pack_spans(offsets, _read(members[1], np.dtype("u1"), offsets[-1]))
                if codec.text is not bytes:
                    codec.to_array(arrays[side])  # so that bad UTF-8 or msgpack fails now, not in some later lookup
        yield arrays[0], arrays[1]


def _read(member: IO[bytes], dtype: DType, count: int) -> Array:
    data = member.read(int(count) * dtype.itemsize)
    if len(data) != count * dtype.itemsize:
        raise ValueError("it is cut short")
    return np.frombuffer(data, dtype)
