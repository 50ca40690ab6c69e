import itertools
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from holding import ORDERS, awkward_sizes, held, same

import oddmul as om
from oddmul.semiring import LOG, MAX_MIN, MAX_PLUS, MAX_TIMES, MIN_MAX, MIN_PLUS, Semiring, matmul

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered", "ignore:overflow encountered")

SELECTING = {"min-plus": MIN_PLUS, "max-plus": MAX_PLUS, "max-min": MAX_MIN, "min-max": MIN_MAX, "max-times": MAX_TIMES}
# Blocked in K, a vector times a matrix, a matrix times a vector, and narrow.
SHAPES = [(23, 70, 300), (1, 70, 35), (70, 2, 35), (50, 3, 2)]


def terms(a, b, over):
    return over.multiply(a[..., :, :, None], b[..., None, :, :])


def definition(a, b, over):
    return over.add.reduce(terms(a, b, over), axis=-2)


def witnesses(table, over, zero):
    pick = np.argmin if over.add is np.minimum else np.argmax
    return np.where(over.add.reduce(table, axis=-2) == zero, -1, pick(table, axis=-2))


def draw(rng, m, n, k, dtype=np.float32, special=()):
    """Few distinct values, so there are ties, and a sprinkling of special ones."""
    a, b = (rng.integers(-20, 20, shape).astype(dtype) for shape in ((m, k), (k, n)))
    for x, value in itertools.product((a, b), special):
        x[rng.random(x.shape) < 0.2 / k] = value
    return a, b


def close(found, expected, dtype):
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=20 * np.finfo(dtype).eps, atol=100 * np.finfo(dtype).eps)


def test_any_shape(family, rng):
    for m, n, k in [
        (1100, 20, 260),
        (9, 1100, 260),
        (2, 2100, 9),
        (1, 1, 1),
        (1, 1, 999),
        *awkward_sizes(rng, 25, 130),
    ]:
        a, b = draw(rng, m, n, k)
        same(matmul(held(a, "rows"), held(b, "rows"), MIN_PLUS), definition(a, b, MIN_PLUS))


def test_special_values_and_witnesses_on_transposed_operands(family, rng):
    for (m, n, k), special in itertools.product(SHAPES[:3], [(), (np.inf,), (np.inf, -np.inf, np.nan)]):
        a, b = draw(rng, m, n, k, np.float64, special)
        values, positions = matmul(held(a, "columns"), held(b, "columns"), MAX_PLUS, return_witness=True)
        same(values, definition(a, b, MAX_PLUS))
        same(positions, witnesses(terms(a, b, MAX_PLUS), MAX_PLUS, -np.inf))


@pytest.mark.parametrize("name", SELECTING)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_each_built_in(name, dtype, rng):
    over, floating = SELECTING[name], np.dtype(dtype).kind == "f"
    for m, n, k in SHAPES[:3]:
        for special in [(), (np.inf,), (-np.inf,), (np.inf, -np.inf), (np.nan,)] if floating else [()]:
            a, b = draw(rng, m, n, k, dtype, special)
            result = matmul(a, b, over)
            assert result.dtype == dtype
            same(result, definition(a, b, over))


@pytest.mark.parametrize("name", SELECTING)
def test_witnesses(name, rng):
    over = SELECTING[name]
    for (m, n, k), special in itertools.product(SHAPES, [(), (np.inf, -np.inf, np.nan)]):
        a, b = draw(rng, m, n, k, special=special)
        a[-1] = over.zero
        values, positions = matmul(a, b, over, return_witness=True)
        assert positions.dtype == np.int64
        same(values, definition(a, b, over))
        same(positions, witnesses(terms(a, b, over), over, over.zero))


@pytest.mark.parametrize("over", [MIN_PLUS, MAX_PLUS], ids=["min", "max"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_saturate_and_infinity_stays(over, dtype, rng):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    infinity = high if over is MIN_PLUS else low
    edges = [
        [0, 1, -1, high // 8, -(high // 8)],
        [high // 8 + 1, -high // 2, high // 2],
        [low, high, low + 1, high - 1, -5, 5],
    ]
    for (m, n, k), pool in itertools.product([(9, 20, 2), (9, 20, 260), (1, 20, 2), (20, 1, 17)], edges):
        a, b = (rng.choice(np.array([*pool, infinity], dtype), shape) for shape in ((m, k), (k, n)))
        a[0, 1:] = infinity
        x, y = a.astype(object)[:, :, None], b.astype(object)
        table = np.where((x == infinity) | (y == infinity), infinity, np.clip(x + y, low, high)).astype(dtype)
        values, positions = matmul(a, b, over, return_witness=True)
        same(values, over.add.reduce(table, axis=1))
        same(positions, witnesses(table, over, infinity))
        same(matmul(a, b, over), values)


def test_integer_tiles_on_each_family(family, rng):
    for dtype, large in (np.int32, 0), (np.int32, 2 * 10**9), (np.int64, 0):
        a, b = draw(rng, 23, 70, 300, dtype)
        a[0, 0] = large
        same(matmul(a, b, MIN_PLUS), definition(a, b, MIN_PLUS))


def test_cases_that_peers_get_wrong():
    same(matmul(np.arange(6.0).reshape(2, 3).T, [[0, 9], [9, 0]], MIN_PLUS), [[0, 3], [1, 4], [2, 5]])
    top = np.iinfo(np.int32).max
    assert matmul(np.int32([top]), np.int32([1]), MIN_PLUS) == top
    assert matmul(np.int32([2 * 10**9]), np.int32([0]), MIN_PLUS) == 2 * 10**9
    for row in [np.nan, 1], [1, np.nan], [np.inf, 1]:
        assert np.isnan(matmul(row, [-np.inf, 0], MIN_PLUS))
    same(matmul([[1.0]], [[2.0]], MIN_PLUS, out=np.full((1, 1), np.nan)), [[3]])
    close(matmul(np.float32([[0, -200]]), np.float32([[-200], [0]]), LOG), [[-200 + math.log(2)]], np.float32)
    assert matmul([-2.0], [3.0], MAX_TIMES) == -6


def check_log(rng, dtype, shapes):
    for (m, n, k), spread in itertools.product(shapes, [0.1, 1, 30, 1000]):
        for special in (), (-np.inf,), (np.inf, -np.inf, np.nan):
            a, b = (x * dtype(spread) for x in draw(rng, m, n, k, dtype, special))
            if special:
                a[-1], b[:260, 0] = -np.inf, -np.inf
            expected = scipy.special.logsumexp(terms(a.astype(float), b.astype(float), LOG), axis=1)
            np.testing.assert_allclose(matmul(a, b, LOG), expected, 0, (100 + 100 * spread) * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log(dtype, rng):
    check_log(rng, dtype, SHAPES)


def test_log_on_each_family(family, rng):
    check_log(rng, np.float32, SHAPES[:1])


def test_log_of_integers_is_float(rng):
    a, b = draw(rng, 9, 20, 30, np.int32)
    close(matmul(a, b, LOG), definition(a, b, LOG), np.float64)


@pytest.mark.parametrize(
    ("left", "right", "result"), [(x, x, x) for x in ORDERS] + [tuple(ORDERS[:3]), tuple(ORDERS[1:])]
)
def test_any_strides_with_a_multiply_that_does_not_commute(left, right, result, rng):
    over = Semiring(np.add, lambda a, b: a - 2 * b, 0)
    for m, n, k in SHAPES:
        a, b = draw(rng, m, n, k)
        out = held(np.full((m, n), np.nan, np.float32), result)
        assert matmul(held(a, left), held(b, right), over, out=out) is out
        same(out, definition(a, b, over))


@pytest.mark.parametrize(("first", "second"), [("i4", "f4"), ("f2", "f4"), ("u1", "i4"), (">f8", "?"), ("i1", ">i8")])
def test_mixed_dtypes(first, second, rng):
    for order in "rows", "columns":
        a, b = draw(rng, 20, 40, 50)
        a, b = held(abs(a).astype(first), order), held(b.astype(second), order)
        result = matmul(a, b, MAX_PLUS)
        assert result.dtype == np.result_type(a, b)
        same(result, definition(a, b, MAX_PLUS))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((5,), (5,)),
        ((5,), (4, 5, 3)),
        ((4, 9, 20), (20,)),
        ((3, 1, 7, 5), (4, 5, 9)),
        ((300, 8, 8), (8, 8)),
        ((7, 2, 40), (7, 40, 3)),
        ((6, 9), (5, 4, 9, 1)),
        ((3, 4, 2, 9), (3, 1, 9, 6)),
        ((2, 0), (0, 2)),
        ((0, 2), (2, 0)),
        ((0, 3, 3), (3, 3)),
    ],
)
def test_vectors_batches_and_empty_shapes_act_as_in_numpy(first, second, rng):
    a, b = rng.integers(-9, 9, first), rng.integers(-9, 9, second)
    result = matmul(a, b, Semiring(np.add, np.multiply, 0))
    same(result, a @ b)
    assert np.isscalar(result) == np.isscalar(a @ b)
    out = np.full(result.shape, 7, order="F")
    same(matmul(np.asfortranarray(a), b, Semiring(np.add, np.multiply, 0), out=out), result)


def test_no_terms_give_zero():
    values, positions = matmul(np.ones((2, 0), np.int32), np.ones((0, 1), np.int32), MIN_PLUS, return_witness=True)
    same(values, [[2**31 - 1]] * 2)
    same(positions, [[-1]] * 2)


def test_zero_need_not_annihilate(rng):
    over = Semiring(np.add, lambda a, b: abs(a - b) + 1, 0)
    for m, n, k in SHAPES:
        a, b = draw(rng, m, n, k)
        same(matmul(a, b, over), definition(a, b, over))


def test_the_result_widens_as_numpy_would(rng):
    a, b = draw(rng, 9, 20, 30, np.int32)
    halves, mismatches = Semiring(np.maximum, lambda x, y: (x + y) / 2, -np.inf), Semiring(np.add, np.not_equal, 0)
    assert matmul(a, b, halves).dtype == np.float64
    for over in halves, mismatches:
        same(matmul(a, b, over), definition(a, b, over))


def test_captured_values_are_fixed_and_do_not_compile_again(rng):
    a, b = draw(rng, 9, 20, 30)
    scale = 2
    first = Semiring(np.add, lambda x, y: scale * x * y, 0)
    scale = 3
    second = Semiring(np.add, lambda x, y: scale * x * y, 0)
    same(matmul(a, b, first), 2 * a @ b)
    compiled = len(om.cpu.compile._kernels)
    same(matmul(a, b, second), 3 * a @ b)
    same(matmul(a, b, pickle.loads(pickle.dumps(first))), 2 * a @ b)
    assert len(om.cpu.compile._kernels) == compiled


@pytest.mark.parametrize("over", [LOG, Semiring(np.add, np.multiply, 0)], ids=["log", "sum"])
def test_the_same_bits_at_every_thread_count(over, rng):
    for m, n, k in (200, 300, 600), (1, 3000, 600), (3000, 1, 600):
        a, b = 6 * rng.standard_normal((m, k), np.float32), 6 * rng.standard_normal((k, n), np.float32)
        results = set()
        for count in 1, 2, 7:
            om.set_num_threads(count)
            results.add(matmul(held(a, "rows") if count == 2 else a, b, over).tobytes())
        assert len(results) == 1


def test_out_may_be_an_operand(rng):
    a, _ = draw(rng, 300, 1, 300)
    expected = definition(a, a, MIN_PLUS)
    same(matmul(a, a, MIN_PLUS, out=a), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: matmul(x, x, "min-plus"), TypeError, "over is 'min-plus'"),
        (lambda x: matmul(x, x[:2], LOG), ValueError, "columns of a"),
        (lambda x: matmul([x, x], [x, x, x], LOG), ValueError, "broadcast"),
        (lambda x: matmul(x > 0, x > 0, MIN_PLUS), TypeError, "convert them"),
        (lambda x: matmul(x * 1j, x, MIN_PLUS), TypeError, "complex"),
        (lambda x: matmul(scipy.sparse.csr_array(x), x, MIN_PLUS), TypeError, "a is sparse"),
        (lambda x: matmul(x, x, LOG, return_witness=True), ValueError, "picks one term"),
        (lambda x: matmul(x, x, LOG, out=x.astype("f4")), TypeError, "out has dtype float32"),
        (lambda x: matmul(x, x, Semiring(np.bitwise_xor, np.multiply, 0)), TypeError, "bitwise_xor to float64"),
        (lambda x: matmul(*[x.astype("i4")] * 2, Semiring(np.minimum, np.add, 1e30)), ValueError, "cannot hold"),
        (lambda x: Semiring(np.subtract, np.add, 0), ValueError, "associative and commutative"),
        (lambda x: Semiring(lambda s, t: s + t * t, np.add, 0), ValueError, "associative and commutative"),
        (lambda x: Semiring(np.add, np.multiply, 1), ValueError, "zero is 1"),
        (lambda x: Semiring(np.minimum, np.add, 0), ValueError, "zero is 0"),
        (lambda x: Semiring(np.add, np.multiply, np.nan), ValueError, "zero is nan"),
        (lambda x: Semiring(np.add, np.multiply, "0"), TypeError, "zero is '0'"),
        (lambda x: Semiring("min", np.add, 0), TypeError, "add is 'min'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 3)))


def test_lawful_sums_are_accepted(rng):
    chances = rng.random((2, 5, 5))
    either = Semiring(lambda p, q: p + q - p * q, np.multiply, 0)
    close(matmul(*chances, either), 1 - np.prod(1 - terms(*chances, either), axis=1), np.float64)
    a, b = abs(np.array(draw(rng, 5, 5, 5, np.int64)))
    same(matmul(a, b, Semiring(lambda x, y: (x + y) % 3, lambda x, y: x * y % 3, 0)), a @ b % 3)
    for over in Semiring(np.bitwise_and, np.bitwise_or, -1), Semiring(np.logical_or, np.logical_and, False):
        same(matmul(a, b, over), definition(a, b, over))
