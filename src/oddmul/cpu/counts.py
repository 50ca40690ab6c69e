"""Products that count bits: Hamming distance, and the ±1 product and Tanimoto similarity that follow from it.

Cut two rows into small groups of bits. In each group, the distance d has the parity of the two sides' own
weights, so d + parity(x) - parity(y) is even. Tiles add up half of that, a smaller number that is cheaper to
count, and the parities are put right once a row:

- With a vector popcount, the groups are pairs, the half is one bit, and one count serves two words.
- Otherwise they are nibbles and the half is at most 2. One byte shuffle looks it up for two rows at once.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu import nest, stream
from oddmul.cpu import target as targets
from oddmul.cpu.fetch import BIT_ROWS, fetch_bits, nibble_planes
from oddmul.cpu.filters import Best
from oddmul.cpu.nest import Geometry, Span, Totals
from oddmul.cpu.packing import by_rows
from oddmul.cpu.sinks import Counted, Scores, Sink
from oddmul.cpu.staging import (
    BYTE,
    LINE,
    WORD,
    Index,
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
    when,
)
from oddmul.cpu.stream import State
from oddmul.cpu.target import Target
from oddmul.cpu.vector import SEGMENT, concatenate, fold_lanes, load_transposed, lookup, majority, popcount, split
from oddmul.cpu.views import Arguments, BitLayout, Bits, bit_layout, first_bits, layout
from oddmul.packed import Packed

_FETCHED = 2 * BIT_ROWS  # rows fetched at a time


class Recipe(NamedTuple):
    x: BitLayout
    y: BitLayout
    length: int  # the class of K: 0 below 2^15, 1 below 2^22, and 2 beyond
    weights: bool  # whether the sink needs the rows' own counts of ones
    sink: type[Sink]
    form: Any  # the sink's compile-time data

    @property
    def number(self) -> np.dtype:
        return np.dtype("int32" if self.length < 2 else "int64")


class _Operands:
    """The arguments that both loops take."""

    def __init__(self, arguments: Arguments, recipe: Recipe) -> None:
        self.recipe, self.batches = recipe, [arguments.matrix(form.words) for form in (recipe.x, recipe.y)]
        self.sink = recipe.sink(arguments, recipe.form)
        self.rows, self.columns, self.depth = arguments.integers(3)
        self.members: Index = self.batches[0].members

    def choose(self, member: Value) -> None:
        self.x = Bits(self.recipe.x, self.batches[0].member(member), self.rows, self.depth)
        self.y = Bits(self.recipe.y, self.batches[1].member(member), self.columns, self.depth)
        self.sink.choose(member)

    def close(self) -> None:
        self.sink.close()


def _cuts(recipe: Recipe) -> dict[str, Any]:
    """A block that cuts an operand's lines must cut them between words. `Best` keeps a list for each row."""
    return {
        "multiple": (64 if recipe.x.transposed else 1, 64 if recipe.y.transposed else 1),
        "owned": recipe.sink is Best,
    }


class _Counts(_Operands, nest.Scheme):
    """What both ways of counting share: fetching rows, their parities and weights, and the results."""

    def __init__(self, arguments: Arguments, geometry: Geometry, recipe: Recipe) -> None:
        super().__init__(arguments, recipe)
        short = recipe.length == 0 and recipe.sink.filters and not recipe.weights
        self.shape, self.number = geometry, np.dtype("int16") if short else recipe.number
        self.size, self.pitch = target().vector_bytes, geometry.depth // 8 + LINE
        self.fetched = scratch(BYTE, _FETCHED * self.pitch)
        narrow = recipe.length == 0 and target().popcount_bytes <= 2
        self.totals = Totals(np.dtype("int16") if narrow else self.number, geometry.rows, geometry.columns)
        kinds = 1 + recipe.weights  # parities, then weights
        self.row_terms = [scratch(self.number, geometry.rows + geometry.strip) for _ in range(kinds)]
        self.column_terms = [scratch(self.number, geometry.columns + 64) for _ in range(kinds)]

    def parities(self, words: Value) -> Value:
        raise NotImplementedError

    def arrange_right(self, rows: Pointer, column: Value, k: Span) -> None:
        raise NotImplementedError

    def arrange_left(self, rows: Pointer, count: Value, k: Span) -> None:
        raise NotImplementedError

    def _add_terms(self, rows: Pointer, count: Value, k: Span, terms: list[Pointer], first: Value) -> None:
        lanes = self.size // 8
        for i in loop(0, count):
            sums = Variable([constant(0, WORD, lanes) for _ in terms])
            for byte in loop(0, ceiling(k.size, 8), self.size):
                words = (rows + (i * self.pitch + byte)).view(WORD).load(lanes)
                sums.value = [total + popcount(x) for total, x in zip(sums.value, (self.parities(words), words))]
            for term, total in zip(terms, sums.value):
                before = term[first + i] * (k.start > 0).astype(self.number)
                term[first + i] = before + fold_lanes(operator.add, total).astype(self.number)

    def pack_right(self, k: Span, columns: Span) -> None:
        self.first_column = columns.start
        for j, count in blocks(0, columns.size, _FETCHED):
            fetch_bits(self.y, columns.start + j, k.start, count, k.size, self.fetched, self.pitch)
            self._add_terms(self.fetched, count, k, self.column_terms, j)
            for column in loop(0, count, self.shape.tile_columns):
                self.arrange_right(self.fetched + column * self.pitch, j + column, k)

    def pack_left(self, rows: Span, strip: Span, k: Span, slot: Value) -> None:
        i, self.first_row = strip.start - rows.start, strip.start
        together = _FETCHED if self.recipe.x.transposed else self.shape.strip
        with when(i % together == 0):
            fetch_bits(self.x, strip.start, k.start, least(rows.size - i, together), k.size, self.fetched, self.pitch)
        start = self.fetched + i % together * self.pitch
        self._add_terms(start, strip.size, k, self.row_terms, slot)
        self.arrange_left(start, strip.size, k)

    def prefetch_results(self, row: Value, column: Value, k: Span) -> None:
        """Fetching a tile's place in the result while it is computed hides most of the time to write it."""
        with when(k.start + k.size == self.depth):
            for r in range(self.shape.tile_rows):
                self.sink.prefetch(self.first_row + row + r, self.first_column + column, self.shape.tile_columns)

    def add_to_totals(self, row: Value, column: Value, halves: Value, first: bool) -> None:
        at = self.totals.at(row, column)
        for part in split(halves, target().lanes(at.dtype.itemsize)):
            at.store(part.astype(at.dtype) if first else at.load(len(part)) + part.astype(at.dtype))
            at += len(part)

    def finish(self, strip: Span, columns: Span, slot: Value) -> None:
        lanes = max(8, min(64, (4 if self.sink.filters else 1) * target().lanes(self.number.itemsize)))
        for i in loop(0, strip.size):
            own = [terms[slot + i] for terms in self.row_terms]
            for j, count in chunks(0, columns.size, lanes):
                other = [(terms + j).load(lanes) for terms in self.column_terms]
                distance = 2 * self.totals.at(slot + i, j).load(lanes).astype(self.number) + (other[0] - own[0])
                weights = other[1] + own[1] if self.recipe.weights else None
                self.sink.put(Counted(strip.start + i, columns.start + j, count, distance, weights), self.depth)


class _Pairs(_Counts):
    """A 64-bit word is two lanes (or four), and bits at one place in neighbouring lanes are a pair.

    The half is the majority of (x0 ^ y0, x0 ^ x1, ~(y0 ^ y1)), so rows are packed as (x0, x0 ^ x1).
    """

    @staticmethod
    def geometry(target: Target, recipe: Recipe) -> Geometry:
        width, depth, rate = 4 * target.lanes(target.popcount_bytes), 2048, target.vector_bytes * 15e9
        return Geometry(4, width, 16, 512, nest.PACKED_BYTES * 4 // depth, depth, rate, 300, **_cuts(recipe))

    def __init__(self, arguments: Arguments, geometry: Geometry, recipe: Recipe) -> None:
        super().__init__(arguments, geometry, recipe)
        self.lane = np.dtype(f"u{target().popcount_bytes}")
        self.lane_bits, self.lanes = 8 * self.lane.itemsize, target().lanes(self.lane.itemsize)
        self.right = scratch(self.lane, geometry.columns * geometry.depth // self.lane_bits)

    def parities(self, words: Value) -> Value:
        pairs = words.view(f"u{2 * self.lane.itemsize}")
        return ((pairs ^ (pairs << self.lane_bits)) >> self.lane_bits).view(WORD)

    def _panel(self, column: Value, k: Span) -> Pointer:
        return self.right + column * (ceiling(k.size, 8 * SEGMENT) * (SEGMENT // self.lane.itemsize))

    def arrange_right(self, rows: Pointer, column: Value, k: Span) -> None:
        width, panel = self.shape.tile_columns, self._panel(column, k)
        for j in loop(0, width, self.lanes):
            for step in loop(0, ceiling(k.size, self.lane_bits), SEGMENT // self.lane.itemsize):
                start, pitch = (rows + j * self.pitch).view(self.lane) + step, self.pitch // self.lane.itemsize
                vectors = load_transposed(lambda r: start + r * pitch, self.lanes)  # noqa: B023
                for i, vector in enumerate(vectors):
                    (panel + ((step + i) * width + j)).store(~(vector ^ vectors[i - 1]) if i % 2 else vector)

    def arrange_left(self, rows: Pointer, count: Value, k: Span) -> None:
        self.left, pair = rows, np.dtype(f"u{2 * self.lane.itemsize}")
        for i in loop(0, count):
            for byte in loop(0, ceiling(k.size, 8), self.size):
                at = (rows + (i * self.pitch + byte)).view(pair)
                pairs = at.load(self.lanes // 2)
                at.store(pairs ^ (pairs << self.lane_bits))

    def multiply(self, row: Value, column: Value, k: Span, slot: Value) -> None:
        height, width, lanes, panel = self.shape.tile_rows, self.shape.tile_columns, self.lanes, self._panel(column, k)
        self.prefetch_results(row, column, k)
        left = [(self.left + (row + r) * self.pitch).view(self.lane) for r in range(height)]
        tile = Variable([[constant(0, self.lane, lanes)] * (width // lanes)] * height)
        for step in loop(0, ceiling(k.size, self.lane_bits), 2):
            ys = [[(panel + ((step + i) * width + j)).load(lanes) for i in (0, 1)] for j in range(0, width, lanes)]
            rows = []
            for totals, at in zip(tile.value, left):
                x, parity = at[step].splat(lanes), at[step + 1].splat(lanes)
                rows.append([pinned(sum_ + popcount(majority(x ^ y[0], parity, y[1]))) for sum_, y in zip(totals, ys)])
            tile.value = rows
        for first in branches(k.start == 0):
            for r, totals in enumerate(tile.value):
                for v, total in enumerate(totals):
                    self.add_to_totals(slot + row + r, column + v * lanes, total, first)


@cache
def _tables() -> np.ndarray:
    """Entry y of table x holds the half for (low nibble of x, y) and, four bits up, for (high nibble of x, y)."""
    x, y = np.ogrid[:16, :16]
    half = (np.bitwise_count(x ^ y) + np.bitwise_count(x) % 2 - np.bitwise_count(y) % 2) // 2
    return (half[None, :, :] + 16 * half[:, None, :]).astype(np.uint8)


class _Lookups(_Counts):
    """The right operand is packed as planes of nibbles, and each two rows of the left as offsets of tables."""

    RUN = 7  # halves that a nibble can add up
    BATCH = 18 * RUN  # and a byte

    @staticmethod
    def geometry(target: Target, recipe: Recipe) -> Geometry:
        width, depth, rate = target.tile()[1] * target.vector_bytes, 1024, target.vector_bytes * 25e9
        return Geometry(8, width, 32, 1024, nest.PACKED_BYTES * 2 // depth, depth, rate, 300, **_cuts(recipe))

    def __init__(self, arguments: Arguments, geometry: Geometry, recipe: Recipe) -> None:
        self.tables = arguments.pointer(BYTE)
        super().__init__(arguments, geometry, recipe)
        self.room = geometry.depth // 4 + 2 * self.size
        self.left = scratch("uint16", geometry.strip // 2 * self.room)
        self.right = scratch(BYTE, geometry.columns * self.room)

    def parities(self, words: Value) -> Value:
        words ^= words >> 1
        return (words ^ (words >> 2)) & 0x1111111111111111

    def _panel(self, column: Value, k: Span) -> Pointer:
        return self.right + column * (ceiling(k.size, 8 * SEGMENT) * 2 * SEGMENT + self.RUN)

    def arrange_right(self, rows: Pointer, column: Value, k: Span) -> None:
        width, panel = self.shape.tile_columns, self._panel(column, k)
        for j in loop(0, width, self.size):
            start = panel + j

            def put(step: Value, vector: Value, start: Pointer = start) -> None:
                (start + step * width).store(vector)

            nibble_planes(rows + j * self.pitch, self.pitch, ceiling(k.size, 8), put, split=True)
            for step in range(self.RUN):
                put(ceiling(k.size, 4) + step, constant(0, BYTE, self.size))

    def arrange_left(self, rows: Pointer, count: Value, k: Span) -> None:
        lanes = self.size // 4
        for pair in loop(0, ceiling(count, self.shape.tile_rows) * (self.shape.tile_rows // 2)):
            offsets = self.left + pair * self.room
            for byte in loop(0, ceiling(k.size, 8), lanes):
                x, y = ((rows + ((2 * pair + r) * self.pitch + byte)).load(lanes).astype("uint32") for r in (0, 1))
                low, high = (x & 15) | ((y & 15) << 4), (x >> 4) | (y & 0xF0)
                (offsets + 2 * byte).store(((low << 4) | (high << 20)).view("uint16"))
            (offsets + ceiling(k.size, 4)).store(constant(0, "uint16", 8))

    def multiply(self, row: Value, column: Value, k: Span, slot: Value) -> None:
        width, size, panel = self.shape.tile_columns, self.size, self._panel(column, k)
        offsets = [self.left + ((row >> 1) + pair) * self.room for pair in range(self.shape.tile_rows // 2)]
        cells = [(pair, j) for pair in range(len(offsets)) for j in range(0, width, size)]
        self.prefetch_results(row, column, k)
        # Bytes gather each run twice, as it is and shifted down a nibble, which keeps the two rows separable.
        sums = {cell: (scratch(BYTE, size), scratch(BYTE, size)) for cell in cells}
        for batch, steps in blocks(0, ceiling(k.size, 4), self.BATCH):
            for at in itertools.chain(*sums.values()):
                at.store(constant(0, BYTE, size))
            for run in loop(batch, batch + steps, self.RUN):
                runs: dict[tuple[int, int], Value] = {}
                for i in range(self.RUN):
                    planes = {j: (panel + ((run + i) * width + j)).load(size) for j in range(0, width, size)}
                    for pair, at in enumerate(offsets):
                        table = (self.tables + at[run + i]).load(SEGMENT)
                        for j, plane in planes.items():
                            halves = lookup(table, plane)
                            runs[pair, j] = total = pinned(runs[pair, j] + halves if i else halves)
                            if i == self.RUN - 1:
                                plain, shifted = sums[pair, j]
                                plain.store(plain.load(size) + total)
                                shifted.store(shifted.load(size) + (total.view("uint16") >> 4).view(BYTE))
            for first in branches((k.start == 0) & (batch == 0)):
                for (pair, j), both in sums.items():
                    for r, halves in enumerate(self._separate(*(at.load(size) for at in both))):
                        self.add_to_totals(slot + row + 2 * pair + r, column + j, halves, first)

    @staticmethod
    def _separate(plain: Value, shifted: Value) -> tuple[Value, Value]:
        """For the four sums in a 16-bit lane, `plain` is (a + 16 b, c + 16 d) and `shifted` is (b + 16 c, d)."""
        # Only the low nibbles of b and c matter in those products, and the low nibbles are already right.
        high = shifted - ((plain.view("uint16") >> 4) & 0x00F0).view(BYTE)
        return plain - (shifted << 4), high


class _Steps(NamedTuple):
    size: int  # bytes of a row in each
    single: bool
    ragged: bool  # the last is short
    abutting: bool  # rows are one step apart


class _Dots(_Operands, stream.Dots):
    """Distances from a few rows, taken in the long operand's own bit order."""

    group = 8

    def __init__(self, arguments: Arguments, recipe: tuple[Recipe, _Steps]) -> None:
        super().__init__(arguments, recipe[0])
        self.size, self.single, self.ragged, abutting = recipe[1]
        if abutting:  # knowing this, LLVM loads several rows at once
            self.batches[1].strides[-2] = index(self.size)
        self.step = 8 * self.size
        # Tanimoto also needs the size of the union, which shares the distance's lane where both fit.
        self.kinds = 1 + (self.recipe.weights and self.recipe.length == 2)

    def steps(self) -> Iterable[tuple[Value, Value | None]]:
        """Short rows would spend most of their time on a loop or a tail that they do not have."""
        if self.single:
            return [(index(0), self.depth if self.ragged else None)]
        return super().steps() if self.ragged else ((k, None) for k in loop(0, self.depth, self.step))

    def start(self) -> State:
        return [constant(0, WORD, self.group * self.size // 8)] * self.kinds

    def advance(self, state: State, row: Value, columns: list[Value], k: Value, count: Value | None) -> State:
        query = self.for_each(self.y.reorder(self.x.load(row, k, self.size, count)))
        others = self._others(columns, k, count)
        if count is not None:
            others &= self.for_each(self.y.reorder(first_bits(count, self.size)))
        self.y.prefetch_group(columns[0], k, self.group, self.size)
        counts = [popcount((query ^ others).view(WORD))]
        if self.recipe.weights:
            counts.append(popcount((query | others).view(WORD)))
        return self.merge(state, counts if len(counts) == self.kinds else [counts[0] | (counts[1] << 32)])

    def _others(self, columns: list[Value], k: Value, count: Value | None) -> Value:
        if count is None or not self.y.layout.words.rows_dense:
            return concatenate([self.y.load_stored(column, k, self.size, count) for column in columns])
        others, after = Variable(constant(0, BYTE, self.group * self.size)), self.columns - 1 - columns[-1]
        for followed in branches(after * self.y.words.strides[0] >= self.size, likely=True):  # by more of the array
            others.value = concatenate(
                [self.y.load_stored(j, k, self.size, None if followed else count) for j in columns]
            )
        return others.value

    def merge(self, first: State, second: State) -> State:
        return [x + y for x, y in zip(first, second)]

    def finish(self, state: State, row: Value, column: Value, count: Value | None) -> None:
        number = self.recipe.number
        distance, weights = state[0].astype(number), None
        if self.recipe.weights:
            weights = 2 * (state[1] if self.kinds == 2 else state[0] >> 32).astype(number) - distance
        self.sink.put(Counted(row, column, count, distance, weights), self.depth)


_LONG = 1 << 22


def _few(machine: Target, bits: int) -> int:
    """Rows up to which streaming beats packing. It counts whole words, which AVX-512 does in one instruction."""
    return 4 if machine.popcount_bytes < 4 else 12 if bits <= 256 else 8


def feed(
    sink: type[Sink],
    form: Any,
    arrays: Sequence[np.ndarray],
    x: Packed,
    y: Packed,
    weights: bool = False,
    members: int = 1,
) -> None:
    """Give `sink` the distance from each row of `x` to each row of `y`. No size may be 0."""
    (m, k), n, machine = x.shape, y.shape[0], targets.current()
    streams = m <= _few(machine, k) and not (y.transposed or layout(y.words).columns_dense)
    if streams:
        x = by_rows(x)
    recipe = Recipe(bit_layout(x), bit_layout(y), (k >= 1 << 15) + (k >= _LONG), weights, sink, form)
    shape, arrays = (m, n, k), (x.words, y.words, *arrays)
    if streams:
        size = min(machine.vector_bytes, max(8, 1 << ((k - 1) // 8).bit_length()))
        steps = _Steps(size, k <= 8 * size, k % (8 * size) > 0, y.words.strides[-2] == size < machine.vector_bytes)
        stream.multiply(_Dots, (recipe, steps), arrays, shape, shape, k // 8, members)
    elif machine.popcount_bytes:
        nest.multiply(_Pairs, recipe, arrays, shape, shape, members)
    else:
        nest.multiply(_Lookups, recipe, (_tables(), *arrays), shape, shape, members)


def swaps(out: np.ndarray) -> bool:
    """Whether to compute the transpose. Vectors run along the rows, which should be long, and if possible dense."""
    m, n = out.shape
    return n < m if min(m, n) <= targets.current().vector_bytes // 2 else out.strides[0] == out.itemsize


def count(metric: str, x: Packed, y: Packed, out: np.ndarray) -> None:
    """`out[i, j] = metric(x[i], y[j])`."""
    k = x.shape[1]
    if not (out.size and k):
        out[...] = 0
        return
    if swaps(out):
        x, y, out = y, x, out.T
    feed(Scores, (metric, layout(out), k >= _LONG), (out,), x, y, metric == "tanimoto")
