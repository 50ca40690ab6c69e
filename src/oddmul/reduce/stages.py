"""A reduction on given dtypes, and its stages for data that comes in parts."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oddmul import arrays
from oddmul.monoid import Monoid, widened
from oddmul.reduce import layout
from oddmul.reduce.layout import Arrays, Extent, Shape

States = tuple[np.ndarray, ...]


def require_no_gradients(x: Any, name: str) -> None:
    if arrays.wants_gradients(x):
        raise ValueError(f"{name} requires gradients, which a reduction does not give; pass {name}.detach()")


def operand(x: Any, name: str) -> np.ndarray:
    require_no_gradients(x, name)
    return arrays.to_numpy(x, name)


@dataclass(frozen=True, eq=False)
class Stages:
    """A reduction on given dtypes. Reduce each part of the data with `read`, then `combine`, then `write`.

    States are tuples of NumPy arrays, in which the reduced axes stay at size 1. Get one from `Reducer.stages`.
    """

    monoid: Monoid = field(repr=False)
    slots: np.ndarray = field(repr=False)
    input_dtypes: tuple[np.dtype, ...]
    result_dtypes: tuple[np.dtype, ...]
    several: bool  # the results come as a tuple
    needs_values: bool = False  # an empty axis has no result
    picks: int = field(default=0, repr=False)  # 1 for the largest value or its position, -1 for the smallest

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return self.monoid.state

    @property
    def uses_position(self) -> bool:
        return self.monoid.uses_position

    @arrays.untraced
    def read(self, *parts: Any, axis: Any = None, start: Shape | None = None, shape: Shape | None = None) -> States:
        """The states of one part, which begins at index `start` of a whole that has `shape`."""
        inputs = self._checked(parts, self.input_dtypes, "arrays")
        sizes = layout.extent(tuple(x.shape for x in inputs), layout.hashable_axis(axis), True)
        positions = None
        if self.uses_position:
            start = (0,) * len(sizes.whole) if start is None else tuple(map(operator.index, start))
            shape = sizes.whole if shape is None else tuple(map(operator.index, shape))
            if not len(start) == len(shape) == len(sizes.whole):
                raise ValueError(f"start is {start} and shape is {shape}; give each {len(sizes.whole)} numbers")
            if not all(0 <= start[i] <= shape[i] - sizes.whole[i] for i in sizes.axes):
                raise ValueError(
                    f"start is {start} and shape is {shape}; a part of shape {sizes.whole} must fit inside"
                )
            strides = layout.position_strides(shape, sizes.axes)
            positions = sum(map(operator.mul, start, strides)), strides
        return self._to_new(self.monoid.to_states(), sizes, inputs, self.state_dtypes, sizes.length, positions)

    @arrays.untraced
    def combine(self, states: Sequence[Any], axis: Any = None) -> States:
        """Join the states that lie along `axis`."""
        inputs = self._checked(states, self.state_dtypes, "states")
        sizes = layout.extent(tuple(x.shape for x in inputs), layout.hashable_axis(axis), True)
        return self._to_new(self.monoid.from_states().to_states(), sizes, inputs, self.state_dtypes, sizes.length)

    @arrays.untraced
    def write(self, states: Sequence[Any], count: int) -> Any:
        """The result for each state, given how many values it stands for."""
        inputs = self._checked(states, self.state_dtypes, "states")
        self.require_values(count)
        sizes = layout.extent(tuple(x.shape for x in inputs), (), True)
        results = self._to_new(self.monoid.from_states(), sizes, inputs, self.result_dtypes, operator.index(count))
        return results if self.several else results[0]

    def _checked(self, given: Sequence[Any], dtypes: tuple[np.dtype, ...], name: str) -> Arrays:
        inputs = tuple(operand(x, name) for x in given)
        if [widened(x.dtype) for x in inputs] != list(map(widened, dtypes)):
            raise TypeError(f"the {name} have dtypes {[x.dtype for x in inputs]}; these stages need {list(dtypes)}")
        return inputs

    def require_values(self, count: int) -> None:
        if self.needs_values and not count:
            raise ValueError("an axis to reduce has length 0; this reduction needs at least one value")

    def _to_new(
        self, monoid: Monoid, sizes: Extent, inputs: Arrays, dtypes: Sequence, count: int, positions: Any = None
    ) -> States:
        outputs = tuple(np.empty(sizes.result, dtype) for dtype in dtypes)
        layout.fill(monoid, self.slots, sizes, inputs, outputs, count, positions)
        return outputs
