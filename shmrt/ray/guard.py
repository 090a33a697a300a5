"""The actor that holds a node's tables for exactly as long as the cluster has a use for them.

Ray ends an actor just as abruptly for a restart as for the end of a job, so a table's actor can neither keep its memory
through the first nor remove it at the second. The tables are temporary resources, and the guard is their lasting
holder. It removes a part's container once the part's actor is dead for good.

The guard is detached, so it outlives the job, and it ends itself when it has nothing to hold. All that it knows is in
the names of the containers, so Ray can restart it; meanwhile the parts' own actors are the holders. It cannot outlive
its node, which is what sweeper.py is for.
"""

import threading
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from shmrt.errors import ResourceNotFoundError
from shmrt.memory.inventory import collect_garbage, reset
from shmrt.memory.segment import Segment
from shmrt.ray import sweeper
from shmrt.ray.nodes import JOURNAL, POLL_SECONDS, RETRIES, TABLE, Part, on_node, this_node

LINGER_SECONDS = 10  # for the job's next table, and for workers that were still building the last to die


def guard_on(node: str) -> Any:
    """This job's guard there, which starts now if there is none."""
    name = f"guard-{ray.get_runtime_context().get_job_id()}@{node}"
    lasting = {"lifetime": "detached", "max_restarts": -1, "max_task_retries": RETRIES}
    guards: Any = _Guard
    return guards.options(name=name, namespace="shmrt", get_if_exists=True, **lasting, **on_node(node)).remote()


def keep(part: Part) -> None:
    """Call before building tables on this node, so that a death leaves nothing, and after, so that they stay."""
    for _ in range(RETRIES):
        with suppress(RayActorError):  # it was just ending
            return ray.get(guard_on(this_node()).keep.remote(part.container()))
    ray.get(guard_on(this_node()).keep.remote(part.container()))


@ray.remote
class _Guard:
    def __init__(self) -> None:
        self._held: dict[str, list[Segment]] = {}
        self._lock = threading.Lock()
        self._sweeper = sweeper.start(this_node())
        for container in sweeper.containers_on(this_node()):
            self.keep(container)
        threading.Thread(target=self._patrol, args=(ray.get_runtime_context().current_actor,), daemon=True).start()

    def keep(self, container: str) -> None:
        segments = []
        for shared_name in (TABLE, JOURNAL):
            with suppress(ResourceNotFoundError):
                segments.append(Segment.find(shared_name, container, 0))
        with self._lock:
            self._held[container] = segments

    def _patrol(self, me: Any) -> None:
        last_change = time.monotonic()
        while True:
            time.sleep(POLL_SECONDS)
            with self._lock, suppress(RayError, OSError):  # a head node that is restarting is no reason to drop data
                if self._drop_the_dead():
                    last_change = time.monotonic()
                if time.monotonic() < last_change + LINGER_SECONDS:
                    collect_garbage()
                elif not self._held:
                    ray.kill(me)
                    threading.Event().wait()  # with the lock, so that nobody is promised anything meanwhile

    def _drop_the_dead(self) -> bool:
        alive = {f"{actor['name']}@{this_node()}" for actor in ray.util.list_named_actors(all_namespaces=True)}
        dead = self._held.keys() - alive
        for container in dead:
            reset(container)
            del self._held[container]
        return bool(dead)
