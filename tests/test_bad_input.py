"""Whatever stands in place of any one argument, a call gives a result or says what is wrong."""

import numpy as np
import pytest
import scipy.sparse

import oddmul as om
from oddmul.semiring import MIN_PLUS
from oddmul.sparse import Rulebook

ONES, SITES = np.ones((4, 4)), np.eye(4, dtype=int)
RULES, WEIGHTS, IMAGES = Rulebook.from_pairs([[[0, 1]]], 4, 4), np.ones((1, 4, 4)), np.ones((4, 4, 4, 4))
PAIR, ANY_AXIS = {"a": ONES, "b": ONES, "out": None}, {"x": ONES, "axis": 0, "keepdims": False, "out": None}
GEOMETRY = {"sites": SITES, "kernel_size": 2, "stride": 1, "padding": 0, "dilation": 1, "shape": None}
LAYER = {"features": ONES, "rulebook": RULES}
CALLS = {
    om.BitMatrix: {"values": ONES},
    om.BitMatrix.from_signs: {"x": ONES},
    om.BitMatrix.from_packed: {"data": SITES, "bitorder": "big", "nbits": None, "offset": None},
    om.vstack: {"matrices": [ONES]},
    om.hstack: {"matrices": [ONES]},
    om.binary.matmul: {**PAIR, "dtype": None},
    om.binary.tanimoto: {"x": ONES, "y": ONES, "out": None},
    om.binary.nearest: {"queries": ONES, "database": ONES, "k": 1, "metric": "hamming"},
    om.binary.within: {"queries": ONES, "database": None, "max_distance": 1},
    om.binary.conv2d: {"x": IMAGES, "weights": IMAGES, "stride": 1, "padding": 1, "dilation": 1, "groups": 1},
    om.boolean.matmul: {**PAIR, "method": "auto"},
    om.boolean.closure: {"a": ONES, "reflexive": False},
    om.gf2.rref: {"a": ONES},
    om.gf2.nullspace: {"a": ONES},
    om.gf2.inv: {"a": SITES},
    om.gf2.solve: {"a": SITES, "b": ONES},
    om.semiring.Semiring: {"add": np.minimum, "multiply": np.add, "zero": np.inf, "one": 0},
    om.semiring.matmul: {**PAIR, "over": MIN_PLUS},
    om.semiring.closure: {"a": ONES, "over": MIN_PLUS, "no_edge": 0},
    om.reduce.argmax: ANY_AXIS,
    om.reduce.var: {**ANY_AXIS, "dtype": None, "ddof": 0},
    om.reduce.Reduction: {"init": 0, "read": np.square, "combine": np.add, "write": None},
    Rulebook.submanifold: {"sites": SITES, "kernel_size": 3, "dilation": 1},
    Rulebook.strided: GEOMETRY,
    Rulebook.transposed: {**GEOMETRY, "shape": 4, "output_padding": 0},
    Rulebook.from_pairs: {"pairs": [[[0, 1]]], "inputs": 4, "outputs": 4},
    om.sparse.conv: {**LAYER, "weights": WEIGHTS, "bias": None, "groups": 1},
    om.sparse.conv_backward: {**LAYER, "weights": WEIGHTS, "gradient": ONES},
    om.sparse.pool_backward: {**LAYER, "gradient": ONES, "how": "max"},
    om.sparse.voxelize: {"points": ONES, "size": 1, "features": None, "batch": None, "bounds": None},
    om.tiling.plan: {"m": 9, "n": 9, "k": 9, "max_m": 4, "max_bytes": 99, "itemsize": 4, "align_k": 1},
}
NUMBERS = [0, -1, 2**58, 2**63 - 1, -(2**63), 2**64, 10**400, 0.5, np.nan, np.inf, 1j, True, np.uint64(2**64 - 1)]
OBJECTS = [None, "", "a", b"ab", [], [[]], [[1], [1, 1]], (2**62, 2**62), {}, object(), np.sin, iter([]), RULES]
ARRAYS = [
    *(np.ones(shape) for shape in [(), 4, 0, (0, 4), (4, 0), (0, 0), (4, 5), (4, 4, 0), (1,) * 30 + (4, 4)]),
    *(np.ones((4, 4), dtype) for dtype in [complex, object, "U1", "m8[s]", "V8", "i4,i4", np.longdouble]),
    *(np.full((4, 4), x) for x in [np.nan, -np.inf, 2**63 - 1, -(2**63)]),
    np.full((4, 4), 7, np.uint8).view(bool),
    np.broadcast_to(1.0, (4, 4)),
    np.ma.masked_array(ONES, SITES),
    scipy.sparse.csr_array(ONES),
    scipy.sparse.coo_array(ONES[0]),
    om.BitMatrix(ONES),
    om.BitMatrix(1),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", CALLS, ids=lambda function: getattr(function, "__qualname__", repr(function)))
def test_nothing_crashes(function):
    good, surprises = CALLS[function], []
    function(**good)
    for name in good:
        for odd in NUMBERS + OBJECTS + ARRAYS:
            try:
                function(**{**good, name: odd.copy() if name == "out" and hasattr(odd, "copy") else odd})
            except (ValueError, TypeError, MemoryError, OverflowError, np.linalg.LinAlgError):
                pass
            except Exception as error:
                surprises.append(f"{name}={odd!r:.40}: {error!r:.80}")
    assert not surprises


def test_a_window_whose_positions_would_overflow_is_refused():
    with pytest.raises(ValueError, match="stride is"):
        om.binary.conv2d(IMAGES, IMAGES, stride=2**63 - 1, padding=2**63 - 1)
