"""What the three views of an LMDB have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Indices = Sequence[int] | NDArray[np.integer[Any]]


class View(ABC):
    def __init_subclass__(cls, **options: Any) -> None:
        """Loaders prefer `__getitems__`, which must not bypass a `__getitem__` that a subclass has overridden."""
        super().__init_subclass__(**options)
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = View.__getitems__  # type: ignore[method-assign]

    @abstractmethod
    def __getitem__(self, index: Any) -> Any: ...

    def __getitems__(self, indices: Indices) -> list[Any]:
        return [self[index] for index in indices]

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
