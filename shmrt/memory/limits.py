"""Words the system's refusals: what was needed, what there is, and the remedy."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from shmrt.errors import SharedMemoryFullError, ShmrtError, SystemLimitError

_REMEDIES = {
    errno.EMFILE: "Close handles that are no longer needed, or raise `ulimit -n`.",
    errno.ENOMEM: "Raise `ulimit -v`, or vm.max_map_count if the process has very many mappings.",
}
_DEFAULT_REMEDY = "shmrt needs /proc and a writable /dev/shm; `shmrt doctor` checks both."


def refusal(code: int, attempt: str) -> SystemLimitError:
    """The error for a system call that failed with `code` while trying to do `attempt`."""
    return SystemLimitError(code, f"cannot {attempt}: {os.strerror(code)}. {_REMEDIES.get(code, _DEFAULT_REMEDY)}")


@contextmanager
def attempting(attempt: str) -> Iterator[None]:
    """Turn a bare `OSError` into a `SystemLimitError` that says what was being attempted."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ShmrtError) or error.errno is None:
            raise
        raise refusal(error.errno, attempt) from None


def free_bytes(fd: int) -> int:
    """How much more the file can take. A memfd has no file system to fill, so only the host's memory bounds it."""
    status = os.fstatvfs(fd)
    if status.f_blocks:
        return status.f_bavail * status.f_frsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - os.fstat(fd).st_blocks * 512


def no_room(fd: int, needed: int) -> SharedMemoryFullError:
    """The error for `needed` more bytes that the file cannot have."""
    return SharedMemoryFullError(
        errno.ENOSPC,
        f"shared memory is full: {needed:,} bytes are needed and {free_bytes(fd):,} are free. Nothing was changed. "
        "Remove resources that are no longer used (`shmrt ls`, `shmrt rm`), or enlarge /dev/shm "
        "(`docker run --shm-size`, a Kubernetes emptyDir with `medium: Memory`, or `mount -o remount,size=`).",
    )


def reservation_error(fd: int, code: int, needed: int) -> OSError:
    if code in (errno.ENOSPC, errno.ENOMEM):
        return no_room(fd, needed)
    return refusal(code, f"reserve {needed:,} bytes of shared memory")


def require_room(fd: int, needed: int) -> None:
    """Refuse at once what cannot fit, rather than fill the file system to find out."""
    if needed > free_bytes(fd):
        raise no_room(fd, needed)
