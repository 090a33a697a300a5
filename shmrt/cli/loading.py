"""`shmrt load`: fills a new table or replaces the contents of one in use. If it fails, nothing has changed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shmrt
from shmrt.cli import naming, output, parquet, tables, vocabulary
from shmrt.errors import InvalidArgumentError, ResourceExistsError, ResourceMismatchError

_PARQUET = b"PAR1\x15"  # what such a file starts with
_NOT_VOCABULARIES = (".csv", ".tsv", ".json", ".jsonl")


def load(name: str, container: str, file: Path, *, key: str | None, value: str | None, encoding: str) -> dict[str, Any]:
    if not name:
        raise InvalidArgumentError("NAME cannot be empty.")
    with file.open("rb") as stream, output.progress("Loading"):
        start, warnings = stream.peek(), list[str]()
        if start.startswith(_PARQUET) or file.suffix == ".parquet":
            facts = _load_columns(name, container, *parquet.read_columns(file, key, value))
        elif (key, value) != (None, None):
            raise InvalidArgumentError(f"--key and --value name Parquet columns, and {str(file)!r} is no Parquet file.")
        elif tables.is_saved_table(file, start):
            create = partial(shmrt.DenseHashTable.load, file)
            facts = _create_or_refill(name, container, create, lambda table: table.restore(file))
        elif file.suffix.lower() in _NOT_VOCABULARIES:
            raise InvalidArgumentError(
                f"{str(file)!r} is not a saved table or Parquet. Convert it, or name it .txt if it is a vocabulary."
            )
        else:
            tokens, warnings = vocabulary.read_tokens(stream.read(), encoding, str(file))
            schema = {"key_dtype": str, "value_dtype": "int64"}
            facts = _load_columns(name, container, schema, tokens, np.arange(len(tokens)))
    return facts | {"warnings": warnings}


def _load_columns(name: str, container: str, schema: dict[str, Any], keys: Any, values: Any) -> dict[str, Any]:
    create = partial(shmrt.DenseHashTable, **schema, data=(keys, values))
    return _create_or_refill(name, container, create, lambda table: table.replace(keys, values))


def _create_or_refill(
    name: str, container: str, create: Callable[..., Any], refill: Callable[[Any], None]
) -> dict[str, Any]:
    """A table that exists keeps its identity, so that open handles go on working."""
    try:
        table, replaced = create(shared_name=name, container=container, if_exists="error"), False
    except ResourceExistsError:
        table, replaced = tables.open_table(name, container, readonly=False), True
    with table:
        try:
            if replaced:
                refill(table)
        except (InvalidArgumentError, ResourceMismatchError) as error:
            raise ResourceMismatchError(
                f"the file does not fit the table {naming.quote(name, container)}, which is unchanged: "
                f"{str(error).rpartition('. ')[0] or str(error).rstrip('.')}. Use another name, or `shmrt rm` it first."
            ) from None
        counters = table.stats()
    facts = {"shared_name": name, "container": container, "replaced": replaced, "entries": counters["size"]}
    return facts | {"shared_bytes": counters["shared_bytes"]}


def show(facts: dict[str, Any]) -> None:
    entries, table = (
        output.counted(facts["entries"], "entry", "entries"),
        naming.quote(facts["shared_name"], facts["container"]),
    )
    done = f"Replaced the contents of {table} with" if facts["replaced"] else f"Created {table} with"
    for line in (f"{done} {entries} ({output.size(facts['shared_bytes'])}).", *facts["warnings"]):
        output.say(line)
