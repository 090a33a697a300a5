"""Reading a snapshot, as a stream or by position."""

import io
import mmap
import operator
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Literal

import numpy as np

from shmrt.errors import CorruptDataError, InvalidArgumentError, InvalidTypeError, OutOfRangeError
from shmrt.snapshot import formats, index, layout, streams, tensors
from shmrt.snapshot import spec as specs
from shmrt.snapshot.index import blaming
from shmrt.snapshot.scratch import Scratch
from shmrt.tensor.dtypes import Array, spell_dtype

Order = Literal["round_robin", "sequential"]

_INT64 = tensors.code_of(np.dtype(np.int64))
_OVERRIDE = "If the snapshot was made with a shard_func, pass stored_index=False."


def read(path: layout.PathLike, *, order: Order = "round_robin", stored_index: bool | None = None) -> "Snapshot":
    """Open the snapshot that TensorFlow, or `write`, was given `path` for. Iterate over the result for its elements.

    `order` says how shards are merged: one element from each in turn, or one shard after another.
    `Dataset.snapshot` without a `shard_func` stores each element's position in front of it; `stored_index` says
    whether that is so. Left at None, a first component that counts through several shards in turn is left out, with a
    warning, and one that counts through a single shard raises.
    """
    return Snapshot(path, order=order, stored_index=stored_index)


class Snapshot:
    """The elements of a saved `tf.data.Dataset`. Iteration streams them; indexing serves a `Loader`.

    Tensors are new, writable arrays; scalars are NumPy scalars; strings are `bytes`. Damage raises `CorruptDataError`
    at the latest where the data would have ended. The object pickles to a small reference.
    """

    def __init__(
        self, path: layout.PathLike, *, order: Order = "round_robin", stored_index: bool | None = None
    ) -> None:
        if order not in ("round_robin", "sequential"):
            raise InvalidArgumentError(f'order must be "round_robin" or "sequential", not {order!r}.')
        self.path, self.order = layout.as_path(path), order
        self._folder, metadata, spec, self._shards = layout.find(self.path)
        self.run = self._folder / metadata.run_id
        self.version: int = metadata.version
        self._codes = tuple(metadata.dtype)
        self._count: int | None = metadata.num_elements if metadata.num_elements > 0 else None
        self._formats: dict[str, formats.Format] = {}
        self._table: Array | None = None
        self._files = [path for shard in self._shards for path in shard.files]
        self.compression = next((self._format(path).compression for path in self._files if os.path.getsize(path)), None)
        if stored_index is None:
            self._stride = self._find_stride() if metadata.graph_hash and self.version == 2 else 0
        else:
            self._stride = max(len(self._shards), 1) if stored_index else 0
        if self._stride:
            self._check_stored_index()
            if stored_index is None:
                self._report_doubt()
        self.spec = None if spec is None else self._read_spec(spec)
        with suppress(OSError):  # made now so that forked workers share it; streaming does without
            self._scratch  # noqa: B018

    @property
    def stored_index(self) -> bool:
        """Whether each stored element begins with its position, which is left out."""
        return bool(self._stride)

    @property
    def num_shards(self) -> int:
        return len(self._shards)

    def summary(self) -> dict[str, Any]:
        """What can be said without decoding elements, as plain values. Counts them if the snapshot does not say."""
        codes = self._codes[self.stored_index :]
        with blaming(self._folder / layout.METADATA):
            dtypes = ["variant" if code == tensors.VARIANT else spell_dtype(tensors.dtype_of(code)) for code in codes]
        return {
            "path": str(self.path),
            "version": self.version,
            "compression": self.compression,
            "shards": self.num_shards,
            "files": len(self._files),
            "file_bytes": sum(map(os.path.getsize, self._files)),
            "elements": len(self),
            "dtypes": dtypes,
            "spec": None if self.spec is None else repr(self.spec),
            "stored_index": self.stored_index,
        }

    def __iter__(self) -> Iterator[Any]:
        counts = dict.fromkeys(self._files, 0)
        buffered = streams.buffer_size(self.num_shards if self.order == "round_robin" else 1)
        with streams.Threads() as pool:
            shards = [self._elements(shard, buffered, pool, counts) for shard in self._shards]
            yield from _round_robin(shards) if self.order == "round_robin" and len(shards) > 1 else chain(*shards)
        self._check_counts(counts)

    def __len__(self) -> int:
        """The number of elements: as recorded, or else counted once by passing over the files."""
        if self._count is None:
            self._count = sum(map(len, self._scan(None)))
        return self._count

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return self.__getitems__(range(len(self._index()))[position])
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Iterable[Any]) -> list[Any]:
        """The elements at `positions`, counted in the order of iteration.

        The first call, in whichever process, indexes the files for all copies of this object. It also expands
        compressed files into an unnamed file in the temporary folder.
        """
        table = self._index()
        try:
            rows = table[[operator.index(position) for position in positions]].tolist()
        except TypeError as error:
            raise InvalidTypeError(f"a position is an integer: {error}.") from None
        except (IndexError, OverflowError):
            raise OutOfRangeError(f"a position is out of range for {len(table):,} elements.") from None
        by_file: dict[int, list[int]] = {}
        for slot, row in enumerate(rows):
            by_file.setdefault(row[0], []).append(slot)
        elements: list[Any] = [None] * len(rows)
        for number, slots in by_file.items():
            path = self._files[number]
            form, finish = self._format(path), self._finish
            with blaming(path):
                fd = os.dup(self._scratch.fd) if form.stream_compression else os.open(path, os.O_RDONLY)
                try:
                    for slot in slots:
                        _, stored_position, offset, size = rows[slot]
                        components = form.read(io.BytesIO(os.pread(fd, size, offset)))
                        if components is None:
                            raise CorruptDataError("it has been cut short")
                        elements[slot] = finish(components, stored_position)
                finally:
                    os.close(fd)
        return elements

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_finish"} | {"_table": None}

    def __repr__(self) -> str:
        return f"<Snapshot {str(self.path)!r}, version {self.version}, {self.num_shards} shards>"

    def _format(self, path: str) -> formats.Format:
        if path not in self._formats:
            with blaming(path):
                self._formats[path] = formats.detect(path, self.version, self._codes)
        return self._formats[path]

    def _read_spec(self, data: bytes) -> Any:
        with blaming(self._folder / layout.SPEC):
            spec = specs.decode(data)
            leaves, codes = specs.leaves(spec), self._codes[self.stored_index :]
            stored = [code if code == tensors.VARIANT else tensors.code_of(tensors.dtype_of(code)) for code in codes]
            if [leaf.code for leaf in leaves] != stored:
                raise CorruptDataError(f"its components do not match the dtypes in {layout.METADATA}")
        return spec

    @cached_property
    def _finish(self) -> Callable[[list[Any], int], Any]:
        """Makes an element from its stored components and the position that the first of them may hold."""
        stride, adapters = self._stride, [specs.adapter(leaf) for leaf in specs.leaves(self.spec)]
        build, adapts = tuple if self.spec is None else specs.builder(self.spec), any(adapters)

        def finish(components: list[Any], position: int) -> Any:
            if stride and not _is_position(stored := components.pop(0), position):
                raise CorruptDataError(f"element {position} has the stored position {stored}. {_OVERRIDE}")
            return build(iter(specs.adapted(components, adapters) if adapts else components))

        return finish

    def _elements(
        self, shard: layout.Shard, buffered: int, pool: streams.Threads, counts: dict[str, int]
    ) -> Iterator[Any]:
        position, stride, finish = shard.number, self._stride, self._finish
        for path in shard.files:
            form, count = self._format(path), 0
            with blaming(path):
                stream = streams.open_stream(path, form.stream_compression, buffered, pool)
                while (components := form.read(stream)) is not None:
                    yield finish(components, position)
                    position += stride
                    count += 1
            counts[path] = count

    def _find_stride(self) -> int:
        """The number of shards that stored positions were dealt out to, or 0 if the first component is no position."""
        if len(self._codes) < 2 or self._codes[0] != _INT64 or not self._shards:
            return 0
        strides = set()
        for number, (path, *_) in self._shards:
            form = self._format(path)
            with blaming(path):
                stream = streams.open_stream(path, form.stream_compression)
                leading = [components[0] for components in islice(iter(partial(form.read, stream), None), 2)]
            if leading and not _is_position(leading[0], number):
                return 0
            strides |= {int(second) - number if np.ndim(second) == 0 else 0 for second in leading[1:]}
        at_least = max(shard.number for shard in self._shards) + 1
        stride = strides.pop() if strides else at_least
        return stride if not strides and stride >= at_least else 0

    def _check_stored_index(self) -> None:
        if len(self._codes) < 2 or self._codes[0] != _INT64:
            raise InvalidArgumentError(f"the elements of {self.path} do not begin with an int64 position.")
        if self._shards and (numbers := {shard.number for shard in self._shards}) and len(numbers) < self._stride:
            missing = next(number for number in range(self._stride) if number not in numbers)
            raise CorruptDataError(f"{layout.data_file(self.run, missing)} is missing. {_OVERRIDE}")

    def _report_doubt(self) -> None:
        """`snapshot()` is `enumerate()` and a `shard_func` of position modulo CPUs, which a user can write too."""
        doubt = (
            f"the first component in {self.path} counts 0, 1, 2 and so on, and the files do not say whose it is. Pass "
            "stored_index=False if Dataset.snapshot was given a shard_func, and stored_index=True if it was not."
        )
        if self._stride == 1:  # any numbered data in one shard looks like this, and few machines have one CPU
            raise InvalidArgumentError(doubt)
        warnings.warn(f"{doubt} It is taken for TensorFlow's own, and left out.", stacklevel=4)

    def _check_counts(self, counts: dict[str, int]) -> None:
        """A file that was cut between two elements is valid by itself, so compare it with all else that is known."""
        total = sum(counts.values())
        if self._count not in (None, total):
            fewest = sorted(counts, key=counts.__getitem__)[:8]
            files = ", ".join(f"{path} has {counts[path]:,}" for path in fewest)
            raise CorruptDataError(
                f"{self._folder / layout.METADATA} promises {self._count:,} elements, but its {self.num_shards} shards "
                f"hold {total:,}: a shard is missing from {self.run}, or a file is cut short ({files})."
            )
        for path, count in counts.items():
            if not count and self.version == 2:  # a file is made only to write an element
                raise CorruptDataError(f"{path} holds no element: it has been cut short.")
        if self._stride:
            in_shard = [sum(counts[path] for path in shard.files) for shard in self._shards]
            last = max((count - 1) * self._stride + number for number, count in enumerate(in_shard or [0]))
            for shard, count in zip(self._shards, in_shard, strict=True):
                if shard.number + count * self._stride < last:
                    raise CorruptDataError(f"{shard.files[-1]} is cut short: other shards hold later elements.")

    def _scan(self, store: index.Store | None) -> list[Array]:
        spans = index.scan(self._files, self._format, store)
        self._check_counts(dict(zip(self._files, map(len, spans), strict=True)))
        return spans

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch()

    def _index(self) -> Array:
        """For each element in order: the number of its file, its stored position, its offset and its size."""
        if self._table is None:
            start, stop = self._scratch.fill_once(self._build_table)
            memory = mmap.mmap(self._scratch.fd, 0, prot=mmap.PROT_READ)
            self._table = np.frombuffer(memoryview(memory)[start:stop], np.int64).reshape(-1, 4)
        return self._table

    def _build_table(self, store: index.Store) -> Array:
        spans = self._scan(store)
        table, turns = np.empty((sum(map(len, spans)), 4), np.int64), np.empty(sum(map(len, spans)), np.int64)
        files, row = enumerate(spans), 0
        for shard in self._shards:
            first = row
            for number, found in islice(files, len(shard.files)):
                table[row : row + len(found), 0], table[row : row + len(found), 2:] = number, found
                row += len(found)
            turns[first:row] = np.arange(row - first)
            table[first:row, 1] = shard.number + turns[first:row] * self._stride if self._stride else 0
        if self.order == "round_robin" and self.num_shards > 1:
            table = table[np.argsort(turns, kind="stable")]
        return table.reshape(-1).view(np.uint8)


def _is_position(component: Any, position: int) -> bool:
    return type(component) is np.int64 and int(component) == position


def _round_robin(iterators: list[Iterator[Any]]) -> Iterator[Any]:
    waiting = deque(iterators)
    while waiting:
        iterator = waiting.popleft()
        for element in iterator:
            waiting.append(iterator)
            yield element
            break
