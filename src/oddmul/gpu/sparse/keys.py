"""A hash table of sites. A slot holds a row, and sites are compared where they lie, so a grid of any volume fits.

Rows go in by an atomic minimum, and whichever of the two is higher moves on to the next slot. So every slot between
a row's home and its place holds a lower row, and a search meets a site's first row before any other, in every run.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from oddmul.gpu.launch import blocks, launch
from oddmul.gpu.sparse.operands import converted, require_numbering

_EMPTY = tl.constexpr(2**31 - 1)
_BLOCK = 64  # rows to a warp, which probes until the last of them has finished


def extent(sites: Tensor) -> list[list[int]]:
    """The lowest and the highest of each column; zeros if there are no rows."""
    return torch.stack(sites.aminmax(dim=0)).tolist() if len(sites) else [[0] * sites.shape[1]] * 2


@lru_cache(maxsize=256)
def steps_on(device: torch.device, *taps: tuple[int, ...]) -> Tensor:
    """Every choice of one tap an axis, in C order; and then a row of zeros."""
    return torch.tensor([*itertools.product(*taps), (0,) * len(taps)], device=device)


@triton.jit
def _moved(
    sites: tl.tensor, row: tl.tensor, step: tl.tensor, column: tl.constexpr, mask: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    coordinate = tl.load(sites + row.to(tl.int64) * COLUMNS + column, mask, 0).to(tl.int64)
    return coordinate if step is None else coordinate + tl.load(step + column)


@triton.jit
def _home(
    sites: tl.tensor, row: tl.tensor, step: tl.tensor, mask: tl.tensor, bits: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    mixed = tl.zeros(row.shape, tl.uint64)
    for column in tl.static_range(COLUMNS):
        mixed ^= (mixed >> 32) ^ _moved(sites, row, step, column, mask, COLUMNS).to(tl.uint64)
        mixed *= tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    return (mixed >> (64 - bits).to(tl.uint64)).to(tl.int64)


@triton.jit
def _same(
    sites: tl.tensor, row: tl.tensor, step: tl.tensor, other: tl.tensor, mask: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Whether `other` is at the site of `row` plus `step`."""
    same = mask
    for column in tl.static_range(COLUMNS):
        same &= _moved(sites, row, step, column, mask, COLUMNS) == _moved(sites, other, None, column, mask, COLUMNS)
    return same


@triton.jit
def _after(slot: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return tl.where((slot + 1) >> bits == 0, slot + 1, 0)


@triton.jit(do_not_specialize=["rows", "bits"])
def _insert(
    slots: tl.tensor, sites: tl.tensor, rows: tl.tensor, bits: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    busy = row < rows
    slot = _home(sites, row, None, busy, bits, COLUMNS)
    while tl.max(busy.to(tl.int32), 0) > 0:
        other = tl.atomic_min(slots + slot, row, busy, sem="relaxed")
        busy &= other != _EMPTY
        busy &= ~_same(sites, row, None, other, busy, COLUMNS)
        row, slot = tl.maximum(row, other), _after(slot, bits)


@triton.jit(do_not_specialize=["count", "rows", "bits"])
def _find(
    out: tl.tensor,
    slots: tl.tensor,
    sites: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    bits: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset, row = tl.program_id(0) % count, tl.program_id(0) // count * BLOCK + tl.arange(0, BLOCK)
    step, busy, found = steps + offset * COLUMNS, row < rows, tl.full((BLOCK,), -1, tl.int32)
    slot = _home(sites, row, step, busy, bits, COLUMNS)
    while tl.max(busy.to(tl.int32), 0) > 0:
        other = tl.load(slots + slot, busy, _EMPTY)
        same = _same(sites, row, step, other, other != _EMPTY, COLUMNS)
        found, busy, slot = tl.where(same, other, found), (other != _EMPTY) & ~same, _after(slot, bits)
    tl.store(out + offset.to(tl.int64) * rows + row, found, row < rows)


def find(sites: Tensor, steps: Tensor) -> Tensor:
    """(steps, rows): the first row that lies at each row's site plus each step, or -1."""
    rows, columns = sites.shape
    require_numbering(rows)
    bits = (3 * rows + 1).bit_length()  # most searches miss, and a miss ends only at an empty slot
    slots = torch.full((1 << bits,), _EMPTY.value, dtype=torch.int32, device=sites.device)
    out, constants = slots.new_empty(len(steps), rows), {"COLUMNS": columns, "BLOCK": _BLOCK, "num_warps": 1}
    launch(_insert, blocks(rows, _BLOCK), slots, sites, rows, bits, **constants)
    launch(_find, blocks(rows, _BLOCK) * len(steps), out, slots, sites, steps, len(steps), rows, bits, **constants)
    return out


def distinct(sites: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct sites in the order first seen, and where each site is among them."""
    firsts = find(sites, steps_on(sites.device, *[()] * sites.shape[1]))[0]
    new = firsts == torch.arange(len(sites), device=sites.device)
    return sites[new], new.cumsum(0, dtype=torch.int32)[firsts] - 1


def unique(sites: Tensor, extent: Sequence[Sequence[int]], dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """`distinct`, for sites whose `extent` fits `dtype`."""
    return distinct(converted(sites, dtype))
