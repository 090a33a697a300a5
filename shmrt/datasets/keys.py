"""Keys, prefixes and names as LMDB stores them."""

from shmrt.errors import InvalidArgumentError, InvalidTypeError

Key = bytes | str | bytearray | memoryview


def as_bytes(key: object, what: str) -> bytes:
    if isinstance(key, (bytes, bytearray, memoryview)):
        return bytes(key)
    if not isinstance(key, str):
        raise InvalidTypeError(f"{what} must be bytes or str, not {type(key).__name__}.")
    try:
        return key.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what} cannot be encoded as UTF-8 ({error}). Pass bytes instead.") from None
