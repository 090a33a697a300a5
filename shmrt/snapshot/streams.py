"""A data file as a stream of bytes, under each of the compressions that wrap a whole file.

No stream keeps its file open between reads or writes, so any number of shards can be in use at once.
"""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, repeat
from typing import Any

from shmrt.errors import CorruptDataError, ResourceClosedError
from shmrt.extras import require
from shmrt.paths import naming

cramjam = require("cramjam", extra="snapshot")
zlib = require("isal.isal_zlib", extra="snapshot")  # the same streams as the standard module's, made and read faster

SNAPPY_BLOCK_BYTES = 1 << 16  # TensorFlow cannot read blocks above 256 KiB
MAX_SNAPPY_RATIO = 22  # its densest instruction makes 64 bytes from 3

BUFFERS_AHEAD = 16
SNAPPY_JOBS = 4  # under way for one file

Block = bytes | memoryview
Job = Callable[[], Sequence[Block]]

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
    file, ahead = open_stream(path, None, buffered), BUFFERS_AHEAD * buffered
    blocks: Iterator[Block]
    if pool is None or os.path.getsize(path) <= 2 * buffered:
        snappy = compression == "snappy"
        blocks = map(unsnap, _snappy_blocks(file, path)) if snappy else _inflated(file, compression, buffered)
    elif compression == "snappy":  # its blocks are independent, so several threads can work on one file
        gather = partial(_gather, _snappy_blocks(file, path), _unsnapped_size, ahead // 2)
        jobs: Iterator[Job] = (partial(list, map(unsnap, group)) for group in iter(gather, []))
        blocks = _made_ahead(jobs, pool, SNAPPY_JOBS)
    else:
        blocks = _made_ahead(repeat(partial(_gather, _inflated(file, compression, buffered), len, ahead)), pool, 1)
    return io.BufferedReader(_Blocks(blocks), buffered)


def unsnap(block: bytes) -> memoryview:
    """Expand one raw snappy block."""
    if not block or _unsnapped_size(block) > MAX_SNAPPY_RATIO * len(block):
        raise CorruptDataError("a snappy block claims more bytes than it can hold")
    return memoryview(_checked(cramjam.snappy.decompress_raw, block))


def _unsnapped_size(block: bytes) -> int:
    return _checked(cramjam.snappy.decompress_raw_len, block)


def _checked(call: Callable[[bytes], Any], block: bytes) -> Any:
    try:
        return call(block)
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


def _gather(blocks: Iterator[bytes], size_of: Callable[[bytes], int], wanted: int) -> list[bytes]:
    gathered = []
    while wanted > 0 and (block := next(blocks, None)) is not None:
        gathered.append(block)
        wanted -= size_of(block)
    return gathered


def _made_ahead(jobs: Iterator[Job], pool: Threads, at_once: int) -> Iterator[Block]:
    """The blocks that each job lists, up to the first job that has none."""

    def collect() -> Iterator[Block]:
        while coming:
            pool.require_owner()
            if not (blocks := coming.popleft().result()):
                return
            coming.extend(map(pool.submit, islice(jobs, 1)))
            yield from blocks

    pool.require_owner()
    coming = deque(map(pool.submit, islice(jobs, at_once)))
    return collect()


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


def _snappy_blocks(file: io.BufferedReader, path: str) -> Iterator[bytes]:
    left = os.path.getsize(path)
    while prefix := file.read(4):
        length = int.from_bytes(prefix, "big")
        left -= 4 + length
        if left < 0:
            raise CorruptDataError("it is cut short inside a snappy block")
        yield file.read(length)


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
        with naming(self._path, "write"), open(self._path, "ab") as file:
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
