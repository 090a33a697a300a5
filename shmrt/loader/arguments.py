"""Checks of the arguments that the loaders and the reader pool have in common."""

import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from shmrt.errors import InvalidArgumentError, InvalidTypeError

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

StartMethod: TypeAlias = "str | BaseContext | None"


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
    if type(dataset).__name__ == "DataFrame" and hasattr(dataset, "iloc"):
        raise InvalidTypeError("indexing a DataFrame gives columns, not rows. Pass to_numpy() or to_dict('records').")


def is_one_of(dataset: Any, *names: str) -> bool:
    """Whether its class is one of these of shmrt's or NumPy's. Goes by name, so that none needs to be imported."""
    return type(dataset).__name__ in names and type(dataset).__module__.partition(".")[0] in ("shmrt", "numpy")


def context_for(start_method: StartMethod) -> Any:
    import multiprocessing

    if isinstance(start_method, multiprocessing.context.BaseContext):
        return start_method
    methods = multiprocessing.get_all_start_methods()
    if start_method not in (None, *methods):
        raise InvalidArgumentError(f"start_method must be one of {methods} or a context, not {start_method!r}.")
    # Asking for the default context would fix it, and make the user's own set_start_method fail.
    return multiprocessing.get_context(start_method or multiprocessing.get_start_method(allow_none=True) or methods[0])


def check_on_error(on_error: str) -> str:
    if on_error not in ("raise", "skip"):
        raise InvalidArgumentError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    return on_error


def check_state(state: Any, version: int, example: Mapping[str, Any]) -> None:
    if isinstance(state, Mapping) and state.get("version", version) != version:
        raise InvalidArgumentError(f"the state has version {state['version']!r}, and this release reads {version}.")
    if not isinstance(state, Mapping) or example.keys() - state.keys():
        raise InvalidArgumentError("this is not what state_dict() of this kind of loader returns.")
