"""The parameters and logical operators of two bivariate bicycle codes (Bravyi et al., arXiv 2308.07915)."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import oddmul as om
from oddmul import gf2


def checks(rows, columns):
    def shift(i, j):
        return om.BitMatrix(np.kron(np.roll(np.eye(rows), i, 1), np.roll(np.eye(columns), j, 1)))

    a, b = shift(3, 0) ^ shift(0, 1) ^ shift(0, 2), shift(0, 3) ^ shift(1, 0) ^ shift(2, 0)
    return om.hstack([a, b]), om.hstack([b.T, a.T])


def logicals(own, other):
    """Operators that commute with the other kind of check, and are not sums of their own kind."""
    candidates = om.vstack([own, gf2.nullspace(other)])
    independent = gf2.rref(candidates.T)[1]  # each is the first that adds something new
    return candidates[independent[independent >= len(own)]]


def lightest(own, other, conjugates, tries):
    """An upper bound on the distance: reduced bases, with the qubits in random orders, hold light operators."""
    rng, best, commuting = np.random.default_rng(0), own.shape[1], gf2.nullspace(other)
    for _ in range(tries):
        order = rng.permutation(own.shape[1])
        basis = gf2.rref(commuting[:, order])[0]
        is_logical = gf2.matmul(basis, conjugates[:, order].T).to_dense().any(1)
        best = min(best, basis.to_dense()[is_logical].sum(1).min())
    return best


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tries", type=int, default=300)
parser.add_argument("--picture", default="quantum_codes.png")
options = parser.parse_args()

for size in (6, 6), (12, 6):
    hx, hz = checks(*size)
    qubits = hx.shape[1]
    x, z = logicals(hx, hz), logicals(hz, hx)
    z = gf2.matmul(gf2.inv(gf2.matmul(z, x.T)), z)  # now Z_i anticommutes with X_i alone
    encoded, distance = qubits - gf2.rank(hx) - gf2.rank(hz), lightest(hx, hz, z, options.tries)
    sound = not gf2.matmul(hx, hz.T).count() and gf2.matmul(x, z.T) == np.eye(encoded)
    print(f"[[{qubits}, {encoded}, <= {distance}]]; checks commute and logical operators pair up: {sound}")

figure, panels = plt.subplots(3, height_ratios=[6, 1, 1], figsize=(7, 6), layout="constrained")
for axes, matrix, title in zip(panels, (hx, x, z), ("X checks", "Logical X", "Logical Z")):
    axes.imshow(matrix.to_dense(), cmap="binary")
    axes.set_title(title)
figure.savefig(options.picture)
