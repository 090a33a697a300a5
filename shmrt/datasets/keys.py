# cython: language_level=3
"""Keys, prefixes and names as LMDB stores them."""

import cython

from shmrt.errors import InvalidArgumentError, InvalidTypeError

Key = bytes | str | bytearray | memoryview


@cython.ccall
def as_bytes(key: object, what: str) -> bytes:
    if type(key) is bytes:
        return key
    if isinstance(key, (bytes, bytearray, memoryview)):
        return bytes(key)
    if not isinstance(key, str):
        raise InvalidTypeError(
            f"{what} must be bytes or str, not {type(key).__name__}. Spell it out first, as with str()."
        )
    try:
        return str.encode(key)
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what} cannot be encoded as UTF-8 ({error}). Pass bytes instead.") from None
