"""Each operation that an operator may use gives on a GPU what it gives in NumPy."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from holding import same
from test_operators import EXPRESSIONS, INEXACT, pairs

from oddmul import expression
from oddmul.gpu import operators
from oddmul.gpu.launch import launch

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")


@triton.jit
def elementwise(x, y, outs, slots, function: tl.constexpr, size: tl.constexpr):
    i = tl.arange(0, size)
    results = function((tl.load(x + i), tl.load(y + i)), slots)
    for place in tl.static_range(len(outs)):
        tl.store(outs[place] + i, results[place])


def computed(gpu, function, x, y, infinity=0):
    """`function` gives a tuple."""
    constants = []
    routine = expression.trace(function, 2, "f", tuples=True).routine((x.dtype, y.dtype), constants)
    outs = tuple(torch.empty(len(x), dtype=getattr(torch, kind.name), device=gpu.device) for kind in routine.dtypes)
    slots, printed = operators.slots_on(expression.slots(constants), gpu.device), operators.function(routine, infinity)
    launch(elementwise, 1, gpu.put(x), gpu.put(y), outs, slots, function=printed, size=len(x))
    return map(gpu.get, outs)


def is_defined(ufunc, x):
    try:
        return ufunc(*[x] * ufunc.nin).dtype != np.float16
    except TypeError:
        return False


def check_every_ufunc(gpu, dtype):
    x, y = pairs(dtype)
    ufuncs = [ufunc for name in sorted(expression.UFUNCS) if is_defined(ufunc := getattr(np, name), x)]

    def function(a, b):
        return [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs]

    for ufunc, found, expected in zip(ufuncs, computed(gpu, function, x, y), function(x, y)):
        assert found.dtype == expected.dtype, ufunc
        inexact = ufunc.__name__ in {*INEXACT, "floor_divide"} and found.dtype.kind == "f"
        if inexact:
            np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(found.dtype).eps, err_msg=str(ufunc))
        else:
            np.testing.assert_array_equal(found, expected, err_msg=str(ufunc))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "i1", "u2", "u8", "bool"])
def test_ufuncs(gpu, dtype):
    check_every_ufunc(gpu, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_expressions(gpu, dtype, rng):
    x, y = rng.integers(-5, 6, (2, 64)).astype(dtype)
    for found, function in zip(computed(gpu, lambda a, b: [f(a, b) for f in EXPRESSIONS], x, y), EXPRESSIONS):
        assert found.dtype == function(x, y).dtype
        same(found, function(x, y))


def check_saturation(gpu, dtype, end):
    def function(a, b):
        return a + b, a - b, a * b, a * a, -a, abs(a)

    (x, y), limits = pairs(dtype), np.iinfo(dtype)
    infinity = int(getattr(limits, end))
    expected = [np.clip(z, limits.min, limits.max) for z in function(x.astype(object), y.astype(object))]
    expected[0][(x == infinity) | (y == infinity)] = expected[1][x == infinity] = infinity
    for found, wanted in zip(
        computed(gpu, lambda a, b: (*function(a, b)[:3], a**2, -a, abs(a)), x, y, infinity), expected
    ):
        same(found, wanted.astype(dtype))


@pytest.mark.parametrize("end", ["min", "max"])
@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_saturation(gpu, dtype, end):
    check_saturation(gpu, dtype, end)


def test_all_operations_compile(gpu):
    for dtype in "f4", "i8", "u2", "bool":
        check_every_ufunc(gpu, dtype)
    check_saturation(gpu, "i8", "min")
    for kernel in gpu.compile(targets=["sm_80", "gfx942"]):
        assert not kernel.spilled
        assert torch.version.hip or not re.search(r"(cvt\.r[mp]i|abs)\.ftz", kernel.assembly)  # subnormals count
