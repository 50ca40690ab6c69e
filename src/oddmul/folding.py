"""A reduction of strided arrays, as the plain data that back ends plan from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oddmul.monoid import Monoid


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in bytes for each input, then in steps for the position, then in bytes for each output


class Problem(NamedTuple):
    """Fold the `reduced` axes."""

    monoid: Monoid
    inputs: Sequence[np.dtype]
    outputs: Sequence[np.dtype]
    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    origin: Sequence[int]  # the offsets of the first element, laid out as strides are

    @property
    def single(self) -> Axis:
        """What stands in for an axis that is not there."""
        return Axis(1, (0,) * len(self.origin))

    def reach(self, axis: Axis) -> float:
        """How far a step along `axis` moves through the inputs."""
        return sum(map(abs, axis.strides[: len(self.inputs)])) or math.inf

    def simplified(self, axes: Sequence[Axis]) -> list[Axis]:
        """Nearest neighbours first, and merged where they can be."""
        merged: list[Axis] = []
        for size, strides in sorted((axis for axis in reversed(axes) if axis.size != 1), key=self.reach):
            if merged and strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
                merged[-1] = merged[-1]._replace(size=merged[-1].size * size)
            else:
                merged.append(Axis(size, strides))
        return merged

    def take(self, axes: list[Axis], enough: int) -> Axis:
        """Remove the first of the axes that is long enough, or else the longest."""
        if not axes:
            return self.single
        return axes.pop(max(range(len(axes)), key=lambda i: min(axes[i].size, enough)))


def power_of_two(limit: int) -> int:
    """The largest one up to `limit`, and at least 1."""
    return 1 << max(limit, 1).bit_length() - 1
