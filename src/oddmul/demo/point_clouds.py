"""A problem for sparse convolution."""

import itertools

import numpy as np
from numpy.random import Generator

from oddmul import sparse
from oddmul.demo.problem import Problem


def _surface(rng: Generator) -> Problem:
    """One layer over the voxels of a sphere's skin, with the search for neighbours included on both sides."""
    points = rng.normal(size=(60_000, 3))
    sites = sparse.voxelize(points / np.linalg.norm(points, axis=1, keepdims=True) + 2, 0.025).sites
    features, weights = rng.random((len(sites), 32), np.float32), rng.random((27, 32, 32), np.float32)

    def with_numpy() -> np.ndarray:
        grid, out = np.full(sites[:, 1:].max(0) + 2, -1, np.int32), np.zeros_like(features)
        grid[*sites.T[1:]] = np.arange(len(sites))
        cells, rows = np.ravel_multi_index(tuple(sites.T[1:]), grid.shape), grid.ravel()
        for step, matrix in zip(itertools.product((-1, 0, 1), repeat=3), weights):
            sources = rows[cells + np.dot(step, grid.strides) // grid.itemsize]
            targets = np.flatnonzero(sources >= 0)
            out[targets] += features[sources[targets]] @ matrix
        return out

    return Problem(
        "sparse.conv",
        "Convolve a 3-D surface",
        lambda: sparse.conv(features, weights, sparse.Rulebook.submanifold(sites)),
        with_numpy,
        lambda out: f"{len(out):,} voxels, {out.shape[1]} channels",
        tolerance=1e-4,
    )


PROBLEMS = [_surface]
