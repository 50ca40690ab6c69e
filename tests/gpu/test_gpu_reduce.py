"""Reductions on a GPU give what NumPy gives, through the same calls and operators as on the CPU."""

import math
import re

import numpy as np
import pytest
import stand_in
import torch
from holding import held, same
from test_reduce import DEFINITIONS, DTYPES, check, values
from test_reduce_operators import MIXED, SPREAD, WEIGHTED, pairs

from oddmul import reduce
from oddmul.gpu import launch
from oddmul.gpu.reduction import fold
from oddmul.reduce import Reduction, reducer

# It notices any element that is missed, repeated or misplaced.
PLACED = Reduction(0, lambda x, position: x * (position + 1), np.add)
# One for each way of filling a tile and of cutting the rows, most with ragged edges.
LAYOUTS = {
    "one long row, in two passes": ((40_001,), (0,)),
    "long and narrow": ((9001, 3), (0,)),
    "long and wide": ((700, 70), (0,)),
    "rows of a few leaves": ((19, 300), (1,)),
    "short rows, in one leaf": ((600, 37), (1,)),
    "whole steps, in one leaf": ((700, 8, 4), (1,)),
    "two wide rows, in one leaf": ((2, 5001), (0,)),
    "no axis": ((7, 11), ()),
    "a short run": ((200, 3, 49), (0, 2)),
    "a run beside columns": ((300, 2, 5, 3), (0, 2)),
    "sweeps, in two passes": ((19, 2, 300), (0, 2)),
    "sweeps and rows both cut": ((2, 2, 40_000), (0, 2)),
    "many axes": ((2, 3, 2, 3, 2, 3, 2, 3), (1, 3, 5, 7)),
}


@pytest.fixture(autouse=True)
def one_multiprocessor(monkeypatch):
    """Cut small arrays as large ones would be."""
    monkeypatch.setattr(launch, "processors", lambda device: 1)
    reducer._call.cache_clear()


def check_on(gpu, name, x, axis=None, **options):
    check(name, x, axis, lambda function, x, *rest, **more: gpu.get(function(gpu.put(x), *rest, **more))[()], **options)


def check_placed(gpu, x, axes):
    reduced = [n if i in axes else 1 for i, n in enumerate(x.shape)]
    expected = (x * (np.arange(math.prod(reduced)).reshape(reduced) + 1)).sum(axes)
    same(gpu.get(PLACED(gpu.put(x), axis=axes)), expected)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_each_built_in(gpu, name, rng):
    for dtype in "i2", "f4", "f8":
        x = values(rng, (43, 13), dtype)
        if name.startswith("nan") and x.dtype.kind == "f":
            x[rng.random(x.shape) < 0.3], x[:, 7] = np.nan, np.nan
        check_on(gpu, name, x, 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_type(gpu, dtype, rng):
    for name in "sum", "min", "argmax":
        check_on(gpu, name, values(rng, (21, 13), dtype), 0, keepdims=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(gpu, layout, rng):
    shape, axes = LAYOUTS[layout]
    check_placed(gpu, rng.integers(-99, 99, shape, np.int32), axes)
    assert len(gpu.launches) == 2 or "two passes" not in layout
    assert gpu.launches[0][2]["one_leaf"][1] or "one leaf" not in layout


def test_any_axes_of_any_view(gpu, rng):
    for _ in range(40):
        while (shape := rng.choice([1, 2, 3, 4, 8, 17, 64, 130, 1100], rng.integers(1, 5))).prod() > 10_000:
            pass
        x = held(rng.integers(-99, 99, shape).astype(rng.choice(["i1", "i4", "i8"])), rng.choice(["rows", "strided"]))
        x = x.transpose(rng.permutation(x.ndim))
        x = x[tuple(rng.choice(np.s_[:, :, n // 4 :, : n // 2 + 1]) for n in x.shape)]
        check_placed(gpu, x, tuple(i for i in range(x.ndim) if rng.random() < 0.5))


@pytest.mark.parametrize("name", ["max", "argmin", "nanmax", "var", "logsumexp"])
def test_special_values_at_each_position(gpu, name, rng):
    for special in np.nan, np.inf, -np.inf:
        x = values(rng, (30, 32), "f4")
        np.fill_diagonal(x, special)
        x[10, ::3], x[:, -1] = special, special
        check_on(gpu, name, x, 0)


def test_options(gpu, rng):
    x = values(rng, (40, 16), "i8")
    check_on(gpu, "sum", x, 0, dtype=np.int8)
    check_on(gpu, "std", x, 0, ddof=1)
    assert reduce.mean(gpu.put(x), dtype=torch.bfloat16).dtype == torch.bfloat16


def test_empty_arrays(gpu):
    assert reduce.max(gpu.put(np.ones((0, 3))), 1).shape == (0,)
    for name, expected in ("sum", 0), ("prod", 1), ("mean", np.nan), ("logsumexp", -np.inf):
        same(gpu.get(getattr(reduce, name)(gpu.put(np.ones((5, 3, 0))), (0, 2))), [expected] * 3)
    with pytest.raises(ValueError, match="length 0"):
        reduce.max(gpu.put(np.ones((0, 3))), 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats(gpu, dtype, rng):
    x = gpu.put(rng.normal(1, 1, (300, 16))).to(dtype)
    torch.testing.assert_close(reduce.sum(x, 0), x.double().sum(0).float().to(dtype), rtol=0, atol=0)
    torch.testing.assert_close(SPREAD(x.T), x.max().float() - x.min().float(), rtol=0, atol=0)


def test_accuracy(gpu, rng):
    found = Reduction(0, combine=np.add)(gpu.put(np.float32([0.1])).expand(150_000))
    np.testing.assert_allclose(gpu.get(found), 150_000 * float(np.float32(0.1)), rtol=5e-7)
    x = rng.standard_normal(20_000, np.float32) + np.float32(10_000.1)
    np.testing.assert_allclose(gpu.get(reduce.var(gpu.put(x))), x.var(dtype=float), rtol=1e-7)
    x = gpu.put([10000000.2, *[10000000.1, 10000000.3] * 500])
    assert gpu.get(reduce.std(x, ddof=1)) == pytest.approx(0.1, rel=1e-8)


def test_the_same_bits_at_any_alignment(gpu, rng):
    x = gpu.put(rng.normal(size=20_001))
    assert reduce.sum(x[1:]) == reduce.sum(x[1:].clone())


@pytest.mark.parametrize("shape", [(100, 9, 3), (1, 15_000, 2)])
def test_mixed_states_and_several_results(gpu, shape, rng):
    x = rng.integers(-4, 4, shape).astype(np.float32)
    for found, expected in zip(MIXED(gpu.put(x), axis=1), MIXED(x, axis=1), strict=True):
        np.testing.assert_array_equal(gpu.get(found), expected, strict=True)


@pytest.mark.parametrize("shape", [(70, 1), (20,), ()])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_broadcast_arrays(gpu, shape, axis, rng):
    x, w = held(rng.normal(size=(70, 20)), "columns"), rng.integers(1, 9, shape, np.int16)
    found = gpu.get(WEIGHTED(gpu.put(x), gpu.put(w), axis=axis))
    np.testing.assert_allclose(found, np.average(x, axis, np.broadcast_to(w, x.shape)))


def test_out(gpu, rng):
    x = rng.integers(-9, 9, (2, 6000, 3)).astype(np.float32)
    out = gpu.put(held(np.full((2, 3), np.nan), "columns"))
    assert reduce.sum(gpu.put(x), 1, out=out) is out
    same(gpu.get(out), x.sum(1))
    rows = gpu.put(x[0, :200].T)
    same(gpu.get(reduce.max(rows, 0, out=rows[1])), x[0, :200].max(1))
    both, out = Reduction((0, 0), lambda x: (x, x * x), pairs), gpu.put(np.empty((2, 2)))
    both(gpu.put(np.arange(6).reshape(3, 2)), axis=0, out=(out[:, 0], out[:, 1]))
    same(gpu.get(out), [[6, 20], [9, 35]])


def test_wrong_arguments(gpu):
    x, both = gpu.put(np.ones((2, 3))), Reduction((0, 0), lambda x: (x, x * x), pairs)
    for call, error, message in [
        (lambda: reduce.sum(x, 2), ValueError, "axis is 2"),
        (lambda: reduce.sum(x * 1j), TypeError, "complex"),
        (lambda: reduce.sum(x.clone().requires_grad_()), ValueError, "requires gradients"),
        (lambda: WEIGHTED(x, np.ones(3)), ValueError, r"x\[1\] is on the host"),
        (lambda: WEIGHTED(x, None), ValueError, r"x\[1\] is on the host"),
        (lambda: reduce.sum(x, 0, out=np.empty(3)), ValueError, "out is on the host"),
        (lambda: reduce.sum(np.ones((2, 3)), 0, out=x[0]), ValueError, "x is on the host"),
        (lambda: reduce.sum(x, 1, out=x[0]), ValueError, "out has shape"),
        (lambda: reduce.sum(x, 0, out=x[0].long()), TypeError, "out has dtype"),
        (lambda: reduce.sum(x, 0, out=x[0, :1].expand(3)), ValueError, "overlaps itself"),
        (lambda: both(x, axis=0, out=(x[0], x.ravel()[2:5])), ValueError, "overlap"),
        (lambda: both(x, axis=0, out=x[0]), ValueError, "tuple of 2"),
        (lambda: both(x, axis=0, out=(x[0], None)), ValueError, r"out\[1\] is on the host"),
        (lambda: reduce.sum.stages(float).read(x), ValueError, r'\.to\("cpu"\)'),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not gpu.launches


def test_progress(gpu, capsys):
    assert reduce.sum(gpu.put(np.ones(100)), progress=True) == 100
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(1, 1 << 31, 1), (1, 1 << 23, 3), (64, 16384, 32), (8, 1024, 4096), (1 << 30, 8, 4)])
def test_the_workspace_is_small(gpu, shape, monkeypatch):
    monkeypatch.setattr(launch, "processors", lambda device: 132)
    x = gpu.put(np.ones(shape[2], np.float32)).expand(shape)
    assert reduce.var.workspace_bytes(x, axis=1) < 4 * x.numel() / 100
    assert not gpu.launches


def test_offsets_beyond_32_bits(gpu):
    """Only the few pages that the view holds are touched."""
    memory = torch.empty((1 << 32) + 64, dtype=torch.int8, device=gpu.device)
    x = memory.as_strided((5, 3), ((1 << 30) - 1, 16))
    x.copy_(gpu.put(numbers := np.arange(15, dtype=np.int8).reshape(5, 3)))
    for axis in 0, 1:
        same(gpu.get(reduce.sum(x, axis)), numbers.sum(axis))
    out = memory[1:].as_strided((5,), (1 << 30,))
    same(gpu.get(reduce.max(gpu.put(numbers), 1, out=out)), numbers.max(1))


@pytest.mark.skipif(stand_in.INTERPRETED, reason="too slow without a GPU")
def test_sizes_beyond_32_bits_and_the_grids_limit(gpu):
    x = torch.zeros((1 << 32) + 128, dtype=torch.int8, device=gpu.device)
    x[-3] = 1
    assert reduce.argmax(x) == len(x) - 3
    found = reduce.max(x.view(-1, 2), 1)
    assert found[-2] == reduce.sum(found) == 1


def test_new_sizes_and_constants_need_no_new_kernel(gpu):
    def run(rows):
        below = Reduction(0, lambda x: x < rows / 2, np.add)
        x = gpu.put(np.arange(rows * 2.0).reshape(rows, 2))
        assert below(x) == math.ceil(rows / 2)
        assert reduce.max(x, 0)[1] == 2 * rows - 1
        assert reduce.max(x[:1000], 1)[1] == 3

    for rows in 2, 3, 100, 9000, 9001:  # small and large, with and without a ragged end
        run(rows)
    variants = gpu.variants()
    for rows in 4, 160, 161, 999, 10_001:
        run(rows)
    assert gpu.variants() == variants


def test_kernels_compile(gpu):
    x = gpu.put(np.ones((600, 8, 4), np.float32))
    reduce.argmax(x, 1)
    reduce.var(x[:100].view(-1, 32), 0)
    for kernel in gpu.compile(fold):
        assert not kernel.spilled
        assert not re.search(r"\batom\.|\bred\.|_atomic", kernel.assembly)
        if kernel.constants["one_leaf"]:
            assert re.search(r"ld\.global\.v4|load_dwordx4", kernel.assembly)
    gpu.launches.clear()
    MIXED(x.bfloat16().as_strided((3, 3, 3), (19, 4, 1)))  # a run, sweeps, and parts of every kind
    assert gpu.compile(targets=["sm_90"])
