"""What every kind of table has in common, wherever its entries lie."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from shmrt.errors import InvalidArgumentError, InvalidTypeError
from shmrt.tensor.dtypes import Array, DType, Shape

KINDS = ("key_dtype", "key_shape", "value_dtype", "value_shape")


class Table(Mapping[Any, Any]):
    """A subclass sets `_spec`, and the two `codecs` of it."""

    _spec: dict[str, Any]
    _keys: Any
    _values: Any  # None in a set of keys

    @property
    def key_dtype(self) -> DType:
        """For `str` and `bytes` this is an object dtype that remembers which, so it can be given to another table."""
        return self._keys.dtype

    @property
    def key_shape(self) -> Shape:
        return self._keys.shape

    @property
    def value_dtype(self) -> DType | None:
        """None for a set of keys."""
        return None if self._values is None else self._values.dtype

    @property
    def value_shape(self) -> Shape:
        return () if self._values is None else self._values.shape

    @property
    def default_value(self) -> Any:
        """What `lookup` gives for a missing key. None if the table has no default."""
        return None if self._values is None else self._values.default()

    def _first_other_kind(self, spec: dict[str, Any]) -> str | None:
        """The first setting by which the entries of a table with `spec` would not fit this one."""
        return next((setting for setting in KINDS if spec[setting] != self._spec[setting]), None)


def spec_of(table: Table) -> dict[str, Any]:
    return table._spec


def codecs_of(table: Table) -> tuple[Any, Any]:
    return table._keys, table._values


class WritableTable(Table, MutableMapping[Any, Any]):
    @abstractmethod
    def insert(self, keys: Any, values: Any = None) -> None: ...

    @abstractmethod
    def export(self) -> tuple[Array, Any]: ...

    @abstractmethod
    def export_batches(self) -> Iterator[tuple[Array, Any]]: ...

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Insert the entries of a mapping, or pairs of key and value, as one batch."""
        if isinstance(other, WritableTable) and not more:
            self.insert(*other.export())
        elif isinstance(other, dict) and not more:
            self.insert(list(other), self._listed(list(other.values())))
        else:
            pairs = [*(other.items() if hasattr(other, "keys") else other), *more.items()]
            self.insert([key for key, _ in pairs], self._listed([value for _, value in pairs]))

    def _listed(self, values: list[Any]) -> list[Any] | None:
        return None if self._values is None and all(value is None for value in values) else values

    def _batches(self, data: Any) -> Iterator[tuple[Any, Any]]:
        is_pair = isinstance(data, tuple) and len(data) == 2 and (self._values is not None or data[1] is None)
        if isinstance(data, WritableTable):
            yield from data.export_batches()
        elif isinstance(data, Mapping):
            yield list(data), self._listed(list(data.values()))
        elif is_pair:
            if all(isinstance(half, tuple) and len(half) == 2 for half in data):
                raise InvalidArgumentError(
                    "two pairs could be keys and values, or two batches. Make the keys, or the batches, a list."
                )
            yield data
        elif self._values is None and not isinstance(data, Iterator):
            yield data, None
        elif hasattr(data, "index") and hasattr(data, "iloc"):  # pandas
            yield data.index, data
        else:
            for batch in data if isinstance(data, Iterable) else [None]:
                if not (
                    isinstance(batch, Mapping) or self._values is None or (isinstance(batch, tuple) and len(batch) == 2)
                ):
                    raise InvalidTypeError(
                        "the contents must be a tuple (keys, values), a mapping, or an iterable of such batches; "
                        f"got {data!r:.80}."
                    )
                yield from self._batches(batch)
