"""`shmrt inspect`: what an LMDB or a dataset snapshot holds. Values are shown, never unpickled."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import shmrt
from shmrt.cli import output
from shmrt.errors import InvalidArgumentError, ShmrtError

_SHOWN = 60  # bytes or characters of a value
_ITEMS = 6  # of an array or a nest


def describe(path: Path, db: str | None, samples: int) -> dict[str, Any]:
    is_lmdb = not path.is_dir() or (path / "data.mdb").exists()
    is_snapshot = not is_lmdb and any(any(path.glob(f"{level}snapshot.metadata")) for level in ("", "*/"))
    if is_snapshot and db is not None:
        raise InvalidArgumentError(f"--db names a part of an LMDB, and {str(path)!r} is a snapshot.")
    with output.progress("Reading"):
        return _snapshot(path, samples) if is_snapshot else _lmdb(path, db, samples)


def _lmdb(path: Path, db: str | None, samples: int) -> dict[str, Any]:
    with shmrt.LMDBDataset(path, db) as dataset:
        facts = {"format": "LMDB", "path": str(path), **dataset.summary(), **_convention(path, db)}
        facts["samples"] = [
            {"key": key, "value_bytes": len(value), "preview": _preview(value)}
            for key, value in islice(dataset, samples)
        ]
    return facts


def _convention(path: Path, db: str | None) -> dict[str, Any]:
    """What `LMDBSamples` makes of the file, or what it would need to be told."""
    facts: dict[str, Any] = dict.fromkeys(("layout", "sample_count", "decode", "note"))
    try:
        with shmrt.LMDBSamples(path, decode="raw", db=db) as raw:
            facts |= {"layout": raw.layout, "sample_count": len(raw)}
            with shmrt.LMDBSamples(path, db=db) as decoded:
                facts["decode"] = list(decoded.decode)
    except ShmrtError as error:
        facts["note"] = f"LMDBSamples: {error}"
    return facts


def _snapshot(path: Path, samples: int) -> dict[str, Any]:
    from shmrt.snapshot import read  # it needs an extra

    snapshot = read(path, stored_index=False)  # show every component that is stored
    previews = [{"key": position, "preview": _preview(item)} for position, item in enumerate(islice(snapshot, samples))]
    return {"format": "snapshot", **snapshot.summary(), "samples": previews}


def _preview(value: Any) -> str:
    """The start of a value, on one line."""
    if isinstance(value, bytes | str):
        return repr(value[:_SHOWN]) + "..." * (len(value) > _SHOWN)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} [{_some(value.flat, value.size)}]"
    if isinstance(value, Mapping):
        fields = [f"{name}: {_preview(item)}" for name, item in islice(value.items(), 4 * _ITEMS)]
        return "{" + ", ".join(fields + ["..."] * (len(value) > len(fields))) + "}"
    if isinstance(value, tuple | list):
        return f"({_some(value, len(value))})"
    return re.sub(r"\s+", " ", str(value))


def _some(items: Any, count: int) -> str:
    return ", ".join([*map(_preview, islice(items, _ITEMS)), *["..."] * (count > _ITEMS)])


def show(facts: dict[str, Any]) -> None:
    fields = list(output.labelled({name: value for name, value in facts.items() if name != "samples"}))
    for sample in facts["samples"]:
        weight = f" ({output.size(sample['value_bytes'])})" if "value_bytes" in sample else ""
        fields.append(("sample", f"{sample['key']!r}{weight}: {sample['preview']}"))
    output.show_fields(fields)
