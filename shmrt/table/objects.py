"""Values of dtype `object` as msgpack, such that what comes out equals what went in. Nothing is ever unpickled."""

from typing import Any

import msgpack
import numpy as np

from shmrt.errors import InvalidTypeError

_TUPLE = msgpack.ExtType(127, b"tuple")  # heads the array that stands for a tuple
_BASES: tuple[Any, ...] = (dict, list, bytes, float, int)  # a subclass is stored as its base
_PACKED_TUPLE = msgpack.packb(_TUPLE)


def encode_all(values: list[Any]) -> list[bytes]:
    packer = msgpack.Packer(default=_plain, strict_types=True, unicode_errors="surrogatepass", buf_size=256)
    try:
        return list(map(packer.pack, values))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidTypeError(
            f"a value cannot be stored: {error}. Objects are None, bool, 64-bit integers, float, str, bytes, and "
            "lists, tuples and dicts of them, up to 500 deep. Encode anything else as bytes."
        ) from None


def decode(data: bytes) -> Any:
    hook = _restore_tuple if data.find(_PACKED_TUPLE) >= 0 else None
    return msgpack.unpackb(data, list_hook=hook, strict_map_key=False, unicode_errors="surrogatepass")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_TUPLE, *value]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)
    for base in _BASES:
        if isinstance(value, base) and type(value) is not base:
            return base(value)
    raise TypeError("an integer is too large" if type(value) is int else f"it holds a {type(value).__name__}")


def _restore_tuple(items: list[Any]) -> Any:
    return tuple(items[1:]) if items and type(items[0]) is msgpack.ExtType and items[0] == _TUPLE else items
