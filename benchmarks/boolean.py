"""Boolean products. Each side starts from its own format: packed bits, or compressed rows."""

import graphblas
import numpy as np
import scipy.sparse

import oddmul as om
from benchmarks.harness import Race, Side
from benchmarks.peers import numkong_dots, packed_bytes


def graphblas_product(a, b):
    result = a.mxm(b, graphblas.semiring.any_pair[bool]).new()
    result.wait()
    return result


def product(m, n, k, left, right, target=None, from_sparse=False):
    rng = np.random.default_rng(0)
    a, b = rng.random((m, k), np.float32) < left, rng.random((k, n), np.float32) < right
    bits, compressed = [om.BitMatrix(x) for x in (a, b)], [scipy.sparse.csr_array(x) for x in (a, b)]
    graphs = [graphblas.io.from_scipy_sparse(x) for x in compressed]
    rows, columns = packed_bytes(bits[0]), packed_bytes(bits[1].T)
    peers = {"NumKong": Side(lambda: numkong_dots(rows, columns), lambda counts: counts > 0)}
    if left * right < 0.002:
        peers["SciPy"] = Side(lambda: compressed[0] @ compressed[1], lambda c: c.toarray())
        peers["python-graphblas"] = Side(lambda: graphblas_product(*graphs), lambda c: c.to_dense(False))
    operands = compressed if from_sparse else bits
    size = f"{m}" if m == n == k else f"{m} × {k} by {k} × {n}"
    job = f"Boolean {size}, densities {left} and {right}{', from CSR' if from_sparse else ''}"
    return Race(job, Side(lambda: om.boolean.matmul(*operands)), peers, target)


def races():
    cube = (4096,) * 3
    yield product(*cube, 0.5, 0.0005, 4)
    yield product(*cube, 0.0005, 0.5, 4)
    yield product(*cube, 0.01, 0.01, 8)
    yield product(*cube, 0.001, 0.001, 1)
    yield product(*cube, 0.001, 0.001, from_sparse=True)
    yield product(*cube, 0.01, 0.01, from_sparse=True)
    yield product(*cube, 0.0002, 0.0002)
    yield product(*cube, 0.03, 0.01)
    yield product(*cube, 0.2, 0.002)
    yield product(*cube, 0.5, 0.5)
    yield product(64, 64, 64, 0.1, 0.1)
    yield product(3001, 2777, 5003, 0.02, 0.01)
    yield product(1, 8192, 8192, 0.01, 0.01)
    yield product(8192, 1, 8192, 0.01, 0.01)
