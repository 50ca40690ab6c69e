"""Run a typed reduction: whole, or in stages for data that comes in parts."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.cpu import target as targets
from oddmul.cpu.reduction.plan import Plan
from oddmul.monoid import Monoid, widened
from oddmul.reduce import layout
from oddmul.reduce.layout import Extent, Shape

Arrays = tuple[np.ndarray, ...]


def operand(x: Any, name: str) -> np.ndarray:
    if arrays.is_tensor(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(f"{name} requires gradients, which a reduction does not give; pass {name}.detach()")
    return arrays.to_numpy(x, name)


class Stages:
    """A reduction on given dtypes. Reduce each part of the data with `read`, then `combine`, then `write`.

    States are tuples of NumPy arrays, in which the reduced axes stay at size 1. Get one from `Reducer.stages`.
    """

    def __init__(
        self,
        monoid: Monoid,
        slots: np.ndarray,
        input_dtypes: tuple[np.dtype, ...],
        result_dtypes: tuple[np.dtype, ...],
        several: bool,
        needs_values: bool,
    ) -> None:
        self._monoid, self._slots, self._input_dtypes = monoid, slots, input_dtypes
        self.state_dtypes, self.result_dtypes = monoid.state, result_dtypes
        self.several, self.needs_values, self.uses_position = several, needs_values, monoid.uses_position

    def read(self, *parts: Any, axis: Any = None, start: Shape | None = None, shape: Shape | None = None) -> Arrays:
        """The states of one part, which begins at index `start` of a whole that has `shape`."""
        inputs = self._checked(parts, self._input_dtypes, "arrays")
        sizes = layout.extent(tuple(x.shape for x in inputs), layout.hashable_axis(axis), True)
        positions = None
        if self.uses_position:
            start, shape = start or (0,) * len(sizes.whole), shape or sizes.whole
            if not len(start) == len(shape) == len(sizes.whole):
                raise ValueError(f"start is {start} and shape is {shape}; give each {len(sizes.whole)} numbers")
            strides = layout.position_strides(tuple(shape), sizes.axes)
            positions = int(sum(map(operator.mul, start, strides))), strides
        return self._to_new(self._monoid.to_states(), sizes, inputs, self.state_dtypes, sizes.length, positions)

    def combine(self, states: Sequence[Any], axis: Any = None) -> Arrays:
        """Join the states that lie along `axis`."""
        inputs = self._checked(states, self.state_dtypes, "states")
        sizes = layout.extent(tuple(x.shape for x in inputs), layout.hashable_axis(axis), True)
        return self._to_new(self._monoid.from_states().to_states(), sizes, inputs, self.state_dtypes, sizes.length)

    def write(self, states: Sequence[Any], count: int) -> Any:
        """The result for each state, given how many values it stands for."""
        inputs = self._checked(states, self.state_dtypes, "states")
        self._require_values(count)
        sizes = layout.extent(tuple(x.shape for x in inputs), (), True)
        results = self._to_new(self._monoid.from_states(), sizes, inputs, self.result_dtypes, operator.index(count))
        return results if self.several else results[0]

    def _checked(self, given: Sequence[Any], dtypes: tuple[np.dtype, ...], name: str) -> Arrays:
        inputs = tuple(operand(x, name) for x in given)
        if [widened(x.dtype) for x in inputs] != list(map(widened, dtypes)):
            raise TypeError(f"the {name} have dtypes {[x.dtype for x in inputs]}; these stages need {list(dtypes)}")
        return inputs

    def _require_values(self, count: int) -> None:
        if self.needs_values and not count:
            raise ValueError("an axis to reduce has length 0; this reduction needs at least one value")

    def _to_new(
        self, monoid: Monoid, sizes: Extent, inputs: Arrays, dtypes: Sequence, count: int, positions: Any = None
    ) -> Arrays:
        outputs = tuple(np.empty(sizes.result, dtype) for dtype in dtypes)
        self._fill(monoid, sizes, inputs, outputs, count, positions)
        return outputs

    def _fill(
        self, monoid: Monoid, sizes: Extent, inputs: Arrays, outputs: Arrays, count: int, positions: Any = None
    ) -> None:
        if not outputs[0].size:
            return
        if not sizes.length:
            monoid, inputs = monoid.from_nothing(), (np.zeros((), np.uint8),)
            sizes, positions = Extent(sizes.result, (), sizes.result, 1), None
        self._plan(monoid, sizes, inputs, outputs, positions).run(self._slots, inputs, outputs, count)

    @staticmethod
    def _plan(monoid: Monoid, sizes: Extent, inputs: Arrays, outputs: Arrays, positions: Any = None) -> Plan:
        forms = tuple([(x.shape, x.strides, x.dtype) for x in inputs])
        places = tuple([(x.strides, x.dtype) for x in outputs])
        return layout.plan(targets.current(), monoid, sizes, forms, places, positions)

    def workspace_bytes(self, inputs: Arrays, sizes: Extent) -> int:
        """What `whole` allocates for partial states."""
        if 0 in sizes.whole:
            return 0
        outputs = tuple(np.broadcast_to(np.empty((), dtype), sizes.result) for dtype in self.result_dtypes)
        return self._plan(self._monoid, sizes, inputs, outputs).workspace_bytes

    def whole(self, inputs: Arrays, sizes: Extent, out: Any, tensor: bool, progress: bool) -> Any:
        """All the stages at once, for `Reducer`."""
        self._require_values(sizes.length)
        if out is None:
            outputs = tuple([np.empty(sizes.result, dtype) for dtype in self.result_dtypes])
            outs: list[Any] = [None] * len(outputs)
            given = outs
        else:
            outs, given = self._outs(out, sizes.result)
            outputs = tuple(
                arrays.result_buffer(x if x.dtype.isnative else None, x.shape, x.dtype.newbyteorder("="), *inputs)
                for x in given
            )
        with cpu.running(progress, outputs[0].size * sizes.length, tensor):
            self._fill(self._monoid, sizes, inputs, outputs, sizes.length)
        results = [_deliver(*each, tensor) for each in zip(outputs, outs, given)]
        return tuple(results) if self.several else results[0]

    def _outs(self, out: Any, shape: Shape) -> tuple[list, list]:
        """The user's `out` as a list, and the arrays behind it."""
        outs = list(out) if isinstance(out, tuple) else [out]
        if len(outs) != len(self.result_dtypes):
            raise ValueError(f"out holds {len(outs)}; pass a tuple of {len(self.result_dtypes)}, one for each result")
        given = [arrays.numeric_out(x, shape) for x in outs]
        for i, (array, dtype) in enumerate(zip(given, self.result_dtypes)):
            if not np.can_cast(widened(dtype), widened(array.dtype), "same_kind"):
                raise TypeError(f"out has dtype {array.dtype}; the result needs {dtype}, or another size of it")
            if any(np.shares_memory(array, other) for other in given[:i]):
                raise ValueError("the arrays in out overlap; give each result memory of its own")
        return outs, given


def _deliver(result: np.ndarray, out: Any, array: np.ndarray | None, tensor: bool) -> Any:
    if tensor and out is None and result.dtype == arrays.BFLOAT16:
        return arrays.to_tensor(result.view(np.int16)).view(sys.modules["torch"].bfloat16)
    return arrays.deliver(result, out, array, tensor)
