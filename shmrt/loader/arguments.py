"""Checks of the arguments that the loaders and the reader pool have in common."""

import numbers
from collections.abc import Mapping
from typing import Any

from shmrt.errors import InvalidArgumentError, InvalidTypeError


def whole(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def check_dataset(dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str):
        raise InvalidTypeError(
            f"a dataset needs __len__ and __getitem__, and a {type(dataset).__name__} is no dataset. Open an LMDB with "
            "LMDBDataset or LMDBSamples; for an IterableDataset, use shmrt.torch.DataLoader."
        )


def check_on_error(on_error: str) -> str:
    if on_error not in ("raise", "skip"):
        raise InvalidArgumentError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    return on_error


def check_state(state: Any, version: int, example: Mapping[str, Any]) -> None:
    if isinstance(state, Mapping) and state.get("version", version) != version:
        raise InvalidArgumentError(f"the state has version {state['version']!r}, and this release reads {version}.")
    if not isinstance(state, Mapping) or example.keys() - state.keys():
        raise InvalidArgumentError("this is not what state_dict() of this kind of loader returns.")
