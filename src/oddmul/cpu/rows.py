"""Boolean and GF(2) products by rows: each row of the result adds up the rows of B that A's set bits name.

Nothing is packed, and the time follows the number of ones in A, so this suits sparse and very short A.
"""

import operator
from collections.abc import Iterator
from contextlib import nullcontext

from oddmul.cpu import target as targets
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.packing import OPERATIONS
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    INDEX,
    WORD,
    Pointer,
    Value,
    Variable,
    ceiling,
    chunks,
    constant,
    index,
    least,
    loop,
    repeat,
    scratch,
    target,
    when,
    where,
)
from oddmul.cpu.vector import any_lane, set_bits, trailing_zeros, tree
from oddmul.cpu.views import Arguments, BitLayout, Bits, bit_layout, first_bits
from oddmul.packed import Packed

WIDEST = 1 << 17  # bits of a row that stay in the first-level cache
_STRETCH = 64 * 64  # bits of A whose non-zero words one mask can name
_BATCH = 32  # rows of B listed before they are added; a Boolean row may be full by then


class _Ones:
    """Walks over the set bits of one line of A."""

    def __init__(self, a: Bits, line: Value) -> None:
        self.a, self.line, self.words = a, line, scratch(WORD, _STRETCH // 64)
        self.next, self.mask = Variable(0), Variable(constant(0, WORD))

    def remain(self) -> Value:
        return (self.mask.value != 0) | (self.next.value < self.a.bits)

    def list(self, positions: Pointer) -> Value:
        """Write the positions of about `_BATCH` more, at most 63 over, and say how many."""
        listed = Variable(0)
        with repeat(lambda: (listed.value < _BATCH) & self.remain()):
            with when(self.mask.value == 0):
                self._read_stretch()
            with repeat(lambda: (listed.value < _BATCH) & (self.mask.value != 0)):
                which = index(trailing_zeros(self.mask.value))
                self.mask.value &= self.mask.value - 1
                for bit in set_bits(self.words[which]):
                    positions[listed.value] = self.next.value - _STRETCH + 64 * which + bit
                    listed.value += 1
        return listed.value

    def _read_stretch(self) -> None:
        start, size = self.next.value, 64
        for bit, count in chunks(0, least(self.a.bits - start, _STRETCH), 8 * size):
            words = self.a.load(self.line, start + bit, size, count).view(WORD)
            (self.words + (bit >> 6)).store(words)
            self.mask.value |= (words != 0).view(BYTE)[0].astype(WORD) << (bit >> 6).astype(WORD)
        self.next.value = start + _STRETCH


def _rows(operation: str, vectors: int, accumulate: bool, *forms: BitLayout) -> None:
    """A pass adds `vectors` vectors of each listed row in registers; 0 stands for rows shorter than one."""
    arguments, add, size = Arguments(), OPERATIONS[operation], target().vector_bytes
    matrices = [arguments.matrix(form.words) for form in forms]
    m, n, k, per_task = arguments.integers(4)
    a, b, out = (Bits(*x) for x in zip(forms, matrices, (m, k, m), (k, n, n)))
    short, offsets = vectors == 0, range(0, 8 * size * max(vectors, 1), 8 * size)
    width = 8 * size * len(offsets)
    word = 8 * b.words.stored.itemsize
    last = index(0) if short else ceiling(n, word) * word - width  # the last pass steps back to end with the row
    passes, positions, sums = ceiling(n, width), scratch(INDEX, _BATCH + 64), scratch(BYTE, (WIDEST + width) // 8)
    padding = b.reorder(~first_bits(least(n - last - offsets[-1], 8 * size), size))

    def pieces() -> Iterator[tuple[Pointer, Value]]:
        for each in loop(0, passes):
            for bit in loop(0, width, 8 * size):
                yield sums + ((each * width + bit) >> 3), least(each * width, last) + bit

    for i in loop(*arguments.span(per_task, m)):
        ones, any_listed, full = _Ones(a, i), Variable(constant(0, BOOL)), Variable(constant(0, BOOL))
        with repeat(lambda: ones.remain() & ~full.value):  # noqa: B023
            listed, missing = ones.list(positions), Variable(constant(0, BYTE, size))
            for each in loop(0, passes):
                start, places = least(each * width, last), [sums + ((each * width + bit) >> 3) for bit in offsets]
                tile = Variable([constant(0, BYTE, size) for _ in places])
                with when(any_listed.value):
                    tile.value = [at.load(size) for at in places]
                for entry in loop(0, listed):
                    terms = [
                        b.load_stored(positions[entry], start + bit, size, n if short else None) for bit in offsets
                    ]
                    tile.value = list(map(add, tile.value, terms))
                for at, total in zip(places, tile.value):
                    at.store(total)
                totals = [*tile.value[:-1], tile.value[-1] | where(each == passes - 1, padding, 0)]
                missing.value |= ~tree(operator.and_, totals)
            any_listed.value |= listed > 0
            if operation == "or":
                full.value = ~any_lane(missing.value)
        with when(any_listed.value) if accumulate else nullcontext():
            for at, bit in pieces() if accumulate else ():  # all reading comes first, since passes overlap
                at.store(add(at.load(size), out.load(i, bit, size, n if short else None)))
            for at, bit in pieces():
                out.store_clipped(i, bit, b.reorder(at.load(size)))


def estimate(m: int, n: int, k: int, density: float) -> float:
    """Seconds on one thread."""
    return m * (30e-9 + (k + n) / 8 / 20e9 + density * k * (3e-9 + n / 8 / 40e9))


def multiply(operation: str, a: Packed, b: Packed, out: Packed, density: float, accumulate: bool = False) -> None:
    """`out = a @ b`, where all lie by rows, `out` has words no wider than `b`'s, and `density` is A's.

    To `accumulate` into `out`, it and `b` must be plain.
    """
    (m, k), size = a.shape, targets.current().vector_bytes
    for start in range(0, out.bits, WIDEST):
        panel, result = (bits.columns(start, start + WIDEST) if out.bits > WIDEST else bits for bits in (b, out))
        n = result.bits
        vectors = min(8, 1 << (n // (8 * size)).bit_length() >> 1)
        seconds = estimate(m, n, k, density)
        per_task, tasks = threads.share(m, seconds)
        code = kernel(_rows, operation, vectors, accumulate, bit_layout(a), bit_layout(panel), bit_layout(result))
        threads.run(code, (a.words, panel.words, result.words), (m, n, k, per_task), tasks, seconds, m * n * k)
