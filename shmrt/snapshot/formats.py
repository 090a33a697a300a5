"""How each version of the format lays elements out in a stream.

A stream is a run of frames: a 64-bit length, then that many bytes. Version 2 adds a checksum after each of the two.
    version 2           one frame for each component, a `Tensor`
    version 1           one frame for each element, a `SnapshotRecord`
    version 1, snappy   two frames for each element: its `TensorMetadata`s, then one snappy block with its components
"""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from shmrt.errors import CorruptDataError, InvalidArgumentError
from shmrt.extras import require
from shmrt.snapshot import streams, tensors
from shmrt.snapshot.protos import messages
from shmrt.tensor.protos import parse, write_shape

crc32c = require("crc32c", extra="snapshot").crc32c

Stream = io.BufferedReader | io.BytesIO

READ_STEP = 1 << 26  # a damaged length must not allocate much more than the file really has

_CUT = "it is cut short inside a record"


def checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


class Format(ABC):
    """The layout of one data file whose components have the dtype numbers `codes`."""

    header_bytes, footer_bytes, frames_per_element = 8, 0, 1

    def __init__(self, codes: tuple[int, ...], compression: str | None) -> None:
        self.codes = codes
        self.compression = self.stream_compression = compression

    @abstractmethod
    def decode(self, frames: list[bytes]) -> list[Any]:
        """One element's components."""

    @abstractmethod
    def encode(self, components: list[Any]) -> list[bytes]:
        """The pieces to write for one element."""

    def read(self, stream: Stream) -> list[Any] | None:
        """The next element's components, or None at the end of the stream."""
        frames: list[bytes] = []
        read, header_bytes, footer_bytes = stream.read, self.header_bytes, self.footer_bytes
        for _ in range(self.frames_per_element):
            header = read(header_bytes)
            if not header and not frames:
                return None
            frames.append(payload := _read_exactly(stream, _length(header, header_bytes)))
            if footer_bytes and (footer := read(footer_bytes)) != checksum(payload):
                raise CorruptDataError("a record fails its checksum" if len(footer) == footer_bytes else _CUT)
        return self.decode(frames)

    def measure(self, stream: io.BufferedReader, file_size: int, copy: bytearray | None = None) -> Iterator[int]:
        """The bytes that each element takes in the stream, without decoding it. Appends them to `copy` if given."""
        seeks, position = copy is None and self.stream_compression is None, 0
        while stream.peek(1):
            size = 0
            for _ in range(self.frames_per_element):
                header = stream.read(self.header_bytes)
                length = _length(header, self.header_bytes) + self.footer_bytes
                size += len(header) + length
                if seeks and position + size <= file_size:
                    stream.seek(length, os.SEEK_CUR)
                elif copy is None:
                    _read_exactly(stream, length)
                else:
                    copy += header
                    copy += _read_exactly(stream, length)
            position += size
            yield size


@lru_cache(4096)
def _length(header: bytes, header_bytes: int) -> int:
    if len(header) < header_bytes:
        raise CorruptDataError(_CUT)
    length = int.from_bytes(header[:8], "little")
    if header_bytes > 8 and checksum(header[:8]) != header[8:]:
        raise CorruptDataError("a record's length fails its checksum")
    if length >= 2**32:
        raise CorruptDataError(f"a record claims {length:,} bytes, more than the format allows")
    return length


def _framed(payload: bytes) -> list[bytes]:
    return [len(payload).to_bytes(8, "little"), payload]


def checked_frame(payload: bytes) -> list[bytes]:
    length = len(payload).to_bytes(8, "little")
    return [length + checksum(length), payload, checksum(payload)]


def _read_exactly(stream: Stream, length: int) -> bytes:
    if length <= READ_STEP:
        data = stream.read(length)
    else:
        data = b"".join([_read_exactly(stream, min(READ_STEP, left)) for left in range(length, 0, -READ_STEP)])
    if len(data) < length:
        raise CorruptDataError(_CUT)
    return data


class Version2(Format):
    header_bytes, footer_bytes = 12, 4

    def __init__(self, codes: tuple[int, ...], compression: str | None) -> None:
        super().__init__(codes, compression)
        self.frames_per_element = len(codes)

    def decode(self, frames: list[bytes]) -> list[Any]:
        return list(map(tensors.load, frames, self.codes))

    def encode(self, components: list[Any]) -> list[bytes]:
        return [piece for component in components for piece in checked_frame(tensors.dump(component))]


class Version1(Format):
    def decode(self, frames: list[bytes]) -> list[Any]:
        stored = parse(messages.SnapshotRecord, frames[0]).tensor
        _require_count(stored, self.codes)
        return list(map(tensors.decode, stored, self.codes))

    def encode(self, components: list[Any]) -> list[bytes]:
        record = messages.SnapshotRecord()
        for component in components:
            record.tensor.add().MergeFromString(tensors.dump(component))
        _require_small(sum(component.nbytes for component in components))
        return _framed(record.SerializeToString())


class Version1Snappy(Format):
    frames_per_element = 2

    def __init__(self, codes: tuple[int, ...]) -> None:
        super().__init__(codes, "snappy")
        self.stream_compression = None

    def decode(self, frames: list[bytes]) -> list[Any]:
        described = parse(messages.SnapshotTensorMetadata, frames[0]).tensor_metadata
        _require_count(described, self.codes)
        block, sizes = streams.unsnap(frames[1]), [metadata.tensor_size_bytes for metadata in described]
        if min(sizes) < 0 or sum(sizes) != len(block):
            raise CorruptDataError(f"tensors of {sizes} bytes do not add up to their block of {len(block):,}")
        components = []
        for metadata, size, code in zip(described, sizes, self.codes, strict=True):
            content, block = block[:size], block[size:]
            if code in (tensors.STRING, tensors.VARIANT):
                components.append(tensors.load(bytes(content), code))
            else:
                array = tensors.decode_content(content, code, tensors.shape_of(metadata.tensor_shape))
                components.append(array if array.ndim else array[()])
        return components

    def encode(self, components: list[Any]) -> list[bytes]:
        described, contents = messages.SnapshotTensorMetadata(), []
        for component, code in zip(components, self.codes, strict=True):
            if code in (tensors.STRING, tensors.VARIANT):
                content = tensors.dump(component)
                shape = tensors.shape_of(parse(messages.Tensor, content).tensor_shape)
            else:
                content, shape = tensors.content_of(component), np.shape(component)
            write_shape(described.tensor_metadata.add(tensor_size_bytes=len(content)).tensor_shape, shape)
            contents.append(content)
        _require_small(sum(map(len, contents)))
        return _framed(described.SerializeToString()) + _framed(streams.snap(b"".join(contents)))


def _require_count(stored: Any, codes: tuple[int, ...]) -> None:
    if len(stored) != len(codes):
        raise CorruptDataError(f"an element has {len(stored)} components, where the metadata promises {len(codes)}")


def _require_small(size: int) -> None:
    if size > tensors.MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(f"its {size:,} bytes are over version 1's limit of 2 GiB for an element")


def make(version: int, codes: tuple[int, ...], compression: str | None) -> Format:
    if version == 2:
        return Version2(codes, compression)
    return Version1Snappy(codes) if compression == "snappy" else Version1(codes, compression)


def detect(path: str, version: int, codes: tuple[int, ...]) -> Format:
    """The format of an existing file. Its compression is recorded nowhere, so this tries each on the first frame."""
    if version == 2:
        for compression in (None, "gzip", "zlib", "snappy"):
            candidate = Version2(codes, compression)
            with suppress(CorruptDataError):
                if header := streams.open_stream(path, compression, 1 << 12).read(candidate.header_bytes):
                    _length(header, candidate.header_bytes)
                return candidate
        raise CorruptDataError("it does not start with a record, whether plain or in gzip, zlib or snappy")
    stream = streams.open_stream(path, None, 1 << 12)
    start = stream.peek(9)
    if start.startswith(b"\x1f\x8b\x08") and start[8:9] != b"\n":  # a length can look like gzip, but a field follows it
        return Version1(codes, "gzip")
    plain = Version1(codes, None)
    if start:
        first = parse(messages.SnapshotRecord, _read_exactly(stream, _length(stream.read(8), 8))).tensor
        if first and not first[0].dtype:  # a TensorMetadata has no field where a Tensor has its dtype
            return Version1Snappy(codes)
    return plain
