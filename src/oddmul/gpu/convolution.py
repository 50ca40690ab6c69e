"""±1 convolution as the bit product, with each patch gathered from the packed image as it is loaded."""

import torch
import triton
import triton.language as tl

from oddmul.gpu import counts, packing
from oddmul.gpu.counts import STEP, add_common_ones, tile_of
from oddmul.gpu.launch import blocks, launch
from oddmul.packed import Packed
from oddmul.window import Window


@triton.jit
def _tap(tap: tl.tensor, corner: tl.tuple, moves: tl.tuple, taps: tl.constexpr) -> tl.tuple:
    """Which pixel a tap of each patch reads, and whether that is in the image."""
    first, top, left, real = corner
    high, wide, down, across = moves
    row, column = top + tap // taps[1] * down, left + tap % taps[1] * across
    return first + row * wide + column, real & (row >= 0) & (row < high) & (column >= 0) & (column < wide)


@triton.jit(do_not_specialize=["n"])
def _convolve(
    images: tl.tuple,
    filters: tl.tuple,
    out: tl.tuple,
    n: tl.tensor,
    down: tl.tuple,
    across: tl.tuple,
    groups: tl.tensor,
    m: tl.tensor,
    channels: tl.constexpr,
    taps: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A tile is some of a group's `m` filters against some of the `n` patches of the whole batch."""
    size: tl.constexpr = (channels + 7) // 8
    count: tl.constexpr = taps[0] * taps[1]
    group = tl.program_id(0) % groups
    first, left = tile_of(tl.program_id(0) // groups, m, n, height, width)
    i, j = first + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :]
    image, y, x = j // across[1] // down[1], j // across[1] % down[1], j % across[1]
    corner = (image * groups + group) * down[0] * across[0], y * down[2] - down[3], x * across[2] - across[3], j < n
    moves, channel = (down[0], across[0], down[4], across[4]), group.to(tl.int64) * m + tl.minimum(i, m - 1)
    both = tl.zeros((height, width), tl.int32)
    for start in range(0, count * size, STEP):
        k = start + tl.arange(0, STEP)
        pixel, inside = _tap(k[:, None] // size, corner, moves, taps)
        patches = tl.load(images[0] + pixel * size + k[:, None] % size, inside & (k[:, None] < count * size), 0)
        weights = tl.load(filters[0] + channel * (count * size) + k[None, :], k[None, :] < count * size, 0)
        both = add_common_ones(both, weights, patches)
    total = 4 * both  # for bits, (2w - 1)(2x - 1) = 4wx - 2w - 2x + 1, and only taps in the image count
    for tap in range(count):
        pixel, inside = _tap(tap, corner, moves, taps)
        own = channels - 2 * tl.load(filters[1] + channel * count + tap)
        total += tl.where(inside, own - 2 * tl.load(images[1] + pixel, inside, 0), 0)
    result, steps = total.to(out[0].dtype.element_ty), out[1]
    if len(out) > 2:
        result = result * tl.load(out[2] + channel) + tl.load(out[3] + channel)
    tl.store(out[0] + image * steps[0] + channel * steps[1] + y * steps[2] + x * steps[3], result, (i < m) & (j < n))


def pack_channels(x: torch.Tensor, groups: int, rule: str) -> torch.Tensor | None:
    items, channels, height, width = x.shape
    words = packing.pack_rows(x.reshape(items * groups, channels // groups, height * width).mT, rule)
    return None if words is None else words.view(items, groups, height, width, words.shape[-1])


def conv2d(
    images: torch.Tensor,
    filters: torch.Tensor,
    channels: int,
    windows: tuple[Window, Window],
    out: torch.Tensor,
    *affine: torch.Tensor,
) -> None:
    """As `cpu.convolution.conv2d`, with `out` of any strides."""
    (batch, groups, *_), taps = images.shape, tuple(window.taps for window in windows)
    counts.require_countable(channels * taps[0] * taps[1])
    operands = [x.contiguous().flatten(0, -2) for x in (images, filters)]
    m, n = len(filters) // groups, batch * windows[0].steps * windows[1].steps
    shape = counts.tile_shape(m, n, 16) | {"num_stages": 2}  # a third stage spills registers on gfx942
    launch(
        _convolve,
        groups * blocks(m, shape["height"]) * blocks(n, shape["width"]),
        *((x, packing.line_counts(Packed(x, channels))) for x in operands),
        (out, out.stride(), *(vector.contiguous() for vector in affine)),
        n,
        *((w.size, w.steps, w.stride, w.padding, w.dilation) for w in windows),
        groups,
        m,
        channels=channels,
        taps=taps,
        **shape,
    )
