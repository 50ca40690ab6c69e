"""Boolean and GF(2) products on 8x8 blocks of bits, in the shared nest.

A vector holds one byte, or nibble, of many rows of A. A step maps it through a block of B to eight result
columns of those rows: by Four Russians, with the 16 sums of four rows of B as a table in a register, or for
GF(2) by GFNI. So the nest sees the transposed product: its rows are the result's columns, eight to a byte.
"""

from functools import cache
from typing import NamedTuple

from oddmul.cpu import nest
from oddmul.cpu import target as targets
from oddmul.cpu.fetch import BIT_ROWS, fetch_bits, nibble_planes, prefetch
from oddmul.cpu.nest import Geometry, Span, Totals
from oddmul.cpu.packing import OPERATIONS
from oddmul.cpu.staging import (
    BYTE,
    LINE,
    WORD,
    Pointer,
    Value,
    Variable,
    blocks,
    branches,
    ceiling,
    chunks,
    constant,
    index,
    least,
    loop,
    pinned,
    scratch,
    target,
    unrolled,
    where,
)
from oddmul.cpu.target import Target
from oddmul.cpu.vector import (
    SEGMENT,
    affine,
    any_lane,
    first_lanes,
    load_transposed,
    lookup,
    split,
    transpose_octets,
    transpose_segments,
)
from oddmul.cpu.views import Arguments, BitLayout, Bits, bit_layout
from oddmul.packed import Packed

_FETCHED = 2 * BIT_ROWS  # rows of A fetched at a time
_PLANES_RATE = 100e9  # bits of A packed in a second


class Recipe(NamedTuple):
    operation: str  # "or" or "xor"
    a: BitLayout
    b: BitLayout
    out: BitLayout
    accumulate: bool


def _is_affine(target: Target, operation: str) -> bool:
    return target.affine and operation == "xor"


@cache
def _geometry(target: Target, operation: str) -> Geometry:
    size, quick = target.vector_bytes, _is_affine(target, operation)
    depth, bits_a_byte, rate = (2048, 8, size * 600e9) if quick else (512, 4, size * 150e9)
    columns = nest.PACKED_BYTES // 2 // (depth // bits_a_byte)
    # Threads take different rows of the result while there are many: parts of one short row share cache lines.
    return Geometry(32, target.tile()[1] * size, 8 * size, 4096, columns, depth, rate, 300, (8 * size, 64), 768)


class _Tables(nest.Scheme):
    """Each step of K has 16 bytes for a byte of columns: a table for 4 bits of K, or two matrices for 16."""

    @staticmethod
    def geometry(target: Target, recipe: Recipe) -> Geometry:
        return _geometry(target, recipe.operation)

    def __init__(self, arguments: Arguments, geometry: Geometry, recipe: Recipe) -> None:
        a, b, out = (arguments.matrix(form.words) for form in (recipe.a, recipe.b, recipe.out))
        m, n, k = self.columns, self.rows, self.depth = arguments.integers(3)
        self.a, self.b, self.out = Bits(recipe.a, a, m, k), Bits(recipe.b, b, k, n), Bits(recipe.out, out, m, n)
        self.recipe, self.shape, self.add = recipe, geometry, OPERATIONS[recipe.operation]
        self.size, self.affine = target().vector_bytes, _is_affine(target(), recipe.operation)
        self.step_bits, self.plane_bits = (16, 8) if self.affine else (4, 4)
        self.pitch = geometry.depth // 8 + LINE
        self.fetched = scratch(BYTE, max(_FETCHED * self.pitch, geometry.depth * self.size))
        self.planes = scratch(BYTE, geometry.columns * geometry.depth // self.plane_bits)
        self.tile_bytes = geometry.tile_rows // 8
        self.tile_pitch = geometry.depth // self.step_bits * self.tile_bytes * SEGMENT + LINE
        self.tables = scratch(BYTE, self.size // self.tile_bytes * self.tile_pitch)
        self.totals = Totals(BYTE, geometry.rows // 8, geometry.columns)

    def resume(self, k: Value, rows: Span, columns: Span) -> Value:
        if self.recipe.operation != "or":
            return k
        open_ = Variable(k == 0)  # whether some result is still 0
        for byte in loop(0, ceiling(rows.size, 8), until=lambda: open_.value):
            wanted = ((index(1) << least(rows.size - 8 * byte, 8)) - 1).astype(BYTE)
            for j, count in chunks(0, columns.size, self.size):
                missing = ~self.totals.at(byte, j).load(self.size) & wanted
                open_.value |= any_lane(missing if count is None else where(first_lanes(count, self.size), missing, 0))
        return where(open_.value, k, self.depth)

    def _panel(self, column: Value, k: Span) -> Pointer:
        return self.planes + column * (ceiling(k.size, 8 * SEGMENT) * (8 * SEGMENT // self.plane_bits))

    def pack_right(self, k: Span, columns: Span) -> None:
        width = self.shape.tile_columns
        for first, count in blocks(0, columns.size * index(k.size > 0), _FETCHED):
            fetch_bits(self.a, columns.start + first, k.start, count, k.size, self.fetched, self.pitch)
            for j in loop(0, count, self.size):
                start = self._panel(first + j - j % width, k) + j % width

                def put(plane: Value, vector: Value, start: Pointer = start) -> None:
                    (start + plane * width).store(vector)

                nibble_planes(self.fetched + j * self.pitch, self.pitch, ceiling(k.size, 8), put, not self.affine)

    def pack_left(self, rows: Span, strip: Span, k: Span, slot: Value) -> None:
        size, steps = self.size, ceiling(k.size, self.step_bits)
        fetch_bits(self.b, k.start, strip.start, k.size, strip.size, self.fetched, size)
        for unused in loop(k.size, steps * self.step_bits):
            (self.fetched + unused * size).store(constant(0, BYTE, size))
        for step in loop(0, steps):
            lines = [(self.fetched + (step * self.step_bits + i) * size).load(size) for i in range(self.step_bits)]
            if self.affine:
                entries = transpose_octets(lines[:8])[::-1] + transpose_octets(lines[8:])[::-1]
            else:
                entries = [constant(0, BYTE, size)]
                for line in lines:
                    entries += [self.add(entry, line) for entry in entries]
            start = self.tables + step * (self.tile_bytes * SEGMENT)
            for i, vector in enumerate(transpose_segments(entries)):
                for segment, table in enumerate(split(vector, SEGMENT)):
                    tile, byte = divmod(segment * SEGMENT + i, self.tile_bytes)
                    (start + (tile * self.tile_pitch + byte * SEGMENT)).store(table)

    def multiply(self, row: Value, column: Value, k: Span, slot: Value) -> None:
        size, width, panel = self.size, self.shape.tile_columns, self._panel(column, k)
        tables = self.tables + row // self.shape.tile_rows * self.tile_pitch
        tile = Variable([[constant(0, BYTE, size)] * (width // size)] * self.tile_bytes)
        halves = self.step_bits // self.plane_bits
        places = [self.totals.at(((slot + row) >> 3) + byte, column) for byte in range(self.tile_bytes)]
        for at in places:
            prefetch(at, width)
        for step in unrolled(0, ceiling(k.size, self.step_bits), 2):
            starts = [panel + (halves * step + half) * width for half in range(halves)]
            planes = [[(start + j).load(size) for start in starts] for j in range(0, width, size)]
            rows = []
            for b, totals in enumerate(tile.value):
                table = tables + (step * self.tile_bytes + b) * SEGMENT
                if self.affine:
                    low, high = table.view(WORD)[0], table.view(WORD)[1]
                    terms = (affine(x, low) ^ affine(y, high) for x, y in planes)
                else:
                    entries = table.load(SEGMENT)
                    terms = (lookup(entries, x) for (x,) in planes)
                rows.append([pinned(self.add(total, term)) for total, term in zip(totals, terms)])
            tile.value = rows
        for first in branches(k.start == 0):
            for place, totals in zip(places, tile.value):
                for v, total in enumerate(totals):
                    at = place + v * size
                    at.store(total if first else self.add(at.load(size), total))

    def finish(self, strip: Span, columns: Span, slot: Value) -> None:
        size, turned = self.size, self.fetched
        for j, count in blocks(0, columns.size, SEGMENT):
            start = self.totals.at(slot >> 3, j)
            for i, vector in enumerate(load_transposed(lambda byte: start + byte * self.totals.pitch, size)):  # noqa: B023
                (turned + i * size).store(vector)
            for whole in branches(strip.size == 8 * size):
                for row in loop(0, count):
                    line, bits = columns.start + j + row, None if whole else strip.size
                    result = (turned + row * size).load(size)
                    if self.recipe.accumulate:
                        result = self.add(result, self.out.load(line, strip.start, size, bits))
                    self.out.store(line, strip.start, result, bits)


def estimate(operation: str, m: int, n: int, k: int) -> float:
    """Seconds on one thread. Making the tables costs about as much as using them on 150 rows."""
    return nest.estimate(_geometry(targets.current(), operation), n + 32, m + 150, k) + m * k / _PLANES_RATE


def multiply(operation: str, a: Packed, b: Packed, out: Packed, accumulate: bool = False) -> None:
    """`out = a @ b`, or add that to `out`. The operands may lie either way, and `out` lies by rows."""
    (m, k), n = a.shape, out.bits
    recipe = Recipe(operation, bit_layout(a), bit_layout(b), bit_layout(out), accumulate)
    nest.multiply(_Tables, recipe, (a.words, b.words, out.words), (m, n, k), (n, m, k))
