"""Damaged segments, and other users' files under our names."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest

import shmrt
from tests.support.processes import in_child

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user takes root")

KINDS = {
    "table": lambda **naming: shmrt.DenseHashTable("int64", "int64", **naming),
    "staging": shmrt.OrderedStagingMap,
    "tensor": lambda **naming: shmrt.SharedTensor((5000,), "int8", **naming),
}


def overwrite(offset, data):
    def damage(file):
        file.seek(offset)
        file.write(data)

    return damage


DAMAGES = {
    "magic": (overwrite(0, b"\0" * 8), "does not start like"),
    "layout version": (overwrite(8, (99).to_bytes(4, "little")), "layout version 99"),
    "description length": (overwrite(12, b"\xff" * 4), "fails its checks"),
    "description": (overwrite(200, b"\xff\xdd\xff\xff"), "fails its checks"),
    "state": (overwrite(64, b"\x77"), "fails its checks"),
    "noise": (overwrite(0, np.random.default_rng(0).bytes(4096)), "does not start like"),
    "emptied": (lambda file: file.truncate(0), "does not start like"),
    "cut short": (lambda file: file.truncate(4100), "shorter than"),
}


@pytest.fixture
def naming(container):
    return {"shared_name": "x", "container": container}


def path_of(handle):
    with handle:
        return Path("/dev/shm", handle.segment_name)


def capped(action):
    """Run in a child with 200 MB of address space to spare, and return the error that it raised."""

    def attempt():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), -1))
        with pytest.raises(shmrt.ShmrtError) as caught:
            action()
        return caught.value

    return in_child(attempt)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DAMAGES)
def test_damaged_header_is_refused_and_can_be_replaced(naming, kind, name):
    damage, message = DAMAGES[name]
    with path_of(KINDS[kind](**naming)).open("r+b") as file:
        damage(file)
    assert message in str(capped(lambda: shmrt.attach(**naming)))
    assert message in str(capped(lambda: KINDS[kind](**naming)))
    assert shmrt.resources(naming["container"]) == []
    KINDS[kind](if_exists="replace", **naming).close()
    shmrt.collect_garbage()
    assert shmrt.attach(**naming).stats()["shared_name"] == "x"


def test_grown_staging_map_that_was_cut_short_is_refused(naming):
    staging = shmrt.OrderedStagingMap(**naming)
    staging.put(0, np.ones(1 << 20))
    os.truncate(path_of(staging), 1 << 20)
    assert "shorter than" in str(capped(lambda: shmrt.attach(**naming)))
    shmrt.unlink(**naming)


@pytest.mark.parametrize("kind", KINDS)
def test_segments_are_private_whatever_the_umask(naming, kind):
    path = in_child(lambda: (os.umask(0), path_of(KINDS[kind](**naming)))[1])
    assert {part.stat().st_mode & 0o777 for part in path.parent.glob(path.name + "*")} == {0o600}


@needs_root
def test_another_user_can_neither_see_nor_read_a_resource(naming):
    path = path_of(KINDS["table"](**naming))
    assert shmrt.resources(naming["container"])

    def look():
        os.setuid(NOBODY)
        with pytest.raises(PermissionError):
            path.read_bytes()
        with pytest.raises(shmrt.ResourceNotFoundError):
            shmrt.attach(**naming)
        return shmrt.resources(naming["container"])

    assert shmrt.attach(**naming) is not None
    assert in_child(look) == []


PLANTS = {
    "another user's copy": lambda path, data: (path.write_bytes(data), path.chmod(0o600), os.chown(path, NOBODY, -1)),
    "a readable copy": lambda path, data: (path.write_bytes(data), path.chmod(0o666)),
    "a link": lambda path, _: path.symlink_to("/dev/null"),
    "a pipe": lambda path, _: os.mkfifo(path, 0o600),
    "a folder": lambda path, _: path.mkdir(),
}


@pytest.mark.parametrize("plant", [pytest.param(next(iter(PLANTS)), marks=needs_root), *list(PLANTS)[1:]])
def test_planted_file_is_never_used(naming, plant):
    path = path_of(shmrt.OrderedStagingMap(**naming))
    data = path.read_bytes()
    path.unlink()
    PLANTS[plant](path, data)
    try:
        for if_exists in ("attach", "replace"):
            with pytest.raises(shmrt.ResourcePermissionError, match="not a private file"):
                shmrt.OrderedStagingMap(if_exists=if_exists, **naming)
        shmrt.collect_garbage()
        assert shmrt.resources(naming["container"]) == []
    finally:
        path.rmdir() if path.is_dir() else path.unlink()
