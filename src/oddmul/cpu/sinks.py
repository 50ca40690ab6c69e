"""Where counted distances go: into a matrix, into each query's best k, or into a list of close pairs."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu.elementary import magnitude
from oddmul.cpu.fetch import prefetch
from oddmul.cpu.staging import (
    INDEX,
    WORD,
    Index,
    Pointer,
    Value,
    Variable,
    branches,
    cancelled,
    constant,
    greatest,
    index,
    least,
    local,
    loop,
    pause,
    repeat,
    scratch,
    when,
    where,
)
from oddmul.cpu.vector import any_lane, first_lanes, fold_lanes, set_bits
from oddmul.cpu.views import Arguments, Layout

FLOAT, COLUMN = np.dtype("float64"), np.dtype("int32")
COLUMN_BITS, RUN_BITS = 31, 20  # of the code of a run of close pairs, below its row
_BATCH = 256  # close pairs


class Counted(NamedTuple):
    """Results for one row and a vector of columns, of which only the first `present` are real unless it is None."""

    row: Value
    column: Value
    present: Value | None
    distance: Value
    weights: Value | None  # for Tanimoto, the ones in both rows together

    def similarity(self, dtype: Any) -> Value:
        assert self.weights is not None
        twice_both, twice_either = self.weights - self.distance, greatest(self.weights + self.distance, 1)
        return twice_both.astype(dtype) / twice_either.astype(dtype)


class Sink(ABC):
    """The constructor takes the sink's arrays from the arguments. `form` is its compile-time data."""

    filters = False  # whether it drops most results at a glance, and so likes them many and narrow

    @abstractmethod
    def __init__(self, arguments: Arguments, form: Any) -> None: ...

    @abstractmethod
    def put(self, counted: Counted, bits: Value) -> None: ...

    def choose(self, member: Value) -> None:  # noqa: B027
        """Turn to one product of the batch."""

    def prefetch(self, row: Value, column: Value, count: int) -> None:  # noqa: B027
        """These results will be put soon."""

    def close(self) -> None:  # noqa: B027
        """The task has no more results."""


class Scores(Sink):
    """A matrix of one metric: "hamming", "signs" or "tanimoto"."""

    def __init__(self, arguments: Arguments, form: tuple[str, Layout, bool]) -> None:
        self.metric, out, self.long = form  # float32 cannot hold the counts of long rows
        self.out = self.batch = arguments.matrix(out)
        self.dtype = out.dtype.newbyteorder("=")

    def choose(self, member: Value) -> None:
        self.member, self.out = member, self.batch.member(member)

    def prefetch(self, row: Value, column: Value, count: int) -> None:
        if self.out.layout.rows_dense:
            prefetch(self.out.at(row, column), count)

    def score(self, counted: Counted, bits: Value) -> Value:
        if self.metric == "tanimoto":
            return counted.similarity(FLOAT if self.long else self.dtype)
        distance = counted.distance
        return distance if self.metric == "hamming" else bits.astype(distance.dtype) - 2 * distance

    def put(self, counted: Counted, bits: Value) -> None:
        self.out.store(counted.row, counted.column, self.score(counted, bits).astype(self.dtype), counted.present)


class Features(Scores):
    """A layer's outputs, a channel to a row: `(product + offsets[channel, kinds[column]]) * scale + bias`.

    The batch is (images, groups). Offsets undo what padding added, and `kinds` has a spare vector at its end.
    """

    def __init__(self, arguments: Arguments, form: tuple[Layout, bool]) -> None:
        super().__init__(arguments, ("signs", form[0], False))
        self.offsets, self.kinds = arguments.matrix(Layout(np.dtype("int32"), 2, True, False)), arguments.pointer(INDEX)
        self.affine = [arguments.pointer(self.dtype) for _ in range(2 * form[1])]

    def score(self, counted: Counted, bits: Value) -> Value:
        channel = self.member % self.batch.shape[1] * self.out.rows + counted.row
        result, offsets = super().score(counted, bits), constant(0, "int32", len(counted.distance))
        for lane in range(len(result)):
            offsets = offsets.with_lane(lane, self.offsets.at(channel, self.kinds[counted.column + lane]).load())
        result = (result + offsets.astype(result.dtype)).astype(self.dtype)
        return result * self.affine[0][channel] + self.affine[1][channel] if self.affine else result


class Scaled(Scores):
    """A layer's outputs, a channel to a column, or to a row if `swapped`: `product * scale + bias`.

    Scale and bias have a spare vector at their ends.
    """

    def __init__(self, arguments: Arguments, form: tuple[Layout, bool]) -> None:
        super().__init__(arguments, ("signs", form[0], False))
        self.swapped, self.affine = form[1], [arguments.pointer(self.dtype) for _ in range(2)]

    def score(self, counted: Counted, bits: Value) -> Value:
        result = super().score(counted, bits).astype(self.dtype)
        scale, bias = (
            at[counted.row] if self.swapped else (at + counted.column).load(len(result)) for at in self.affine
        )
        return result * scale + bias


class _Filter(Sink):
    """Few results pass, so a rough test on whole vectors comes first. A key is a distance, or minus a similarity."""

    filters = True
    single = False  # whether only the best of all is wanted

    @abstractmethod
    def limit(self, row: Value) -> Value:
        """No greater key is wanted."""

    @abstractmethod
    def offer(self, row: Value, column: Value, key: Value) -> None: ...

    def put(self, counted: Counted, bits: Value) -> None:
        distance, weights, lanes = counted.distance, counted.weights, len(counted.distance)
        limit = self.limit(counted.row)
        if weights is None:
            passes = distance <= limit.astype(distance.dtype)
        else:
            floor = (limit * -0.9999).astype("float32")  # a margin for rounding
            passes = ~((weights - distance).astype("float32") < (weights + distance).astype("float32") * floor)
        if counted.present is not None:
            passes &= first_lanes(counted.present, lanes)
        with when(any_lane(passes), likely=False):
            if self.single and weights is None:
                passes &= distance == fold_lanes(least, where(passes, distance, np.iinfo(distance.dtype).max))
            keys = local(FLOAT, lanes)
            keys.store(distance.astype(FLOAT) if weights is None else -counted.similarity(FLOAT))
            for lane in set_bits(passes.view(f"u{lanes // 8}")[0]):
                self.offer(counted.row, counted.column + lane, keys[lane])


def _is_worse(first: list[Value], second: list[Value]) -> Value:
    """Of two (key, index) pairs."""
    return (first[0] > second[0]) | ((first[0] == second[0]) & (first[1] > second[1]))


def _entry(entries: Pointer, place: Index) -> list[Value]:
    return [(entries + 2 * place).view(FLOAT).load(), entries[2 * place + 1]]


def _partition(entries: Pointer, first: Value, stop: Value) -> Value:
    """Move the entries that beat one of them, picked as if at random, ahead of it, and give its place."""

    def swap(i: Value, j: Value) -> None:
        x, y = (entries + 2 * i).load(2), (entries + 2 * j).load(2)
        (entries + 2 * i).store(y)
        (entries + 2 * j).store(x)

    mixed = (entries[2 * first + 1] + stop).astype(WORD) * 0x9E3779B97F4A7C15 >> 40
    swap(first + (index(mixed) * (stop - first) >> 24), stop - 1)
    pivot, better = _entry(entries, stop - 1), Variable(first)
    for i in loop(first, stop - 1):  # with no branch to mispredict
        wins = _is_worse(pivot, _entry(entries, i))
        swap(i, better.value)
        better.value += index(wins)
    swap(better.value, stop - 1)
    return better.value


def select(entries: Pointer, count: Value, k: Value) -> None:
    """Bring the best k of some (key, index) pairs to the front, with the worst of them last."""
    first, stop = Variable(0), Variable(count)
    with repeat(lambda: first.value + 1 < stop.value):
        place = _partition(entries, first.value, stop.value)
        first.value, stop.value = where(place < k, place + 1, first.value), where(place >= k - 1, place, stop.value)


def sort(entries: Pointer, count: Value) -> None:
    """Quicksort. The longer side waits on a stack, which therefore stays short."""
    stack, depth, first, stop = scratch(INDEX, 128), Variable(0), Variable(0), Variable(count)
    with repeat(lambda: ((first.value + 1 < stop.value) | (depth.value > 0)) & ~cancelled()):
        for splits in branches(first.value + 1 < stop.value):
            if splits:
                low, high = first.value, stop.value
                place = _partition(entries, low, high)
                left = place - low < high - place
                stack[depth.value], stack[depth.value + 1] = where(left, place + 1, low), where(left, high, place)
                first.value, stop.value = where(left, low, place + 1), where(left, place, high)
                depth.value += 2
            else:
                depth.value -= 2
                first.value, stop.value = stack[depth.value], stack[depth.value + 1]


class Best(_Filter):
    """A list of candidates for each query, shared by all threads. When it is full, only its best k stay.

    Pairs are totally ordered, so who comes first does not matter. A query's gate is the worst pair that stayed. It is
    read without the lock: the index is written before the key and read after it, so the pair that is seen is never
    better than the true one. The lock and the list's length lie apart from it, since they change far more often.
    """

    def __init__(self, arguments: Arguments, form: bool) -> None:
        self.single = form
        self.gates, self.lists = arguments.pointer(INDEX), arguments.matrix(Layout(INDEX, 2, True, False))
        self.k = arguments.pointer(INDEX)[0]

    def limit(self, row: Value) -> Value:
        return (self.gates + 2 * row).load_shared().view(FLOAT)

    def offer(self, row: Value, column: Value, key: Value) -> None:
        gate, lock = self.gates + 2 * row, self.lists.at(row, 0)
        with when(_is_worse([self.limit(row), (gate + 1).load_shared()], [key, column])):
            with repeat(lambda: lock.exchange(1) != 0), repeat(lambda: lock.load_shared() != 0):
                pause()
            entries, length = lock + 2, lock[1]
            entries[2 * length], entries[2 * length + 1], lock[1] = key.view(INDEX), column, length + 1
            with when(2 * length + 4 == self.lists.columns):
                select(entries, length + 1, self.k)
                lock[1] = self.k
                (gate + 1).store_shared(entries[2 * self.k - 1])
                gate.store_shared(entries[2 * self.k - 2])
            lock.store_shared(index(0))


class Close(_Filter):
    """Pairs within a limit, as runs in any order. A run is neighbours among the pairs of one row, since a task takes
    each of its rows from left to right. Its code holds its row, its first column and its number, so sorting
    the codes sorts all. Its span holds where it starts among the pairs, and in the low half its length.

    Pairs gather in a batch, so that threads seldom meet at the counts. Past the room, the search gives up.
    """

    def __init__(self, arguments: Arguments, form: np.dtype) -> None:
        self.wanted, self.counts, self.codes, self.spans = map(arguments.pointer, (FLOAT, INDEX, INDEX, INDEX))
        self.columns, self.scores = map(arguments.pointer, (COLUMN, form))
        self.room, self.diagonal = self.counts[2], self.counts[3]  # a column must exceed its row plus this
        self.cells, self.keys, self.length = scratch(INDEX, _BATCH + 1), scratch(FLOAT, _BATCH), Variable(0)

    def choose(self, member: Value) -> None:
        self.bound = where(self.counts.load_shared() > self.room, -np.inf, self.wanted[0])

    def limit(self, row: Value) -> Value:
        return self.bound

    def offer(self, row: Value, column: Value, key: Value) -> None:
        self.cells[self.length.value], self.keys[self.length.value] = row << COLUMN_BITS | column, key
        self.length.value += index((key <= self.bound) & (column > row + self.diagonal))
        with when(self.length.value == _BATCH, likely=False):
            self.close()

    def close(self) -> None:
        length, self.length.value = self.length.value, 0
        start, count, first = self.counts.fetch_add(length), Variable(0), Variable(0)
        with when(start + length <= self.room):
            self.cells[length], runs = -1, scratch(INDEX, 2 * _BATCH)
            for i in loop(0, length):
                self.columns[start + i] = (self.cells[i] & (1 << COLUMN_BITS) - 1).astype(COLUMN)
                self.scores[start + i] = magnitude(self.keys[i]).astype(self.scores.dtype)
                with when((self.cells[i] ^ self.cells[i + 1]) >> COLUMN_BITS != 0):
                    run = runs + 2 * count.value
                    run[0], run[1] = self.cells[first.value], (start + first.value) << 32 | i + 1 - first.value
                    count.value, first.value = count.value + 1, i + 1
            before = (self.counts + 1).fetch_add(count.value)
            for i in loop(0, count.value):
                self.codes[before + i], self.spans[before + i] = runs[2 * i] << RUN_BITS | before + i, runs[2 * i + 1]
