"""A problem for each of the dense products."""

import numpy as np
from numpy.random import Generator

import oddmul as om
from oddmul.demo.problem import Problem


def _blas(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy's quickest way to multiply bits."""
    return a.astype(np.float32) @ b.astype(np.float32)


def _near_duplicates(rng: Generator) -> Problem:
    hashes = rng.random((4000, 1024)) < 0.5
    copies = hashes[:1000] ^ (rng.random((1000, 1024)) < 0.3)
    return Problem(
        "binary.hamming",
        "Match noisy hashes",
        lambda: om.binary.hamming(copies, hashes),
        lambda: (1024 - _blas(2 * copies.view(np.int8) - 1, 2 * hashes.view(np.int8).T - 1)) / 2,
        lambda distances: f"{(distances.argmin(1) == np.arange(1000)).sum()} of 1000 found",
    )


def _hadamard(rng: Generator) -> Problem:
    order = np.arange(2048)
    matrix = np.where(np.bitwise_count(order[:, None] & order) % 2, -1, 1).astype(np.int8)
    return Problem(
        "binary.matmul",
        "Hadamard matrix, 2048",
        lambda: om.binary.matmul(matrix, matrix.T),
        lambda: _blas(matrix, matrix.T),
        lambda products: f"{np.count_nonzero(np.triu(products, 1))} rows not orthogonal",
    )


def _similar_molecules(rng: Generator) -> Problem:
    scaffolds = rng.random((100, 2048)) < 0.03
    prints = np.repeat(scaffolds, 20, axis=0) | (rng.random((2000, 2048)) < 0.005)

    def with_numpy() -> np.ndarray:
        both, weights = _blas(prints, prints.T), prints.sum(1)
        return both / (weights[:, None] + weights - both)

    return Problem(
        "binary.tanimoto",
        "Compare fingerprints",
        lambda: om.binary.tanimoto(prints, prints),
        with_numpy,
        lambda similarity: f"{np.triu(similarity >= 0.7, 1).sum():,} similar pairs",
    )


def _friends_of_friends(rng: Generator) -> Problem:
    friends = rng.random((3000, 3000), np.float32) < 0.005
    friends |= friends.T
    return Problem(
        "boolean.matmul",
        "Friends of friends",
        lambda: om.boolean.matmul(friends, friends),
        lambda: _blas(friends, friends) > 0,
        lambda reached: f"{reached.sum(1).mean():.0f} each, of 3000",
    )


def _syndromes(rng: Generator) -> Problem:
    parity, messages = rng.random((1024, 1024)) < 0.5, rng.random((4000, 1024)) < 0.5
    checks = np.vstack([parity, np.eye(1024, dtype=bool)])
    words = np.hstack([messages, _blas(messages, parity) % 2 == 1])
    words[rng.choice(4000, 25, replace=False), rng.integers(2048, size=25)] ^= True
    return Problem(
        "gf2.matmul",
        "Check 4000 codewords",
        lambda: om.gf2.matmul(words, checks),
        lambda: _blas(words, checks).astype(np.int32) & 1,
        lambda syndromes: f"{syndromes.any(1).sum()} of 25 errors seen",
    )


def _cheapest_flights(rng: Generator) -> Problem:
    fares = np.where(rng.random((600, 600)) < 0.1, rng.integers(40, 900, (600, 600)), np.inf).astype(np.float32)
    np.fill_diagonal(fares, 0)
    return Problem(
        "semiring.matmul",
        "Fares with one stop",
        lambda: om.semiring.matmul(fares, fares, om.semiring.MIN_PLUS),
        lambda: np.array([(row[:, None] + fares).min(0) for row in fares]),
        lambda best: f"{np.isfinite(best).mean():.1%} of trips possible",
    )


PROBLEMS = [_near_duplicates, _hadamard, _similar_molecules, _friends_of_friends, _syndromes, _cheapest_flights]
