"""However a job ends, its tables leave every node. test_cluster.py runs this file."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.ray.clusters import eventually, two_nodes
from tests.support.processes import segment_files

JOB = """
import sys, ray, shmrt
from tests.ray.clusters import NODE, nodes, run_on

ray.init(sys.argv[1]) if sys.argv[1:] else ray.init("local", include_dashboard=False, **NODE)
source = shmrt.DenseHashTable("int64", "int64", data={1: 2})
tables = shmrt.ray.replicate(source), shmrt.ray.ShardedTable("int64", "int64", data=source)
for node in nodes():
    assert run_on(node, lambda tables: [table[1] for table in tables], tables) == [2, 2]
print("ready", flush=True)
sys.stdin.read()
"""


def guards():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if "ray::_Guard" in " ".join(process.cmdline()) else []
    return found


def run_job(*address, is_killed, with_guards=False):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB, *address], **pipes) as job:
        assert "ready\n" in job.stdout
        assert segment_files()
        for guard in guards() if with_guards else ():
            with suppress(psutil.NoSuchProcess):  # an earlier job's may just have ended
                guard.kill()
        if is_killed:
            job.kill()
    assert job.returncode == (-9 if is_killed else 0)
    eventually(lambda: not segment_files())


def test_on_a_cluster_that_lives_on():
    with two_nodes() as cluster:
        run_job(cluster.address, is_killed=False)
        run_job(cluster.address, is_killed=True)
        run_job(cluster.address, is_killed=True, with_guards=True)
        eventually(lambda: not guards(), 60)


@pytest.mark.parametrize("is_killed", [False, True])
def test_with_a_ray_of_its_own(is_killed):
    run_job(is_killed=is_killed)
