"""A call of each kind, at any scale, for tests of the conditions that calls run under."""

from functools import partial

import numpy as np
import scipy.sparse

import oddmul as om
from oddmul.semiring import MIN_PLUS
from oddmul.sparse import Rulebook


def random(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def bits(rows, columns):
    words = np.random.default_rng(0).integers(0, 256, (rows, -(-columns // 8)), np.uint8)
    return om.BitMatrix.from_packed(words, bitorder="little", nbits=columns)


def sites(count):
    return (random(count, 4) * [1, *[2 * count ** (1 / 3)] * 3]).astype(np.int32)


def repeated(x, count):
    return np.broadcast_to(x, (count, *x.shape))


def signs(*shape):
    return np.where(random(*shape) < 0.5, np.int8(-1), np.int8(1))


def acyclic(n):
    ends = np.sort(np.random.default_rng(0).integers(n, size=(2, 40 * n)), 0)
    return om.BitMatrix(scipy.sparse.coo_array((np.ones(40 * n, bool), ends), (n, n)))


def layer(function, n, *gradient):
    channels = 16 if n < 1000 else 256
    x = random(n, channels)
    return partial(function, x, random(27, channels, channels), Rulebook.submanifold(sites(n)), *[x] * len(gradient))


SPREAD = om.reduce.Reduction(
    init=(np.inf, -np.inf),
    read=lambda x: (x, x),
    combine=lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])),
    write=lambda state, count: state[1] - state[0],
)

CALLS = {
    "BitMatrix": lambda n: partial(om.BitMatrix.from_signs, repeated(signs(n), n)),
    "binary.hamming": lambda n: partial(om.binary.hamming, bits(n, 8 * n), bits(n, 8 * n)),
    "binary.nearest": lambda n: partial(om.binary.nearest, bits(n, 256), bits(n, 256), 3),
    "binary.within": lambda n: partial(om.binary.within, bits(n, 256), max_distance=100 if n < 1000 else 0),
    "binary.conv2d": lambda n: partial(om.binary.conv2d, repeated(signs(n, 4, 4), n), signs(n, n, 2, 2)),
    "boolean.matmul": lambda n: partial(om.boolean.matmul, acyclic(n), acyclic(n), method="four_russians"),
    "boolean.closure": lambda n: partial(om.boolean.closure, acyclic(n)),
    "gf2.matmul": lambda n: partial(om.gf2.matmul, bits(n, n), bits(n, n)),
    "gf2.rref": lambda n: partial(om.gf2.rref, bits(n, n)),
    "semiring.matmul": lambda n: partial(om.semiring.matmul, random(n, n), random(n, n), MIN_PLUS),
    "semiring.closure": lambda n: partial(om.semiring.closure, random(n, n) + 1, MIN_PLUS, None, True),
    "reduce.var": lambda n: partial(om.reduce.var, repeated(random(n, n), n), (0, 2)),
    "reduce.Reduction": lambda n: partial(SPREAD, repeated(random(n, n), n), axis=(0, 1)),
    "sparse.Rulebook": lambda n: partial(Rulebook.strided, sites(n), 3, 2),
    "sparse.conv": lambda n: layer(om.sparse.conv, n),
    "sparse.conv_backward": lambda n: layer(om.sparse.conv_backward, n, "gradient"),
    "sparse.pool": lambda n: partial(om.sparse.pool, random(n, 40), Rulebook.submanifold(sites(n))),
    "sparse.voxelize": lambda n: partial(om.sparse.voxelize, random(n, 3), 0.1),
}


def outcome(name, n=130):
    """The exact bytes of its results."""
    results = CALLS[name](n)()
    results = results.pairs() if isinstance(results, Rulebook) else results
    return [np.asarray(part).tobytes() for part in (results if isinstance(results, tuple | list) else [results])]
