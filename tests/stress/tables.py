"""Writers and readers of tables that grow from 16 buckets while they are killed.

Each writer counts its acknowledged rounds in `done`. Round r overwrites the writer's hot keys with r, inserts fresh
keys, removes some of an earlier round's, assigns ids and adds 1 to its counters. A replacement redoes its round.
"""

import functools

import numpy as np

import shmrt
from tests.stress.crew import Crew, shared_array

WRITERS, HOT, FRESH, WIDTH = 3, 32, 24, 24
OFFSETS = np.arange(FRESH)


def hot_keys(writer):
    return -1 - writer * HOT - np.arange(HOT)


def fresh_keys(writer, rounds):
    return (np.asarray(rounds)[..., None] * FRESH + OFFSETS) * WRITERS + writer


def words(round_):
    return [f"word {number}" * (1 + number % 5) for number in range(round_ * 4, round_ * 4 + 12)]


def rows_of(values):
    return np.repeat(np.asarray(values)[..., None], WIDTH, -1)


def run_round(kills, rng, tally):
    small = {"initial_num_buckets": 16}
    rows = shmrt.DenseHashTable("int64", "int64", value_shape=(WIDTH,), default_value=-1, **small)
    texts = shmrt.DenseHashTable("str", "str", default_value="0;", **small)
    ids, sums = shmrt.DenseHashTable("str", "int64", **small), shmrt.DenseHashTable("int64", "int64", **small)
    done, deaths = shared_array(WRITERS), np.zeros(WRITERS + 2, int)

    def write(writer, rng):
        while True:
            round_ = int(done[writer])
            rows.insert(hot_keys(writer), rows_of([round_] * HOT))
            rows.insert(keys := fresh_keys(writer, round_), rows_of(keys))
            if round_:
                rows.remove(fresh_keys(writer, round_ - 1)[::2])
            texts[f"writer {writer}"] = f"{round_};" * rng.integers(1, 200)
            assigned = ids.assign_ids(words(round_))
            assert np.array_equal(assigned, ids.lookup(words(round_)))
            sums.add(np.arange(8), np.ones(8, np.int64))
            done[writer] += 1
            yield

    def read(rng):
        while True:
            writer = rng.integers(WRITERS)
            rounds = int(done[writer])
            hot = rows.lookup(hot_keys(writer))
            assert (hot == hot[:, :1]).all(), "a torn row"
            assert (hot >= rounds - 1).all(), "an acknowledged write was lost"
            (version,) = set(texts.lookup([f"writer {writer}"])[0].split(";")[:-1])
            assert int(version) >= rounds - 1, "an acknowledged write was lost"
            if rounds:
                kept = fresh_keys(writer, rng.integers(rounds, size=8))[:, 1::2]
                assert np.array_equal(rows.lookup(kept), rows_of(kept)), "a false miss"
            yield

    jobs = [*(functools.partial(write, writer) for writer in range(WRITERS)), read, read]
    with rows, texts, ids, sums, Crew(jobs, rng, tally) as crew:
        for _ in range(kills):
            crew.kill_one(lambda slot: np.add.at(deaths, slot, 1))
        crew.stop()
        expected = [hot_keys(writer) for writer in range(WRITERS)]
        for writer, rounds in enumerate(done):
            expected += [fresh_keys(writer, range(rounds))[:, 1::2].ravel(), fresh_keys(writer, rounds - 1)[::2]]
        expected = np.sort(np.concatenate(expected))
        assert len(rows) == len(expected) and np.array_equal(np.sort(rows.export()[0]), expected)
        assert len(ids) == done.max() * 4 + 8 and np.array_equal(np.sort(ids.export()[1]), np.arange(len(ids)))
        surplus = sums.lookup(np.arange(8)) - done.sum()  # a killed round may have added before it was redone
        assert (surplus >= 0).all() and (surplus <= deaths[:WRITERS].sum()).all()
        assert len(texts) == WRITERS
