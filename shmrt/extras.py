"""Optional packages, imported only when a feature needs them."""

from importlib import import_module
from typing import Any

from shmrt.errors import MissingExtraError


def require(module: str, *, extra: str) -> Any:
    """Import `module`, or raise `MissingExtraError` with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs the package {error.name!r}: run `pip install '.[{extra}]'` in shmrt's checkout."
        ) from error
