"""Cut a product's M, N and K into the fewest evenly sized tiles that meet some limits."""

import itertools
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

__all__ = ["Cuts", "Plan", "plan"]


@dataclass(frozen=True)
class Cuts:
    """A dimension of `size`, in `count` pieces that differ by no more than `align`.

    Every piece starts at a multiple of `align`. So only the last can be ragged, and only if the dimension is.
    """

    size: int
    count: int = 1
    align: int = 1

    @property
    def sizes(self) -> tuple[int, ...]:
        units, ragged = divmod(self.size, self.align)
        each, longer = divmod(units, self.count)
        short = each * self.align
        return (short + self.align,) * longer + (short,) * (self.count - longer - 1) + (short + ragged,)

    @property
    def largest(self) -> int:
        units, ragged = divmod(self.size, self.align)
        each, longer = divmod(units, self.count)
        return each * self.align + (self.align if longer else ragged)

    @property
    def slices(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(self.sizes)])))


class Plan(NamedTuple):
    """The cuts of an (m, k) by (k, n) product."""

    m: Cuts
    n: Cuts
    k: Cuts

    @property
    def tiles(self) -> int:
        return self.m.count * self.n.count * self.k.count

    def slices(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each tile's rows, columns and terms. The tiles that add up to one block of the result come together."""
        return itertools.product(self.m.slices, self.n.slices, self.k.slices)


def whole_number(x: Any, name: str, least: int) -> int:
    if isinstance(x, bool) or not isinstance(x, numbers.Integral):
        raise TypeError(f"{name} is {x!r}; pass a whole number")
    if x < least:
        raise ValueError(f"{name} is {x}; pass {least} or more")
    return int(x)


def _fewest(whole: Cuts, limit: int) -> Cuts | None:
    """The fewest pieces of at most `limit`, if there are any. The last alone need not be a multiple of `align`."""
    if whole.size <= limit:
        return Cuts(whole.size, 1, whole.align)
    if limit < whole.align:
        return None
    return Cuts(whole.size, 1 - (limit - whole.size) // (limit - limit % whole.align), whole.align)


def _finer(cuts: Cuts, limit: int) -> Iterator[Cuts]:
    """The cuts within `limit`, and no coarser than `cuts`, that are worth trying: each makes a smaller tile."""
    found = _fewest(cuts, min(limit, cuts.largest))
    while found:
        yield found
        found = _fewest(cuts, found.largest - 1)


def _within_bytes(coarsest: Plan, left: int, right: int, result: int) -> Plan | None:
    """The fewest tiles whose three blocks hold at most these many elements.

    Of equal plans, this is the one that cuts K least, since that keeps floats exact, and then reads least.
    """
    m, n, k = coarsest
    blocks_at_least = max(m.count * n.count, m.size * n.size // max(result, 1))
    best, chosen = (math.inf, 0, 0), None
    for depth in _finer(k, min(left, right)):
        if depth.count * blocks_at_least >= best[0]:
            break
        widest = min(n.largest, right // depth.largest)
        for rows in _finer(m, min(left // depth.largest, result)):
            if columns := _fewest(n, min(widest, result // rows.largest)):
                candidate = Plan(rows, columns, depth)
                cost = candidate.tiles, depth.count, rows.count * n.size + columns.count * m.size
                if cost < best:
                    best, chosen = cost, candidate
            if rows.largest * widest <= result:  # fewer rows would not allow more columns
                break
    return chosen


def _itemsizes(itemsize: Any) -> tuple[float, ...]:
    sizes = tuple(itemsize) if isinstance(itemsize, tuple | list) else (itemsize,) * 3
    if len(sizes) != 3 or not all(isinstance(size, numbers.Real) for size in sizes):
        raise TypeError(f"itemsize is {itemsize!r}; pass a number of bytes, or three: for a, b and the result")
    if not all(0 < size < math.inf for size in sizes):
        raise ValueError(f"itemsize is {itemsize!r}; pass sizes above 0")
    return tuple(map(float, sizes))


def _within_size(letter: str, size: int, limit: int | None, align: int) -> Cuts:
    whole = Cuts(whole_number(size, letter, 0), 1, whole_number(align, f"align_{letter}", 1))
    cuts = whole if limit is None else _fewest(whole, whole_number(limit, f"max_{letter}", 1))
    if cuts is None:
        raise ValueError(
            f"{letter.upper()} is {size}, and no multiple of align_{letter}={align} is within max_{letter}={limit}; "
            "raise the limit or lower the alignment"
        )
    return cuts


def plan(
    m: int,
    n: int,
    k: int,
    *,
    max_m: int | None = None,
    max_n: int | None = None,
    max_k: int | None = None,
    max_bytes: int | None = None,
    itemsize: float | tuple[float, float, float] = 4,
    align_m: int = 1,
    align_n: int = 1,
    align_k: int = 1,
) -> Plan:
    """The fewest evenly sized tiles of an (m, k) by (k, n) product. Limits that cannot be met raise `ValueError`.

    Args:
        max_m, max_n, max_k: The most rows, columns and terms in a tile.
        max_bytes: The most bytes in each of a tile's three blocks: its two operands and its result.
        itemsize: Bytes an element, or one such number for each block. A packed bit is 1/8.
        align_m, align_n, align_k: Cuts fall on multiples of these.
    """
    coarsest = Plan(*map(_within_size, "mnk", (m, n, k), (max_m, max_n, max_k), (align_m, align_n, align_k)))
    itemsizes = _itemsizes(itemsize)
    if max_bytes is None:
        return coarsest
    max_bytes = whole_number(max_bytes, "max_bytes", 1)
    # A product with an empty dimension still has one block that is not empty. Sizing it as 1 bounds that block.
    nonempty = Plan(*(cuts if cuts.size else Cuts(1) for cuts in coarsest))
    found = _within_bytes(nonempty, *(int(max_bytes // size) for size in itemsizes))
    if found is None:
        rows, columns, depth = (min(cuts.size, cuts.align) for cuts in nonempty)
        needed = max(count * size for count, size in zip((rows * depth, depth * columns, rows * columns), itemsizes))
        raise ValueError(
            f"max_bytes is {max_bytes}, but the smallest tile allowed (M {rows}, N {columns}, K {depth}) "
            f"has a block of {math.ceil(needed)} bytes; raise it to that"
        )
    return Plan(*(new if old.size else old for old, new in zip(coarsest, found)))
