"""Attaching to a resource of any kind by its name alone."""

from contextlib import suppress
from importlib import import_module
from typing import Any

from shmrt.errors import ResourceMismatchError, ShmrtError
from shmrt.memory.resource import Resource
from shmrt.memory.segment import Segment, StillBuilding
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
    return _handle(segment, readonly)


def counters(segment_name: str) -> dict[str, Any]:
    """What `stats()` has beyond a row of `resources()`. Empty for a kind that has no counters, or if it has gone."""
    with suppress(ShmrtError, StillBuilding):
        if segment := Segment.open(segment_name, segment_name):
            if segment.header.kind in _KINDS:
                with _handle(segment, readonly=True) as handle:
                    return handle._stats()
            segment.release()
    return {}


def _handle(segment: Segment, readonly: bool) -> Resource:
    cls: type[Resource] = getattr(import_module(_KINDS[segment.header.kind]), segment.header.kind)
    return cls._from_segment(segment, readonly)
