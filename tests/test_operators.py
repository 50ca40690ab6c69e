"""Each operation that an operator may use gives what NumPy gives."""

import math

import numpy as np
import pytest
from holding import same

from oddmul import expression
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.evaluate import Evaluator
from oddmul.cpu.staging import BYTE, WORD, loop
from oddmul.cpu.views import Arguments
from oddmul.semiring import MIN_PLUS, Semiring, matmul

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")
INEXACT = {"exp", "log", "log1p", "logaddexp"}


def _elementwise(program, dtype, result):
    arguments, held = Arguments(), BYTE if dtype.kind == "b" else dtype
    evaluate, x, y, out = Evaluator(arguments.pointer(WORD), program), *map(arguments.pointer, (held, held, result))
    for i in loop(0, *arguments.integers(1), 8):
        (out + i).store(evaluate(program, [(at + i).load(8).astype(dtype) for at in (x, y)]).astype(result))


def compiled(function, x, y):
    constants = []
    program = expression.trace(function, 2, "f").typed((x.dtype, y.dtype), constants)
    out = np.empty(len(x), program[-1].dtype)
    code = kernel(_elementwise, program, x.dtype, np.dtype("u1") if out.dtype == bool else out.dtype)
    threads.run(code, (expression.slots(constants), x, y, out), (len(x),))
    return out


def pairs(dtype):
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        edges = [np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, -0.0, 0.5, -2.5, 1e-9, 0.1]
    else:
        top = 1 << 8 * np.dtype(dtype).itemsize - 1
        edges = [-top, top - 1, 31, 32, 63, 64, -64, 3, 5, -2]
    values = np.array([0, 1, -1, 2, 7, -7, *edges]).astype(dtype)
    return np.repeat(values, 16), np.tile(values, 16)


@pytest.mark.parametrize("name", sorted(expression.UFUNCS))
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "i1", "u2", "u8", "bool"])
def test_ufuncs(name, dtype):
    ufunc, (x, y) = getattr(np, name), pairs(dtype)

    def function(a, b):
        return ufunc(*(a, b)[: ufunc.nin])

    try:
        expected = function(x, y)
    except TypeError:
        with pytest.raises(TypeError, match=name):
            compiled(function, x, y)
        return
    if expected.dtype == np.float16:
        with pytest.raises(TypeError, match="float32"):
            compiled(function, x, y)
        return
    found = compiled(function, x, y)
    assert found.dtype == expected.dtype
    if name in INEXACT or (name == "floor_divide" and found.dtype.kind == "f"):
        np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(found.dtype).eps)
    else:
        same(found, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_over_their_whole_range(family, dtype, rng):
    info = np.finfo(dtype)
    x = np.concatenate([rng.uniform(-0.75, 0.7, 40_000) * info.maxexp, rng.uniform(-1, 1, 8000)]).astype(dtype)
    for ufunc, values in (np.exp, x), (np.log, np.exp(x)):
        expected = ufunc(values.astype(float)).astype(dtype)
        found = compiled(lambda a, b, ufunc=ufunc: ufunc(a), values, values)
        np.testing.assert_allclose(found, expected, rtol=3 * info.eps, atol=info.smallest_subnormal)


def accumulating(a, b):
    a = a + 0
    a += b
    return a * a


EXPRESSIONS = [
    lambda a, b: np.where((a > b) & ~(b == 1), a, 2.5),
    lambda a, b: np.where(a, 1, 0) + b,
    lambda a, b: np.clip(a, -1, b) + np.clip(b, None, 3) + a.clip(min=0),
    lambda a, b: (a - b) ** 2 + b**5,
    lambda a, b: abs(a) ** 0.5 + (b * 0 + 2.0) ** -2 + a**2.0,
    lambda a, b: a * np.float64(2) + np.int8(3),
    lambda a, b: (a < b) + (a == b),
    lambda a, b: (a < b) * 3 - True,
    lambda a, b: (a / 2).astype(np.int64),
    lambda a, b: a,
    lambda a, b: (a.view(np.uint32) >> 1).view(np.int32),
    lambda a, b: (a.astype(np.int64) < abs(b).astype(np.uint64)) ^ (abs(a).astype(np.uint64) == b.astype(np.int64)),
    accumulating,
]


@pytest.mark.parametrize("function", EXPRESSIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_expressions(function, dtype, rng):
    x, y = rng.integers(-5, 6, (2, 64)).astype(dtype)
    found, expected = compiled(function, x, y), function(x, y)
    assert found.dtype == expected.dtype
    same(found, expected)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda a, b: a if a < b else b, r"np\.where"),
        (min, r"np\.minimum"),
        (lambda a, b: math.exp(a), r"np\.exp"),
        (lambda a, b: np.sin(a), "cannot use sin; write it with"),
        (lambda a, b: np.sum(a), r"cannot use np\.sum"),
        (lambda a, b: a**b, r"np\.exp\(y \* np\.log\(x\)\)"),
        (lambda a, b: a * np.arange(3), "single real numbers"),
        (lambda a, b: np.float32(a), "astype"),
        (lambda a, b: None, "None"),
        (lambda a: a, "positional argument"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_advice(function, advice):
    with pytest.raises(TypeError, match=advice):
        Semiring(np.add, function, 0)


@pytest.mark.parametrize(
    ("function", "advice"),
    [(lambda a, b: a.view(np.int8), "same size"), (lambda a, b: a.astype(complex), "cannot hold complex")],
)
def test_types_that_no_kernel_holds_are_refused(function, advice):
    with pytest.raises(TypeError, match=advice):
        compiled(function, *np.ones((2, 8)))


def test_a_users_own_semiring_shares_the_built_in_kernel():
    own, dtype = Semiring(lambda a, b: np.minimum(a, b), lambda a, b: a + b, np.inf), np.dtype("f4")
    assert own._for_dtypes(dtype, dtype)[0] is MIN_PLUS._for_dtypes(dtype, dtype)[0]


def test_shared_parts_are_computed_once():
    def doubled(a, b):
        for _ in range(40):
            a = a + a
        return a * b

    assert matmul([1.0], [1.0], Semiring(np.add, doubled, 0)) == 2.0**40


def test_other_integer_arithmetic_saturates_under_an_infinite_zero():
    top, a = np.iinfo(np.int32).max, np.int32([2 * 10**9])
    for multiply in np.multiply, lambda x, y: x - -y, lambda x, y: x**2, lambda x, y: abs(-x - y):
        assert matmul(a, a, Semiring(np.minimum, multiply, np.inf)) == top
    assert matmul(a, a, Semiring(np.add, np.add, 0)) == (a + a)[0]
