"""Listing and removing resources without attaching to them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from shmrt.errors import ResourceNotFoundError, ResourcePermissionError
from shmrt.memory import files, header, names
from shmrt.memory.resource import sweep
from shmrt.memory.segment import usage


class ResourceInfo(NamedTuple):
    """One row of `resources()`."""

    kind: str
    shared_name: str | None  # None for a private resource
    container: str
    temporary: bool
    segment: str  # the file in /dev/shm
    shared_bytes: int
    processes: list[int]


class Survey(NamedTuple):
    """This user's segments in /dev/shm, by condition."""

    live: list[ResourceInfo]
    building: list[ResourceInfo]  # their creators are still filling them
    abandoned: list[ResourceInfo]  # the next sweep removes them
    unreadable: list[str]  # files that are damaged, of another layout version, or another user's


def survey() -> Survey:
    """Look at every segment and change nothing."""
    found = Survey([], [], [], [])
    for root, listing in _families():
        try:
            file = files.open_file(root)
        except ResourcePermissionError:
            found.unreadable.append(root)
            continue
        if file is None:
            continue
        if (described := files.read_header(file)) is None:
            found.unreadable.append(root)
        elif files.is_abandoned(file, described):
            found.abandoned.append(ResourceInfo(**usage(file, root, described, listing)))
        else:
            is_ready = header.read_state(file.fileno())[0] == header.READY
            (found.live if is_ready else found.building).append(ResourceInfo(**usage(file, root, described, listing)))
    return found


def resources(container: str | None = None) -> list[ResourceInfo]:
    """This user's live resources, private ones included, in one container or in all. Sorted by container and name."""
    if container is not None:
        names.require_text("container", container)
    rows = [row for row in survey().live if container in (None, row.container)]
    return sorted(rows, key=lambda row: (row.container, row.shared_name or "", row.segment))


def unlink(shared_name: str, container: str = "") -> None:
    """Remove the resource of that name, even a damaged one. Its handles raise `ResourceGoneError` from then on."""
    if not unlink_segment(names.named_root(shared_name, container)):
        raise ResourceNotFoundError(f"{header.label('resource', shared_name, container)} does not exist.")


def unlink_segment(root: str) -> bool:
    """`unlink` by the file's name. False if there is none."""
    if file := files.open_file(root):
        files.remove(file, root)
        files.sweep(root)
    return file is not None


def reset(container: str) -> int:
    """Remove every resource in the container, held or not, and return how many there were."""
    names.require_text("container", container)
    removed = 0
    for root, _ in _families():
        with suppress(ResourcePermissionError):
            if (file := files.open_file(root)) and (found := files.read_header(file)) and found.container == container:
                removed += files.remove(file, root)
    return removed


def collect_garbage() -> int:
    """Remove what killed processes left behind, and return the bytes freed. Creating a resource does this too."""
    return sum(sweep().values())


def _families() -> Iterator[tuple[str, list[str]]]:
    """Each root's name, with the names of its files."""
    for root, listing in groupby(names.files_starting(names.user_prefix()), lambda name: name.partition(".")[0]):
        yield root, list(listing)
