"""One read-only copy of a table in each node's shared memory.

Every copy is made by a task of one actor, the publisher, which does one thing at a time: so a node that joins during a
refresh cannot end up with older contents. It sits on the creator's node and its only state is that node's copy, so it
can be killed at any moment. Lookups never involve it.
"""

from collections.abc import ItemsView, Iterator, ValuesView
from contextlib import suppress
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from shmrt.errors import InvalidTypeError
from shmrt.ray.guard import guard_on, keep
from shmrt.ray.handle import ClusterTable
from shmrt.ray.nodes import Part, clear_everywhere, find_method, gone, live_nodes, nearby, on_node, reattach, this_node
from shmrt.ray.routing import Share, gather, unpack_shares
from shmrt.table.base import codecs_of, spec_of
from shmrt.table.schema import UNSET, codecs
from shmrt.table.table import DenseHashTable
from shmrt.tensor.dtypes import Array

FETCHED_AT_ONCE = 16  # batches of a few megabytes


def replicate(table: DenseHashTable) -> "ReplicatedTable":
    """Copy `table` to every node of the Ray cluster, and return a handle to pass to tasks and actors."""
    return ReplicatedTable(table)


class ReplicatedTable(ClusterTable):
    """The reading half of `DenseHashTable`, answered from the copy on whichever node the caller runs."""

    _source: DenseHashTable | None = None

    def __init__(self, table: DenseHashTable) -> None:
        _require_table(table)
        self._bind(Part.new(), spec_of(table) | {"initial_num_buckets": table.num_buckets})
        for node in live_nodes():
            guard_on(node)  # so that they start alongside the publisher
        self._source = table
        self._own([self._part.start(_Publisher, this_node(), self._spec)])
        try:
            self.refresh()
        except BaseException:
            self.close()
            raise

    def refresh(self, table: DenseHashTable | None = None) -> None:
        """Give every node the present contents of `table`, by default the one that was replicated.

        Each node swaps atomically, and all have done so when this returns.
        """
        self._check()
        table = self._source if table is None else table
        _require_table(table)
        assert table is not None
        self._require_same_kinds(spec_of(table), "the table", "Replicate it anew.")
        self._ask("publish", _put(table))

    def local(self) -> DenseHashTable:
        """This node's copy, which all handles in the process share. A node that has none yet gets it now."""
        self._check()
        table = nearby(self._part)
        if table is None or table.closed:
            self._ask("serve", this_node())
            if (table := reattach(self._part)) is None:
                raise gone("replicated table")
        return table

    def _ask(self, method: str, argument: Any) -> None:
        try:
            error = ray.get(find_method(self._part, method).remote(argument))
        except (RayActorError, ValueError) as cause:
            raise gone("replicated table") from cause
        if error:
            raise error

    def _discard(self, actors: list[Any]) -> None:
        self._source = None
        with suppress(RayError):
            ray.get(actors[0].discard.remote())

    def lookup(self, keys: Any, default: Any = UNSET, out: Any = None) -> Any:
        """As `DenseHashTable.lookup`."""
        return self.local().lookup(keys, default, out)

    def contains(self, keys: Any) -> Any:
        """As `DenseHashTable.contains`."""
        return self.local().contains(keys)

    def export(self) -> tuple[Array, Any]:
        """As `DenseHashTable.export`."""
        return self.local().export()

    def get(self, key: Any, default: Any = None) -> Any:
        return self.local().get(key, default)

    def items(self) -> ItemsView[Any, Any]:
        return self.local().items()

    def values(self) -> ValuesView[Any]:
        return self.local().values()

    def __getitem__(self, key: Any) -> Any:
        return self.local()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.local()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.local())

    def __len__(self) -> int:
        return len(self.local())


def _require_table(table: object) -> None:
    if not isinstance(table, DenseHashTable):
        raise InvalidTypeError(f"give the DenseHashTable to copy to the nodes; got {type(table).__name__}.")


def _put(table: DenseHashTable) -> list[Any]:
    """Ray moves each of these objects to a node once, and frees them all when the list is dropped."""
    return [ray.put(tuple(map(_share, codecs_of(table), batch))) for batch in table.export_batches()]


def _share(codec: Any, items: Any) -> Share | None:
    """Plain arrays, which Ray hands over in place. It would pickle text item by item."""
    if codec is None:
        return None
    if codec.text is None:
        return None, items.reshape(-1).view(np.uint8)
    offsets, data = gather(codec, codec.pack(items, items.shape), np.arange(len(items)))
    return offsets, np.frombuffer(data, np.uint8)


@ray.remote
class _Publisher:
    """Its methods return errors, since Ray would wrap them if they were raised."""

    def __init__(self, part: Part, spec: dict[str, Any]) -> None:
        self._part, self._spec = part, spec
        nearby(part)  # a second holder beside the guard

    def publish(self, batches: list[Any]) -> Exception | None:
        """If that fails on some node, or the sender dies, the others get what this node has then."""
        failure = self._install(live_nodes(), batches)
        if (table := reattach(self._part)) is not None and failure:
            self._install([node for node in live_nodes() if node != this_node()], _put(table))
        return failure

    def serve(self, node: str) -> Exception | None:
        if ray.get(_has_copy.options(**on_node(node)).remote(self._part)):
            return None  # all the tasks on a new node ask at once
        if (table := reattach(self._part)) is None:
            return gone("replicated table")
        return self._install([node], _put(table))

    def discard(self) -> None:
        clear_everywhere([self._part])

    def _install(self, nodes: list[str], batches: list[Any]) -> Exception | None:
        """Waits for every node, or a slow one could put these contents over the next."""
        tasks = [_install_copy.options(**on_node(node)).remote(self._part, self._spec, batches) for node in nodes]
        failure = None
        for node, task in zip(nodes, tasks, strict=True):
            try:
                ray.get(task)
            except RayError as error:
                if node in live_nodes():
                    failure = error.cause if isinstance(error, RayTaskError) else error
                    failure.add_note(f"on the node {node}")
        return failure


@ray.remote
def _install_copy(part: Part, spec: dict[str, Any], batches: list[Any]) -> None:
    starts, sides = range(0, len(batches), FETCHED_AT_ONCE), codecs(spec)
    fetched = (shares for start in starts for shares in ray.get(batches[start : start + FETCHED_AT_ONCE]))
    contents = (unpack_shares(sides, *shares) for shares in fetched)
    keep(part)
    existing = part.attach()
    with part.create(spec, contents) if existing is None else existing as table:
        if table is existing:
            table.replace(contents)
        keep(part)


@ray.remote
def _has_copy(part: Part) -> bool:
    return part.attach() is not None
