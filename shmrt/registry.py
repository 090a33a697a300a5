"""Attaching to a resource of any kind by its name alone."""

from importlib import import_module
from typing import Any

from shmrt.errors import ResourceMismatchError
from shmrt.memory.resource import Resource
from shmrt.memory.segment import Segment
from shmrt.memory.waiting import deadline_after

# The module that defines the class of each kind.
_KINDS: dict[str, str] = {
    "DenseHashTable": "shmrt.table.table",
    "OrderedStagingMap": "shmrt.staging.map",
    "SharedList": "shmrt.tensor.shared_list",
    "SharedTensor": "shmrt.tensor.shared_tensor",
}


def attach(shared_name: str, container: str = "", timeout: float | None = 0, readonly: bool = False) -> Any:
    """A handle of the resource with that name, whatever its kind.

    Waits up to `timeout` seconds (None: for ever) for it to exist and be complete, then raises `ResourceNotFoundError`.
    """
    segment = Segment.find(shared_name, container, deadline_after(timeout))
    kind = segment.header.kind
    if kind not in _KINDS:
        segment.release()
        raise ResourceMismatchError(f"{segment.header.label} is of a kind that cannot be attached to by name.")
    cls: type[Resource] = getattr(import_module(_KINDS[kind]), kind)
    return cls._from_segment(segment, readonly)
