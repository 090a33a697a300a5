"""The error for each way in which a request can be refused."""

import sys
from typing import Any

from shmrt import errors
from shmrt.staging.control import glance


def in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


def _label(request: Any) -> str:
    return glance(request.board)["label"]


def _wanted(request: Any) -> str:
    if not hasattr(request, "is_keyed"):
        return f"room for key {request.key} ({request.nbytes:,} bytes)"
    return f"key {request.key}" if request.is_keyed else "an entry"


def bad_key(key: object, lowest: int, highest: int) -> Exception:
    if isinstance(key, int) or getattr(getattr(key, "dtype", None), "kind", None) == "u":
        return errors.InvalidArgumentError(f"a staging key is one int64, from {lowest} to {highest}; this one is not.")
    return errors.InvalidTypeError(f"a staging key is an integer; got {type(key).__name__}.")


def read_only(request: Any) -> Exception:
    return errors.ReadOnlyError(f"{_label(request)} is open with readonly=True. Attach without it to put or take.")


def timed_out(request: Any) -> Exception:
    state = glance(request.board)
    return errors.WaitTimeoutError(
        f"timed out waiting for {_wanted(request)} in {state['label']}, which has {state['size']:,} complete, "
        f"{state['incomplete_size']:,} incomplete and {state['held']:,} reserved or claimed entries, "
        f"of {state['bytes']:,} bytes (capacity={state['capacity']}, memory_limit={state['memory_limit']})."
    )


def lock_is_stuck(request: Any) -> Exception:
    state = glance(request.board)
    holder = f"process {state['lock_holder']}" if state["lock_holder"] else "another process"
    return errors.WaitTimeoutError(
        f"timed out waiting for {state['label']}: {holder} has it locked. If that one is stopped, resume or kill it."
    )


def aborted(request: Any) -> Exception:
    state = glance(request.board)
    return errors.StagingAbortedError(f"{state['label']} was aborted: {state['aborted']}")


def finished(request: Any) -> Exception:
    return errors.StagingFinishedError(
        f"every producer of {_label(request)} has finished, so there is no use waiting for {_wanted(request)}."
    )


def put_after_finish(request: Any) -> Exception:
    return errors.StagingFinishedError(
        f"cannot put key {request.key}: {_label(request)} has had its {request.board.producers} finish() call(s). "
        "Create it with producers= set to the number of calls to expect, and with temporary=True if each run "
        "should start afresh."
    )


def duplicate_key(request: Any) -> Exception:
    return errors.DuplicateKeyError(
        f"key {request.key} is in {_label(request)} already. Take it first, or use another."
    )


def duplicate_component(request: Any) -> Exception:
    return errors.DuplicateKeyError(
        f"key {request.key} in {_label(request)} has one of these components already. Put only the missing ones."
    )


def put_after_skip(request: Any) -> Exception:
    return errors.DuplicateKeyError(f"key {request.key} was skipped in {_label(request)}, so it cannot be put.")


def too_large(request: Any) -> Exception:
    return errors.EntryTooLargeError(
        f"key {request.key} has {request.nbytes} bytes, but {_label(request)} has "
        f"memory_limit={request.board.memory_limit}, so it could never fit. Split the entry or raise the limit."
    )


def component_taken(request: Any) -> Exception:
    return errors.InvalidArgumentError(
        f"some of these components of key {request.key} in {_label(request)} were taken already. Ask for the others."
    )


def skipped(request: Any) -> Exception:
    return errors.KeySkippedError(f"key {request.key} was skipped in {_label(request)}.")


def lost(request: Any) -> Exception:
    return errors.PeerDiedError(
        f"the process that reserved key {request.key} in {_label(request)} died before it published it. "
        "The key may be put again, or skipped."
    )


def _casualty(request: Any, role: str) -> str:
    state = glance(request.board)
    return f"a {role} of {state['label']}" if state[f"dead_{role}s"] else f"a process that had opened {state['label']}"


def producers_died(request: Any) -> Exception:
    return errors.PeerDiedError(
        f"no use waiting for {_wanted(request)}: {_casualty(request, 'producer')} died before it called finish(), "
        "and no producer can go on. Start another, or call finish() in its place."
    )


def consumers_died(request: Any) -> Exception:
    return errors.PeerDiedError(
        f"no use waiting for {_wanted(request)}: {_casualty(request, 'consumer')} died, and no consumer is left. "
        "The entries are intact; start another consumer and put again."
    )


def left_alone(request: Any) -> Exception:
    return errors.PeerDiedError(
        f"no use waiting for {_wanted(request)}: every other process that had {_label(request)} has ended. "
        "If they ended as they should, have the producers call finish()."
    )


def poisoned(request: Any) -> Exception:
    return _carrying(errors.PoisonedEntryError, request, "three processes in a row died while they had claimed it")


def unreadable(request: Any, cause: Exception) -> Exception:
    return _carrying(errors.UnreadableEntryError, request, f"its value cannot be rebuilt in this process ({cause!r})")


def _carrying(kind: type[errors.RemovedEntryError], request: Any, reason: str) -> Exception:
    error = kind(f"key {request.key} has been removed from {_label(request)}: {reason}. This error's load() has it.")
    parcels, several = request.parcels, request.board.components > 1
    error.key = request.key
    error.load = lambda: tuple(parcel.unpack() for parcel in parcels) if several else parcels[0].unpack()
    return error


def no_private_memory(request: Any) -> Exception:
    return MemoryError(f"there is no memory to copy {_wanted(request)} out of {_label(request)}, where it remains.")
