"""What `ls`, `stat` and `top` say about resources. No other process, even a stopped one, can hold that up for long."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shmrt
from shmrt import registry
from shmrt.cli import naming, output
from shmrt.cli.output import counted, size
from shmrt.memory.inventory import ResourceInfo, survey

if TYPE_CHECKING:
    from rich.table import Table

Facts = dict[str, Any]

_PROBES = 32  # `stats()` may wait a second for a stopped process, so those waits overlap
_LISTED = 4  # processes or keys, before "and n more"
_STATES = {
    "building": "its creator is still filling it",
    "abandoned": "its processes were killed: `shmrt gc` frees it",
    "unreadable": "damaged, not private, or of another release: `shmrt rm` removes it",
}
_NOT_COUNTERS = ("processes", "waiters", "holders", "lock_holder", "producer_processes", "consumer_processes")


def of_all(container: str | None = None) -> list[Facts]:
    """Every resource, in one container or in all, and then the segments that nothing can use."""
    rows = [row for row in _surveyed() if container in (None, row["container"])]
    rows.sort(key=lambda row: (row["state"] != "live", row["container"] or "", not row["shared_name"], name_of(row)))
    for kind in {row["kind"] for row in rows if row["state"] == "live"}:
        getattr(shmrt, kind, None)  # here, so that no two threads import at once
    with ThreadPoolExecutor(_PROBES) as probes:
        return list(probes.map(_with_counters, rows))


def of_one(name: str, container: str) -> Facts:
    segment = naming.segment_of(name, container)
    for row in _surveyed():
        if row["segment"] == segment:
            return _with_counters(row)
    raise naming.not_found(name, container)


def _surveyed() -> Iterator[Facts]:
    for state, found in survey()._asdict().items():
        for row in found:
            if isinstance(row, ResourceInfo):
                yield row._asdict() | {"state": state}
            else:
                yield dict.fromkeys(ResourceInfo._fields) | {"segment": row, "processes": [], "state": state}


def _with_counters(row: Facts) -> Facts:
    counters = registry.counters(row["segment"]) if row["state"] == "live" else {}
    entries = counters.pop("size", counters.get("entries"))
    return row | {"entries": entries} | counters


def name_of(row: Facts) -> str:
    return row["shared_name"] or row["segment"]


def process(pid: int) -> tuple[str, bool]:
    """Its command's name, and whether it is stopped. A process in another PID namespace has no name here."""
    with suppress(OSError):
        command, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").partition("(")[2].rpartition(") ")
        return command, rest[:1] in ("T", "t")
    return "", False


def _some(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LISTED:,} more" if len(numbers) > _LISTED else ""
    return ", ".join(map(str, numbers[:_LISTED])) + more


def happenings(row: Facts) -> Iterator[str]:
    """Who waits for what, and whatever else could explain a stall, the likeliest cause first."""
    if row["state"] != "live":
        yield _STATES[row["state"]]
    if row.get("aborted"):
        yield f"aborted: {row['aborted'].splitlines()[0]}"
    for pid in row["processes"]:
        if process(pid)[1]:
            yield f"process {pid} is stopped"
    if row.get("lock_holder"):
        yield f"process {row['lock_holder']} holds the lock"
    for role in ("producer", "consumer"):
        if dead := row.get(f"dead_{role}s"):
            yield f"{counted(dead, role)} died"
    doings = [
        (holder["pid"], f"has {holder['call'].rstrip('e')}ed", holder["key"]) for holder in row.get("holders", ())
    ]
    verbs = {"key": "waits for", "any": "waits for any entry", "room": "waits for room to put"}
    doings += [(waiter["pid"], verbs[waiter["wants"]], waiter["key"]) for waiter in row.get("waiters", ())]
    for (pid, verb), group in groupby(sorted(doings, key=lambda doing: doing[:2]), lambda doing: doing[:2]):
        keys = [key for _, _, key in group if key is not None]
        yield f"process {pid} {verb}" + (f" key{'s' * (len(keys) > 1)} {_some(keys)}" if keys else "")


def _fullness(row: Facts) -> str:
    """A table's load, or how near a staging map is to the closer of its limits."""
    shares = [
        row[used] / row[limit] for used, limit in (("entries", "capacity"), ("bytes", "memory_limit")) if row.get(limit)
    ]
    share = max(shares, default=row.get("load_factor"))
    return "-" if share is None else f"{share:.0%}"


def _cells(row: Facts, whole_name: bool) -> dict[str, str]:
    return {
        "CONTAINER": row["container"] or "-",
        "NAME": name_of(row) if whole_name or row["state"] == "unreadable" else row["shared_name"] or "(private)",
        "KIND": row["kind"] or "?",
        "SIZE": "-" if row["shared_bytes"] is None else size(row["shared_bytes"]),
        "ENTRIES": "-" if row["entries"] is None else f"{row['entries']:,}",
        "FULL": _fullness(row),
        "PROCESSES": _some(row["processes"]) or "-",
    }


def listing(rows: list[Facts], *, whole_names: bool) -> "Table":
    cells = [_cells(row, whole_names) for row in rows]
    headings = [heading for heading in cells[0] if heading != "CONTAINER" or any(row["container"] for row in rows)]
    lines = ([line[heading] for heading in headings] for line in cells)
    return output.table(headings, lines, numeric=("SIZE", "ENTRIES", "FULL"))


def notes(rows: list[Facts]) -> list[str]:
    return [f"{name_of(row)}: {happening}" for row in rows for happening in happenings(row)]


def show_all(rows: list[Facts]) -> None:
    if not rows:
        output.say("No resources.")
        return
    output.console().print(listing(rows, whole_names=True))
    if lines := notes(rows):
        for line in ("", *lines):
            output.say(line)


def show_one(row: Facts) -> None:
    unlimited = {limit: "none" for limit in ("capacity", "memory_limit") if row.get(limit) == 0}
    fields = list(output.labelled({name: row[name] for name in row if name not in _NOT_COUNTERS} | unlimited))
    for pid in row["processes"]:
        roles = [role for role in ("producer", "consumer") if pid in row.get(f"{role}_processes", ())]
        fields.append(("process", " ".join([str(pid), process(pid)[0], *(f"({role})" for role in roles)])))
    output.show_fields([*fields, *(("now", happening) for happening in happenings(row))])
