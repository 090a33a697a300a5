"""Where a cluster table's parts lie: the names of its actors and containers, and this process's attachments."""

import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmrt.errors import ClusterError, ResourceGoneError, ResourceNotFoundError, ShmrtError
from shmrt.memory.inventory import reset
from shmrt.memory.names import new_instance
from shmrt.ray.sweeper import PREFIX
from shmrt.registry import attach
from shmrt.table.schema import UNSET, codecs
from shmrt.table.table import DenseHashTable

TABLE, JOURNAL = "table", "journal"  # the shared names in a part's container
POLL_SECONDS = 0.5
RETRIES = 50  # of one call, so that a call which kills its actor every time ends in an error


class Part(NamedTuple):
    """One shard of a table, or all its replicas. Each has one named actor."""

    namespace: str
    name: str

    @classmethod
    def new(cls) -> Self:
        require_ray()
        return cls(ray.get_runtime_context().namespace, PREFIX + new_instance())

    def shard(self, number: int) -> Self:
        return self._replace(name=f"{self.name}-{number}")

    def container(self) -> str:
        """Each node has its own, since several nodes may share one host."""
        return f"{self.name}@{this_node()}"

    def start(self, actor_class: Any, node: str, *arguments: Any) -> Any:
        """The actor restarts on the same node, and lives until the handle returned here is dropped."""
        return actor_class.options(
            name=self.name, namespace=self.namespace, max_restarts=-1, max_task_retries=RETRIES, **on_node(node)
        ).remote(self, *arguments)

    def attach(self, shared_name: str = TABLE, *, readonly: bool = False) -> DenseHashTable | None:
        with suppress(ResourceNotFoundError):
            return attach(shared_name, self.container(), readonly=readonly)
        return None

    def create(self, spec: dict[str, Any], data: Any) -> DenseHashTable:
        """This node's table, which nobody sees before it is full."""
        values = codecs(spec)[1]
        settings = spec | {"default_value": values.default() if values and values.has_default else UNSET}
        return self.create_table(TABLE, **settings, data=data)

    def create_table(self, shared_name: str, **settings: Any) -> DenseHashTable:
        container = self.container()
        return DenseHashTable(
            **settings, shared_name=shared_name, container=container, temporary=True, if_exists="replace"
        )


def require_ray() -> None:
    """Ray itself would quietly start a new, empty cluster."""
    if not ray.is_initialized():
        raise ClusterError("this process is not connected to Ray. Call ray.init() first; tables end at ray.shutdown().")


def this_node() -> str:
    require_ray()
    return ray.get_runtime_context().get_node_id()


def live_nodes() -> list[str]:
    return sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])


def clear_everywhere(parts: list[Part]) -> list[str]:
    """Remove the parts' tables, and return the nodes that answered: Ray lists a dead one as alive for some seconds."""
    nodes, answering = live_nodes(), []
    for node, task in zip(nodes, [_clear.options(**on_node(node)).remote(parts) for node in nodes], strict=True):
        with suppress(RayError):
            ray.get(task)
            answering.append(node)
    return answering


@ray.remote
def _clear(parts: list[Part]) -> None:
    for part in parts:
        reset(part.container())


def on_node(node: str) -> dict[str, Any]:
    """Ray's options for work that belongs to a node, and must run even if the callers occupy all its CPUs."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@lru_cache(maxsize=4096)
def find_method(part: Part, name: str, returns: int = 1) -> Any:
    """A method of the part's actor, or ValueError. A handle found by name does not keep its actor alive."""
    return getattr(ray.get_actor(part.name, part.namespace), name).options(
        num_returns=returns, enable_task_events=False
    )


_nearby: dict[Part, DenseHashTable | None] = {}
_tidying = threading.Lock()


def nearby(part: Part) -> DenseHashTable | None:
    """This node's table, read-only, or None. It stays mapped between tasks, so that they find their pages in place."""
    table = _nearby.get(part, UNSET)
    return reattach(part) if table is UNSET else table


def reattach(part: Part) -> DenseHashTable | None:
    table = _nearby[part] = part.attach(readonly=True)
    if _tidying.acquire(blocking=False):
        threading.Thread(target=_tidy, name="shmrt.ray", daemon=True).start()
    return table


def forget(part: Part) -> None:
    _nearby.pop(part, None)


def _tidy() -> None:
    """An idle worker must not pin the memory of a table that has been closed, or of replaced contents."""
    while True:
        time.sleep(POLL_SECONDS)
        _drop_what_is_stale()


def _drop_what_is_stale() -> None:
    for part, table in _nearby.copy().items():
        with suppress(ShmrtError):
            if table is not None:
                len(table)  # moves on to the current contents, or raises
                continue
        forget(part)


def gone(what: str) -> ResourceGoneError:
    return ResourceGoneError(
        f"the {what} is gone: the handle that created it was closed, or its process ended. "
        "Keep that handle open for as long as others use the table."
    )
