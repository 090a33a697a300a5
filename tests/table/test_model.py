"""Any sequence of calls leaves a table equal to a dict that was given the same."""

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from shmrt import DenseHashTable

SMALL = st.integers(-20, 60)
TEXT = st.builds(
    lambda n, size: f"{n}\0é"[:size].ljust(size, "k"), SMALL, st.sampled_from([0, 3, 7, 8, 14, 15, 16, 90])
)
OBJECTS = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=4) | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(SMALL, inner, max_size=2),
    max_leaves=4,
)
KEYS = {
    "int8": ("int8", (), SMALL),
    "int64": ("int64", (), SMALL | st.sampled_from([-(2**63), 2**63 - 1])),
    "uint64": ("uint64", (), st.integers(0, 40) | st.integers(2**64 - 40, 2**64 - 1)),
    "3 x int16": ("int16", (3,), st.tuples(*[st.integers(-1, 2)] * 3)),
    "3 x int32": ("int32", (3,), st.tuples(*[st.integers(-1, 2)] * 3)),
    "2 x int64": ("int64", (2,), st.tuples(*[st.integers(-3, 4)] * 2)),
    "3 x int64": ("int64", (3,), st.tuples(*[st.integers(-1, 2)] * 3)),
    "str": (str, (), TEXT),
    "bytes": (bytes, (), TEXT.map(lambda text: text.encode() + b"\xff")),
}
VALUES = {
    "int64": ("int64", (), st.integers(-(2**40), 2**40)),
    "float32": ("float32", (), SMALL.map(float)),
    "3 x int16": ("int16", (3,), st.lists(SMALL, min_size=3, max_size=3)),
    "row": ("float64", (5,), st.lists(SMALL.map(float), min_size=5, max_size=5)),
    "str": (str, (), TEXT | st.text(max_size=300)),
    "object": (object, (), OBJECTS),
}
PAIRINGS = [
    ("int64", "int64"),
    ("int8", "row"),
    ("uint64", "object"),
    ("3 x int16", "float32"),
    ("3 x int32", "str"),
    ("2 x int64", "3 x int16"),
    ("3 x int64", "row"),
    ("str", "int64"),
    ("bytes", "str"),
]


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(("key_kind", "value_kind"), PAIRINGS)
def test_agrees_with_dict(key_kind, value_kind):
    key_dtype, key_shape, keys = KEYS[key_kind]
    value_dtype, value_shape, values = VALUES[value_kind]
    key_lists, pair_lists = st.lists(keys, max_size=25), st.lists(st.tuples(keys, values), max_size=25)

    def columns(pairs):
        return [key for key, _ in pairs], [value for _, value in pairs]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model, self.next_id = {}, 0
            self.table = DenseHashTable(
                key_dtype, value_dtype, key_shape=key_shape, value_shape=value_shape, initial_num_buckets=2
            )

        def pass_ids(self, pairs):
            if value_kind == "int64":
                self.next_id = max([self.next_id, *(value + 1 for _, value in pairs)])

        def teardown(self):
            self.table.close()

        @rule(pairs=pair_lists)
        def insert(self, pairs):
            self.table.insert(*columns(pairs))
            self.model.update(pairs)
            self.pass_ids(pairs)

        @rule(key=keys, value=values)
        def set_item(self, key, value):
            self.table[key] = self.model[key] = value
            self.pass_ids([(key, value)])

        @rule(key=keys)
        def pop(self, key):
            assert plain(self.table.pop(key, "absent")) == self.model.pop(key, "absent")

        @rule(batch=key_lists)
        def remove(self, batch):
            assert self.table.remove(batch) == len(set(batch) & set(self.model))
            self.model = {key: value for key, value in self.model.items() if key not in batch}

        @rule(pairs=pair_lists)
        def lookup_or_insert(self, pairs):
            self.pass_ids([pair for pair in pairs if pair[0] not in self.model])
            assert self.table.lookup_or_insert(*columns(pairs)).tolist() == [self.model.setdefault(*p) for p in pairs]

        @rule(batch=key_lists)
        def contains(self, batch):
            assert self.table.contains(batch).tolist() == [key in self.model for key in batch]

        @rule(pairs=pair_lists)
        def replace(self, pairs):
            self.table.replace(iter([columns(pairs[:9]), columns(pairs[9:])]), next_id=self.next_id)
            self.model = dict(pairs)

        if value_kind not in ("str", "object"):

            @rule(pairs=pair_lists)
            def add(self, pairs):
                self.table.add(*columns(pairs))
                for key, delta in pairs:
                    self.model[key] = np.add(self.model.get(key, 0), delta).tolist()

        if value_kind == "int64":

            @rule(batch=key_lists)
            def assign_ids(self, batch):
                for key in batch:
                    if key not in self.model:
                        self.model[key], self.next_id = self.next_id, self.next_id + 1
                assert self.table.assign_ids(batch).tolist() == [self.model[key] for key in batch]

        @invariant()
        def agrees(self):
            assert len(self.table) == len(self.model) <= 0.8 * self.table.num_buckets
            assert {key: plain(value) for key, value in self.table.items()} == self.model
            assert self.table.lookup(list(self.model)).tolist() == list(self.model.values())

    run_state_machine_as_test(
        Machine, settings=settings(max_examples=8, stateful_step_count=25, phases=[Phase.generate])
    )


@pytest.mark.parametrize("kind", ["integers", "text", "rows"])
def test_large_batches_agree_with_dict(kind):
    """Many stripes, many blocks, and probes that leave their home group."""
    random = np.random.default_rng(0)
    as_keys = (lambda a: [f"{n:0{n % 30}}" for n in a.tolist()]) if kind == "text" else np.ndarray.tolist
    shape = (5,) if kind == "rows" else ()
    model = {}
    with DenseHashTable(str if kind == "text" else "int64", "int64", value_shape=shape, max_load_factor=0.95) as table:
        for _ in range(6):
            keys, values = as_keys(random.integers(0, 60_000, 30_000)), random.integers(0, 2**40, (30_000, *shape))
            table.insert(keys, values)
            model.update(zip(keys, values.tolist(), strict=True))
            doomed = as_keys(random.integers(0, 60_000, 10_000))
            assert table.remove(doomed) == sum(model.pop(key, None) is not None for key in doomed)
            asked, absent = as_keys(random.integers(0, 90_000, 20_000)), np.full(shape, -1).tolist()
            assert table.lookup(asked, default=-1).tolist() == [model.get(key, absent) for key in asked]
        keys, values = table.export()
        assert len(keys) == len(table) == len(model)
        assert dict(zip(keys.tolist(), values.tolist(), strict=True)) == model
