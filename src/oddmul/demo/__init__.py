"""Small, recognisable problems for `oddmul demo`, each solved by oddmul and by the best plain NumPy."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oddmul.demo import jobs, point_clouds, products, reductions

_PROBLEMS = [*products.PROBLEMS, *jobs.PROBLEMS, *reductions.PROBLEMS, *point_clouds.PROBLEMS]


class Outcome(NamedTuple):
    function: str
    title: str
    answer: str
    seconds: float
    numpy_seconds: float


def _timed(solve: Callable[[], Any]) -> tuple[np.ndarray, float]:
    """The best of three, so that compiling is not counted."""
    time.sleep(0.15)  # lets the other side's threads stop spinning
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = solve()
        times.append(time.perf_counter() - start)
    return np.asarray(result), min(times)


def run() -> Iterator[Outcome]:
    for make in _PROBLEMS:
        problem = make(np.random.default_rng(0))
        (result, seconds), (expected, numpy_seconds) = _timed(problem.solve), _timed(problem.solve_with_numpy)
        if result.shape != expected.shape or not np.allclose(result, expected, problem.tolerance, problem.tolerance):
            raise RuntimeError(f"oddmul.{problem.function} and NumPy disagree; please report this with `oddmul info`")
        yield Outcome(problem.function, problem.title, problem.describe(result), seconds, numpy_seconds)
