"""A small process outside Ray that removes a node's tables when the node ends, since its guard ends with it."""

import os
import select
import subprocess
import sys
import time
from typing import IO

from shmrt.memory.inventory import collect_garbage, reset, resources

PREFIX = "shmrt-"  # of the name of every part, and so of its containers
GRACE_SECONDS = 30  # a node that shuts down ends its workers first


def start(node: str) -> IO[bytes] | None:
    """The sweeper stays for as long as the pipe that this returns is open."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, node, os.environ["RAY_RAYLET_PID"]],
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    process.wait()
    return process.stdin


def containers_on(node: str) -> set[str]:
    return {row.container for row in resources() if row.container.startswith(PREFIX) and row.container.endswith(node)}


def main(node: str, raylet_pid: str) -> None:
    raylet = os.pidfd_open(int(raylet_pid))
    if os.fork():  # Ray kills the children of a worker that exits
        os._exit(0)
    select.select([raylet, sys.stdin], [], [])
    if select.select([raylet], [], [], GRACE_SECONDS)[0]:
        for _ in range(10):  # what a worker was building becomes garbage only once that worker is quite dead
            for container in containers_on(node):
                reset(container)
            collect_garbage()
            time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
