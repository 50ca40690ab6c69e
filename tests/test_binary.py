import numpy as np
import pytest
from holding import CONVENTIONS, ORDERS, awkward_sizes, counts, held, packed, same

import oddmul as om
from oddmul import BitMatrix
from oddmul.binary import hamming, matmul, tanimoto


def distances(x, y):
    return counts(x, ~y.T) + counts(~x, y.T)


def similarities(x, y):
    both = counts(x, y.T)
    return both / np.maximum(both + distances(x, y), 1)


def draw(rng, m, n, k):
    """Rows of every density, from empty to full."""
    return (rng.random((rows, k)) < rng.uniform(-0.2, 1.2, (rows, 1)) for rows in (m, n))


SEAMS = [(1100, 70, 2100), (40, 4200, 1030), (3, 500, 1000), (300, 2, 64), (1, 1, 1), (2, 33, 100), (4, 9, 200)]
SEAMS += [(12, 301, 64), (9, 77, 128), (11, 90, 250), (8, 70, 600)]  # streamed where bits are quick to count


def test_any_shape(family, rng):
    for m, n, k in [*SEAMS, *awkward_sizes(rng, 25, 600)]:
        x, y = draw(rng, m, n, k)
        same(hamming(packed(x, "plain"), packed(y, "plain")), distances(x, y))


def test_each_metric_on_transposed_operands(family, rng):
    for m, n, k in [*SEAMS[:2], (300, 600, 77), (129, 257, 513)]:
        x, y = draw(rng, m, n, k)
        same(matmul(packed(x.T, "words").T, packed(y.T, "words")), k - 2 * distances(x, y))
        same(tanimoto(packed(x, "plain"), packed(y, "plain")), similarities(x, y))
    x, y = draw(rng, 2, 77, 777)
    same(tanimoto(packed(x, "transposed"), packed(y, "offset")), similarities(x, y))


@pytest.mark.parametrize("k", [504, 1024, 2**15 - 1, 2**16 - 1, 2**17 + 8])
def test_the_largest_partial_sums_do_not_overflow(family, k):
    patterns = np.unpackbits(np.array([[0], [255], [0x11], [0xEE], [0x33], [0xCC]], np.uint8), axis=1)
    x = np.tile(patterns, k // 8 + 1)[:, :k].astype(bool)
    same(hamming(x, x), distances(x, x))


def test_very_long_rows(rng):
    x, y = draw(rng, 5, 6, 2**22 + 3)
    x[0] = y[0] = True
    for rows in 1, 5:
        same(hamming(x[:rows], y), distances(x[:rows], y))
        same(tanimoto(x[:rows], y, dtype=np.float32), similarities(x[:rows], y).astype(np.float32))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_any_convention(convention, rng):
    for m, n, k in (37, 70, 1100), (2, 19, 333), (1, 9, 10):
        x, y = draw(rng, m, n, k)
        same(tanimoto(packed(x, convention), packed(y, "big")), similarities(x, y))
        same(hamming(packed(x, "plain"), packed(y, convention)), distances(x, y))


@pytest.mark.parametrize("order", ORDERS)
def test_out_with_any_strides(order, rng):
    for m, n in (37, 70), (70, 9), (2, 21), (21, 1):
        x, y = draw(rng, m, n, 300)
        out = held(np.full((m, n), np.nan), order)
        assert tanimoto(x, y, out=out) is out
        same(out, similarities(x, y))


@pytest.mark.parametrize("dtype", ["i1", "i2", ">i4", "i8", "f4", "f8"])
def test_result_dtypes(dtype, rng):
    for m in 2, 40:
        x, y = draw(rng, m, 50, 127)
        result = matmul(BitMatrix(x), BitMatrix(y).T, dtype=dtype)
        assert result.dtype == dtype
        same(result, 127 - 2 * distances(x, y))


def test_default_dtypes():
    assert [f([1], [1]).dtype for f in (matmul, hamming, tanimoto)] == [np.int32, np.int32, np.float64]
    assert hamming(np.ones(255), np.zeros(255), dtype=np.uint8) == 255


@pytest.mark.parametrize(
    ("function", "k", "dtype", "error"),
    [
        (matmul, 128, "i1", ValueError),
        (matmul, 1, "u4", ValueError),
        (hamming, 256, "u1", ValueError),
        (hamming, 2**24 + 1, "f4", ValueError),
        (hamming, 2**31, None, ValueError),
        (hamming, 1, bool, TypeError),
        (hamming, 1, "nonsense", TypeError),
        (tanimoto, 1, "i4", TypeError),
    ],
)
def test_dtypes_that_cannot_hold_the_result(function, k, dtype, error):
    row = BitMatrix.from_packed(np.broadcast_to(np.uint8(0), k // 8 + 1), bitorder="big", nbits=k)
    with pytest.raises(error, match="dtype"):
        function(row, row, dtype=dtype)


@pytest.mark.parametrize(
    ("first", "second"),
    [((5,), (5, 3)), ((3, 5), (5,)), ((5,), (5,)), ((2, 0), (0, 2)), ((0, 2), (2, 0)), ((0,), (0,)), ((0, 3), (3,))],
)
def test_vectors_and_empty_shapes_act_as_in_numpy(first, second, rng):
    a, b = rng.choice([-1, 1], first), rng.choice([-1, 1], second)
    same(matmul(a, b), a @ b)
    same(hamming(a > 0, b.T > 0), (first[-1] - a @ b) // 2)
    assert np.isscalar(matmul(a, b)) == np.isscalar(a @ b)


def test_empty_rows_have_similarity_zero():
    same(tanimoto(np.zeros((9, 8)), np.zeros((9, 8))), np.zeros((9, 9)))
    same(tanimoto(np.zeros((2, 0)), np.zeros((2, 0))), np.zeros((2, 2)))


def test_offset_embeddings_equal_their_unsigned_twins(rng):
    unsigned = np.packbits(rng.random((20, 384)) < 0.5, axis=1)
    signed = BitMatrix.from_packed((unsigned.astype(int) - 128).astype(np.int8), bitorder="big", offset=128)
    same(np.diag(hamming(signed, BitMatrix.from_packed(unsigned, bitorder="big"))), np.zeros(20))


def test_words_in_which_one_is_negative(rng):
    a, b = rng.choice([-1, 1], (2, 30, 70))
    words = (np.packbits(np.pad(x < 0, ((0, 0), (0, 26))), axis=1, bitorder="little").view("<i4") for x in (a, b))
    left, right = (BitMatrix.from_packed(x, bitorder="little", nbits=70) for x in words)
    same(matmul(left, right.T), a @ b.T)


def test_out_may_overlap_an_operand(rng):
    memory = rng.integers(0, 2**31, (300, 300), np.int32)
    bits = BitMatrix.from_packed(memory, bitorder="little")
    expected = hamming(bits, bits)
    same(hamming(bits, bits, out=memory), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: matmul(x - 1, x), ValueError, r"a holds 0.0 at \(0, 0\).*from_signs"),
        (lambda x: matmul(x, (255 * x).astype("u1")), ValueError, "b holds 255"),
        (lambda x: matmul(x > 0, x), TypeError, "booleans"),
        (lambda x: hamming(x, -x), ValueError, "y holds -1"),
        (lambda x: hamming(x, x[:, :2]), ValueError, r"x has shape \(3, 3\) and y has shape \(3, 2\)"),
        (lambda x: hamming(1, 1), ValueError, "shape"),
        (lambda x: matmul(x, x[:2]), ValueError, "columns of a"),
        (lambda x: matmul(1, x), ValueError, "scalars"),
        (lambda x: hamming(x, x, out=np.empty((3, 2))), ValueError, r"out has shape \(3, 2\)"),
        (lambda x: hamming(x, x, out=[]), TypeError, "out is a list"),
        (lambda x: hamming(x, x, out=np.broadcast_to(x, (3, 3))), ValueError, "read-only"),
        (lambda x: hamming(x, x, out=np.lib.stride_tricks.as_strided(x, (3, 3), (8, 8))), ValueError, "overlaps"),
        (lambda x: hamming(x, x, out=x, dtype="i4"), TypeError, "out has dtype float64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 3)))


@pytest.mark.slow
def test_more_than_two_to_the_31_results(rng):
    x = rng.random((46_341, 64)) < 0.5
    result = om.binary.hamming(x, ~x, dtype=np.uint8)
    same(result[-3:], distances(x[-3:], ~x))
    assert result[-1, -1] == 64
