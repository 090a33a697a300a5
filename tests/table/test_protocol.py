"""A model of the slot protocol in groups.py, checked over every interleaving of one reader with the writers.

Each `yield` is one load or store. Writers take turns under a lock, so they are one thread here, which may die at any
step and be followed by another. Memory is sequentially consistent: this checks the order of the steps, and the fences
in the real code are what holds the processor to it. Groups have one slot and rows two words.
"""

import itertools

import pytest

GROUPS = 2  # every key's home is group 0
EMPTY = {
    **{(field, group): 0 for field in ("tag", "key", "row", "passers", "version") for group in range(GROUPS)},
    **{(field, row): 0 for field in ("low", "high") for row in range(4)},
    "free": (0, 1, 2, 3),
    "tally": (0, 0),
}


def read(key, flaw):
    """Yields the address to load, and is sent what is there. The state word is version and passers together."""
    while True:
        for group in range(GROUPS):
            version, passers = yield "state", group
            if (yield "tag", group) and (yield "key", group) == key:
                row = yield "row", group
                value = (yield "low", row), (yield "high", row)
                if flaw == "no second look" or (yield "state", group)[0] == version:
                    return value
                break
            if not passers:
                return None
        else:
            return None


def write(memory, key, value, flaw):
    """The stores of one put, or of one removal if `value` is None, given the memory as it is under the lock."""
    place = next((g for g in range(GROUPS) if memory["tag", g] and memory["key", g] == key), None)
    count = length(memory)

    def bump(group):
        return ("version", group), memory["version", group] + 1

    def free(row):
        yield ("low", row), "link"
        yield "free", (row, *memory["free"])

    if value is not None:
        if place is not None and flaw == "overwrite in place":
            row = memory["row", place]
        else:
            row = memory["free"][0]
            yield "free", memory["free"][1:]
        yield ("low", row), value
        yield ("high", row), value
    if place is None and value is not None:
        place = next((g for g in range(GROUPS) if not memory["tag", g]), None)
        if place is None:
            return
        passing = [(("passers", group), memory["passers", group] + 1) for group in range(place)]
        yield from passing if flaw != "count after publishing" else ()
        yield from [bump(place)] if flaw != "no bump on reuse" else ()
        yield ("row", place), row
        yield ("key", place), key
        yield from [("tally", (place, count))] if flaw != "tally after publishing" else ()
        yield ("tag", place), 1
        yield "tally", (place, count)
        yield from passing if flaw == "count after publishing" else ()
    elif value is not None and flaw != "overwrite in place":
        old = memory["row", place]
        yield ("row", place), row
        yield from [bump(place)] if flaw != "no bump before freeing" else ()
        yield from free(old)
    elif value is None and place is not None:
        yield "tally", (place, count - 1)
        yield ("tag", place), 0
        yield bump(place)
        for group in range(place):
            yield ("passers", group), memory["passers", group] - 1
        yield from free(memory["row", place])


def length(memory):
    place, others = memory["tally"]
    return others + memory["tag", place]


def entries(memory):
    rows = {memory["key", g]: memory["row", g] for g in range(GROUPS) if memory["tag", g]}
    return {key: (memory["low", row], memory["high", row]) for key, row in rows.items()}


def histories(memory, changes, flaw, may_die=True):
    """Each sequence of states that the changes can take memory through, with one death at most."""
    if not changes:
        yield [memory]
        return
    states, memory = [memory], dict(memory)
    for address, value in write(memory, *changes[0], flaw):
        if may_die:
            yield from (states[:-1] + rest for rest in histories(states[-1], changes[1:], flaw, may_die=False))
        memory[address] = value
        states = [*states, dict(memory)]
    yield from (states[:-1] + rest for rest in histories(states[-1], changes[1:], flaw, may_die))


def check_reader(states, key, flaw):
    """Each load may see any state from that of the load before on. The result must have been true in between."""
    truths = [entries(state).get(key) for state in states]

    def load(state, address):
        return (state["version", address[1]], state["passers", address[1]]) if address[0] == "state" else state[address]

    def explore(loaded, first, now):
        reader = read(key, flaw)
        try:
            address = next(reader)
            for value in loaded:
                address = reader.send(value)
        except StopIteration as result:
            assert result.value in truths[first : now + 1], f"read {result.value}"
            return
        for moment in range(now, len(states)):  # of moments that give the same value, the earliest allows the most
            if moment == now or load(states[moment], address) != load(states[moment - 1], address):
                explore([*loaded, load(states[moment], address)], first, moment)

    for first in range(len(states)):
        explore([], first, first)


def check(flaw=None):
    checked = 0
    for start in ([("a", 1)], [("b", 2), ("a", 1)]):
        [[*_, memory]] = histories(EMPTY, start, None, may_die=False)
        for changes in itertools.product([("a", 3), ("a", None), ("b", None), ("c", 4)], repeat=2):
            written = {(key, (value, value)) for key, value in [*start, *changes]}
            for states in histories(memory, [*changes], flaw):
                for state in states:
                    assert length(state) == len(entries(state))
                    assert written.issuperset(entries(state).items()), "a death here would leave a torn value"
                for key in "ac":
                    check_reader(states, key, flaw)
                checked += 1
    return checked


def test_every_interleaving_reads_what_was_once_true():
    assert check() > 300


@pytest.mark.parametrize(
    "flaw",
    [
        "no second look",
        "overwrite in place",
        "count after publishing",
        "tally after publishing",
        "no bump on reuse",
        "no bump before freeing",
    ],
)
def test_the_model_catches_a_broken_protocol(flaw):
    with pytest.raises(AssertionError):
        check(flaw)
