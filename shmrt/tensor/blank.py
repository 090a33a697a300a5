"""A placeholder for an array that is still to be filled in."""

import math
from collections.abc import Iterable
from typing import Any

from shmrt.errors import InvalidTypeError
from shmrt.tensor import pytorch
from shmrt.tensor.dtypes import as_dtype, as_shape


class Blank:
    """A leaf that `flatten` treats as an array of `shape` and `dtype`, or as a PyTorch tensor if `tensor` is true.

    Among `flatten`'s arrays it appears as a `Blank` whose `shape` and `dtype` are those of the plain array to
    allocate. With `tensor=True`, `dtype` is plain from the start, and `torch_dtype` names the tensor's.
    """

    __slots__ = ("dtype", "nbytes", "shape", "torch_dtype")

    def __init__(self, shape: int | Iterable[int], dtype: Any, tensor: bool = False) -> None:
        self.torch_dtype = pytorch.dtype_name(dtype) if tensor else None
        dtype = as_dtype(dtype) if self.torch_dtype is None else pytorch.carrier(self.torch_dtype)
        if dtype.hasobject or not dtype.itemsize:
            raise InvalidTypeError("only arrays of fixed-width items can be filled in place; put strings as values.")
        self.shape = as_shape(shape, dtype.itemsize) + dtype.shape
        self.dtype = dtype.base
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        tensor = ", tensor=True" if self.torch_dtype else ""
        return f"Blank({self.shape}, {self.torch_dtype or str(self.dtype)!r}{tensor})"
