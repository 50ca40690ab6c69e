"""The products over pairs: `out[target] += features[source] @ weights[offset]`, and the weights' gradient.

Rows are gathered straight into the operands of `tl.dot`. Their numbers are loaded one turn of the loop ahead, so that
the compiler can pipeline the rows themselves as deeply as it would a dense product's. A turn has fewer of them than
there are threads, or Triton would pass them through shared memory and wait for them at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oddmul.gpu.launch import blocks, launch, power_of_two
from oddmul.gpu.sparse import pieces
from oddmul.gpu.sparse.operands import sums
from oddmul.gpu.sparse.pairs import Pairs


@triton.jit
def _steps(
    operands: tl.tuple,
    steps: tl.tuple,
    lane: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tensor:
    """The sums of some rows of a tile. If `CAREFUL`, a step leaves alone the rows that have no source in it."""
    chunks: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    features, weights, real = operands
    taps, sources, first, stop, mirror = steps
    total = sums(features, (lane.shape[0], real.shape[0]))
    step = tl.where(first < stop, first, 0)
    source, tap = tl.load(sources + step * HEIGHT + lane), tl.load(taps + step)
    for turn in range(first * chunks, stop * chunks):
        k, present = turn % chunks * DEPTH + tl.arange(0, DEPTH).to(tl.int64), (source >= 0)[:, None]
        at = features + source.to(tl.int64)[:, None] * (GROUPS * INPUTS) + k[None, :]
        x = tl.load(at, present & (k < INPUTS)[None, :], 0)
        at = weights + tl.abs(mirror - tap).to(tl.int64) * TAP_STRIDE + k[:, None] * INPUT_STRIDE
        w = tl.load(at, (k < INPUTS)[:, None] & real[None, :], 0)
        step = tl.minimum((turn + 1) // chunks, stop - 1)
        source, tap = tl.load(sources + step * HEIGHT + lane), tl.load(taps + step)
        added = tl.dot(x, w, total, input_precision=PRECISION, out_dtype=total.dtype)
        total = tl.where(present, added, total) if CAREFUL else added
    return total


@triton.jit
def _store(
    out: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    total: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    j: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    if bias is not None:
        total += tl.load(bias + group * OUTPUTS + j, j < OUTPUTS, 0).to(total.dtype)[None, :]
    row = tl.load(order + places, places < rows, 0)
    at = out + row[:, None] * (GROUPS * OUTPUTS) + group * OUTPUTS + j[None, :]
    tl.store(at, total.to(out.dtype.element_ty), (places < rows)[:, None] & (j < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["rows", "mirror"])
def _convolve(
    out: tl.tensor,
    features: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    stops: tl.tensor,
    taps: tl.tensor,
    sources: tl.tensor,
    rows: tl.tensor,
    mirror: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns `WIDTH` output channels of one group, in one tile."""
    across: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, HEIGHT)
    tile, group = program // (GROUPS * across), program // across % GROUPS
    j = program % across * WIDTH + tl.arange(0, WIDTH)
    steps = taps, sources, tl.load(stops + tile - 1, tile > 0, 0), tl.load(stops + tile), mirror
    operands = features + group * INPUTS, weights + group * STRIDES[1] + j[None, :] * STRIDES[3], j < OUTPUTS

    total = _steps(operands, steps, lane, GROUPS, INPUTS, STRIDES[0], STRIDES[2], HEIGHT, DEPTH, PRECISION, False)
    # A row with no source at a step reads zeros, which an infinite weight turns into NaN. Then the tile is done again,
    # a few rows at a time so that it needs no more registers.
    if tl.max((total != total).to(tl.int32)) == 0:
        _store(out, bias, order, total, tile * HEIGHT + lane, rows, group, j, GROUPS, OUTPUTS)
    else:
        for start in range(0, HEIGHT, 16):
            few = start + tl.arange(0, 16)
            again = _steps(operands, steps, few, GROUPS, INPUTS, STRIDES[0], STRIDES[2], HEIGHT, 16, PRECISION, True)
            _store(out, bias, order, again, tile * HEIGHT + few, rows, group, j, GROUPS, OUTPUTS)


@triton.jit(do_not_specialize=["offsets", "rows", "shift"])
def _correlate(
    parts: tl.tensor,
    features: tl.tensor,
    gradient: tl.tensor,
    cells: tl.tensor,
    sources: tl.tensor,
    bounds: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    shift: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns `HEIGHT` by `WIDTH` weights of one group, for one piece. Only real pairs are multiplied."""
    across: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    down: tl.constexpr = (INPUTS + HEIGHT - 1) // HEIGHT
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)
    i, j = program // across % down * HEIGHT + tl.arange(0, HEIGHT), program % across * WIDTH + tl.arange(0, WIDTH)
    matrix = program // (down * across)
    offset, start, size = pieces.locate(matrix // GROUPS, bounds, offsets, shift)
    features += matrix % GROUPS * INPUTS + i[:, None]
    gradient += matrix % GROUPS * OUTPUTS + j[None, :]

    total = sums(features, (HEIGHT, WIDTH))
    source, cell = tl.load(sources + start + lane, lane < size, 0), tl.load(cells + start + lane, lane < size, 0)
    for done in range(0, size, DEPTH):
        real = done + lane < size
        at = features + source.to(tl.int64)[None, :] * (GROUPS * INPUTS)
        x = tl.load(at, real[None, :] & (i < INPUTS)[:, None], 0)
        at = gradient + (cell - offset * rows)[:, None] * (GROUPS * OUTPUTS)
        g = tl.load(at, real[:, None] & (j < OUTPUTS)[None, :], 0)
        ahead = done + DEPTH + lane
        source = tl.load(sources + start + ahead, ahead < size, 0)
        cell = tl.load(cells + start + ahead, ahead < size, 0)
        total = tl.dot(x, g, total, input_precision=PRECISION, out_dtype=total.dtype)
    parts += (matrix * INPUTS + i[:, None]) * OUTPUTS + j[None, :]
    tl.store(parts, total, (i < INPUTS)[:, None] & (j < OUTPUTS)[None, :])


def _precision(features: Tensor) -> str | None:
    """None lets Triton use TF32, where the GPU has it."""
    return None if features.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def _limits(features: Tensor) -> tuple[int, int]:
    """The widest tile, and the most terms in a turn. Without a matrix unit, operands take up registers."""
    if features.itemsize == 2:
        return 128, 64
    return (64, 16) if _precision(features) else (128, 32)


def convolve(features: Tensor, weights: Tensor, bias: Tensor | None, pairs: Pairs) -> Tensor:
    """`weights` is (offsets, groups, inputs, outputs), with any strides and the features' dtype."""
    (_, groups, inputs, outputs), tiles, rows = weights.shape, pairs.table.tiles, pairs.table.rows
    (widest, deepest), height = _limits(features), tiles.sources.shape[1]
    out, width = features.new_empty(rows, groups * outputs), power_of_two(outputs, 16, widest)
    launch(
        _convolve,
        len(tiles.stops) * groups * blocks(outputs, width),
        *(out, features, weights, bias, *tiles, rows, pairs.mirror),
        GROUPS=groups,
        INPUTS=inputs,
        OUTPUTS=outputs,
        STRIDES=tuple(stride * (size > 1) for size, stride in zip(weights.shape, weights.stride())),
        HEIGHT=height,
        WIDTH=width,
        DEPTH=power_of_two(inputs, 16, deepest),
        PRECISION=_precision(features),
        num_warps=height // 16,
    )
    return out


def weight_gradient(features: Tensor, gradient: Tensor, pairs: Pairs, groups: int) -> Tensor:
    """(offsets, groups, inputs, outputs), in the type of the sums."""
    inputs, outputs, (widest, deepest) = features.shape[1] // groups, gradient.shape[1] // groups, _limits(features)
    height, width = power_of_two(inputs, 16, widest), power_of_two(outputs, 16, widest)
    programs, warps = groups * blocks(inputs, height) * blocks(outputs, width), 8 if height * width > 64 * 128 else 4
    cut = pieces.cut(pairs, features, (groups, inputs, outputs), programs * warps)
    launch(
        _correlate,
        len(cut.parts) * programs,
        *(cut.parts, features, gradient, *cut.arguments),
        GROUPS=groups,
        INPUTS=inputs,
        OUTPUTS=outputs,
        HEIGHT=height,
        WIDTH=width,
        DEPTH=deepest,
        PRECISION=_precision(features),
        num_warps=warps,
    )
    return pieces.added(cut, pairs)
