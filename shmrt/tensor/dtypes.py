"""The one place where users' spellings of dtypes and shapes are understood."""

import operator
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.extras import require

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]
Shape = tuple[int, ...]

# Items of any length are Python objects: NumPy's own text dtypes strip trailing NULs or refuse lone surrogates.
# These two compare equal to `object`; `item_type` tells them apart.
STRING: DType = np.dtype(object, metadata={"shmrt.item": str})
BYTES: DType = np.dtype(object, metadata={"shmrt.item": bytes})

MAX_RANK = 32
MAX_BYTES = 2**62

_ML_DTYPES = ("bfloat16", "float8_", "float6_", "float4_", "int4", "uint4", "int2", "uint2")


def as_dtype(spec: Any) -> DType:
    """The NumPy dtype that `spec` means. This is also the inverse of `spell_dtype`.

    Besides whatever `np.dtype` takes: "bfloat16" and the other names of ml-dtypes, PyTorch's dtypes,
    "string" or `str` (giving `STRING`) and `bytes` (giving `BYTES`).
    """
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str):
        if spec == "string":
            return STRING
        if spec.startswith(_ML_DTYPES):
            require("ml_dtypes", extra="snapshot")  # registers its names with NumPy
    try:
        if spec is None:
            raise TypeError("None is not a dtype")
        if isinstance(spec, dict) and "formats" in spec:
            spec = {**spec, "formats": [as_dtype(field) for field in spec["formats"]]}
        elif isinstance(spec, dict) and "subarray" in spec:
            spec = (as_dtype(spec["subarray"]), tuple(spec["shape"]))
        dtype: DType = np.dtype(spec)
    except (TypeError, ValueError, KeyError, SyntaxError) as error:
        raise InvalidTypeError(
            f"{spec!r} is not a dtype: use a NumPy or PyTorch dtype, or a name such as 'float32' or 'string'."
        ) from error
    if dtype.kind in "US" and dtype.itemsize == 0:
        return STRING if dtype.kind == "U" else BYTES
    return dtype


def item_type(dtype: DType) -> type[str] | type[bytes] | None:
    """`str` for `STRING`, `bytes` for `BYTES`, and None for any other dtype."""
    return dtype.metadata.get("shmrt.item") if dtype.metadata else None


def kind_of(dtype: DType) -> str:
    """`dtype.kind`, with the types of ml-dtypes counted among the integers and floats."""
    if dtype.type.__module__ == "ml_dtypes":
        return "i" if "int" in dtype.name else "f"
    return dtype.kind


def changed_by_cast(array: Array, result: Array) -> Array:
    """Where `result`, a cast of `array`, does not equal it exactly."""
    with np.errstate(all="ignore"):
        lost = (result.real != array) | (result.real.astype(array.dtype) != array)  # `!=` alone goes through float64
        for floats, integers in ((array, result), (result, array)):  # ARM's casts saturate, so 2.0 ** 63 gets past both
            if floats.dtype.kind in "fc" and integers.dtype.kind in "iu":
                lost |= floats.real >= np.float64(np.iinfo(integers.dtype).max + 1)
    return lost


def is_plain(dtype: DType) -> bool:
    """Whether `dtype` is one of NumPy's own bool, integer, float or complex types, in native byte order."""
    return dtype.num <= 23 and dtype.kind in "biufc" and dtype.isnative


def spell_dtype(dtype: DType) -> Any:
    """A spelling of `dtype` that msgpack keeps unchanged and `as_dtype` reads back: a readable name, if it has one."""
    if dtype.names is not None and dtype.fields is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [spell_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.subdtype is not None:
        return {"subarray": spell_dtype(dtype.base), "shape": list(dtype.shape)}
    if dtype.kind == "O":
        return {str: "string", bytes: "bytes", None: "object"}[item_type(dtype)]
    if dtype.kind == "T" and dtype == np.dtype("T"):
        return "T"
    if is_plain(dtype) or (dtype.type.__module__ == "ml_dtypes" and dtype.isnative):
        return dtype.type.__name__.removesuffix("_") if dtype.char not in "qQ" else dtype.name
    if dtype.num <= 23:
        return dtype.str
    raise InvalidTypeError(f"the dtype {dtype} has no spelling that another process is sure to understand.")


def as_shape(spec: Any, itemsize: int = 1) -> Shape:
    """`spec` as a tuple of sizes that an array with items of `itemsize` bytes can have."""
    try:
        shape = tuple(map(operator.index, spec)) if np.iterable(spec) else (operator.index(spec),)
    except TypeError:
        raise InvalidTypeError(f"a shape is a sequence of integers, not {spec!r}.") from None
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"a shape has at most {MAX_RANK} dimensions, not {len(shape)}.")
    extent = itemsize or 1
    for size in shape:
        if size < 0:
            raise InvalidArgumentError(f"the shape {shape} has a negative size.")
        extent *= size or 1
    if extent > MAX_BYTES:
        raise InvalidArgumentError(f"the shape {shape} is too large for any memory.")
    return shape
