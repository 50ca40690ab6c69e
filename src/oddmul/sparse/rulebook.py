"""Rulebooks: which input row meets which output row at each offset of a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oddmul import cpu
from oddmul.arrays import is_tensor, untraced
from oddmul.cpu.sparse import keys, rulebooks
from oddmul.sparse.checks import REACH, integers, per_axis, result, whole
from oddmul.sparse.pairs import Pairs

_MOST_OFFSETS = 2**20


def strided_shape(shape: Iterable[int], *geometry: Iterable[int]) -> tuple[int, ...]:
    """The output grid for a kernel size, stride, padding and dilation. A kernel that does not fit leaves 0."""
    return tuple(max(0, (n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, s, p, d in zip(shape, *geometry))


def transposed_shape(shape: Iterable[int], *geometry: Iterable[int]) -> tuple[int, ...]:
    """The output grid for a kernel size, stride, padding, dilation and output padding."""
    return tuple(max(0, (n - 1) * s - 2 * p + d * (k - 1) + 1 + more) for n, k, s, p, d, more in zip(shape, *geometry))


class CheckedSites:
    """A user's sites, checked, with the lowest and highest of each column."""

    def __init__(self, sites: Any, shape: Any = None) -> None:
        self.array, self.tensor = integers(sites, "sites"), is_tensor(sites)
        if self.array.ndim != 2 or not 2 <= self.array.shape[1] <= 5:
            raise ValueError(f"sites has shape {self.array.shape}; pass rows of a batch number and 1 to 4 coordinates")
        self.axes, self.extent = self.array.shape[1] - 1, keys.extent(self.array)
        self.shape = None if shape is None else per_axis(shape, "shape", self.axes, 0)
        for axis, (low, high, size) in enumerate(zip(*(ends[1:] for ends in self.extent), self.shape or ())):
            if len(self.array) and (low < 0 or high >= size):
                raise ValueError(
                    f"sites run from {low} to {high} along axis {axis}, outside shape {self.shape}; "
                    "leave out shape for a grid without edges"
                )

    def geometry(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[tuple[int, ...]]:
        given = (
            ("kernel_size", kernel_size, 1),
            ("stride", stride, 1),
            ("padding", padding, 0),
            ("dilation", dilation, 1),
        )
        geometry = [per_axis(value, name, self.axes, lowest) for name, value, lowest in given]
        if math.prod(geometry[0]) > _MOST_OFFSETS:
            raise ValueError(f"kernel_size is {kernel_size!r}; pass a kernel of at most 2**20 offsets")
        return geometry

    def require_reach(self, taps: Sequence[Sequence[int]], ups: Sequence[int]) -> None:
        for low, high, axis, up in zip(*self.extent, taps, ups):
            if (far := max(-low, high) * up + max(map(abs, axis))) > REACH:
                raise ValueError(f"sites and the kernel reach coordinate {far}; keep within 2**59 of 0")


@dataclass(frozen=True, eq=False, repr=False)
class Rulebook:
    """The pairs of rows that a convolution joins. Make one with the four static methods, and reuse it freely.

    Sites are rows of integers: a batch number, then 1 to 4 coordinates. A site may come more than once.
    """

    inputs: int  # rows
    outputs: int
    kernel_size: tuple[int, ...]
    sites: Any  # of the outputs, where the rulebook made them; else None
    shape: tuple[int, ...] | None  # of the outputs' grid, if it has edges
    forward: Pairs
    backward: Pairs

    @staticmethod
    @untraced
    def submanifold(sites: Any, kernel_size: Any = 3, dilation: Any = 1) -> Rulebook:
        """Outputs lie on the inputs' sites, row for row. The kernel is centred as by torch's `padding="same"`."""
        given = CheckedSites(sites)
        kernel, _, _, dilations = given.geometry(kernel_size, 1, 0, dilation)
        taps = [[0], *([k * d - (size - 1) * d // 2 for k in range(size)] for size, d in zip(kernel, dilations))]
        given.require_reach(taps, [1] * len(taps))
        count, symmetric = len(given.array), all(axis[0] == -axis[-1] for axis in taps)
        with cpu.running(tensors=given.tensor):
            forward = Pairs(*rulebooks.submanifold(given.array, given.extent, taps))
            backward = forward.mirrored() if symmetric else Pairs(*rulebooks.reverse(forward, count, count))
        return Rulebook(count, count, kernel, None, None, forward, backward)

    @staticmethod
    @untraced
    def strided(
        sites: Any, kernel_size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, *, shape: Any = None
    ) -> Rulebook:
        """There is an output wherever `output * stride = input + padding - k * dilation`, within any `shape`'s grid."""
        given = CheckedSites(sites, shape)
        kernel, strides, paddings, dilations = geometry = given.geometry(kernel_size, stride, padding, dilation)
        taps = [[p - k * d for k in range(size)] for size, p, d in zip(kernel, paddings, dilations)]
        grid = given.shape and strided_shape(given.shape, *geometry)
        return _spread(given, taps, (1,) * given.axes, strides, grid)

    @staticmethod
    @untraced
    def transposed(
        sites: Any,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        *,
        shape: Any = None,
        output_padding: Any = 0,
    ) -> Rulebook:
        """There is an output at each `input * stride - padding + k * dilation`, within any `shape`'s grid."""
        given = CheckedSites(sites, shape)
        kernel, strides, paddings, dilations = geometry = given.geometry(kernel_size, stride, padding, dilation)
        taps = [[k * d - p for k in range(size)] for size, p, d in zip(kernel, paddings, dilations)]
        more = per_axis(output_padding, "output_padding", given.axes, 0)
        grid = given.shape and transposed_shape(given.shape, *geometry, more)
        return _spread(given, taps, strides, (1,) * given.axes, grid)

    @staticmethod
    @untraced
    def from_pairs(pairs: Iterable[Any], inputs: int, outputs: int) -> Rulebook:
        """`pairs` has an array for each offset, whose rows are (input row, output row). Every pair is added."""
        inputs, outputs = whole(inputs, "inputs", 0), whole(outputs, "outputs", 0)
        given = list(pairs)
        lists = [_pair_list(rows, f"pairs[{offset}]", inputs, outputs) for offset, rows in enumerate(given)]
        if not lists:
            raise ValueError("pairs is empty; pass an array of (input row, output row) for each offset")
        ends = np.cumsum([0, *map(len, lists)])
        ungrouped = np.concatenate(lists), np.stack([ends[:-1], ends[1:]], axis=1)[:, None]
        with cpu.running(tensors=is_tensor(given[0])):
            backward = Pairs(*rulebooks.reverse(ungrouped, inputs, outputs))
            forward = Pairs(*rulebooks.reverse(backward, outputs, inputs))
        return Rulebook(inputs, outputs, (len(lists),), None, None, forward, backward)

    def inverse(self) -> Rulebook:
        """From the outputs back to the inputs' rows, with each pair at the offset that it had."""
        return Rulebook(self.outputs, self.inputs, self.kernel_size, None, None, self.backward, self.forward)

    @property
    def offsets(self) -> int:
        return math.prod(self.kernel_size)

    @untraced
    def pairs(self) -> list[np.ndarray]:
        """What `from_pairs` takes: for each offset, in C order, a new array of (input row, output row)."""
        return [self.forward.listed(slice(offset, offset + 1)) for offset in range(self.offsets)]

    def __repr__(self) -> str:
        count = np.diff(self.forward.groups).sum()
        return f"<Rulebook: {self.inputs} inputs, {self.outputs} outputs, {self.offsets} offsets, {count} pairs>"


def require_rulebook(rulebook: Any) -> None:
    if not isinstance(rulebook, Rulebook):
        raise TypeError(f"rulebook is a {type(rulebook).__name__}; make one with oddmul.sparse.Rulebook's methods")


def _spread(
    given: CheckedSites,
    taps: list[list[int]],
    ups: tuple[int, ...],
    downs: tuple[int, ...],
    grid: tuple[int, ...] | None,
) -> Rulebook:
    kernel, count = tuple(map(len, taps)), len(given.array)
    taps, ups, downs, stops = [[0], *taps], (1, *ups), (1, *downs), (None, *(grid or [None] * given.axes))
    given.require_reach(taps, ups)
    with cpu.running(tensors=given.tensor):
        sites, backward = rulebooks.spread(given.array, given.extent, taps, ups, downs, stops)
        forward = rulebooks.reverse(backward, len(sites), count)
    return Rulebook(count, len(sites), kernel, result(sites, given.tensor), grid, Pairs(*forward), Pairs(*backward))


def _pair_list(given: Any, name: str, inputs: int, outputs: int) -> np.ndarray:
    array = integers(given, name)
    if not array.size:
        return np.empty((0, 2), np.int32)
    if array.ndim != 2 or array.shape[1] != 2:
        raise ValueError(f"{name} has shape {array.shape}; pass rows of (input row, output row)")
    for low, high, count, side in zip(*keys.extent(array), (inputs, outputs), ("input", "output")):
        if low < 0 or high >= count:
            raise ValueError(f"{name} names {side} row {low if low < 0 else high}; pass rows from 0 to {count - 1}")
    return array
