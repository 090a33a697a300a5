"""Databases written through py-lmdb, which is also what the tests compare with."""

import os
import random
import struct

import lmdb

ENGINES = (0, 1)  # LMDB 0.9 and 1.0, which write data formats 1 and 3


def open_for_writing(path, **options):
    return lmdb.open(str(path), **{"map_size": 1 << 30, "sync": False, "max_dbs": 8} | options)


def make(path, records, **options):
    with open_for_writing(path, **options) as environment, environment.begin(write=True) as transaction:
        for key, value in dict(records).items():
            transaction.put(key, value)
    return path


def make_empty(path, page_size, engine):
    """LMDB gives a new file this machine's page size, but keeps to the one in an existing file's meta pages."""
    open_for_writing(path, subdir=False, lib_version=engine).close()
    data = path.read_bytes()
    pages = [bytearray(data[start : start + 256].ljust(page_size, b"\0")) for start in (0, len(data) // 2)]
    for page in pages:
        struct.pack_into("=I", page, (40, 48)[engine], page_size)
    path.write_bytes(b"".join(pages))
    return path


def read_with_cursor(path, db=None):
    options = {"readonly": True, "lock": False, "max_dbs": 8, "subdir": os.path.isdir(path)}
    with lmdb.open(str(path), **options) as environment:
        handle = environment.open_db(db, create=False)
        with environment.begin(db=handle) as transaction:
            return list(transaction.cursor())


def numbered(count, size=16, mark=0):
    return [(b"%08d" % number, (b"%d-%d." % (mark, number) * size)[:size]) for number in range(count)]


def mixed(count, seed=0):
    """Keys of odd and even sizes, and values from empty to several overflow pages, in key order."""
    draw = random.Random(seed)
    sizes = (0, 1, 7, 100, 100, 100, 900, 2000, 2030, 4080, 4081, 9000)
    records = {draw.randbytes(draw.randint(1, 40)): draw.randbytes(draw.choice(sizes)) for _ in range(count)}
    return sorted(records.items())


def evict(path):
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
