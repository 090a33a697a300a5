"""Turns stored bytes into samples. Only the decoder named "pickle" runs code from a file, and it is never guessed."""

import contextlib
import io
import json
import math
import pickle
import re
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from shmrt.errors import CorruptDataError, ShmrtError
from shmrt.extras import require

MAX_INFLATED = 1 << 30
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
IMAGE_START = (
    rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0..\0\0[\x0c\x28\x6c\x7c]\0\0\0"
    rb"|II\*\0\x08\0\0\0|MM\0\*\0\0\0\x08"
)
VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"
# Channels, height and width and then the pixels or the label; or an image file with the sizes left out.
DATUM_START = rb"\x08%b\x10%b\x18%b[\x22\x28\x32\x35]|(?:\x08%b)?\x22%b(?:%b)" % (*[VARINT] * 5, IMAGE_START)


def decode_text(value: bytes) -> str:
    return value.decode().removeprefix("\ufeff")


def decode_json(value: bytes) -> Any:
    text = decode_text(value)
    return _json_with_arrays(text) if "__ndarray__" in text else _plain_json(text)


def _json_array(members: dict[str, Any]) -> Any:
    """ASE's convention: shape, dtype and flat values, with complex numbers as pairs."""
    if "__ndarray__" not in members:
        return members
    shape, name, values = members["__ndarray__"]
    dtype = np.dtype(name)
    return np.array(values, np.empty(0, dtype).real.dtype).view(dtype).reshape(shape)


_plain_json = json.JSONDecoder().decode
_json_with_arrays = json.JSONDecoder(object_hook=_json_array).decode


def decode_msgpack(value: bytes) -> Any:
    hook = _msgpack_array if value.find(b"data") >= 0 else None
    try:
        return msgpack.unpackb(value, strict_map_key=False, object_hook=hook)
    except UnicodeDecodeError:  # before 2013 the format had one type for text and bytes
        return _restore_bytes(
            msgpack.unpackb(value, strict_map_key=False, object_hook=hook, unicode_errors="surrogateescape")
        )


def _restore_bytes(item: Any) -> Any:
    if isinstance(item, list):
        return [_restore_bytes(member) for member in item]
    if isinstance(item, dict):
        return {_restore_bytes(key): _restore_bytes(member) for key, member in item.items()}
    return _stored_bytes(item) if isinstance(item, str) and re.search("[\udc80-\udcff]", item) else item


def _stored_bytes(item: str | bytes) -> bytes:
    return item.encode(errors="surrogateescape") if isinstance(item, str) else item


def _msgpack_array(members: dict[Any, Any]) -> Any:
    """The conventions of msgpack-numpy (nd, type, kind, shape, data) and of dpdata (type, shape, data)."""
    if len(members) > 5 or not ("data" in members or b"data" in members):
        return members
    fields = {_stored_bytes(key): member for key, member in members.items()}
    if fields.keys() == {b"complex", b"data"} and fields[b"complex"] is True:
        return complex(_stored_bytes(fields[b"data"]).decode())
    if isinstance(fields.get(b"nd"), bool) and b"type" in fields:
        if fields.get(b"kind") in (b"O", "O"):
            raise ValueError("it holds a pickled array of objects, which only a decode= function of your own may load")
        return _array_from(fields)
    if fields.keys() - {b"kind", b"nd"} == {b"type", b"shape", b"data"} and isinstance(fields[b"data"], bytes):
        with contextlib.suppress(TypeError, ValueError):  # an ordinary map may have these keys too
            return _array_from(fields)
    return members


def _array_from(fields: dict[bytes, Any]) -> Any:
    array = np.frombuffer(bytearray(_stored_bytes(fields[b"data"])), _dtype_from(fields[b"type"]))
    return array.reshape(fields[b"shape"]) if b"shape" in fields else array[0]


def _dtype_from(description: Any) -> np.dtype[Any]:
    if isinstance(description, list):
        return np.dtype([(name, _dtype_from(kind), *map(tuple, shape)) for name, kind, *shape in description])
    return np.dtype(description)


def decode_npy(value: bytes) -> NDArray[Any]:
    if not value.startswith(b"\x93NUMPY\x01"):  # later versions are for very long or non-Latin headers
        return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
    start = 10 + int.from_bytes(value[8:10], "little")
    shape, fortran, dtype = _npy_header(value[8:start])
    return np.frombuffer(value, dtype, math.prod(shape), start).copy().reshape(shape, order="F" if fortran else "C")


@lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> Any:
    """Parsing a header takes far longer than copying a small array, and most datasets have only a few."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def decode_zlib(value: bytes) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip too
    inflated = inflater.decompress(value, MAX_INFLATED)
    if not inflater.eof or inflater.unused_data:
        raise ValueError(f"it is not one whole stream of at most {MAX_INFLATED:,} bytes")
    return inflated


def decode_image(value: bytes) -> NDArray[np.uint8]:
    """Height x width x 3, RGB."""
    image = require("PIL.Image", extra="images").open(io.BytesIO(value), formats=IMAGE_FORMATS)
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        return (np.asarray(image) >> 8).astype(np.uint8)[..., None].repeat(3, axis=2)
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def decode_datum(value: bytes) -> tuple[NDArray[Any], int]:
    """Caffe's sample: channels x height x width as stored, or an image file's pixels; and the label."""
    datum = _datum_class().FromString(value)
    if datum.encoded:
        return decode_image(datum.data), datum.label
    pixels = datum.data
    flat = np.frombuffer(bytearray(pixels), np.uint8) if pixels else np.array(datum.float_data, np.float32)
    return flat.reshape(datum.channels, datum.height, datum.width), datum.label


@cache
def _datum_class() -> Any:
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", extra="caffe")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    fields = {"channels": "INT32", "height": "INT32", "width": "INT32", "data": "BYTES", "label": "INT32"}
    fields |= {"float_data": "FLOAT", "encoded": "BOOL"}
    file = descriptors.FileDescriptorProto(name="datum.proto")
    message = file.message_type.add(name="Datum")
    for number, (name, kind) in enumerate(fields.items(), start=1):
        label = "LABEL_REPEATED" if name == "float_data" else "LABEL_OPTIONAL"
        message.field.add(name=name, number=number, type=f"TYPE_{kind}", label=label)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


DECODERS: dict[str, Callable[[bytes], Any]] = {
    "raw": bytes,
    "text": decode_text,
    "json": decode_json,
    "msgpack": decode_msgpack,
    "npy": decode_npy,
    "zlib": decode_zlib,
    "image": decode_image,
    "datum": decode_datum,
    "pickle": pickle.loads,
}


def explain(error: Exception, step: object, record: str) -> Exception:
    """What to raise for a decoder's `error`. That of a caller's own function keeps its type."""
    if isinstance(error, StopIteration):  # a loop over the samples would take it for their end
        explained: Exception = RuntimeError(f"the decode function raised StopIteration for {record}.")
    elif isinstance(step, str) and not isinstance(error, ShmrtError | ImportError | MemoryError):
        explained = CorruptDataError(f"cannot decode {record} as {step}: {error}. Check decode= and layout=.")
    else:
        error.add_note(f"while decoding {record}")
        return error
    explained.__cause__ = error
    return explained


# How each format that can be told from its bytes begins, and whether it must also decode without error to count.
SIGNATURES = (
    ("image", IMAGE_START, False),
    ("npy", rb"\x93NUMPY", False),
    ("datum", DATUM_START, False),
    ("pickle", rb"\x80[\x02-\x05].*\.\Z", False),
    ("zlib", rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b\x08", True),
    ("json", rb"(?:\xef\xbb\xbf)?\s*[{[]", True),
    ("msgpack", rb"[\x81-\x8f\x91-\x9f\xdc-\xdf]", True),
)


def recognise(value: bytes, *, inflate: bool = True) -> tuple[str, ...]:
    """The decoders that `value` asks for, in order. Nothing is unpickled."""
    for name, start, must_decode in SIGNATURES:
        if re.match(start, value, re.DOTALL) and (inflate or name != "zlib"):
            try:
                if name == "zlib":
                    inner = recognise(decode_zlib(value), inflate=False)
                    return (name,) if inner == ("raw",) else (name, *inner)
                if name == "msgpack":  # what its arrays hold is for the decoder to report
                    msgpack.unpackb(value, strict_map_key=False, raw=True)
                elif must_decode:
                    _plain_json(decode_text(value))
            except (ValueError, TypeError, RecursionError, zlib.error):
                continue
            return (name,)
    return ("raw",)
