"""The one packed, cache-blocked loop nest. It serves every algebra through the `Scheme` contract.

A task owns a block of the result. For each block of K it packs the right operand, which then stays in
cache while strips of the left pass by it, one register tile at a time. K is always cut in the
same places and taken in order, so results do not depend on the thread count.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu import target as targets
from oddmul.cpu import threads
from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.staging import (
    LINE,
    Index,
    Pointer,
    Value,
    Variable,
    blocks,
    cancelled,
    ceiling,
    least,
    loop,
    repeat,
    scratch,
    target,
    when,
    where,
)
from oddmul.cpu.target import Target
from oddmul.cpu.views import Arguments

# The packed right operand. Each of its panels serves a whole strip from the nearest cache, so it need not fit
# in the second level: on Zen 3, with 512 KiB there, this size was 4% quicker than 256 KiB.
PACKED_BYTES = 1 << 20
_BAND = 96  # the fewest rows for which a task may pack the whole right operand


class Geometry(NamedTuple):
    tile_rows: int
    tile_columns: int
    strip: int  # rows packed at once: whole tiles
    rows: int  # the largest block: whole strips,
    columns: int  # whole tiles,
    depth: int  # and a length of K
    rate: float  # terms a second on one thread, roughly
    cost: float = 0  # the work on each result, in terms
    multiple: tuple[int, int] = 1, 1  # blocks start on whole tiles, and at multiples of these rows and columns
    wide: int = 1 << 62  # blocks wider than this are cut in their columns first
    owned: bool = False  # whether a task should have whole rows to itself, where there are many


class Span(NamedTuple):
    start: Value
    size: Value


class Totals:
    """Running results of a block, by rows. With one block of K, every strip reuses the same few rows."""

    def __init__(self, dtype: np.dtype, rows: int, columns: int) -> None:
        self.pitch = columns + LINE // dtype.itemsize  # not a power of two, so that rows spread over the cache
        self._data = scratch(dtype, rows * self.pitch)

    def at(self, row: Index, column: Index) -> Pointer:
        return self._data + (row * self.pitch + column)


class Scheme(ABC):
    """How one kind of product packs its operands, multiplies a tile and writes results.

    The constructor takes the scheme's arrays from the arguments. Packing leaves whole tiles, so that
    `multiply` has no edges to mind.
    """

    rows: Value  # of the result
    columns: Value
    depth: Value
    members: Index = 1  # products in the batch

    @abstractmethod
    def __init__(self, arguments: Arguments, geometry: Geometry, recipe: Any) -> None: ...

    @staticmethod
    @abstractmethod
    def geometry(target: Target, recipe: Any) -> Geometry: ...

    def choose(self, member: Value) -> None:  # noqa: B027
        """Turn to one product of the batch."""

    def close(self) -> None:  # noqa: B027
        """The task has no more blocks."""

    def resume(self, k: Value, rows: Span, columns: Span) -> Value:
        """Where in K to go on: at `k`, or at the end if no more terms can change the block's totals."""
        return k

    @abstractmethod
    def pack_right(self, k: Span, columns: Span) -> None: ...

    @abstractmethod
    def pack_left(self, rows: Span, strip: Span, k: Span, slot: Value) -> None:
        """Pack `strip`, which lies within the block's `rows`. Its totals start at row `slot`."""

    @abstractmethod
    def multiply(self, row: Value, column: Value, k: Span, slot: Value) -> None:
        """Fold `k` into the totals of the tile at `row` of the strip and `column` of the block."""

    @abstractmethod
    def finish(self, strip: Span, columns: Span, slot: Value) -> None:
        """Write out a strip's totals."""


def _nest(kind: type[Scheme], recipe: Any) -> None:
    arguments, geometry = Arguments(), kind.geometry(target(), recipe)
    scheme = kind(arguments, geometry, recipe)
    height, width, per_task = arguments.integers(3)
    down, across = ceiling(scheme.rows, height), ceiling(scheme.columns, width)
    for block in loop(*arguments.span(per_task, down * across * scheme.members)):
        scheme.choose(block // (down * across))
        # Neighbouring tasks lie in different rows, so that two threads do not fault in one page of the result.
        # A task that owns rows takes all the blocks across them.
        i, j = (block // across % down, block % across) if geometry.owned else (block % down, block // down % across)
        i, j = i * height, j * width
        rows, columns = Span(i, least(scheme.rows - i, height)), Span(j, least(scheme.columns - j, width))
        done = Variable(0)
        with repeat(lambda: (done.value < scheme.depth) & ~cancelled()):  # noqa: B023
            start = scheme.resume(done.value, rows, columns)
            k = Span(start, least(scheme.depth - start, geometry.depth))
            done.value = k.start + k.size
            scheme.pack_right(k, columns)
            for strip in map(Span._make, blocks(i, i + rows.size, geometry.strip)):
                slot = where(scheme.depth > geometry.depth, strip.start - i, 0)
                scheme.pack_left(rows, strip, k, slot)
                for column in loop(0, columns.size, geometry.tile_columns):
                    for row in loop(0, strip.size, geometry.tile_rows):
                        scheme.multiply(row, column, k, slot)
                with when(done.value == scheme.depth):
                    scheme.finish(strip, columns, slot)
    scheme.close()


class _Plan(NamedTuple):
    code: Kernel
    cuts: tuple[int, int, int]
    tasks: int
    seconds: float


def estimate(geometry: Geometry, m: int, n: int, k: int) -> float:
    """Seconds on one thread, counting the unused parts of tiles at the edges."""
    rows, columns = geometry.tile_rows, geometry.tile_columns
    return ceiling(m, rows) * rows * ceiling(n, columns) * columns * (k + geometry.cost) / geometry.rate


@lru_cache(maxsize=1024)
def _plan(target: Target, cores: int, kind: type[Scheme], recipe: Any, m: int, n: int, k: int, members: int) -> _Plan:
    geometry = kind.geometry(target, recipe)
    seconds = members * estimate(geometry, m, n, k)
    sharing = threads.threads_for(seconds)
    units = tuple(map(math.lcm, (geometry.tile_rows, geometry.tile_columns), geometry.multiple))
    down, across = ceiling(m, geometry.rows), ceiling(n, geometry.columns)
    bands = ceiling(max(down, int(seconds / 5 / threads.TASK_SECONDS)), sharing) * sharing
    if geometry.owned and m >= _BAND * bands:
        height, width = ceiling(m, bands * units[0]) * units[0], ceiling(n, across * units[1]) * units[1]
        cuts = height, width, ceiling(n, width)
        return _Plan(kernel(_nest, kind, recipe), cuts, members * ceiling(m, height), seconds)
    while True:  # cut further until the blocks are short, and the threads get even shares
        height, width = ceiling(m, down * units[0]) * units[0], ceiling(n, across * units[1]) * units[1]
        count = members * ceiling(m, height) * ceiling(n, width)
        even = count >= 6 * sharing or (count % sharing == 0 and (count > sharing or seconds < 2e-3 or sharing == 1))
        if (even and seconds / count <= 2 * threads.TASK_SECONDS) or (height, width) == units:
            break
        taller = width <= geometry.wide and height / geometry.rows >= width / geometry.columns
        if width == units[1] or (height > units[0] and taller):
            down += 1 + down // 8
        else:
            across += 1 + across // 8
    per_task, tasks = threads.share(count, seconds)
    return _Plan(kernel(_nest, kind, recipe), (height, width, per_task), tasks, seconds)


def multiply(
    kind: type[Scheme],
    recipe: Any,
    arrays: Sequence[np.ndarray],
    integers: Sequence[int],
    shape: tuple[int, int, int],
    members: int = 1,
) -> None:
    """Run a product of `shape` (m, n, k), none of them 0. `recipe` is the scheme's compile-time data."""
    plan = _plan(targets.current(), threads.get_num_threads(), kind, recipe, *shape, members)
    work = members * shape[0] * shape[1] * shape[2]
    threads.run(plan.code, arrays, (*integers, *plan.cuts), plan.tasks, plan.seconds, work)
