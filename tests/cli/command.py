"""Runs the command line as a user would: in a process of its own, on pipes or on a terminal."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress

from tests.support.processes import PATIENCE

COMMAND = [sys.executable, "-W", "error", "-m", "shmrt"]


def attempt(*arguments, prefix=(), **options):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=PATIENCE, **{"text": True, **options})


def run(*arguments, **options):
    """The output of a command that must succeed and keep stderr empty."""
    done = attempt(*arguments, **options)
    assert not done.returncode and not done.stderr, done.stderr
    return done.stdout


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options), parse_constant=_not_json)


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def failure(*arguments, status=1, **options):
    """The one line of a command that must fail."""
    done = attempt(*arguments, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert done.stderr.startswith("shmrt: ") and done.stderr[:-1].isprintable(), done.stderr
    return done.stderr


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.shown = process, descriptor, b""

    def wait_for(self, text=None):
        """Read until `text` has been shown, or to the end."""
        with suppress(OSError):
            while text is None or text.encode() not in self.shown:
                assert select.select([self.descriptor], [], [], PATIENCE)[0], self.shown
                self.shown += os.read(self.descriptor, 1 << 16)
        assert text is None or text.encode() in self.shown, self.shown
        return self.shown.decode()

    def press(self, keys):
        os.write(self.descriptor, keys.encode())


@contextmanager
def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 160))
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "160", "LINES": "40"}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
