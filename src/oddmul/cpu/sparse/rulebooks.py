"""Find the pairs of rows that a convolution joins, already grouped by offset and block.

Each kernel runs twice. The first pass only counts, which says where each group starts, and the second fills them in.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.sparse import keys as hashing
from oddmul.cpu.sparse.keys import CLASS, Fields, Key, Scaling, load_key, moved, probe, row_dtype, store_key, within
from oddmul.cpu.sparse.operands import Groups
from oddmul.cpu.sparse.pairs import BLOCK, Identity, Pairs
from oddmul.cpu.staging import (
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
    index,
    least,
    loop,
    repeat,
    scratch,
    unrolled,
    when,
)
from oddmul.cpu.vector import popcount, set_bits
from oddmul.cpu.views import Arguments

_FILTER_BITS = 32  # for each site; so one miss in 32 or fewer goes on to the table


class _Passes:
    """Runs a kernel that takes pairs, `arrays`, whether it is filling, and `integers`."""

    def __init__(self, code: Kernel, dtype: np.dtype, offsets: int, targets: int, tasks: int, seconds: float) -> None:
        self._code, self._tasks, self._seconds = code, tasks, seconds
        self._rows, self._groups = np.zeros((0, 2), dtype), np.zeros((offsets, ceiling(targets, BLOCK), 2), INDEX)

    def _run(self, filling: bool, arrays: Sequence[np.ndarray], integers: Sequence[int]) -> None:
        if self._groups.size:
            arrays = [self._rows, self._groups, *arrays]
            threads.run(self._code, arrays, [filling, *integers], self._tasks, self._seconds)

    def count(self, arrays: Sequence[np.ndarray], integers: Sequence[int]) -> int:
        """Make room for the pairs, leave every group empty at its start, and say how much room there is."""
        self._run(False, arrays, integers)
        counts = self._groups[..., 1].T  # a block's groups lie together
        starts = counts.cumsum().reshape(counts.shape) - counts
        self._rows = np.zeros((int(counts.sum()), 2), self._rows.dtype)
        self._groups[...] = starts.T[..., None]
        return len(self._rows)

    def fill(self, arrays: Sequence[np.ndarray], integers: Sequence[int]) -> Pairs:
        self._run(True, arrays, integers)
        return Pairs(self._rows, self._groups)

    def both(self, arrays: Sequence[np.ndarray], integers: Sequence[int]) -> Pairs:
        self.count(arrays, integers)
        return self.fill(arrays, integers)


@contextmanager
def _appending(pairs: Groups, offset: Value, block: Value) -> Iterator[Variable]:
    """A group's stop, to be moved on."""
    bounds = pairs.bounds(offset, block)
    stop = Variable(bounds[1])
    yield stop
    bounds[1] = stop.value


def _reverse(old: np.dtype, new: np.dtype) -> None:
    arguments = Arguments()
    pairs, given, filling = Groups(arguments, new), Groups(arguments, old), arguments.integer() != 0
    for offset in loop(*arguments.span(arguments.integer(), pairs.offsets)):
        for block in loop(0, given.blocks):
            for pair in loop(*given.span(offset, block), until=cancelled):
                target = given.source(pair)
                with _appending(pairs, offset, index(target.view(WORD) // BLOCK)) as stop:
                    with when(filling):
                        pairs.put(stop.value, given.target(pair), target)
                    stop.value += 1


def reverse(pairs: Pairs, sources: int, targets: int) -> Pairs:
    """The same pairs from target to source. They may come in blocks of any size."""
    offsets, dtype, seconds = len(pairs.groups), row_dtype(sources, targets), len(pairs.rows) * 6e-9
    size, tasks = threads.share(offsets, seconds)
    return _Passes(kernel(_reverse, pairs.rows.dtype, dtype), dtype, offsets, sources, tasks, seconds).both(
        pairs, [size]
    )


def identity(count: int, device: object) -> Pairs:
    """Small ones are kept, since making one is a tenth of a narrow layer's time."""
    return _identity(count) if count <= 1 << 17 else _identity.__wrapped__(count)


@lru_cache(maxsize=8)
def _identity(count: int) -> Pairs:
    rows, starts = np.arange(2 * count, dtype=row_dtype(2 * count)).reshape(count, 2), np.arange(0, count, BLOCK)
    rows >>= 1
    return Identity(rows, np.minimum(starts[None, :, None] + (0, BLOCK), count))


def from_lists(lists: Sequence[np.ndarray], sources: int, targets: int) -> tuple[Pairs, Pairs]:
    """Both directions, from each offset's rows of (source, target)."""
    ends = np.cumsum([0, *map(len, lists)])
    backward = reverse(Pairs(np.concatenate(lists), np.stack([ends[:-1], ends[1:]], axis=1)[:, None]), sources, targets)
    return reverse(backward, targets, sources), backward


def _filter_word(words: Pointer, bits: Value, key: Key) -> Pointer:
    """The word in which a key has bit `key[0] % 64`. Neighbours along the last axis mostly share one."""
    return words + (hashing.scatter([key[0] >> 6, *key[1:]]) >> (64 - bits).view(WORD))


def _mark(words: int) -> None:
    arguments = Arguments()
    keys, marks, (count, bits) = arguments.pointer(WORD), arguments.pointer(WORD), arguments.integers(2)
    for i in loop(0, count, until=cancelled):
        key = load_key(keys, i, words)
        _filter_word(marks, bits, key)[0] |= key[0].filled(1) << (key[0] & 63)


def _neighbours(dtype: np.dtype, words: int, repeats: bool) -> None:
    """Most neighbours are absent, so a filter of bits weeds them out, without a branch, before the table is probed.

    The first pass leaves a bit in `hopes` for each row that passes. Unless sites repeat, it counts them all as
    present, which leaves small gaps between the groups.
    """
    arguments = Arguments()
    pairs = Groups(arguments, dtype)
    slots, distinct, keys, steps, marks, hopes = (arguments.pointer(kind) for kind in [dtype] + [WORD] * 5)
    if repeats:  # the rows at site i are members[starts[i]:starts[i + 1]]
        starts, members = arguments.pointer(INDEX), arguments.pointer(dtype)
    filling, (count, centre, table_bits, filter_bits) = arguments.integer() != 0, arguments.integers(4)
    block, put_off = arguments.task, scratch(INDEX, BLOCK)
    rows = block * BLOCK, least((block + 1) * BLOCK, count)

    def emit(stop: Variable, source: Value, target: Value) -> None:
        with when(filling):
            pairs.put(stop.value, source, target)
        stop.value += 1

    def sift(first: Value, size: Value, step: Key) -> Value:
        passed = Variable(constant(0, WORD))
        for back in unrolled(0, size, 4):
            key = moved(load_key(keys, first + size - 1 - back, words), step)
            passed.value = 2 * passed.value + ((_filter_word(marks, filter_bits, key)[0] >> (key[0] & 63)) & 1)
        return passed.value

    def look_up(stop: Variable, row: Value, step: Key) -> None:
        site = index(probe(slots, distinct, table_bits, moved(load_key(keys, row, words), step))[0]) - 1
        if repeats:
            with when(site >= 0):
                for member in loop(starts[site], starts[site + 1]):
                    emit(stop, members[member], row)
        else:  # a miss is written over, or else stays in the gap
            pairs.put(stop.value, site & ~(site >> 63), row)
            stop.value += 1 + (site >> 63)

    def glance(stop: Variable, row: Value, step: Key, later: Variable) -> None:
        """As `look_up`, with no branch to mispredict: a row whose first slot is another's is put off."""
        key = moved(load_key(keys, row, words), step)
        site = index(slots[hashing.first_slot(table_bits, key)]) - 1
        clash = index(hashing.clashes(distinct, site + 1, key))
        pairs.put(stop.value, site & ~(site >> 63), row)
        put_off[later.value] = row
        stop.value += 1 + (site >> 63) - clash
        later.value += clash

    def search(stop: Variable, offset: Value) -> None:
        step, later = load_key(steps, offset, words), Variable(0)
        for first, size in blocks(*rows, 64):
            hope = hopes + ((block * pairs.offsets + offset) * (BLOCK // 64) + (first - rows[0]) // 64)
            with when(~filling):
                hope[0] = sift(first, size, step)
            for exactly in [True] if repeats else branches(filling):
                if exactly:
                    for i in set_bits(hope[0]):
                        if repeats:
                            look_up(stop, first + i, step)
                        else:
                            glance(stop, first + i, step, later)
                else:
                    stop.value += index(popcount(hope[0]))
        for i in () if repeats else loop(0, later.value):
            look_up(stop, put_off[i], step)

    for offset in loop(0, pairs.offsets):
        with _appending(pairs, offset, block) as stop:
            for own in branches(offset == centre):
                if own:
                    for row in loop(*rows):
                        emit(stop, row, row)
                else:
                    search(stop, offset)


def _steps(taps: Sequence[Sequence[int]]) -> np.ndarray:
    """Every choice of one tap an axis, in C order."""
    return np.array(list(itertools.product(*taps)), INDEX)


def submanifold(sites: np.ndarray, extent: Sequence[Sequence[int]], taps: Sequence[Sequence[int]]) -> Pairs:
    """Each row reads the rows at its site plus each step, and only itself at the step of zeros.

    `taps` lists the steps along each column of `sites`, and `extent` is what `keys.extent` gives.
    """
    count, dtype, steps = len(sites), row_dtype(len(sites)), _steps(taps)
    fields = Fields(
        *([end + pick(0, *axis) for end, axis in zip(ends, taps)] for ends, pick in zip(extent, (min, max)))
    )
    keys, numbers = fields.encode(sites, [Scaling()] * len(taps))[0], np.empty(count, dtype)
    table = hashing.number(keys, numbers, 3)
    filter_bits = (count * _FILTER_BITS // 64 + 1).bit_length()
    marks = np.zeros(1 << filter_bits, WORD)
    threads.run(kernel(_mark, fields.words), [keys, marks], [count, filter_bits], seconds=count * 1e-8)
    hopes = np.empty((ceiling(count, BLOCK), len(steps), BLOCK // 64), WORD)
    arrays, repeats = [*table, keys, fields.pack(steps), marks, hopes], len(table.keys) <= count
    if repeats:
        ranks, counts = hashing.rank(numbers, len(table.keys) - 1)
        starts, members = np.concatenate([[0], np.cumsum(counts, dtype=INDEX)]), np.empty(count, dtype)
        members[starts[numbers] + ranks] = np.arange(count, dtype=dtype)
        arrays += [starts, members]
    centre = next(iter(np.flatnonzero(~steps.any(1)).tolist()), -1)
    code, seconds = kernel(_neighbours, dtype, fields.words, repeats), count * len(steps) * 1.5e-9
    passes = _Passes(code, dtype, len(steps), count, ceiling(count, BLOCK), seconds)
    return passes.both(arrays, [count, centre, table.bits, filter_bits])


def _reach(dtype: np.dtype, words: int, classes: int) -> None:
    """List the keys that each row reaches. A stride lets each offset serve one class of rows, so they are chained."""
    arguments = Arguments()
    pairs = Groups(arguments, dtype)
    reached, keys, steps, limits, kinds, served = (arguments.pointer(kind) for kind in [WORD] * 4 + [CLASS, INDEX])
    filling, count = arguments.integer() != 0, arguments.integer()
    box = [load_key(limits, i, words) for i in range(3)]
    block, heads, chain = arguments.task, scratch(INDEX, classes + 1) + 1, scratch(INDEX, BLOCK)
    first, size = block * BLOCK, least(count - block * BLOCK, BLOCK)
    for kind in loop(-1, classes):
        heads[kind] = -1
    for back in loop(0, size):
        i = size - 1 - back
        head = heads + kinds[first + i]
        chain[i], head[0] = head[0], i
    for offset in loop(0, pairs.offsets):
        step, link = load_key(steps, offset, words), Variable(heads[served[offset]])
        with _appending(pairs, offset, block) as stop, repeat(lambda: link.value >= 0):  # noqa: B023
            key = moved(load_key(keys, first + link.value, words), step)
            with when(within(key, box), likely=True):
                with when(filling):
                    pairs.put(stop.value, 0, first + link.value)
                    store_key(reached, stop.value, key)
                stop.value += 1
            link.value = chain[link.value]


def spread(
    sites: np.ndarray,
    extent: Sequence[Sequence[int]],
    taps: Sequence[Sequence[int]],
    ups: Sequence[int],
    downs: Sequence[int],
    stops: Sequence[int | None],
    dtype: np.dtype,
) -> tuple[np.ndarray, Pairs]:
    """Each site c reaches every `(c * up + tap) / down` that is whole, and lies from 0 up to a stop that is not None.

    It gives the sites reached, in the order first seen, and the pairs from those to the rows that reach them.
    """
    scalings, moves, served = [], [], []
    for axis, up, down in zip(taps, ups, downs):
        places = {rest: place for place, rest in enumerate(sorted({(axis[0] - tap) % down for tap in axis}))}
        scalings.append(Scaling(up, axis[0], down, tuple(places)))
        moves.append([-((axis[0] - tap) // down) for tap in axis])
        served.append([places[(axis[0] - tap) % down] for tap in axis])
    low = [scaled(end) + min(axis) for scaled, end, axis in zip(scalings, extent[0], moves)]
    high = [scaled(end) + max(axis) for scaled, end, axis in zip(scalings, extent[1], moves)]
    fields, classes, steps = Fields(low, high), [len(s.remainders) for s in scalings], _steps(moves)
    keys, kinds = fields.encode(sites, scalings)
    arrays = [
        keys,
        fields.pack(steps),
        fields.limits(stops),
        kinds,
        np.ravel_multi_index(tuple(_steps(served).T), classes),
    ]
    count, most = len(sites), len(sites) * len(steps)
    code, seconds = kernel(_reach, row_dtype(most), fields.words, math.prod(classes)), most / math.prod(classes) * 3e-9
    passes = _Passes(code, row_dtype(most), len(steps), count, ceiling(count, BLOCK), seconds)
    reached = np.empty((passes.count([keys, *arrays], [count]), fields.words), WORD)
    pairs = passes.fill([reached, *arrays], [count])
    table = hashing.number(reached, pairs.rows[:, 0], 1.25)
    return fields.decode(table.keys[1:], dtype), pairs
