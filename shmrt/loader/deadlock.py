"""Recognises a forked worker that waits for a lock which one of its parent's threads held at the fork.

That thread does not exist in the worker. If each thread that does is asleep on a futex private to the process, with no
timeout, then none is left to wake another.
"""

import os

_FUTEX_CALL = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_FUTEX_PRIVATE = 128


def helpless_sleep(pid: int) -> list[str] | None:
    """How often each thread has run, if all are in such a sleep. The same answer twice proves a deadlock."""
    switches = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/syscall") as file:
                call, *arguments = file.read().split()
            if call != _FUTEX_CALL or not int(arguments[1], 16) & _FUTEX_PRIVATE or int(arguments[3], 16):
                return None
            with open(f"/proc/{pid}/task/{thread}/status") as file:
                switches += [line for line in file if "ctxt_switches" in line]
    except OSError:  # it has ended, or this process may not look
        return None
    return switches
