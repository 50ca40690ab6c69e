import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from holding import counts, packed, same
from scipy.sparse.csgraph import floyd_warshall

import oddmul as om
from oddmul.cpu import reachability, relaxation
from oddmul.semiring import LOG, MAX_MIN, MAX_PLUS, MAX_TIMES, MIN_MAX, MIN_PLUS, Semiring, closure


def by_squaring(a):
    for _ in range(len(a).bit_length()):
        a = a | (counts(a, a) > 0)
    return a


def graphs(rng, n):
    """With small cycles, with one giant one, and acyclic: sparse, dense, and one long path, each in any order."""
    noise, order = rng.random((n, n)), rng.permutation(n)
    for a in (
        noise < 1 / n,
        noise < 2 / n,
        noise < 0.5,
        np.triu(noise < 6 / n, 1),
        np.tril(noise < 0.5, -1),
        np.eye(n, k=1, dtype=bool),
    ):
        yield a
        yield a[order][:, order]


def test_reachability(family, rng):
    for n in 1, 2, 64, 65, 530:
        for a in graphs(rng, n):
            expected = by_squaring(a)
            same(om.boolean.closure(a), expected)
            same(om.boolean.closure(a, reflexive=True), expected | np.eye(n, dtype=bool))


def test_reachability_can_stop_and_go_on(monkeypatch, rng):
    monkeypatch.setattr(reachability, "_BUDGET", 50)
    for a in graphs(rng, 200):
        same(om.boolean.closure(packed(a, "big words, transposed")), by_squaring(a))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_reachability_in_sparse_graphs(kind, rng):
    for n, edges in (0, 0), (1, 1), (70, 80), (300, 2000), (4500, 6000):
        ends, present = rng.integers(0, max(n, 1), (2, edges)), rng.random(edges) < 0.9  # some entries are stored zeros
        a = scipy.sparse.coo_array((present, ends), (n, n)).asformat(kind)
        steps = scipy.sparse.csgraph.shortest_path((a != 0).tocsr(), unweighted=True) < np.inf if n else a.toarray()
        same(om.boolean.closure(a, reflexive=True), steps)
        same(om.boolean.closure(a), a @ steps)
        same(om.boolean.closure(a.toarray()), a @ steps)


def test_only_nodes_on_cycles_reach_themselves():
    a = scipy.sparse.coo_array(([1] * 4, ([0, 1, 2, 3], [1, 2, 0, 3])), shape=(5, 5))
    same(np.diag(om.boolean.closure(a)), [1, 1, 1, 1, 0])
    assert om.boolean.closure(np.zeros((0, 0))).shape == (0, 0)
    with pytest.raises(ValueError, match="square"):
        om.boolean.closure(np.ones((2, 3)))


def textbook(edges, over):
    paths = edges.copy()
    np.fill_diagonal(paths, over.one)
    for k in range(len(paths)):
        paths = over.add(paths, over.multiply(paths[:, k, None], paths[k]))
    return paths


def check_paths(edges, over, paths, trees, rtol=0):
    """Walking back from each end comes to the start, along edges that make up the value."""
    n = len(edges)
    start, node = np.indices((n, n))
    walking, value = (paths != over.zero) & (start != node), np.full((n, n), float(over.one))
    same(trees == -9999, ~walking)
    reached = walking.copy()
    for _ in range(n):
        before = trees[start[walking], node[walking]]
        value[walking] = over.multiply(edges[before, node[walking]], value[walking])
        node[walking] = before
        walking &= node != start
    assert not walking.any()
    np.testing.assert_allclose(value[reached], paths[reached], rtol, rtol)


WEIGHTS = {
    "min-plus": (MIN_PLUS, [0, 0, 1, 2, 7]),
    "max-plus": (MAX_PLUS, [0, -1, -3]),
    "max-min": (MAX_MIN, [-1, 0, 5, np.inf]),
    "min-max": (MIN_MAX, [-1, 0, 5]),
    "max-times": (MAX_TIMES, [1, 0.5, 0.25]),
}


@pytest.fixture(params=["dense", "sparse", "gives up"])
def method(request, monkeypatch):
    monkeypatch.setattr(relaxation, "_VISITS", np.inf if request.param == "dense" else 1e-9)
    monkeypatch.setattr(relaxation, "_DEARER", 0.02 if request.param == "sparse" else 20)


@pytest.mark.parametrize("name", WEIGHTS)
def test_best_paths_with_ties_and_free_cycles(name, method, rng):
    over, weights = WEIGHTS[name]
    for n in 1, 9, 90:
        for present in graphs(rng, n):
            edges = np.where(present, rng.choice(weights, (n, n)), over.zero).astype(float)
            paths, trees = closure(edges, over, over.zero, return_predecessors=True)
            same(paths, textbook(edges, over))
            check_paths(edges, over, paths, trees)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounded_sums_and_negative_edges(dtype, method, rng):
    for present in graphs(rng, 140):
        heights, free = rng.random(140), rng.random((140, 140)) < 0.3
        for weights in (
            np.where(free, 0, 10 ** rng.uniform(-9, 3, free.shape)),
            rng.random(free.shape) + 1e-3 + heights[:, None] - heights,
        ):
            edges = np.where(present, weights, np.inf).astype(dtype)
            paths, trees = closure(edges, MIN_PLUS, np.inf, True)
            assert (paths.dtype, trees.dtype) == (dtype, np.int32)
            tolerance = 300 * np.finfo(dtype).eps
            np.testing.assert_allclose(paths, textbook(edges.astype(float), MIN_PLUS), tolerance, tolerance)
            check_paths(edges, MIN_PLUS, paths, trees, tolerance)


def test_predecessors_where_values_underflow_or_cancel(method, rng):
    for weights in np.full(89, 0.3), np.tile([0.1, 0.9, 0.7], 50):
        paths, trees = closure(np.diag(weights.astype("f4"), 1), MAX_TIMES, return_predecessors=True)
        starts, ends = np.indices(trees.shape)
        assert ((trees == ends - 1) & (ends > starts) | (trees == -9999) & ((paths == 0) | (ends == starts))).all()
        assert (trees[0, 1:80] >= 0).all()
    for weights in np.float32([0.1, 0.2, 0.3, -0.6, 0.1, 1e6]), rng.random(500), rng.standard_normal(200, "f4"):
        edges = np.diag(weights, 1)
        edges[0, 2:] = weights.cumsum()[1:] + 0.5  # detours, each a little too long
        starts, ends = np.indices(edges.shape)
        same(closure(edges, MIN_PLUS, 0, True)[1], np.where(ends > starts, ends - 1, -9999))


def test_agrees_with_scipy(family, method, rng):
    graph = scipy.sparse.random_array((200, 200), density=0.02, random_state=rng, format="csr")
    expected, predecessors = floyd_warshall(graph, return_predecessors=True)
    for paths, trees in closure(graph, MIN_PLUS, return_predecessors=True), closure(graph.toarray(), MIN_PLUS, 0, True):
        np.testing.assert_allclose(paths, expected)
        same(trees, predecessors)


def test_ways_to_give_a_chain():
    chain, expected = (
        np.array([[0, 5, 0], [0, 0, 7], [0, 0, 0]]),
        np.array([[0, 5, 12], [np.inf, 0, 7], [np.inf, np.inf, 0]]),
    )
    same(closure(scipy.sparse.csr_array(chain * 1.0), MIN_PLUS), expected)
    same(closure(chain.astype(np.uint8), MIN_PLUS, no_edge=0), expected)
    same(closure(np.where(chain, chain, np.nan), MIN_PLUS, no_edge=np.nan), expected)
    same(closure(torch.tensor(np.where(chain, chain, np.inf)), MIN_PLUS).numpy(), expected)
    for dtype in torch.bfloat16, torch.float16:
        same(closure(torch.tensor(np.where(chain, chain, 0.1), dtype=dtype), MIN_PLUS, 0.1).numpy(), expected)
    for held, mark in itertools.product(
        [chain.astype(np.uint8) + 250, torch.tensor(chain, dtype=torch.uint8) + 250], [-1, 250.5]
    ):
        assert closure(held, MIN_PLUS, mark)[0, 1] == 255  # no entry equals a mark that its type cannot hold
    assert closure([[0, 2**62 + 1], [1, 0]], MIN_PLUS, np.int64(2**62 + 1))[0, 1] == 2**63 - 1
    paths, trees = closure(np.where(chain, chain, -1).astype(np.int32), MIN_PLUS, -1, True)
    same(paths, np.minimum(expected, 2**31 - 1))
    same(trees, [[-9999, 0, 1], [-9999, -9999, 1], [-9999] * 3])
    same(closure(scipy.sparse.csr_array(([0.0], [1], [0, 1, 1]), shape=(2, 2)), MIN_PLUS), [[0, 0], [np.inf, 0]])
    same(closure(chain, Semiring(np.bitwise_or, np.bitwise_and, 0, -1)), [[-1, 5, 5], [0, -1, 7], [0, 0, -1]])
    assert closure(np.zeros((0, 0)), MIN_PLUS, return_predecessors=True)[1].shape == (0, 0)


@pytest.mark.parametrize("n", [5, 200])
def test_a_negative_cycle_is_named_by_a_node_on_it(n, method, rng):
    for length in 1, 2, 4:
        edges, cycle = np.full((n, n), 1e-3), rng.choice(np.arange(1, n), length, replace=False)
        edges[cycle], edges[:, cycle] = 50, 50
        edges[cycle, np.roll(cycle, 1)] = -1
        with pytest.raises(ValueError, match=f"node ({'|'.join(map(str, cycle))}) is on a cycle"):
            closure(edges, MIN_PLUS)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: closure(np.eye(2), MIN_PLUS), ValueError, "no_edge=0.*no_edge=inf"),
        (lambda x: closure(x[:1], MIN_PLUS), ValueError, "square"),
        (lambda x: closure(x * np.nan, MIN_PLUS), ValueError, "NaN"),
        (lambda x: closure(x * -np.inf, MIN_PLUS), ValueError, "holds -inf"),
        (lambda x: closure(-x, MAX_TIMES), ValueError, "holds -1"),
        (lambda x: closure(x, LOG), ValueError, "adds paths up"),
        (lambda x: closure(x, Semiring(np.minimum, np.add, np.inf)), ValueError, "no `one`"),
        (lambda x: closure(x, MIN_PLUS, "0"), TypeError, "no_edge is '0'"),
        (lambda x: closure(x, None), TypeError, "over is None"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 2)))
