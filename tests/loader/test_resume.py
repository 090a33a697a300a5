import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmrt
from shmrt import Loader
from tests.loader.datasets import Noisy, Numbers, SelfSeeded, epoch_of, flat, plain
from tests.loader.test_order import Drawn
from tests.support.processes import run_python


def resumed(state, *args, **options):
    loader = Loader(*args, **{"num_workers": 0, **options})
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def test_one_stream_for_each_seed_at_any_worker_count():
    def two_epochs(workers, seed=7):
        with Loader(Noisy(300), 4, True, seed, workers) as loader:
            return epoch_of(loader) + epoch_of(loader)

    expected = two_epochs(0)
    assert two_epochs(1) == two_epochs(3) == two_epochs(None) == expected != two_epochs(0, seed=8)
    for field in (1, 2, 3):
        draws = np.concatenate([batch[field] for batch in expected], axis=None)
        assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_datasets_own_generators_neither_repeat_nor_depend_on_the_workers(make, context):
    dataset = SelfSeeded(24, make)

    def two_epochs(workers):
        with Loader(dataset, 4, True, 0, workers, collate_fn=list, start_method=context) as loader:
            return flat(loader) + flat(loader)

    samples = two_epochs(0)
    assert two_epochs(2) == samples
    images, masks, others = zip(*samples, strict=True)
    assert images == masks
    assert len({*images, *others}) == 2 * len(samples)
    assert dataset[0] == SelfSeeded(24, make)[0]


def test_loaders_in_two_threads_keep_to_their_own_seeds():
    def draw(_):
        time.sleep(0.001)  # lets the other thread in
        return random.random()

    def run(seed):
        return flat(Loader(range(40), 4, seed=seed, num_workers=0, transform=draw))

    before = random.getstate()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, [0, 1])) == [run(0), run(1)]
    assert random.getstate() == before


@pytest.mark.parametrize("normals", [0, 1])
@pytest.mark.parametrize("generator", [np.random.MT19937, np.random.PCG64])
def test_loading_in_this_process_leaves_its_generators_alone(generator, normals):
    def draws(between):
        np.random.set_bit_generator(generator(1))
        random.seed(1)
        np.random.randn(normals), [random.gauss(0, 1) for _ in range(normals)]
        between()
        return np.random.randn(700).tolist(), random.gauss(0, 1), random.random()

    original = np.random.get_bit_generator()
    try:
        assert draws(lambda: list(Loader(Noisy(9), 2, num_workers=0))) == draws(lambda: None)
    finally:
        np.random.set_bit_generator(original)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle_block": 3}, {"sampler": Drawn()}], ids=str)
def test_a_state_from_any_moment_gives_the_rest_and_the_epochs_after(options):
    with Loader(Noisy(100), 30, seed=5, num_workers=2, **options) as loader:
        epochs, states = [], []
        for number in range(3):
            epochs.append([])
            states.append((number, 0, loader.state_dict()))
            for batch in loader:
                epochs[number].append(plain(batch))
                states.append((number, len(epochs[number]), loader.state_dict()))
    for number, delivered, state in states[:10]:
        again = resumed(state, Noisy(100), 30, **options)
        assert again.state_dict() == state
        again.set_epoch(number)
        assert epoch_of(again) == epochs[number][delivered:]
        assert epoch_of(again) == epochs[number + 1]


def test_resuming_in_a_new_interpreter_with_other_workers():
    expected = epoch_of(Loader(Noisy(50), 4, True, 1, 0))
    with Loader(Noisy(50), 4, True, 1, 1) as loader:
        head = epoch_of(itertools.islice(loader, 5))
        state = loader.state_dict()
    script = """
        import json, sys, shmrt
        from tests.loader.datasets import Noisy, epoch_of
        loader = shmrt.Loader(Noisy(50), 4, shuffle=True, num_workers=3)
        loader.load_state_dict(json.loads(sys.argv[1]))
        print(json.dumps(epoch_of(loader)))
    """
    assert head + json.loads(run_python(script, json.dumps(state))) == expected


@given(st.integers(0, 90), st.lists(st.tuples(st.integers(2, 6), st.integers(1, 4), st.integers(0, 4)), max_size=3))
def test_resuming_with_other_ranks_and_batch_sizes_gives_exactly_the_unseen_samples(length, stints):
    dataset, seen, repeats = np.arange(length), [], 0
    state = Loader(dataset, 1, True, 0, 0).state_dict()
    for size, ranks, steps in [*stints, (4, 2, 100)]:
        if state["epoch"]:
            break
        repeats += max(0, ranks - (length - len(seen))) if len(seen) < length and steps else 0
        loaders = [resumed(state, dataset, size, True, 0, rank=rank, world_size=ranks) for rank in range(ranks)]
        seen += [sample for loader in loaders for sample in flat(itertools.islice(loader, steps))]
        state = loaders[-1].state_dict()
    assert set(seen) == set(range(length))
    assert len(seen) == length + repeats


def test_a_sampler_with_hidden_randomness_is_not_resumed_wrongly():
    class Hidden:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000))

    loader = Loader(Numbers(1000), 10, sampler=Hidden(), num_workers=0)
    next(iter(loader))
    with pytest.raises(shmrt.InvalidArgumentError, match="sampler now gives another order"):
        list(resumed(loader.state_dict(), Numbers(1000), 10, sampler=Hidden()))


def test_a_first_release_state_loads():
    state = {"version": 1, "seed": 0, "epoch": 0, "position": 6, "ahead": [], "sampling": None, "length": 10}
    state |= {"batch_size": 3, "shuffle_block": 1, "drop_last": False, "rank": 0, "world_size": 1}
    assert flat(resumed(state, Numbers(10), 3, True)) == flat(Loader(Numbers(10), 3, True, 0, 0))[6:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"length": 11}, "length=11, but this loader 10"),
        ({"shuffle_block": 0}, "shuffle_block=0"),
        ({"position": -1}, "position must be at least 0"),
        ({"ahead": [2], "batch_size": 5}, "out of order"),
        ({"sampling": {}}, "only one has a sampler"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    loader = Loader(Numbers(10), 2, True, 0, 0)
    before = loader.state_dict()
    with pytest.raises(shmrt.InvalidArgumentError, match=message):
        loader.load_state_dict({**before, "seed": 9, **change})
    with pytest.raises(shmrt.InvalidArgumentError, match="not what state_dict"):
        loader.load_state_dict({"epoch": 1})
    assert loader.state_dict() == before
