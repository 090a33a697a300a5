"""A data file as a stream of bytes, under each of the compressions that wrap a whole file.

No stream keeps its file open between reads or writes, so any number of shards can be in use at once.
"""

import io
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shmrt.errors import CorruptDataError, ResourceClosedError
from shmrt.extras import require

cramjam = require("cramjam", extra="snapshot")
zlib = require("isal.isal_zlib", extra="snapshot")  # the same streams as the standard module's, made and read faster

SNAPPY_BLOCK_BYTES = 1 << 16  # TensorFlow cannot read blocks above 256 KiB
MAX_SNAPPY_RATIO = 22  # its densest instruction makes 64 bytes from 3

BUFFERS_AHEAD = 16

Block = bytes | memoryview

_WINDOW_BITS = {"gzip": 31, "zlib": 15}


def buffer_size(streams: int) -> int:
    """How much each of that many streams should buffer."""
    return max(1 << 11, min(1 << 16, (1 << 21) // max(streams, 1)))


class Threads(ThreadPoolExecutor):
    """Up to one thread for each core, started only when there is work."""

    def __init__(self) -> None:
        super().__init__(len(os.sched_getaffinity(0)), "shmrt-snapshot")
        self._owner = os.getpid()

    def require_owner(self) -> None:
        """A forked child has none of the threads, and would wait for them for ever."""
        if os.getpid() != self._owner:
            raise ResourceClosedError("an iterator over a snapshot cannot go on in a forked child: start another there")

    def __exit__(self, *_: object) -> None:
        self.shutdown(wait=False, cancel_futures=True)  # the garbage collector may run this on one of those threads


def open_stream(
    path: str, compression: str | None, buffered: int = 1 << 16, pool: Threads | None = None
) -> io.BufferedReader:
    """The file's bytes after decompression, which `pool` does ahead of time. Only an uncompressed stream can seek."""
    if compression is None:
        return io.BufferedReader(_File(path), buffered)
    file = open_stream(path, None, buffered)
    blocks: Iterator[Block] = (
        _snappy_blocks(file, path) if compression == "snappy" else _inflated(file, compression, buffered)
    )
    if pool and os.path.getsize(path) > 2 * buffered:
        blocks = _made_ahead(blocks, pool, BUFFERS_AHEAD * buffered)
    return io.BufferedReader(_Blocks(blocks), buffered)


def unsnap(block: bytes) -> memoryview:
    """Expand one raw snappy block."""
    try:
        if not block or cramjam.snappy.decompress_raw_len(block) > MAX_SNAPPY_RATIO * len(block):
            raise CorruptDataError("a snappy block claims more bytes than it can hold")
        return memoryview(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise CorruptDataError(f"a snappy block is damaged ({error})") from error


def snap(data: Any) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))


class _File(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        fd = os.open(self._path, os.O_RDONLY)
        try:
            count = os.preadv(fd, [buffer], self._position)
        finally:
            os.close(fd)
        self._position += count
        return count


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks, self._rest = filter(len, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(rest), len(buffer))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _made_ahead(blocks: Iterator[Block], pool: Threads, ahead: int) -> Iterator[Block]:
    def gather() -> list[Block]:
        gathered, size = [], 0
        while size < ahead and (block := next(blocks, None)) is not None:
            gathered.append(block)
            size += len(block)
        return gathered

    def collect(coming: Future[list[Block]]) -> Iterator[Block]:
        while True:
            pool.require_owner()
            if not (gathered := coming.result()):
                return
            coming = pool.submit(gather)
            yield from gathered

    pool.require_owner()
    return collect(pool.submit(gather))


def _inflated(file: io.BufferedReader, compression: str, buffered: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(_WINDOW_BITS[compression])
    while not inflater.eof:
        compressed = inflater.unconsumed_tail or file.read(4 * buffered)
        try:
            block = inflater.decompress(compressed, 8 * buffered)
        except zlib.error as error:
            raise CorruptDataError(f"its {compression} stream is damaged ({error})") from error
        if not (compressed or block or inflater.eof):
            raise CorruptDataError(f"its {compression} stream is cut short")
        yield block
    if inflater.unused_data or file.read(1):
        raise CorruptDataError(f"other bytes follow its {compression} stream")


def _snappy_blocks(file: io.BufferedReader, path: str) -> Iterator[memoryview]:
    left = os.path.getsize(path)
    while prefix := file.read(4):
        length = int.from_bytes(prefix, "big")
        left -= 4 + length
        if left < 0:
            raise CorruptDataError("it is cut short inside a snappy block")
        yield unsnap(file.read(length))


class Sink:
    """Writes a new file."""

    def __init__(self, path: str, compression: str | None, buffered: int) -> None:
        self._path, self._compression, self._buffered = path, compression, buffered
        self._deflater = zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression in _WINDOW_BITS else None
        self._pending: list[bytes] = []
        self._pending_bytes = 0

    def write(self, pieces: list[bytes]) -> None:
        self._pending += pieces
        self._pending_bytes += sum(map(len, pieces))
        if self._pending_bytes >= self._buffered:
            self._flush()

    def finish(self) -> None:
        """Complete the file and wait until it is on the disk."""
        self._flush(last=True)

    def _flush(self, last: bool = False) -> None:
        pieces, self._pending, self._pending_bytes = self._pending, [], 0
        with open(self._path, "ab") as file:
            if self._deflater:
                file.write(self._deflater.compress(b"".join(pieces)))
                file.write(self._deflater.flush() if last else b"")
            elif self._compression == "snappy":
                data = memoryview(b"".join(pieces))
                for start in range(0, len(data), SNAPPY_BLOCK_BYTES):
                    block = snap(data[start : start + SNAPPY_BLOCK_BYTES])
                    file.writelines([len(block).to_bytes(4, "big"), block])
            else:
                file.writelines(pieces)
            if last:
                file.flush()
                os.fsync(file.fileno())
