import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from holding import CONVENTIONS, ORDERS, awkward_sizes, held, packed, same

import oddmul as om
from oddmul import BitMatrix


def test_packs_and_unpacks_any_shape(family, rng):
    for m, n, _ in [*awkward_sizes(rng, 25, 1100), (2, 70_001, 0), (0, 2, 0), (2, 0, 0)]:
        values = rng.random((m, n)) < 0.5
        for order in "rows", "columns":
            bits = BitMatrix(held(values, order))
            assert (bits.shape, bits.count()) == ((m, n), values.sum())
            same(bits, values)
            same(bits.T, values.T)
            same(bits.to_packed(bitorder="big"), np.packbits(values, axis=1))


@pytest.mark.parametrize("dtype", ["i1", "u2", ">i4", "i8", "f2", ">f2", "f4", ">f4", "f8"])
def test_reads_every_dtype(dtype, rng):
    values = rng.random((5, 77)) < 0.5
    for order in ORDERS:
        same(BitMatrix(held(values.astype(dtype), order)), values)
    if "u" not in dtype:
        same(BitMatrix.from_signs(np.where(values, 3, -2).astype(dtype)), values)


def test_signs_of_zeros_and_tiny_numbers(family):
    for dtype in np.float16, np.float32, np.float64:
        tiny = np.finfo(dtype).smallest_subnormal
        same(
            BitMatrix.from_signs(np.array([[0.0, -0.0, 1, -1, tiny, -tiny, np.inf, -np.inf]], dtype)),
            [[1, 1, 1, 0, 1, 0, 1, 0]],
        )
        with pytest.raises(ValueError, match=r"x holds nan at \(0, 1\); NaN has no sign"):
            BitMatrix.from_signs(np.array([[0.0, np.nan]], dtype))


@pytest.mark.parametrize("bad", [np.int64(2), np.int8(-1), np.uint8(255), np.float32(0.5), np.nan, np.int64(256)])
def test_refuses_other_values_wherever_they_are(bad):
    for place in (0, 0), (1, 130), (2, 200):
        values = np.zeros((3, 201), np.asarray(bad).dtype)
        values[place] = bad
        with pytest.raises(ValueError, match=rf"at \({place[0]}, {place[1]}\).*% 2.*from_signs.*from_packed"):
            BitMatrix(values)


def test_one_strided_row_or_column(rng):
    values = rng.random((9, 5)) < 0.5
    for part in values[:, :1], values[:, 0], values.T[:1], values[:1, ::2], values[:1, :1]:
        same(BitMatrix(part), part)


def test_any_true_byte_is_one():
    same(BitMatrix(np.array([0, 1, 2, 255], np.uint8).view(bool)), [0, 1, 1, 1])


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (np.zeros((2, 2, 2)), ValueError, "matrix or a vector"),
        (np.zeros(2, complex), TypeError, "complex128"),
        (["0", "1"], TypeError, "dtype"),
        ([[0, 1], [1]], ValueError, "values is not an array"),
        (None, TypeError, "object"),
        (np.ma.masked_equal([0, 1], 1), ValueError, "masked"),
    ],
)
def test_refuses_what_is_not_bits(values, error, message):
    with pytest.raises(error, match=message):
        BitMatrix(values)


def test_booleans_have_no_sign():
    with pytest.raises(TypeError, match="booleans"):
        BitMatrix.from_signs([True, False])


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_sparse_input(kind, dtype, rng):
    values = (rng.random((300, 77)) < 0.1).astype(dtype)
    same(BitMatrix(scipy.sparse.coo_array(values).asformat(kind)), values)
    same(BitMatrix(scipy.sparse.csr_matrix(values[:0])), values[:0])


def test_sparse_input_means_its_dense_form():
    stored_zero = scipy.sparse.csr_array(([0, 1], [0, 1], [0, 2]), shape=(1, 2))
    same(BitMatrix(stored_zero), [[0, 1]])
    same(BitMatrix(scipy.sparse.coo_array(np.array([0, 1, 1]))), [0, 1, 1])
    for make in (
        lambda data: scipy.sparse.coo_array((data, ([0, 0], [1, 1])), shape=(1, 2)),
        lambda data: scipy.sparse.csr_array((data, [1, 1], [0, 2]), shape=(1, 2)),
    ):
        for data in [True, True], [True, False], [1, -1], [2, -1], [0.5, 0.5]:
            sparse = make(data)
            same(BitMatrix(sparse), sparse.toarray())
            assert sparse.nnz == 2
        with pytest.raises(ValueError, match=r"holds 2 at \(0, 1\)"):
            BitMatrix(make([1, 1]))


def test_broken_sparse_input_is_refused():
    sparse = scipy.sparse.csr_array(np.eye(3, dtype=bool))
    sparse.indices[1] = 10**6
    with pytest.raises(ValueError, match="indices outside"):
        BitMatrix(sparse)


def test_sparse_input_is_never_made_dense():
    sparse = scipy.sparse.eye_array(8000, format="csr")
    BitMatrix(sparse[:1])
    tracemalloc.start()
    bits = BitMatrix(sparse)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bits.count() == 8000
    assert peak < 2 * bits.nbytes


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_borrowed_padding_never_counts(convention, rng):
    for shape in (3, 10), (70, 131), (600, 1100):
        values, other = rng.random((2, *shape)) < 0.5
        bits = packed(values, convention)
        assert (bits.count(), (~bits).count()) == (values.sum(), (~values).sum())
        same(bits, values)
        same(bits.to_packed(bitorder="little"), np.packbits(values, axis=1, bitorder="little"))
        assert bits == BitMatrix(values) != BitMatrix(other)
        same(bits & other, values & other)
        same(other | bits, values | other)
        same(bits ^ packed(other, "transposed"), values ^ other)


def test_from_packed_borrows(tmp_path):
    data = np.memmap(tmp_path / "bits", np.uint8, "w+", shape=(4, 2))
    bits = BitMatrix.from_packed(data, bitorder="big")
    rows, own = bits[1:3], BitMatrix(bits)
    data[1, 0] = 128
    assert (bits[1, 0], rows[0, 0], rows.count(), own.count()) == (1, 1, 1, 0)
    same(BitMatrix.from_packed(b"\x01\x80", bitorder="little"), [1] + [0] * 14 + [1])


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (np.zeros(2, "i1"), {}, ValueError, "offset=128.*offset=0"),
        (np.zeros(2, "u1"), {"offset": 128}, ValueError, "only int8"),
        (np.zeros(2, "u1"), {"bitorder": "high"}, ValueError, "bitorder is 'high'"),
        (np.zeros(2, "u1"), {"nbits": 17}, ValueError, "holds 16 bits"),
        (np.zeros(2, "u1"), {"nbits": -1}, ValueError, "nbits is -1"),
        (np.zeros(2, "u1"), {"nbits": 8.0}, TypeError, "nbits is 8.0"),
        (np.zeros(2, bool), {}, TypeError, "BitMatrix"),
        (np.zeros((2, 2, 2), "u1"), {}, ValueError, "shape"),
        ([255, 3], {}, TypeError, "how wide"),
    ],
)
def test_from_packed_refuses(data, options, error, message):
    with pytest.raises(error, match=message):
        BitMatrix.from_packed(data, **{"bitorder": "big", **options})


@pytest.mark.parametrize("convention", ["plain", "offset", "big words, transposed"])
def test_indexing_follows_numpy(convention, rng):
    values = rng.random((150, 200)) < 0.5
    bits = packed(values, convention)
    axis = [
        3,
        -1,
        np.int32(7),
        slice(None),
        slice(64, 130),
        slice(5, 77),
        slice(None, None, -3),
        slice(9, 2),
        slice(-900, 0, -1),
    ]
    axis += [[4, -2], np.arange(0, 140, 2), []]
    keys = [*axis, *((i, j) for i in axis for j in axis), (..., 2), ..., (), values[:, 0], (slice(3), values[0])]
    for key in [*keys, np.ix_([1, 5, 2], [7, 0]), ([[1, 2], [3, 4]], [5, 6])]:
        try:
            expected = values[key]
        except IndexError:
            with pytest.raises((IndexError, ValueError)):
                bits[key]
        else:
            same(bits[key], expected)
    for key in axis:
        same(bits[:, 9][key], values[:, 9][key])
    for key in 150, (0, -201), (0, 0, 0), 1.5, None, [True], (..., ...):
        with pytest.raises((IndexError, TypeError)):
            bits[key]
    assert [list(row) for row in bits[:2]] == values[:2].tolist()


def test_stacking(rng):
    for widths in (8, 16, 3), (5, 0, 70), (600, 1):
        parts = [rng.random((9, width)) < 0.5 for width in widths]
        for convention in "plain", "big words, transposed":
            same(om.hstack(packed(part, convention) for part in parts), np.hstack(parts))
            same(om.vstack([packed(part.T, convention) for part in parts]), np.hstack(parts).T)
        same(om.hstack([part[0] for part in parts]), np.hstack(parts)[0])
    same(om.vstack([[1, 0], BitMatrix([[0, 0], [1, 1]])]), [[1, 0], [0, 0], [1, 1]])
    for stack, parts in (om.vstack, []), (om.vstack, [[1], [1, 0]]), (om.hstack, [[[1]], [1]]):
        with pytest.raises(ValueError, match="matrices"):
            stack(parts)


def test_never_computes_in_the_wrong_algebra():
    bits, plain = BitMatrix(np.eye(2)), np.eye(2, dtype=bool)
    products = lambda: plain @ bits, lambda: bits @ plain, lambda: bits @ bits, lambda: np.dot(plain, bits)
    for product in *products, lambda: np.linalg.matrix_rank(bits):
        with pytest.raises(TypeError, match=r"boolean.matmul.*gf2.matmul.*binary.matmul"):
            product()
    for misuse in lambda: bool(bits), lambda: plain + bits, lambda: np.matmul(plain, bits), lambda: bits == 1:
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(ValueError, match="shapes"):
        bits & [1, 0]
    assert np.array_equal(bits, plain)
    assert bits != BitMatrix([1, 0])
    assert bits != "text"
    assert np.asarray(bits).dtype == bits.to_dense().dtype == np.uint8


@pytest.mark.parametrize("convention", ["plain", "offset", "big words, transposed"])
def test_pickles_only_its_own_bits(convention, rng):
    values = rng.random((2000, 77)) < 0.5
    bits = packed(values, convention)
    for part in bits, bits[:2], bits[0], bits[:0]:
        assert pickle.loads(pickle.dumps(part)) == copy.deepcopy(part) == part
    assert len(pickle.dumps(bits[:2])) < 500


def test_a_pickled_matrix_of_tensors_opens_in_a_new_process():
    stored = pickle.dumps(BitMatrix([1, 0, 1]).to(pytest.importorskip("torch").device("cpu")))
    program = f"import pickle; print(pickle.loads({stored!r}).to_dense())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).startswith("tensor([1, 0, 1]")


def test_signs_of_bits_are_the_bits():
    assert BitMatrix.from_signs(BitMatrix([1, 0])) == BitMatrix([1, 0])


def test_a_slice_that_was_copied_is_refused_as_out():
    whole, eye = BitMatrix(np.zeros((80, 80))), np.eye(80)
    for out in whole[:, 5:10], whole.T[5:10].T, whole[:, 5:10][:], whole[:, [5, 6, 7, 8, 9]]:
        with pytest.raises(ValueError, match="was copied"):
            om.gf2.matmul(eye, eye[:, :5], out=out)
    om.gf2.matmul(eye, eye[:, :5], out=whole[:, 64:69])
    same(whole, np.eye(80, k=64) * (np.arange(80) < 69))


def test_repr():
    assert repr(BitMatrix([1, 0])) == "BitMatrix([1, 0])"
    assert repr(BitMatrix(np.eye(100))) == "BitMatrix(shape=(100, 100))"
