"""`shmrt get` and `shmrt save`."""

import os
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import shmrt
from shmrt.cli import naming, output
from shmrt.errors import (
    InvalidArgumentError,
    MissingKeyError,
    PathExistsError,
    ResourceMismatchError,
    ResourceNotFoundError,
)
from shmrt.tensor.dtypes import item_type


def is_saved_table(file: Path, start: bytes) -> bool:
    return start.startswith(b"PK\x03\x04") or file.suffix == ".npz"


def open_table(name: str, container: str, *, readonly: bool) -> shmrt.DenseHashTable:
    try:
        found = shmrt.attach(name, container, readonly=readonly)
    except ResourceNotFoundError:
        raise naming.not_found(name, container) from None
    if not isinstance(found, shmrt.DenseHashTable):
        found.close()
        raise ResourceMismatchError(f"{naming.quote(name, container)} is not a table: its kind is {found.kind}.")
    return found


def get(name: str, container: str, key: str) -> Any:
    with open_table(name, container, readonly=True) as table:
        typed = _typed_key(table, key)
        try:
            value = table[typed]
        except KeyError:
            raise MissingKeyError(f"the table {naming.quote(name, container)} has no key {key!r}.") from None
        if table.value_dtype in (np.float16, np.float32):  # so that 0.1 is not printed as 0.10000000149011612
            return np.asarray(value, table.value_dtype).astype(str).astype(float).tolist()
        return value


def _typed_key(table: shmrt.DenseHashTable, text: str) -> Any:
    if kind := item_type(table.key_dtype):
        return text if kind is str else os.fsencode(text)
    try:
        numbers = [int(part) for part in text.strip("[]()").split(",")]
        return np.array(numbers, table.key_dtype).reshape(table.key_shape)[()]
    except (ValueError, OverflowError):
        form = f" vectors of shape {table.key_shape}, written with commas" if table.key_shape else ""
        raise InvalidArgumentError(f"{text!r} is no key here: the keys are {table.key_dtype}{form}.") from None


def show_value(value: Any) -> None:
    """Text and bytes go into a pipe exactly as they are. Everything else is written as JSON."""
    if not isinstance(value, str | bytes):
        print(value if isinstance(value, float | complex) else output.as_json(value), flush=True)
    elif sys.stdout.isatty():
        output.say(value if isinstance(value, str) else value.decode(errors="backslashreplace"))
    else:
        sys.stdout.buffer.write((value.encode(errors="surrogatepass") if isinstance(value, str) else value) + b"\n")
        sys.stdout.flush()


def save(name: str, container: str, file: Path) -> dict[str, Any]:
    if file.is_file() and file.stat().st_size and not zipfile.is_zipfile(file):
        raise PathExistsError(f"{str(file)!r} exists and is no saved table. Remove it, or save under another name.")
    with open_table(name, container, readonly=True) as table, output.progress("Saving"):
        table.save(file)
        return {"file": str(file), "entries": len(table), "file_bytes": file.stat().st_size}


def show_saved(facts: dict[str, Any]) -> None:
    entries = output.counted(facts["entries"], "entry", "entries")
    output.say(f"Saved {entries} to {facts['file']!r} ({output.size(facts['file_bytes'])}).")
