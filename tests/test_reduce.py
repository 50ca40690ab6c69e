"""The built-in reductions give what NumPy gives, for every type and every way of holding an array."""

import ctypes
import math
import mmap
import operator
import pickle
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from holding import ORDERS, guarded, held, same

import oddmul as om
from oddmul import reduce
from oddmul.cpu import compile
from oddmul.cpu.reduction.fold import fold
from oddmul.cpu.target import FAMILIES

DEFINITIONS = {
    **{name: getattr(np, name, None) for name in reduce.__all__ if name.islower()},
    "sum_of_squares": lambda x, **options: np.sum(np.square(x.astype(np.sum(x[:0]).dtype)), **options),
    "logsumexp": lambda x, **options: scipy.special.logsumexp(x if x.dtype.kind == "f" else x * 1.0, **options),
}
DTYPES = ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
# One for each arrangement of the lanes, most with ragged edges: the middle axis is reduced.
SHAPES = {
    "long rows": (3, 2077, 1),
    "short rows": (37, 21, 1),
    "many short rows": (2051, 21, 1),
    "many long rows": (1027, 300, 1),
    "streams": (2, 5003, 19),
    "wide": (2, 141, 283),
    "narrow": (1031, 13, 3),
    "narrow and long": (2, 140_001, 3),
    "one value": (1, 1, 1),
}


def check(name, x, axis=None, call=operator.call, **options):
    found = call(getattr(reduce, name), x, axis, **options)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        dtype = np.asarray(DEFINITIONS[name](x, axis=axis, **options)).dtype.newbyteorder("=")
        exact = DEFINITIONS[name](x.astype(float) if x.dtype.kind == "f" else x, axis=axis, **options)
        expected = np.asarray(exact).astype(dtype)
    assert isinstance(found, np.ndarray if expected.ndim else np.generic)
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    if dtype.kind == "f":
        tolerance = max(4 * np.finfo(dtype).eps, 1e-11)
        np.testing.assert_allclose(found, expected, tolerance, tolerance)
    else:
        same(found, expected)


def values(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return guarded(rng.normal(1, 2, shape).astype(dtype))
    return guarded(rng.integers(-100, 100, shape).astype(dtype) if dtype != "bool" else rng.random(shape) < 0.5)


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_each_built_in(name, dtype, rng):
    x = values(rng, (3, 43, 35), dtype)
    if name.startswith("nan") and x.dtype.kind == "f":
        x[rng.random(x.shape) < 0.3], x[1, :, 7] = np.nan, np.nan
    check(name, x, 1)


@pytest.mark.parametrize("dtype", [*DTYPES, ">f4", ">i2", ">f2"])
def test_each_type(dtype, rng):
    for name, shape in ("sum", "short rows"), ("min", "long rows"), ("argmax", "narrow"), ("mean", "wide"):
        check(name, values(rng, SHAPES[shape], dtype), 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_arrangement_on_each_family(family, shape, rng):
    check("argmin", values(rng, SHAPES[shape], "f4").round(), 1)


def test_kernels_compile_for_each_familys_processor(family):
    real, (call, _) = FAMILIES[family.name], reduce.var._prepared([np.ones((3, 2077), np.float32)], 1, False, ())
    machine = compile.machine(real)
    assembly = machine.emit_assembly(compile.optimised(compile.write(real, fold, call._plan.recipe)[0], machine))
    assert {64: "zmm", 32: "ymm", 16: ".2d" if family.name == "neon" else "xmm"}[real.vector_bytes] in assembly


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["var", "logsumexp", "max"])
def test_each_arrangement(name, shape, rng):
    check(name, values(rng, SHAPES[shape], "f4"), 1)


def test_any_axes_of_any_view(rng):
    """A sum of values weighted by their positions notices any element that is missed, repeated or misplaced."""
    weighted = reduce.Reduction(0, lambda x, position: x * (position + 1), np.add)
    sizes = [1, 2, 3, 4, 5, 8, 9, 17, 64, 130, 257, 1100, 5000, 70_000]
    for _ in range(400):
        shape = rng.choice(sizes, rng.integers(1, 5))
        if shape.prod() > 300_000:
            continue
        x = held(rng.integers(-99, 99, shape), rng.choice([*ORDERS, "rows", "rows"]))
        x = x.transpose(rng.permutation(x.ndim))
        x = x[tuple(rng.choice(np.s_[:, :, ::-1, : n // 2 + 1]) for n in x.shape)]
        axes = tuple(i for i in range(x.ndim) if rng.random() < 0.5)
        reduced = [n if i in axes else 1 for i, n in enumerate(x.shape)]
        expected = (x * (np.arange(math.prod(reduced)).reshape(reduced) + 1)).sum(axes)
        same(weighted(x, axis=axes[::-1]), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_nothing_before_an_array_is_read():
    """Narrow rows are read with spare lanes, which at the last member lie before its columns."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for members in 1, 2, 3, 5:
        x = memory[len(memory) // 2 :][: members * 12].reshape(members, 4, 3)
        x[...] = np.arange(x.size).reshape(x.shape)
        check("sum", x, 1)


@pytest.mark.parametrize("axis", [None, -1, 0, (0, 2), (-1, 1), (), np.int8(1)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes(axis, keepdims, rng):
    check("sum", values(rng, (9, 10, 11), "f8"), axis, keepdims=keepdims)


def test_other_ways_to_hold_numbers(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(3, 4))
    same(reduce.sum(np.load(tmp_path / "x.npy", mmap_mode="r"), 0), [12, 15, 18, 21])
    same(reduce.sum([[1, 2], [3, 4]], [1]), [3, 7])
    same(reduce.sum(2.5), 2.5)
    same(reduce.sum(np.ones((1,) * 40)), 1)
    same(reduce.sum(np.broadcast_to(np.arange(3), (1000, 3)), 0), [0, 1000, 2000])
    same(reduce.sum(np.uint8([0, 2, 255]).view(bool)), 2)
    records = np.zeros(100, [("flag", "u1"), ("value", "f8")])
    records["value"] = np.arange(100)
    same(reduce.sum(records["value"]), 4950)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_empty_arrays(name):
    function = getattr(reduce, name)
    assert function(np.ones((0, 3)), 1).shape == (0,)
    if name.endswith(("min", "max")):
        with pytest.raises(ValueError, match="length 0"):
            function(np.ones((0, 3)), 0)
    else:
        expected = {"prod": 1, "logsumexp": -np.inf}.get(name, 0 if "sum" in name else np.nan)
        same(function(np.ones((0, 1)), 0), [expected])


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "nanmax", "sum", "var", "logsumexp"])
def test_special_values_at_each_position(name, rng):
    for special in np.nan, np.inf, -np.inf:
        x = values(rng, (210, 210), "f4")
        np.fill_diagonal(x, special)
        x[::3, 100] = special
        check(name, x, 0)
        check(name, x, 1)
        check(name, np.full_like(x, special), 0)


def test_zeros_of_either_sign_tie():
    for x in [-0.0, 0.0], [0.0, -0.0]:
        assert reduce.argmax(x) == reduce.argmin(x) == 0


@pytest.mark.parametrize("length", [127, 128, 256])
def test_small_integers_do_not_wrap(length):
    for name in "sum", "mean":
        check(name, np.full(length, 127, np.int8))


def test_options(rng):
    x = values(rng, (40, 16), "f8") * 30
    for dtype in np.int8, np.float32, bool:
        check("sum", x.astype(int), 0, dtype=dtype)
    check("sum", x, 0, dtype=int)
    for ddof in 1, 0.5, 40, 41:
        check("var", x, 0, ddof=ddof)
        check("nanstd", x, 0, ddof=ddof)


def test_an_integer_dtype_wraps_on_the_way_to_a_wider_out():
    for name, dtype in ("sum", "i1"), ("prod", "u1"), ("sum", bool):
        found = getattr(reduce, name)([100, 100], dtype=dtype, out=np.zeros((), int))
        assert found == getattr(np, name)([100, 100], dtype=dtype)


@pytest.mark.parametrize(("dtype", "length"), [("i2", 1 << 16), ("u2", 1 << 16), ("i1", 1 << 24), ("bool", 1 << 24)])
def test_narrow_values_at_the_last_position_that_shares_their_key(dtype, length):
    ends = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for function, (worst, best) in (reduce.argmax, ends), (reduce.argmin, ends[::-1]):
        for size in length, length + 1:
            x = np.full(size, worst, dtype)
            assert function(x) == 0
            x[-1] = best
            assert function(x) == size - 1


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2"])
def test_extremes_of_long_rows_of_narrow_values(family, dtype, rng):
    ends = (False, True) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for length in 1024, 1500, (1 << 19) + 7:
        x = np.repeat(np.array([*ends * 4, 3, 3], dtype)[:, None], length, 1)
        for row, place in zip(x[2:], [0, 0, length - 1, length - 1, *rng.integers(length, size=4)]):
            row[[place, rng.integers(place, length)]] = ends[int(row[0] == ends[0])]
        x[-1] = np.sort(rng.integers(-9, 99, length)).astype(dtype)
        for name in "argmax", "argmin", "max", "min":
            for view, axis in (guarded(x), 1), (x[::-1, 1:], 1), (x.T, 0), (x[2:], None), (x.reshape(2, 5, -1), 2):
                same(getattr(reduce, name)(view, axis), getattr(np, name)(view, axis))
            turned = x.reshape(2, 5, -1).swapaxes(0, 1)
            same(getattr(reduce, name)(turned, 2), getattr(np, name)(turned, 2))


def test_values_that_change_during_a_scan_give_a_position_within_the_array():
    x, found = guarded(np.zeros(1 << 16, np.uint8)), {int(reduce.argmax(np.zeros(1 << 16, np.uint8)))}
    with ThreadPoolExecutor(1) as other:
        writing = other.submit(lambda: [np.copyto(x, values) for values in [x + 1, x + 0] * 20_000])
        while not writing.done():
            found.add(int(reduce.argmax(x)))
    assert 0 <= min(found) <= max(found) < len(x)


def test_a_boolean_is_true_whatever_its_byte():
    x = np.repeat(np.uint8([0, 2, 255, 1]), 600).view(bool)
    assert (reduce.argmax(x), reduce.argmin(x[600:]), reduce.min(x[600:])) == (600, 0, True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(3, 2000, 1), (3, 15, 40), (3, 400, 9)])
def test_products_of_powers_of_two_at_the_edge_of_the_quick_range(dtype, shape, rng):
    for power in 63, 64, 65, 120:
        powers = np.where(np.arange(shape[1])[:, None] < shape[1] // 2, power, -power) * rng.choice([-1, 1], (3, 1, 1))
        powers = powers + np.zeros(shape, int) - (np.arange(shape[1]) % 200 == 0)[:, None]
        x = np.ldexp(-np.ones(shape, dtype), powers)
        same(reduce.prod(x, 1), np.ldexp(np.array((-1) ** shape[1], dtype), powers.sum(1)))
    same(reduce.prod(np.full((15, 40), 2.0**64.9), 0) < np.inf, np.ones(40))


def test_products_do_not_overflow_on_the_way():
    assert reduce.prod(np.arange(1000.0)) == 0
    assert reduce.prod(np.tile([2.0**600, 2.0**-600], 500)) == 1
    for x in [1e200, 1e200], [1e-200, -1e-200], [5e-324, 1e300], [0, np.inf], [1.5e308, 1], [1e-160, 1e-160]:
        np.testing.assert_equal(reduce.prod(x), x[0] * x[1])


@pytest.mark.parametrize("order", ORDERS)
def test_out(order, rng):
    for shape in (5, 30, 17), (2, 140_001, 3):
        x = values(rng, shape, "f4")
        out = held(np.full(shape[::2], np.nan), order)
        assert reduce.sum(x, 1, out=out) is out
        np.testing.assert_allclose(out, x.sum(1, dtype=float), 1e-12)


def test_out_that_is_awkward(rng):
    x = values(rng, (40, 16), "f8")
    expected = reduce.sum(x, 0)
    same(reduce.sum(x, 0, out=np.empty(16, ">f8")), expected)
    same(reduce.sum(x, 0, out=x[3]), expected)


def test_rounding_to_float16():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        x = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.0003, np.float32([65519, 65520, 1e30])])
        np.testing.assert_array_equal(reduce.max(x, (), out=np.empty(len(x), np.float16)), x.astype(np.float16))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # from torch's own forward mode
def test_tensors(rng):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(rng.normal(1, 1, (300, 40)).astype(np.float32))
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        y = x.to(dtype)
        torch.testing.assert_close(reduce.sum(y, 0), y.double().sum(0).float().to(dtype), rtol=0, atol=0)
        torch.testing.assert_close(reduce.max(y.T), y.max(), rtol=0, atol=0)
    assert reduce.mean(x, dtype=torch.bfloat16) == x.mean().bfloat16()
    out = torch.empty(40, dtype=torch.bfloat16)
    assert reduce.max(x, 0, out=out) is out
    assert torch.equal(out, x.amax(0).bfloat16())
    with pytest.raises(ValueError, match="requires gradients"):
        reduce.sum(x.requires_grad_())
    with torch.no_grad():
        assert reduce.max(x) == x.max()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="tangent"):
        reduce.sum(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_inside_torch_compile():
    torch = pytest.importorskip("torch")

    def both(x):
        return reduce.sum(2 * x, 0) + reduce.Reduction(0, combine=np.add)(x, axis=0)

    assert torch.compile(both, backend="eager")(torch.ones(4, 2)).tolist() == [12, 12]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: reduce.sum(x, 2), ValueError, "axis is 2"),
        (lambda x: reduce.sum(x, (0, -2)), ValueError, "only once"),
        (lambda x: reduce.sum(x, 1.0), TypeError, "axis is 1.0"),
        (lambda x: reduce.sum(x, True), TypeError, "axis is True"),
        (lambda x: reduce.sum(x, 0, np.float64), TypeError, "keepdims is"),
        (lambda x: reduce.sum(x * 1j), TypeError, "complex"),
        (lambda x: reduce.sum(x, dtype=complex), TypeError, "dtype is complex"),
        (lambda x: reduce.sum(x, ddof=1), TypeError, "takes none"),
        (lambda x: reduce.max(x, dtype=float), TypeError, "takes none"),
        (lambda x: reduce.var(x, ddof="1"), TypeError, "ddof is '1'"),
        (lambda x: reduce.var(x, dtype=int), TypeError, "floating-point"),
        (lambda x: reduce.logsumexp(x, dtype=int), TypeError, "floating-point"),
        (lambda x: reduce.sum(x, 0, out=np.empty(2)), ValueError, "out has shape"),
        (lambda x: reduce.sum(x, 0, out=np.empty(3, int)), TypeError, "out has dtype"),
        (lambda x: reduce.sum(np.ma.masked_equal(x, 1)), ValueError, "masked"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))


def test_float32_means_over_a_leading_axis():
    same(reduce.mean(np.ones((20_000_000, 2), np.float32), 0), [1, 1])


@pytest.mark.parametrize("size", [10**6, pytest.param(10**8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("columns", [1, 2, 8])
def test_float32_accuracy(size, columns, rng):
    column = rng.standard_normal(size, np.float32) + np.float32(10_000.1)
    x, exact = np.repeat(column[:, None], columns, 1), column.astype(float)
    for name in "sum", "mean", "var":
        np.testing.assert_allclose(getattr(reduce, name)(x, 0), getattr(exact, name)(), rtol=1e-7)


def test_variance_under_a_huge_mean(rng):
    assert reduce.std([10000000.2, *[10000000.1, 10000000.3] * 500], ddof=1) == pytest.approx(0.1, rel=1e-8)
    x = rng.integers(0, 5, 100_001).astype(float)
    x[0] = 1000
    assert reduce.var(x + 1e15) == pytest.approx(x.var(), rel=1e-13)
    assert reduce.var([1e200, -1e200]) == reduce.nanstd([1e200, -1e200, 3]) == np.inf
    assert reduce.var(np.full(100, 1e308)) == reduce.nanvar([1e308, np.nan, 1e308]) == 0


@pytest.mark.parametrize("shape", [(1, 1 << 20, 1), (1, 300_001, 3), (3, 5000, 70), (5000, 50, 1)])
def test_the_same_bits_at_any_thread_count_and_alignment(shape, rng):
    x = rng.normal(size=shape)
    shifted = np.concatenate([[0], x.ravel()])[1:].reshape(shape)
    expected = reduce.sum(x, 1)
    for count in 1, 2, 7:
        om.set_num_threads(count)
        same(reduce.sum(shifted, 1), expected)


@pytest.mark.parametrize("shape", [(1, 1 << 22, 1), (1, 1 << 20, 3), (2, 8000, 256)])
def test_views_are_not_copied_and_the_workspace_is_as_promised(shape):
    x = np.ones(shape, np.float32)[:, ::-1].T
    promised = reduce.var.workspace_bytes(x, axis=1)
    reduce.var(x, 1)
    om.set_num_threads(1)
    tracemalloc.start()
    result = reduce.var(x, 1)
    extra = tracemalloc.get_traced_memory()[1] - result.nbytes
    tracemalloc.stop()
    assert promised <= extra <= promised + 8000 < x.nbytes / 100


def test_built_ins_pickle():
    assert pickle.loads(pickle.dumps(reduce.nanstd)) is reduce.nanstd


def test_progress(capsys):
    assert reduce.sum(np.ones(1 << 20), progress=True) == 1 << 20
    assert "100%" in capsys.readouterr().err
