"""Real processes for tests: forked children, fresh interpreters and namespaces."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import psutil
import pytest

PATIENCE = 60


def segment_files():
    return set(Path("/dev/shm").glob(f"shmrt-{os.geteuid()}-*"))


def private_memory():
    """Bytes that this process holds outside shared memory and mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Child:
    """Runs `target(*args)` in another process. Leaving the `with` block kills it if it still runs.

    With `talks=True` the target's first argument is a pipe, whose other end is behind `send` and `receive`.
    """

    def __init__(self, target, *args, talks=False, context=None):
        context = context or multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_report, args=(theirs, target, (theirs, *args) if talks else args))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def send(self, message=None):
        self._pipe.send(message)

    def receive(self):
        assert self._pipe.poll(PATIENCE), "the child said nothing"
        message = self._pipe.recv()
        if isinstance(message, _Failure):
            pytest.fail(f"the child failed:\n{message}")
        return message

    def result(self):
        """Wait for the child to end, and return what its target returned."""
        value = self.receive()
        self._process.join(PATIENCE)
        return value

    def kill(self):
        self._process.kill()
        self._process.join()

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        while psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
            os.sched_yield()

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()


class _Failure(str):
    pass


def _report(pipe, target, args):
    try:
        pipe.send(target(*args))
    except BaseException:
        pipe.send(_Failure(traceback.format_exc()))
        raise SystemExit(1) from None


def in_child(target, *args, context=None):
    """Return `target(*args)`, computed in another process."""
    with Child(target, *args, context=context) as child:
        return child.result()


def run_python(source, *args, prefix=(), **options):
    """Run `source` in an unrelated interpreter, which must succeed and keep stderr empty. Returns its output."""
    command = [*prefix, sys.executable, "-W", "error", "-c", textwrap.dedent(source), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.strip()


def unshare(*flags):
    """A command prefix that enters new namespaces. Skips the test where that is not allowed."""
    prefix = ["unshare", *flags] if os.geteuid() == 0 else ["unshare", "--map-root-user", *flags]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not create namespaces")
    return prefix


def small_shm(size="64m"):
    """A command prefix that gives the command a private /dev/shm of `size`."""
    return [*unshare("--mount"), "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "sh"]


def loopback_only():
    """A command prefix that gives the command a network with nothing but loopback."""
    return [*unshare("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
