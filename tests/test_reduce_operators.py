"""Users' own reductions, and reductions in stages."""

import math
import pickle

import numpy as np
import pytest
from holding import guarded, held, same

from oddmul import reduce
from oddmul.cpu import compile
from oddmul.reduce import Reduction


def pairs(a, b):
    return a[0] + b[0], a[1] + b[1]


SPREAD = Reduction(
    init=(np.inf, -np.inf),
    read=lambda x: (x, x),
    combine=lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])),
    write=lambda state, count: state[1] - state[0],
)
WEIGHTED = Reduction((0, 0), lambda x, w: (x * w, w), pairs, lambda state, count: state[0] / state[1])
MIXED = Reduction(
    (False, 0, np.float64(0), np.uint8(0)),
    lambda x, position: (x < -3, np.where(x > 0, position, 0), x, (x > 1).astype(np.uint8)),
    lambda a, b: (a[0] | b[0], np.maximum(a[1], b[1]), a[2] + b[2], a[3] ^ b[3]),
    lambda state, count: (*state, count),
)


@pytest.mark.parametrize("dtype", ["f4", "i2", "u8"])
def test_a_tuple_state_keeps_the_elements_type(dtype, rng):
    x = rng.integers(0, 1000, (50, 70)).astype(dtype)
    found = SPREAD(x, axis=1)
    assert found.dtype == dtype
    same(found, np.ptp(x, axis=1))


@pytest.mark.parametrize("shape", [(3, 1000, 1), (2, 300, 21), (30, 9, 3), (1, 100_000, 2)])
def test_mixed_states_and_several_results(shape, rng):
    x = guarded(rng.normal(size=shape).astype(np.float32))
    low, last, total, parity, count = MIXED(x, axis=1)
    assert [part.dtype for part in (low, last, total, parity, count)] == ["?", "i8", "f8", "u1", "i8"]
    same(low, (x < -3).any(1))
    same(last, np.where(x > 0, np.arange(shape[1])[:, None], 0).max(1))
    np.testing.assert_allclose(total, x.sum(1, dtype=float), atol=1e-9)
    same(parity, (x > 1).sum(1) % 2)
    same(count, np.full(shape[::2], shape[1]))


@pytest.mark.parametrize("shape", [(300, 20), (300, 1), (20,), ()])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_broadcast_arrays(shape, axis, rng):
    x, w = held(rng.normal(size=(300, 20)), "columns"), guarded(rng.integers(1, 9, shape, np.int16))
    np.testing.assert_allclose(WEIGHTED(x, w, axis=axis), np.average(x, axis, np.broadcast_to(w, x.shape)))


def test_arrays_that_run_in_opposite_orders(rng):
    x, y = rng.integers(-9, 9, (2, 33, 2051), np.int32)
    same(Reduction(0, np.multiply, np.add)(held(x, "columns"), y, axis=0), (x * y).sum(0))


def test_an_infinity_that_is_computed_with_stays_a_float():
    def combine(a, b):
        top = np.maximum(a[0], b[0])
        return top, sum(total * np.exp(np.where(x == top, 0, x - top)) for x, total in (a, b))

    softmax_sum = Reduction((-np.inf, 0), lambda x: (x, 1.0), combine, lambda state, count: state[1])
    assert softmax_sum(np.array([1, 2, 3])) == pytest.approx(1 + math.exp(-1) + math.exp(-2))


def test_distances_between_all_pairs(rng):
    x, y = rng.integers(-9, 9, (2, 70, 33))
    distance = Reduction(0, lambda a, b: (a - b) ** 2, np.add)
    same(distance(x[:, None], y, axis=-1), ((x[:, None] - y) ** 2).sum(-1))


def test_ways_to_declare_read():
    x = np.array([1.0, -2.0, 3.0])
    assert Reduction(0, np.abs, np.add)(x) == Reduction(0, abs, np.add)(x) == 6
    assert Reduction(0, np.multiply, np.add)(x, x) == 14
    assert Reduction(0, lambda x, scale=2: x * scale, np.add)(x) == 4
    assert Reduction(0, lambda position, x: x * position, np.add)(x) == 4
    assert Reduction(0, lambda x, *, position: x * position, np.add)(x) == 4
    assert Reduction((0, 0), combine=pairs)(x, 1) == (2, 3)
    assert Reduction(0, lambda x: x > 0, np.add)(x) == 2


def test_several_outs():
    both = Reduction((0, 0), lambda x: (x, x * x), pairs)
    x, out = np.arange(6.0).reshape(3, 2), np.empty((2, 2))
    both(x, axis=0, out=(out[:, 0], out[:, 1]))
    same(out, [[6, 20], [9, 35]])
    with pytest.raises(ValueError, match="overlap"):
        both(x, axis=0, out=(out[0], out[0]))
    with pytest.raises(ValueError, match="tuple of 2"):
        both(x, axis=0, out=out[0])


@pytest.mark.parametrize("columns", [1, 3, 16])
def test_a_float32_state_is_added_as_a_tree(columns):
    found = Reduction(0, combine=np.add)(np.full((2_000_000, columns), 0.1, np.float32), axis=0)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, 2_000_000 * float(np.float32(0.1)), rtol=5e-7)


def test_another_constant_needs_no_new_kernel():
    x, kernels = np.arange(100.0), []
    for limit in 10, 20.5:
        assert Reduction(0, lambda x, limit=limit: x < limit, np.add)(x) == math.ceil(limit)
        kernels.append(len(compile._kernels))
    assert kernels[0] == kernels[1]


def test_a_users_operator_shares_the_built_in_kernel():
    for own, builtin in (
        (Reduction(np.float64(0), combine=np.add), reduce.sum),
        (
            Reduction(-np.inf, combine=np.maximum),
            reduce.max,
        ),
    ):
        assert own.stages(np.float32).monoid is builtin.stages(np.float32).monoid


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ((0, None, lambda a, b: a if a < b else b), TypeError, r"np\.where"),
        ((0, None, min), TypeError, r"np\.minimum"),
        ((0, lambda x: math.exp(x), np.add), TypeError, r"np\.exp"),
        ((0, math.exp, np.add), TypeError, r"np\.exp"),
        ((0, None, None), TypeError, "combine is None"),
        (("0", None, np.add), TypeError, "init is '0'"),
        (((0, (0, 0)), None, np.add), TypeError, "flat tuple"),
        (((0, 0), lambda x: x, pairs), TypeError, "read returns 1"),
        (((0, 0), None, lambda a, b: a + b), TypeError, "combine returns 4"),
        (((0, 0), None, lambda a, b: (a[2], b[0])), TypeError, "state of 2 parts"),
        ((0, lambda *x: x[0], np.add), TypeError, "one plain parameter"),
        ((0, None, np.add, lambda state: state), TypeError, "write could not be traced"),
        ((0, None, lambda total, x: total + x * x), ValueError, "associative"),
        ((0, None, lambda a, b: a), ValueError, "commutative"),
        ((1, None, np.add), ValueError, "init is"),
    ],
)
def test_wrong_operators(arguments, error, advice):
    with pytest.raises(error, match=advice):
        Reduction(*arguments)


def test_wrong_calls():
    with pytest.raises(TypeError, match="axis by keyword"):
        SPREAD(np.ones((2, 3)), 1)
    with pytest.raises(ValueError, match="must broadcast"):
        WEIGHTED(np.ones(2), np.ones(3))
    with pytest.raises(TypeError, match="bitwise_xor"):
        Reduction(0, combine=np.bitwise_xor)(np.ones(3))
    with pytest.raises(TypeError, match="these stages need"):
        SPREAD.stages("f4").read(np.ones(3))
    with pytest.raises(ValueError, match="must fit inside"):
        reduce.argmax.stages(float).read(np.ones(3), start=(2,), shape=(4,))


@pytest.mark.parametrize("reducer", [reduce.argmax, reduce.var, reduce.mean, MIXED], ids=repr)
def test_stages_give_what_one_call_gives(reducer, rng):
    x = rng.integers(-9, 9, (40, 16, 30)).astype(float)
    stages = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(reducer)).stages(x.dtype)))
    parts = [
        stages.read(x[i:j, :, k : k + 15], axis=(0, 2), start=(i, 0, k), shape=x.shape)
        for i, j in [(25, 40), (7, 7), (0, 25)]
        for k in (15, 0)
    ]
    states = stages.combine([np.concatenate(part) for part in zip(*parts)], axis=0)
    assert tuple(part.dtype for part in states) == stages.state_dtypes
    np.testing.assert_allclose(stages.write(states, 1200), reducer(x, axis=(0, 2), keepdims=True), atol=1e-12)


def test_positions_beyond_32_bits():
    stages = reduce.argmax.stages(float)
    states = stages.read([1.0, 5.0, 2.0], start=(1 << 40,), shape=(1 << 41,))
    same(stages.write(states, 3), [(1 << 40) + 1])


@pytest.mark.slow
def test_an_axis_beyond_32_bits():
    x = np.zeros((1 << 32) + 100, np.int8)
    x[-3] = 1
    assert reduce.argmax(x) == len(x) - 3
