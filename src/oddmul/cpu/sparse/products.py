"""The fused products over pairs: `out[target] += features[source] @ weights[offset]`, and the weights' gradient.

Both run on one register tile, of broadcast numbers by vectors. A forward task owns a block of target rows, and
reads source rows where they lie. A gradient task owns one offset's sums over a run of blocks. Neither the order
of the pairs nor the runs depend on the thread count, so the results do not.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from oddmul.cpu import target as targets
from oddmul.cpu import threads
from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.elementary import multiply_add
from oddmul.cpu.fetch import fetch_numbers, prefetch
from oddmul.cpu.sparse.operands import Groups, Rows, aligned, odd_lines, sum_dtype
from oddmul.cpu.sparse.pairs import BLOCK, Identity, Pairs
from oddmul.cpu.sparse.twins import TWINS, multiply_add_twins, suit
from oddmul.cpu.staging import (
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
    repeat,
    scratch,
    target,
    unrolled,
    where,
)
from oddmul.cpu.target import Target
from oddmul.cpu.views import Arguments, Layout, layout

_RATE = 30e9  # terms a second on one thread, roughly
_PACKING_RATE = 4e9  # weights, likewise
_SLAB = 128  # the most output channels in a task
_SOURCE_BYTES = 16 << 10  # of source rows, which stay in the nearest cache while the panels of weights pass by
_AHEAD = 18  # pairs
_CHUNK = 128  # pairs that a gradient tile sums at a time


class Layer(NamedTuple):
    """What a kernel is specialised for. Each group's output channels are cut into panels, as wide as the tile."""

    dtype: np.dtype
    row_dtype: np.dtype
    groups: int
    inputs: int  # channels in one group
    outputs: int
    height: int  # of the register tile
    vectors: int
    lanes: int
    operand: np.dtype  # what a lane multiplies: the type of the sums, or `TWINS`

    @property
    def terms(self) -> int:
        """Of a sum, in one step of a tile."""
        return 2 if self.operand == TWINS else 1

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def across(self) -> int:
        """Panels in one group."""
        return ceiling(self.outputs, self.width)

    @property
    def panels(self) -> int:
        return self.groups * self.across

    @property
    def slab(self) -> int:
        """The most panels in a task."""
        return min(self.panels, _SLAB // self.width)

    @property
    def window(self) -> int:
        """The most input channels that a task reads: those of the groups that its panels touch."""
        return min(self.groups, ceiling(self.slab - 1, self.across) + 1) * self.inputs

    def first_input(self, panel: Value) -> Index:
        """The first input channel of a panel's group."""
        return panel // self.across * self.inputs if self.groups > 1 else 0

    def window_start(self, first: Value) -> Value:
        """For the task whose first panel is `first`."""
        return least(self.first_input(first), self.groups * self.inputs - self.window)

    @property
    def window_pitch(self) -> int:
        return odd_lines(ceiling(self.window, self.lanes) * self.lanes, sum_dtype(self.dtype))

    def seconds(self, pairs: int) -> float:
        return pairs * (self.inputs + 4) * self.panels * self.width / _RATE


@cache
def _layer(
    target: Target, dtype: np.dtype, row_dtype: np.dtype, twins: bool, groups: int, inputs: int, outputs: int
) -> Layer:
    lanes = target.lanes(sum_dtype(dtype).itemsize)

    def height(vectors: int) -> int:
        """Beside the sums lie a row of vectors and a broadcast. Each row's address takes a general register."""
        return min(8, (target.registers - vectors - 1) // vectors)

    def cycles(vectors: int) -> float:
        """For each row and step, given two multiply-adds and two loads a cycle, which overlap imperfectly."""
        rows = height(vectors)
        return ceiling(outputs, vectors * lanes) * (rows * vectors + (rows + vectors) / 4) / rows

    vectors = min(range(1, 5 if target.registers >= 32 else 4), key=cycles)
    operand = TWINS if twins else sum_dtype(dtype)
    return Layer(dtype, row_dtype, groups, inputs, outputs, height(vectors), vectors, lanes, operand)


def _sums(
    layer: Layer, steps: Index, left: Callable[[Value], list[Pointer]], right: Pointer, height: int
) -> list[list[Value]]:
    """Row i is the sum over k of the number at `left(k)[i]` times row k of the panel `right`."""
    lanes, vectors, times = layer.lanes, range(layer.vectors), target().unroll
    step = multiply_add_twins if layer.operand == TWINS else multiply_add
    sums = Variable([[constant(0, sum_dtype(layer.dtype), lanes) for _ in vectors] for _ in range(height)])
    for k in unrolled(0, steps, steps if isinstance(steps, int) and steps <= 8 * times else times):
        row = [(right + (k * layer.width + v * lanes)).load(lanes) for v in vectors]
        numbers = (at.load() for at in left(k))
        sums.value = [[step(x, y, z) for y, z in zip(row, old)] for x, old in zip(numbers, sums.value)]
    return sums.value


def _add(sums: list[list[Value]], totals: Callable[[int], Pointer]) -> None:
    """Rows are added one after another, so two of them may go to the same place. No store delays an address."""
    for row, start in zip(sums, [totals(i) for i in range(len(sums))]):
        for v, vector in enumerate(row):
            at = start + v * len(vector)
            at.store(at.load(len(vector)) + vector)


def _panel_vectors(layer: Layer, rows: Rows, panel: Value) -> Iterator[tuple[Value, Index, int]]:
    """For each vector of a panel: its channel in `rows`, its place in the panel, and its length."""
    first = panel // layer.across * layer.outputs + panel % layer.across * layer.width
    ragged = layer.outputs % layer.width
    for last in branches(panel % layer.across == layer.across - 1) if ragged else [False]:
        for j, count in rows.vectors(ragged if last else layer.width):
            yield first + j, j, count


def _put(start: Pointer, k: Value, pitch: int, vector: Value) -> None:
    """Store term `k` of some sums, whose steps lie `pitch` apart. Twins must come in order."""
    if start.dtype != TWINS:
        (start + k * pitch).store(vector.astype(start.dtype))
        return
    at, bits = start + (k >> 1) * pitch, vector.view(TWINS)
    at.store(where(k & 1 == 0, bits >> 16, at.load(len(bits)) | bits))


def _copy_window(layer: Layer, features: Rows, row: Value, start: Value, to: Pointer, k: Value) -> None:
    for j, count in features.vectors(layer.window):
        _put(to + j, k, layer.window_pitch, features.load(row, start + j, count))


def _pack(form: Layout, dtype: np.dtype, vectors: int) -> None:
    """Weights become `[offset, group, panel, input channel, width]`, filled up with zeros."""
    arguments, lanes = Arguments(), target().lanes(dtype.itemsize)
    weights, packed, width = arguments.matrix(form), arguments.pointer(dtype), vectors * lanes
    across, steps = ceiling(weights.columns, width), weights.rows // (2 if dtype == TWINS else 1)
    for number in loop(*arguments.span(arguments.integer(), weights.shape[0] * weights.shape[1] * across)):
        column, panel = number % across * width, packed + number * steps * width

        def put(i: Value, j: Value, vector: Value, panel: Pointer = panel) -> None:
            _put(panel + j, i, width, vector)

        columns = least(weights.columns - column, width)
        fetch_numbers(weights.member(number // across), index(0), column, weights.rows, columns, lanes, put, vectors)


def _forward(layer: Layer) -> None:
    arguments, dtype, height = Arguments(), sum_dtype(layer.dtype), layer.height
    pairs = Groups(arguments, layer.row_dtype)
    features, out = (Rows(arguments, layer.dtype, layer.groups * size) for size in (layer.inputs, layer.outputs))
    packed, bias = arguments.pointer(layer.operand), arguments.pointer(dtype)
    slab = arguments.integer()
    slabs = ceiling(index(layer.panels), slab)
    block, first = arguments.task // slabs, arguments.task % slabs * slab
    panels, count = least(layer.panels - first, slab), least(out.count - block * BLOCK, BLOCK)

    pitch = odd_lines(layer.slab * layer.width, dtype)
    totals = scratch(dtype, (BLOCK + 1) * pitch)  # the extra row takes what a tile computes past its group's end
    for i in loop(0, count + 1):
        for j in loop(0, panels * layer.width, layer.lanes):
            (totals + (i * pitch + j)).store((bias + (first * layer.width + j)).load(layer.lanes))

    chunk = max(1, _SOURCE_BYTES // (layer.window * dtype.itemsize * height)) * height
    window, depth = layer.window_start(first), layer.inputs // layer.terms
    widened = None if layer.dtype == dtype or layer.operand == TWINS else scratch(dtype, chunk * layer.window_pitch)

    def multiply(start: Value, i: Value, rest: Value | None, panel: Value, weights: Pointer) -> None:
        """One tile of a chunk. Addresses are worked out for each panel, which the integer pipes have time for."""
        places = [i + (r if rest is None else least(r, rest - 1)) for r in range(height)]
        rows = [
            widened + j * layer.window_pitch if widened else features.at(pairs.source(start + j), window)
            for j in places
        ]
        rows = [(row + (layer.first_input(first + panel) - window)).view(layer.operand) for row in rows]

        def total(r: int) -> Pointer:
            owner = pairs.target(start + places[r]) & (BLOCK - 1)
            return totals + ((owner if rest is None else where(rest > r, owner, count)) * pitch + panel * layer.width)

        for r in range(height) if rest is None and not widened else ():
            features.at(pairs.source(least(start + i + _AHEAD, pairs.count - height) + r), window).prefetch()
        if layer.inputs >= 64:  # a long tile hides the wait, and a short one has no time to spare
            for r in range(height):
                prefetch(total(r), layer.width)
        steps = depth if rest is None else index(depth)  # only a whole tile is worth unrolling
        _add(_sums(layer, steps, lambda k: [row + k for row in rows], weights, height), total)

    for offset in loop(0, pairs.offsets):
        for start, size in blocks(*pairs.span(offset, block), chunk):
            if widened:
                for i in loop(0, size):
                    _copy_window(layer, features, pairs.source(start + i), window, widened, i)
            for panel in loop(0, panels):
                weights = packed + (offset * layer.panels + first + panel) * (depth * layer.width)
                for i, rest in chunks(0, size, height):
                    multiply(start, i, rest, panel, weights)

    for i in loop(0, count):
        for panel in loop(0, panels):
            for channel, place, length in _panel_vectors(layer, out, first + panel):
                vector = (totals + (i * pitch + panel * layer.width + place)).load(layer.lanes)
                out.store(block * BLOCK + i, channel, vector, length)


def _pointwise(layer: Layer) -> None:
    """`_forward` for `Identity` pairs and features that need no widening: sums go straight to their rows."""
    arguments, height = Arguments(), layer.height
    features, out = (Rows(arguments, layer.dtype, layer.groups * size) for size in (layer.inputs, layer.outputs))
    packed, bias = arguments.pointer(layer.dtype), arguments.pointer(layer.dtype)

    def multiply(rows: list[Value], panel: Value) -> None:
        starts = [features.at(row, layer.first_input(panel)) for row in rows]
        weights = packed + panel * (layer.inputs * layer.width)
        sums = _sums(layer, layer.inputs, lambda k: [start + k for start in starts], weights, height)
        for channel, place, length in _panel_vectors(layer, out, panel):
            assert isinstance(place, int)
            more = (bias + (panel * layer.width + place)).load(layer.lanes)
            for row, vectors in zip(rows, sums):
                out.store(row, channel, more + vectors[place // layer.lanes], length)

    chunk = max(4, _SOURCE_BYTES // (features.channels * layer.dtype.itemsize * height)) * height
    for start, size in blocks(*arguments.span(arguments.integer(), out.count), chunk):
        for panel in loop(0, layer.panels):
            for i in loop(0, size, height):
                multiply([start + least(i + r, size - 1) for r in range(height)], panel)


class _Plan(NamedTuple):
    layer: Layer
    pack: Kernel
    product: Kernel
    panels: int


@lru_cache(maxsize=1024)
def _plan(
    target: Target,
    dtype: np.dtype,
    row_dtype: np.dtype,
    form: Layout,
    sizes: tuple[int, ...],
    twins: bool,
    direct: bool,
) -> _Plan:
    layer = _layer(target, dtype, row_dtype, twins, *sizes)
    product = kernel(_pointwise if direct else _forward, layer)
    return _Plan(layer, kernel(_pack, form, layer.operand, layer.vectors), product, layer.panels)


def convolve(features: np.ndarray, weights: np.ndarray, bias: np.ndarray, pairs: Pairs, rows: int) -> np.ndarray:
    """`weights` is (offsets, groups, inputs, outputs), with any strides. `bias` has the type of the sums."""
    offsets, groups, inputs, outputs = weights.shape
    twins, direct = suit(features, weights, inputs), isinstance(pairs, Identity) and features.itemsize > 2
    layer, pack, product, panels = _plan(
        targets.current(), features.dtype, pairs.rows.dtype, layout(weights), weights.shape[1:], twins, direct
    )
    packed = aligned((offsets * panels, inputs // layer.terms, layer.width), layer.operand)
    seconds = packed.size / _PACKING_RATE
    size, tasks = threads.share(len(packed), seconds)
    threads.run(pack, [weights, packed], [size], tasks, seconds)
    if outputs % layer.width:
        given, bias = bias.reshape(groups, outputs), np.zeros((groups, layer.across * layer.width), bias.dtype)
        bias[:, :outputs] = given

    out, seconds = aligned((rows, groups * outputs), features.dtype), layer.seconds(len(pairs.rows) + rows)
    if direct:
        size, tasks = threads.share(rows, seconds / 2, layer.height)
        threads.run(product, [features, out, packed, bias], [size], tasks, seconds / 2, rows)
        return out
    count, sharing = ceiling(rows, BLOCK), threads.threads_for(seconds)
    slab = ceiling(panels, max(ceiling(panels, layer.slab), ceiling(4 * sharing, count) if sharing > 1 else 1))
    arrays = [*pairs, features, out, packed, bias]
    threads.run(product, arrays, [slab], count * ceiling(panels, slab), seconds, len(pairs.rows))
    return out


def _filled(
    pairs: Groups, offset: Value, first: Value, last: Value, take: Callable[[Value, Value], None]
) -> Iterator[Value]:
    """Call `take(pair, slot)` for an offset's pairs in these blocks, and yield the slots filled after each chunk."""
    block, done = Variable(first), Variable(0)
    with repeat(lambda: block.value < last):
        filled = Variable(0)
        with repeat(lambda: (filled.value < _CHUNK) & (block.value < last)):
            start, stop = pairs.span(offset, block.value)
            start += done.value
            size = least(stop - start, _CHUNK - filled.value)
            for i in loop(0, size):
                take(start + i, filled.value + i)
            filled.value += size
            done.value = where(start + size == stop, 0, done.value + size)
            block.value += index(start + size == stop)
        yield filled.value


def _weight_gradient(layer: Layer) -> None:
    arguments, dtype, width = Arguments(), sum_dtype(layer.dtype), layer.width
    pairs = Groups(arguments, layer.row_dtype)
    features, gradient = (Rows(arguments, layer.dtype, layer.groups * size) for size in (layer.inputs, layer.outputs))
    parts, run = arguments.pointer(dtype), arguments.integer()
    slabs = ceiling(layer.panels, layer.slab)
    part, first = arguments.task // slabs, arguments.task % slabs * layer.slab
    block, offset, panels = part // pairs.offsets * run, part % pairs.offsets, least(layer.panels - first, layer.slab)

    def total(panel: Value, row: Index) -> Pointer:
        group = part * layer.groups + (first + panel) // layer.across
        return parts + ((group * layer.inputs + row) * layer.across + (first + panel) % layer.across) * width

    zeros = constant(0, dtype, width)
    window, pitch, panel_pitch = layer.window_start(first), layer.window_pitch, (_CHUNK + 1) * width
    left, right = scratch(layer.operand, _CHUNK * pitch), scratch(layer.operand, layer.slab * panel_pitch)
    for panel in loop(0, panels):
        for i in loop(0, layer.inputs):
            total(panel, i).store(zeros)
        if layer.outputs % width:
            for slot in loop(0, _CHUNK):
                (right + (panel * panel_pitch + slot * width)).store(zeros.view(layer.operand))

    def take(pair: Value, slot: Value) -> None:
        row = pairs.target(pair)
        _copy_window(layer, features, pairs.source(pair), window, left, slot)
        for panel in loop(0, panels):
            for channel, j, count in _panel_vectors(layer, gradient, first + panel):
                _put(right + (panel * panel_pitch + j), slot, width, gradient.load(row, channel, count))

    def multiply(steps: Value, i: Value, height: int, panel: Value) -> None:
        strip = left + (layer.first_input(first + panel) - window + i)
        numbers = lambda k: [strip + (k * pitch + r) for r in range(height)]  # noqa: E731
        _add(_sums(layer, steps, numbers, right + panel * panel_pitch, height), lambda r: total(panel, i + r))

    # Input channels are cut into strips whose heights differ by one at most, so that none is short of work.
    short, taller = divmod(layer.inputs, ceiling(layer.inputs, layer.height))
    strips = (0, taller * (short + 1), short + 1), (taller * (short + 1), layer.inputs, short)
    for filled in _filled(pairs, offset, block, least(block + run, pairs.blocks), take):
        for start, stop, height in strips:
            for i in loop(start, stop, height) if start < stop else ():
                for panel in loop(0, panels):
                    multiply(ceiling(filled, layer.terms), i, height, panel)


def runs(blocks: int, part: int, operands: int) -> tuple[int, int]:
    """Cut blocks into runs with partial sums of `part` elements each: the blocks in a run, and how many runs.

    A run's rows stay in cache while its offsets take turns. The sums stay small beside the `operands`' elements.
    """
    size = ceiling(blocks, max(1, min(blocks // 4, operands // (4 * part), (1 << 23) // part)))
    return size, ceiling(blocks, size)


def weight_gradient(features: np.ndarray, gradient: np.ndarray, pairs: Pairs, groups: int) -> np.ndarray:
    """(offsets, groups, inputs, outputs), in the type of the sums."""
    (offsets, count, _), inputs, outputs = pairs.groups.shape, features.shape[1] // groups, gradient.shape[1] // groups
    twins = suit(features, gradient, inputs)
    layer = _layer(targets.current(), features.dtype, pairs.rows.dtype, twins, groups, inputs, outputs)
    run, count = runs(count, offsets * inputs * layer.panels * layer.width, features.size + gradient.size)
    parts = aligned((count, offsets, groups, inputs, layer.across * layer.width), sum_dtype(features.dtype))
    tasks, work = count * offsets * ceiling(layer.panels, layer.slab), len(pairs.rows)
    arrays = [*pairs, features, gradient, parts]
    threads.run(kernel(_weight_gradient, layer), arrays, [run], tasks, layer.seconds(work), work)
    return add_parts(parts[..., :outputs])


def add_parts(parts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(parts[0]) if len(parts) == 1 else parts.sum(0)
