# mypy: disable-error-code="arg-type"
"""What a dataset and its functions can reach: to tell that workers hold them as they are, and to find generators."""

import dis
import gc
import os
import random
import sys
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shmrt.tensor import pytorch

# Work is counted in references. Beyond a budget, comparing would take longer than starting workers.
_FORK_BUDGET, _SPAWN_BUDGET = 2**16, 2**21
_OBJECT_COST = 16
_BYTES_PER_REFERENCE = 128
_MOST_SEARCHED = 10_000  # objects, the nearest first
_LONGEST_SEARCHED = 1000  # a longer container holds samples

_SCALARS = frozenset([int, float, complex, str, bytes, bool, type(None)])
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "shmrt"}  # whose code and classes count as constant
_UNTRACEABLE = ("globals", "eval", "exec", "__import__", "importlib", "import_module", "sys")
# Modules whose objects are shared between processes, or never change.
_SHARED = (
    "multiprocessing.",
    *(f"shmrt.{name}" for name in ("datasets", "memory", "snapshot", "staging", "table", "tensor.shared_")),
)
# Compiled types with no state but the references that they show to the garbage collector.
_TRANSPARENT = frozenset(
    """object type module code function method builtin_function_or_method cell property staticmethod classmethod partial
    _lru_cache_wrapper list tuple dict set frozenset deque defaultdict OrderedDict SimpleNamespace mappingproxy slice
    range ellipsis int float str bytes Pattern Struct date datetime timedelta itemgetter attrgetter _tuplegetter
    member_descriptor getset_descriptor method_descriptor wrapper_descriptor ufunc _ArrayFunctionDispatcher dtype
    device Size""".split()  # noqa: SIM905
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Likeness:
    """All that workers started now would know of `roots`. Unless they are `forked`, that is without code's variables.

    It errs only one way: if there is too much to compare, or anything that it cannot see into, it matches nothing.
    """

    def __init__(self, roots: Any, forked: bool) -> None:
        self._forked, self._budget = forked, _FORK_BUDGET if forked else _SPAWN_BUDGET
        self._parts: list[Any] | None = []  # these keep the objects alive, so that no new one takes over an identity
        try:
            waiting, seen = [roots], set[int]()
            while waiting:
                if type(value := waiting.pop()) not in _SCALARS and id(value) not in seen:
                    seen.add(id(value))
                    parts = self._open(value)
                    self._spend(_OBJECT_COST + len(parts))
                    self._parts += len(parts), *parts
                    waiting += parts
            self._parts += _settings()
        except Exception:
            self._parts = None

    @property
    def is_complete(self) -> bool:
        return self._parts is not None

    def matches(self, other: "Likeness | None") -> bool:
        if other is None or self._parts is None or other._parts is None or len(self._parts) != len(other._parts):
            return False
        return all(
            mine is theirs or (type(mine) is type(theirs) and type(mine) in (int, str, bytes) and mine == theirs)
            for mine, theirs in zip(self._parts, other._parts, strict=True)
        )

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise OverflowError

    def _open(self, value: Any) -> list[Any]:
        kind = type(value)
        if _is_shared(kind) or _is_generator(kind) or issubclass(kind, np.number | np.bool_ | np.dtype):
            return []  # a generator is seeded anew for each batch
        if issubclass(kind, np.ndarray):
            return [*self._contents(value), *gc.get_referents(value)]
        if pytorch.is_tensor(value):
            return [] if value.is_shared() and value.is_cpu else self._contents(value.detach().numpy())
        if _compiled_base(kind).__name__ not in _TRANSPARENT or _length(value) > self._budget:
            raise TypeError
        if kind is FunctionType and self._forked and not _is_library(value) and _names(value.__code__)[1]:
            raise TypeError
        return _references(value, self._forked)

    def _contents(self, array: Any) -> list[Any]:
        owner = array
        while isinstance(owner, np.ndarray | memoryview) and not isinstance(owner, np.memmap):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        layout = f"{array.shape}{array.dtype}"
        if self._forked and (_is_shared(type(owner)) or getattr(owner, "mode", None) in ("r", "r+", "w+")):
            return [layout]
        self._spend(array.size if array.dtype.hasobject else array.nbytes // _BYTES_PER_REFERENCE)
        return [layout, *array.flat] if array.dtype.hasobject else [layout, hash(np.asarray(array).tobytes())]


def generators_in(roots: Any) -> list[Any]:
    """The random generators that `roots` keep for themselves, in the same order in every process."""
    found, waiting, seen = [], deque([roots]), set[int]()
    while waiting and len(seen) < _MOST_SEARCHED:
        if (kind := type(value := waiting.popleft())) not in _SCALARS and id(value) not in seen:
            seen.add(id(value))
            if _is_generator(kind):
                found.append(value)
            elif not (issubclass(kind, ModuleType) or _is_shared(kind) or _length(value) > _LONGEST_SEARCHED):
                waiting += _references(value, True) if _compiled_base(kind).__name__ in _TRANSPARENT else ()
    return found


def _references(value: Any, with_code: bool) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        names = _names(value.__code__)[0] if with_code and not _is_library(value) else ()
        held = value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return [*held, *map(value.__globals__.get, names)]
    if issubclass(kind, type | ModuleType):
        if not with_code or _is_library(value):
            return []
        members = [x for name, x in vars(value).copy().items() if callable(x) or not name.startswith(("__", "_abc_"))]
        return [*members, *(value.__bases__ if issubclass(kind, type) else ())]
    if _is_lmdb_view(kind):
        return [*value.__getstate__().values()]  # without what it caches on first use
    if kind.__dictoffset__ and _compiled_base(kind) is object:
        object.__getattribute__(value, "__dict__")  # made on demand, which would later look like a change
    keys = dict.keys(value) if issubclass(kind, dict) else ()  # the collector is not shown those that are text
    return [*gc.get_referents(value), *(value if kind.__name__ == "OrderedDict" else keys)]


def _settings() -> list[str]:
    torch = sys.modules.get("torch")
    return [os.getcwd(), repr(os.environ), str(torch and torch.get_default_dtype())]


def _length(value: Any) -> int:
    """Of a container, without calling a subclass's own method."""
    return next((base.__len__(value) for base in _CONTAINERS if issubclass(type(value), base)), 0)


def _is_library(code: Any) -> bool:
    if type(code) is FunctionType:
        home = code.__globals__.get("__name__")
    else:
        home = code.__name__ if isinstance(code, ModuleType) else code.__module__
    return str(home).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _is_shared(kind: type) -> bool:
    return str(kind.__module__).startswith(_SHARED) and not _is_lmdb_view(kind)


@lru_cache(maxsize=1024)
def _is_lmdb_view(kind: type) -> bool:
    """Unlike what lies behind it, one can be refreshed, and holds decoders."""
    return str(kind.__module__).startswith("shmrt.datasets") and hasattr(kind, "__getitem__")


@lru_cache(maxsize=1024)
def _is_generator(kind: type) -> bool:
    torch = sys.modules.get("torch")
    kinds = random.Random, np.random.Generator, np.random.RandomState, *([torch.Generator] if torch else [])
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


@lru_cache(maxsize=1024)
def _compiled_base(kind: type) -> type:
    """The nearest of its classes that no `class` statement made."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], bool]:
    """The globals that `code` reads, and whether it has other ways to a module's variables."""
    steps = [(step.opname, step.argval) for step in _instructions(code)]
    names = list(dict.fromkeys(name for operation, name in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME")))
    imports = {name.partition(".")[0] for operation, name in steps if operation == "IMPORT_NAME"}
    return names, bool(imports - _LIBRARIES) or any(name in _UNTRACEABLE for name in names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
