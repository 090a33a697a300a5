"""Runs whatever starts Ray in namespaces of its own: Ray probes outside addresses, and must reach none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import loopback_only, small_shm, unshare

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def run_isolated(home, *arguments):
    """With its own processes, which all end with it, and its own /dev/shm."""
    own_processes = [*unshare("--pid", "--fork", "--kill-child", "--mount-proc"), "sh", "-c", '"$@"; exit $?', "sh"]
    command = [*loopback_only(), *small_shm("4g"), *own_processes, sys.executable, *arguments]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(home), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("scenarios", ["on_two_nodes.py", "job_endings.py"])
def test_scenarios(tmp_path, scenarios):
    assert " passed" in run_isolated(tmp_path, "-m", "pytest", "-q", "--noconftest", f"tests/ray/{scenarios}")


def test_the_example_worker(tmp_path):
    assert "every answer is right" in run_isolated(tmp_path, "workers/ray_lookup.py")
