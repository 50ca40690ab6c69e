"""The sinks of searches, which keep few distances: each query's best k, or the close pairs."""

from abc import abstractmethod

import numpy as np

from oddmul.cpu.elementary import magnitude
from oddmul.cpu.sinks import FLOAT, Counted, Sink
from oddmul.cpu.staging import (
    INDEX,
    WORD,
    Index,
    Pointer,
    Value,
    Variable,
    branches,
    cancelled,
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

COLUMN = np.dtype("int32")
COLUMN_BITS, RUN_BITS = 31, 20  # of the code of a run of close pairs, below its row
LENGTH_BITS = 16  # of its span
_BATCH = 256  # pairs that a thread holds back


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
    A thread brings candidates for a long list in bursts, so that its cache lines seldom change hands.
    """

    def __init__(self, arguments: Arguments, form: bool) -> None:
        self.single = form
        self.gates, self.lists = arguments.pointer(INDEX), arguments.matrix(Layout(INDEX, 2, True, False))
        self.k, self.batch, self.length = arguments.pointer(INDEX)[0], scratch(INDEX, 3 * _BATCH), Variable(0)

    def limit(self, row: Value) -> Value:
        return (self.gates + 2 * row).load_shared().view(FLOAT)

    def offer(self, row: Value, column: Value, key: Value) -> None:
        at, gate = self.batch + 3 * self.length.value, [self.limit(row), (self.gates + 2 * row + 1).load_shared()]
        with when(_is_worse(gate, [key, column])):
            if self.single:
                self._enter(row, key.view(INDEX), column)
                return
            at[0], at[1], at[2], self.length.value = row, key.view(INDEX), column, self.length.value + 1
            with when(self.length.value > least(self.k >> 4, _BATCH - 1)):
                self.close()

    def close(self) -> None:
        length, self.length.value = self.length.value, 0
        for i in loop(0, length):
            self._enter(*(self.batch[3 * i + field] for field in range(3)))

    def _enter(self, row: Value, key: Value, column: Value) -> None:
        gate, lock = self.gates + 2 * row, self.lists.at(row, 0)
        with repeat(lambda: lock.exchange(1) != 0), repeat(lambda: lock.load_shared() != 0):
            pause()
        entries, held = lock + 2, lock[1]
        entries[2 * held], entries[2 * held + 1], lock[1] = key, column, held + 1
        with when(2 * held + 4 == self.lists.columns):
            select(entries, held + 1, self.k)
            lock[1] = self.k
            (gate + 1).store_shared(entries[2 * self.k - 1])
            gate.store_shared(entries[2 * self.k - 2])
        lock.store_shared(index(0))


class Close(_Filter):
    """Pairs within a limit, as runs in any order. A run is neighbours among the pairs of one row, since a task takes
    each of its rows from left to right. Its code holds its row, its first column and its number, so sorting
    the codes sorts all. Its span holds where it starts among the pairs, and below that its length.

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
                    run[0], run[1] = self.cells[first.value], (start + first.value) << LENGTH_BITS | i + 1 - first.value
                    count.value, first.value = count.value + 1, i + 1
            before = (self.counts + 1).fetch_add(count.value)
            for i in loop(0, count.value):
                self.codes[before + i], self.spans[before + i] = runs[2 * i] << RUN_BITS | before + i, runs[2 * i + 1]
