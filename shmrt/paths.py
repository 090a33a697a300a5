"""Users' files: naming them in errors, and replacing them in one step."""

import errno
import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from shmrt.errors import InvalidArgumentError, PathAccessError, PathNotFoundError, ShmrtError
from shmrt.memory.limits import refusal


@contextmanager
def naming(path: object, verb: str = "read") -> Iterator[None]:
    """Turn a bare `OSError` into one of ours, which names `path`."""
    try:
        yield
    except ShmrtError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        hint = " For a pattern, pass sorted(glob.glob(pattern))." if "*" in str(path) else ""
        raise PathNotFoundError(f"{str(path)!r} does not exist.{hint}") from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENOMEM):
            raise refusal(error.errno, f"{verb} {str(path)!r}") from None
        raise PathAccessError(error.errno, f"cannot {verb} {str(path)!r}: {error.strerror}.") from None


def _remove_stranded_drafts(folder: str) -> None:
    """A draft needs a name to be renamed, so a saver killed at its last step leaves one. A live saver's is locked."""
    for draft in glob.glob(os.path.join(glob.escape(folder), f".shmrt-{'[0-9a-f]' * 16}.tmp")):
        with suppress(OSError), open(draft, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(draft)


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` if the block ends well."""
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        raise PathNotFoundError(f"cannot save to {path!r}: the folder {folder!r} does not exist. Create it first.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidArgumentError(f"cannot save to {path!r}, which is not a regular file. Give the path of a file.")
    _remove_stranded_drafts(folder)
    spare = f".shmrt-{os.urandom(8).hex()}.tmp"
    with ExitStack() as stack:
        directory = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, directory)
        try:
            fd, is_named = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), False
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # as on NFS
                raise
            fd, is_named = os.open(spare, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666, dir_fd=directory), True
        try:
            with open(fd, "w+b") as file:
                with suppress(OSError):  # where there are no locks, nobody can take one to remove it either
                    fcntl.flock(fd, fcntl.LOCK_EX)
                with suppress(FileNotFoundError):
                    os.fchmod(fd, os.stat(path).st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(fd)
                if not is_named:
                    os.link(f"/proc/self/fd/{fd}", spare, dst_dir_fd=directory)
                os.rename(spare, name, src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(spare, dir_fd=directory)
        os.fsync(directory)
