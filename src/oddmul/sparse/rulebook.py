"""Rulebooks: which input row meets which output row at each offset of a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oddmul.arrays import gpu_of, is_tensor, on_gpu, require_cpu, to_integer, untraced
from oddmul.cpu.sparse.pairs import BLOCK, Pairs
from oddmul.extras import require
from oddmul.sparse.checks import REACH, integers, kernels, per_axis, result, running

_MOST_OFFSETS = 2**20


def strided_shape(shape: Iterable[int], *geometry: Iterable[int]) -> tuple[int, ...]:
    """The output grid for a kernel size, stride, padding and dilation. A kernel that does not fit leaves 0."""
    return tuple(max(0, (n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, s, p, d in zip(shape, *geometry))


def transposed_shape(shape: Iterable[int], *geometry: Iterable[int]) -> tuple[int, ...]:
    """The output grid for a kernel size, stride, padding, dilation and output padding."""
    return tuple(max(0, (n - 1) * s - 2 * p + d * (k - 1) + 1 + more) for n, k, s, p, d, more in zip(shape, *geometry))


class CheckedSites:
    """A user's sites, checked. `extent` has a lower and an upper bound for each column."""

    def __init__(self, sites: Any, shape: Any = None, extent: list[list[int]] | None = None) -> None:
        if isinstance(sites, CheckedSites):
            sites, extent = sites.given, sites.extent
        self.given: Any = sites
        self.array, self.tensor = integers(sites, "sites"), is_tensor(sites)
        if self.array.ndim != 2 or not 2 <= self.array.shape[1] <= 5:
            found = tuple(self.array.shape)
            raise ValueError(f"sites has shape {found}; pass rows of a batch number and 1 to 4 coordinates")
        self.axes, self.kernels = self.array.shape[1] - 1, kernels(self.array)
        self.extent: list[list[int]] = extent or self.kernels.extent(self.array)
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
    forward: Any  # the back end's `Pairs`
    backward: Any

    @staticmethod
    @untraced
    def submanifold(sites: Any, kernel_size: Any = 3, dilation: Any = 1) -> Rulebook:
        """Outputs lie on the inputs' sites, row for row. The kernel is centred as by torch's `padding="same"`."""
        given = CheckedSites(sites)
        kernel, _, _, dilations = given.geometry(kernel_size, 1, 0, dilation)
        taps = [[0], *([k * d - (size - 1) * d // 2 for k in range(size)] for size, d in zip(kernel, dilations))]
        given.require_reach(taps, [1] * len(taps))
        count, symmetric = len(given.array), all(axis[0] == -axis[-1] for axis in taps)
        with running(given.array, given.tensor):
            forward = given.kernels.submanifold(given.array, given.extent, taps)
            backward = forward.mirrored() if symmetric else given.kernels.reverse(forward, count, count)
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
        inputs, outputs = *per_axis(inputs, "inputs", 1, 0), *per_axis(outputs, "outputs", 1, 0)
        given = {f"pairs[{offset}]": rows for offset, rows in enumerate(pairs)}
        if not 0 < len(given) <= _MOST_OFFSETS:
            found = f"has {len(given)} offsets" if given else "is empty"
            raise ValueError(f"pairs {found}; pass an array of (input row, output row) for each of 1 to 2**20 offsets")
        gpu_of(**given)
        lists = [_pair_list(rows, name, inputs, outputs) for name, rows in given.items()]
        with running(lists[0], is_tensor(given["pairs[0]"])):
            forward, backward = kernels(lists[0]).from_lists(lists, inputs, outputs)
        return Rulebook(inputs, outputs, (len(lists),), None, None, forward, backward)

    def inverse(self) -> Rulebook:
        """From the outputs back to the inputs' rows, with each pair at the offset that it had."""
        return Rulebook(self.outputs, self.inputs, self.kernel_size, None, None, self.backward, self.forward)

    @property
    def offsets(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def device(self) -> Any:
        """The GPU that holds it, or None."""
        return self.forward.device

    @untraced
    def to(self, device: Any) -> Rulebook:
        """The same rulebook for tensors on `device`."""
        require("torch")
        import torch

        place = torch.empty(0, device=device)
        if not on_gpu(place):
            require_cpu(place.device, "device")
        if self.device == (place.device if on_gpu(place) else None):
            return self
        lists = self.pairs()
        together = torch.cat([torch.as_tensor(rows) for rows in lists]).to(device)  # one transfer
        moved = Rulebook.from_pairs(together.split([len(rows) for rows in lists]), self.inputs, self.outputs)
        sites = None if self.sites is None else torch.as_tensor(self.sites, device=device)
        return replace(moved, kernel_size=self.kernel_size, sites=sites, shape=self.shape)

    @untraced
    def pairs(self) -> list[Any]:
        """What `from_pairs` takes: for each offset, in C order, a new array of (input row, output row)."""
        return self.forward.by_offset()

    def __repr__(self) -> str:
        counts = f"{self.inputs} inputs, {self.outputs} outputs, {self.offsets} offsets, {self.forward.size} pairs"
        return f"<Rulebook: {counts}{f', on {self.device}' if self.device else ''}>"


def require_rulebook(rulebook: Any, **operands: Any) -> None:
    """And that it lies where the operands do."""
    if not isinstance(rulebook, Rulebook):
        raise TypeError(f"rulebook is a {type(rulebook).__name__}; make one with oddmul.sparse.Rulebook's methods")
    if (device := gpu_of(**operands)) != rulebook.device:
        raise ValueError(
            f"features is on {device or 'the host'} and rulebook is on {rulebook.device or 'the host'}; "
            "build it from sites on that device, or move it with .to(device)"
        )


def identity(operand: Any) -> Rulebook:
    """The rulebook in which each of an operand's rows meets only itself."""
    rows = operand.shape[0] if operand.ndim else 0
    pairs = kernels(operand).identity(rows, operand.device)
    return Rulebook(rows, rows, (1,), None, None, pairs, pairs)


def put_together(*parts: Any) -> Rulebook:
    """From the rows and groups of a CPU rulebook's two directions, then its inputs and outputs."""
    return Rulebook(parts[4], parts[5], tuple(parts[1].shape[:1]), None, None, Pairs(*parts[:2]), Pairs(*parts[2:4]))


def require_sound(rulebook: Rulebook) -> None:
    """Check what was `put_together`, so that no kernel can reach outside an array."""
    sizes = to_integer(rulebook.inputs, "inputs", 0), to_integer(rulebook.outputs, "outputs", 0)
    for side, (rows, groups), ends in ("", rulebook.forward, sizes), ("back_", rulebook.backward, sizes[::-1]):
        if rows.shape[1:] != (2,) or rows.dtype not in (np.int32, np.int64):
            raise ValueError(f"{side}rows is {rows.dtype} of shape {rows.shape}; pass a rulebook's own")
        if groups.shape != (max(rulebook.offsets, 1), -(-ends[1] // BLOCK), 2) or groups.dtype != np.int64:
            raise ValueError(f"{side}groups is {groups.dtype} of shape {groups.shape}; pass a rulebook's own")
        _pair_list(rows, f"{side}rows", *ends)
        starts, stops = groups.reshape(-1, 2).T
        if ((starts < 0) | (starts > stops) | (stops > len(rows))).any():
            raise ValueError(f"{side}groups reaches outside {side}rows; pass a rulebook's own")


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
    ends = [
        (end * up + pick(axis)) // down
        for pick, side in zip((min, max), given.extent)
        for end, axis, up, down in zip(side, taps, ups, downs)
    ]
    dtype = np.dtype("int32" if given.array.itemsize == 4 and -(2**31) <= min(ends) <= max(ends) < 2**31 else "int64")
    with running(given.array, given.tensor):
        sites, backward = given.kernels.spread(given.array, given.extent, taps, ups, downs, stops, dtype)
        forward = given.kernels.reverse(backward, len(sites), count)
    return Rulebook(count, len(sites), kernel, result(sites, given.tensor), grid, forward, backward)


def _pair_list(given: Any, name: str, inputs: int, outputs: int) -> Any:
    array = integers(given, name)
    if 0 in array.shape:
        return kernels(array).converted(array.reshape(0, 2), np.dtype("int32"))
    if array.ndim != 2 or array.shape[1] != 2:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; pass rows of (input row, output row)")
    for low, high, count, side in zip(*kernels(array).extent(array), (inputs, outputs), ("input", "output")):
        if low < 0 or high >= count:
            raise ValueError(f"{name} names {side} row {low if low < 0 else high}; pass rows from 0 to {count - 1}")
    return array
