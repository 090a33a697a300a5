"""A small process beside Ray that holds a node's tables for exactly as long as the cluster has a use for them.

Ray ends an actor just as abruptly for a restart as for the end of a job, so the actor can neither keep its tables
through the first nor remove them at the second. They are temporary resources, and the guard is their lasting holder.
It removes them once their actor is dead for good or the node's raylet has gone, and leaves if they are unlinked.

    starter                                 guard                       if the starter dies here
    starts the guard                        waits for a line            the guard sweeps up and leaves
    builds the tables, writes the line      holds them, answers         the tables stay
    keeps the pipe open, if it is the actor                             the guard begins to ask Ray about the actor
"""

import os
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress

from shmrt.errors import PeerDiedError, ResourceGoneError
from shmrt.memory.inventory import collect_garbage
from shmrt.memory.segment import Segment

POLL_SECONDS = 0.5


class Guard:
    """The starter's end. Make it before the tables, which `hold` then hands over."""

    def __init__(self, container: str, gcs_address: str, actor_id: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, container, gcs_address, actor_id, os.environ["RAY_RAYLET_PID"]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )

    def hold(self, *shared_names: str) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(" ".join(shared_names).encode() + b"\n")
        if not self._process.stdout.readline():
            raise PeerDiedError("the process that guards this node's table died. Ray's log of this worker says why.")

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()


def _wait_for_death(gcs_address: str, actor_id: str) -> None:
    """Ray's public calls would make this process a driver, or need the dashboard, so it uses the dashboard's client."""
    sys.stdin.read()

    import asyncio

    from ray._raylet import ActorID, GcsClient  # type: ignore[attr-defined, unused-ignore]
    from ray.core.generated.gcs_pb2 import ActorTableData
    from ray.exceptions import RayError

    async def is_alive(client: GcsClient) -> bool:
        found = await client.async_get_all_actor_info(actor_id=ActorID.from_hex(actor_id), timeout=5)
        return any(actor.state != ActorTableData.DEAD for actor in found.values())

    while True:
        with suppress(RayError):  # a head node that is restarting is no reason to drop data
            client = GcsClient(address=gcs_address)
            while asyncio.run(is_alive(client)):
                time.sleep(POLL_SECONDS)
            return
        time.sleep(POLL_SECONDS)


def _guard(segments: list[Segment], raylet: int, gcs_address: str, actor_id: str) -> None:
    unwanted = threading.Event()

    def watch() -> None:
        _wait_for_death(gcs_address, actor_id)
        unwanted.set()

    threading.Thread(target=watch, daemon=True).start()
    with suppress(ResourceGoneError):
        while not unwanted.is_set() and not select.select([raylet], [], [], POLL_SECONDS / 2)[0]:
            for segment in segments:
                segment.check()
    for segment in segments:
        segment.remove()


def main(container: str, gcs_address: str, actor_id: str, raylet_pid: str) -> None:
    raylet = os.pidfd_open(int(raylet_pid))
    if os.fork():  # Ray kills the children of a worker that exits
        return
    if shared_names := sys.stdin.readline().split():
        segments = [Segment.find(shared_name, container, 0) for shared_name in shared_names]
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"\n")
        _guard(segments, raylet, gcs_address, actor_id)
    for _ in range(3):  # what a worker was building becomes garbage only once that worker is quite dead
        collect_garbage()
        time.sleep(POLL_SECONDS)
    os._exit(0)  # the other thread may be inside Ray


if __name__ == "__main__":
    main(*sys.argv[1:])
