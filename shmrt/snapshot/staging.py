"""Saving a staging map's entries as a snapshot of `(key, value)` elements, and restoring them.

Values that TensorFlow's tensors hold exactly, in one nesting, are saved as they are. Otherwise every value is saved
encoded: as a vector of strings with the codec's structure, then the dtypes and shapes of its arrays in msgpack, then
each array's bytes. A note in the run's folder says which, and keeps the map's declared components.
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgpack
import numpy as np

from shmrt.errors import (
    CorruptDataError,
    DuplicateKeyError,
    InvalidArgumentError,
    InvalidTypeError,
    KeySkippedError,
    PeerDiedError,
    StagingFinishedError,
    WaitTimeoutError,
)
from shmrt.memory.waiting import deadline_after
from shmrt.paths import naming
from shmrt.snapshot import layout, tensors
from shmrt.snapshot import spec as specs
from shmrt.snapshot.index import blaming
from shmrt.snapshot.reader import Snapshot
from shmrt.snapshot.writer import write_run
from shmrt.staging.map import OrderedStagingMap
from shmrt.tensor.dtypes import Array, DType, as_dtype, spell_dtype
from shmrt.tensor.nest import flatten, unflatten
from shmrt.tensor.ragged import RaggedTensor
from shmrt.tensor.sparse import SparseTensor

NOTE, NOTE_VERSION = "staging.json", 1
KEPT_BYTES = 1 << 26  # a smaller snapshot is read once and kept while it is checked; a larger one is read twice
CLAIM_POLL_SECONDS = 0.02  # a claim that fails wakes the saver, but one that is completed does not


class _NeedsEncoding(Exception):
    pass


def save_staging(path: layout.PathLike, staging: OrderedStagingMap, *, timeout: float | None = 30) -> int:
    """Save the entries of `staging`, in order of key, and return their number. The map is unchanged.

    Every entry that is in the map from the start of the call to its end is saved. So a claimed one is waited for, up to
    `timeout`, to see whether it comes back. One that lacks some components raises.
    """
    if not isinstance(staging, OrderedStagingMap):
        raise InvalidTypeError(f"expected an OrderedStagingMap, not a {type(staging).__name__}.")
    if incomplete := staging.incomplete_size():
        raise InvalidArgumentError(f"{incomplete:,} entries of {staging!r} lack components. Complete them first.")
    deadline_after(timeout)  # refuses a bad one even where nothing is claimed
    dtypes = staging.dtypes and [spell_dtype(dtype) for dtype in staging.dtypes]
    note = {"version": NOTE_VERSION, "dtypes": dtypes, "shapes": staging.shapes, "names": staging.names}

    def save(elements: Iterator[Any], encoded: bool) -> int:
        with layout.new_run(layout.as_path(path)) as run:
            with naming(run / NOTE, "write"):
                (run / NOTE).write_text(json.dumps(note | {"encoded": encoded}))
            return write_run(run, elements, version=2, compression=None, shards=1)

    with suppress(_NeedsEncoding):
        return save(_as_they_are(_entries(staging, timeout), staging.dtypes is not None), encoded=False)
    return save(((key, _encode(value)) for key, value in _entries(staging, timeout)), encoded=True)


def restore_staging(
    path: layout.PathLike,
    staging: OrderedStagingMap | None = None,
    *,
    allow_pickle: bool = False,
    timeout: float | None = 0,
    **options: Any,
) -> OrderedStagingMap:
    """Put the entries that `save_staging` wrote, or any snapshot's `(key, value)` elements, into a map. Returns it.

    Without `staging`, the map is `OrderedStagingMap(**options)` with the saved dtypes, shapes and names. The whole
    snapshot and its keys are checked before the first put. Each put waits up to `timeout` for room.
    Values that needed pickling are loaded only with `allow_pickle=True`, since a pickle can run any code.
    """
    if staging is not None and options:
        raise InvalidArgumentError(f"the options {sorted(options)} are for a new map, but a map was given.")
    data = Snapshot(path)
    note = _read_note(data)
    keys: set[int] = set()
    entries = partial(_saved_entries, data, note["encoded"], allow_pickle)
    kept = list(entries()) if not data.compression and data.summary()["file_bytes"] <= KEPT_BYTES else None
    for key, _ in kept or entries():
        if key in keys:
            raise DuplicateKeyError(f"{data.path} has the key {key} twice.")
        keys.add(key)
    if staging is None:
        staging = OrderedStagingMap(**{setting: note[setting] for setting in ("dtypes", "shapes", "names")} | options)
    if taken := keys.intersection(staging.keys()):
        raise DuplicateKeyError(f"{staging!r} has {len(taken):,} of the saved keys already, such as {min(taken)}.")
    if timeout == 0 and 0 < staging.capacity < len(staging) + len(keys):
        raise InvalidArgumentError(
            f"{len(keys):,} more entries do not fit in {staging!r}, whose capacity is {staging.capacity:,}. "
            "Pass a timeout if consumers will make room."
        )
    for key, value in kept or entries():
        staging.put(key, value, timeout=timeout)
    return staging


def _entries(staging: OrderedStagingMap, timeout: float | None) -> Iterator[tuple[int, Any]]:
    present = set(staging.keys(claimed=True))
    for key in sorted(present):
        deadline, patience = deadline_after(timeout), 0.0
        while key in present:
            try:
                value = staging.peek(key, timeout=patience)
            except (WaitTimeoutError, StagingFinishedError, KeySkippedError, PeerDiedError) as error:
                present, patience = set(staging.keys(claimed=True)), CLAIM_POLL_SECONDS
                if key in present and time.monotonic_ns() >= deadline:
                    raise WaitTimeoutError(
                        f"key {key} of {staging!r} is still claimed after {timeout} s, and may yet come back, so "
                        "nothing was saved. Save outside the claim, or pass a longer timeout."
                    ) from None
                if not isinstance(error, WaitTimeoutError) and key in present:  # that peek did not wait
                    time.sleep(patience)
            else:
                yield key, value
                break


def _as_they_are(entries: Iterator[tuple[int, Any]], declared: bool) -> Iterator[tuple[int, Any]]:
    first = None
    for key, value in entries:
        outline = _outline(value, declared, depth=1)
        if outline != (first := first or outline):
            raise _NeedsEncoding
        yield key, value


def _outline(value: Any, declared: bool, depth: int) -> Any:
    """The nesting and dtypes of a value that a snapshot gives back exactly. A declared map itself restores the order of
    its names, and makes 0-d arrays of scalars.
    """
    cls = type(value)
    if cls is tuple and depth < specs.MAX_DEPTH:
        return cls, [_outline(item, declared, depth + 1) for item in value]
    if cls is dict and depth < specs.MAX_DEPTH and all(type(key) is str and key.isprintable() for key in value):
        if not declared and list(value) != sorted(value):
            raise _NeedsEncoding
        return cls, {key: _outline(item, declared, depth + 1) for key, item in value.items()}
    if cls is SparseTensor:
        return cls, _outline(value.values, declared, depth)
    if cls is RaggedTensor and len({splits.dtype for splits in value.nested_row_splits}) == 1:
        return cls, value.ragged_rank, value.row_splits.dtype, _outline(value.flat_values, declared, depth)
    if value is None or cls is bytes:
        return cls
    is_tensor = (value.ndim or declared) if cls is np.ndarray else isinstance(value, (np.number, np.bool_))
    if is_tensor and value.dtype.kind == "O":
        if all(type(item) is bytes for item in value.flat):
            return cls, value.dtype
    elif is_tensor and _is_kept(value.dtype, value.dtype.type):
        return cls, value.dtype
    raise _NeedsEncoding


@lru_cache
def _is_kept(dtype: DType, scalar: type) -> bool:
    """Equal dtypes can have different scalars, as `long` and `longlong` do."""
    try:
        return dtype.isnative and tensors.dtype_of(tensors.code_of(dtype)).type is scalar
    except InvalidTypeError:
        return False


def _encode(value: Any) -> Array:
    structure, arrays, _ = flatten(value)
    described = msgpack.packb([(array.dtype.str, array.shape) for array in arrays])
    return np.array([structure, described, *(array.tobytes() for array in arrays)], object)


def _decode(strings: Any, allow_pickle: bool) -> Any:
    structure, described, *contents = strings
    arrays = [
        np.frombuffer(bytearray(content), as_dtype(dtype)).reshape(shape)
        for (dtype, shape), content in zip(msgpack.unpackb(described), contents, strict=True)
    ]
    return unflatten(structure, arrays, allow_pickle)


def _read_note(data: Snapshot) -> dict[str, Any]:
    note = {"version": NOTE_VERSION, "encoded": False, "dtypes": None, "shapes": None, "names": None}
    if (data.run / NOTE).exists():
        with blaming(data.run / NOTE):
            note |= json.loads(layout.read_small_file(data.run / NOTE))
            if note["version"] != NOTE_VERSION:
                raise CorruptDataError(f"it has version {note['version']}, from a later release of shmrt")
    return note


def _saved_entries(data: Snapshot, encoded: bool, allow_pickle: bool) -> Iterator[tuple[int, Any]]:
    for element in data:
        if not (isinstance(element, tuple) and len(element) == 2 and isinstance(element[0], np.signedinteger)):
            raise InvalidTypeError(f"the elements of {data.path} are not pairs of an integer key and a value.")
        key, value = element
        if encoded:
            try:
                value = _decode(value, allow_pickle)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"cannot restore key {key} from {data.path}: {error}") from error
            except (ValueError, TypeError, LookupError) as error:
                raise CorruptDataError(f"cannot restore key {key} from {data.path}: {error!r}") from error
        yield int(key), value
