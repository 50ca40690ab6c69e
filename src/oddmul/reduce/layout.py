"""Check a call's axes and shapes, and describe its arrays to the planner. The answers are remembered."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from oddmul import arrays
from oddmul.cpu import target as targets
from oddmul.cpu.reduction import plan as planning
from oddmul.cpu.target import Target
from oddmul.folding import Axis, Problem
from oddmul.monoid import Monoid, widened

Arrays = Sequence[np.ndarray]
Shape = tuple[int, ...]
Form = tuple[Shape, Shape, np.dtype]  # an array's shape, strides and dtype
Place = tuple[Shape, np.dtype]  # an output's strides and dtype


class Extent(NamedTuple):
    whole: Shape  # of the inputs, once broadcast
    axes: Shape  # those to reduce, ascending
    result: Shape
    length: int  # the values in each result


def real_dtype(dtype: Any) -> np.dtype:
    if str(dtype) == "torch.bfloat16":
        return arrays.BFLOAT16
    known = arrays.to_dtype(dtype).newbyteorder("=")
    if widened(known).kind not in "biuf" or known.itemsize > 8:
        raise TypeError(f"dtype is {known}; pass booleans, integers or floats of up to 64 bits")
    return known


def hashable_axis(axis: Any) -> int | Shape | None:
    if axis is None or type(axis) is int:
        return axis
    axes = axis if isinstance(axis, tuple | list) else [axis]
    try:
        if not any(isinstance(x, bool) for x in axes):
            return tuple(map(operator.index, axes))
    except TypeError:
        pass
    raise TypeError(f"axis is {axis!r}; pass None, a whole number or a tuple of them")


@lru_cache(maxsize=1024)
def extent(shapes: tuple[Shape, ...], axis: int | Shape | None, keepdims: bool) -> Extent:
    try:
        whole = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the arrays have shapes {shapes}; they must broadcast against each other") from None
    rank = len(whole)
    named = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    if not all(-rank <= i < rank for i in named):
        raise np.exceptions.AxisError(f"axis is {axis} and the shape is {whole}; name axes that the array has")
    axes = tuple(sorted({i % rank for i in named}))
    if len(axes) < len(named):
        raise ValueError(f"axis is {axis}; name each axis only once")
    result = tuple(1 if i in axes else size for i, size in enumerate(whole) if keepdims or i not in axes)
    return Extent(whole, axes, result, math.prod(whole[i] for i in axes))


def forms(inputs: Arrays) -> tuple[Form, ...]:
    return tuple([(x.shape, x.strides, x.dtype) for x in inputs])


def new_places(sizes: Extent, dtypes: Sequence[np.dtype]) -> tuple[Place, ...]:
    """Of results in C order."""
    steps = [math.prod(sizes.result[i + 1 :]) for i in range(len(sizes.result))]
    return tuple((tuple(step * dtype.itemsize for step in steps), dtype) for dtype in dtypes)


def position_strides(shape: Shape, axes: Shape) -> Shape:
    """Positions count through the reduced axes in C order."""
    return tuple(math.prod(shape[j] for j in axes if j > i) * (i in axes) for i in range(len(shape)))


def problem(
    monoid: Monoid,
    sizes: Extent,
    inputs: tuple[Form, ...],
    outputs: tuple[Place, ...],
    positions: tuple[int, Shape] | None = None,
) -> Problem:
    """`positions`, for a part of an array, are its first and their strides."""
    whole, axes = sizes.whole, sizes.axes
    first, steps = positions or (0, position_strides(whole, axes))
    operands = [
        (0,) * (len(whole) - len(shape)) + tuple(stride * (size > 1) for size, stride in zip(shape, strides))
        for shape, strides, _ in inputs
    ]
    operands.append(steps if monoid.uses_position else (0,) * len(whole))
    for strides, _ in outputs:
        kept = iter(stride for i, stride in enumerate(strides) if len(strides) < len(whole) or i not in axes)
        operands.append(tuple(0 if i in axes else next(kept) for i in range(len(whole))))
    every = [Axis(size, strides) for size, strides in zip(whole, zip(*operands))]
    return Problem(
        monoid,
        [dtype for *_, dtype in inputs],
        [dtype for _, dtype in outputs],
        [axis for i, axis in enumerate(every) if i not in axes],
        [every[i] for i in axes],
        (0,) * len(inputs) + (first,) + (0,) * len(outputs),
    )


@lru_cache(maxsize=1024)
def plan(target: Target, *description: Any) -> planning.Plan:
    """The CPU's plan for a `problem`."""
    return planning.plan(target, problem(*description))


def fill(
    monoid: Monoid, slots: np.ndarray, sizes: Extent, inputs: Arrays, outputs: Arrays, count: int, positions: Any = None
) -> None:
    """Reduce `inputs` into `outputs`, either of which may be empty."""
    if not outputs[0].size:
        return
    if not sizes.length:
        monoid, inputs = monoid.from_nothing(), [np.zeros((), np.uint8)]
        sizes, positions = Extent(sizes.result, (), sizes.result, 1), None
    places = tuple((x.strides, x.dtype) for x in outputs)
    plan(targets.current(), monoid, sizes, forms(inputs), places, positions).run(slots, inputs, outputs, count)
