"""How many cores a loader may use."""

import contextlib
import os

_MOST_WORKERS = 16  # unless the user asks for more


def usable_cores() -> int:
    """This process's share of the cores: its affinity and its container's quota, split among torchrun's local ranks."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such hierarchy, or a quota of "max"
            quota, period = map(int, " ".join(map(_cgroup_file, files)).split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def default_workers() -> int:
    """One for each core, less one for the consumer where there are cores to spare."""
    cores = usable_cores()
    return min(cores if cores <= 2 else cores - 1, _MOST_WORKERS)


def _cgroup_file(name: str) -> str:
    with open(f"/sys/fs/cgroup/{name}") as file:
        return file.read()
