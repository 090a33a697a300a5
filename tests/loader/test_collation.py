import collections
import dataclasses

import numpy as np
import pytest
from scipy import sparse

import shmrt
from shmrt import Loader, RaggedTensor, SharedList, SparseTensor, VariableLength
from tests.loader.datasets import epoch_of, plain

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Example:
    image: object
    name: object


@pytest.fixture(params=[0, 1], ids=["inline", "in a worker"])
def batch_of(request):
    def make(samples, **options):
        with Loader(samples, len(samples), num_workers=request.param, **options) as loader:
            (batch,) = loader
            return batch

    return make


@pytest.mark.parametrize("side", [2, 200], ids=["copied", "filled in place"])
def test_a_nest_keeps_its_structure(batch_of, side):
    images = np.random.default_rng(0).random((3, side, side), np.float32)
    batch = batch_of(
        [
            {
                "pair": (images[i].T, i),
                "record": [images[i], f"é{i}\0"],
                "point": Point(i / 2, images[i, ::-1]),
                "example": Example(images[i], b"x" * i),
                "flags": {"odd": bool(i % 2), "small": np.int8(i), "nothing": None, "box": [i, 1]},
            }
            for i in range(3)
        ]
    )
    kinds = [type(batch[key]) for key in ("pair", "record", "point", "example", "flags")]
    assert kinds == [tuple, list, Point, Example, dict]
    assert batch["pair"][0].dtype == np.float32
    assert np.array_equal(batch["pair"][0], images.transpose(0, 2, 1))
    assert np.array_equal(batch["record"][0], images)
    assert np.array_equal(batch["point"].y, images[:, ::-1])
    assert np.array_equal(batch["example"].image, images)
    assert (batch["record"][1], batch["example"].name) == (["é0\0", "é1\0", "é2\0"], [b"", b"x", b"xx"])
    assert plain(batch["flags"]) == {
        "odd": [False, True, False],
        "small": [0, 1, 2],
        "nothing": [None] * 3,
        "box": [[0, 1], [1, 1], [2, 1]],
    }
    numbers = batch["pair"][1], batch["point"].x, batch["flags"]["odd"], batch["flags"]["small"]
    assert [array.dtype for array in numbers] == [np.int64, np.float64, np.bool_, np.int8]


@pytest.mark.parametrize(
    "samples",
    [[1, 2.5], [2**63, 1], [2**63, -1], [2**70, 0], [1, None], ["a", 1], [1j, 2], [2**53 + 1, 0.5]],
    ids=str,
)
def test_numbers_come_out_as_they_went_in(batch_of, samples):
    assert plain(batch_of(samples)) == samples


@pytest.mark.parametrize("dtype", ["float16", ">i4", "U3", "S2", "datetime64[s]", "i2,f8", "object"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (20_000,)])
def test_arrays_of_any_dtype_and_shape(batch_of, dtype, shape):
    samples = [np.full(shape, i).astype(dtype) for i in range(2)]
    batch = batch_of(samples)
    assert (batch.dtype, batch.shape) == (np.dtype(dtype), (2, *shape))
    assert batch.tolist() == [sample.tolist() for sample in samples]


def test_mixed_dtypes_widen(batch_of):
    assert batch_of([np.uint64(2**63 + 1), np.int64(1)]).tolist() == [2**63 + 1, 1]
    assert batch_of([np.array([1], np.int8), np.array([1000.5])]).tolist() == [[1], [1000.5]]
    assert batch_of([np.array(["a"]), np.array(["long"])]).tolist() == [["a"], ["long"]]


def test_masks_are_kept(batch_of):
    assert batch_of([np.ma.array([1, 2], mask=[i, 0]) for i in range(2)]).tolist() == [[1, 2], [None, 2]]


@pytest.mark.parametrize("scale", [1, 5000])
def test_variable_lengths_become_ragged_or_padded(batch_of, scale):
    rows = [[1] * scale, [], [2, 3] * scale]
    for samples in (rows, [np.array(row, np.int64) for row in rows]):
        ragged = batch_of(samples)
        assert type(ragged) is RaggedTensor
        assert ragged.tolist() == rows
        assert batch_of(samples, pad_value=-1).tolist() == [row + [-1] * (2 * scale - len(row)) for row in rows]


def test_a_marked_field_is_ragged_even_when_lengths_agree(batch_of):
    assert batch_of([VariableLength([1, 2])] * 2) == RaggedTensor([1, 2, 1, 2], [0, 2, 4])


def test_padding_covers_every_dimension(batch_of):
    batch = batch_of([np.ones((1, 2), int), np.ones((2, 1), int)], pad_value=0)
    assert batch.tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]


def test_lists_of_words_and_of_objects_stay_with_their_samples(batch_of):
    for samples in ([["a", "b"], ["c"]], [[{"box": 1}], []]):
        assert batch_of(samples) == samples


def test_ragged_samples_gain_a_dimension(batch_of):
    samples = [[[1], [2, 3]], [[4]]]
    assert batch_of([RaggedTensor.from_rows(rows) for rows in samples]).tolist() == samples


@pytest.mark.parametrize("convert", [SparseTensor.from_dense, sparse.csr_array])
def test_sparse_samples_stack_into_one_sparse_tensor(batch_of, convert):
    dense = np.array([[[0, 1], [2, 0]], [[0, 0], [0, 0]], [[3, 0], [0, 0]]])
    assert batch_of([convert(sample) for sample in dense]) == SparseTensor.from_dense(dense)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (
            [{"x": np.ones((2, 2))}, {"x": np.ones((2, 3))}],
            {},
            r"sample\['x'\] has shape \(2, 2\).*\(2, 3\).*pad_value",
        ),
        ([np.ones(1, np.uint64), np.ones(1, np.int8)], {}, "no dtype holds both"),
        ([np.ones(2), np.ones((2, 2))], {}, "numbers of dimensions"),
        ([{"a": 1}, {"a": 1, "b": 2}], {}, r"different keys.*\['a'\] and \['a', 'b'\]"),
        ([(1, (2,)), (1, (2, 3))], {}, r"sample\[1\] has different lengths"),
        ([np.ones(1, np.uint8), np.ones(2, np.uint8)], {"pad_value": -1}, "pad_value=-1 does not fit"),
        ([[1], [1, 2]], {"pad_value": 0.5}, "pad_value=0.5 does not fit"),
    ],
)
def test_samples_that_do_not_stack_are_named(batch_of, samples, options, message):
    with pytest.raises(shmrt.InvalidArgumentError, match=message) as caught:
        batch_of(samples, **options)
    assert "samples [0, 1]" in caught.value.__notes__[0]


def test_transform_and_collate_fn_get_whole_samples(batch_of):
    assert batch_of([(1, 2), (3, 4)], transform=sum, collate_fn=set) == {3, 7}


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_arrays_lists_and_lmdbs_are_datasets(tmp_path, workers):
    def run(dataset):
        with Loader(dataset, 8, True, 0, workers) as loader:
            return epoch_of(loader)

    rows = np.random.default_rng(0).integers(0, 255, (20, 4096), np.uint8)
    order = run(range(20))
    expected = [rows[batch].tolist() for batch in order]
    np.save(tmp_path / "rows.npy", rows)
    shmrt.write_lmdb(tmp_path / "rows", [(b"%02d" % i, row.tobytes()) for i, row in enumerate(rows)])
    assert run(rows) == run(np.asfortranarray(rows)) == run(np.load(tmp_path / "rows.npy", "r")) == expected
    with shmrt.LMDBDataset(tmp_path / "rows") as records:
        assert run(records.as_array("uint8")) == expected
        assert run(records) == [[[b"%02d" % i for i in batch], [rows[i].tobytes() for i in batch]] for batch in order]
    with shmrt.SharedTensor.from_array(rows) as shared:
        assert run(shared) == expected
    with SharedList([(f"{i}.jpg", i) for i in range(20)]) as paths:
        assert run(paths) == [[[f"{i}.jpg" for i in batch], batch] for batch in order]


def test_getitems_is_preferred_and_may_return_a_whole_batch(batch_of):
    class Columns(list):
        def __getitems__(self, indices):
            return {"indices": indices}

    assert batch_of(Columns("ab"), collate_fn=dict) == {"indices": [0, 1]}
