"""shmrt.torch.DataLoader beside PyTorch's own, and Loader on PyTorch's datasets."""

import copy
import inspect
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import shmrt
from tests.loader.datasets import Troubled, die, epoch_of, flat, hang_here, raise_value_error, spend, tokens_in
from tests.support.processes import loopback_only, run_python, small_shm

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, data, given, DataLoader
    import torch
    from torch.utils import data

    from shmrt.torch import DataLoader
    from tests.loader import torch_datasets as given


def side_by_side(dataset, options=dict, epochs=2):
    """Both loaders must yield the same, and leave the global generator the same."""
    runs = []
    for kind in (DataLoader, data.DataLoader):
        torch.manual_seed(0)
        loader = kind(dataset, **options())
        runs.append([*(list(loader) for _ in range(epochs)), torch.rand(1)])
    given.assert_same(*runs)
    return runs[0][0]


def test_the_arguments_are_pytorchs():
    def defaults(kind):
        return [(name, x.default, x.kind) for name, x in inspect.signature(kind).parameters.items()]

    assert defaults(DataLoader)[:-1] == defaults(data.DataLoader)
    assert isinstance(DataLoader([1]), data.DataLoader)
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader([1], shuffle=True, sampler=[0])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"batch_size": None},
        lambda: {"batch_size": 4, "shuffle": True},
        lambda: {"batch_size": 4, "shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(3)},
        lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1, 2, 3], 9)},
        lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(22), 2, 1)},
        lambda: {"batch_sampler": [[3, 1], [2]]},
        lambda: {"batch_size": 4, "collate_fn": lambda samples: data.default_collate(samples)[::-1]},
    ],
)
def test_the_same_batches_as_pytorch(workers, options):
    assert side_by_side(given.Mixed(), lambda: {"num_workers": workers, **options()})


def test_the_same_batches_from_persistent_workers_under_every_start_method(context):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context, "prefetch_factor": 3}
    side_by_side(given.Mixed(), lambda: {"batch_size": 5, "shuffle": True, **options})


@pytest.mark.parametrize("workers", [0, 1])
def test_the_same_batches_from_datasets_that_are_gathered(workers, tmp_path):
    rows = np.random.default_rng(0).random((20, 1000), np.float32)
    tensors = data.TensorDataset(torch.from_numpy(rows), torch.arange(20))
    shmrt.write_lmdb(tmp_path / "rows", [row.tobytes() for row in rows])
    with shmrt.LMDBDataset(tmp_path / "rows").as_array("float32") as arrays:
        for dataset in (
            rows,
            rows[:, 0],
            arrays,
            tensors,
            data.Subset(data.random_split(tensors, [15, 5])[0], [3, -1]),
        ):
            side_by_side(dataset, lambda: {"batch_size": 6, "shuffle": True, "num_workers": workers}, epochs=1)


def test_a_registered_collation_is_used(monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, np.ndarray, lambda batch, **_: len(batch))
    assert side_by_side(np.zeros((3, 2)), lambda: {"batch_size": 2, "num_workers": 1}) == [2, 1]


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_info_and_worker_init_fn_are_as_in_pytorch(persistent):
    options = {"num_workers": 3, "worker_init_fn": given.tag_worker, "persistent_workers": persistent}
    batches = side_by_side(given.WhoAmI(), lambda: {"batch_size": 8, **options})
    assert [int(batch[0][0]) for batch in batches[:4]] == [0, 1, 2, 0]


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}])
@pytest.mark.parametrize("workers", [1, 3])
def test_iterable_datasets_yield_what_they_do_in_pytorch_draws_included(options, workers):
    assert side_by_side(given.Stream(), lambda: {"num_workers": workers, **options})


@pytest.mark.parametrize("in_order", [True, False])
def test_persistent_workers_begin_their_streams_again(in_order):
    with DataLoader(given.Stream(), 2, num_workers=2, persistent_workers=True, in_order=in_order) as loader:
        next(iter(loader))
        one, other = epoch_of(loader), epoch_of(loader)
    for epoch in (one, other):
        assert sorted(flat(batch[0] for batch in epoch)) == [*range(5), *range(100, 117)]
    assert sorted(one) != sorted(other)


def test_persistent_workers_that_were_seeded_alike_stay_alike():
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    with DataLoader(given.Dealt(None), None, worker_init_fn=lambda _: random.seed(1), **options) as loader:
        epochs = [tuple(loader) for _ in range(3)]
        psutil.Process(loader.stats()["worker_pids"][0]).kill()
        epochs.append(tuple(loader))
    assert len(set(epochs)) == 4 and all(sorted(epoch) == list(range(20)) for epoch in epochs)
    with DataLoader(given.Dealt(random.Random(1)), None, **options) as loader:
        assert sorted(loader) == sorted(loader) == list(range(20))
        psutil.Process(loader.stats()["worker_pids"][0]).kill()
        with pytest.raises(shmrt.WorkerDiedError, match="cannot go on"):
            list(loader)


@pytest.mark.parametrize("kind", ["Stream", "Augmented"])
def test_a_killed_worker_changes_nothing(tmp_path, kind):
    runs = []
    for tokens in (None, tmp_path):
        torch.manual_seed(0)
        with DataLoader(getattr(given, kind)(tokens), 2, num_workers=2, persistent_workers=True) as loader:
            runs.append([list(loader) for _ in range(2) if tokens_in(tmp_path, 1)])
            assert loader.stats()["restarts"] == (2 if tokens else 0)
    given.assert_same(*runs)


def test_a_stream_that_cannot_be_repeated_is_not_resumed_wrongly(tmp_path):
    with pytest.raises(shmrt.WorkerDiedError, match="other samples the second time"):
        list(DataLoader(given.Stream(tokens_in(tmp_path, 1), repeatable=False), 2, num_workers=2))


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_stream_that_strays_late_or_counts_epochs_is_not_resumed_wrongly(tmp_path, epochs_before):
    class Straying(data.IterableDataset):
        epoch = 0

        def __iter__(self):
            self.epoch += epochs_before
            for number in range(9):
                if number == (0 if epochs_before else 6) and spend(tmp_path):
                    die()
                yield os.getpid() if number > 2 and not epochs_before else self.epoch

    with DataLoader(Straying(), num_workers=1, persistent_workers=True) as loader:
        assert all(list(loader) for _ in range(epochs_before))
        tokens_in(tmp_path, 1)
        with pytest.raises(shmrt.WorkerDiedError, match="other samples the second time"):
            list(loader)
        assert len(list(loader)) == 9


def test_without_workers_every_draw_is_pytorchs():
    def run(kind):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return list(zip(kind(given.Augmented(), 4, True), kind(given.Augmented(), 4, True), strict=True))

    given.assert_same(run(DataLoader), run(data.DataLoader))


def test_indices_may_be_tensors_and_batches_of_them_mappings():
    class Keyed:
        def __getitems__(self, request):
            return [request["size"]] * len(request["ids"])

    side_by_side(Keyed(), lambda: {"batch_sampler": [{"ids": [1, 2], "size": 7}], "num_workers": 1})
    side_by_side(torch.arange(9), lambda: {"sampler": data.SubsetRandomSampler(torch.arange(5)), "num_workers": 1})


def test_augmentation_is_the_same_at_any_worker_count():
    def run(make):
        torch.manual_seed(0)
        loader = make()
        return epoch_of(loader) + epoch_of(loader) + torch.rand(1).tolist()

    assert run(lambda: DataLoader(given.Augmented(), 4, True, num_workers=1)) == run(
        lambda: DataLoader(given.Augmented(), 4, True, num_workers=3)
    )
    batches = run(lambda: shmrt.Loader(given.Augmented(), 4, True, 0, 0))
    assert batches == run(lambda: shmrt.Loader(given.Augmented(), 4, True, 0, 2))
    draws = np.concatenate([batch[1] for batch in batches[:-1]], axis=None)
    assert len(set(draws)) == len(draws)


def test_a_pytorch_generator_of_the_datasets_own_gives_no_draw_twice():
    generator = torch.Generator()
    options = {"seed": 0, "transform": lambda _: float(torch.rand((), generator=generator)), "start_method": "fork"}
    one, other = (flat(shmrt.Loader(range(20), 2, num_workers=workers, **options)) for workers in (0, 2))
    assert one == other
    assert len(set(one)) == 20


def test_loader_keeps_its_workers_until_a_tensor_is_edited_even_through_numpy():
    dataset = data.Subset(data.TensorDataset(values := torch.zeros(2, dtype=torch.int64)), [1])
    with shmrt.Loader(dataset, num_workers=1) as loader:
        list(loader)
        pids = loader.stats()["worker_pids"]
        assert (epoch_of(loader), loader.stats()["worker_pids"]) == ([[[0]]], pids)
        assert pids
        values.numpy()[1] = 7
        assert epoch_of(loader) == [[[7]]]


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("delivered", [0, 3, 8])
def test_a_state_gives_the_rest_of_the_epoch_and_leaves_the_global_generator_alone(
    own_generator, persistent, delivered
):
    def make(**options):
        return DataLoader(given.Augmented(), 4, True, generator=torch.Generator() if own_generator else None, **options)

    with make(num_workers=2, persistent_workers=persistent) as loader:
        list(loader)
        batches = iter(loader)
        list(itertools.islice(batches, delivered))
        state, rest = json.loads(json.dumps(loader.state_dict())), epoch_of(batches)
    torch.manual_seed(99)
    before, again = torch.get_rng_state(), make(num_workers=1)
    again.load_state_dict(state)
    assert epoch_of(again) == rest
    assert torch.equal(before, torch.get_rng_state())


def test_loader_resumes_a_sampler_that_has_its_own_generator():
    def make():
        sampler = data.RandomSampler(range(30), generator=torch.Generator().manual_seed(1))
        return shmrt.Loader(range(30), 4, sampler=sampler, num_workers=0)

    loader, again = make(), make()
    list(loader)
    batches = iter(loader)
    next(batches)
    again.load_state_dict(loader.state_dict())
    assert [flat(again), flat(again)] == [flat(batches), flat(loader)]


def test_errors_timeouts_and_skipping():
    with pytest.raises(ValueError, match="in sample 3"):
        list(DataLoader(Troubled(8, [3], raise_value_error), 2, num_workers=1))
    with pytest.raises(RuntimeError, match="sample 3 took longer"):
        list(DataLoader(Troubled(8, [3], hang_here), 2, num_workers=1, timeout=0.3))
    for length in (2, 20_000):
        with pytest.raises(RuntimeError, match="equal size"):
            list(DataLoader([torch.ones(length), torch.ones(3)], 2, num_workers=1))
    loader = DataLoader(Troubled(4, [3], raise_value_error), 2, num_workers=1, on_error="skip")
    assert [batch[0].tolist() for batch in loader] == [[0, 1], [2]]
    assert [sample.index for sample in loader.skipped] == [3]


def test_changes_between_epochs_are_seen_and_a_loader_can_be_copied():
    loader = DataLoader([1], num_workers=1)
    assert flat(loader) == [1]
    loader.dataset[0], loader.num_workers = 2, 2
    assert flat(loader) == flat(copy.deepcopy(loader)) == [2]


@pytest.mark.filterwarnings("error")
def test_pin_memory_pins_where_it_can_and_is_harmless_elsewhere():
    (batch,) = DataLoader(torch.ones(2, 3), 2, num_workers=1, pin_memory=True)
    assert batch.is_pinned() == torch.accelerator.is_available()
    assert batch.tolist() == [[1] * 3] * 2


def test_with_an_accelerator_each_batch_goes_through_its_pin_memory(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    assert flat(DataLoader([1, 2, 3], 2, num_workers=1, pin_memory=True)) == [-1, -2, -3]


@pytest.mark.parametrize("collate_fn", ["None", "lambda samples: torch.utils.data.default_collate(samples)"])
def test_a_batch_larger_than_dev_shm(collate_fn):
    script = f"""
        import torch, shmrt.torch
        dataset = torch.arange(16, dtype=torch.uint8).view(-1, 1).expand(-1, 10**7)
        loader = shmrt.torch.DataLoader(dataset, 8, num_workers=1, collate_fn={collate_fn})
        print([int(batch[-1, -1]) for batch in loader])
    """
    assert run_python(script, prefix=small_shm()) == "[7, 15]"


def test_training_gives_the_same_weights_as_with_pytorchs_loader():
    points = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    dataset = list(zip(points, (points.sum(1) > 0).long().tolist(), strict=True))

    def train(kind):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        loader = kind(dataset, 32, True, num_workers=2)
        for _ in range(4):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        return model.eval()

    ours = train(DataLoader)
    given.assert_same(dict(ours.state_dict()), dict(train(data.DataLoader).state_dict()))
    assert (ours(points).argmax(1) == (points.sum(1) > 0)).float().mean() > 0.9


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_collates_tensors_to_tensors_and_arrays_to_arrays(workers):
    def batch_of(samples, **options):
        with shmrt.Loader(samples, len(samples), num_workers=workers, **options) as loader:
            return next(iter(loader))

    images = torch.rand(2, 3, 64, 64).bfloat16()
    batch = batch_of([(images[i], i, np.array([i])) for i in range(2)])
    given.assert_same(batch, (images, torch.arange(2), np.array([[0], [1]])))
    for length in (2, 9000):
        rows = [torch.ones(length), torch.ones(1)]
        assert batch_of(rows).row_lengths().tolist() == [length, 1]
        given.assert_same(batch_of(rows, pad_value=0), torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
    given.assert_same(batch_of([torch.eye(2).to_sparse()] * 2).to_dense(), torch.eye(2).repeat(2, 1, 1))


def test_a_dataset_that_imports_pytorch_itself_is_seeded_too():
    script = """
        import shmrt
        def draw(_):
            import torch
            return float(torch.rand(()))
        print(len({str(list(shmrt.Loader(range(4), 1, seed=0, num_workers=n, transform=draw))) for n in (2, 0, 0)}))
    """
    assert run_python(script) == "1"


def test_auto_ranks_need_a_process_group():
    with pytest.raises(shmrt.InvalidArgumentError, match="init_process_group"):
        shmrt.Loader([1], rank="auto")


def torchrun(ranks, script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [*loopback_only(), "env", "GLOO_SOCKET_IFNAME=lo", *command, *map(str, [script, *arguments])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(240)
def test_ranks_under_torchrun_share_their_memory_and_resume_at_another_world_size(tmp_path, container):
    shmrt.write_lmdb(tmp_path / "numbers", [np.int64(number).tobytes() for number in range(205)])

    def run(ranks, steps):
        torchrun(ranks, Path(__file__).with_name("ranks.py"), tmp_path, container, steps)
        return json.loads((tmp_path / "report.json").read_text())

    first = run(2, steps=7)
    assert [len(rank["batches"]) for rank in first] == [7, 7]
    assert first[0]["segments"] == first[1]["segments"]
    assert len(first[0]["segments"]) >= 2  # the index and the table, at least
    head = [sample for rank in first for sample in flat(rank["batches"])]
    assert sorted(first[0]["counted"]) == sorted(first[1]["counted"]) == sorted(head)

    second = run(3, steps=100)
    assert [len(rank["batches"]) for rank in second] == [11] * 3
    assert sorted(head + [sample for rank in second for sample in flat(rank["batches"])]) == list(range(205))
    whole_batches = epoch_of(shmrt.Loader(range(205), 12, True, 0, 0))
    assert sorted(flat(rank["batches"][0] for rank in second)) == sorted(whole_batches[7])


@pytest.mark.timeout(240)
def test_the_training_example_learns_and_resumes_alone_and_under_torchrun(tmp_path):
    script, checkpoint = Path(__file__).parents[2] / "workers" / "train_lmdb.py", tmp_path / "checkpoint.pt"
    command = [sys.executable, script, "--checkpoint", checkpoint, "--epochs", "1"]
    first = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert (first.returncode, first.stderr) == (0, "")
    assert first.stdout.startswith("epoch 0")
    (line,) = torchrun(2, script, "--checkpoint", checkpoint, "--epochs", 2).splitlines()
    assert line.startswith("epoch 1")
    assert float(line.partition("accuracy ")[2].partition("%")[0]) > 90
