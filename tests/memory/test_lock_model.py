"""Every interleaving of the lock's protocol among three processes, any of which may die at any step.

The model follows shmrt/memory/lock.py line by line. The guarded data is two words that must be equal outside the lock.
"""

from typing import NamedTuple

import pytest

PROCESSES, DEAD, DONE = 3, "dead", "done"


class State(NamedTuple):
    owner: int | None = None
    has_sleepers: bool = False
    posted: bool = False
    is_torn: bool = False
    steps: tuple = ("try",) * PROCESSES
    seen: tuple = (None,) * PROCESSES


INSIDE = {"repair", "first write", "second write", "release"}


def successors(state, me, *, swaps):
    def go(step, seen=None, **changes):
        def put(items, item):
            return (*items[:me], item, *items[me + 1 :])

        return state._replace(steps=put(state.steps, step), seen=put(state.seen, seen), **changes)

    match state.steps[me]:
        case "try":
            yield go("first write", owner=me) if state.owner is None else go("probe", state.owner)
        case "probe":
            is_gone = state.steps[state.seen[me]] in (DEAD, DONE)
            yield go("take over", state.seen[me]) if is_gone else go("flag")
        case "take over":
            yield go("repair", owner=me) if state.owner == state.seen[me] or not swaps else go("flag")
        case "flag":
            yield go("recheck", has_sleepers=True)
        case "recheck":
            yield go("try" if state.owner is None else "sleep")
        case "sleep":
            yield go("try")  # the slice ends
            if state.posted:
                yield go("try", posted=False, has_sleepers=True)
        case "repair":
            yield go("first write", is_torn=False)
        case "first write":
            assert not state.is_torn, "a process worked on unrepaired data"
            yield go("second write", is_torn=True)
        case "second write":
            yield go("release", is_torn=False)
        case "release":
            yield go("wake", owner=None)
        case "wake":
            yield go(DONE, has_sleepers=False, posted=state.posted or state.has_sleepers)
    if state.steps[me] not in (DEAD, DONE):
        yield go(DEAD)


def explore(*, swaps):
    """Check every reachable state, and that from each the living can all finish without another death."""
    reached, pending, leads_here = {State()}, [State()], {}
    while pending:
        state = pending.pop()
        assert sum(step in INSIDE for step in state.steps) <= 1, "two processes are inside"
        for me in range(PROCESSES):
            for after in successors(state, me, swaps=swaps):
                if after.steps[me] != DEAD:
                    leads_here.setdefault(after, []).append(state)
                if after not in reached:
                    reached.add(after)
                    pending.append(after)
    pending = [state for state in reached if set(state.steps) <= {DEAD, DONE}]
    can_finish = set(pending)
    while pending:
        earlier = set(leads_here.get(pending.pop(), ())) - can_finish
        can_finish |= earlier
        pending += earlier
    assert can_finish == reached, "some survivor is stuck"
    return len(reached)


def test_lock_excludes_repairs_and_never_strands_a_survivor():
    assert explore(swaps=True) > 1000


def test_model_catches_a_takeover_by_plain_store():
    with pytest.raises(AssertionError, match="two processes"):
        explore(swaps=False)
