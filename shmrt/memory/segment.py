"""One handle's hold on a resource's root segment and its parts.

A segment is a POSIX shared-memory object that `multiprocessing.shared_memory.SharedMemory` can attach to. It is opened
here directly: the stock class deletes live segments when an attacher exits or fails, and cannot create atomically.

Invariant: a file gets its name only once its pages are reserved and its header is written, and it is attached to only
in the state READY.
    unnamed -> BUILDING   the creator links it; of racing creators one wins     a death leaves nothing
    BUILDING -> READY     the creator, once the contents are complete           a death leaves it abandoned
    any -> GONE           a remover (see files.py)
A replacement stays unnamed until it is READY, and takes the name in one rename.

The hold is a lock on a description that forked children share, so a parent may close right after a fork.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from shmrt.errors import ResourceGoneError, ResourceNotFoundError
from shmrt.memory import files, header, names
from shmrt.memory.header import Header
from shmrt.memory.limits import attempting, require_room
from shmrt.memory.liveness import Attachment, Description, attached_processes, closed_attachment, share_byte
from shmrt.memory.mapping import Mapping, round_up


class Reference(NamedTuple):
    """What a pickle carries."""

    root: str  # a file in /dev/shm, or the /proc path of a memfd
    instance: str
    label: str


class StillBuilding(Exception):
    """The name is taken by a resource that its creator has not finished."""


class Segment:
    def __init__(self, file: files.File, root: str | None, described: Header, body_offset: int) -> None:
        self._file = file
        self.root = root  # None for a memfd
        self.header = described
        self._is_draft = False  # true from its creation until it has its name
        self.attachment: Any = Attachment(file.fileno(), body_offset, described.body_size, described.label)

    @classmethod
    def create(cls, described: Header, *, memfd: bool = False) -> Self:
        """A zeroed segment that nobody else can find yet."""
        root = names.user_prefix() + described.instance
        file = files.new_file(root if memfd else None)
        if described.shared_name is not None:
            root = names.named_root(described.shared_name, described.container)
        require_room(file.fileno(), described.body_size)
        start = header.encode(described)
        segment = cls(file, None if memfd else root, described._replace(spec=as_stored(described.spec)), len(start))
        segment._is_draft = True
        mapping = segment.attachment.mapping
        mapping.reserve(file.fileno(), 0, mapping.size)
        memoryview(mapping)[: len(start)] = start
        header.write_state(file.fileno(), header.BUILDING, segment.attachment.join())
        return segment

    @classmethod
    def open(cls, root: str, what: str) -> Self | None:
        """The resource under that file name, or None. Removes one that is abandoned. Raises `StillBuilding`."""
        for _ in files.retries(root):
            if (file := files.open_file(root)) is None:
                break
            described, body_offset = header.read(file.fileno(), f"{what} ({names.path_of(root)})")
            if files.is_abandoned(file, described):
                files.collect(file, root, described)
            elif header.read_state(file.fileno())[0] == header.BUILDING:
                raise StillBuilding
            elif share_byte(file.fileno(), files.HOLD) and files.is_named(file, root):
                return cls._join(file, root, described, body_offset)
            file.close()
        return None

    @classmethod
    def find(cls, shared_name: str, container: str, deadline: int) -> Self:
        """The resource of that name, waiting for it until `deadline`."""
        root, what = names.named_root(shared_name, container), header.label("resource", shared_name, container)
        for _ in polls():
            try:
                if segment := cls.open(root, what):
                    return segment
                cause = "does not exist. Create it first"
            except StillBuilding:
                cause = "is still being built. Try again"
            if time.monotonic_ns() >= deadline:
                break
        raise ResourceNotFoundError(f"{what} {cause}, or pass a longer timeout= to wait for it.")

    @classmethod
    def follow(cls, reference: Reference) -> Self:
        """The very resource that was pickled."""
        segment = None
        if reference.root.startswith("/proc/"):
            with attempting(f"open {reference.label}"), suppress(FileNotFoundError, ProcessLookupError):
                if reference.instance in os.readlink(reference.root):
                    file = files.File(reference.root, "r+")
                    segment = cls._join(file, None, *header.read(file.fileno(), reference.label))
        else:
            with suppress(StillBuilding):
                segment = cls.open(reference.root, reference.label)
        if segment and segment.header.instance == reference.instance:
            return segment
        if segment:
            segment.release()
        raise ResourceGoneError(
            f"{reference.label} has been unlinked, replaced, or closed by all its holders since it was pickled."
        )

    @classmethod
    def _join(cls, file: files.File, root: str | None, described: Header, body_offset: int) -> Self:
        segment = cls(file, root, described, body_offset)
        segment.attachment.join()
        return segment

    def reference(self) -> Reference:
        root = self.root or f"/proc/{os.readlink('/proc/self')}/fd/{self._file.fileno()}"
        return Reference(root, self.header.instance, self.header.label)

    def take_name(self) -> bool:
        """False if another resource has it."""
        self._is_draft = self.root is not None and not files.link(self._file, self.root)
        return not self._is_draft

    def mark_ready(self) -> None:
        def mark(_: bool) -> None:
            self.check()
            header.write_state(self._file.fileno(), header.READY)

        files.gated(self._file, self.root or "", mark)  # a remover's mark must not be overwritten

    def give_up(self) -> None:
        """Undo a failed creation, unless it got as far as READY: from then on others may be relying on it."""
        if header.read_state(self.attachment.fileno())[0] != header.READY:
            self.remove()

    def displace(self) -> None:
        """Take the name from whatever has it, leaving no moment without one of the two."""
        assert self.root is not None
        for _ in files.retries(self.root):
            if self.take_name():
                return
            if (old := files.open_file(self.root)) and files.remove(old, self.root, successor=self._file):
                self._is_draft = False
                return

    def remove(self) -> None:
        """Remove the resource for everyone, even after `close`."""
        if self.root is None:
            if not self._file.closed:
                header.mark_gone(self._file.fileno())
        elif not self._file.closed:
            files.remove(self._file, self.root)
        elif file := files.open_file(self.root):
            found = files.read_header(file)
            if found and found.instance == self.header.instance:
                files.remove(file, self.root)

    def check(self) -> None:
        """Raise unless the segment is open and its resource still exists."""
        self.attachment.check()

    def close(self) -> None:
        """Release the hold. The mapping and the token go once no call or array needs them."""
        self.attachment.closed = True
        self.attachment = closed_attachment(self.header.label)
        self.release()

    def release(self) -> None:
        """Stop holding the resource, and remove it if it was temporary and this was the last hold."""
        if not self._file.closed:
            self._file.close()
            if self.root and self.header.temporary:
                files.sweep(self.root)

    def create_part(self, number: int, size: int) -> Mapping:
        """A further zeroed, reserved segment that lives and dies with the resource. Replaces a part of that number.

        The caller must make sure that nobody else is creating or using that number.
        """
        attachment, name, file = self.attachment, self._part_name(number), files.new_file()
        attachment.check()
        require_room(file.fileno(), size)
        # A draft's parts must look held, or a sweep would take them; a mapping keeps its description's locks.
        mapped = file if self._is_draft else Description(file.fileno())
        mapping = Mapping(mapped.fileno(), size)
        mapping.reserve(file.fileno(), 0, size)
        files.unlink(name)
        files.link(file, name)
        if header.is_gone(attachment.fileno()):  # the remover may have missed this part
            files.unlink(name)
            attachment.check()
        return mapping

    def open_part(self, number: int, span: int = 0) -> Mapping | None:
        """Map a part, over at least `span` bytes of address space if it is to grow. None if it has been removed."""
        if (file := files.open_file(self._part_name(number))) is None:
            return None
        return Mapping(file.fileno(), max(span, os.fstat(file.fileno()).st_size))

    def extend_part(self, number: int, start: int, stop: int) -> bool:
        """Grow a part, reserved up to `start`, to `stop`. False if it has been removed.

        Nobody else may be extending it, as a failure gives back all above `start`. Safe to repeat after a death.
        """
        if (file := files.open_file(self._part_name(number))) is None:
            return False
        Mapping(file.fileno(), stop).reserve(file.fileno(), round_up(start, os.sysconf("SC_PAGE_SIZE")), stop)
        return True

    def part_numbers(self) -> list[int]:
        suffixes = [name.rpartition(".")[2] for name in names.files_starting(self._part_name(""))]
        return [int(suffix) for suffix in suffixes if suffix.isdigit()]

    def remove_part(self, number: int) -> None:
        """Its memory returns once nobody maps it."""
        files.unlink(self._part_name(number))

    def _part_name(self, number: int | str) -> str:
        assert self.root is not None, "a memfd has no parts"
        return f"{names.part_prefix(self.root, self.header.instance)}{number}"

    def usage(self) -> dict[str, Any]:
        return usage(self._file, self.root, self.header, names.files_starting(self.root) if self.root else [])


def usage(file: files.File, root: str | None, described: Header, listing: list[str]) -> dict[str, Any]:
    """What can be said of any resource without attaching. `listing` has its parts, among other files."""
    blocks = os.fstat(file.fileno()).st_blocks
    for name in listing:
        with suppress(FileNotFoundError):
            blocks += os.lstat(names.path_of(name)).st_blocks if described.instance + "." in name else 0
    return {
        "kind": described.kind,
        "shared_name": described.shared_name,
        "container": described.container,
        "temporary": described.temporary,
        "segment": root,
        "shared_bytes": blocks * 512,
        "processes": attached_processes(file.fileno()),
    }


def as_stored(spec: dict[str, Any]) -> dict[str, Any]:
    """The spec as an attacher will read it: tuples become lists."""
    return header.unpack(header.pack(spec))


def polls() -> Iterator[None]:
    """Paces an open-ended wait for a name: prompt at first, and nearly free later."""
    pause = 0.0005
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
