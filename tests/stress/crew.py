"""Worker processes that are killed at random and replaced, and the memory in which they report."""

import contextlib
import mmap
import os
import signal
import time
import traceback

import numpy as np

HANG = 20


def shared_array(shape):
    """Zeroed int64s that forked children share, and that owe nothing to shmrt."""
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


class Tally:
    def __init__(self):
        self.kills, self.operations, self.recoveries = 0, 0, []

    def record(self, seconds):
        self.kills += 1
        self.recoveries.append(seconds)


class Crew:
    """One process for each job. A job is a generator function of a random generator; each yield is one operation."""

    def __init__(self, jobs, rng, tally):
        self.jobs, self.rng, self.tally = jobs, rng, tally
        self.progress, self.stopping = shared_array(len(jobs)), shared_array(1)
        self.pids = [self._start(slot) for slot in range(len(jobs))]

    def _start(self, slot):
        seed = self.rng.integers(2**63)
        if pid := os.fork():
            return pid
        try:
            for _ in self.jobs[slot](np.random.default_rng(seed)):
                self.progress[slot] += 1
                if self.stopping[0]:
                    os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def kill_one(self, after_death=lambda slot: None):
        """Kill a random worker at a random moment, replace it, and wait until all the others have moved."""
        time.sleep(self.rng.uniform(0, 0.004))
        slot = self.rng.integers(len(self.jobs))
        os.kill(self.pids[slot], signal.SIGKILL)
        status = os.waitpid(self.pids[slot], 0)[1]
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL, f"worker {slot} failed"
        killed_at, before = time.monotonic(), self.progress.copy()
        after_death(slot)
        self.pids[slot] = self._start(slot)
        while (self.progress == before).any():
            assert time.monotonic() - killed_at < HANG, f"workers {np.flatnonzero(self.progress == before)} hang"
            time.sleep(0.0005)
        self.tally.record(time.monotonic() - killed_at)

    def stop(self):
        """Let each worker finish its operation and exit."""
        self.stopping[0] = 1
        while self.pids:
            assert os.waitstatus_to_exitcode(os.waitpid(self.pids.pop(), 0)[1]) == 0, "a worker failed"
        self.tally.operations += int(self.progress.sum())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
