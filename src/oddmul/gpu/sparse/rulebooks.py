"""Find the pairs of rows that a convolution joins."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from oddmul.arrays import torch_dtype
from oddmul.gpu.launch import blocks, launch
from oddmul.gpu.sparse import keys
from oddmul.gpu.sparse.operands import require_numbering
from oddmul.gpu.sparse.pairs import Pairs, Table

_BLOCK = tl.constexpr(512)  # rows go through all offsets so many at a time, so that sites come in a CPU's order


def reverse(pairs: Pairs, sources: int, targets: int) -> Pairs:
    """The same pairs from target to source."""
    (cells, rows), offsets = pairs.table.listed, pairs.table.offsets
    turned = rows.long().add_(cells // max(targets, 1), alpha=sources), (cells % max(targets, 1)).int()
    return Pairs(Table(*turned, offsets, sources), pairs.mirror)


def identity(count: int, device: torch.device) -> Pairs:
    require_numbering(count)
    rows = torch.arange(count, device=device)
    return Pairs(Table(rows, rows.int(), 1, count, ordered=True))


def from_lists(lists: Sequence[Tensor], sources: int, targets: int) -> tuple[Pairs, Pairs]:
    """Both directions, from each offset's rows of (source, target)."""
    require_numbering(max(sources, targets))
    cells = torch.cat([rows[:, 1].long() + offset * targets for offset, rows in enumerate(lists)])
    forward = Pairs(Table(cells, torch.cat([rows[:, 0].int() for rows in lists]), len(lists), targets))
    return forward, reverse(forward, sources, targets)


def submanifold(sites: Tensor, extent: Sequence[Sequence[int]], taps: Sequence[Sequence[int]]) -> Pairs:
    """Each row reads the rows at its site plus each step, and only itself at the step of zeros."""
    found = keys.find(sites, keys.steps_on(sites.device, *map(tuple, taps)))
    firsts, offsets, rows = found[-1], len(found) - 1, len(sites)
    repeats = (firsts != torch.arange(rows, device=sites.device)).any()
    cells = (found[:-1].view(-1) >= 0).nonzero().view(-1)
    sources = found.view(-1)[cells]
    if repeats:
        centre = next((offset for offset, step in enumerate(itertools.product(*taps)) if not any(step)), -1)
        cells, sources = _with_repeats(cells, sources, firsts, centre)
    return Pairs(Table(cells, sources, offsets, rows, ordered=True))


def _with_repeats(cells: Tensor, sources: Tensor, firsts: Tensor, centre: int) -> tuple[Tensor, Tensor]:
    """Widen each pair from the first row at a site to all the rows there."""
    sites, members = firsts.sort(stable=True)
    starts, stops = (torch.searchsorted(sites, sources, right=right) for right in (False, True))
    own = cells // len(firsts) == centre
    sizes = torch.where(own, 1, stops - starts)
    origins = torch.repeat_interleave(sizes)
    places = (starts + sizes - sizes.cumsum(0))[origins] + torch.arange(len(origins), device=cells.device)
    cells = cells[origins]
    return cells, torch.where(own[origins], cells % len(firsts), members[places]).int()


@triton.jit(do_not_specialize=["count", "rows", "stop_1", "stop_2", "stop_3", "stop_4"])
def _reach(
    out: tl.tensor,
    cells: tl.tensor,
    chosen: tl.tensor,
    sites: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    stop_1: tl.tensor,
    stop_2: tl.tensor,
    stop_3: tl.tensor,
    stop_4: tl.tensor,
    OFFSETS: tl.constexpr,
    UPS: tl.constexpr,
    DOWNS: tl.constexpr,
) -> None:
    """Say whether each candidate reaches a site; or, for those that are `chosen`, give that site and their cell.

    Candidates count through (block, offset, row in the block). A stop of -1 admits every coordinate.
    """
    columns: tl.constexpr = len(UPS)
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    candidate = i if chosen is None else tl.load(chosen + i, i < count, 0)
    offset, row = candidate // _BLOCK % OFFSETS, candidate // (_BLOCK * OFFSETS) * _BLOCK + candidate % _BLOCK
    reaches, stops = row < rows, (-1, stop_1, stop_2, stop_3, stop_4)
    for column in tl.static_range(columns):
        scaled = tl.load(sites + row * columns + column, row < rows, 0).to(tl.int64) * UPS[column]
        scaled += tl.load(steps + offset * columns + column)
        coordinate = scaled // DOWNS[column]
        if chosen is not None:
            tl.store(out + i * columns + column, coordinate, i < count)
        elif column > 0:
            within = (coordinate >= 0) & (coordinate < stops[column])
            reaches &= (coordinate * DOWNS[column] == scaled) & (within | (stops[column] < 0))
    if chosen is None:
        tl.store(out + i, reaches)
    else:
        tl.store(cells + i, offset * rows + row, i < count)


def spread(
    sites: Tensor,
    extent: Sequence[Sequence[int]],
    taps: Sequence[Sequence[int]],
    ups: tuple[int, ...],
    downs: tuple[int, ...],
    stops: Sequence[int | None],
    dtype: np.dtype,
) -> tuple[Tensor, Pairs]:
    """Each site c reaches every `(c * up + tap) / down` that is whole, and lies from 0 up to a stop that is not None.

    It gives the sites reached, in the order first seen, and the pairs from those to the rows that reach them.
    """
    (rows, columns), steps, block = sites.shape, keys.steps_on(sites.device, *map(tuple, taps)), _BLOCK.value
    require_numbering(rows)
    offsets, ends = len(steps) - 1, [-1 if stop is None else min(stop, 2**62) for stop in (*stops[1:], 0, 0, 0)[:4]]
    constants = {"OFFSETS": offsets, "UPS": ups, "DOWNS": downs}
    reaches = sites.new_empty(blocks(rows, block) * offsets * block, dtype=torch.bool)
    launch(_reach, len(reaches) // block, reaches, None, None, sites, steps, 0, rows, *ends, **constants)
    chosen = reaches.nonzero()
    count = len(chosen)
    reached, cells = sites.new_empty(count, columns, dtype=torch_dtype(dtype)), chosen.new_empty(count)
    launch(_reach, blocks(count, block), reached, cells, chosen, sites, steps, count, rows, *ends, **constants)
    outputs, sources = keys.distinct(reached)
    return outputs, Pairs(Table(cells, sources, offsets, rows))
