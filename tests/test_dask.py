"""The graphs, on Dask's local schedulers."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.callbacks import Callback
from holding import counts, same

import oddmul as om
import oddmul.dask
from oddmul import reduce
from oddmul.arrays import BFLOAT16
from oddmul.cpu import threads
from oddmul.semiring import LOG, MAX_MIN, MIN_PLUS, Semiring


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(rng, array):
    """In up to three chunks along each axis, of any size, 0 included."""
    edges = (np.sort(rng.integers(0, size + 1, rng.integers(3) if size > 1 else 0)) for size in array.shape)
    return da.from_array(array, tuple(tuple(np.diff([0, *at, size]).tolist()) for at, size in zip(edges, array.shape)))


def computed(lazy):
    """Its value, once each block is seen to be as the array declares it."""
    assert isinstance(lazy, da.Array)
    held = lazy.persist()
    for place in np.ndindex(lazy.numblocks):
        block = held.dask[held.name, *place]
        assert (block.shape, block.dtype) == (tuple(map(tuple.__getitem__, lazy.chunks, place)), lazy.dtype)
    return held.compute(optimize_graph=False)


def words(rng, ones):
    """Big-endian bits in 32-bit words, with ones in the padding and a word to spare."""
    padded = np.pad(ones, [(0, 0)] * (ones.ndim - 1) + [(0, 32 + -ones.shape[-1] % 32)], constant_values=1)
    data = np.ascontiguousarray(np.packbits(padded, -1)).view(">u4").astype(np.uint32)
    return oddmul.dask.from_packed(chunked(rng, data), bitorder="big", nbits=ones.shape[-1])


def held(rng, ones, signs=False):
    """The same bits, in one of the ways that a user may have them."""
    values = 2 * ones.astype(np.int8) - 1 if signs else ones
    shifted = (np.packbits(ones, -1, bitorder="little") ^ 128).view(np.int8)
    ways = [
        lambda: chunked(rng, values),
        lambda: chunked(rng, values.T).T,
        lambda: values,
        lambda: om.BitMatrix(ones.T.copy()).T,
        lambda: words(rng, ones),
        lambda: words(rng, ones.T).T,
        lambda: oddmul.dask.from_packed(chunked(rng, shifted), bitorder="little", nbits=ones.shape[-1], offset=128),
    ]
    return ways[rng.integers(len(ways))]()


@pytest.mark.parametrize("over", ["binary", "boolean", "gf2"])
def test_bit_products(rng, over):
    for trial in range(25):
        m, n, k = rng.integers(1, 100, 3) if trial < 22 else np.roll([0, 9, 9], trial)
        a, b = rng.random((m, k) if trial % 5 else k) < 0.15, rng.random((k, n) if trial % 4 else k) < 0.15
        expected = {"binary": counts(2 * a - 1, 2 * b - 1), "boolean": counts(a, b) > 0, "gf2": counts(a, b) % 2}[over]
        lazy = oddmul.dask.matmul(*(held(rng, x, over == "binary") for x in (a, b)), over)
        assert lazy.dtype == (np.int32 if over == "binary" else np.uint8)
        same(computed(lazy), expected)


def definition(a, b, over):
    with np.errstate(invalid="ignore"):
        terms = over.multiply(np.atleast_2d(a)[..., None], (b[:, None] if b.ndim == 1 else b)[..., None, :, :])
        return over.add.reduce(terms, -2, initial=over.zero).reshape(np.matmul(a, b).shape)


@pytest.mark.parametrize("over", [MIN_PLUS, MAX_MIN, LOG, Semiring(np.add, lambda a, b: abs(a - 2 * b), 0)])
def test_semirings(rng, over):
    for first, second in [
        ((9, 30), (30, 11)),
        ((30,), (30, 11)),
        ((9, 30), (30,)),
        ((30,), (30,)),
        ((4, 1, 5, 8), (3, 8, 6)),
        ((4, 5, 8), (4, 8, 6)),
        ((8,), (4, 8, 6)),
        ((5, 0), (0, 6)),
        ((0, 5), (5, 6)),
    ]:
        a, b = rng.normal(size=first), rng.normal(size=second)
        a.flat[:1], b.flat[-1:] = (np.nan, np.inf) if a.ndim == b.ndim > 1 else (1, 1)
        for right in chunked(rng, b), b:
            np.testing.assert_allclose(
                computed(oddmul.dask.matmul(chunked(rng, a), right, over)), definition(a, b, over)
            )


def test_integers_saturate_as_in_one_process():
    top = np.iinfo(np.int32).max
    a, b = np.int32([[top, top], [2 * 10**9, top]]), np.int32([[1], [-5]])
    same(oddmul.dask.matmul(da.from_array(a, 1), b, MIN_PLUS).compute(), [[top], [2 * 10**9 + 1]])


def test_lambdas_that_differ_only_in_a_constant_stay_apart():
    x = da.ones((4, 4), chunks=2)
    products = [oddmul.dask.matmul(x, x, Semiring(np.add, lambda a, b, c=c: a * b * c, 0))[0, 0] for c in (1, 2)]
    sums = [oddmul.dask.reduce(x, reduce.Reduction(0, lambda v: v * c, np.add)) for c in (1, 2)]  # noqa: B023
    assert dask.compute(*products, *sums) == (4, 8, 16, 32)


def test_blocks_are_cut_to_size_and_keep_their_edges(rng):
    a, b = rng.random((60, 8)), rng.random((8, 50))
    lazy = oddmul.dask.matmul(da.from_array(a, ((45, 15), 8)), b, MIN_PLUS, max_bytes=4000)
    assert 45 in np.cumsum(lazy.chunks[0])
    assert 2000 < 8 * np.prod(lazy.chunksize) <= 4000
    same(computed(lazy), definition(a, b, MIN_PLUS))
    vast = oddmul.dask.matmul(da.ones((10**5, 64), chunks=-1), da.ones((64, 10**5), chunks=-1), "binary")
    assert 2**26 < 4 * np.prod(vast.chunksize) <= 2**27


def test_a_batch_is_cut_before_its_matrices_are(rng):
    a, b = rng.random((7, 1, 4, 3)), rng.random((9, 3, 4))
    for max_bytes, block in (2500, (2, 9, 4, 4)), (700, (1, 5, 4, 4)), (100, (1, 1, 4, 2)):
        lazy = oddmul.dask.matmul(a, b, MIN_PLUS, max_bytes=max_bytes)
        assert (lazy.chunksize[:2], np.prod(lazy.chunksize)) == (block[:2], np.prod(block))
        same(lazy.compute(), definition(a, b, MIN_PLUS))


@pytest.mark.parametrize("over", ["boolean", "gf2", MIN_PLUS])
def test_graphs_are_lazy_and_make_each_block_once(over):
    made = []

    def make(block):
        made.append(block.shape)
        return block

    x = da.ones((64, 64), chunks=16).map_blocks(make, meta=np.empty((0, 0)))
    lazy = oddmul.dask.matmul(x, da.ones((64, 64), chunks=16), over)
    assert not made
    lazy.compute()
    assert len(made) == 16


def test_only_packed_bits_pass_between_tasks():
    a, b, sizes = da.ones((256, 256), chunks=128), da.zeros((256, 256), chunks=128), []
    with Callback(posttask=lambda key, result, *_: sizes.append(getattr(result, "nbytes", 0))):
        oddmul.dask.reduce(oddmul.dask.matmul(a, b, "gf2"), reduce.sum).compute()
    assert max(sizes) == 128 * 128 // 8


def test_a_task_keeps_to_one_thread(monkeypatch):
    seen, run = set(), threads.run
    monkeypatch.setattr(threads, "run", lambda *arguments: seen.add(om.get_num_threads()) or run(*arguments))
    x = da.ones((64, 64), chunks=32)
    work = oddmul.dask.matmul(x, x, "gf2"), oddmul.dask.nearest(x, x, 2), oddmul.dask.reduce(x, reduce.var)
    dask.compute(work, scheduler="threads")
    assert (seen, om.get_num_threads()) == ({1}, 3)


@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
def test_nearest(rng, metric):
    for trial in range(16):
        bits, size = (rng.choice([3, 70]), rng.integers(1, 90)) if trial < 14 else np.roll([0, 9], trial)
        queries, database = rng.random((trial, bits) if trial % 4 != 1 else bits) < 0.5, rng.random((size, bits)) < 0.5
        both, either = counts(queries, database.T), bits - counts(~queries, ~database.T)
        scores = either - both if metric == "hamming" else both / np.maximum(either, 1)
        k = rng.integers(size + 1)
        order = np.argsort(scores if metric == "hamming" else -scores, stable=True)[..., :k]
        found = oddmul.dask.nearest(held(rng, queries), held(rng, database), k, metric)
        same(computed(found[0]), np.take_along_axis(scores, order, -1))
        same(computed(found[1]), order)


def test_ties_go_to_the_lowest_index_across_many_shards():
    scores, indices = dask.compute(*oddmul.dask.nearest(np.ones(16), da.ones((100, 16), chunks=(3, 8)), 40))
    assert (scores.tolist(), indices.tolist()) == ([0] * 40, list(range(40)))


@pytest.mark.parametrize("name", ["sum", "max", "argmin", "var", "nanmean"])
def test_built_in_reductions(rng, name):
    x, options = rng.integers(0, 9, (7, 20, 6)).astype(float), {"ddof": 1} if name == "var" else {}
    x[3, 11, 2] = np.nan if name in ("nanmean", "argmin") else 0
    for axis, keepdims in (None, False), (1, False), (-1, True), (0 if name == "argmin" else (0, 2), False):
        lazy = oddmul.dask.reduce(chunked(rng, x), getattr(reduce, name), axis, keepdims=keepdims, **options)
        np.testing.assert_allclose(
            computed(lazy), getattr(np, name)(x, axis, keepdims=keepdims, **options), strict=True
        )


def test_a_reduction_of_two_arrays_with_two_results(rng):
    weighted = reduce.Reduction(
        init=(0, 0),
        read=lambda x, w: (x * w, w),
        combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
        write=lambda state, count: (state[0] / state[1], count),
    )
    x, w = rng.random((30, 40)), rng.random(40)
    mean, count = oddmul.dask.reduce((da.from_array(x, (9, 2)), chunked(rng, w)), weighted, 1)
    np.testing.assert_allclose(computed(mean), np.average(x, 1, w))
    same(computed(count), [40] * 30)


def test_reductions_of_nothing_and_of_one_number():
    same(computed(oddmul.dask.reduce(da.ones((0, 4), chunks=2), reduce.sum, 0)), np.zeros(4))
    same(computed(oddmul.dask.reduce(da.ones(()), reduce.sum)), 1)


def test_a_sparse_operand():
    graph = scipy.sparse.eye_array(20, k=1)
    same(oddmul.dask.matmul(graph, da.from_array(graph.toarray(), 7), "boolean").compute(), np.eye(20, k=2))


X = da.ones((6, 6), chunks=3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oddmul.dask.matmul(X, X, "xor"), ValueError, "over is 'xor'"),
        (lambda: oddmul.dask.matmul(X, X, np.add), TypeError, "over is"),
        (lambda: oddmul.dask.matmul(X, X[:5], "gf2"), ValueError, "columns of a must match"),
        (lambda: oddmul.dask.matmul(X, X[:5], MIN_PLUS), ValueError, "columns of a must match"),
        (lambda: oddmul.dask.matmul(X[None], X, "gf2"), ValueError, "a has shape"),
        (lambda: oddmul.dask.matmul(X, 1, "gf2"), ValueError, "b is a scalar"),
        (lambda: oddmul.dask.matmul(X, X > 0, "binary"), TypeError, "b holds booleans"),
        (lambda: oddmul.dask.matmul(X, X.astype(complex), MIN_PLUS), TypeError, "b has dtype complex"),
        (lambda: oddmul.dask.matmul(X, om.BitMatrix(np.eye(6)), MIN_PLUS), TypeError, "b holds packed bits"),
        (lambda: oddmul.dask.matmul(X[X[0] > 0], X, MIN_PLUS), ValueError, "a.compute_chunk_sizes"),
        (lambda: oddmul.dask.matmul(X, X, MIN_PLUS, max_bytes=1), ValueError, "max_bytes is 1"),
        (lambda: oddmul.dask.matmul(X, 2 * X, "gf2").compute(), ValueError, "a block of b holds 2"),
        (lambda: oddmul.dask.from_packed(X.astype(np.int8), bitorder="big"), ValueError, "offset"),
        (lambda: oddmul.dask.nearest(X, X, 7), ValueError, "k is 7"),
        (lambda: oddmul.dask.nearest(X, X[:, :5], 1), ValueError, "all of one length"),
        (lambda: oddmul.dask.nearest(X, X, 1, "cosine"), ValueError, "metric is 'cosine'"),
        (lambda: oddmul.dask.reduce(X, reduce.sum, progress=True), TypeError, "progress is not an option"),
        (lambda: oddmul.dask.reduce(np.zeros(3, BFLOAT16), reduce.sum), TypeError, "x has dtype bfloat16"),
        (lambda: oddmul.dask.reduce(X, np.sum), TypeError, "reduction is"),
        (lambda: oddmul.dask.reduce(X, reduce.sum, 2), ValueError, "axis is 2"),
        (lambda: oddmul.dask.reduce(X[:0], reduce.max, 0), ValueError, "length 0"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
