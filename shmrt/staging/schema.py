"""What a staging map's values look like, and the checks that hold them to it."""

import operator
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.staging.moves import fits
from shmrt.staging.parcel import Parcel, pack
from shmrt.tensor import pytorch
from shmrt.tensor.blank import Blank
from shmrt.tensor.dtypes import MAX_RANK, DType, as_dtype, item_type, spell_dtype
from shmrt.tensor.mapper import TensorMapper

MAX_COMPONENTS = 64

PartialShape = tuple[int | None, ...] | None


def describe(dtypes: Any, shapes: Any, names: Any) -> dict[str, Any]:
    """Check the constructor's arguments, and spell them as the segment stores them."""
    if dtypes is None:
        if shapes is not None or names is not None:
            raise InvalidArgumentError(
                "shapes and names describe the components that dtypes declares: give dtypes too."
            )
        return {"dtypes": None, "shapes": None, "names": None}
    if isinstance(dtypes, int):
        raise InvalidTypeError(f"the first argument is dtypes. For a bounded map, pass capacity={dtypes}.")
    spelled = [spell_dtype(as_dtype(dtype)) for dtype in _listed(dtypes)]
    if not 1 <= len(spelled) <= MAX_COMPONENTS:
        raise InvalidArgumentError(f"dtypes declares 1 to {MAX_COMPONENTS} components. For more, leave it out.")
    if names is not None:
        names = _listed(names)
        if not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
            raise InvalidArgumentError(f"names must be distinct strings; got {names!r}.")
    if shapes is not None:
        shapes = [_partial_shape(shape) for shape in _listed(shapes)]
    for argument, given in (("shapes", shapes), ("names", names)):
        if given is not None and len(given) != len(spelled):
            raise InvalidArgumentError(f"there are {len(spelled)} dtypes but {len(given)} {argument}: give one each.")
    return {"dtypes": spelled, "shapes": shapes, "names": names}


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _partial_shape(shape: Any) -> PartialShape:
    """None, or -1 for one size, stands for unknown."""
    try:
        sizes = None if shape is None else tuple(None if size in (None, -1) else operator.index(size) for size in shape)
    except TypeError:
        raise InvalidTypeError(f"shapes holds one shape per component, such as [(None, 3)]; got {shape!r}.") from None
    if sizes and (len(sizes) > MAX_RANK or any(not 0 <= (size or 0) < 2**62 for size in sizes)):
        raise InvalidArgumentError(f"{sizes} is not a shape that an array can have.")
    return sizes


def blanks(shapes: Any, dtypes: Any) -> Any:
    """`reserve`'s arguments as a value: a dict of shapes gives a dict, a list of them a tuple, and one an array."""
    if isinstance(shapes, Mapping):
        if isinstance(dtypes, Mapping) and dtypes.keys() != shapes.keys():
            raise InvalidArgumentError(f"shapes has the keys {list(shapes)} but dtypes has {list(dtypes)}.")
        each = [dtypes[name] for name in shapes] if isinstance(dtypes, Mapping) else dtypes
        return dict(zip(shapes, _blank_tuple(list(shapes.values()), each), strict=True))
    if isinstance(shapes, list | tuple) and shapes and np.iterable(shapes[0]):
        return _blank_tuple(shapes, dtypes)
    return _blank_tuple([shapes], dtypes)[0]


def _blank_tuple(shapes: Sequence[Any], dtypes: Any) -> tuple[Blank, ...]:
    if dtypes is None:
        raise InvalidArgumentError("this map declares no dtypes, so reserve needs them.")
    each = dtypes if isinstance(dtypes, list | tuple) else [dtypes] * len(shapes)
    if len(each) != len(shapes):
        raise InvalidArgumentError(f"there are {len(shapes)} shapes but {len(each)} dtypes: give one each.")
    return tuple(map(Blank, shapes, each))


class FreeForm:
    """Any value, as a single component."""

    dtypes = shapes = names = declared = None

    def select(self, indices: Any) -> tuple[int, ...]:
        if indices is not None:
            raise InvalidArgumentError(
                "indices choose among declared components, and this map has no dtypes. A timeout goes in timeout=."
            )
        return (0,)

    def pack(self, value: Any, indices: Any) -> list[Parcel]:
        self.select(indices)
        return [pack(value)]

    def blanks(self, shapes: Any, dtypes: Any) -> Any:
        return blanks(shapes, dtypes)


class Declared:
    """A tuple of components, or with names a dict of them, each of one dtype and perhaps one shape."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.dtypes: tuple[DType, ...] = tuple(map(as_dtype, spec["dtypes"]))
        self.shapes: tuple[PartialShape, ...] | None = spec["shapes"] and tuple(map(_partial_shape, spec["shapes"]))
        self.names: tuple[str, ...] | None = spec["names"] and tuple(spec["names"])
        self.declared = tuple(zip(self.dtypes, self.shapes or [None] * len(self.dtypes), strict=True))
        self._all = tuple(range(len(self.dtypes)))
        self._positions = {name: index for index, name in enumerate(self.names or ())}

    def select(self, indices: Any) -> tuple[int, ...]:
        """Component numbers for `indices`, which are numbers in increasing order or names in any."""
        if indices is None:
            return self._all
        given = list(indices) if np.iterable(indices) and not isinstance(indices, str) else [indices]
        if given and all(isinstance(name, str) and name in self._positions for name in given):
            chosen = [self._positions[name] for name in given]
            if len(set(chosen)) == len(chosen):
                return tuple(chosen)
        are_numbers = given and all(isinstance(index, int | np.integer) for index in given)
        if are_numbers and all(low < high for low, high in pairwise([-1, *given, len(self._all)])):
            return tuple(map(int, given))
        names = f", or distinct names from {list(self.names)}" if self.names else ""
        raise InvalidArgumentError(
            f"indices must be increasing numbers from 0 to {len(self._all) - 1}{names}; got {given!r}."
        )

    def pack(self, value: Any, indices: Any) -> list[Parcel]:
        if self.names and isinstance(value, Mapping):
            chosen, values = self.select(list(value)), list(value.values())
            if indices is not None and sorted(self.select(indices)) != sorted(chosen):
                raise InvalidArgumentError(f"the value has {list(value)}, which is not what indices={indices!r} says.")
        else:
            chosen, values = self.select(indices), _listed(value)
        if len(values) != len(chosen):
            raise InvalidArgumentError(
                f"expected a tuple of {len(chosen)} component(s) but got {len(values)}. To put some only, pass indices."
            )
        return [pack(self._conform(item, index), index) for index, item in zip(chosen, values, strict=True)]

    def _conform(self, value: Any, index: int) -> Any:
        """Whatever has a dtype must have this one. Python's numbers, text and lists are converted without loss."""
        (dtype, shape), component = self.declared[index], repr(self.names[index]) if self.names else index
        if pytorch.is_tensor(value):
            found = as_dtype(value.dtype)
        elif not hasattr(value, "dtype") or (item_type(dtype) and hasattr(value, "__array__")):
            value, found = TensorMapper.for_dtype(dtype).convert(value), dtype
        else:
            value, found = np.asarray(value) if isinstance(value, np.generic) else value, value.dtype
        if found != dtype:
            raise InvalidTypeError(
                f"component {component} is declared as {spell_dtype(dtype)} but got {found}. Cast it."
            )
        if not fits(value.shape, shape):
            raise InvalidArgumentError(f"component {component} is declared with shape {shape} but has {value.shape}.")
        return value

    def blanks(self, shapes: Any, dtypes: Any) -> Any:
        if shapes is None:
            shapes = self.shapes
            if shapes is None or any(shape is None or None in shape for shape in shapes):
                raise InvalidArgumentError("this map does not declare every size, so reserve needs shapes.")
        if dtypes is None and isinstance(shapes, Mapping):
            dtypes = [self.dtypes[index] for index in self.select(list(shapes))]
        value = blanks(shapes, self.dtypes if dtypes is None else dtypes)
        if len(value if isinstance(value, dict) else _listed(value)) != len(self._all):
            raise InvalidArgumentError(f"reserve fills in a whole entry: give all {len(self._all)} shapes.")
        return value
