"""One component of an element as a `Tensor` message: a dense, string, sparse or ragged tensor."""

import io
import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from shmrt.errors import CorruptDataError, InvalidTypeError
from shmrt.snapshot.protos import messages
from shmrt.tensor.dtypes import BYTES, Array, DType, Shape, as_dtype
from shmrt.tensor.protos import parse, write_shape
from shmrt.tensor.ragged import RaggedTensor
from shmrt.tensor.sparse import SparseTensor

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit

STRING, VARIANT = 7, 21

# For each of TensorFlow's dtype codes: the dtype, the field that lists its values, and the dtype of that field's items.
_FIXED_WIDTH = {
    1: ("float32", "float_val", "f4"),
    2: ("float64", "double_val", "f8"),
    3: ("int32", "int_val", "i4"),
    4: ("uint8", "int_val", "u1"),
    5: ("int16", "int_val", "i2"),
    6: ("int8", "int_val", "i1"),
    8: ("complex64", "scomplex_val", "f4"),
    9: ("int64", "int64_val", "i8"),
    10: ("bool", "bool_val", "?"),
    14: ("bfloat16", "half_val", "u2"),
    17: ("uint16", "int_val", "u2"),
    18: ("complex128", "dcomplex_val", "f8"),
    19: ("float16", "half_val", "u2"),
    22: ("uint32", "uint32_val", "u4"),
    23: ("uint64", "uint64_val", "u8"),
    24: ("float8_e5m2", "float8_val", "u1"),
    25: ("float8_e4m3fn", "float8_val", "u1"),
}
_CODES = {name: code for code, (name, _, _) in _FIXED_WIDTH.items()}
_FIXED_WIDTH |= {quantized: _FIXED_WIDTH[plain] for quantized, plain in {11: 6, 12: 4, 13: 3, 15: 5, 16: 17}.items()}

_SPARSE_PART, _RAGGED, _OPTIONAL = "tensorflow::Tensor", "RaggedTensorVariant", "tensorflow::data::Optional"

REMEMBERED = 4096
# By dtype number and size of message, the last dense tensor that was parsed: its `_head`, shape and dtype.
_seen: dict[tuple[int, int], tuple[bytes, Shape, DType]] = {}


@cache
def dtype_of(code: int) -> DType:
    if code == STRING:
        return BYTES
    if code not in _FIXED_WIDTH:
        raise CorruptDataError(f"TensorFlow's dtype number {code} is not supported")
    return as_dtype(_FIXED_WIDTH[code][0])


@cache
def code_of(dtype: DType) -> int:
    if dtype.kind in "OSUT":
        return STRING
    if dtype.name not in _CODES:
        raise InvalidTypeError(f"TensorFlow has no dtype for {dtype}")
    return _CODES[dtype.name]


def shape_of(message: Any) -> Shape:
    shape = tuple([dim.size for dim in message.dim])
    if message.unknown_rank or (shape and min(shape) < 0):
        raise CorruptDataError("a stored tensor has no definite shape")
    return shape


def load(message: bytes, code: int) -> Any:
    """`decode` for a serialised tensor. Most differ from an earlier one only in their content, and need no parsing."""
    seen = _seen.get((code, len(message)))
    if seen and message.startswith(seen[0]):
        head, shape, dtype = seen
        array = np.ndarray(shape, dtype, message, len(head))
        return array.copy() if shape else array[()]
    value = decode(parse(messages.Tensor, message), code)
    if code in _FIXED_WIDTH and len(head := _head(code, value.shape, value.nbytes)) + value.nbytes == len(message):
        if len(_seen) >= REMEMBERED:
            _seen.clear()
        _seen[code, len(message)] = head, value.shape, value.dtype
    return value


@lru_cache(REMEMBERED)
def _head(code: int, shape: Shape, size: int) -> bytes:
    """What comes before the `size` bytes of content in a serialised tensor. It ends in that size, as a varint."""
    tensor = messages.Tensor(dtype=code, tensor_content=bytes(min(size, 1)))
    write_shape(tensor.tensor_shape, shape)
    return tensor.SerializeToString()[:-2] + _varints([size]) if size else tensor.SerializeToString()


def decode(tensor: Any, code: int) -> Any:
    """The value of `tensor`, which must have the dtype `code`. A scalar is a NumPy scalar or `bytes`."""
    if tensor.dtype != code:
        raise CorruptDataError(f"a tensor has dtype number {tensor.dtype}, where the metadata promises {code}")
    if code == VARIANT:
        return _decode_variants(tensor)
    array = _decode_dense(tensor)
    return array if array.ndim else array[()]


def decode_content(content: bytes | memoryview, code: int, shape: Shape) -> Array:
    """A new array from its row-major bytes."""
    dtype = dtype_of(code)
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise CorruptDataError(f"a tensor of {dtype} with shape {shape} has {len(content):,} bytes")
    return np.ndarray(shape, dtype, content).copy()


def _decode_dense(tensor: Any) -> Array:
    code, shape, content = tensor.dtype, shape_of(tensor.tensor_shape), tensor.tensor_content
    if code == STRING:
        strings = _split(content, math.prod(shape)) if content else tensor.string_val
        return _filled(np.fromiter(strings, BYTES, len(strings)), shape, b"")
    if content:
        return decode_content(content, code, shape)
    dtype, (_, field, listed) = dtype_of(code), _FIXED_WIDTH[code]
    values = getattr(tensor, field)
    return _filled(np.fromiter(values, listed, len(values)).view(dtype), shape, 0)


def _filled(values: Array, shape: Shape, zero: object) -> Array:
    """A list that is shorter than its shape repeats its last value; an empty one means zeros."""
    count = math.prod(shape)
    if len(values) == count:
        return values.reshape(shape)
    if len(values) > count or count * values.itemsize > MAX_MESSAGE_BYTES:
        raise CorruptDataError(f"a tensor with shape {shape} lists {len(values):,} values")
    array = np.empty(count, values.dtype)
    array[: len(values)], array[len(values) :] = values, values[-1:] if len(values) else zero
    return array.reshape(shape)


def _split(content: bytes, count: int) -> list[bytes]:
    """The `count` items of a content that has all their lengths as varints, and then all their bytes."""
    lengths: Any = content[:count]
    start = count
    if not lengths.isascii():
        last_bytes = np.flatnonzero(np.frombuffer(content[: 10 * count], np.uint8) < 128)
        start = int(last_bytes[count - 1]) + 1 if count <= len(last_bytes) else 0
        lengths = parse(messages.Varints, messages.Blob(data=content[:start]).SerializeToString()).values
    if len(lengths) != count or start + sum(lengths) != len(content):
        raise CorruptDataError(f"the lengths of {count:,} strings do not add up to their {len(content):,} bytes")
    stream = io.BytesIO(content)
    stream.seek(start)
    return list(map(stream.read, lengths))


def _joined(items: list[bytes]) -> bytes:
    return b"".join([_varints(list(map(len, items))), *items])


def _varints(numbers: list[int]) -> bytes:
    return messages.Blob.FromString(messages.Varints(values=numbers).SerializeToString()).data


def _decode_variants(tensor: Any) -> Any:
    shape, content = shape_of(tensor.tensor_shape), tensor.tensor_content
    count = math.prod(shape)
    items = [parse(messages.Variant, item) for item in _split(content, count)] if content else list(tensor.variant_val)
    kinds = {item.type_name for item in items}
    if len(items) == count:
        if kinds == {_SPARSE_PART} and shape[-1:] == (3,) and all(len(item.tensors) == 1 for item in items):
            return _decode_sparse([_decode_dense(item.tensors[0]) for item in items], shape[:-1])
        if kinds == {_RAGGED} and all(item.tensors for item in items):
            return _decode_ragged(items, shape)
        if kinds == {_OPTIONAL} and not shape:
            present = items[0].metadata != b"\0"
            return tuple(decode(part, part.dtype) for part in items[0].tensors) if present else None
    raise CorruptDataError(f"a variant tensor with shape {shape} holds {sorted(kinds)}, which cannot be read back")


def _decode_sparse(parts: list[Array], batch: Shape) -> SparseTensor:
    """A batch is stored as one triple of parts for each row."""
    if not batch:
        return SparseTensor(*parts, reorder=True)
    indices, values, shapes = parts[0::3], parts[1::3], parts[2::3]
    rows = np.repeat(np.arange(len(values)), [len(row) for row in indices])
    cells = np.column_stack([*np.unravel_index(rows, batch), np.concatenate(indices)])
    return SparseTensor(cells, np.concatenate(values), [*batch, *np.max(shapes, axis=0)], reorder=True)


def _decode_ragged(items: list[Any], batch: Shape) -> Any:
    """A batch is stored as one item for each row."""
    rows = []
    for item in items:
        *nested_splits, flat_values = map(_decode_dense, item.tensors)
        row: Any = flat_values
        for splits in reversed(nested_splits):
            row = RaggedTensor(row, splits)
        rows.append(row)
    for size in reversed(batch):
        rows = [RaggedTensor.from_rows(rows[start : start + size]) for start in range(0, len(rows), size)]
    return rows[0]


def dump(value: Array | SparseTensor | RaggedTensor) -> bytes:
    """The serialised tensor."""
    if isinstance(value, np.ndarray):
        code, shape = code_of(value.dtype), value.shape
        content = _joined(_as_bytes(value)) if code == STRING else content_of(value)
    elif isinstance(value, SparseTensor):
        parts = (value.indices, value.values, value.dense_shape)
        code, shape, content = VARIANT, (3,), _joined([_variant(_SPARSE_PART, [part]) for part in parts])
    else:
        nested_splits = [splits.astype(splits_dtype(value), copy=False) for splits in value.nested_row_splits]
        code, shape, content = VARIANT, (), _joined([_variant(_RAGGED, [*nested_splits, value.flat_values])])
    if len(content) > MAX_MESSAGE_BYTES - 1024:
        raise InvalidTypeError(f"a tensor of {len(content):,} bytes is over the format's limit of 2 GiB")
    return _head(code, shape, len(content)) + content


def content_of(array: Array) -> bytes:
    return (array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())).tobytes()


def splits_dtype(ragged: RaggedTensor) -> DType:
    """TensorFlow wants one dtype for the splits of all dimensions."""
    return np.result_type(*ragged.nested_row_splits)


def _variant(type_name: str, arrays: list[Array]) -> bytes:
    variant = messages.Variant(type_name=type_name)
    for array in arrays:
        variant.tensors.add().MergeFromString(dump(array))
    return variant.SerializeToString()


def _as_bytes(strings: Array) -> list[bytes]:
    try:
        items = [item.encode() if isinstance(item, str) else item for item in strings.ravel().tolist()]
    except UnicodeEncodeError as error:
        raise InvalidTypeError(f"a string is not valid Unicode: {error}") from error
    for item in items:
        if not isinstance(item, bytes):
            raise InvalidTypeError(f"a {type(item).__name__} is not a number or string that TensorFlow can hold")
    return items
