"""Kills a real process at every step of a protocol, with no hook in the code under test.

    for death in at_each_write():
        table = make_table()
        finished = death.during(lambda: table.insert(keys, values))
        check(table, finished)

Each turn forks a child, runs the action under ptrace, and sends SIGKILL one step later than the turn before. The last
turn is the one in which the action finishes; that child is killed too, before it can tidy up.
"""

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import signal
import traceback

import pytest

from shmrt.memory import exit as exit_hooks
from tests.support.processes import segment_files

TRACEME, SINGLESTEP, SYSCALL = 0, 9, 24

_libc = ctypes.CDLL(None)
_ptrace = _libc.ptrace
_ptrace.argtypes = [ctypes.c_long] * 4


def at_each_write(stride=1, *, always=False):
    """Steps are the machine instructions that change a segment which the child had mapped when the action began.

    Stepping costs tens of microseconds an instruction: keep the action to compiled calls and the segments small. To
    keep `make test` short, this samples the steps, unless `always` or SHMRT_TEST_EVERY_STEP is set, as in CI.
    """
    return _deaths(SINGLESTEP, stride if always or os.environ.get("SHMRT_TEST_EVERY_STEP") else 5 * stride)


def at_each_system_call(stride=1):
    """Steps are system calls: the child dies as it enters one, with the one before complete."""
    return _deaths(SYSCALL, 2 * stride)  # ptrace stops at entries and at exits


def _deaths(request, stride):
    for step in itertools.count(1, stride):
        death = Death(request, step)
        yield death
        if death.finished:
            assert step > 1, "the action took no step, so nothing was tested"
            return


class Death:
    def __init__(self, request, step):
        self.request, self.step, self.finished = request, step, False

    def during(self, action, prepare=None):
        """Kill a child inside `action()`, or `action(prepare())` with `prepare` unwatched. True if it had finished."""
        with self.stopped_during(action, prepare):
            return self.finished

    @contextlib.contextmanager
    def stopped_during(self, action, prepare=None):
        """The same, but the child stays stopped at its step until the block ends. Yields its id."""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {_libc.sched_getcpu()})  # a step between cores costs two interrupts
        pid = os.fork()
        if not pid:
            _be_traced(action, prepare)
        reaped = False
        try:
            status = self._advance(pid)
            reaped = not os.WIFSTOPPED(status)
            if reaped and os.waitstatus_to_exitcode(status) == 77:
                pytest.skip("ptrace is not allowed here")
            assert not reaped, f"the child ended by itself, with status {os.waitstatus_to_exitcode(status)}"
            assert os.WSTOPSIG(status) in (signal.SIGTRAP, signal.SIGUSR2), signal.Signals(os.WSTOPSIG(status))
            self.finished = os.WSTOPSIG(status) == signal.SIGUSR2
            yield pid
        finally:
            os.sched_setaffinity(0, cores)
            if not reaped:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _advance(self, pid):
        status = os.waitpid(pid, 0)[1]
        if not os.WIFSTOPPED(status):
            return status
        watched = _Watch(pid) if self.request == SINGLESTEP else None
        steps = 0
        while steps < self.step:
            _ptrace(self.request, pid, 0, 0)
            status = os.waitpid(pid, 0)[1]
            if not os.WIFSTOPPED(status) or os.WSTOPSIG(status) != signal.SIGTRAP:
                break
            steps += watched is None or watched.changed()
        return status


def _be_traced(action, prepare):
    try:
        gc.disable()
        exit_hooks.watch_outcome = lambda: None  # it writes nothing shared, and would step through all pytest's frames
        arguments = (prepare(),) if prepare else ()
        if _ptrace(TRACEME, 0, 0, 0):
            os._exit(77)
        pid, kill, stop, done = os.getpid(), os.kill, int(signal.SIGSTOP), int(signal.SIGUSR2)
        kill(pid, stop)
        result = action(*arguments)  # noqa: F841  (kept, so that the kill finds its arrays still held)
        kill(pid, done)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Watch:
    """Tells when any segment that the process maps has changed."""

    def __init__(self, pid):
        with open(f"/proc/{pid}/maps") as maps:
            inodes = {int(line.split()[4]) for line in maps if "/dev/shm/" in line}
        self.views = []
        for path in (path for path in segment_files() if path.stat().st_ino in inodes):
            with open(path, "rb") as file:
                self.views.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        self.copies = [bytearray(view) for view in self.views]

    def changed(self):
        if self.copies == self.views:
            return False
        self.copies = [bytearray(view) for view in self.views]
        return True
