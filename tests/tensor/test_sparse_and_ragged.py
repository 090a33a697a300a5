import pickle

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from shmrt import InvalidTypeError, RaggedTensor, SparseTensor
from shmrt.errors import InvalidArgumentError, OutOfRangeError


@given(npst.arrays("int8", npst.array_shapes(min_dims=0, min_side=0, max_side=3), elements=st.integers(0, 2)))
def test_sparse_agrees_with_dense(dense):
    sparse = SparseTensor.from_dense(dense)
    assert np.array_equal(sparse.to_dense(), dense)
    assert all(sparse[cell] == dense[cell] for cell in np.ndindex(dense.shape))
    assert SparseTensor(sparse.indices[::-1], sparse.values[::-1], dense.shape, reorder=True) == sparse
    assert pickle.loads(pickle.dumps(sparse)) == sparse


@pytest.mark.parametrize(
    ("indices", "values", "shape", "complaint"),
    [
        ([[0, 3]], [1], [3, 3], r"\[0, 3\] lies outside"),
        ([[-1, 0]], [1], [3, 3], "lies outside"),
        ([[1, 0], [0, 2]], [1, 2], [3, 3], "reorder=True"),
        ([[1, 1], [1, 1]], [1, 2], [3, 3], "repeated"),
        ([[0]], [1], [3, 3], "indices of shape"),
        ([[0, 0]], [1, 2], [3, 3], "indices of shape"),
        ([[0, 0]], [[1]], [3, 3], "must be vectors"),
        ([], [], [-1], "negative"),
        ([[0.5]], [1], [3], "must hold integers"),
    ],
)
def test_malformed_sparse_tensors_are_refused(indices, values, shape, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        SparseTensor(indices, values, shape)


def test_a_huge_sparse_tensor_of_strings():
    sparse = SparseTensor([[5, 2**61], [2**61, 0]], ["a\0", "b"], [2**62, 2**62])
    assert (sparse[5, 2**61], sparse[5, -1]) == ("a\0", "")
    with pytest.raises(OutOfRangeError):
        sparse[2**62, 0]
    assert SparseTensor([[1]], [b"x"], [2]).to_dense().tolist() == [b"", b"x"]


def test_scipy_both_ways():
    matrix = scipy.sparse.coo_array(([1.0, 2.0, 4.0], ([2, 0, 2], [1, 3, 1])), shape=(3, 4))
    for given_matrix in (matrix, matrix.tocsc(), scipy.sparse.csr_matrix(matrix)):
        sparse = SparseTensor.from_scipy(given_matrix)
        assert sparse == SparseTensor([[0, 3], [2, 1]], [2.0, 5.0], [3, 4])
        assert np.array_equal(sparse.to_scipy().toarray(), matrix.toarray())
    assert matrix.nnz == 3


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_both_ways():
    import torch

    dense = torch.tensor([[0, 1.5, 0], [0, 0, 0], [2, 0, 3]])
    for tensor in (dense, dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csc(), dense.bfloat16().to_sparse()):
        sparse = SparseTensor.from_torch(tensor)
        assert np.array_equal(sparse.to_dense().astype("f4"), dense)
        assert torch.equal(sparse.to_torch().to_dense(), tensor.to_dense())


@given(st.lists(st.lists(st.integers(-9, 9))), st.integers(-4, 4), st.integers(-4, 4))
def test_ragged_agrees_with_lists(rows, start, stop):
    ragged = RaggedTensor.from_rows(rows, "int32")
    assert ragged.tolist() == rows == [row.tolist() for row in ragged]
    assert [ragged[row - len(rows)].tolist() for row in range(len(rows))] == rows
    assert ragged[start:stop].tolist() == rows[start:stop]
    width = max(map(len, rows), default=0)
    assert ragged.to_dense(-1).tolist() == [row + [-1] * (width - len(row)) for row in rows]
    assert RaggedTensor.from_rows([ragged, ragged]).tolist() == [rows, rows]


def test_ragged_shapes():
    nested = RaggedTensor.from_rows([[["a", "b\0"], []], [], [["c"]]])
    assert (nested.shape, nested.ragged_rank, nested[0][0][1]) == ((3, None, None), 2, "b\0")
    assert nested.to_dense().tolist() == [[["a", "b\0"], ["", ""]], [["", ""], ["", ""]], [["c", ""], ["", ""]]]
    assert nested.to_dense("-\0")[1, 1, 1] == "-\0"
    assert RaggedTensor.from_rows([np.ones((2, 3)), np.ones((0, 3))]).shape == (2, None, 3)
    with pytest.raises(OutOfRangeError):
        nested[3]


@pytest.mark.parametrize("splits", [[], [1, 3], [0, 2], [0, 3, 2, 3], [[0, 3]], [0.0, 3.0]])
def test_malformed_row_splits_are_refused(splits):
    with pytest.raises(InvalidArgumentError, match="row_splits"):
        RaggedTensor([1, 2, 3], splits)


def test_rows_and_padding_keep_their_values_or_raise():
    rows = [np.array([2**60 + 1]), np.array([])]
    assert RaggedTensor.from_rows(rows).tolist() == [[2**60 + 1], []]
    for lossy in ([[300]], [[[1.5]]], [np.array([-1])], [RaggedTensor([300], [0, 1])]):
        with pytest.raises(InvalidTypeError, match="cannot be stored as uint8"):
            RaggedTensor.from_rows(lossy, "uint8")
    for values, padding in ((np.ones(1, "u1"), -1), (np.ones(1, int), 0.5), (np.array(["a"]), "<pad>")):
        for tensor in (RaggedTensor(values, [0, 0, 1]), SparseTensor([[1]], values, [2])):
            with pytest.raises(InvalidTypeError, match="default value"):
                tensor.to_dense(padding)


def test_rows_keep_their_integers():
    mixed = RaggedTensor.from_rows([np.array([2**53 + 1]), np.array([1], np.uint64)])
    assert (mixed.dtype, mixed.tolist()) == (np.int64, [[2**53 + 1], [1]])
    assert RaggedTensor.from_rows(pa.chunked_array([[[1]], [[2, 3]]])).to_dense().tolist() == [[1, 0], [2, 3]]
