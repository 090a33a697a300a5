"""What a parent learns of a worker besides its results: the cells of its board, its exceptions and its death.

Each worker has a board: a few shared integers that outlive it, so that its parent can tell what it was doing when it
died or stalled. The parent writes `ROUND`; the worker writes the rest. Only a dead worker's board must be exact, and
by then the kernel has ordered the stores. The rest are estimates, so no access needs an ordering.
"""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

from shmrt.errors import WorkerError

# The cells of a board.
POSITION = 0  # the sample in hand, as a position in its batch, or NO_SAMPLE
TICKET = 1  # the request in hand, or STARTING or IDLE
SERVED = 2  # requests that this process has finished or passed over
BUSY_NANOSECONDS = 3
REQUEST_NANOSECONDS = 4  # what a request has lately taken
RESULT_BYTES = 5  # what a result has lately weighed
MEMO = 6  # this and the next two are the job's own, for its successor
ROUND = 16  # requests of earlier rounds are no longer wanted; in a cache line of its own
CELLS = 32

NO_SAMPLE = -1
STARTING, IDLE = -2, -1


@dataclass
class Casualty:
    """Stands for the result of a request that keeps killing workers, or that stalled one."""

    position: int  # of the sample in its batch, or NO_SAMPLE
    stalled: bool
    account: str  # completes a sentence whose subject is the sample


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker: its traceback there, as text."""


@dataclass
class Failure:
    """An exception on its way to the parent, in parts, since many exceptions do not survive pickling."""

    whole: bytes | None
    parts: tuple[bytes | None, bytes | None, dict[str, bytes | None]]  # class, arguments and attributes
    name: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        parts = _pickled(type(error)), _pickled(error.args), {name: _pickled(x) for name, x in vars(error).items()}
        text = "".join(traceback.format_exception(error))
        return cls(_pickled(error), parts, type(error).__qualname__, str(error), f"\n{text.rstrip()}")

    def exception(self) -> BaseException:
        kind, arguments, attributes = self.parts
        error = _unpickled(self.whole)
        if not isinstance(error, BaseException) or str(error) != self.message:
            cls = _unpickled(kind)
            if cls is None:
                error = WorkerError(f"{self.name}: {self.message}")
            else:
                error = cls.__new__(cls)
                error.args = _unpickled(arguments) or (self.message,)
        vars(error).update({name: _unpickled(value) for name, value in attributes.items()})
        error.__cause__ = WorkerTraceback(self.traceback)
        return error


def _pickled(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None


def _unpickled(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return data and pickle.loads(data)
    return None
