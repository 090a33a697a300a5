"""An array that one process on the host works out and every other reuses.

It is temporary: it goes with its last holder, and a builder that dies leaves nothing that the next would trust.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmrt.errors import ResourceGoneError, ResourceMismatchError, SharedMemoryFullError, SystemLimitError
from shmrt.memory.names import Naming
from shmrt.memory.resource import Resource

CONTAINER = "lmdb"


class LMDBIndex(Resource):
    """The arrays that `build` returns, end to end, under `name`; without a name, for those who get the handle."""

    kind = "LMDBIndex"

    def __init__(self, name: str | None, build: Callable[[], list[NDArray[Any]]]) -> None:
        def fill() -> None:
            pieces = build()
            part: Any = self._segment.create_part(0, sum(piece.nbytes for piece in pieces))
            np.concatenate(pieces, axis=None, out=np.frombuffer(part, pieces[0].dtype))

        self._open(Naming(name, CONTAINER, temporary=True), {}, size=0, build=fill)

    def contents(self) -> Any:
        """A buffer that outlives the handle."""
        part = self._segment.open_part(0)
        if part is None:
            raise ResourceGoneError(f"{self._segment.header.label} has been unlinked.")
        return part


def share(name: str, build: Callable[[], list[NDArray[np.int64]]]) -> tuple[NDArray[np.int64], LMDBIndex | None]:
    """The arrays of `build`, end to end, and the handle that keeps them available to others.

    Where shared memory has no room or another release has the name, the process keeps its own copy, with no handle.
    """
    pieces: list[NDArray[np.int64]] = []

    def build_once() -> list[NDArray[np.int64]]:
        if not pieces:
            pieces.extend(build())
        return pieces

    try:
        handle = LMDBIndex(name, build_once)
        return np.frombuffer(handle.contents(), np.int64), handle
    except (SharedMemoryFullError, SystemLimitError, ResourceGoneError, ResourceMismatchError):
        return np.concatenate(build_once(), axis=None), None
