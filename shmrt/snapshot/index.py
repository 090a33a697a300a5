"""Finds every element of a snapshot, with its files scanned in parallel.

A compressed stream cannot be entered in the middle, so the scan also expands such files into the scratch file.
"""

import os
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from shmrt.errors import CorruptDataError, PathNotFoundError, ResourceClosedError
from shmrt.paths import naming
from shmrt.snapshot import streams
from shmrt.snapshot.formats import Format
from shmrt.tensor.dtypes import Array

COPY_BYTES = 1 << 20

Store = Callable[[bytearray], int]


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Report whatever goes wrong while decoding as damage to the file `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise PathNotFoundError(f"{path} has gone: the snapshot was removed or saved again. Read it anew.") from error
    except ResourceClosedError:
        raise
    except OSError:
        with naming(path):
            raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise CorruptDataError(f"cannot read {path}: {str(error).rstrip('.')}.") from error


def scan(paths: list[str], format_of: Callable[[str], Format], store: Store | None) -> list[Array]:
    """For each file, the offset and the size of each of its elements.

    With `store`, a compressed file's elements are passed to it, and the offsets are those that it returns.
    """
    abandoned = threading.Event()

    def scan_file(path: str) -> Array:
        with blaming(path):
            return _scan_file(path, format_of(path), store, abandoned)

    with streams.Threads() as pool:
        try:
            return list(pool.map(scan_file, paths))
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)  # none may store anything after this


def _scan_file(path: str, form: Format, store: Store | None, abandoned: threading.Event) -> Array:
    copy = bytearray() if store and form.stream_compression else None
    spans, stored, offset = array("q"), 0, 0

    def flush() -> None:
        nonlocal stored, offset
        assert store and copy is not None
        np.frombuffer(spans, np.int64)[stored::2] += store(copy)
        copy.clear()
        stored, offset = len(spans), 0

    buffered = 1 << 16 if form.stream_compression else 1 << 13  # a plain file is mostly skipped
    for size in form.measure(streams.open_stream(path, form.stream_compression, buffered), os.path.getsize(path), copy):
        if abandoned.is_set():
            break
        spans.extend((offset, size))
        offset += size
        if copy and offset >= COPY_BYTES:
            flush()
    if copy:
        flush()
    return np.frombuffer(spans, np.int64).reshape(-1, 2)
