"""One read-only copy of a table in each node's shared memory.

Every copy is made by a task of one actor, the publisher, which does one thing at a time: so a node that joins during a
refresh cannot end up with older contents. It sits on the creator's node and its only state is that node's copy, so it
can be killed at any moment. Lookups never involve it.
"""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from contextlib import closing, suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from shmrt.errors import InvalidTypeError, ResourceMismatchError, ShmrtError
from shmrt.memory.inventory import reset
from shmrt.ray.handle import ClusterTable
from shmrt.ray.nodes import TABLE, Part, find_method, forget, gone, live_nodes, nearby, on_node, this_node
from shmrt.table.schema import UNSET
from shmrt.table.table import DenseHashTable
from shmrt.tensor.dtypes import Array

FETCHED_AT_ONCE = 16  # batches of a few megabytes


def replicate(table: DenseHashTable) -> "ReplicatedTable":
    """Copy `table` to every node of the Ray cluster, and return a handle to pass to tasks and actors."""
    return ReplicatedTable(table)


class ReplicatedTable(ClusterTable, Mapping[Any, Any]):
    """The reading half of `DenseHashTable`, answered from the copy on whichever node the caller runs."""

    _source: DenseHashTable | None = None

    def __init__(self, table: DenseHashTable) -> None:
        _require_table(table)
        self._bind(Part.new(), table._spec | {"initial_num_buckets": table.num_buckets})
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
        for setting in ("key_dtype", "key_shape", "value_dtype", "value_shape"):
            if table._spec[setting] != self._spec[setting]:
                raise ResourceMismatchError(
                    f"the replicas have {setting}={self._spec[setting]!r}, but this table has "
                    f"{setting}={table._spec[setting]!r}. Replicate it anew."
                )
        self._ask("publish", _put(table))

    def local(self) -> DenseHashTable:
        """This node's copy, which all handles in the process share. A node that has none yet gets it now."""
        self._check()
        table = nearby(self._part)
        if table is None or table.closed:
            self._ask("serve", this_node())
            forget(self._part)
            if (table := nearby(self._part)) is None:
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
    return [ray.put(batch) for batch in table.export_batches()]


@ray.remote
class _Publisher:
    """Its methods return shmrt's errors, which Ray would wrap if they were raised."""

    def __init__(self, part: Part, spec: dict[str, Any]) -> None:
        self._part, self._spec = part, spec
        self._guarded: set[str] = set()  # after a restart each node gets a second guard, which does no harm

    def publish(self, batches: list[Any]) -> ShmrtError | None:
        return self._install(live_nodes(), batches)

    def serve(self, node: str) -> ShmrtError | None:
        if ray.get(_has_copy.options(**on_node(node)).remote(self._part)):
            return None  # all the tasks on a new node ask at once
        if (table := self._part.attach()) is None:
            return gone("replicated table")
        with table:
            return self._install([node], _put(table))

    def discard(self) -> None:
        tasks = [_discard_copy.options(**on_node(node)).remote(self._part) for node in live_nodes()]
        ray.wait(tasks, num_returns=len(tasks))

    def _install(self, nodes: list[str], batches: list[Any]) -> ShmrtError | None:
        me = ray.get_runtime_context().get_actor_id()
        tasks = [
            _install_copy.options(**on_node(node)).remote(self._part, self._spec, batches, me, node in self._guarded)
            for node in nodes
        ]
        failure = None
        for node, task in zip(nodes, tasks, strict=True):
            try:
                ray.get(task)
                self._guarded.add(node)
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, ShmrtError):
                    failure = error.cause
                    failure.add_note(f"on the node {node}, which keeps the contents that it had")
                elif node in live_nodes():
                    raise
        return failure


@ray.remote
def _install_copy(part: Part, spec: dict[str, Any], batches: list[Any], publisher: str, is_guarded: bool) -> None:
    starts = range(0, len(batches), FETCHED_AT_ONCE)
    contents = (batch for start in starts for batch in ray.get(batches[start : start + FETCHED_AT_ONCE]))
    table = part.attach()
    if table is not None and is_guarded:
        with table:
            table.replace(contents)
        return
    with closing(part.start_guard(publisher)) as guard:
        if table is None:
            table = part.create(spec, contents)
        else:
            table.replace(contents)
        with table:
            guard.hold(TABLE)


@ray.remote
def _has_copy(part: Part) -> bool:
    return part.attach() is not None


@ray.remote
def _discard_copy(part: Part) -> None:
    reset(part.container())
