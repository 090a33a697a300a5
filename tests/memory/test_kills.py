"""A death at each system call of creating, attaching, replacing, unlinking and collecting."""

import itertools
import sys

import pytest

import shmrt
from tests.memory.blob import Blob
from tests.support.processes import Child, in_child, segment_files
from tests.support.stepping import at_each_system_call


@pytest.fixture(autouse=True)
def warm_imports():
    Blob().close()


@pytest.fixture
def naming(container):
    return {"shared_name": "x", "container": container}


def assert_only_remains(before, blob=None):
    shmrt.collect_garbage()
    own = {path for path in segment_files() if blob and path.name.startswith(blob.segment_name)}
    assert len(own) == (2 if blob else 0)
    assert segment_files() - before == own


@pytest.mark.parametrize("temporary", [False, True])
def test_creating(naming, temporary):
    before = segment_files()
    for death in at_each_system_call():
        finished = death.during(lambda: Blob(fill=lambda: b"theirs", temporary=temporary, **naming))
        blob = Blob(fill=lambda: b"mine", **naming)
        allowed = [b"mine"] if temporary else [b"theirs"] if finished else [b"mine", b"theirs"]
        assert blob.read() in allowed
        assert_only_remains(before, blob)
        blob.unlink()


def test_attaching_and_closing(naming):
    before = segment_files()
    with Blob(fill=lambda: b"mine", temporary=True, **naming) as blob:
        for death in at_each_system_call():
            death.during(lambda: Blob(**naming).close())
            assert Blob(**naming).read() == b"mine"
            assert_only_remains(before, blob)
    assert_only_remains(before)


@pytest.mark.parametrize("removal", ["replace", "unlink"])
def test_removing(naming, removal):
    before = segment_files()
    action = {
        "replace": lambda: Blob(fill=lambda: b"new", if_exists="replace", **naming),
        "unlink": lambda: Blob(**naming).unlink(),
    }[removal]
    for death in at_each_system_call():
        old = Blob(fill=lambda: b"old", **naming)
        finished = death.during(action)
        blob = Blob(fill=lambda: b"absent", **naming)
        if blob.read() == b"old":
            assert not finished
            assert old.read() == b"old"
        else:
            assert blob.read() == (b"new" if removal == "replace" else b"absent")
            with pytest.raises(shmrt.ResourceGoneError):
                old.read()
        assert_only_remains(before, blob)
        blob.unlink()


def test_collecting():
    before = segment_files()
    for death in at_each_system_call():
        with Child(lambda pipe: (Blob(fill=lambda: b"x"), pipe.send(None), pipe.recv()), talks=True) as child:
            child.receive()
        death.during(shmrt.collect_garbage)
        assert_only_remains(before)


def test_interrupt_at_each_line_of_a_replacement_leaves_the_old_or_the_new(naming):
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if "shmrt/memory" in frame.f_code.co_filename:
                if event == "line" and next(lines) == line:
                    raise KeyboardInterrupt
                return trace

        sys.settrace(trace)
        try:
            return Blob(fill=lambda: b"new", if_exists="replace", **naming)
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)

    for line in itertools.count(step=3):
        Blob(fill=lambda: b"old", if_exists="replace", **naming).close()
        finished = in_child(lambda line: interrupt_at(line) is not None, line)
        assert Blob(**naming).read() in ([b"new"] if finished else [b"old", b"new"])
        if finished:
            break
    shmrt.collect_garbage()
