import numpy as np
import pytest
import scipy.sparse
import torch
from holding import awkward_sizes, counts, packed, same

import oddmul as om
from oddmul import BitMatrix, gf2


def textbook_rref(a):
    rows, pivots = np.packbits(np.asarray(a, bool), axis=1), []
    for column in range(a.shape[1]):
        ones, top = np.flatnonzero(rows[:, column // 8] & (128 >> column % 8)), len(pivots)
        if len(below := ones[ones >= top]):
            rows[ones[ones != below[0]]] ^= rows[below[0]]
            rows[[top, below[0]]] = rows[[below[0], top]]
            pivots.append(column)
    return np.unpackbits(rows, axis=1, count=a.shape[1]), pivots


def kinds(rng, m, n):
    """Random; sparse; of low rank; with repeated and empty columns; and with its pivots in the last rows."""
    dense = rng.random((m, n)) < 0.5
    yield dense
    yield rng.random((m, n)) < 2 / max(m, n, 2)
    yield counts(dense[:, : n // 3], rng.random((n // 3, n)) < 0.5) % 2
    yield dense[:, np.sort(rng.integers(0, n, n))] & (np.arange(n) // 300 % 3 != 0)
    yield np.tri(m, n, dtype=bool)[:, ::-1] & dense


def check(a, convention="plain"):
    bits, (expected, pivots) = packed(a, convention), textbook_rref(a)
    reduced, found = gf2.rref(bits)
    same(found, pivots)
    same(reduced, expected)
    assert gf2.rank(bits) == gf2.rank(bits.T) == len(pivots)
    basis = gf2.nullspace(bits)
    same(np.delete(np.asarray(basis), pivots, axis=1), np.eye(a.shape[1] - len(pivots)))
    assert not (counts(a, basis.T) % 2).any()
    same(bits, a)


def test_on_each_family(family, rng):
    for m, n in (100, 200), (700, 900):
        for a in kinds(rng, m, n):
            check(a)


def test_any_shape(rng):
    for m, n, _ in [(1300, 1300, 0), (5, 3000, 0), (3000, 300, 0), (1, 1, 0), *awkward_sizes(rng, 10, 600)]:
        for a in kinds(rng, m, n):
            check(a)


def test_other_inputs(rng):
    a = rng.random((300, 700)) < 0.01
    check(a, "offset")
    check(a, "big words, transposed")
    assert gf2.rank(scipy.sparse.csr_array(a)) == len(textbook_rref(a)[1])
    assert all(isinstance(x, torch.Tensor) for x in (gf2.rref(torch.eye(2))[1], gf2.inv(torch.eye(2)).to_dense()))
    for shape in (0, 3), (3, 0), (0, 0), (4, 900):
        check(np.zeros(shape, bool))


def test_a_large_sparse_matrix(rng):
    order = rng.permutation(4000)
    ring = (np.eye(4000, dtype=bool) | np.roll(np.eye(4000, dtype=bool), 1, axis=1))[rng.permutation(4000)][:, order]
    assert gf2.rank(ring) == 3999
    same(gf2.nullspace(ring), np.ones((1, 4000)))


def test_solve(rng):
    for m, n, sides in [(3, 2, 1), (700, 600, 70), (300, 1100, 600), (64, 64, 0), *awkward_sizes(rng, 8, 300)]:
        for a in kinds(rng, m, n):
            b = counts(a, rng.random((n, sides)) < 0.5) % 2
            x = np.asarray(gf2.solve(a, b))
            same(counts(a, x) % 2, b)
            assert not np.delete(x, textbook_rref(a)[1], axis=0).any()
            target = rng.random(m) < 0.5
            if n in textbook_rref(np.column_stack([a, target]))[1]:
                with pytest.raises(np.linalg.LinAlgError, match="not a sum of its columns"):
                    gf2.solve(a, target)
            else:
                same(counts(a, gf2.solve(a, target)) % 2, target)


def test_solve_with_no_equations_or_no_unknowns():
    same(gf2.solve(np.zeros((0, 2)), np.zeros(0)), [0, 0])
    assert gf2.solve(np.zeros((2, 0)), [0, 0]).shape == (0,)
    with pytest.raises(np.linalg.LinAlgError):
        gf2.solve(np.zeros((2, 0)), [0, 1])


@pytest.mark.parametrize("n", [0, 1, 63, 256, 300, 1025])
def test_inv(n, rng):
    lower, upper = (np.tril(rng.random((n, n)) < 0.5, -1) | np.eye(n, dtype=bool) for _ in range(2))
    a = (counts(lower, upper.T) % 2)[rng.permutation(n)]
    same(counts(a, gf2.inv(a)) % 2, np.eye(n))
    if n:
        a[-1] = a[:-1].sum(0) % 2
        with pytest.raises(np.linalg.LinAlgError, match=f"rank {n - 1}, and it is singular"):
            gf2.inv(a)


def test_bad_arguments():
    with pytest.raises(np.linalg.LinAlgError, match="square"):
        gf2.inv(np.ones((2, 3)))
    with pytest.raises(ValueError, match="pass a matrix"):
        gf2.rank([1, 0])
    with pytest.raises(ValueError, match="as many rows"):
        gf2.solve(np.eye(2), [1, 0, 1])
    with pytest.raises(ValueError, match="% 2"):
        om.gf2.rref(2 * np.eye(2))
    assert gf2.rank(BitMatrix(np.eye(600)), progress=True) == 600
