"""What a resource is called, and the files in /dev/shm that follow from that.

    shmrt-<uid>-<digest of container and name>      a named resource's root segment
    shmrt-<uid>-<instance>                          a private resource's
    <root>.<instance>.<number>                      a further part of either

Users' names reach the file system only as digests, so any text is a valid name.
"""

import hashlib
import os
from typing import Literal, NamedTuple

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.memory.header import pack
from shmrt.memory.limits import attempting

DIRECTORY = "/dev/shm"

IfExists = Literal["attach", "replace", "error"]


class Naming(NamedTuple):
    """The arguments that every kind of resource takes."""

    shared_name: str | None = None
    container: str = ""
    name: str | None = None
    use_node_name_sharing: bool = False
    temporary: bool = False
    if_exists: IfExists = "attach"

    def resolve(self) -> str | None:
        """Check the arguments, and return the name to share under, or None for a private resource."""
        require_text("container", self.container)
        for argument in ("shared_name", "name"):
            if getattr(self, argument) is not None:
                require_text(argument, getattr(self, argument))
        if self.if_exists not in ("attach", "replace", "error"):
            raise InvalidArgumentError(f'if_exists must be "attach", "replace" or "error"; got {self.if_exists!r}.')
        if self.shared_name or not self.use_node_name_sharing:
            return self.shared_name or None
        if not self.name:
            raise InvalidArgumentError("use_node_name_sharing=True shares a resource under `name`, so give it one.")
        return self.name


def require_text(argument: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidTypeError(f"{argument} must be a str; got {type(value).__name__}.")


def new_instance() -> str:
    return os.urandom(16).hex()


def user_prefix() -> str:
    return f"shmrt-{os.geteuid()}-"


def named_root(shared_name: str, container: str) -> str:
    require_text("shared_name", shared_name)
    require_text("container", container)
    return user_prefix() + hashlib.blake2b(pack([container, shared_name]), digest_size=16).hexdigest()


def part_prefix(root: str, instance: str) -> str:
    return f"{root}.{instance}."


def path_of(file: str) -> str:
    return f"{DIRECTORY}/{file}"


def files_starting(prefix: str) -> list[str]:
    """Sorted, so that a root comes before its parts."""
    with attempting(f"list {DIRECTORY}"):
        return sorted(file for file in os.listdir(DIRECTORY) if file.startswith(prefix))
