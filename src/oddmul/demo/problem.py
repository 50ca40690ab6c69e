"""What each row of the demo provides."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    function: str
    title: str
    solve: Callable[[], Any]
    solve_with_numpy: Callable[[], np.ndarray]
    describe: Callable[[np.ndarray], str]
    tolerance: float = 0  # where floats are added in another order
