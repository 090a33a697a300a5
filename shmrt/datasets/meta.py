"""The two meta pages at the head of an LMDB file. Each describes one snapshot; transaction T writes page T % 2."""

import os
import struct
from typing import NamedTuple

from shmrt.errors import CorruptDataError

MAGIC = struct.pack("=I", 0xBEEFC0DE)
HEADER_SIZES = {1: 16, 3: 24}  # of a page, by data format: LMDB 0.9 writes 1 and LMDB 1.0 writes 3
TREE = struct.Struct("=IHHQQQQQ")
FREE_TREE_AT, STAMP_AT, META_SIZE = 24, 72, 136  # counted from the magic number
ENCRYPTED = 0x2000


class TreeInfo(NamedTuple):
    padding: int  # in the tree of free pages, the file's page size
    flags: int  # in the tree of free pages, the file's flags as well
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    entries: int
    root: int


class Meta(NamedTuple):
    version: int
    page_size: int
    stamp: bytes  # the main tree, the last page and the transaction id, as stored

    @property
    def header_size(self) -> int:
        return HEADER_SIZES[self.version]

    @property
    def main_tree(self) -> TreeInfo:
        return TreeInfo(*TREE.unpack_from(self.stamp))

    @property
    def page_count(self) -> int:
        return struct.unpack_from("=Q", self.stamp, TREE.size)[0] + 1

    @property
    def transaction(self) -> int:
        return struct.unpack_from("=Q", self.stamp, TREE.size + 8)[0]

    @property
    def stamp_at(self) -> int:
        return self.transaction % 2 * self.page_size + self.header_size + STAMP_AT


def read_meta(descriptor: int, path: str) -> tuple[Meta, TreeInfo]:
    """The newest snapshot, and its tree of free pages."""
    newest = _read_newest(descriptor, path)
    while (again := _read_newest(descriptor, path)) != newest:  # a commit may have torn the first reading
        newest = again
    return newest


def _read_newest(descriptor: int, path: str) -> tuple[Meta, TreeInfo]:
    first = _read_page(descriptor, path, 0)
    second = _read_page(descriptor, path, first[0].page_size)
    if first[0].page_size != second[0].page_size or first[0].version != second[0].version:
        raise CorruptDataError(f"{path!r} is damaged: its two meta pages disagree on the format.")
    page = int(second[0].transaction > first[0].transaction)
    if (first, second)[page][0].transaction % 2 != page:
        raise CorruptDataError(f"{path!r} is damaged: its newest meta page is in the wrong place.")
    return (first, second)[page]


def _read_page(descriptor: int, path: str, offset: int) -> tuple[Meta, TreeInfo]:
    page = os.pread(descriptor, max(HEADER_SIZES.values()) + META_SIZE, offset)
    start = page.find(MAGIC, 0, 28)
    if not offset and start not in HEADER_SIZES.values():
        raise CorruptDataError(f"{path!r} {_describe_stranger(page)}.")
    if len(page) < start + META_SIZE:
        raise CorruptDataError(f"{path!r} is truncated: it ends inside its meta pages. Copy or download it again.")
    (version,) = struct.unpack_from("=I", page, max(start, 0) + 4)
    if not offset and version not in HEADER_SIZES:
        raise CorruptDataError(f"{path!r} has LMDB data format {version}; only formats 1 and 3 can be read.")
    free = TreeInfo(*TREE.unpack_from(page, max(start, 0) + FREE_TREE_AT))
    if HEADER_SIZES.get(version) != start or free.padding.bit_count() != 1 or not 256 <= free.padding <= 65536:
        raise CorruptDataError(f"{path!r} is damaged: its meta page at byte {offset} makes no sense.")
    if version == 3 and free.flags & ENCRYPTED:
        raise CorruptDataError(f"{path!r} is encrypted. Save a plain copy with the program that wrote it.")
    return Meta(version, free.padding, page[start + STAMP_AT : start + META_SIZE]), free


def _describe_stranger(head: bytes) -> str:
    convert = "run mdb_dump on such a machine and mdb_load here"
    if not head:
        return "is empty (0 bytes), so it is no LMDB file"
    if MAGIC[::-1] in head[:28]:
        return f"is an LMDB file from a machine of the other byte order (endianness): {convert}"
    if MAGIC in head[:28]:
        return f"is an LMDB file from a 32-bit machine: {convert}"
    if head.startswith(b"version https://git-lfs"):
        return "is not an LMDB file but a Git LFS pointer to one: run `git lfs pull`"
    return f"is not an LMDB file: it starts with {head[:16]!r}"
