"""The start of every segment: what it is, checked before anything else in it is trusted.

    0    magic, layout version, the description's length and CRC-32     written before the segment has a name
    64   state and the builder's token                                  written by the builder, or by a remover
    128  tokens drawn so far
    192  the description, in msgpack
         the resource's body, from the next multiple of 4096

The magic, the version and the state keep their places in every layout, so any release can refuse or remove a segment.
"""

import os
import struct
import zlib
from typing import Any, NamedTuple

import msgpack

from shmrt.errors import CorruptDataError, InvalidArgumentError, ResourceMismatchError

MAGIC = b"\x89shmrt\r\n"
LAYOUT_VERSION = 1
STATE_AT, DRAWS_AT, DESCRIPTION_AT = 64, 128, 192
MAX_DESCRIPTION = 16 << 20

BUILDING, READY, GONE = 1, 2, 3

_PREFIX = struct.Struct("=8sIII")
_STATE = struct.Struct("=QQ")
_REMEDY = 'Remove it with `shmrt rm`, or create it again with if_exists="replace".'


class Header(NamedTuple):
    """What never changes about a resource."""

    kind: str
    container: str
    shared_name: str | None
    instance: str  # tells apart the resources that have borne one name
    temporary: bool
    body_size: int
    spec: dict[str, Any]

    @property
    def label(self) -> str:
        return label(self.kind, self.shared_name, self.container)


def label(kind: str, shared_name: str | None, container: str) -> str:
    """How messages refer to a resource."""
    if shared_name is None:
        return f"the private {kind}"
    return f"the {kind} {_quote(shared_name)}" + (f" in container {_quote(container)}" if container else "")


def _quote(text: str) -> str:
    return repr(text) if len(text) <= 80 else f"{text[:77]!r}..."


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)


def encode(header: Header) -> bytes:
    """The segment's first bytes, up to its body."""
    description = pack(header)
    if len(description) > MAX_DESCRIPTION:
        raise InvalidArgumentError(f"the name and settings of {header.label} exceed {MAX_DESCRIPTION:,} bytes.")
    prefix = _PREFIX.pack(MAGIC, LAYOUT_VERSION, len(description), zlib.crc32(description))
    return (prefix.ljust(DESCRIPTION_AT, b"\0") + description).ljust(_body_offset(len(description)), b"\0")


def read(fd: int, what: str) -> tuple[Header, int]:
    """The segment's header and the offset of its body. `what` names the segment in errors."""
    magic, version, length, checksum = _PREFIX.unpack(os.pread(fd, _PREFIX.size, 0).ljust(_PREFIX.size, b"\0"))
    if magic != MAGIC:
        raise damaged(what, "it does not start like a shmrt segment")
    if version != LAYOUT_VERSION:
        raise ResourceMismatchError(
            f"{what} has layout version {version}, and this release of shmrt uses {LAYOUT_VERSION}. {_REMEDY}"
        )
    description = os.pread(fd, min(length, MAX_DESCRIPTION), DESCRIPTION_AT)
    if not description or zlib.crc32(description) != checksum or read_state(fd)[0] not in (BUILDING, READY, GONE):
        raise damaged(what, "its header fails its checks")
    header, body_offset = Header(*unpack(description)), _body_offset(length)
    if os.fstat(fd).st_size < body_offset + header.body_size:
        raise damaged(what, "it is shorter than its header says")
    return header, body_offset


def damaged(what: str, cause: str) -> CorruptDataError:
    return CorruptDataError(f"{what} is damaged: {cause}. {_REMEDY}")


def read_state(fd: int) -> tuple[int, int]:
    """The segment's state and its builder's token."""
    return _STATE.unpack(os.pread(fd, _STATE.size, STATE_AT).ljust(_STATE.size, b"\0"))


def is_gone(fd: int) -> bool:
    return read_state(fd)[0] == GONE


def write_state(fd: int, state: int, builder: int | None = None) -> None:
    os.pwrite(fd, struct.pack("=Q", state) if builder is None else _STATE.pack(state, builder), STATE_AT)


def mark_gone(fd: int) -> None:
    """Make every handle of the segment raise from now on."""
    write_state(fd, GONE)


def _body_offset(description_length: int) -> int:
    return (DESCRIPTION_AT + description_length + 4095) & -4096
