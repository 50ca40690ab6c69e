"""Lay pairs out for the masked implicit product: tiles of target rows, each with a list of steps.

A step is one offset, and for each row of the tile a source row or -1. A tile has a step for each offset that any of its
rows uses, and further ones where a row has several sources there. So rows are sorted by the offsets that they use.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from oddmul.gpu.launch import blocks, launch, processors

_KINDS = tl.constexpr(27)  # bits that say which offsets a row uses; in a larger kernel, neighbouring offsets share one


class Tiles(NamedTuple):
    order: Tensor  # (rows,): the target rows, a tile after another
    stops: Tensor  # (tiles,): where each tile's steps stop
    taps: Tensor  # (steps,): offsets
    sources: Tensor  # (steps, height)


@triton.jit
def _cells(starts: tl.tensor, cells: tl.tensor, mask: tl.tensor) -> tuple:
    """Where their pairs start, and how many there are."""
    start = tl.load(starts + cells, mask, 0)
    return start, (tl.load(starts + cells + 1, mask, 0) - start).to(tl.int32)


@triton.jit(do_not_specialize=["offsets", "rows"])
def _sign(signatures: tl.tensor, starts: tl.tensor, offsets: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A number for each row, such that rows with close numbers need much the same steps.

    The rarest offset has the highest bit, and the bits are read as a Gray code. On laser scans, that leaves a fifth
    fewer steps than sorting by the plain mask does. Rows with several sources in a cell are kept apart.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    kind, each = tl.arange(0, 32), tl.cdiv(offsets, _KINDS)
    low = tl.minimum(kind * each, offsets).to(tl.int64)
    high = tl.minimum(low + each, offsets)
    uses = tl.where(low < high, (tl.load(starts + high * rows) - tl.load(starts + low * rows)) * 32 + kind, -1)
    place = tl.sum((uses[None, :] > uses[:, None]).to(tl.int32), 1)
    most = tl.zeros((32, BLOCK), tl.int32)
    for j in range(each):
        mask = (low + j < high)[:, None] & (row < rows)[None, :]
        most = tl.maximum(most, _cells(starts, (low + j)[:, None] * rows + row[None, :], mask)[1])
    bits, depth = tl.sum(tl.minimum(most, 1) << place[:, None], 0), tl.max(most, 0)
    for i in tl.static_range(5):
        bits ^= bits >> (1 << i)
    for i in tl.static_range(12):
        bits += (depth > (1 << i)).to(tl.int32) << _KINDS
    tl.store(signatures + row, bits, row < rows)


@triton.jit(do_not_specialize=["offsets", "rows"])
def _lay_out(
    order: tl.tensor,
    stops: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    """Write a tile's steps; or, with no `out`, leave in `stops` how many it has."""
    tile, lane = tl.program_id(0).to(tl.int64), tl.arange(0, HEIGHT)
    inside = tile * HEIGHT + lane < rows
    row = tl.load(order + tile * HEIGHT + lane, inside, 0)
    done = tl.zeros((), tl.int64) if out is None else tl.load(stops + tile - 1, tile > 0, 0)
    for first in range(0, offsets, 16):
        offset = first + tl.arange(0, 16)
        mask = (offset < offsets)[:, None] & inside[None, :]
        start, size = _cells(starts, offset.to(tl.int64)[:, None] * rows + row[None, :], mask)
        steps = tl.max(size, 1).to(tl.int64)
        if out is not None:
            step = done + tl.cumsum(steps, 0) - steps
            for j in range(tl.max(steps, 0)):
                source = tl.load(sources + start + j, j < size, -1)
                tl.store(out + (step + j)[:, None] * HEIGHT + lane[None, :], source, (j < steps)[:, None])
                tl.store(taps + step + j, offset, j < steps)
        done += tl.sum(steps, 0)
    if out is None:
        tl.store(stops + tile, done)


def tiled(sources: Tensor, starts: Tensor, offsets: int, rows: int) -> Tiles:
    """Tall tiles read the weights half as often, but are used only if there is one for every multiprocessor."""
    height = 128 if rows >= 128 * processors(sources.device) else 64
    signatures, sizes = sources.new_empty(rows), starts.new_empty(blocks(rows, height))
    launch(_sign, blocks(rows, 64), signatures, starts, offsets, rows, BLOCK=64)
    order = signatures.argsort(stable=True, descending=True)  # the longest tiles start first
    launch(_lay_out, len(sizes), order, sizes, None, None, sources, starts, offsets, rows, HEIGHT=height)
    stops = sizes.cumsum(0)
    steps = int(stops[-1])
    tiles = Tiles(order, stops, sources.new_empty(steps), sources.new_empty(steps, height))
    launch(_lay_out, len(sizes), *tiles, sources, starts, offsets, rows, HEIGHT=height)
    return tiles
