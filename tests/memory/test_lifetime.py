import multiprocessing
import os
import pickle
import signal
import threading
import weakref

import pytest

import shmrt
from tests.memory.blob import Blob
from tests.support.processes import Child, in_child, run_python, segment_files

PRELUDE = "import sys, shmrt; from tests.memory.blob import Blob\n"


def hold(pipe, **naming):
    blob = Blob(fill=lambda: b"held", **naming)
    pipe.send(blob.segment_name)
    pipe.recv()


def test_named_resource_outlives_unrelated_interpreters(container):
    open_it = PRELUDE + "blob = Blob(shared_name='x', container=sys.argv[1])\n"
    run_python(open_it + "blob.write(b'kept')", container)
    assert run_python(open_it + "print(blob.read())", container) == "b'kept'"
    assert run_python(open_it + "print(blob.read())", container) == "b'kept'"


def test_stock_shared_memory_can_attach(container):
    with Blob(shared_name="x", container=container) as blob:
        blob.write(b"payload")
        source = """
            import sys
            from multiprocessing import resource_tracker, shared_memory
            resource_tracker.register = lambda *_: None  # or it would delete the segment at exit
            memory = shared_memory.SharedMemory(sys.argv[1])
            print(b"payload" in bytes(memory.buf))
        """
        assert run_python(source, blob.segment_name) == "True"


@pytest.mark.parametrize("name", ["a/b", "..", ".", "\0\n\x1b[2J", "é" * 10_000, "\udc80", " "], ids=range(7))
def test_any_text_is_a_name(container, name):
    with Blob(shared_name=name, container=container) as blob:
        blob.write(b"x")
    assert Blob(shared_name=name, container=container).read() == b"x"
    assert [row.shared_name for row in shmrt.resources(container)] == [name]


def test_container_and_name_do_not_run_together(container):
    Blob(shared_name="bc", container=container + "a").write(b"one")
    assert Blob(shared_name="c", container=container + "ab").read() == b""
    assert shmrt.reset(container + "a") == shmrt.reset(container + "ab") == 1


def test_node_name_is_shared_only_on_request(container):
    assert Blob(name="node", container=container).shared_name is None
    assert Blob(name="node", shared_name="s", use_node_name_sharing=True, container=container).shared_name == "s"
    Blob(name="node", use_node_name_sharing=True, container=container).write(b"x")
    assert Blob(shared_name="node", container=container).read() == b"x"


@pytest.mark.parametrize(
    "naming", [{"shared_name": 3}, {"container": None}, {"if_exists": "keep"}, {"use_node_name_sharing": True}]
)
def test_bad_naming_is_refused(naming):
    with pytest.raises(shmrt.InvalidArgumentError):
        Blob(**naming)


def test_mismatch_names_both_sides(container):
    Blob(64, shared_name="x", container=container)
    with pytest.raises(shmrt.ResourceMismatchError, match=r"size=64.*size=128"):
        Blob(128, shared_name="x", container=container)
    with pytest.raises(FileExistsError):
        Blob(64, shared_name="x", container=container, if_exists="error")


@pytest.mark.parametrize("how", ["unlink", "replace", "reset", "by name"])
def test_old_handles_and_pickles_never_go_on_with_old_data(container, how):
    naming = {"shared_name": "x", "container": container}
    old = Blob(fill=lambda: b"old", **naming)
    pickled = pickle.dumps(old)
    {
        "unlink": lambda: Blob(**naming).unlink(),
        "replace": lambda: Blob(if_exists="replace", **naming),
        "reset": lambda: shmrt.reset(container),
        "by name": lambda: shmrt.unlink("x", container),
    }[how]()
    new = Blob(**naming)
    assert new.read() == b""
    assert [path.name for path in segment_files() if path.name.startswith(new.segment_name)] == [new.segment_name]
    for use in (old.read, old.stats, lambda: pickle.loads(pickled), lambda: pickle.dumps(old)):
        with pytest.raises(shmrt.ResourceGoneError):
            use()
    old.unlink()
    assert new.read() == b""


def test_unlink_works_after_with(container):
    with Blob(shared_name="x", container=container) as blob:
        pass
    with pytest.raises(shmrt.ResourceClosedError):
        blob.read()
    blob.unlink()
    assert shmrt.resources(container) == []


def test_temporary_resource_goes_with_its_last_holder(container):
    naming = {"shared_name": "x", "container": container, "temporary": True}
    first, second = Blob(fill=lambda: b"x", **naming), Blob(**naming)
    first.close()
    assert Blob(**naming).read() == b"x"
    second.close()
    assert not any(path.name.startswith(first.segment_name) for path in segment_files())


def test_killed_holders_leave_nothing_that_can_be_attached_to(container):
    naming = {"shared_name": "x", "container": container, "temporary": True}
    with Child(lambda pipe: hold(pipe, **naming), talks=True) as child:
        child.receive()
        assert Blob(**naming).read() == b"held"
    assert shmrt.resources(container) == []
    assert Blob(**naming).read() == b""


@pytest.mark.parametrize("sweeper", [Blob, shmrt.collect_garbage])
def test_sweep_takes_the_dead_and_spares_the_living(sweeper):
    with Child(hold, talks=True) as living, Child(hold, talks=True) as dead:
        kept, lost = living.receive(), dead.receive()
        dead.kill()
        sweeper()
        names = [path.name.partition(".")[0] for path in segment_files()]
        assert (names.count(kept), names.count(lost)) == (2, 0)
    assert shmrt.collect_garbage() > 0


@pytest.mark.parametrize("memfd", [False, True])
def test_handles_cross_every_start_method(context, memfd):
    with Blob(memfd=memfd) as blob:
        in_child(Blob.write, blob, b"from the child", context=context)
        assert blob.read() == b"from the child"


@pytest.mark.parametrize("memfd", [False, True])
def test_pickling_pins_a_private_resource_until_close(memfd):
    blob = Blob(memfd=memfd)
    pickled, close = pickle.dumps(blob), weakref.WeakMethod(blob.close)
    assert len(pickled) < 300
    del blob
    assert pickle.loads(pickled).read() == b""
    close()()
    with pytest.raises(shmrt.ResourceGoneError):
        pickle.loads(pickled)


def test_forked_child_keeps_what_its_parent_closes():
    blob = Blob(fill=lambda: b"x")
    with Child(lambda pipe: (pipe.recv(), pickle.loads(pickle.dumps(blob)).read())[1], talks=True) as child:
        blob.close()
        child.send()
        assert child.result() == b"x"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("daemon", [False, True])
def test_parent_that_neither_closes_nor_joins_leaves_nothing(method, daemon):
    source = f"""
import multiprocessing
blob = Blob()
process = multiprocessing.get_context({method!r}).Process(target=Blob.read, args=(blob,), daemon={daemon})
process.start()
"""
    before = segment_files()
    run_python(PRELUDE + source)
    assert segment_files() == before


def test_racing_creators_build_once(container):
    barrier, builds = multiprocessing.Barrier(6), multiprocessing.Value("i", 0)

    def fill():
        with builds.get_lock():
            builds.value += 1
        return str(os.getpid()).encode()

    def race():
        barrier.wait()
        return Blob(shared_name="x", container=container, fill=fill).read()

    children = [Child(race) for _ in range(6)]
    assert len({child.result() for child in children}) == 1
    assert builds.value == 1


def test_waiting_creator_takes_over_from_a_killed_builder(container):
    naming = {"shared_name": "x", "container": container}
    with Child(lambda pipe: Blob(fill=lambda: (pipe.send(None), pipe.recv()), **naming), talks=True) as builder:
        builder.receive()
        with pytest.raises(shmrt.ResourceNotFoundError, match="still being built"):
            shmrt.attach("x", container)
        killer = threading.Thread(target=os.kill, args=(builder.pid, signal.SIGKILL))
        killer.start()
        assert Blob(fill=lambda: b"mine", **naming).read() == b"mine"
        killer.join()


@pytest.mark.parametrize("if_exists", ["attach", "replace"])
def test_failed_build_changes_nothing(container, if_exists):
    if if_exists == "replace":
        Blob(shared_name="x", container=container).write(b"old")
    before = segment_files()
    with pytest.raises(ZeroDivisionError):
        Blob(shared_name="x", container=container, fill=lambda: 1 / 0, if_exists=if_exists)
    assert segment_files() == before
    assert Blob(shared_name="x", container=container).read() == (b"old" if if_exists == "replace" else b"")


def test_builder_that_opens_its_own_name_is_told_so(container):
    naming = {"shared_name": "x", "container": container}
    with pytest.raises(shmrt.InvalidArgumentError, match="building it"):
        Blob(fill=lambda: Blob(**naming), **naming)


def test_listing_shows_who_is_attached(container):
    with Child(lambda pipe: hold(pipe, shared_name="x", container=container), talks=True) as child:
        child.receive()
        with Blob(shared_name="x", container=container) as blob:
            (row,) = shmrt.resources(container)
            assert row.processes == blob.stats()["processes"] == sorted([os.getpid(), child.pid])
            assert row.shared_bytes == 3 * 4096
    assert shmrt.resources(container)[0].processes == []
