"""The conventions by which samples are spread over an LMDB's records, and how to tell them apart."""

import contextlib
import json
import operator
import pickletools
import re
from collections.abc import Callable
from typing import NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from shmrt.datasets.decoders import decode_zlib, recognise
from shmrt.datasets.positions import Positions
from shmrt.datasets.tree import Cursor, Tree, find_first
from shmrt.errors import CorruptDataError, DatasetLayoutError

Table = NDArray[np.int64]  # for each sample, the position of each of its parts, or -1 where it has none
STRAY_KEYS = 8  # so few among numbered keys could well be metadata
CHUNK = 65536
COUNT_KEYS = (b"num-samples", b"__len__", b"length")
PRIVATE_KEYS = (b"__keys__", b"__len__", b"__order__", b"__metadata__")


class Layout(NamedTuple):
    parts: tuple[bytes, ...] | None  # what comes before the number in the key of each part; None for key order
    metadata: tuple[bytes, ...]
    decode: str = "auto"


LAYOUTS = {
    "caffe": Layout(None, (), "datum"),
    "scene_text": Layout((b"image-", b"label-"), (b"num-samples",)),
    "numbered": Layout((b"",), (*PRIVATE_KEYS, b"length", b"num-samples", b"nextid", b"deleted_ids", b"metadata")),
    "plain": Layout(None, PRIVATE_KEYS),
}


class Shard:
    """One file's records, which have the positions in `span`. `hidden` overrides a layout's metadata keys."""

    def __init__(self, tree: Tree, positions: Positions, span: range, hidden: tuple[bytes, ...] | None) -> None:
        self._trees, self._positions, self.span, self._hidden = [tree], positions, span, hidden
        self._numbers: dict[bytes, Table] = {}
        self.path: str = tree.snapshot.path

    def get(self, key: bytes) -> bytes | None:
        return find_first(self._trees, key)

    def numbers(self, prefix: bytes) -> Table:
        """For each record, the number that follows `prefix` in its key; -2 for one too long, and -1 for none."""
        if prefix not in self._numbers:
            chunks = [self.span[start : start + CHUNK] for start in range(0, len(self.span), CHUNK)]
            self._numbers[prefix] = np.concatenate([self._positions.key_numbers(chunk, prefix) for chunk in chunks])
        return self._numbers[prefix]

    def metadata(self, layout: str) -> list[bytes]:
        keys = LAYOUTS[layout].metadata if self._hidden is None else self._hidden
        return [key for key in keys if self.get(key) is not None]

    def detect(self) -> tuple[str, bytes]:
        """The layout, and what comes before each number."""
        [first] = self._positions.keys(self.span[:1])
        if re.fullmatch(rb"(image|label)-\d{9}", first) or any(map(self.get, (b"image-000000001", b"label-000000001"))):
            return "scene_text", b""
        probes = self._positions.records(self.span[:: len(self.span) // 2 + 1], False)
        if all(recognise(value, inflate=False) == ("datum",) for value in probes) and not self.metadata("plain"):
            return "caffe", b""
        metadata = self.metadata("numbered")
        others = np.flatnonzero(self.numbers(b"") < 0)
        numbered = len(self.span) - len(others)
        if len(others) <= len(metadata) + STRAY_KEYS:
            strays = [key for key in self._positions.keys(others + self.span.start) if key not in metadata]
            if not strays and (
                numbered or self._hidden is not None or self.declared_count() == 0 or b"nextid" in metadata
            ):
                return "numbered", b""
            if numbered > len(strays):
                raise self.ambiguity(
                    f"{numbered:,} of its keys are numbers, but not {strays}. Pass layout='numbered' if those are "
                    "metadata, or layout='plain' if every record is a sample"
                )
        if self._hidden is None and (count := _parse_count(self.get(b"length"))):
            samples = len(self.span) - len(metadata)
            if (size := re.fullmatch(rb"(\d+-)\d{5,}", first)) and samples % count == 0:
                if np.count_nonzero(self.numbers(size[1]) >= 0) == samples:
                    return "numbered", size[1]
                raise self.ambiguity(f"it holds each sample in several sizes. Pass one, such as prefix={size[1]!r}")
            if count == samples:
                raise self.ambiguity(
                    "its record b'length' could be a count or a sample. Pass metadata=['length'] to leave it out, or "
                    "layout='plain' to serve it"
                )
        return "plain", b""

    def ambiguity(self, cause: str) -> DatasetLayoutError:
        return DatasetLayoutError(f"cannot tell how {self.path!r} is laid out: {cause}.")

    def declared_count(self, layout: str = "numbered") -> int | None:
        keys = (key for key in self.metadata(layout) if key in COUNT_KEYS)
        return next((count for key in keys if (count := _parse_count(self.get(key))) is not None), None)

    def arrange(self, layout: str, prefix: bytes) -> Table:
        parts, metadata = LAYOUTS[layout].parts, self.metadata(layout)
        # Other metadata keys are no numbers, and so leave a numbered layout by themselves.
        hidden = [self._offset_of(key) for key in metadata if parts is None or key[-1:].isdigit()]
        if parts is None:
            return np.delete(np.arange(self.span.start, self.span.stop), hidden)[:, None]
        columns = [self._in_numeric_order(prefix + part, hidden) for part in parts]
        if len(columns) == 1:
            numbers, table = columns[0][0], columns[0][1][:, None]
        else:
            numbers = np.union1d(*(found for found, _ in columns))
            table = np.full((len(numbers), len(parts)), -1, np.int64)
            for part, (found, positions) in enumerate(columns):
                table[np.searchsorted(numbers, found), part] = positions
        if not len(table) and len(self.span) > len(metadata):
            raise DatasetLayoutError(
                f"no key in {self.path!r} is {prefix + parts[0]!r} followed by a number; the first is "
                f"{self._positions.keys(self.span[:1])[0]!r}. Check layout= and prefix=."
            )
        return table[~np.isin(numbers, self._deleted_ids())] if b"deleted_ids" in metadata else table

    def _offset_of(self, key: bytes) -> int:
        return operator.indexOf(Cursor(self._trees, values=False), key)

    def _in_numeric_order(self, prefix: bytes, hidden: list[int]) -> tuple[Table, Table]:
        numbers = self.numbers(prefix)
        numbers[hidden] = -1
        if numbers.min() == -2:
            [key] = self._positions.keys([self.span[numbers.argmin()]])
            raise DatasetLayoutError(
                f"the key {key!r} in {self.path!r} is a number of more than 18 digits, too long to sort by. "
                "Pass layout='plain' for the database's order, or name it in metadata= to leave it out."
            )
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        return numbers[order], order + self.span.start

    def _deleted_ids(self) -> Table:
        try:
            return np.array(json.loads(decode_zlib(self.get(b"deleted_ids") or b"")), np.int64)
        except Exception as error:
            raise CorruptDataError(
                f"the record b'deleted_ids' of {self.path!r} is no compressed JSON list of numbers ({error}). "
                "Pass metadata= without it to ignore it."
            ) from None


def _pickled_integer(value: bytes) -> object:
    """Reads the opcodes and runs none."""
    steps = [(code.name, argument) for code, argument, _ in pickletools.genops(value)]
    [(name, number)] = [step for step in steps if step[0] not in ("PROTO", "FRAME", "STOP")]
    return number if "INT" in name or "LONG" in name else None


def _parse_count(value: bytes | None) -> int | None:
    """A count as the conventions store it: in digits, pickled or as msgpack."""
    parsers: tuple[Callable[[bytes], object], ...] = (int, _pickled_integer, msgpack.unpackb)
    for parse in parsers if value and len(value) < 32 else ():
        with contextlib.suppress(ValueError, TypeError):
            if type(count := parse(value or b"")) is int:
                return count
    return None


def arrange_all(shards: list[Shard], layout: str, prefix: bytes) -> tuple[str, Table]:
    """The layout, detected if it is "auto", and the samples of all the files."""
    found: dict[str, str] = {}
    tables = []
    while shards:
        shard = shards.pop(0)  # so that its arrays are freed
        if not shard.span:
            continue
        name, start = (layout, prefix) if layout != "auto" else ("numbered", prefix) if prefix else shard.detect()
        tables.append(shard.arrange(name, start))
        found.setdefault(name, shard.path)
        if len(found) > 1:
            raise shard.ambiguity(f"the files differ: {found}. Pass layout= to read them all in one way")
        declared = shard.declared_count(name) if layout == "auto" else None
        # A count of one byte from "0" to "9" is also msgpack for 48 to 57.
        if declared is not None and len(tables[-1]) not in (declared, declared + 48 * (declared < 10)):
            raise shard.ambiguity(
                f"it declares {declared:,} samples but holds {len(tables[-1]):,}, so it may be unfinished. "
                f"Pass layout={name!r} to read those that are there"
            )
    name = next(iter(found), "plain" if layout == "auto" else layout)
    return name, np.concatenate(tables or [np.empty((0, len(LAYOUTS[name].parts or [b""])), np.int64)])
