# cython: language_level=3
# mypy: disable-error-code="attr-defined, arg-type, assignment, has-type"
"""The table's calls that must be quick even for one key. `DenseHashTable` in table.py has the rest."""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import uint8_t
from cython.cimports.shmrt.table.columns import Codec, Column, batch_of
from cython.cimports.shmrt.table.layout import ADD, ASSIGN_ID, OTHER, PUT, PUT_IF_ABSENT, REMOVE, Batch, Progress
from cython.cimports.shmrt.table.store import Store

from shmrt.errors import (
    IntegerOverflowError,
    InvalidArgumentError,
    InvalidTypeError,
    MissingKeyError,
)
from shmrt.table.schema import UNSET

cnp.import_array()

_unset = cython.declare(object, UNSET)


@cython.cclass
class TableCore:
    def lookup(self, keys: Any, default: Any = UNSET, out: Any = None) -> Any:
        """The values of `keys`, as an array of the batch's shape followed by `value_shape`.

        A missing key gives `default` (one value, or one per key), or else the table's `default_value`; with neither it
        raises `KeyError`. `out` is an array of the result's dtype and shape to fill and return. Takes no lock.
        """
        store: Store = self.reader()
        codec: Codec = self.values_for("lookup")
        packed: Column = self._keys.pack(keys)
        defaults: Column = self._default
        if codec.text is None and default is not _unset and default is not None:
            defaults = codec.pack(default, packed.shape, True)
        values: Column = self._values.blank(packed.shape) if out is None else codec.target(out, packed, defaults)
        batch: Batch = batch_of(packed, defaults, values)
        found: cnp.ndarray = None
        if codec.text is not None:
            found = np.empty(packed.shape, np.bool_)
            batch.found = cython.cast(cython.pointer[uint8_t], cnp.PyArray_DATA(found))
        store.read(cython.address(batch))
        if batch.missing and defaults is None and (found is None or (default is _unset and not codec.has_default)):
            raise MissingKeyError(
                f"{store.attachment.label} lacks the key {self._keys.unpack_one(packed, batch.first_missing)!r:.200} "
                f"({batch.missing:,} of {batch.count:,} are missing). Pass a default, or ask `contains` first."
            )
        result: cnp.ndarray = codec.unpack(values, batch.found)
        if found is not None and (batch.missing or default is not _unset):
            codec.fill_missing(result, found, default)
        if out is None:
            return result if cnp.PyArray_NDIM(result) else result[()]
        if result is not out:
            codec.copy_out(result, out)
        return out

    def contains(self, keys: Any) -> Any:
        """Whether each key is there, as a bool array of the batch's shape. Takes no lock."""
        store: Store = self.reader()
        packed: Column = self._keys.pack(keys)
        found: cnp.ndarray = np.empty(packed.shape, np.bool_)
        batch: Batch = batch_of(packed, None, None)
        batch.found = cython.cast(cython.pointer[uint8_t], cnp.PyArray_DATA(found))
        store.read(cython.address(batch))
        return found if packed.shape else found[()]

    def insert(self, keys: Any, values: Any = None) -> None:
        """Give each key its value, whether or not it had one. Of a repeated key's values the last stays."""
        self._insert(self.writer(), keys, values)

    def _insert(self, store: Store, keys: Any, values: Any) -> None:
        packed: Column = self._keys.pack(keys)
        if self._values is None and values is None:
            store.write(PUT, packed, None, None)
        else:
            store.write(PUT, packed, self.values_for("values").pack(values, packed.shape), None)

    def lookup_or_insert(self, keys: Any, values: Any) -> Any:
        """Insert the keys that are missing, and return what each key has. Racing callers all get the winner's value.

        `values` is one value, or one per key.
        """
        store: Store = self.writer()
        packed: Column = self._keys.pack(keys)
        offered: Column = self.values_for("lookup_or_insert").pack(values, packed.shape, True)
        out: Column = self._values.blank(packed.shape)
        store.write(PUT_IF_ABSENT, packed, offered, out)
        return self.result(out)

    def add(self, keys: Any, deltas: Any) -> None:
        """Add `deltas` (one, or one per key) to the values, atomically for each key. A missing key starts from zero.

        A delta that would overflow an integer is left out, and `OverflowError` is raised after all the others are in.
        """
        store: Store = self.writer()
        codec: Codec = self.values_for("add")
        if codec.scalar.number == OTHER:
            raise InvalidTypeError(f"`add` needs integer, float or complex values, and these are {codec.name}.")
        packed: Column = self._keys.pack(keys)
        progress: Progress = store.write(ADD, packed, codec.pack(deltas, packed.shape, True), None)
        if progress.overflows:
            raise IntegerOverflowError(
                f"the sum for the key {self._keys.unpack_one(packed, progress.overflowed)!r:.200} does not fit "
                f"{codec.name}. All deltas but {progress.overflows:,} such were added. Use a wider value_dtype."
            )

    def assign_ids(self, keys: Any) -> Any:
        """The value of each key, where a missing key first gets the next id: 0, 1, 2, ... in order of appearance.

        Each id is given once, whichever process asks, and none is skipped, whichever process dies. Ids go on from past
        the largest value that was ever inserted.
        """
        store: Store = self.writer()
        codec: Codec = self.values_for("assign_ids")
        if not codec.is_integer or codec.shape:
            raise InvalidTypeError(f"`assign_ids` needs values that are single integers, and these are {codec.name}.")
        packed: Column = self._keys.pack(keys)
        out: Column = self._values.blank(packed.shape)
        store.write(ASSIGN_ID, packed, None, out)
        return self.result(out)

    def remove(self, keys: Any) -> int:
        """Remove the keys that are there, and return how many those were."""
        return self.writer().write(REMOVE, self._keys.pack(keys), None, None).removed

    def __len__(self) -> cython.Py_ssize_t:
        return len(self.reader().current())

    def __contains__(self, key: object) -> cython.bint:
        store: Store = self.reader()
        packed: Column = self.one_key(key)
        if packed is None:
            return False
        batch: Batch = batch_of(packed, None, None)
        store.read(cython.address(batch))
        return not batch.missing

    def __getitem__(self, key: Any) -> Any:
        return self.fetch(key, _unset)

    def get(self, key: Any, default: Any = None) -> Any:
        """The value of one key, or `default`."""
        return self.fetch(key, default)

    def __setitem__(self, key: Any, value: Any) -> None:
        store: Store = self.writer()
        packed: Column = self.one_key(key) or self._keys.pack(key)  # the second raises
        if self._values is None and value is None:
            store.write(PUT, packed, None, None)
        else:
            store.write(PUT, packed, self.values_for("values").pack(value, ()), None)

    def __delitem__(self, key: Any) -> None:
        store: Store = self.writer()
        packed: Column = self.one_key(key)
        if packed is None or not store.write(REMOVE, packed, None, None).removed:
            raise MissingKeyError(key)

    def pop(self, key: Any, default: Any = UNSET) -> Any:
        """Remove one key and return its value. Of racing callers only one gets it."""
        store: Store = self.writer()
        packed: Column = self.one_key(key)
        out: Column = None if self._values is None else self._values.blank_one()
        if packed is not None and store.write(REMOVE, packed, None, out).removed:
            return None if out is None else self._values.unpack_one(out, 0)
        if default is _unset:
            raise MissingKeyError(key)
        return default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        """The value of one key, which first gets `default` if it is missing. Racing callers all get the same."""
        if self._values is None:
            self[key] = default
            return None
        store: Store = self.writer()
        out: Column = self._values.blank_one()
        store.write(PUT_IF_ABSENT, self.one_key(key) or self._keys.pack(key), self._values.pack(default, ()), out)
        return self._values.unpack_one(out, 0)

    @cython.cfunc
    def fetch(self, key: object, fallback: object) -> object:
        store: Store = self.reader()
        packed: Column = self.one_key(key)
        if packed is not None:
            out: Column = None if self._values is None else self._values.blank_one()
            batch: Batch = batch_of(packed, None, out)
            store.read(cython.address(batch))
            if not batch.missing:
                return None if out is None else self._values.unpack_one(out, 0)
        if fallback is _unset:
            raise MissingKeyError(key)
        return fallback

    @cython.cfunc
    def reader(self) -> Store:
        if self._store is None:
            self._check()  # raises
        return self._store

    @cython.cfunc
    def writer(self) -> Store:
        if self._is_readonly:
            self._check_writable()
        return self.reader()

    @cython.cfunc
    def values_for(self, method: str) -> Codec:
        if self._values is None:
            raise InvalidTypeError(
                f"this table is a set of keys, so it has no {method}. Use `insert(keys)` and `contains(keys)`, "
                "or create it with a value_dtype."
            )
        return self._values

    @cython.cfunc
    def one_key(self, key: object) -> Column:
        """None for an integer that is out of range, and so cannot be there."""
        packed: Column = None if self._keys.shape else self._keys.pack_one(key)
        if packed is not None:
            return packed
        try:
            packed = self._keys.pack(key)
        except IntegerOverflowError:
            return None
        if packed.shape:
            raise InvalidArgumentError(
                f"this takes one key, and got a batch of shape {packed.shape}. "
                "For batches use `lookup`, `contains`, `insert` and `remove`."
            )
        return packed

    @cython.cfunc
    def result(self, out: Column) -> object:
        array: cnp.ndarray = self._values.unpack(out, cython.NULL)
        return array if cnp.PyArray_NDIM(array) else array[()]
