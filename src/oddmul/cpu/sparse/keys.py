"""Sites as keys of one or more 64-bit words, and a hash table that numbers the distinct ones.

Each coordinate has a field of its own in one word. So moving a site is an addition, and a grid of any volume fits.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import (
    INDEX,
    WORD,
    Index,
    Pointer,
    Value,
    Variable,
    cancelled,
    constant,
    greatest,
    index,
    least,
    loop,
    repeat,
    where,
)
from oddmul.cpu.views import Arguments

Key = list[Value]
CLASS = np.dtype("int32")

_GOLDEN = 0x9E3779B97F4A7C15
_AHEAD = 16  # keys
_NARROW = 2**31 - 2  # the most rows that are numbered in 32 bits


def row_dtype(*counts: int) -> np.dtype:
    return np.dtype("int32" if max(counts) <= _NARROW else "int64")


def _extent(dtype: np.dtype, columns: int) -> None:
    arguments = Arguments()
    sites, ends, count = arguments.pointer(dtype), arguments.pointer(dtype), arguments.integer()
    low, high = (Variable(sites.load(columns)) for _ in range(2))
    for i in loop(1, count):
        site = (sites + i * columns).load(columns)
        low.value, high.value = least(site, low.value), greatest(site, high.value)
    ends.store(low.value)
    (ends + columns).store(high.value)


def extent(sites: np.ndarray) -> list[list[int]]:
    """The lowest and the highest of each column; zeros if there are no rows."""
    ends = np.zeros((2, sites.shape[1]), sites.dtype)
    if len(sites):
        threads.run(kernel(_extent, sites.dtype, sites.shape[1]), [sites, ends], [len(sites)])
    return ends.tolist()


class Scaling(NamedTuple):
    """A coordinate c becomes `(c * up + shift) // down`. Its class is the place of the remainder in `remainders`."""

    up: int = 1
    shift: int = 0
    down: int = 1
    remainders: tuple[int, ...] = (0,)

    def __call__(self, coordinate: int) -> int:
        return (coordinate * self.up + self.shift) // self.down


class Fields:
    """Room for coordinates from `low` to `high`. Above each field is a spare bit, into which a comparison carries."""

    def __init__(self, low: Sequence[int], high: Sequence[int]) -> None:
        self.low, self.bits = low, [(top - bottom).bit_length() for bottom, top in zip(low, high)]
        places, word, used = [], 0, 0
        for bits in reversed(self.bits):  # the last axis takes the lowest bits
            if used + bits + 1 > 63:
                word, used = word + 1, 0
            places.append((word, used))
            used += bits + 1
        self.homes, self.shifts = zip(*reversed(places))
        self.words = word + 1

    def pack(self, steps: np.ndarray) -> np.ndarray:
        """What to add to a key to move it by each row of `steps`."""
        weights = np.zeros((len(self.bits), self.words), INDEX)
        weights[range(len(self.bits)), self.homes] = [1 << shift for shift in self.shifts]
        return steps @ weights

    def limits(self, stops: Sequence[int | None]) -> np.ndarray:
        """What `within` needs to tell whether each coordinate is from 0 up to its stop. None admits all."""
        rows = []
        for low, bits, stop in zip(self.low, self.bits, stops):
            spare = 1 << bits
            start, stop = (0, spare) if stop is None else (min(max(end - low, 0), spare) for end in (0, stop))
            rows.append((spare - start, spare - stop, spare))
        return self.pack(np.array(rows, INDEX).T)

    def encode(self, sites: np.ndarray, scalings: Sequence[Scaling]) -> tuple[np.ndarray, np.ndarray]:
        """The key of each scaled site, and its class: those of its coordinates in C order, or -1 if one has none."""
        keys, classes = np.empty((len(sites), self.words), WORD), np.empty(len(sites), CLASS)
        numbers = [
            n for s, low, shift in zip(scalings, self.low, self.shifts) for n in (s.up, s.shift - low * s.down, shift)
        ]
        code = kernel(_encode, sites.dtype, self.homes, tuple((s.down, s.remainders) for s in scalings))
        size, tasks = threads.share(len(sites), len(sites) * 4e-9)
        threads.run(code, [sites, keys, classes], [size, len(sites), *numbers], tasks, len(sites) * 4e-9)
        return keys, classes

    def decode(self, keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
        sites = np.empty((len(keys), len(self.bits)), dtype)
        numbers = [
            n for low, bits, shift in zip(self.low, self.bits, self.shifts) for n in (low, (1 << bits) - 1, shift)
        ]
        size, tasks = threads.share(len(keys), seconds := len(keys) * 2e-9)
        threads.run(kernel(_decode, dtype, self.homes), [keys, sites], [size, len(keys), *numbers], tasks, seconds)
        return sites


def load_key(keys: Pointer, row: Index, words: int) -> Key:
    return [keys[row * words + word] for word in range(words)]


def store_key(keys: Pointer, row: Value, key: Key) -> None:
    for word, value in enumerate(key):
        keys[row * len(key) + word] = value


def moved(key: Key, step: Key) -> Key:
    return [x + y for x, y in zip(key, step)]


def within(key: Key, limits: Sequence[Key]) -> Value:
    """A field's spare bit is set by the first addition if it reaches its start, and by the second if its stop."""
    faults = [(~(x + start) | (x + stop)) & spare for x, start, stop, spare in zip(key, *limits)]
    return reduce(operator.or_, faults) == 0


def scatter(key: Key) -> Value:
    """A hash whose top bits depend on all of the key."""
    return reduce(lambda h, word: (h ^ (h >> 32) ^ word) * _GOLDEN, key[1:], key[0] * _GOLDEN)


def _encode(dtype: np.dtype, homes: tuple[int, ...], divisions: tuple[tuple[int, tuple[int, ...]], ...]) -> None:
    arguments = Arguments()
    sites, keys, classes = (arguments.pointer(kind) for kind in (dtype, WORD, CLASS))
    span, axes = arguments.span(*arguments.integers(2)), [arguments.integers(3) for _ in homes]
    for i in loop(*span):
        key, kind, known = [constant(0, WORD)] * (max(homes) + 1), index(0), constant(1, "bool")
        for axis, (home, (down, remainders), (up, start, shift)) in enumerate(zip(homes, divisions, axes)):
            scaled = (index(sites[i * len(homes) + axis]) * up + start).view(WORD)
            key[home] |= scaled // down << shift.view(WORD)
            place = remainder = index(scaled % down)
            if remainders != tuple(range(len(remainders))):
                place = reduce(
                    lambda x, n: where(remainder == remainders[n], n, x), range(len(remainders)), index(down)
                )
            kind, known = kind * len(remainders) + place, known & (place < len(remainders))
        store_key(keys, i, key)
        classes[i] = where(known, kind, -1).astype(CLASS)


def _decode(dtype: np.dtype, homes: tuple[int, ...]) -> None:
    arguments = Arguments()
    keys, sites = arguments.pointer(INDEX), arguments.pointer(dtype)
    span, axes = arguments.span(*arguments.integers(2)), [arguments.integers(3) for _ in homes]
    for i in loop(*span):
        key = load_key(keys, i, max(homes) + 1)
        for axis, (home, (low, mask, shift)) in enumerate(zip(homes, axes)):
            sites[i * len(homes) + axis] = (((key[home] >> shift) & mask) + low).astype(dtype)


class Table(NamedTuple):
    """Open addressing. A slot holds a row of `keys`, or 0 if it is empty; so row 0 is not a key."""

    slots: np.ndarray
    keys: np.ndarray

    @property
    def bits(self) -> int:
        return len(self.slots).bit_length() - 1


def first_slot(bits: Value, key: Key) -> Value:
    return index(scatter([*key, key[0].filled(0)]) >> (64 - bits).view(WORD))


def clashes(keys: Pointer, row: Value, key: Key) -> Value:
    """Whether a slot that holds `row` is taken by another key.

    It is one test, since whether a slot is empty is unpredictable, but a clash is rare.
    """
    differ = reduce(operator.or_, [x ^ y for x, y in zip(load_key(keys, row, len(key)), key)])
    return (differ & ((0 - row) >> 63).view(WORD)) != 0


def probe(slots: Pointer, keys: Pointer, bits: Value, key: Key) -> Pointer:
    """The slot that holds `key`, or the empty one where it belongs."""
    slot = Variable(first_slot(bits, key))
    with repeat(lambda: clashes(keys, index(slots[slot.value]), key)):
        slot.value = (slot.value + 1) & ((index(1) << bits) - 1)
    return slots + slot.value


def _number(dtype: np.dtype, words: int) -> Value:
    arguments = Arguments()
    slots, distinct, keys, numbers = (arguments.pointer(kind) for kind in (dtype, WORD, WORD, dtype))
    bits, count, stride = arguments.integers(3)
    found = Variable(0)
    for i in loop(0, count, until=cancelled):
        (slots + first_slot(bits, load_key(keys, least(i + _AHEAD, count - 1), words))).prefetch()
        key = load_key(keys, i, words)
        slot = probe(slots, distinct, bits, key)
        row = index(slot[0])
        new = (row - 1) >> 63
        found.value -= new
        row |= new & found.value
        slot[0], numbers[i * stride] = row.astype(dtype), (row - 1).astype(dtype)
        store_key(distinct, row, key)
    return found.value


def number(keys: np.ndarray, numbers: np.ndarray, room: float) -> Table:
    """Give each distinct key a number from 0, in the order first seen, in a table of `room` or more slots a key."""
    count, words = keys.shape
    table = Table(np.zeros(1 << int(room * count + 1).bit_length(), numbers.dtype), np.empty((count + 1, words), WORD))
    integers = [table.bits, count, numbers.strides[0] // numbers.itemsize]
    found = threads.run(kernel(_number, numbers.dtype, words), [*table, keys, numbers], integers, seconds=count * 6e-8)
    return Table(table.slots, table.keys[: found + 1])


def _rank(dtype: np.dtype) -> None:
    arguments = Arguments()
    numbers, ranks, counts = (arguments.pointer(dtype) for _ in range(3))
    for i in loop(0, arguments.integer(), until=cancelled):
        count = counts + numbers[i]
        ranks[i] = count[0]
        count[0] += 1


def rank(numbers: np.ndarray, distinct: int) -> tuple[np.ndarray, np.ndarray]:
    """How many equal numbers come before each one, and how often each number occurs."""
    ranks, counts = np.empty_like(numbers), np.zeros(distinct, numbers.dtype)
    threads.run(kernel(_rank, numbers.dtype), [numbers, ranks, counts], [len(numbers)], seconds=len(numbers) * 1e-8)
    return ranks, counts


def unique(sites: np.ndarray, extent: Sequence[Sequence[int]], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sites in the order first seen, and where each site is among them."""
    fields, numbers = Fields(*extent), np.empty(len(sites), row_dtype(len(sites)))
    table = number(fields.encode(sites, [Scaling()] * sites.shape[1])[0], numbers, 1.5)
    return fields.decode(table.keys[1:], dtype), numbers
