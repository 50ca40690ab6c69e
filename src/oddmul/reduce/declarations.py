"""The operators of the built-in reductions. Each is an ordinary `Reduction`, for elements of one type."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oddmul.reduce.reduction import Reduction

_FLOAT64 = np.dtype(np.float64)


class Setting(NamedTuple):
    """What a declaration may depend on."""

    given: np.dtype  # of the elements
    result: np.dtype
    ddof: float
    position_bits: int  # enough for any position
    skips_nan: bool

    @property
    def counter(self) -> np.dtype:
        """Unsigned, and wide enough for any position or count."""
        return np.dtype("u4" if self.position_bits <= 32 else "u8")

    @property
    def wide(self) -> np.dtype:
        """The type to add in."""
        return np.dtype({"f": "f8", "u": "u8"}.get(self.result.kind, "i8"))

    def value(self, x: Any) -> Any:
        """An element as NumPy converts it, and then widened."""
        x = np.where(x == x, x, 0) if self.skips_nan else x
        return x.astype(self.result).astype(self.wide)

    def wrapped(self, state: Any, count: Any) -> Any:
        """An integer result wraps in its own type, even on the way to a wider `out`."""
        return state if self.result.kind == "f" else state.astype(self.result)


Declaration = Callable[[Setting], Reduction]


def _pairs(a: tuple, b: tuple) -> tuple:
    return a[0] + b[0], a[1] + b[1]


def total(s: Setting) -> Reduction:
    return Reduction(0, s.value, np.add, s.wrapped)


def squares(s: Setting) -> Reduction:
    return Reduction(0, lambda x: s.value(x) ** 2, np.add, s.wrapped)


def mean(s: Setting) -> Reduction:
    if s.skips_nan:
        return Reduction(
            (0, 0), lambda x: (s.value(x), (x == x).astype(s.counter)), _pairs, lambda state, _: state[0] / state[1]
        )
    return Reduction(0.0, s.value, np.add, lambda state, count: state / count)


def _two_to(power: Any) -> Any:
    return ((power + 1023) << 52).view(_FLOAT64)


def _scaled(x: Any, power: Any) -> tuple:
    """x * 2**power, as a number near 1 and a power of two."""
    size = (x.view(np.uint64) & 2047 << 52).view(_FLOAT64)  # its leading bit, or 0, or infinity
    scale = (2046 << 52) - np.where(size < 2.0**1022, size, 2.0**1022).view(np.uint64)
    return x * scale.view(_FLOAT64), power + (1023 - (scale >> 52).view(np.int64))


def _unscaled(state: tuple, count: Any) -> Any:
    power = np.clip(state[1], -2000, 2000)
    return state[0] * _two_to(power >> 1) * _two_to(power - (power >> 1))


def product(s: Setting) -> Reduction:
    """Floats carry their exponent apart. Otherwise one group could overflow and another vanish, and give NaN."""
    if s.result.kind != "f":
        return Reduction(1, s.value, np.multiply, s.wrapped)
    careful = Reduction(
        (1, 0),
        lambda x: _scaled(s.value(x), 0) if s.result == _FLOAT64 else (s.value(x), 0),
        lambda a, b: _scaled(a[0] * b[0], a[1] + b[1]),
        _unscaled,
    )
    # A few values within a factor of 2**64 of 1 need no scaling. The second part has a bit set if one is further.
    careful._shortcut = Reduction(
        (1, 0),
        lambda x: (s.value(x), (s.value(x).view(np.int64) - (960 << 52)) & 0x780 << 52),
        lambda a, b: (a[0] * b[0], a[1] | b[1]),
    )
    return careful


def extreme(s: Setting, sign: int) -> Reduction:
    if s.skips_nan:
        return Reduction(np.nan, combine=np.fmax if sign > 0 else np.fmin)
    held = np.uint8 if s.given.kind == "b" else s.given  # a vector of booleans is awkward to keep
    return Reduction(-sign * np.inf, lambda x: x.astype(held), np.maximum if sign > 0 else np.minimum)


def _keyed_place(s: Setting, sign: int) -> Reduction:
    """A narrow value shares one number with its position, so that one comparison settles both."""
    bits, key = 32 - 8 * s.given.itemsize, np.int32 if s.given.kind == "i" else np.uint32
    last = (1 << bits) - 1

    def ranked(position: Any) -> Any:
        return last - position if sign > 0 else position

    return Reduction(
        -sign * np.inf,
        lambda x, position: x.astype(key) * (last + 1) + ranked(position.astype(key)),
        np.maximum if sign > 0 else np.minimum,
        lambda state, _: ranked(state & last),
    )


def place(s: Setting, sign: int) -> Reduction:
    """The lowest position of the extreme. NaN beats every number."""
    if 8 * s.given.itemsize + s.position_bits <= 32:
        return _keyed_place(s, sign)
    pick, holds = (np.maximum, np.greater_equal) if sign > 0 else (np.minimum, np.less_equal)
    held = s.given if s.given.itemsize >= 4 else np.int32  # as wide as a position, so that masks suit both
    nowhere = s.counter.type(np.iinfo(s.counter).max)

    def combine(a: tuple, b: tuple) -> tuple:
        first, second = (x[1] | -(~holds(x[0], y[0]) & (x[0] == x[0])).astype(s.counter) for x, y in [(a, b), (b, a)])
        return pick(a[0], b[0]), np.minimum(first, second)

    return Reduction(
        (-sign * np.inf, nowhere),
        lambda x, position: (x.astype(held), position.astype(s.counter)),
        combine,
        lambda state, _: state[1],
    )


def variance(s: Setting, finish: Callable[[Any], Any]) -> Reduction:
    """Chan's rule joins two groups from their counts, their means and their sums of squared deviations."""

    def counts(x: Any) -> Any:
        return (x == x).astype(_FLOAT64) if s.skips_nan else 1.0

    def joined(a: tuple, b: tuple, gap: Any) -> tuple:
        count = a[0] + b[0]
        move = gap * (b[0] / np.where(count > 1, count, 1))
        return count, a[1] + move, a[2] + b[2] + move * a[0] * gap

    def joined_with_pivots(a: tuple, b: tuple) -> tuple:
        pivot = np.where(a[0] > 0, a[3], b[3])
        return *joined(a, b, (b[3] - pivot) + (b[1] - a[1])), pivot

    def write(state: tuple, count: Any) -> Any:
        freedom = state[0] - s.ddof
        spread = (state[2] + 0 * state[1]) / np.where(freedom > 0, freedom, np.nan if s.skips_nan else 0)
        return finish(spread)  # the product with 0 makes it NaN where the mean is infinite

    if s.result != _FLOAT64:
        return Reduction(
            (0, 0, 0), lambda x: (counts(x), s.value(x), 0.0), lambda a, b: joined(a, b, b[1] - a[1]), write
        )
    # With no wider type to hold a huge mean, it is kept as a distance from one of the values.
    return Reduction((0, 0, 0, 0), lambda x: (counts(x), 0.0, 0.0, s.value(x)), joined_with_pivots, write)


def logsumexp(s: Setting) -> Reduction:
    """The state is the largest value, and the sum of the others' exponentials as a multiple of its own."""

    def combine(a: tuple, b: tuple) -> tuple:
        ratio, first = np.exp(-abs(np.where(a[0] == b[0], 0, a[0] - b[0]))), a[0] > b[0]
        rest = np.where(first, a[1], b[1]) + (np.where(first, b[1], a[1]) + 1) * ratio
        return np.where(first, a[0], b[0]), rest

    return Reduction(
        (-np.inf, -1),
        lambda x: (x.astype(s.result), s.result.type(0)),
        combine,
        lambda state, _: state[0] + np.log1p(state[1]),
    )
