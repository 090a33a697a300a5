"""The lifetime of a table in a cluster, the same for replicated and sharded ones."""

from abc import abstractmethod
from typing import Any, Self

import ray

from shmrt.errors import ResourceClosedError, ResourceMismatchError
from shmrt.ray.nodes import Part, require_ray, this_node
from shmrt.table.base import Table
from shmrt.table.schema import codecs

_pinned: "dict[Part, ClusterTable]" = {}  # creators that have been pickled, whose receivers may outlive them


class ClusterTable(Table):
    """The handle that creates a table owns it. Pickled copies, in tasks and actors, only use it."""

    _actors: list[Any] | None = None  # the creator's
    _is_open = True

    def _bind(self, part: Part, spec: dict[str, Any], **settings: Any) -> None:
        self._state = {"part": part, "spec": spec, **settings}
        self._part, self._spec = part, spec
        self._keys, self._values = codecs(spec)

    def _own(self, actors: list[Any]) -> None:
        self._actors, self._home = actors, this_node()

    def __getstate__(self) -> dict[str, Any]:
        self._check()
        if self._actors is not None:
            _pinned[self._part] = self
        return self._state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._bind(**state)

    def _check(self) -> None:
        if not self._is_open:
            raise ResourceClosedError(f"this handle of a {type(self).__name__} is closed.")
        require_ray()

    def _require_same_kinds(self, spec: dict[str, Any], what: str, remedy: str) -> None:
        if setting := self._first_other_kind(spec):
            raise ResourceMismatchError(
                f"this {type(self).__name__} has {setting}={self._spec[setting]!r}, but {what} has "
                f"{setting}={spec[setting]!r}. {remedy}"
            )

    def close(self) -> None:
        """In the handle that created the table, remove it from every node. Any other handle only lets go."""
        actors, self._actors, self._is_open = self._actors, None, False
        if actors is None:
            return
        _pinned.pop(self._part, None)
        if ray.is_initialized() and this_node() == self._home:  # otherwise it ended with its job
            try:
                self._discard(actors)
            finally:
                for actor in actors:
                    ray.kill(actor)

    @abstractmethod
    def _discard(self, actors: list[Any]) -> None:
        """Unlink the tables now. The guards would, a moment after the actors' end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        values = f" to {self._values.name}" if self._values else ""
        return f"<{'closed ' if self.closed else ''}{type(self).__name__} of {self._keys.name}{values}>"

    @property
    def closed(self) -> bool:
        return not self._is_open
