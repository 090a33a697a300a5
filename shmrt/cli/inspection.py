"""`shmrt inspect`: what an LMDB, a dataset snapshot or a saved table holds. Values are shown, never unpickled."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import shmrt
from shmrt.cli import output, tables
from shmrt.errors import InvalidArgumentError, ShmrtError
from shmrt.ray.saves import MANIFEST, Save
from shmrt.table.files import SavedTable
from shmrt.table.schema import codecs

_SHOWN = 60  # bytes or characters of a value
_ITEMS = 6  # of an array or a nest


def describe(path: Path, db: str | None, samples: int) -> dict[str, Any]:
    form = _format_of(path)
    if form != "LMDB" and db is not None:
        raise InvalidArgumentError(f"--db names a part of an LMDB, and {str(path)!r} is a {form}.")
    with output.progress("Reading"):
        if form == "LMDB":
            return _lmdb(path, db, samples)
        return _snapshot(path, samples) if form == "snapshot" else _saved_table(path, samples)


def _format_of(path: Path) -> str:
    """What is nothing else counts as an LMDB, whose reader says what is wrong with it."""
    if path.is_file():
        with path.open("rb") as stream:
            return "saved table" if tables.is_saved_table(path, stream.peek()) else "LMDB"
    if (path / "data.mdb").exists():
        return "LMDB"
    if any(any(path.glob(f"{level}snapshot.metadata")) for level in ("", "*/")):
        return "snapshot"
    return "saved table" if (path / MANIFEST).exists() and any(path.glob("shard-*.npz")) else "LMDB"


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


def _saved_table(path: Path, samples: int) -> dict[str, Any]:
    """A file of `DenseHashTable.save`, or a folder of `ShardedTable.save`."""
    save, entries, first = Save.open(path), 0, list[dict[str, Any]]()
    for file in save.files:
        with closing(SavedTable(file)) as saved:
            entries += saved.count
            first += islice(_entries(saved), samples - len(first))
    keys, values = codecs(save.spec())
    return {
        "format": "saved table",
        "path": str(path),
        "shards": len(save.files) if save.is_folder else None,
        "file_bytes": sum(Path(file).stat().st_size for file in save.files),
        "entries": entries,
        "keys": keys.name,
        "values": values and values.name,
        "default_value": _preview(values.default()) if values and values.has_default else None,
        "next_id": save.next_id if values and values.is_integer and not values.shape else None,
        "samples": first,
    }


def _entries(saved: SavedTable) -> Iterator[dict[str, Any]]:
    sides = [codec for codec in codecs(saved.spec) if codec is not None]
    for batch in saved.batches():
        keys, *values = (codec.to_array(codec.pack(items)) for codec, items in zip(sides, batch, strict=False))
        for row in range(len(keys)):
            yield {"key": keys[row : row + 1].tolist()[0], "preview": _preview(values[0][row]) if values else ""}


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
        fields.append(("sample", f"{sample['key']!r:.200}{weight}: {sample['preview']}".removesuffix(": ")))
    output.show_fields(fields)
