"""Operations over pairs in which each channel meets only itself: depthwise convolution and pooling."""

import triton
import triton.language as tl
from torch import Tensor

from oddmul.gpu import elementary
from oddmul.gpu.launch import blocks, launch, power_of_two
from oddmul.gpu.sparse import pieces
from oddmul.gpu.sparse.operands import sums
from oddmul.gpu.sparse.pairs import Pairs

_TILE = 1024  # elements, so 8 to a thread
_CROWDED = 32  # pairs a cell, from which on a program's lanes share one target's pairs, as in pooling a whole scene


@triton.jit(do_not_specialize=["offsets", "rows", "mirror"])
def _fold(
    out: tl.tensor,
    features: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    mirror: tl.tensor,
    KIND: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The kinds, and what `first` and `second` are, are as in `cpu.sparse.channels`. Axes are target, pair, channel."""
    across: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)[None, :, None]
    row = program // across * HEIGHT + tl.arange(0, HEIGHT)[:, None, None]
    j = program % across * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    inside = (row < rows) & (j < CHANNELS)
    total, count = sums(features, (HEIGHT, DEPTH, WIDTH)), tl.zeros(row.shape, tl.int64)
    if KIND == "max":
        total -= float("inf")
    elif KIND == "winners":
        own = tl.load(first + row * CHANNELS + j, inside, 0).to(total.dtype)

    cell = row
    for offset in range(offsets):
        start = tl.load(starts + cell, row < rows, 0)
        size = tl.load(starts + cell + 1, row < rows, 0) - start
        cell, count = cell + rows, count + size
        for done in range(0, tl.max(size), DEPTH):
            real = done + lane < size
            source = tl.load(sources + start + done + lane, real, 0).to(tl.int64)
            x = tl.load(features + source * CHANNELS + j, real & inside, 0).to(total.dtype)
            if KIND == "weighted":
                x *= tl.load(first + tl.abs(mirror - offset).to(tl.int64) * CHANNELS + j, j < CHANNELS, 0)
            elif KIND == "shares":
                x = elementary.divide(x, tl.load(first + source, real, 1).to(total.dtype))
            elif KIND == "winners":
                best = tl.load(second + source * CHANNELS + j, real & inside, 0).to(total.dtype)
                x = tl.where((own == best) | (own != own), x, 0)
            total = tl.where(real, elementary.maximum(total, x) if KIND == "max" else total + x, total)

    if KIND == "max":  # `tl.max` would pass over a NaN
        known = total == total
        result = tl.max(tl.where(known, total, 0), 1, keep_dims=True)
        result = tl.where(count > 0, result + tl.sum(tl.where(known, 0, total), 1, keep_dims=True), 0)
    else:
        result = tl.sum(total, 1, keep_dims=True)
    if KIND == "mean":
        result = elementary.divide(result, tl.maximum(count, 1).to(total.dtype))
    if KIND == "weighted" and second is not None:
        result += tl.load(second + j, j < CHANNELS, 0).to(total.dtype)
    tl.store(out + row * CHANNELS + j, result.to(out.dtype.element_ty), inside)


def fold(
    kind: str, features: Tensor, pairs: Pairs, rows: int, first: Tensor | None = None, second: Tensor | None = None
) -> Tensor:
    """`first` and `second` are the contiguous tensors that the kind names."""
    table, channels = pairs.table, features.shape[1]
    out, crowded = features.new_empty(rows, channels), pairs.size >= _CROWDED * table.offsets * rows
    if out.numel():
        width = power_of_two(channels, 4, 16 if crowded else 128)
        height, depth = (1, _TILE // width) if crowded else (_TILE // width, 1)
        launch(
            _fold,
            blocks(rows, height) * blocks(channels, width),
            *(out, features.contiguous(), first, second, table.ordered[1], table.starts),
            *(table.offsets, rows, pairs.mirror),
            KIND=kind,
            CHANNELS=channels,
            HEIGHT=height,
            DEPTH=depth,
            WIDTH=width,
        )
    return out


@triton.jit(do_not_specialize=["offsets", "rows", "shift"])
def _depthwise_gradient(
    parts: tl.tensor,
    features: tl.tensor,
    gradient: tl.tensor,
    cells: tl.tensor,
    sources: tl.tensor,
    bounds: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    shift: tl.tensor,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    program, total = tl.program_id(0).to(tl.int64), sums(features, (DEPTH, WIDTH))
    piece, j = program // across, program % across * WIDTH + tl.arange(0, WIDTH)
    offset, start, size = pieces.locate(piece, bounds, offsets, shift)
    for done in range(0, size, DEPTH):
        pair = done + tl.arange(0, DEPTH)[:, None]
        source = tl.load(sources + start + pair, pair < size, 0).to(tl.int64)
        target = tl.load(cells + start + pair, pair < size, 0) - offset * rows
        mask = (pair < size) & (j < CHANNELS)[None, :]
        x = tl.load(features + source * CHANNELS + j[None, :], mask, 0).to(total.dtype)
        total = tl.fma(x, tl.load(gradient + target * CHANNELS + j[None, :], mask, 0).to(total.dtype), total)
    tl.store(parts + piece * CHANNELS + j, tl.sum(total, 0), j < CHANNELS)


def depthwise_gradient(features: Tensor, gradient: Tensor, pairs: Pairs) -> Tensor:
    """(offsets, channels), in the type of the sums."""
    channels, width = features.shape[1], power_of_two(features.shape[1], 4, 128)
    cut = pieces.cut(pairs, features, (channels,), blocks(channels, width))
    launch(
        _depthwise_gradient,
        len(cut.parts) * blocks(channels, width),
        *(cut.parts, features, gradient, *cut.arguments),
        CHANNELS=channels,
        DEPTH=2 * _TILE // width,
        WIDTH=width,
    )
    return pieces.added(cut, pairs)
