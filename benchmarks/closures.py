"""Reachability and all-pairs shortest paths. Every side starts from the same SciPy or NumPy array."""

import graphblas
import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

import oddmul as om
from benchmarks.harness import Race, Side
from benchmarks.peers import packed_bytes


def by_big_integers(graph):
    """Python's integers as bit sets, over the components, whose labels SciPy gives sinks first."""
    count, labels = csgraph.connected_components(graph, connection="strong")
    starts, ends, label = graph.indptr.tolist(), graph.indices.tolist(), labels.tolist()
    reach = [0] * count
    for node in np.argsort(labels, kind="stable").tolist():
        total = reach[label[node]] | 1 << node
        for other in ends[starts[node] : starts[node + 1]]:
            total |= reach[label[other]]
        reach[label[node]] = total
    return [reach[each] for each in label]


def by_squaring(graph):
    reach, count = graphblas.io.from_scipy_sparse(graph + scipy.sparse.eye_array(graph.shape[0], dtype=bool)), -1
    while reach.nvals != count:
        count, reach = reach.nvals, reach.mxm(reach, graphblas.semiring.any_pair[bool]).new()
    return reach


def reachability(name, n, edges, acyclic, target=None):
    rng = np.random.default_rng(0)
    pairs = rng.integers(0, n, (2, edges))
    tails, heads = rng.permutation(n)[np.sort(pairs, axis=0) if acyclic else pairs]
    graph, size = scipy.sparse.csr_array((np.ones(edges, bool), (tails, heads)), shape=(n, n)), (n + 7) // 8

    def from_integers(rows):
        return np.frombuffer(b"".join(row.to_bytes(size, "little") for row in rows), np.uint8).reshape(n, size)

    def from_dense(dense):
        return np.packbits(dense, axis=1, bitorder="little")

    peers = {"big integers": Side(lambda: by_big_integers(graph), from_integers)}
    if n <= 1000 or (acyclic and edges <= 50_000):  # elsewhere they take many seconds
        peers["SciPy"] = Side(lambda: csgraph.shortest_path(graph, unweighted=True), lambda d: from_dense(d < np.inf))
        peers["python-graphblas"] = Side(lambda: by_squaring(graph), lambda reach: from_dense(reach.to_dense(False)))
    ours = Side(lambda: om.boolean.closure(graph, reflexive=True), packed_bytes)
    return Race(f"Closure, {name}, {n} nodes, {edges} edges", ours, peers, target)


def shortest_paths(n, target=None, predecessors=False, density=1.0):
    rng = np.random.default_rng(0)
    graph = (
        rng.random((n, n)) + 0.01
        if density == 1
        else scipy.sparse.random_array((n, n), density=density, random_state=rng).tocsr()
    )
    read = (lambda pair: pair[1]) if predecessors else np.asarray
    ours = Side(lambda: om.semiring.closure(graph, om.semiring.MIN_PLUS, return_predecessors=predecessors), read)
    routines = [csgraph.floyd_warshall] if density == 1 else [csgraph.dijkstra]
    peers = {
        f"SciPy {f.__name__}": Side(lambda f=f: f(graph, return_predecessors=predecessors), read) for f in routines
    }
    kind = ("dense" if density == 1 else f"density {density}") + ", with predecessors" * predecessors
    return Race(f"Shortest paths, {n} nodes, {kind}", ours, peers, target, 1e-12)


def races():
    yield reachability("acyclic", 10_000, 50_000, True, 4)
    yield reachability("large cycles", 10_000, 50_000, False, 4)
    yield reachability("acyclic", 3000, 1_000_000, True)
    yield reachability("small cycles", 30_000, 33_000, False)
    yield reachability("small cycles", 100, 150, False)
    yield shortest_paths(1024, 10)
    yield shortest_paths(1024, predecessors=True)
    yield shortest_paths(333)
    yield shortest_paths(30)
    yield shortest_paths(2000, density=0.002)
    yield shortest_paths(2000, predecessors=True, density=0.002)
