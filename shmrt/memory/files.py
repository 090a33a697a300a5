"""Opening, naming and removing the files behind segments.

Invariant: a name is removed or repointed only by a process that has locked the GATE byte of the file it points to and
then seen that it still points there. Whoever holds a resource share-locks its HOLD byte, and a collector locks that
exclusively, so nothing is collected from under a holder.

A removal links the successor, if any, under a spare name; marks the segment gone, which commits it; moves the successor
into place or unlinks the name; and unlinks the parts. After a death past the commit, the next opener finishes with the
name. Whatever else a death leaves, the next sweep removes.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import FileIO
from itertools import starmap
from typing import TypeVar

from shmrt.errors import ResourcePermissionError, ShmrtError, WaitTimeoutError
from shmrt.memory import header, names
from shmrt.memory.limits import attempting
from shmrt.memory.liveness import find_lock, share_byte, while_locking

T = TypeVar("T")

GATE, HOLD = 0, 1
PATIENCE = 10  # seconds to wait for a step that takes another process microseconds


class File(FileIO):
    """A descriptor with one owner. It is closed when dropped, so an interrupt cannot leak it."""

    __del__ = FileIO.close  # without a ResourceWarning, and without Python code in which an interrupt would be lost


def _own(opener: Callable[..., int], *arguments: object) -> File:
    """`File(opener(*arguments))`, with no bytecode between the two calls at which an interrupt could strike."""
    return next(map(partial(File, mode="r+"), starmap(opener, [arguments])))


def new_file(memfd_name: str | None = None) -> File:
    """An empty, held file with no name yet."""
    with attempting("create a segment"):
        if memfd_name:
            file = _own(os.memfd_create, memfd_name)
        else:
            file = _own(os.open, names.DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
        os.fchmod(file.fileno(), 0o600)  # whatever the umask
    share_byte(file.fileno(), HOLD)
    return file


def open_file(name: str) -> File | None:
    """The segment of that name, if there is one. Refuses anything that another user could have written."""
    path = names.path_of(name)
    with attempting(f"open {path}"):
        try:
            file = _own(os.open, path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENXIO):
                raise
            raise _not_ours(path, os.lstat(path)) from None
    status = os.fstat(file.fileno())
    if status.st_uid != os.geteuid() or status.st_mode & 0o077 or not stat.S_ISREG(status.st_mode):
        file.close()
        raise _not_ours(path, status)
    return file


def _not_ours(path: str, status: os.stat_result) -> ResourcePermissionError:
    return ResourcePermissionError(
        f"{path} is not a private file of user {os.geteuid()}: its owner is user {status.st_uid} and its mode "
        f"{stat.filemode(status.st_mode)}. Have its owner remove it, or use another name or container."
    )


def link(file: File, name: str) -> bool:
    """Give the file a name, unless that is taken."""
    with attempting("name a segment"), suppress(FileExistsError):
        # The target is absolute, so dst_dir_fd only serves to make this linkat, which follows the /proc link.
        os.link(f"/proc/self/fd/{file.fileno()}", names.path_of(name), dst_dir_fd=file.fileno())
        return True
    return False


def is_named(file: File, name: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.lstat(names.path_of(name)), os.fstat(file.fileno()))
    return False


def unlink(name: str) -> int:
    """Returns how many bytes of shared memory the file took."""
    with suppress(FileNotFoundError):
        size = os.lstat(names.path_of(name)).st_blocks * 512
        os.unlink(names.path_of(name))
        return size
    return 0


def retries(name: str, patience: float = PATIENCE) -> Iterator[None]:
    """Paces a loop that waits for another process to finish with a name."""
    deadline = time.monotonic() + patience
    yield
    while time.monotonic() < deadline:
        time.sleep(0.001)
        yield
    raise WaitTimeoutError(f"another process is removing {names.path_of(name)} and seems stopped. Resume or kill it.")


def gated(file: File, name: str, action: Callable[[bool], T], patience: float = PATIENCE) -> T:
    """Call `action` with other removers of the file excluded, telling it whether `name` still points to the file."""
    attempts = (
        while_locking(file.fileno(), GATE, lambda: (action(is_named(file, name)),)) for _ in retries(name, patience)
    )
    return next(filter(None, attempts))[0]


def read_header(file: File) -> header.Header | None:
    """The header, unless it is damaged or of another layout."""
    with suppress(ShmrtError):
        return header.read(file.fileno(), "")[0]
    return None


def remove(file: File, name: str, *, successor: File | None = None) -> bool:
    """Remove a resource whoever holds it, and give its name to `successor`. False if it had lost the name already."""

    def take_away(named: bool) -> bool:
        if named:
            unlink(_successor_name(file, name))  # from a replacer that died too early to count
            if successor:
                link(successor, _successor_name(file, name))
        header.mark_gone(file.fileno())
        _vacate(file, name, named)
        return named

    named = gated(file, name, take_away)
    if described := read_header(file):
        _unlink_parts(name, described)
    return named


def _successor_name(file: File, name: str) -> str:
    return f"{name}.{os.fstat(file.fileno()).st_ino}.next"


def _vacate(file: File, name: str, named: bool) -> int:
    if not named:
        return 0
    if header.is_gone(file.fileno()):
        with suppress(FileNotFoundError):
            os.rename(names.path_of(_successor_name(file, name)), names.path_of(name))
            return 0
    return unlink(name)


def _unlink_parts(root: str, described: header.Header) -> int:
    return sum(map(unlink, names.files_starting(names.part_prefix(root, described.instance))))


def is_abandoned(file: File, described: header.Header) -> bool:
    """Whether the resource must never be attached to again. `file` must not hold it."""
    fd = file.fileno()
    state, builder = header.read_state(fd)
    if state == header.BUILDING and find_lock(fd, builder) is None:
        return header.read_state(fd)[0] != header.READY  # it may have finished and left since the first look
    return state == header.GONE or (described.temporary and find_lock(fd, HOLD) is None)


def collect(file: File, name: str, described: header.Header) -> int:
    """Remove an abandoned resource, unless someone else is at it. Returns the bytes freed."""

    def take_away() -> int:
        return gated(file, name, partial(_vacate, file, name), patience=0) + _unlink_parts(name, described)

    with suppress(WaitTimeoutError):
        if header.read_state(file.fileno())[0] != header.READY:
            return take_away()
        return while_locking(file.fileno(), HOLD, take_away) or 0
    return 0


def collect_part(name: str) -> int:
    """Remove a part whose resource is no more. Returns the bytes freed."""
    root, instance = name.split(".")[:2]
    # A replacement is built before it gets the name, and until then its builder holds the parts: so look there first.
    part = open_file(name)
    if part is None or find_lock(part.fileno(), HOLD) is not None:
        return 0
    if (file := open_file(root)) is None:
        return unlink(name)
    described = read_header(file)
    if described is None or described.instance == instance:
        return 0

    def take_away(named: bool) -> int:
        """A root that is gone may be about to be succeeded by this part's own."""
        return unlink(name) if named and not header.is_gone(file.fileno()) and is_named(part, name) else 0

    return gated(file, root, take_away, patience=0)


def sweep(prefix: str, *, skip: frozenset[str] = frozenset()) -> dict[str, int]:
    """Collect what is abandoned among the files with that prefix, but for roots in `skip`. Returns bytes by file."""
    freed = {}
    for name in names.files_starting(prefix):
        if name.partition(".")[0] in skip:
            continue
        with suppress(OSError):  # someone else's file, or no descriptor to spare: a later sweep will see to it
            if "." in name:
                freed[name] = collect_part(name)
            elif (file := open_file(name)) and (described := read_header(file)) and is_abandoned(file, described):
                freed[name] = collect(file, name, described)
    return {name: size for name, size in freed.items() if size}
