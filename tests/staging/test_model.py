"""The map agrees with a simple model, and no array changes under its holder."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import shmrt

CAPACITY, LIMIT = 4, 30_000
keys = st.integers(-3, 5)
sizes = st.sampled_from([0, 3, 200, 1500, 3000])


class Machine(RuleBasedStateMachine):
    components = 1

    def __init__(self):
        super().__init__()
        self.staging = shmrt.OrderedStagingMap(["int64"] * self.components, capacity=CAPACITY, memory_limit=LIMIT)
        self.everything = list(range(self.components))
        self.ready, self.partial, self.skipped, self.kept, self.serial = {}, {}, set(), [], 0

    def teardown(self):
        self.staging.close()

    def subset(self, data):
        return sorted(data.draw(st.sets(st.sampled_from(self.everything), min_size=1)))

    def nbytes(self):
        return sum(part.nbytes for entry in [*self.ready.values(), *self.partial.values()] for part in entry.values())

    def check(self, got, entry, indices):
        for array, index in zip(got, indices, strict=True):
            assert np.array_equal(array, entry[index])
            self.kept.append((array, entry[index]))

    def remove(self, key, indices):
        for index in indices:
            del self.ready[key][index]
        if not self.ready[key]:
            del self.ready[key]

    @rule(key=keys, size=sizes, data=st.data())
    def put(self, key, size, data):
        indices, begun = self.subset(data), self.partial.get(key, {})
        self.serial += 1
        parts = {index: np.full(size, self.serial * 10 + index) for index in indices}
        entry, added = begun | parts, 8 * size * len(indices)
        completes = len(entry) == self.components
        fits = self.nbytes() + added <= LIMIT and not (completes and len(self.ready) >= CAPACITY)
        if key in self.ready or key in self.skipped or begun.keys() & parts.keys():
            error = shmrt.DuplicateKeyError
        elif sum(part.nbytes for part in entry.values()) > LIMIT:
            error = shmrt.EntryTooLargeError
        elif not fits and not (begun and not self.ready):
            error = shmrt.WaitTimeoutError
        else:
            self.staging.put(key, list(parts.values()), indices, timeout=0)
            self.partial.pop(key, None)
            (self.ready if completes else self.partial)[key] = entry
            return
        with pytest.raises(error):
            self.staging.put(key, list(parts.values()), indices, timeout=0)

    @rule(key=keys, peek=st.booleans(), data=st.data())
    def get(self, key, peek, data):
        indices, call = self.subset(data), self.staging.peek if peek else self.staging.take
        if key in self.ready and self.ready[key].keys() >= set(indices):
            self.check(call(key, indices, timeout=0), self.ready[key], indices)
            if not peek:
                self.remove(key, indices)
            return
        with pytest.raises(ValueError if key in self.ready else KeyError if key in self.skipped else TimeoutError):
            call(key, indices, timeout=0)
        if not peek:
            self.skipped.discard(key)

    def smallest(self, indices):
        key = min((key for key, entry in self.ready.items() if entry.keys() >= set(indices)), default=None)
        if key is not None and self.skipped and min(self.skipped) < key:
            self.skipped.remove(min(self.skipped))
        return key

    @rule(data=st.data())
    def take_smallest(self, data):
        indices = self.subset(data)
        if (expected := self.smallest(indices)) is None:
            with pytest.raises(TimeoutError):
                self.staging.take_smallest(indices, timeout=0)
            return
        key, got = self.staging.take_smallest(indices, timeout=0)
        assert key == expected
        self.check(got, self.ready[key], indices)
        self.remove(key, indices)

    @rule(fails=st.booleans())
    def claim(self, fails):
        expected = self.smallest(self.everything)
        try:
            with self.staging.claim(timeout=0) as (key, got):
                assert key == expected
                self.check(got, self.ready[key], self.everything)
                1 / (not fails)
            del self.ready[key]
        except TimeoutError:
            assert expected is None
        except ZeroDivisionError:
            pass

    @rule(key=keys)
    def skip(self, key):
        self.staging.skip(key)
        self.ready.pop(key, None)
        self.partial.pop(key, None)
        self.skipped.add(key)

    @rule(really=st.sampled_from([False, False, True]))
    def drop_arrays_or_clear(self, really):
        del self.kept[::2]
        if really:
            self.staging.clear()
            self.ready, self.partial, self.skipped = {}, {}, set()

    @invariant()
    def agrees(self):
        assert self.staging.keys() == sorted(self.ready)
        assert (len(self.staging), self.staging.incomplete_size()) == (len(self.ready), len(self.partial))
        assert self.staging.stats()["bytes"] == self.nbytes()
        assert all(np.array_equal(array, expected) for array, expected in self.kept)


class MachineOfThree(Machine):
    components = 3


TestOneComponent, TestThreeComponents = Machine.TestCase, MachineOfThree.TestCase
TestOneComponent.settings = TestThreeComponents.settings = settings(max_examples=40, stateful_step_count=60)


def test_many_keys_in_random_order_come_out_sorted(staging):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 30_000).tolist()
    for key in keys:
        staging.put(key, key)
    assert [staging.take(key) for key in keys[::3]] == keys[::3]
    staging.finish()
    assert list(staging) == [(key, key) for key in sorted(set(keys) - set(keys[::3]))]
