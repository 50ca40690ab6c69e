"""±1 convolution for groups of few channels, as in depthwise and first layers, where a patch is too short to pack.

Each lane takes one tile of the results of one group of one image, so all lanes do the same at any stride or width.
A byte of the block holds a nibble of one pixel's channels, so a term is one XOR and one table lookup, which gives 0 for
padding. The sums are then turned back into rows.
"""

import itertools
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.convolution import Planes
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    INDEX,
    WORD,
    Pointer,
    Value,
    Variable,
    blocks,
    branches,
    cancelled,
    ceiling,
    constant,
    greatest,
    index,
    least,
    loop,
    perform,
    scratch,
    target,
    when,
    where,
)
from oddmul.cpu.vector import SEGMENT, load_transposed, lookup, split, transpose_segments
from oddmul.cpu.views import Arguments, Layout, Matrix, layout
from oddmul.window import Window

_LANES = 32
_RUN = 8 * SEGMENT  # pixels that are spread at a time
_BLOCK = 1 << 17  # bytes; a larger block is slower to read
_LARGEST_BLOCK = 1 << 21
_SMALL = np.dtype("int8")
_LOOKUPS = 31  # the most that a sum of that type holds
_PADDING = 0x80
# By the channels in a nibble, and the bits of it that differ.
_PRODUCTS = (np.arange(5)[:, None] - 2 * np.bitwise_count(np.arange(SEGMENT))).astype(_SMALL)
_CYCLES = 3e9  # a second


class _Cut(NamedTuple):
    """The tiles along one axis. A single tile reads just the input; others read past it, and wipe that out after."""

    tiles: Any
    steps: Any  # results in a tile,
    stride: Any  # and how far apart their inputs are
    size: Any  # of the input
    start: Any  # the first position that the first tile reads,
    read: Any  # and how many a tile reads
    before: Any  # padding in the block, before those
    room: Any  # the block's length


def _cut(window: Window, tiles: int) -> _Cut:
    steps, (size, _, stride, _, padding, trailing) = ceiling(window.steps, tiles), window
    if tiles == 1:
        return _Cut(1, steps, stride, size, 0, size, padding, padding + size + trailing)
    read = (steps - 1) * stride + window.reach
    return _Cut(ceiling(window.steps, steps), steps, stride, size, -padding, read, 0, read)


class _Tiles:
    """The kernel's work on one vector of tiles, which are numbered by group, then across, then down, then image."""

    def __init__(self, arguments: Arguments, number: np.dtype, form: Layout, scaled: bool) -> None:
        self.bits, self.out = arguments.pointer(BYTE), arguments.matrix(form)
        self.weights = arguments.matrix(Layout(BYTE, 3, True, False))
        self.pixels, self.origins, self.places, self.tables = map(arguments.pointer, (INDEX, INDEX, INDEX, BYTE))
        self.number, self.dtype = number, form.dtype.newbyteorder("=")
        self.affine = [arguments.pointer(self.dtype) for _ in range(2 * scaled)]
        self.down, self.across = (_Cut(*arguments.integers(len(_Cut._fields))) for _ in range(2))
        self.groups, self.channels, self.item_bits, self.channel_bits, self.length, self.flat = arguments.integers(6)
        self.counts = self.groups, self.across.tiles, self.down.tiles, self.out.shape[0]
        self.block, self.sums = scratch(BYTE, _LARGEST_BLOCK), scratch(number, _LARGEST_BLOCK + 4096)
        self.lanes = scratch(INDEX, 4 * _LANES)
        self.pitch = (ceiling(self.down.steps * self.across.steps, SEGMENT) | 1) * SEGMENT  # of a lane's sums
        self.nibbles = ceiling(self.channels, 4)
        size = self.down.room * self.across.room * self.nibbles * _LANES
        perform("llvm.memset", self.block, constant(_PADDING, BYTE), size, constant(0, BOOL))

    def lane(self, lane: Value) -> list[Value]:
        """Its group, the column and row of its first result, and its image."""
        return [self.lanes[4 * lane + i] for i in range(4)]

    def run(self, first: Value, count: Value) -> None:
        rests = itertools.accumulate(self.counts, operator.floordiv, initial=first)
        digits = [rest % size for rest, size in zip(rests, self.counts)]
        place = Variable(digits)
        for lane in loop(0, count):
            carry, following = constant(1, BOOL), []
            for i, (digit, size) in enumerate(zip(place.value, self.counts)):
                self.lanes[4 * lane + i] = digit * (1, self.across.steps, self.down.steps, 1)[i]
                digit, carry = digit + index(carry), carry & (digit + 1 == size)
                following.append(where(carry, 0, digit))
            place.value = following
        self._spread(count)
        with when(self.down.tiles * self.across.tiles > 1):
            for lane in loop(0, count):
                self._wipe(lane)
        for each in loop(0, self.weights.shape[0], until=cancelled):
            self._add(self.weights.member(each), digits[0])
            for lane in loop(0, count):
                self._write(lane, each)

    def _corner(self, lane: Value) -> tuple[Value, Value]:
        """The first row and column that it reads."""
        _, column, row, _ = self.lane(lane)
        return self.down.start + row * self.down.stride, self.across.start + column * self.across.stride

    def _spread(self, count: Value) -> None:
        """Fill the block. Tiles that span whole rows read them as one line."""
        wide, area, starts = self.across.size, self.down.read * self.across.read, scratch(INDEX, _LANES)
        for lane in loop(0, count):
            (group, _, _, item), (y, x) = self.lane(lane), self._corner(lane)
            starts[lane] = item * self.item_bits + group * self.channels * self.channel_bits + y * wide + x
        masks, line = scratch(BYTE, 8 * _LANES), where(self.across.tiles == 1, area, self.across.read)
        masks.store(constant(np.repeat(1 << np.arange(8), _LANES), BYTE))
        for channel in loop(0, self.channels):
            nibble, own = self.block + (channel >> 2) * _LANES, (index(1) << (channel & 3)).astype(BYTE)
            for y in loop(0, area // line):
                for x, size in blocks(0, line, _RUN):
                    octets = self._read(starts, count, channel * self.channel_bits + y * wide + x)
                    for first in branches(own == 1):
                        for i in loop(0, size):
                            ones = (octets + (i >> 3) * _LANES).load(_LANES) & (masks + (i & 7) * _LANES).load(_LANES)
                            to = nibble + self.pixels[y * line + x + i]
                            to.store(least(ones, 1) if first else to.load(_LANES) | where(ones == 0, 0, own))

    def _read(self, starts: Pointer, count: Value, offset: Value) -> Pointer:
        """A run of each lane's bits, as vectors of one byte of each. Bits outside all the images are rubbish."""
        octets, spare = scratch(BYTE, SEGMENT * _LANES), scratch(BYTE, SEGMENT + 1)
        for lane in loop(0, count):
            byte, shift = starts[lane] + offset >> 3, (starts[lane] + offset & 7).view(WORD)
            for inside in branches((byte >= 0) & (byte + SEGMENT < self.length), likely=True):
                for i in () if inside else loop(0, SEGMENT + 1):
                    spare[i] = self.bits[least(greatest(byte + i, 0), self.length - 1)]
                low, high = (((self.bits + byte if inside else spare) + i).view(WORD).load(2) for i in range(2))
                (octets + lane * SEGMENT).store(((low >> shift) | (high << 8 - shift)).view(BYTE))
        for place, vector in enumerate(load_transposed(lambda lane: octets + lane * SEGMENT, _LANES)):
            (octets + place * _LANES).store(vector)
        return octets

    def _wipe(self, lane: Value) -> None:
        """Put padding where the lane has read outside its image."""
        (top, left), width = self._corner(lane), self.across.read
        inside = least(greatest(0 - left, 0), width), greatest(least(self.across.size - left, width), 0)
        clear = (top >= 0) & (top + self.down.read <= self.down.size) & (inside[1] - inside[0] == width)
        for y in loop(0, where(clear, 0, self.down.read)):
            start = where((top + y >= 0) & (top + y < self.down.size), inside[0], width)
            for first, stop in (0, start), (greatest(start, inside[1]), width):
                for x in loop(first, stop):
                    for nibble in loop(0, self.nibbles):
                        self.block[self.pixels[y * width + x] + nibble * _LANES + lane] = _PADDING

    def _add(self, weights: Matrix, group: Value) -> None:
        """The sums of one filter of each lane's group."""
        side, terms, small = SEGMENT // self.number.itemsize, weights.rows, self.number == _SMALL
        together = min(8, target().registers * target().vector_bytes // (2 * _LANES))
        found = scratch(self.number, side * _LANES)
        for first in loop(0, self.down.steps * self.across.steps, side):
            for part in loop(0, side, together):
                origins = [self.block + self.origins[first + part + i] for i in range(together)]
                totals = [found + (part + i) * _LANES for i in range(together)]
                for at in [] if small else totals:
                    at.store(constant(0, self.number, _LANES))
                for start, count in [(index(0), terms)] if small else blocks(0, terms, _LOOKUPS):
                    sums = Variable([constant(0, BYTE, _LANES)] * together)
                    for term in loop(start, start + count):
                        weight, table = weights.load(term, group, _LANES), (self.tables + term * SEGMENT).load(SEGMENT)
                        differences = [(at + self.places[term]).load(_LANES) ^ weight for at in origins]
                        sums.value = [x + lookup(table, y) for x, y in zip(sums.value, differences)]
                    for at, x in zip(totals, sums.value):
                        at.store(x.view(_SMALL) if small else at.load(_LANES) + x.view(_SMALL).astype(self.number))
            for i, x in enumerate(transpose_segments([(found + i * _LANES).load(_LANES) for i in range(side)])):
                for j, segment in enumerate(split(x, side)):
                    (self.sums + ((i + j * side) * self.pitch + first)).store(segment)

    def _write(self, lane: Value, each: Value) -> None:
        (group, column, row, item), out = self.lane(lane), self.out
        channel, lanes = group * self.weights.shape[0] + each, 2 * target().lanes(4)
        data = out.data + (item * out.strides[0] + channel * out.strides[1])
        plane = Matrix(out.layout._replace(ndim=2), data, out.shape[2:], out.strides[2:])
        rows, columns = least(out.rows - row, self.down.steps), least(out.columns - column, self.across.steps)
        rows, columns = where(self.flat != 0, 1, rows), where(self.flat != 0, rows * columns, columns)
        affine = [x[channel] for x in self.affine]
        for y in loop(0, rows):
            sums = self.sums + (lane * self.pitch + y * self.across.steps)
            for whole in branches(columns >= lanes):
                for x in (least(x, columns - lanes) for x in loop(0, columns, lanes)) if whole else [index(0)]:
                    result = (sums + x).load(lanes).astype(self.dtype)
                    result = result * affine[0] + affine[1] if affine else result
                    plane.store(row + y, column + x, result, None if whole else columns)


def _convolve(number: np.dtype, form: Layout, scaled: bool) -> None:
    arguments = Arguments()
    tiles = _Tiles(arguments, number, form, scaled)
    for first, count in blocks(*arguments.span(*arguments.integers(2)), _LANES):
        tiles.run(first, count)


def _number(terms: int) -> np.dtype:
    return np.dtype("int8" if terms < 128 else "int16")


@lru_cache(maxsize=256)
def _best_cut(members: int, channels: int, filters: int, down: Window, across: Window) -> tuple[float, _Cut, _Cut]:
    """Cycles in all, and the tiles that take so few, for this many groups of images."""
    terms = channels * down.taps * across.taps
    size, nibbles = _number(terms).itemsize, ceiling(channels, 4)

    def cycles(rows: _Cut, columns: _Cut) -> float:
        block, results = rows.room * columns.room * nibbles * _LANES, rows.steps * columns.steps
        if block > _LARGEST_BLOCK or terms >= 1 << 15:
            return np.inf
        lines, written = (1, 1) if columns.tiles == 1 else (rows.read, rows.steps)
        area, count = rows.read * columns.read, members * rows.tiles * columns.tiles
        reading = channels * ((3 if block <= _BLOCK else 6) * area + 200 * lines * ceiling(area // lines, _RUN))
        if count > members:  # the tiles at the edges are wiped
            reading += 8 * _LANES * nibbles * (columns.read / rows.tiles + rows.read / columns.tiles)
        adding = (
            (down.taps * across.taps * nibbles * (0.9 if block <= _BLOCK else 1.2) + 4 * size)
            * SEGMENT
            * ceiling(results, SEGMENT)
        )
        each = 500 + reading + filters * (adding + 6 * results + 30 * _LANES * written)
        return each * (ceiling(count, _LANES) + 1)  # the last vector leaves the other threads idle

    choices = ([_cut(x, 1 << i) for i in range((x.steps - 1).bit_length() + 1)] for x in (down, across))
    return min((cycles(rows, columns), rows, columns) for rows, columns in itertools.product(*choices))


def suits(members: int, channels: int, filters: int, down: Window, across: Window) -> bool:
    """Whether this is quicker than the bit product, for `members` groups of this many channels and filters."""
    taps, pixels = down.taps * across.taps, members * down.steps * across.steps
    packed = pixels * (filters * (2.5 + taps * ceiling(channels, 8) / 40) + 60 + 4 * taps) + 150_000
    return _best_cut(members, channels, filters, down, across)[0] < packed


@lru_cache(maxsize=64)
def _offsets(channels: int, down: Window, across: Window, rows: _Cut, columns: _Cut) -> list[np.ndarray]:
    """Where in the block each pixel goes, where each result's patch starts, and where each term lies in a patch.

    The last array has each term's table.
    """
    nibbles = np.arange(ceiling(channels, 4))

    def grid(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return (y[:, None] * columns.room + x).astype(INDEX).ravel() * len(nibbles) * _LANES

    pixels = grid(*(cut.before + np.arange(cut.read) for cut in (rows, columns)))
    origins = grid(*(np.arange(cut.steps) * cut.stride for cut in (rows, columns)))
    places = grid(*(np.arange(x.taps) * x.dilation for x in (down, across)))[:, None] + nibbles * _LANES
    tables = np.tile(_PRODUCTS[np.minimum(channels - 4 * nibbles, 4)], (len(places), 1))
    return [pixels, np.pad(origins, (0, SEGMENT)), places.ravel(), tables]


def conv2d(
    planes: Planes,
    filters: np.ndarray,
    channels: int,
    windows: tuple[Window, Window],
    out: np.ndarray,
    *affine: np.ndarray,
) -> None:
    """As `convolution.conv2d`, from packed planes."""
    groups, form = planes.channels // channels, layout(out)
    each, members = len(filters) // groups, len(out) * groups
    cycles, rows, columns = _best_cut(members, channels, each, *windows)
    offsets, terms = _offsets(channels, *windows, rows, columns), channels * windows[0].taps * windows[1].taps
    # Groups come last, and go round again so that a vector of them may start anywhere.
    weights = filters.reshape(groups, -1).T.take(np.arange(groups + _LANES) % groups, axis=1)
    if channels > 4:
        halves = np.stack([weights & 15, weights >> 4], 1).reshape(-1, 2 * filters.shape[-1], groups + _LANES)
        weights = np.ascontiguousarray(halves[:, : ceiling(channels, 4)])
    weights = weights.reshape(each, -1, groups + _LANES)
    step = out.itemsize if form.rows_dense else out.strides[3]
    flat = columns.tiles == 1 and out.strides[2] == columns.steps * step
    count, seconds = members * rows.tiles * columns.tiles, cycles / _CYCLES
    per_task, tasks = threads.share(count, seconds, _LANES)
    sizes = *rows, *columns, groups, channels, planes.item_bits, planes.channel_bits, planes.bits.size, flat
    code, arrays = kernel(_convolve, _number(terms), form, bool(affine)), (planes.bits, out, weights, *offsets, *affine)
    threads.run(code, arrays, (*sizes, per_task, count), tasks, seconds, out.size * terms)
