"""Notices that a dataset was edited since the workers took their copies, in bounded time."""

import dis
import zlib
from collections import deque
from contextlib import suppress
from functools import lru_cache, partial
from itertools import compress, islice
from operator import is_not
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shmrt.memory.resource import Resource
from shmrt.tensor.pytorch import is_tensor

_MOST_OBJECTS = 2000  # looked into, the nearest to the dataset first
_MOST_ITEMS = 1 << 21  # compared in one list or dict, or in an array of int64
_SAMPLED_ITEMS = 4096  # of a larger array
_OPENED_ITEMS = 32  # of those, looked into in turn
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__")
_VALUES = (int, float, str, bytes, bool, type(None))


class Likeness:
    """What can be reached from `roots`. Two are equal if nothing that they looked at was replaced or edited."""

    def __init__(self, *roots: Any) -> None:
        self._parts: list[Any] = []  # these keep the objects alive, so that no new one can take over an identity
        waiting, seen = deque(roots), set[int]()
        while waiting and len(seen) < _MOST_OBJECTS:
            value = waiting.popleft()
            if type(value) not in _VALUES and id(value) not in seen:
                seen.add(id(value))
                parts = _parts_of(value)
                self._parts += parts
                waiting += parts[:_OPENED_ITEMS] if isinstance(value, list | tuple | dict) else parts

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Likeness) or len(self._parts) != len(other._parts):
            return False
        replaced = compress(zip(self._parts, other._parts, strict=True), map(is_not, self._parts, other._parts))
        return all(type(mine) is type(theirs) and type(mine) in _VALUES and mine == theirs for mine, theirs in replaced)

    def __reduce__(self) -> tuple[Any, ...]:
        return Likeness, ()


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        sequence: Any = list if isinstance(value, list) else tuple  # a subclass's own methods may read samples
        length = sequence.__len__(value)
        return [length, *sequence.__getitem__(value, slice(None, None, length // _MOST_ITEMS + 1))]
    if isinstance(value, dict):
        return [dict.__len__(value), *islice(dict.values(value), _MOST_ITEMS)]
    if isinstance(value, np.ndarray):
        owner = value.base if isinstance(value.base, np.ndarray) else value
        if not owner.flags.owndata or value.dtype.kind == "T":  # mapped memory, which the workers see as it is
            return []
        sample = value if value.nbytes <= 8 * _MOST_ITEMS else value.flat[:: value.size // _SAMPLED_ITEMS | 1]
        return [zlib.crc32(sample.tobytes())]
    if is_tensor(value):
        return [] if value.is_inference() else [value._version]
    if isinstance(value, FunctionType):
        parts = [value.__globals__.get(name) for name in _globals_of(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
        return parts
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, type | ModuleType | Resource) or not type(value).__dictoffset__:
        return []
    methods = (getattr(type(value), name, None) for name in _ENTRY_POINTS)
    return [*vars(value).values(), *(method for method in methods if isinstance(method, FunctionType))]


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
