"""`shmrt doctor`: what on this host could get in shmrt's way, and the remedy. It changes nothing."""

import os
import pwd
import re
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from shmrt.cli import output, status
from shmrt.cli.output import counted, size
from shmrt.memory import files
from shmrt.memory.liveness import Description
from shmrt.memory.names import DIRECTORY

_SMALL_SHM = 256 << 20
_LEAST_FREE = 1 << 20
_FEW_FILES = 1024
_NO_LIMIT = 1 << 60  # control groups of version 1 spell "none" as a huge number
_LAST_SYSTEM_USER = 999  # logind leaves these users' memory alone
_ENLARGE = (
    "Enlarge it: `docker run --shm-size=8g`, a Kubernetes emptyDir with `medium: Memory` at /dev/shm, "
    "or `mount -o remount,size=8G /dev/shm`."
)


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    remedy: str | None = None


def examine() -> Iterator[Finding]:
    try:
        with files.new_file() as probe:
            Description(probe.fileno())
    except OSError as error:
        detail = f"cannot create a segment: {os.strerror(error.errno or 0)}"
        yield Finding("access", "problem", detail, f"Mount /proc, and a tmpfs with mode 1777 on {DIRECTORY}.")
        return
    room = shutil.disk_usage(DIRECTORY)
    yield Finding("access", "ok", f"{DIRECTORY} is writable and /proc is mounted")
    yield check_room(room.total, room.free)
    yield check_memory_limit(room.total)
    yield check_open_files()
    yield check_remove_ipc(os.geteuid())
    yield from check_segments(status.of_all())


def check_room(total: int, free: int) -> Finding:
    detail = f"{size(free)} of {size(total)} is free in {DIRECTORY}"
    if not total:
        return Finding("room", "ok", f"{DIRECTORY} has no size limit")
    if free < max(total // 10, _LEAST_FREE):
        remedy = f"Remove what is no longer used (`shmrt ls`, `shmrt rm`). {_ENLARGE}"
        return Finding("room", "problem" if free < _LEAST_FREE else "warning", detail, remedy)
    if total < _SMALL_SHM:
        return Finding("room", "warning", f"{detail}, which limits the size of tables", _ENLARGE)
    return Finding("room", "ok", detail)


def check_memory_limit(shm_size: int, root: Path = Path("/")) -> Finding:
    limit = min(_memory_limits(root), default=_NO_LIMIT)
    if limit >= _NO_LIMIT:
        return Finding("memory limit", "ok", "this process's control group has none")
    if 0 < shm_size < limit:
        return Finding("memory limit", "ok", f"{size(limit)}, which shared memory counts against")
    return Finding(
        "memory limit",
        "warning",
        f"{size(limit)}, which {DIRECTORY} can outgrow: running out would get a process killed",
        f"Make {DIRECTORY} smaller than the limit, or raise the limit, as with `docker run --memory`.",
    )


def _memory_limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of the groups above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            limits = (_text(root / "sys/fs/cgroup" / controllers / each / name) for each in (group, *group.parents))
            yield from (int(limit) for limit in limits if limit.strip().isdigit())


def check_open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit < _FEW_FILES:
        return Finding("open files", "warning", f"at most {limit:,}, and each handle takes a few", "Raise `ulimit -n`.")
    return Finding("open files", "ok", f"at most {limit:,}")


def check_remove_ipc(user: int, root: Path = Path("/")) -> Finding:
    if not (root / "run/systemd/seats").is_dir():
        return Finding("RemoveIPC", "ok", "systemd-logind is not running here")
    if not _removes_ipc(root):
        return Finding("RemoveIPC", "ok", "systemd-logind has it off")
    if user <= _LAST_SYSTEM_USER:
        return Finding("RemoveIPC", "ok", "it does not apply to system users")
    with suppress(KeyError):
        if (root / "var/lib/systemd/linger" / pwd.getpwuid(user).pw_name).exists():
            return Finding("RemoveIPC", "ok", "it does not apply to a user who lingers")
    return Finding(
        "RemoveIPC",
        "warning",
        "systemd-logind deletes your shared memory when your last login session ends",
        "Run `loginctl enable-linger`, or set RemoveIPC=no in /etc/systemd/logind.conf.",
    )


def _removes_ipc(root: Path) -> bool:
    """Drop-ins override the main file in the order of their names. Its commented line shows the built-in default."""
    folders = [root / folder / "systemd" for folder in ("usr/lib", "usr/local/lib", "run", "etc")]
    main = next(filter(None, (_text(folder / "logind.conf") for folder in reversed(folders))), "")
    drop_ins = {file.name: file for folder in folders for file in folder.glob("logind.conf.d/*.conf")}
    settings = "\n".join([main, *(_text(drop_ins[name]) for name in sorted(drop_ins))])
    values = re.findall(r"^\s*RemoveIPC\s*=\s*(\w+)", settings, re.M) or re.findall(r"^#RemoveIPC=(\w+)", main, re.M)
    return not values or values[-1].lower() not in ("0", "no", "n", "false", "f", "off")


def check_segments(rows: list[status.Facts]) -> Iterator[Finding]:
    if stale := [row["shared_bytes"] for row in rows if row["state"] == "abandoned"]:
        detail = f"killed processes left {size(sum(stale))} in {counted(len(stale), 'resource')}"
        yield Finding("stale segments", "warning", detail, "Run `shmrt gc`.")
    else:
        yield Finding("stale segments", "ok", "none")
    for segment in (row["segment"] for row in rows if row["state"] == "unreadable"):
        detail = f"{segment} is damaged, not private, or of another release"
        yield Finding("unreadable segment", "warning", detail, "Give that name to `shmrt rm`, unless it is in use.")
    for pid in sorted({pid for row in rows for pid in row["processes"]}):
        if status.process(pid)[1]:
            detail = f"process {pid} is stopped, and others may be waiting for it"
            yield Finding("stopped process", "warning", detail, f"Resume it with `kill -CONT {pid}`, or kill it.")


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def show(findings: list[dict[str, str]]) -> None:
    fields = []
    for finding in findings:
        fields.append((finding["status"], f"{finding['check']}: {finding['detail']}"))
        fields += [("", finding["remedy"])] if finding["remedy"] else []
    output.show_fields(fields)
