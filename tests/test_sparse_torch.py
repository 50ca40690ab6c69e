"""The torch operators: against dense convolution, and under torch's own checks, autocast, compiling and forking."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import oddmul as om
from oddmul import sparse
from oddmul.cpu import target
from oddmul.nn import sparse as operators
from oddmul.sparse import Rulebook

GRID = 7, 8, 9
TWINS = replace(target.on_this_machine("avx512"), twins=True)  # portable where the instruction is missing


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scene(grid=GRID, density=0.2):
    return (torch.rand(2, *grid) < density).nonzero()


def spread_out(features, sites, grid):
    return features.new_zeros(2, *grid, features.shape[1]).index_put(tuple(sites.T), features).movedim(-1, 1)


def rows_at(dense, sites):
    return dense.movedim(1, -1)[tuple(sites.T)]


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def agree(found, expected, operands, **tolerances):
    gradient = torch.randn_like(found)
    results = [(y, *torch.autograd.grad(y, operands, gradient.to(y.dtype))) for y in (found, expected)]
    torch.testing.assert_close(*results, **tolerances)


GEOMETRIES = [((3, 3, 3), 2, 1, 1), ((2, 2, 2), 2, 0, 1), ((3, 1, 2), (1, 3, 2), (2, 0, 1), (2, 1, 3))]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("kernel", "dilation"), [((3, 3, 3), 1), ((1, 5, 3), (1, 1, 2)), ((2, 4, 3), (1, 2, 1))])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_submanifold_against_conv3d(kernel, dilation, groups):
    sites = scene()
    x, w, b = operands = leaves((len(sites), 6), (*kernel, 6 // groups, 6), 6)
    found = operators.conv(x, w, Rulebook.submanifold(sites, kernel, dilation), b, groups=groups)
    dense = F.conv3d(spread_out(x, sites, GRID), w.permute(4, 3, 0, 1, 2), b, 1, "same", dilation, groups)
    agree(found, rows_at(dense, sites), operands)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_strided_and_its_inverse_against_conv3d_and_conv_transpose3d(geometry):
    sites, (kernel, stride, padding, dilation) = scene(), geometry
    rulebook = Rulebook.strided(sites, *geometry, shape=GRID)
    x, w, b = operands = leaves((len(sites), 6), (*kernel, 6, 6), 6)
    dense = F.conv3d(spread_out(x, sites, GRID), w.permute(4, 3, 0, 1, 2), b, *geometry[1:])
    assert dense.shape[2:] == rulebook.shape
    assert (dense != b[:, None, None, None]).any(1).nonzero().tolist() == sorted(rulebook.sites.tolist())
    agree(operators.conv(x, w, rulebook, b), rows_at(dense, rulebook.sites), operands)

    x, w = operands = leaves((rulebook.outputs, 6), (*kernel, 6, 6))
    more = [s - 1 for s in np.broadcast_to(stride, 3)]
    coarse = spread_out(x, rulebook.sites, rulebook.shape)
    dense = F.conv_transpose3d(coarse, w.permute(3, 4, 0, 1, 2), None, stride, padding, more, 1, dilation)
    agree(operators.conv(x, w, rulebook.inverse()), rows_at(dense, sites), operands)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_transposed_against_conv_transpose3d(geometry):
    sites, (kernel, stride, padding, dilation) = scene(), geometry
    rulebook = Rulebook.transposed(sites, *geometry, shape=GRID, output_padding=1)
    x, w = operands = leaves((len(sites), 6), (*kernel, 6, 6))
    dense = F.conv_transpose3d(
        spread_out(x, sites, GRID), w.permute(3, 4, 0, 1, 2), None, stride, padding, 1, 1, dilation
    )
    assert dense.shape[2:] == rulebook.shape
    assert dense.any(1).nonzero().tolist() == sorted(rulebook.sites.tolist())
    agree(operators.conv(x, w, rulebook), rows_at(dense, rulebook.sites), operands)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "groups", "dtype"),
    [
        (1100, 13, 70, 1, torch.float32),
        (1, 12, 60, 3, torch.float64),
        (0, 6, 6, 1, torch.float64),
        (530, 6, 6, 6, torch.float64),
        (530, 20, 20, 1, torch.bfloat16),
    ],
)
def test_pointwise_gives_the_bits_of_a_kernel_of_size_one(rows, inputs, outputs, groups, dtype):
    x, w, b = operands = leaves((rows, inputs), (1, inputs // groups, outputs), outputs, dtype=dtype)
    expected = operators.conv(x, w, Rulebook.submanifold(torch.zeros(rows, 2).int(), 1), b, groups=groups)
    agree(operators.pointwise(x, w, b, groups=groups), expected, operands, rtol=0, atol=0)


def small_rulebook():
    return Rulebook.strided(scene((3, 4), 0.5), 3, 2, 1)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_gradcheck_to_the_second_order(groups):
    rulebook = small_rulebook()
    operands = leaves((rulebook.inputs, 6), (9, 6 // groups, 6), 6)
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda x, w, b: operators.conv(x, w, rulebook, b, groups=groups), operands, fast_mode=True)


@pytest.mark.parametrize("how", ["max", "mean", "sum"])
def test_pooling_passes_gradcheck_and_opcheck(how):
    rulebook = small_rulebook()
    (x,) = leaves((rulebook.inputs, 3))
    assert torch.autograd.gradcheck(lambda x: operators.pool(x, rulebook, how), x)
    torch.library.opcheck(torch.ops.oddmul.sparse_pool, (*operators._taken_apart(rulebook), x, how))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_opcheck(dtype):
    rulebook, ops = small_rulebook(), torch.ops.oddmul
    x, w, b, g = leaves((rulebook.inputs, 6), (9, 2, 3, 3), 6, (rulebook.outputs, 6), dtype=dtype)
    rules = operators._taken_apart(rulebook)
    torch.library.opcheck(ops.sparse_conv, (*rules, x, w, b))
    torch.library.opcheck(ops.sparse_weight_gradient, (*rules, x, g, 2))
    torch.library.opcheck(ops.sparse_bias_gradient, (*rules, g))


def spoiled(value):
    """Other values of an argument's type, most of them wrong."""
    if not isinstance(value, torch.Tensor):
        return ["shares", "winners"] if isinstance(value, str) else [-1, 0, value - 1, value + 600]
    shapes = [value[:0], value[1:], value[..., 1:], value[None], value.flatten(), value.sum(), torch.cat([value] * 2)]
    dtypes = [value.to(dtype) for dtype in (torch.int8, torch.int32, torch.int64, torch.float32, torch.complex64)]
    return [*shapes, *dtypes, value - 1, value + 10**6, value.flip(-1)]


@pytest.mark.parametrize("name", ["conv", "weight_gradient", "bias_gradient", "pool", "pool_gradient"])
def test_raw_operators_check_every_argument(name):
    rulebook, operator = small_rulebook(), getattr(torch.ops.oddmul, f"sparse_{name}")
    x, w, g = map(torch.ones, ((rulebook.inputs, 6), (9, 2, 3, 3), (rulebook.outputs, 6)))
    operands = {"conv": (x, w, g[0]), "weight_gradient": (x, g, 2), "bias_gradient": (g,), "pool": (x, "max")}
    arguments = [*operators._taken_apart(rulebook), *operands.get(name, (x, g, "mean"))]
    for place, value in enumerate(arguments):
        refused = 0
        for other in spoiled(value):
            try:
                assert operator(*arguments[:place], other, *arguments[place + 1 :]).abs().le(10**8).all()
            except (TypeError, ValueError):
                refused += 1
        assert refused >= 2


def test_eager_calls_are_seen_by_whatever_watches_torch():
    rulebook = small_rulebook()
    x, w = torch.randn(2, rulebook.inputs, 6), torch.randn(9, 6, 6)
    run = lambda x: operators.conv(x, w, rulebook)  # noqa: E731
    assert torch.equal(make_fx(run)(x[0])(x[1]), run(x[1]))
    assert torch.equal(torch.vmap(run)(x)[1], run(x[1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("groups", [1, 20])
def test_sixteen_bit_floats_are_summed_in_float32_and_rounded_once(dtype, groups):
    rulebook = Rulebook.submanifold(scene())
    x, w = leaves((rulebook.inputs, 20), (27, 20 // groups, 20), dtype=dtype)
    x.data[0, :2] = torch.tensor([np.nan, np.inf])
    found, wide = (operators.conv(a, b, rulebook, groups=groups) for a, b in ((x, w), (x.float(), w.float())))
    agree(found, wide.to(dtype), (x, w), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(sparse.conv(x, w, rulebook, groups=groups), found, rtol=0, atol=0, equal_nan=True)
    gradients = sparse.conv_backward(x, w, rulebook, wide, groups=groups)
    assert [g.dtype for g in gradients] == [dtype, torch.float32, torch.float32]
    pooled = operators.pool(x, rulebook)
    torch.testing.assert_close(pooled, operators.pool(x.float(), rulebook).to(dtype), equal_nan=True)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "turned"),
    [(2, 2, 1, False), (18, 70, 1, True), (150, 7, 1, False), (7, 20, 1, True), (18, 30, 3, False)],
)
def test_bfloat16_multiplied_two_to_a_lane(inputs, outputs, groups, turned, monkeypatch):
    monkeypatch.setattr(target, "current", lambda: TWINS)
    rulebook = Rulebook.strided(scene((11, 12, 13), 0.4), 3, 2, 1)
    shapes = (rulebook.inputs, inputs), (27, inputs // groups, outputs), (rulebook.outputs, outputs)
    x, w, g = (torch.randint(-9, 10, shape).bfloat16() for shape in shapes)
    x[5, 1], g[-1, 0], w = torch.inf, torch.nan, w.mT.contiguous().mT if turned else w
    results = [
        (sparse.conv(a, b, rulebook, groups=groups), *sparse.conv_backward(a, b, rulebook, c, groups=groups))
        for a, b, c in ((x, w, g), (x.double(), w.double(), g.double()))
    ]
    for found, exact in zip(*results):
        torch.testing.assert_close(found, exact.to(found.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channel", [0, 69])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((2.0**-130, 0), (2.0**120, 0)),
        ((np.inf, 0), (-(2.0**-130), 0)),
        ((2.0**-70, 0), (2.0**-60, 0)),
        ((129 * 2.0**-64, 128 * 2.0**-64), (129 * 2.0**-63, -130 * 2.0**-63)),  # only the sum is subnormal
    ],
)
def test_bfloat16_keeps_subnormal_numbers(x, y, channel, monkeypatch):
    monkeypatch.setattr(target, "current", lambda: TWINS)
    rulebook, rows = Rulebook.from_pairs([np.array([[0, 0], [1, 1]])], 2, 2), torch.zeros(2, 2, 70).bfloat16()
    rows[:, :, channel] = torch.tensor([x, y])
    gradient = sparse.conv_backward(rows[0], torch.zeros(1, 70, 70).bfloat16(), rulebook, rows[1]).weights
    found = sparse.conv(rows[0].T, rows[1][None], Rulebook.from_pairs([np.array([[channel, 0]])], 70, 1))
    assert gradient[0, channel, channel].item() == found[0, channel].item() == np.dot(x, y) != 0


def test_autocast_with_float32_weights():
    rulebook = Rulebook.submanifold(scene())
    x, w, b = operands = leaves((rulebook.inputs, 20), (27, 20, 20), 20, dtype=torch.float32)
    with torch.autocast("cpu"):
        found = operators.conv(x, w, rulebook, b)
    agree(found, operators.conv(x.bfloat16().float(), w, rulebook, b).bfloat16(), operands, rtol=1e-5, atol=1e-5)


def test_one_compiled_graph_serves_scenes_of_any_size():
    def model(x, w, b, rulebook):
        return operators.pool(operators.conv(x.sin(), w, rulebook, b).relu(), rulebook.inverse(), "mean")

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for density, stance in (0.3, "default"), (0.2, "fail_on_recompile"):
        rulebook = Rulebook.strided(scene((20, 20, 20), density), 2, 2)
        operands = leaves((rulebook.inputs, 6), (8, 6, 6), 6)
        with torch.compiler.set_stance(stance):
            agree(compiled(*operands, rulebook), model(*operands, rulebook), operands)


def job():
    generator = torch.Generator().manual_seed(1)
    sites = (torch.rand(1, 20, 20, 20, generator=generator) < 0.5).nonzero()
    x, w, b = (torch.rand(s, generator=generator).requires_grad_() for s in ((len(sites), 20), (27, 20, 20), (20,)))
    y = operators.conv(x, w, Rulebook.submanifold(sites), b)
    return [y.detach(), *torch.autograd.grad(y, (x, w, b), y)]


def test_the_same_bits_at_every_thread_count():
    before, results = torch.get_num_threads(), []
    for count in 1, 3:
        torch.set_num_threads(count), om.set_num_threads(count)
        results.append(job())
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process", "ignore:This DataLoader will create")
def test_forked_dataloader_workers():
    expected = job()
    options = {"collate_fn": lambda _: job(), "num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    results = list(torch.utils.data.DataLoader(range(2), **options))
    torch.testing.assert_close(results, [expected, expected], rtol=0, atol=0)


def test_a_result_may_be_changed_in_place_and_a_gradient_may_be_a_broadcast():
    rulebook = small_rulebook()
    x, w = leaves((rulebook.inputs, 6), (9, 6, 6))
    operators.conv(x, w, rulebook).mul_(2).sum().backward()
    expected = sparse.conv_backward(x, w, rulebook, torch.full((rulebook.outputs, 6), 2))
    torch.testing.assert_close((x.grad, w.grad), expected[:2])


def test_refusals():
    rulebook, w = small_rulebook(), torch.ones(9, 2, 2)
    x = torch.ones(rulebook.inputs, 2)
    with pytest.raises(TypeError, match=r"features has dtype torch\.int64"):
        operators.conv(x.long(), w, rulebook)
    with pytest.raises(TypeError, match="weights is a ndarray"):
        operators.conv(x, w.numpy(), rulebook)
    with pytest.raises(ValueError, match="weights is on meta"):
        operators.conv(x, w.to("meta"), rulebook)
    for call in lambda: operators.conv(x[1:], w, rulebook), lambda: operators.pool(x[1:], rulebook):
        with pytest.raises(ValueError, match="features has shape"):
            call()


def test_a_forward_mode_tangent_is_refused_and_never_dropped():
    rulebook, x, w = Rulebook.submanifold(np.array([[0, 1], [0, 2]])), torch.ones(2, 3), torch.ones(3, 3, 3)
    for function, operand in (
        (lambda x: operators.conv(x, w, rulebook), x),
        (lambda w: operators.conv(x, w, rulebook), w),
    ):
        with pytest.raises(ValueError, match="forward-mode tangent"):
            torch.func.jvp(function, (operand,), (operand,))
