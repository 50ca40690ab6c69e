"""Every public function against its NumPy definition, on random sizes, values, types, layouts and processors.

Operands, and the arrays that the library makes, lie against an unmapped page and start out full of rubbish.
For a long run, name the seeds: `ODDMUL_FUZZ_SEEDS=100:2000 pytest tests/test_fuzz.py`.
"""

import importlib.util
import itertools
import math
import os
import pickle
import warnings
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from holding import CONVENTIONS, counts, families, guarded, packed, same

import oddmul as om
from oddmul.cpu import compile, target, threads
from oddmul.semiring import LOG, MAX_MIN, MAX_PLUS, MAX_TIMES, MIN_MAX, MIN_PLUS, Semiring

SEEDS = range(*map(int, os.environ.get("ODDMUL_FUZZ_SEEDS", "0:1").split(":")))
ROUNDS = 6  # of each seed, in one style, so that they share their kernels
WORKSPACE = 12 << 20  # as the docs say
REALS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f4", "f8", "f8"]
HAS_TORCH = importlib.util.find_spec("torch") is not None


class Draw:
    """What takes a new kernel comes from `style`, which is the same in each round. The rest comes from `rng`."""

    def __init__(self, seed, turn):
        self.style, self.rng = np.random.default_rng(seed), np.random.default_rng([*seed, turn + 1])

    def choice(self, options):
        return list(options)[int(self.style.random() * len(options))]

    def any_of(self, options):
        return options[self.rng.integers(len(options))]

    def size(self, largest, least=0):
        """Often tiny, or next to a power of two."""
        near = 2 ** int(self.rng.integers(largest.bit_length() or 1)) + int(self.rng.integers(-1, 2))
        sizes = [int(self.rng.integers(5)), near, near, *self.rng.integers(largest + 1, size=2).tolist()]
        return min(max(self.any_of(sizes), least), max(largest, least))

    def sizes(self, count, largest, volume, least=0):
        found = []
        for _ in range(count):
            found.append(self.size(max(1, min(largest, volume // math.prod(x or 1 for x in found))), least))
        return self.rng.permutation(np.array(found, int)).tolist()

    def ones(self, *shape):
        ones = self.rng.random(shape, np.float32) < self.any_of([0.5, 0.5, 0.1, 0.01, 0.001, 0.95, 0, 1])
        return ones[self.rng.integers(len(ones), size=len(ones))] if ones.size and self.rng.random() < 0.3 else ones

    def whole(self, shape, dtype, special=()):
        """Small whole numbers, so that there are ties and sums are exact, with a few special ones."""
        dtype = np.dtype(dtype)
        x = self.rng.integers(*{"b": (0, 2), "u": (0, 9)}.get(dtype.kind, (-4, 5)), shape).astype(dtype)
        for value in special:
            if x.size and self.rng.random() < 0.3:
                x.flat[self.rng.integers(x.size, size=self.any_of([1, 3, x.size // 3]))] = value
        return x

    def held(self, x, tensors=True):
        """An equal array or tensor, somewhere else in memory."""
        how = self.choice(["rows"] * 3 + ["columns"] * 2 + ["padded", "strided", "reversed", "unaligned", "swapped"])
        tensor, at_start = self.style.random() < 0.15 and tensors and HAS_TORCH, self.rng.random() < 0.3
        if how == "columns":
            x = guarded(x.T, at_start).T
        elif how == "padded" and x.ndim:
            x = guarded(np.concatenate([x[..., :3], x], -1), at_start)[..., min(3, x.shape[-1]) :]
        elif how == "strided" and x.ndim:
            x = guarded(np.repeat(x, 2, -1), at_start)[..., int(not at_start) :: 2]
        elif how == "reversed" and x.ndim:
            return np.flip(guarded(np.flip(x), at_start))
        elif how == "unaligned":
            return guarded(np.frombuffer(b"\xff" + x.tobytes(), np.uint8), True)[1:].view(x.dtype).reshape(x.shape)
        elif how == "swapped":
            return guarded(x.astype(x.dtype.newbyteorder()), at_start)
        else:
            x = guarded(x, at_start)
        return importlib.import_module("torch").from_numpy(x) if tensor else x

    def bits(self, ones, signs=False):
        how, convention = self.choice(["packed", "packed", "values", "sparse"]), self.choice(CONVENTIONS)
        dtype = self.choice(["i1", "i4", "i8", "f2", "f4", "f8"] if signs else REALS)
        values = self.held((2 * ones - 1 if signs else ones).astype(dtype))
        if how == "packed":
            return packed(ones, convention) if ones.ndim == 2 else packed(ones[None], convention)[0]
        return scipy.sparse.csr_array(ones) if how == "sparse" and ones.ndim == 2 and not signs else values

    def out(self, shape, dtype):
        out = self.held(self.whole(shape, dtype))
        return self.choice([None, out])


def called(function, *arguments, **options):
    """Call it while NumPy's new arrays are guarded, and while those that it leaves empty hold rubbish."""

    def maker(original, filler):
        def make(*arguments, **options):
            made = original(*arguments, **options)
            if not (made.flags.c_contiguous and made.nbytes) or made.dtype.hasobject:
                return made
            made.reshape(-1).view(np.uint8).fill(filler)
            return guarded(made)

        return make

    with mock.patch.multiple(np, empty=maker(np.empty, 0xA5), zeros=maker(np.zeros, 0)):
        return function(*arguments, **options)


def operands(draw, largest=1500, volume=30_000_000):
    m, n, k = draw.sizes(3, largest, volume)
    return draw.ones(*draw.choice([(m, k)] * 5 + [(k,)])), draw.ones(*draw.choice([(k, n)] * 5 + [(k,)]))


def scores(x, y, metric):
    both, either = counts(x, y.T), x.shape[-1] - counts(~x, ~y.T)
    return either - both if metric == "hamming" else both / np.maximum(either, 1)


def bit_matrices(draw):
    a = draw.ones(*draw.sizes(2, 3000, 300_000))
    b, (m, n) = draw.ones(*a.shape), a.shape
    x, y, order = called(om.BitMatrix, draw.bits(a)), draw.bits(b), draw.choice(["big", "little"])
    x = draw.choice([x, packed(a, draw.choice(CONVENTIONS))])
    same(called(x.to_dense), a)
    same(called(x.T.to_packed, bitorder=order), np.packbits(a.T, 1, order))
    same(called(lambda: ~(x & y) ^ (x | y)), ~(a & b) ^ (a | b))
    assert (x.count(), x == y, pickle.loads(pickle.dumps(x)) == x) == (a.sum(), np.array_equal(a, b), True)
    same(called(om.vstack, [x, y]), np.vstack([a, b]))
    same(called(om.hstack, [x, y]), np.hstack([a, b]))
    rows, columns = (slice(draw.size(size), -draw.size(size) or None, draw.any_of([1, 1, 3, -1])) for size in a.shape)
    for key in (rows, columns), (draw.rng.permutation(m)[:70], columns), (rows, draw.ones(n)):
        same(called(x.__getitem__, key), a[key])
    numbers = draw.whole(a.shape, draw.choice(["i1", "i8", "f2", "f4", "f8"]), [-0.0])
    same(called(om.BitMatrix.from_signs, draw.held(numbers)), numbers >= 0)


def counting_products(draw):
    (a, b), metric = operands(draw, 3000), draw.choice(["signs", "hamming", "tanimoto"])
    dtype = draw.choice(["f4", "f8"] if metric == "tanimoto" else ["i2", "i4", "i4", "i8", "f4", "f8"])
    if metric == "signs":
        expected, given = counts(2 * a - 1, 2 * b - 1), (draw.bits(a, True), draw.bits(b, True))
    else:
        expected, given = scores(a, b.T, metric), (draw.bits(a), draw.bits(b.T))
    out = draw.out(np.shape(expected), dtype)
    found = called(getattr(om.binary, metric, om.binary.matmul), *given, out=out, dtype=dtype if out is None else None)
    np.testing.assert_array_equal(np.asarray(found), expected.astype(dtype))


def searches(draw):
    (queries, database), metric = operands(draw, 5000, 20_000_000), draw.choice(["hamming", "tanimoto"])
    queries, database = np.atleast_2d(queries)[:300], np.atleast_2d(database.T)
    table, k, x, y = (
        scores(queries, database, metric),
        draw.size(len(database)),
        *map(draw.bits, (queries, database)),
    )
    order = np.argsort(table if metric == "hamming" else -table, stable=True)[:, :k]
    found, indices = called(om.binary.nearest, x, y, order.shape[1], metric)
    same(indices, order)
    same(found, np.take_along_axis(table, order, 1))
    limit = draw.any_of(table.ravel()) if table.size else 0
    among_queries = None, scores(queries, queries, metric), ~np.tri(len(queries), dtype=bool)
    for other, pairs, wanted in (y, table, True), among_queries:
        close = wanted & (pairs <= limit if metric == "hamming" else pairs >= limit)
        found = called(
            om.binary.within, x, other, **{"max_distance" if metric == "hamming" else "min_similarity": limit}
        )
        for part, expected in zip(found, (*np.nonzero(close), pairs[close]), strict=True):
            same(part, expected)


def binary_convolutions(draw):
    groups, (batch, channels, filters) = draw.any_of([1, 1, 2, 5]), draw.sizes(3, 300, 3000)
    taps, stride, dilation, padding = (draw.rng.integers(low, 4, 2) for low in (1, 1, 1, 0))
    size = np.maximum(1, dilation * (taps - 1) - 2 * padding + draw.sizes(2, 40, 150, 1))
    x, w = (
        2 * draw.ones(*shape) - 1 for shape in ((batch, groups * channels, *size), (groups * filters, channels, *taps))
    )
    spread = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(spread, dilation * (taps - 1) + 1, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups))
    expected = np.concatenate([np.tensordot(1.0 * p, q, ((1, 4, 5), (1, 2, 3))) for p, q in parts], 3).transpose(
        0, 3, 1, 2
    )
    given = (draw.held(each.astype(draw.choice(["i1", "i8", "f2", "f4"]))) for each in (x, w))
    settings = (each.tolist() for each in (stride, padding, dilation))
    same(called(om.binary.conv2d, *given, *settings, groups, out=draw.out(expected.shape, "i4")), expected)


def bit_products(draw):
    (a, b), method = operands(draw, 3000, 300_000_000), draw.choice(["auto", "four_russians", "rows", "gf2", "gf2"])
    expected, convention = counts(a, b) % 2 if method == "gf2" else counts(a, b) > 0, draw.choice(CONVENTIONS)
    out = draw.choice([None, packed(draw.ones(*expected.shape), convention) if np.ndim(expected) == 2 else None])
    product, options = (om.gf2.matmul, {}) if method == "gf2" else (om.boolean.matmul, {"method": method})
    same(called(product, draw.bits(a), draw.bits(b), out=out, **options), expected)


def row_reduced(a):
    rows, pivots = a.copy(), []
    for column in range(a.shape[1]):
        ones, top = np.flatnonzero(rows[:, column]), len(pivots)
        if len(below := ones[ones >= top]):
            rows[ones[ones != below[0]]] ^= rows[below[0]]
            rows[[top, below[0]]] = rows[[below[0], top]]
            pivots.append(column)
    return rows, pivots


def eliminations(draw):
    m, n = draw.any_of([draw.sizes(2, 2500, 250_000), [draw.size(400)] * 2])
    a = draw.ones(m, n) ^ (np.eye(m, n, dtype=bool) & draw.any_of([False, True]))
    (reduced, pivots), x, b = row_reduced(a), draw.bits(a), draw.ones(m, draw.size(70))
    for part, expected in zip(called(om.gf2.rref, x), (reduced, pivots), strict=True):
        same(part, expected)
    assert called(om.gf2.rank, x) == len(pivots)
    basis = np.asarray(called(om.gf2.nullspace, x))
    same(np.delete(basis, pivots, 1), np.eye(n - len(pivots)))
    assert not (counts(a, basis.T) % 2).any()
    sides = counts(a, draw.ones(n, b.shape[1])) % 2 == 1
    same(counts(a, called(om.gf2.solve, x, draw.bits(sides))) % 2, sides)
    if len(row_reduced(np.hstack([a, b]))[1]) > len(pivots):
        with pytest.raises(np.linalg.LinAlgError):
            om.gf2.solve(x, b)
    if m == n == len(pivots):
        same(counts(a, called(om.gf2.inv, x)) % 2, np.eye(n))


def closures(draw):
    n, reflexive = draw.size(200), draw.any_of([False, True])
    edges = draw.rng.random((n, n)) < draw.any_of([0.5, 1.2, 3, 50]) / max(n, 1)
    edges &= draw.any_of([True, ~np.tri(n, dtype=bool)])
    over, dtype = draw.choice([MIN_PLUS, MIN_PLUS, MAX_MIN, MIN_MAX]), draw.choice(["f4", "f8", "i4", "i8"])
    weights = draw.rng.integers(1, 9, (n, n)) * edges
    direct = np.where(edges, weights, over.zero)
    reach, best = edges.copy(), np.where(np.eye(n), over.one, direct)
    for k in range(n):
        reach |= reach[:, [k]] & reach[k]
        best = over.add(best, over.multiply(best[:, [k]], best[k]))
    same(called(om.boolean.closure, draw.bits(edges), reflexive), reach | (np.eye(n, dtype=bool) & reflexive))
    given = draw.choice([draw.held(weights.astype(dtype)), scipy.sparse.csr_array(weights.astype(dtype))])
    paths, before = map(np.asarray, called(om.semiring.closure, given, over, 0, True))
    same(paths, saturated(best, dtype))
    same(before >= 0, reach & ~np.eye(n, dtype=bool))
    i, j = np.nonzero(before >= 0)
    same(over.multiply(best[i, before[i, j]], direct[before[i, j], j]), best[i, j])


def saturated(x, dtype):
    """Floats as `dtype`, in which the ends of an integer's range stand for the infinities."""
    if np.dtype(dtype).kind == "f":
        return x.astype(dtype)
    ends = np.iinfo(dtype)
    return np.select([x == np.inf, x == -np.inf], np.array([ends.max, ends.min], dtype), x.astype(dtype))


MANHATTAN = Semiring(np.add, lambda a, b: abs(a - 2 * b), 0)
GAPS = Semiring(np.maximum, lambda a, b: np.where(a > b, a - b, b), -np.inf)


def semiring_products(draw):
    over = draw.choice([MIN_PLUS, MIN_PLUS, MAX_PLUS, MAX_MIN, MIN_MAX, MAX_TIMES, LOG, MANHATTAN, GAPS])
    dtype, witness = draw.choice(["f4", "f4", "f8", "i4", "i8"]), draw.choice([False, over not in (LOG, MANHATTAN)])
    first, second = draw.choice([((), ())] * 4 + [(None, ()), ((), None), ((3,), ()), ((2, 1), (3,)), (None, (2,))])
    m, n, k = draw.sizes(3, 1500, 2_000_000 if first == second else 300_000)
    shapes = (k,) if first is None else (*first, m, k), (k,) if second is None else (*second, k, n)
    special = [np.nan, np.inf, -np.inf] if "f" in dtype else [over.zero] * (over in (MIN_PLUS, MAX_PLUS, MAX_MIN))
    a, b = (draw.whole(shape, float, special if draw.rng.random() < 0.5 else ()) for shape in shapes)
    a, b = (a * 60, b * 60) if over is LOG and draw.rng.random() < 0.3 else (a, b)
    terms = over.multiply(np.atleast_2d(a)[..., None], (b[:, None] if b.ndim == 1 else b)[..., None, :, :])
    shape, result = np.matmul(a, b).shape, "f8" if over is LOG and "i" in dtype else dtype
    expected = over.add.reduce(terms, -2, initial=None if k else over.zero).reshape(shape)
    given, out = (draw.held(saturated(x, dtype)) for x in (a, b)), draw.out(shape, result)
    found = called(om.semiring.matmul, *given, over, return_witness=witness, out=out)
    values = np.asarray(found[0] if witness else found)
    assert (values.shape, values.dtype.newbyteorder("=")) == (shape, result)
    tolerance = 100 * np.finfo(result).eps if over is LOG else 0
    np.testing.assert_allclose(values, saturated(expected, result), tolerance, tolerance)
    if witness and k:
        winners = (np.argmin if over.add is np.minimum else np.argmax)(terms, -2).reshape(shape)
        same(found[1], np.where(expected == over.zero, -1, winners))


REDUCTIONS = {
    **{name: getattr(np, name, None) for name in om.reduce.__all__ if name.islower()},
    "sum_of_squares": lambda x, **options: np.sum(np.square(x.astype(np.sum(x.ravel()[:0]).dtype)), **options),
    "logsumexp": lambda x, **options: np.logaddexp.reduce(x if x.dtype.kind == "f" else x * 1.0, **options),
}
WEIGHTED_RANGE = om.reduce.Reduction(
    init=(np.inf, -np.inf, 0.0),
    read=lambda x, w, position: (x, x, x * w + position % 3),
    combine=lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1]), a[2] + b[2]),
    write=lambda state, count: (state[1] - state[0], state[2] + count),
)


def axes_of(draw, least):
    rank = draw.choice([1, 2, 2, 3, 3, 4, 5])
    some = tuple(axis for axis in range(rank) if draw.style.random() < 0.5)
    return draw.sizes(rank, 100_000, 300_000, least), draw.choice([None, some, *range(-rank, rank)])


def reductions(draw):
    name, dtype, keepdims = draw.choice(REDUCTIONS), draw.choice(REALS), draw.choice([False, True])
    shape, axis = axes_of(draw, int("min" in name or "max" in name))
    axis = (axis or [0])[0] if name.startswith("arg") and isinstance(axis, tuple) else axis
    exact = dtype[0] in "iu" and name.endswith(("min", "max", "sum", "prod", "squares"))
    extremes = [np.iinfo(dtype).max, np.iinfo(dtype).min] if exact else []
    x = draw.whole(shape, dtype, [np.nan, np.inf, -np.inf] if "f" in dtype else extremes)
    x = np.where(np.isfinite(x), np.sign(x), x) if name == "prod" and "f" in dtype else x  # NumPy's would overflow
    options = {"axis": axis, "keepdims": keepdims} | (
        {"ddof": draw.choice([0, 1])} if name[-3:] in ("var", "std") else {}
    )
    result = np.asarray(REDUCTIONS[name](x, **options)).dtype
    expected = np.asarray(REDUCTIONS[name](x.astype(float) if "f" in dtype else x, **options)).astype(result)
    found = np.asarray(called(getattr(om.reduce, name), draw.held(x), **options, out=draw.out(expected.shape, result)))
    assert (found.shape, found.dtype.newbyteorder("=")) == (expected.shape, result)
    if result.kind == "f":
        tolerance = max(8 * np.finfo(result).eps, 1e-10)
        np.testing.assert_allclose(found, expected, tolerance, tolerance)
    else:
        np.testing.assert_array_equal(found, expected)


def own_reductions(draw):
    shape, axis = axes_of(draw, 1)
    x = draw.whole(shape, draw.choice(["i2", "i8", "f4", "f8"]))
    w = draw.whole([draw.choice([size, 1]) for size in shape], "f8")
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    count = math.prod(shape[i] for i in axes)
    spread, total = called(WEIGHTED_RANGE, draw.held(x), draw.held(w), axis=axis)
    same(spread, np.ptp(x, axis))
    same(total, (x * w).sum(axis) + (np.arange(count) % 3).sum() + count)


def rulebooks(draw):
    kind, axes = draw.choice(["submanifold", "strided", "transposed"]), draw.choice([1, 2, 3, 3, 4])
    grid, shift = draw.sizes(axes, 200, 3000, 1), draw.any_of([0, 0, -7, 2**29])
    sites = draw.rng.integers(0, [2, *grid], (draw.size(1200 // axes), axes + 1)) + shift * (np.arange(axes + 1) > 0)
    kernel, stride, dilation, padding = (draw.rng.integers(low, 4, axes) for low in (1, 1, 1, 0))
    given = draw.held(sites.astype(draw.choice(["i4", "i8"])))
    if kind == "submanifold":
        rulebook, outputs = called(om.sparse.Rulebook.submanifold, given, kernel, dilation), sites
        stride, padding = 1, (kernel - 1) * dilation // 2
    else:
        shape = None if shift else draw.any_of([None, grid])
        rulebook = called(getattr(om.sparse.Rulebook, kind), given, kernel, stride, padding, dilation, shape=shape)
        outputs = np.asarray(rulebook.sites)
    rows, reached = defaultdict(list), set()
    for row, site in enumerate(outputs.tolist()):
        rows[*site].append(row)
    for tap, pairs in zip(itertools.product(*map(range, kernel)), rulebook.pairs(), strict=True):
        step = padding - tap * dilation
        to, rest = (sites[:, 1:] * stride - step, 0) if kind == "transposed" else divmod(sites[:, 1:] + step, stride)
        valid = ((rest == 0) & ((to >= 0) & (to < rulebook.shape) if rulebook.shape else to == to)).all(1)
        targets = dict(zip(np.flatnonzero(valid).tolist(), map(tuple, np.c_[sites[:, 0], to][valid].tolist())))
        own = kind == "submanifold" and not step.any()
        expected = [[i, j] for i, site in targets.items() for j in ([i] if own else rows[site])]
        assert sorted(pairs.tolist()) == expected
        reached.update(targets.values())
    assert kind == "submanifold" or len(outputs) == len(reached) == len(reached & set(map(tuple, outputs.tolist())))


def sparse_layers(draw):
    dtype, how, groups = (
        draw.choice(["f2", "f4", "f4", "f8"]),
        draw.choice(["max", "mean", "sum"]),
        draw.choice([1, 1, 3]),
    )
    inputs, outputs = draw.choice([(1, 1), *[draw.style.integers(1, 90, 2).tolist()] * 4])
    sources, targets = draw.size(1500, 1), draw.size(1500, 1)
    pairs = [draw.rng.integers(0, (sources, targets), (draw.size(900), 2)) for _ in range(draw.size(9, 1))]
    rulebook = called(om.sparse.Rulebook.from_pairs, pairs, sources, targets)
    shapes = (sources, groups * inputs), (len(pairs), inputs, groups * outputs), (targets, groups * outputs)
    x, w, g, bias = (draw.whole(shape, float) for shape in (*shapes, groups * outputs))
    y, dx, dw = np.tile(bias, (targets, 1)), 0 * x, 0 * w
    for (offset, (i, j)), group in itertools.product(enumerate(each.T for each in pairs), range(groups)):
        p, q = (slice(group * size, (group + 1) * size) for size in (inputs, outputs))
        np.add.at(y[:, q], j, x[i, p] @ w[offset, :, q])
        np.add.at(dx[:, p], i, g[j, q] @ w[offset, :, q].T)
        dw[offset, :, q] = x[i, p].T @ g[j, q]
    features, weights, gradient, shift = (draw.held(each.astype(dtype)) for each in (x, w, g, bias))
    same(called(om.sparse.conv, features, weights, rulebook, shift, groups=groups), y.astype(dtype))
    found = called(om.sparse.conv_backward, features, weights, rulebook, gradient, groups=groups)
    for part, expected in zip(found, (dx.astype(dtype), dw, g.sum(0)), strict=True):
        same(part, expected)

    i, j = np.concatenate(pairs).T
    members, g = np.bincount(j, minlength=targets)[:, None], draw.whole((targets, x.shape[1]), float)
    y, dx = np.full(g.shape, -np.inf if how == "max" else 0.0), 0 * x
    (np.maximum if how == "max" else np.add).at(y, j, x[i])
    np.add.at(dx, i, g[j] * {"max": x[i] == y[j], "mean": 1 / members[j], "sum": 1}[how])
    tolerance = max(np.finfo(dtype).eps, 1e-4)
    pooled = np.asarray(called(om.sparse.pool, features, rulebook, how))
    np.testing.assert_allclose(pooled, np.where(members, y / members if how == "mean" else y, 0), tolerance)
    found = np.asarray(called(om.sparse.pool_backward, features, rulebook, draw.held(g.astype(dtype)), how))
    np.testing.assert_allclose(found, dx, tolerance, 10 * tolerance)


def voxels(draw):
    count, axes, dtype = draw.size(3000), draw.choice([1, 2, 3, 3, 4]), draw.choice(["f2", "f4", "f8"])
    points = draw.whole((count, axes), dtype, [np.nan, np.inf]) + draw.whole((count, axes), dtype) / 8
    size, batch, bounds = 2.0 ** draw.rng.integers(-3, 3, axes), draw.whole(count, "u1"), draw.any_of([None, (-3, 2)])
    features, (low, high), members = draw.whole((count, draw.choice([1, 5, 40])), "f4"), bounds or (0, np.inf), {}
    for row in np.flatnonzero(((points >= low if bounds else points > -np.inf) & (points < high)).all(1)):
        members.setdefault((batch[row], *np.floor((points[row] - low) / size)), []).append(row)
    found = called(om.sparse.voxelize, draw.held(points), size, draw.held(features), batch=batch, bounds=bounds)
    assert list(map(tuple, found.sites.tolist())) == list(members)
    places = {row: place for place, rows in enumerate(members.values()) for row in rows}
    same(found.rows, [places.get(row, -1) for row in range(count)])
    same(found.counts, list(map(len, members.values())))
    means = np.reshape([features[rows].mean(0) for rows in members.values()], (-1, features.shape[1]))
    np.testing.assert_allclose(np.asarray(found.features), means, 1e-5)


TRIALS = [
    bit_matrices,
    counting_products,
    searches,
    binary_convolutions,
    bit_products,
    eliminations,
    closures,
    semiring_products,
    reductions,
    own_reductions,
    rulebooks,
    sparse_layers,
    voxels,
]


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("seed", SEEDS)
def test_against_the_definition(trial, seed, monkeypatch):
    entropy = [seed, *trial.__name__.encode()]
    machine = target.on_this_machine(Draw([*entropy, 1], 0).choice(families()))
    monkeypatch.setattr(target, "current", lambda: machine)
    for turn in range(ROUNDS):
        draw = Draw(entropy, turn)
        om.set_num_threads(draw.any_of([1, 2, 3, 7]))
        monkeypatch.setattr(threads, "SHARE_FROM", draw.any_of([1e-6, 5e-6, 1e-4]))
        monkeypatch.setattr(threads, "_here", type(threads._here)())  # whose workspace is then no larger than needed
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            trial(draw)
    assert max((code.scratch_bytes for code in compile._kernels.values()), default=0) <= WORKSPACE
