import collections
import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shmrt
from shmrt import Loader
from shmrt.loader.permutation import shuffled
from shmrt.loader.seeding import derive
from tests.loader.datasets import Noisy, Numbers, epoch_of, flat


def inline(dataset, *args, **options):
    return Loader(dataset, *args, num_workers=0, **options)


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(1, 70))
def test_every_shuffle_is_a_permutation(length, key, block):
    assert np.array_equal(np.sort(shuffled(length, key, block, 0, length, 1)), np.arange(length))


def test_every_order_of_a_few_samples_is_equally_likely():
    orders = collections.Counter(tuple(shuffled(5, derive(seed), 1, 0, 5, 1).tolist()) for seed in range(24_000))
    assert len(orders) == 120
    assert stats.chisquare(list(orders.values())).pvalue > 1e-3


@pytest.mark.parametrize("length", [300, 70_000, 2**20])
def test_position_says_nothing_of_the_sample_and_nor_does_the_sample_before(length):
    pairs = np.zeros((2, 16, 16))
    for seed in range(2**20 // length):
        order = shuffled(length, derive(seed), 1, 0, length, 1) * 16 // length
        np.add.at(pairs[0], (np.arange(length) * 16 // length, order), 1)
        np.add.at(pairs[1], (order[:-1:2], order[1::2]), 1)
    assert stats.chi2_contingency(pairs[0]).pvalue > 1e-3
    if length > 300:  # among few, a sample visibly cannot follow itself
        assert stats.chi2_contingency(pairs[1]).pvalue > 1e-3


def test_a_seed_gives_the_order_that_saved_states_rely_on():
    assert flat(inline(Numbers(10), 10, True, 0)) == [2, 1, 5, 8, 9, 7, 3, 4, 6, 0]
    assert flat(inline(Numbers(10), 10, seed=0, shuffle_block=2)) == [9, 0, 5, 7, 2, 8, 4, 1, 6, 3]


def test_a_trillion_samples_need_no_time_or_memory():
    batch = next(iter(inline(range(10**12), 1000, shuffle=True)))
    assert len(set(batch.tolist())) == 1000
    assert batch.min() < 10**11 < 9 * 10**11 < batch.max() < 10**12


def test_a_block_shuffle_reads_few_stretches_at_a_time_and_other_ones_each_epoch():
    loader = inline(np.arange(100_000), 1600, seed=1, shuffle_block=100)
    first, second = list(loader), list(loader)
    assert sorted(flat(first)) == list(range(100_000))
    for batch in first:
        assert np.count_nonzero(np.diff(np.sort(batch)) > 1) <= 17
        assert np.count_nonzero(np.diff(batch) == 1) < 20
    assert len(np.intersect1d(first[0], second[0])) < 800


def test_each_pass_is_the_next_epoch_even_after_a_break():
    loader = inline(Numbers(50), 5, True, 3)
    epochs = [flat(loader) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert loader.epoch == 3
    loader.set_epoch(1)
    assert next(iter(loader)).tolist() == epochs[1][:5]
    assert flat(loader) == epochs[2]


def test_without_a_seed_loaders_differ():
    assert flat(inline(Numbers(50), 50, True)) != flat(inline(Numbers(50), 50, True))


@given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 5), st.booleans(), st.booleans())
def test_ranks_get_disjoint_samples_in_equally_many_batches(length, size, ranks, shuffle, drop_last):
    loaders = [
        inline(np.arange(length), size, shuffle, 0, drop_last=drop_last, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    shares = [epoch_of(loader) for loader in loaders]
    steps = length // (size * ranks) if drop_last else -(-length // (size * ranks))
    assert {len(share) for share in shares} == {len(loader) for loader in loaders} == {steps}
    assert all(1 <= len(batch) <= size for share in shares for batch in share)
    seen = [sample for share in shares for sample in flat(share)]
    if drop_last:
        assert len(seen) == len(set(seen)) == steps * size * ranks
    else:
        assert set(seen) == set(range(length))
        assert len(seen) == max(length, steps * ranks)  # repeats only where some rank would have an empty batch


def test_ranks_augment_differently():
    one, other = (next(iter(inline(Noisy(8), 4, seed=0, rank=rank, world_size=2))) for rank in range(2))
    assert not set(one[1]) & set(other[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_samplers_and_batch_samplers(workers):
    def run(dataset, **options):
        with Loader(dataset, num_workers=workers, **options) as loader:
            batches = epoch_of(loader)
            assert len(batches) == len(loader)
            return batches

    assert run(Numbers(9), batch_size=2, sampler=[5, 3, 3]) == [[5, 3], [3]]
    assert run(np.arange(9), batch_size=2, sampler=np.array([5, -1, 3]), drop_last=True) == [[5, 8]]
    assert run(Numbers(9), batch_sampler=[(1, 2, 3), np.array([7])]) == [[1, 2, 3], [7]]
    assert run({"a": 1, "b": 2}, batch_size=2, sampler="bab") == [[2, 1], [2]]
    assert run(["a", None, (1, 2)], batch_size=None) == ["a", None, [1, 2]]
    assert run(Numbers(0), batch_size=4, shuffle=True) == []


def test_an_endless_batch_sampler_that_reuses_its_list():
    def batches():
        batch = [0]
        for batch[0] in itertools.count():
            yield batch

    with Loader(Numbers(1), batch_sampler=batches(), num_workers=2) as loader:
        assert flat(itertools.islice(loader, 500)) == list(range(500))


class Drawn:
    def __iter__(self):
        return iter(random.sample(range(100), 100))


def test_a_sampler_that_draws_from_a_global_generator_follows_the_seed():
    one, other = (inline(Numbers(100), 3, seed=4, sampler=Drawn()) for _ in range(2))
    first = flat(one)
    assert first == flat(other) != flat(one)


def test_a_sampler_is_told_the_epoch():
    class Sampler:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader = inline(Numbers(9), sampler=Sampler())
    assert [flat(loader), flat(loader)] == [[0], [1]]
    loader.sampler.set_epoch(7)
    assert flat(loader) == [7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": iter([])}, "__len__ and __getitem__"),
        ({"dataset": "train.lmdb"}, "LMDBDataset"),
        ({"dataset": {"x": [1], "y": [2]}}, "no dataset of columns"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, "batch_size must be an integer"),
        ({"num_workers": -1}, "num_workers must be at least 0"),
        ({"seed": "a"}, "seed must be an integer"),
        ({"transform": 3}, "transform must be callable"),
        ({"shuffle": True, "sampler": [0]}, "cannot be combined with shuffle"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler cannot be combined"),
        ({"sampler": 3}, "sampler must be iterable"),
        ({"shuffle": True, "rank": 0, "world_size": 2}, "same seed"),
        ({"rank": 2, "world_size": 2}, "less than world_size"),
        ({"rank": 0}, "go together"),
        ({"timeout": -1}, "timeout must be a positive"),
        ({"timeout": 1, "num_workers": 0}, "timeout needs workers"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"start_method": "thread"}, "start_method must be one of"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(shmrt.InvalidArgumentError, match=message):
        Loader(**{"dataset": Numbers(4), **options})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mask_is_no_sampler(workers):
    loader = Loader([10, 11], 2, sampler=np.array([True, False]), num_workers=workers)
    with loader, pytest.raises(shmrt.InvalidTypeError, match="flatnonzero"):
        list(loader)
