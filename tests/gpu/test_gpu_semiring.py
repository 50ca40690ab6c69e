"""Semiring products and closures of tensors on a GPU answer to the same definitions as those on the CPU."""

import itertools
import re

import numpy as np
import pytest
import scipy.special
import torch
from holding import ORDERS, held, same
from stand_in import INTERPRETED
from test_closure import WEIGHTS, textbook
from test_semiring import SELECTING, close, definition, draw, terms, witnesses

from oddmul.gpu.semiring import kernels, product
from oddmul.semiring import LOG, MAX_PLUS, MAX_TIMES, MIN_PLUS, Semiring, closure, gradients, matmul, paths

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")

ORDINARY = Semiring(np.add, np.multiply, 0)
SKEWED = Semiring(np.add, lambda a, b: abs(a - 2 * b) + 1, 0)  # it would notice padding, or operands changing places
SPECIAL = np.inf, -np.inf, np.nan


def use_tiles(gpu):
    gpu.patch(product, "_TILED_FROM", 0)
    gpu.patch(product, "_WASTE", np.inf)


@pytest.fixture(params=["dots", "tiles"])
def kernel(request, gpu):
    """Send small products to each kernel, and cut even a short K into parts."""
    if request.param == "tiles":
        use_tiles(gpu)
    gpu.patch(product, "_SHORTEST", 4)
    yield request.param
    assert request.param in {launch[1] for launch in gpu.launches}


def found(gpu, a, b, over, **options):
    results = matmul(gpu.put(a), gpu.put(b), over, **options)
    return tuple(map(gpu.get, results)) if isinstance(results, tuple) else gpu.get(results)


def test_any_shape(gpu, kernel, rng):
    for m, n, k in (65, 130, 2), (1, 1, 1), (3, 16, 9), (2, 3, 33):
        a, b = draw(rng, m, n, k)
        same(found(gpu, a, b, SKEWED), definition(a, b, SKEWED))


@pytest.mark.parametrize(("name", "dtype"), [*zip(SELECTING, ["f4", "f8", "i4", "i8", "f4"])])
def test_built_ins_and_their_witnesses(gpu, kernel, name, dtype, rng):
    over, floating = SELECTING[name], dtype[0] == "f"
    zero = over.zero if floating else getattr(np.iinfo(dtype), "max" if over.zero > 0 else "min")
    a, b = draw(rng, 9, 14, 7, dtype, SPECIAL if floating else ())
    a[-1] = zero
    values, positions = found(gpu, a, b, over, return_witness=True)
    assert (values.dtype, positions.dtype) == (dtype, np.int64)
    same(values, definition(a, b, over))
    same(positions, witnesses(terms(a, b, over), over, zero))
    same(found(gpu, a, b, over), values)


def test_long_sums_take_several_passes(gpu, rng):
    gpu.patch(product, "_SHORTEST", 1)
    gpu.patch(product, "_MERGED", 2)
    a, b = draw(rng, 2, 1, 2100)
    a[1, [700, 2050]] = np.nan
    values, positions = found(gpu, a, b, MAX_PLUS, return_witness=True)
    assert len(gpu.launches) == 3
    same(values, definition(a, b, MAX_PLUS))
    same(positions, witnesses(terms(a, b, MAX_PLUS), MAX_PLUS, -np.inf))
    close(found(gpu, a, b, LOG), definition(a.astype(float), b.astype(float), LOG), np.float32)
    same(found(gpu, a[0], b, SKEWED), definition(a[:1], b, SKEWED)[0])


@pytest.mark.parametrize(("over", "dtype"), [(MIN_PLUS, "i4"), (MAX_PLUS, "i8")])
def test_integers_saturate_and_infinity_stays(gpu, kernel, over, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    infinity, a = high if over is MIN_PLUS else low, np.array([[low, low + 1, -5, 0, 5, high // 2 + 1, high]], dtype)
    x, y = a.T.astype(object), a.astype(object)
    same(found(gpu, a.T, a, over), np.where((x == infinity) | (y == infinity), infinity, np.clip(x + y, low, high)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log(gpu, kernel, dtype, rng):
    for k, spread, special in (4, 0.1, ()), (4, 1000, ()), (4, 1, SPECIAL), (7, 30, SPECIAL):
        a, b = (x * dtype(spread) for x in draw(rng, 9, 14, k, dtype, special))
        a[-1] = -np.inf if special else 0
        expected = scipy.special.logsumexp(terms(a.astype(float), b.astype(float), LOG), axis=1)
        np.testing.assert_allclose(found(gpu, a, b, LOG), expected, 0, (100 + 100 * spread) * np.finfo(dtype).eps)


def test_log_mends_only_what_underflows(gpu, rng):
    use_tiles(gpu)
    a, b = rng.standard_normal((40, 2), np.float32), rng.standard_normal((2, 70), np.float32)
    a[35], b[:, 3] = [0, -200], [-200, 0]
    with torch.autocast(gpu.device.type, torch.bfloat16):
        close(found(gpu, a, b, LOG), definition(a.astype(float), b.astype(float), LOG), np.float32)
    close(found(gpu, a[:3], b.T[:5, :, None], LOG), definition(a[:3], b.T[:5, :, None], LOG), np.float32)


def test_any_strides_and_out(gpu, kernel, rng):
    a, b = draw(rng, 5, 8, 4)
    for left, right, result in itertools.islice(itertools.permutations(ORDERS[:3]), 0, None, 2):
        out = gpu.put(held(np.full((5, 8), np.nan, np.float32), result))
        assert matmul(gpu.put(held(a, left)), gpu.put(held(b, right)), SKEWED, out=out) is out
        same(gpu.get(out), definition(a, b, SKEWED))
    square = gpu.put(np.append(1, b[:, :4]).astype("f4"))[1:].view(4, 4)  # not aligned
    same(gpu.get(matmul(square, square, SKEWED, out=square)), definition(b[:, :4], b[:, :4], SKEWED))
    same(gpu.get(matmul(torch._neg_view(gpu.put(a)), gpu.put(b[:1]).expand(4, 8), ORDINARY)), -a @ b[[0] * 4])


def test_mixed_dtypes_and_wider_results(gpu, kernel, rng):
    a, b = draw(rng, 3, 5, 4)
    halves = Semiring(np.maximum, lambda x, y: (x + y) / 2, -np.inf)
    for first, second, over in ("f2", "f4", MAX_TIMES), ("u1", "i4", halves), ("i8", "?", MAX_PLUS), ("i4", "i4", LOG):
        x, y = abs(a).astype(first), b.astype(second)
        expected = definition(x, y, over)
        np.testing.assert_allclose(found(gpu, x, y, over), expected, 1e-14, strict=True)


def test_vectors_batches_and_empty_shapes_act_as_in_numpy(gpu, kernel, rng):
    for first, second in [
        ((3,), (3,)),
        ((3,), (2, 3, 5)),
        ((2, 5, 3), (3,)),
        ((2, 1, 3, 5), (2, 5, 3)),
        ((4, 3, 2), (2, 5)),
        ((2, 1, 3, 2), (2, 5, 2, 1)),
        ((2, 0), (0, 2)),
        ((0, 3, 3), (3, 3)),
    ]:
        a, b = rng.integers(-9, 9, first, "i4"), rng.integers(-9, 9, second, "i4")
        same(found(gpu, a, b, Semiring(np.add, lambda x, y: x * (y + 1), 0)), a @ (b + 1))
    a, b = rng.integers(-9, 9, (3, 2)), rng.integers(-9, 9, (4, 2, 1))
    same(found(gpu, a, b, MIN_PLUS, return_witness=True)[1], terms(a, b, MIN_PLUS).argmin(-2))
    same(found(gpu, a[:1, :0], b[0, :0], MIN_PLUS, return_witness=True), [[[2**63 - 1]], [[-1]]])


def test_offsets_past_32_bits(gpu, kernel, rng):
    memory = torch.empty(2**31 + 8, dtype=torch.int8, device=gpu.device)
    a, b = draw(rng, 3, 3, 3, np.int32)
    for strides in (2**30, 1), (1, 2**30):
        spread = memory.as_strided((3, 3), strides).copy_(gpu.put(a))
        same(gpu.get(matmul(spread, gpu.put(b), SKEWED)), definition(a, b, SKEWED))
        same(gpu.get(matmul(gpu.put(b), spread, SKEWED)), definition(b, a, SKEWED))


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="only a real GPU is quick enough")
@pytest.mark.parametrize(("m", "n", "k"), [(46_341, 46_341, 2), (2**31 + 5, 1, 1), (1, 1, 2**31 + 5)])
def test_sizes_past_32_bits(gpu, m, n, k):
    a, b = torch.zeros(m, k, device=gpu.device), torch.zeros(1, 1, device=gpu.device).expand(k, n)
    a[-1, -1] = -1
    assert matmul(a, b, MIN_PLUS)[-1, -1] == -1
    assert matmul(a[-1], b[:, -1], MIN_PLUS, return_witness=True)[1] == k - 1


def test_new_row_counts_and_constants_do_not_compile_again(gpu, kernel, rng):
    counts = []
    for m, scale in (5, 2), (1, 3), (16, 1), (33, 16):
        a, b = draw(rng, m, 3, 2)
        same(found(gpu, a, b, Semiring(np.add, lambda x, y: scale * x * y, 0)), scale * a @ b)  # noqa: B023
        counts.append(gpu.variants())
    assert counts == [1] * 4


@pytest.mark.parametrize("over", [MAX_TIMES, LOG], ids=["max-times", "log"])
def test_gradients(gpu, over, rng):
    gpu.patch(gradients, "_TERMS_ON_GPU", 20)
    a, b, weights = (rng.standard_normal(shape) for shape in ((2, 1, 3, 5), (2, 5, 4), (2, 2, 3, 4)))
    a[0, 0, 1, :3] = b[0, 3:, 2] = -1e4
    x, y = (gpu.put(z).requires_grad_() for z in (a, b))
    table = x[..., None] + y[:, None] if over is LOG else x[..., None] * y[:, None]
    results = matmul(x, y, over), table.logsumexp(-2) if over is LOG else table.amax(-2)
    torch.testing.assert_close(*[(z, *torch.autograd.grad(z, (x, y), gpu.put(weights))) for z in results])


@pytest.mark.parametrize("name", ["min-plus", "max-min"])
def test_closure(gpu, name, rng):
    gpu.patch(paths, "_SQUARED_ON_GPU", 4)
    over, weights = WEIGHTS[name]
    edges = np.where(rng.random((9, 9)) < 0.25, rng.choice(weights, (9, 9)), over.zero).astype("f4")
    given = gpu.put(held(edges, "columns"))
    same(gpu.get(closure(given, over, over.zero)), textbook(edges, over))
    same(gpu.get(given), edges)


def test_ways_to_give_a_chain(gpu):
    chain, expected = np.diag([5, 7], 1), np.array([[0, 5, 12], [np.inf, 0, 7], [np.inf, np.inf, 0]])
    same(gpu.get(closure(gpu.put(chain).bfloat16(), MIN_PLUS, 0)), expected)
    same(gpu.get(closure(gpu.put(np.where(chain, chain, -1).astype("i4")), MIN_PLUS, -1)), expected.clip(0, 2**31 - 1))
    same(gpu.get(closure(gpu.put(chain), Semiring(np.bitwise_or, np.bitwise_and, 0, -1)))[0], [-1, 5, 5])
    assert closure(gpu.put(np.zeros((0, 0))), MIN_PLUS).shape == (0, 0)
    with pytest.raises(ValueError, match="node 1 is on a cycle"):
        closure(gpu.put([[0, 1], [-2, 0]]), MIN_PLUS)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: matmul(x, np.eye(2), MIN_PLUS), ValueError, "b is on the host"),
        (lambda x: matmul(x, x, MIN_PLUS, out=np.eye(2)), ValueError, "out is on the host"),
        (lambda x: matmul(np.eye(2), np.eye(2), MIN_PLUS, out=x), ValueError, "a is on the host"),
        (lambda x: matmul(x, x[:1], MIN_PLUS), ValueError, r"b has shape \(1, 2\)"),
        (lambda x: matmul(x.half(), x.half(), MIN_PLUS), TypeError, "convert them"),
        (lambda x: matmul(x, x, MIN_PLUS, out=x.float()), TypeError, "out has dtype float32"),
        (lambda x: matmul(x, x, MIN_PLUS, out=x[:1].expand(2, 2)), ValueError, "overlaps"),
        (lambda x: closure(x, MIN_PLUS), ValueError, "no_edge=0"),
        (lambda x: closure(x * np.nan, MIN_PLUS), ValueError, "NaN"),
        (lambda x: closure(x, MIN_PLUS, 0, True), ValueError, r'\.to\("cpu"\)'),
    ],
)
def test_bad_arguments(gpu, call, error, message):
    with pytest.raises(error, match=message):
        call(gpu.put(np.eye(2)))
    assert not gpu.launches


def test_kernels_compile(gpu, rng):
    found(gpu, *draw(rng, 1, 1, 1100), MIN_PLUS, return_witness=True)
    use_tiles(gpu)
    for over in MIN_PLUS, LOG:
        found(gpu, *draw(rng, 3, 16, 2), over)
    for each in gpu.compile(kernels):
        assert each.spilled <= 16  # a word or two may wait outside the loop
        if each.name == "tiles":
            assert ("dwordx4" if each.target == "gfx942" else "ld.global.v4") in each.assembly
        if each.name == "tiles" and each.target != "gfx942" and not each.constants["mending"]:
            assert "min.NaN.f32" in each.assembly
            loop = re.search(r"(?s)(\$L__BB\w+):.*bra\S*\s+\1;", each.assembly)[0]
            assert "ld.global.v4" in loop
            assert not re.search(r"bar\.|shfl|\.shared", loop)  # no thread needs what another has loaded
