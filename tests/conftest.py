"""Every test has a watchdog (pytest-timeout) and fails if it leaves a child process or a segment behind."""

import gc
import multiprocessing
import os
import uuid
from pathlib import Path

import hypothesis
import psutil
import pytest

from tests.support.processes import segment_files

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

STANDING_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


def pytest_collection_finish():
    gc.freeze()  # keeps the collection after each test quick


def is_standing_helper(process):
    """The standard library starts these once and keeps them until the interpreter exits."""
    try:
        command = " ".join(process.cmdline())
        return process.ppid() == os.getpid() and any(helper in command for helper in STANDING_HELPERS)
    except psutil.Error:
        return False


@pytest.fixture(autouse=True)
def nothing_left_behind():
    segments, children = segment_files(), set(psutil.Process().children(recursive=True))

    def new_children():
        multiprocessing.active_children()  # reaps those that have ended
        everyone = psutil.Process().children(recursive=True)
        return [child for child in everyone if child not in children and not is_standing_helper(child)]

    yield
    if new_children() or segment_files() - segments:
        gc.collect()  # a handle that only a cycle refers to is no leak
    _, survivors = psutil.wait_procs(new_children(), timeout=2)
    for child in survivors:
        child.kill()
    psutil.wait_procs(survivors, timeout=2)
    leaked = segment_files() - segments
    for path in leaked:
        path.unlink(missing_ok=True)
    assert not survivors, f"the test left processes running: {survivors}"
    assert not leaked, f"the test left segments: {sorted(map(str, leaked))}"


@pytest.fixture
def container(nothing_left_behind):
    """A container of this test's own; its resources are removed afterwards."""
    import shmrt

    name = f"test-{uuid.uuid4().hex}"
    yield name
    shmrt.reset(name)


@pytest.fixture(params=["fork", "forkserver", "spawn"])
def context(request):
    """Each of multiprocessing's start methods."""
    return multiprocessing.get_context(request.param)


@pytest.fixture(scope="session")
def shared_data():
    """Files that other programs wrote, which are kept outside the project."""
    folder = Path(os.environ.get("SHMRT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set SHMRT_TEST_DATA to a folder of third-party test files")
    return folder
