"""A problem for each of the jobs that are built on the products."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

import oddmul as om
from oddmul.demo.problem import Problem


def _search(rng: Generator) -> Problem:
    database = rng.integers(0, 2**64, (200_000, 4), np.uint64)
    queries = database[:50] ^ (database[50:100] & database[100:150])  # a quarter of the bits are changed
    x, y = (om.BitMatrix.from_packed(words, bitorder="little") for words in (queries, database))
    return Problem(
        "binary.nearest",
        "Search 200,000 hashes",
        lambda: om.binary.nearest(x, y, 1)[1][:, 0],
        lambda: np.array([np.bitwise_count(database ^ query).sum(1).argmin() for query in queries]),
        lambda rows: f"{(rows == np.arange(50)).sum()} of 50 found",
    )


def _template(rng: Generator) -> Problem:
    image = rng.choice(np.array([-1, 1], np.float32), (128, 64, 64))
    corners = rng.integers(0, 60, (128, 2))
    patches = np.stack([image[:, i : i + 5, j : j + 5] for i, j in corners])
    return Problem(
        "binary.conv2d",
        "Locate image patches",
        lambda: om.binary.conv2d(image, patches),
        lambda: np.tensordot(patches, sliding_window_view(image, (5, 5), (1, 2)), ((1, 2, 3), (0, 3, 4))),
        lambda scores: f"{(scores.reshape(128, -1).argmax(1) == corners @ [60, 1]).sum()} of 128 found",
    )


def _lights_out(rng: Generator) -> Problem:
    line, eye = np.eye(39, k=1) + np.eye(39, k=-1), np.eye(39)
    presses = np.kron(line + eye, eye) + np.kron(eye, line) > 0

    def with_numpy() -> np.ndarray:
        rows, rank = np.packbits(presses, axis=1), 0
        for column in range(len(rows)):
            ones = rank + np.flatnonzero(rows[rank:, column // 8] & (128 >> column % 8))
            if len(ones):
                rows[ones[1:]] ^= rows[ones[0]]
                rows[[rank, ones[0]]], rank = rows[[ones[0], rank]], rank + 1
        return np.array(rank)

    return Problem(
        "gf2.rank",
        "Lights Out, 39 by 39",
        lambda: om.gf2.rank(presses),
        with_numpy,
        lambda rank: f"1 in 2^{39 * 39 - rank} is solvable",
    )


def _dependencies(rng: Generator) -> Problem:
    needs = np.tril(rng.random((4000, 4000), np.float32) < 0.002, -1)

    def with_numpy() -> np.ndarray:
        reach = needs.copy()
        for row, direct in zip(reach, needs):
            row |= reach[direct].any(0)
        return reach

    return Problem(
        "boolean.closure",
        "All a package needs",
        lambda: om.boolean.closure(needs),
        with_numpy,
        lambda reach: f"up to {reach.sum(1).max()}, of 4000",
    )


def _routes(rng: Generator) -> Problem:
    minutes = np.where(rng.random((600, 600)) < 0.02, rng.integers(5, 60, (600, 600)), np.inf).astype(np.float32)
    np.fill_diagonal(minutes, 0)

    def with_numpy() -> np.ndarray:
        best = minutes.copy()
        for k in range(len(best)):
            np.minimum(best, best[:, k, None] + best[k], out=best)
        return best

    return Problem(
        "semiring.closure",
        "All quickest routes",
        lambda: om.semiring.closure(minutes, om.semiring.MIN_PLUS),
        with_numpy,
        lambda best: f"longest {best.max():.0f} minutes",
    )


PROBLEMS = [_search, _template, _lights_out, _dependencies, _routes]
