"""A problem for a reduction of the user's own."""

import numpy as np
from numpy.random import Generator

from oddmul.demo.problem import Problem
from oddmul.reduce import Reduction


def _sensor_ranges(rng: Generator) -> Problem:
    readings = rng.random((2_000_000, 6), np.float32)
    readings[rng.integers(len(readings)), 4] = 50
    spread = Reduction(
        init=(np.inf, -np.inf),
        read=lambda x: (x, x),
        combine=lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])),
        write=lambda state, count: state[1] - state[0],
    )
    return Problem(
        "reduce.Reduction",
        "Ranges of six sensors",
        lambda: spread(readings, axis=0),
        lambda: np.ptp(readings.T.copy(), axis=1),  # several times quicker than axis=0
        lambda ranges: f"sensor {ranges.argmax()} spiked",
    )


PROBLEMS = [_sensor_ranges]
