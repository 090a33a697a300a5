"""Finding and removing the resource that a name on the command line means."""

from shmrt.errors import ResourceNotFoundError, ResourcePermissionError
from shmrt.memory import files, names
from shmrt.memory.inventory import survey, unlink_segment


def quote(name: str, container: str) -> str:
    return repr(name) + (f" in container {container!r}" if container else "")


def segment_of(name: str, container: str) -> str:
    """The file in /dev/shm that has this shared name or, failing that, is itself called so."""
    existing = names.files_starting(names.user_prefix())
    for segment in (names.named_root(name, container), name):
        if segment in existing:
            return segment
    raise not_found(name, container)


def not_found(name: str, container: str) -> ResourceNotFoundError:
    found = survey()
    if any((row.shared_name, row.container) == (name, container) for row in found.building):
        return ResourceNotFoundError(f"{quote(name, container)} is still being built. Try again when it is complete.")
    elsewhere = [row.container for row in found.live if row.shared_name == name and row.container != container]
    remedy = f"There is one with --container {elsewhere[0]!r}." if elsewhere else "`shmrt ls` lists what there is."
    return ResourceNotFoundError(f"no resource is named {quote(name, container)}. {remedy}")


def remove(name: str, container: str) -> None:
    segment = segment_of(name, container)
    try:
        unlink_segment(segment)
    except ResourcePermissionError:  # nothing can attach to it, and the kernel says who may unlink it
        files.unlink(segment)
        files.sweep(segment)
