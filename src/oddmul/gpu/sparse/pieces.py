"""Cut each offset's pairs into pieces of one length, whose partial sums a second pass adds up in order.

The host does not know how many pairs an offset has. So offset k, whose pairs start at b, has the pieces from
`(b >> shift) + k` up to the next offset's, which are enough. The last may be empty.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from oddmul.gpu.launch import blocks, launch, processors
from oddmul.gpu.sparse.operands import sum_dtype, sums
from oddmul.gpu.sparse.pairs import Pairs

_WARPS = 16  # to keep busy on each multiprocessor


class Pieces(NamedTuple):
    parts: Tensor  # a partial sum for each piece
    arguments: tuple  # for a kernel: the cells, their sources, the offsets' bounds, offsets, rows and shift


def cut(pairs: Pairs, features: Tensor, shape: tuple[int, ...], warps: int) -> Pieces:
    """For partial sums of `shape`, at each of which so many `warps` work."""
    table, wanted = pairs.table, blocks(processors(features.device) * _WARPS, warps)
    shift = min(max(8, (pairs.size // wanted).bit_length()), 30)
    parts = features.new_empty((pairs.size >> shift) + table.offsets, *shape, dtype=sum_dtype(features))
    return Pieces(parts, (*table.ordered, table.bounds, table.offsets, table.rows, shift))


@triton.jit
def _first(bounds: tl.tensor, offset: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (tl.load(bounds + offset) >> shift) + offset


@triton.jit
def locate(piece: tl.tensor, bounds: tl.tensor, offsets: tl.tensor, shift: tl.tensor) -> tuple:
    """A piece's offset, its first pair, and how many pairs it has."""
    low, high = offsets * 0, offsets
    while high - low > 1:
        middle = (low + high) // 2
        before = _first(bounds, middle, shift) <= piece
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    start = tl.load(bounds + low) + ((piece - _first(bounds, low, shift)) << shift)
    return low.to(tl.int64), start, tl.minimum(tl.load(bounds + low + 1) - start, 1 << shift).to(tl.int32)


@triton.jit(do_not_specialize=["shift", "mirror"])
def _add(
    out: tl.tensor,
    parts: tl.tensor,
    bounds: tl.tensor,
    size: tl.tensor,
    shift: tl.tensor,
    mirror: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK)
    offset, j = program // across, program % across * BLOCK + tl.arange(0, BLOCK)
    total, stop = sums(parts, (8, BLOCK)), _first(bounds, offset + 1, shift)
    for first in range(_first(bounds, offset, shift), stop, 8):
        piece = first + tl.arange(0, 8).to(tl.int64)
        total += tl.load(parts + piece[:, None] * size + j[None, :], (piece < stop)[:, None] & (j < size)[None, :], 0)
    tl.store(out + tl.abs(mirror - offset) * size + j, tl.sum(total, 0), j < size)


def added(pieces: Pieces, pairs: Pairs) -> Tensor:
    """Each offset's sum."""
    parts, table, size = pieces.parts, pairs.table, math.prod(pieces.parts.shape[1:])
    out, shift = parts.new_empty(table.offsets, *parts.shape[1:]), pieces.arguments[-1]
    launch(_add, table.offsets * blocks(size, 512), out, parts, table.bounds, size, shift, pairs.mirror, BLOCK=512)
    return out
