import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import shmrt
from shmrt.cli import doctor
from tests.cli.command import attempt, eventually, failure, on_terminal, run, run_json
from tests.support.processes import Child, run_python, small_shm

HOSTILE = "[bold]a[/] :smile: \x1b[2J\nb\u202e"
ESCAPED = r"[bold]a[/] :smile: \x1b[2J\nb\u202e"


def test_help_version_and_usage_errors():
    assert "doctor" in run()
    assert shmrt.__version__ in run("--version")
    assert "No such command" in failure("frobnicate", status=2)
    assert "--interval" in failure("top", "--interval", "nan", status=2)
    assert "shmrt stat --help" in failure("stat", status=2)


def test_a_full_disk_gets_one_line(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert "No space left" in failure("ls", prefix=["sh", "-c", '"$@" >/dev/full', "sh"])


def test_ctrl_c_inside_a_finalizer_still_ends_the_command():
    source = """
        import signal, time, shmrt.cli
        class Interrupted:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)
        shmrt.collect_garbage = lambda: [Interrupted() and None, time.sleep(3600)]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            shmrt.cli.main(["gc"])
        except SystemExit as ending:
            print(ending.code)
    """
    assert run_python(source) == "130"


def test_importing_shmrt_loads_no_command_line():
    run_python("import shmrt, sys; shmrt.DenseHashTable; assert not {'click', 'rich', 'shmrt.cli'} & set(sys.modules)")


def test_ls_gives_each_kind(container):
    with (
        shmrt.DenseHashTable("int64", "int64", data={1: 2, 3: 4}, shared_name="table", container=container),
        shmrt.OrderedStagingMap(capacity=4, shared_name="queue", container=container) as staging,
        shmrt.SharedTensor((2, 3), "float32", container=container) as private,
    ):
        staging.put(0, np.zeros(3))
        rows = run_json("ls", "--container", container)
        assert [(row["shared_name"], row["kind"], row["entries"], row["processes"]) for row in rows] == [
            ("queue", "OrderedStagingMap", 1, [os.getpid()]),
            ("table", "DenseHashTable", 2, [os.getpid()]),
            (None, "SharedTensor", 6, [os.getpid()]),
        ]
        lines = run("ls", "--container", container).splitlines()
        assert lines[1].split()[-3:] == ["1", "25%", str(os.getpid())]
        assert private.segment_name in lines[3]
        assert run_json("stat", private.segment_name)["shape"] == [2, 3]
    assert run("ls", "--container", container + "-other") == "No resources.\n"


def test_names_are_plain_text(container):
    with shmrt.OrderedStagingMap(shared_name=HOSTILE, container=container) as staging:
        staging.abort(HOSTILE)
        for command in (["ls"], ["stat", HOSTILE], ["top"]):
            with on_terminal(*command, "--container", container) as terminal:
                assert "\u202e" not in terminal.wait_for(ESCAPED)
        assert run_json("stat", HOSTILE, "--container", container)["shared_name"] == HOSTILE
        assert ESCAPED in run("rm", HOSTILE, "--container", container)
        assert ESCAPED in failure("rm", HOSTILE, "--container", container)


def test_stat_says_who_waits_for_what(container):
    with shmrt.OrderedStagingMap(capacity=1, shared_name="queue", container=container) as staging:
        staging.put(0, 0)
        with Child(staging.put, 1, 1) as producer, Child(staging.take, 7) as consumer:
            eventually(lambda: len(staging.stats()["waiters"]) == 2)
            consumer.stop()
            shown = run("stat", "queue", "--container", container)
            assert f"process {producer.pid} waits for room to put key 1" in shown
            assert f"process {consumer.pid} waits for key 7" in shown
            assert f"process {consumer.pid} is stopped" in shown
            assert f"kill -CONT {consumer.pid}" in attempt("doctor").stdout
    assert f"--container '{container}'" in failure("stat", "queue")


def churn_staging(staging):
    while True:
        staging.keys()


def churn_table(table):
    keys = np.arange(200_000)
    while True:
        table.insert(keys, keys)
        table.clear()


def test_stopped_lock_holders_hang_nothing(container):
    with (
        shmrt.OrderedStagingMap(shared_name="queue", container=container) as staging,
        shmrt.DenseHashTable("int64", "int64", shared_name="table", container=container) as table,
    ):
        for key in range(5000):
            staging.put(key, key)
        with Child(churn_staging, staging) as holder, Child(churn_table, table) as writer:

            def stopped_with_the_lock():
                holder.stop()
                return staging.stats()["lock_holder"] or holder.resume()

            eventually(stopped_with_the_lock)
            writer.stop()
            shown = run("ls", "--container", container)
            assert f"queue: process {holder.pid} holds the lock" in shown
            assert f"table: process {writer.pid} is stopped" in shown
            assert run_json("stat", "queue", "--container", container)["entries"] == 5000


def build_for_ever(pipe, container):
    shmrt.DenseHashTable(str, str, data=lambda: pipe.send(None) or pipe.recv(), shared_name="t", container=container)


def test_a_table_that_is_being_built(container):
    with Child(build_for_ever, container, talks=True) as builder:
        builder.receive()
        assert "t: its creator is still filling it" in run("ls", "--container", container)
        assert run_json("stat", "t", "--container", container)["processes"] == [builder.pid]
        assert "still being built" in failure("get", "t", "key", "--container", container)


def test_top_follows_changes_and_quits(container):
    with on_terminal("top", "--container", container, "--interval", 0.05) as terminal:
        terminal.wait_for("0 resources")
        with shmrt.SharedTensor((1234,), "int8", shared_name="newcomer", container=container):
            terminal.wait_for("1,234")
        terminal.press("q")
        terminal.wait_for()
        assert terminal.process.wait() == 0
    with on_terminal("top", "--container", container) as terminal:
        terminal.wait_for("newcomer")
        terminal.process.send_signal(signal.SIGINT)
        assert "Traceback" not in terminal.wait_for()
        assert terminal.process.wait() == 0
    looks = run("top", "--container", container, "--interval", 0.05, "--count", 2, "--json").splitlines()
    assert [json.loads(look)[0]["entries"] for look in looks] == [1234, 1234]


def test_rm_and_reset(container):
    first, second, third = (shmrt.OrderedStagingMap(shared_name=name, container=container) for name in "abc")
    with first, second, third:
        assert run_json("rm", "a", "--container", container) == {"removed": 1}
        with pytest.raises(shmrt.ResourceGoneError):
            first.put(0, 0)
        second.put(0, 0)
        assert run("reset", container) == "Removed 2 resources.\n"
        assert not shmrt.resources(container)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"junk"), lambda path: path.chmod(0o644)])
def test_an_unreadable_segment_is_listed_and_removed(container, damage):
    with shmrt.DenseHashTable("int64", "int64", shared_name="victim", container=container) as table:
        segment = table.segment_name
    damage(Path("/dev/shm", segment))
    assert f"{segment}: damaged" in run("ls")
    assert run_json("stat", "victim", "--container", container)["state"] == "unreadable"
    assert segment in attempt("doctor").stdout
    run("rm", segment)
    assert not list(Path("/dev/shm").glob(f"{segment}*"))


def test_rm_takes_no_other_file(tmp_path):
    (tmp_path / "precious").touch()
    assert "no resource is named" in failure("rm", f"../..{tmp_path}/precious")
    assert (tmp_path / "precious").exists()


def hold_a_temporary(pipe, container):
    with shmrt.SharedTensor((1 << 20,), "int8", shared_name="job", container=container, temporary=True):
        pipe.send(None)
        pipe.recv()


def test_gc_frees_what_ls_and_doctor_report(container):
    with Child(hold_a_temporary, container, talks=True) as child:
        child.receive()
    assert [row["state"] for row in run_json("ls", "--container", container)] == ["abandoned"]
    assert "shmrt gc" in attempt("doctor").stdout
    assert run_json("gc")["freed_bytes"] >= 1 << 20
    assert run_json("ls", "--container", container) == []


def test_doctor_on_a_small_and_on_a_full_shm():
    findings = {finding["check"]: finding for finding in run_json("doctor", prefix=small_shm("64m"))}
    assert findings["room"]["status"] == "warning" and "--shm-size" in findings["room"]["remedy"]
    done = attempt("doctor", prefix=small_shm("64k"))
    assert (done.returncode, done.stderr) == (1, "shmrt: there is a problem with: room.\n")


def system_with(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({}, "warning"),
        ({"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=yes\n"}, "warning"),
        ({"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=no\n"}, "ok"),
        ({"etc/systemd/logind.conf": "[Login]\nRemoveIPC = no\n"}, "ok"),
        ({"etc/systemd/logind.conf": "RemoveIPC=no", "usr/lib/systemd/logind.conf.d/a.conf": "RemoveIPC=1"}, "warning"),
    ],
)
def test_doctor_reads_logind_settings(tmp_path, files, status):
    assert doctor.check_remove_ipc(54321, system_with(tmp_path, files)).status == "ok"
    (tmp_path / "run/systemd/seats").mkdir(parents=True)
    assert doctor.check_remove_ipc(54321, tmp_path).status == status
    assert doctor.check_remove_ipc(0, tmp_path).status == "ok"


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "2048\n"},
        {"proc/self/cgroup": "4:memory:/docker/a\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "2048\n"},
    ],
)
def test_doctor_finds_the_memory_limit(tmp_path, files):
    finding = doctor.check_memory_limit(4096, system_with(tmp_path, files))
    assert finding.status == "warning" and "2.0 KiB" in finding.detail
    assert doctor.check_memory_limit(1024, tmp_path).status == "ok"
