"""The decoded samples of an LMDB that follows a known convention."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmrt.datasets.base import Indices, View
from shmrt.datasets.contents import Contents
from shmrt.datasets.dataset import LMDBDataset
from shmrt.datasets.decoders import DECODERS, recognise
from shmrt.datasets.files import AnyPath
from shmrt.datasets.keys import Key, as_bytes
from shmrt.datasets.layouts import LAYOUTS, Shard, Table, arrange_all
from shmrt.datasets.positions import Positions
from shmrt.datasets.rows import Rows
from shmrt.errors import DatasetLayoutError, InvalidArgumentError

Step = str | Callable[[bytes], Any]
Steps = tuple[Step, ...]
PROBES = 8  # values looked at to choose a decoder
ITERATION_BATCH = 64
ITERATION_BYTES = 1 << 20


class LMDBSamples(View):
    """The samples in LMDB files, without their metadata records, decoded.

    `layout` is "caffe", "scene_text", "numbered" or "plain". `decode` is a decoder's name, a function of bytes, or a
    list of those to apply in turn. With "auto" they are detected, or `DatasetLayoutError` names the argument that
    settles it; nothing is unpickled unless `decode` says "pickle". `prefix` is what comes before the number in
    numbered keys, and `metadata` replaces the layout's list of keys to leave out. The rest is as for `LMDBDataset`.
    """

    def __init__(
        self,
        filenames: AnyPath | Iterable[AnyPath],
        layout: str = "auto",
        decode: Step | Sequence[Step] = "auto",
        *,
        prefix: Key = b"",
        metadata: Key | Iterable[Key] | None = None,
        db: Key | None = None,
        lock: bool | None = None,
        readahead: bool | None = None,
    ) -> None:
        if not isinstance(layout, str) or layout not in ("auto", *LAYOUTS):
            raise InvalidArgumentError(f"layout must be 'auto' or one of {list(LAYOUTS)}; got {layout!r}.")
        if prefix and layout != "auto" and LAYOUTS[layout].parts is None:
            raise InvalidArgumentError(f"prefix= is for numbered keys, which layout={layout!r} does not have.")
        steps = None if decode == "auto" else _checked_steps(decode)
        if metadata is not None:
            keys = metadata if isinstance(metadata, Iterable) and not isinstance(metadata, Key) else [metadata]
            metadata = tuple(as_bytes(key, "a metadata key") for key in keys)
        self._request: tuple[str, bytes, Any] = layout, as_bytes(prefix, "prefix"), metadata
        self._asked_steps = steps
        self._arranged: tuple[Contents, Rows] | None = None
        self.dataset = LMDBDataset(filenames, db, lock=lock, readahead=readahead)
        try:
            self._rows()
        except BaseException:
            self.dataset.close()
            raise

    @property
    def layout(self) -> str:
        return self._rows().layout

    @property
    def decode(self) -> Steps:
        """The decoders that are applied in turn; in scene text, to the image if there are any."""
        return next(steps for steps in self._rows().steps if steps)

    def _rows(self) -> Rows:
        contents, arranged = self.dataset._contents, self._arranged
        if arranged is None or arranged[0] is not contents or contents.closed:
            positions = contents.positions or contents.index()
            request = hashlib.blake2b(repr(self._request).encode(), digest_size=8).hexdigest()
            words = contents.share(f"samples {request}", lambda: self._arrange(contents, positions))
            number, length = words[:2].tolist()
            table = words[2:].reshape(length, -1) if len(words) > 2 else None
            layout = list(LAYOUTS)[number]
            steps = self._choose_steps(positions, layout, length, table)
            arranged = self._arranged = contents, Rows(positions, layout, length, table, steps)
        return arranged[1]

    def _arrange(self, contents: Contents, positions: Positions) -> list[NDArray[np.int64]]:
        layout, prefix, hidden = self._request
        spans = itertools.starmap(range, itertools.pairwise(positions.index.starts.tolist()))
        shards = [Shard(tree, positions, span, hidden) for tree, span in zip(contents.open(), spans, strict=True)]
        layout, table = arrange_all(shards, layout, prefix)
        head = np.array([list(LAYOUTS).index(layout), len(table)])
        return [head] if np.array_equal(table, np.arange(len(table))[:, None]) else [head, table]

    def _choose_steps(self, positions: Positions, layout: str, length: int, table: Table | None) -> list[Steps]:
        """The decoders of each part of a sample. `decode` is for the first part that is present."""
        asked = self._asked_steps or (None if LAYOUTS[layout].decode == "auto" else (LAYOUTS[layout].decode,))
        chosen: list[Steps] = []
        columns: list[Any] = [range(length)] if table is None else [column[column >= 0] for column in table.T]
        for part, present in enumerate(columns):
            probes = present[:: max(len(present) // PROBES, 1)][:PROBES]
            if not len(probes) and table is not None:
                chosen.append(())
            elif asked and (asked == ("raw",) or not any(chosen)):
                chosen.append(asked)
            else:
                formats = Counter(recognise(positions.record(position, False)) for position in probes)
                label: Steps = ("json",) if formats.keys() == {("json",)} else ("text",)
                chosen.append(label if part else self._agree(formats))
        return chosen

    def _agree(self, formats: Counter[tuple[str, ...]]) -> Steps:
        [(steps, count)] = formats.most_common(1) or [(("raw",), 0)]
        where = f"the values in {self.dataset.filenames[0]!r}"
        if steps[-1] == "pickle":
            raise DatasetLayoutError(
                f"{where} are pickles, and loading a pickle runs code. If you trust the file, pass "
                f"decode={steps if len(steps) > 1 else steps[0]!r}; otherwise decode='raw'."
            )
        if steps != ("raw",) and count < formats.total():
            names = sorted("+".join(steps) for steps in formats)
            raise DatasetLayoutError(f"{where} are of several formats: {names}. Pass decode='raw' or a function.")
        listed = self.dataset.get(b"__keys__") if steps == ("raw",) and count else None
        if listed and b"\xff\xff\xff\xff" in listed[:32]:  # how each message of an Arrow stream begins
            raise DatasetLayoutError(
                f"{where} were written by pyarrow.serialize, which pyarrow 12 removed. Pass decode='raw' for the "
                "bytes, or decode=pyarrow.deserialize with the pyarrow that wrote them."
            )
        return steps

    def __len__(self) -> int:
        return self._rows().length

    def __getitem__(self, index: int | slice) -> Any:
        if type(index) is slice:
            return self.read_batch(range(len(self))[index])
        return self._rows().one(index)

    def key(self, index: int) -> bytes:
        """The key of a sample's first record."""
        return self._rows().key(index)

    def read_batch(self, indices: Indices) -> list[Any]:
        """The samples at these positions, in the order given."""
        return self._rows().many(indices)

    __getitems__ = read_batch

    def __iter__(self) -> Iterator[Any]:
        everything = range(len(self))
        largest = self._rows().positions.index.totals.largest_value
        step = min(ITERATION_BYTES // (largest + 1) + 1, 1 if "image" in self.decode else ITERATION_BATCH)
        for start in everything[::step]:
            yield from self.read_batch(everything[start : start + step])

    def metadata(self) -> dict[bytes, bytes]:
        """The metadata records, undecoded. Of several files' records under one key, the first."""
        hidden = self._request[2]
        keys = LAYOUTS[self.layout].metadata if hidden is None else hidden
        return {key: value for key in keys if (value := self.dataset.get(key)) is not None}

    def refresh(self) -> None:
        """Move on to what the files hold now."""
        self.dataset.refresh()
        self._rows()

    def close(self) -> None:
        self.dataset.close()
        self._arranged = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_arranged": None}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.dataset!r}>"


def _checked_steps(decode: Step | Sequence[Step]) -> Steps:
    steps = tuple(decode) if isinstance(decode, list | tuple) else (decode,)
    if not steps or not all(callable(step) or (isinstance(step, str) and step in DECODERS) for step in steps):
        raise InvalidArgumentError(
            f"decode must be 'auto', one of {list(DECODERS)}, a function, or a list of those; got {decode!r}."
        )
    return steps
