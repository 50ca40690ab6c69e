"""Kernels that pack, unpack, count, transpose and combine bits."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from oddmul import spill
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.fetch import fetch_bits
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    LINE,
    WORD,
    Value,
    Variable,
    ceiling,
    chunks,
    constant,
    least,
    loop,
    scratch,
    target,
)
from oddmul.cpu.stream import BYTES_A_SECOND
from oddmul.cpu.vector import any_lane, concatenate, first_lanes, fold_lanes, popcount
from oddmul.cpu.views import Arguments, BitLayout, Bits, Layout, bit_layout, layout
from oddmul.packed import Packed

OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_RUN = 1 << 16  # bits of one line that a block takes
_SQUARE = 8 * LINE  # the side of a block that is transposed


def _run(
    body: Callable[..., object], forms: tuple, arrays: tuple, lines: int, bits: int, size: float, side: int = 0
) -> int:
    """Run a kernel over blocks of `lines` by `bits`, which take `size` bytes of memory traffic a bit."""
    if not (lines and bits):
        return 0
    height, width = (side, 2 * side) if side else (max(1, _RUN // bits), _RUN)
    seconds = lines * (bits * size + 32) / (2 * BYTES_A_SECOND)
    per_task, tasks = threads.share(ceiling(lines, height) * ceiling(bits, width), seconds)
    return threads.run(kernel(body, *forms), arrays, (lines, bits, height, width, per_task), tasks, seconds)


class _Blocks:
    """The other end of `_run`."""

    def __init__(self, arguments: Arguments) -> None:
        self.lines, self.bits, self._height, self._width, per_task = arguments.integers(5)
        self._across = ceiling(self.bits, self._width)
        self._span = arguments.span(per_task, ceiling(self.lines, self._height) * self._across)

    def __iter__(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """The first line of each block and the one after it, and likewise its bits."""
        for block in loop(*self._span):
            i, j = block // self._across * self._height, block % self._across * self._width
            yield i, least(i + self._height, self.lines), j, least(j + self._width, self.bits)


def _pack(rule: str, form: Layout) -> Value:
    arguments = Arguments()
    source, words = arguments.matrix(form), arguments.matrix(Layout(BYTE, 2, True, False))
    lanes = max(8, target().lanes(source.stored.itemsize)) if form.rows_dense else 8
    refused = Variable(constant(0, f"u{max(source.stored.itemsize, 4 * (form.dtype.kind in 'fV'))}", lanes))

    def bits_at(i: Value, j: Value, count: Value | None) -> Value:
        x = source.load(i, j, lanes, count)
        ones = x != 0 if form.dtype == BOOL else x >= 0 if rule == "signs" else x == 1
        if rule == "signs":
            bad = x != x
        elif rule == "bits":
            bad = ~ones & (x != 0)
        else:
            bad = ~ones if x.dtype.kind == "u" else ~ones & (x != -1)
        if count is not None:
            ones, bad = (mask & first_lanes(count, lanes) for mask in (ones, bad))
        refused.value |= -bad.astype(refused.value.dtype)
        return ones.view(BYTE)

    for first, last, start, stop in _Blocks(arguments):
        for i in loop(first, last):
            whole = start + (stop - start) // (4 * lanes) * (4 * lanes)
            for j in loop(start, whole, 4 * lanes):
                words.at(i, j >> 3).store(concatenate([bits_at(i, j + v * lanes, None) for v in range(4)]))
            for j, count in chunks(whole, stop, lanes):
                words.store(i, j >> 3, bits_at(i, j, count), None if count is None else ceiling(count, 8))
    return any_lane(refused.value)


def pack(values: np.ndarray, rule: str) -> Packed | None:
    """Pack a matrix along whichever way is dense, or give None if a value breaks the rule.

    The rule is "bits" for 0 and 1, "units" for -1 and 1, or "signs" for anything but NaN.
    """
    form = layout(values)
    if len(values) > 1 and (form.columns_dense or values.shape[1] == 1):
        result = pack(values.T, rule)
        return result and result.T
    result = Packed(spill.empty((len(values), (values.shape[1] + 7) // 8), np.uint8, values), values.shape[1])
    return (
        None if _run(_pack, (rule, form), (values, result.words), len(values), result.bits, values.itemsize) else result
    )


def _unpack(form: BitLayout) -> None:
    arguments = Arguments()
    words, out = arguments.matrix(form.words), arguments.matrix(Layout(BYTE, 2, True, False))
    blocks = _Blocks(arguments)
    source = Bits(form, words, blocks.lines, blocks.bits)
    for first, last, start, stop in blocks:
        for i in loop(first, last):
            for j, count in chunks(start, stop, 64):
                spread = source.load(i, j, 8, count).shuffle([lane // 8 for lane in range(64)])
                values = least(spread & constant([1 << lane % 8 for lane in range(64)], BYTE), 1)
                out.store(i, j, values, count)


def unpack(bits: Packed) -> np.ndarray:
    """Zeros and ones as bytes, in C order."""
    bits, out = by_rows(bits), np.empty(bits.shape, np.uint8)
    _run(_unpack, (bit_layout(bits),), (bits.words, out), *out.shape, 2)
    return out


def _count(form: BitLayout) -> Value:
    arguments, size = Arguments(), target().vector_bytes
    words = arguments.matrix(form.words)
    blocks = _Blocks(arguments)
    source, total = Bits(form, words, blocks.lines, blocks.bits), Variable(constant(0, WORD, size // 8))
    for first, last, start, stop in blocks:
        for i in loop(first, last):
            for j, count in chunks(start, stop, 8 * size):
                octets = source.load_stored(i, j, size) if count is None else source.load(i, j, size, count)
                total.value += popcount(octets.view(WORD))
    return fold_lanes(operator.add, total.value)


def count_ones(bits: Packed) -> int:
    bits = bits.T if bits.transposed else bits
    return _run(_count, (bit_layout(bits),), (bits.words,), *bits.shape, 1 / 8)


def _combine(operation: str, out_form: BitLayout, *forms: BitLayout) -> None:
    arguments, size, pitch = Arguments(), target().vector_bytes, 2 * _SQUARE // 8 + LINE
    matrices = [arguments.matrix(form.words) for form in (out_form, *forms)]
    blocks = _Blocks(arguments)
    out, *sources = (Bits(form, words, blocks.lines, blocks.bits) for form, words in zip((out_form, *forms), matrices))
    turned = [scratch(BYTE, _SQUARE * pitch) if form.transposed else None for form in forms]
    for first, last, start, stop in blocks:
        for source, block in zip(sources, turned):
            if block:
                fetch_bits(source, first, start, last - first, stop - start, block, pitch)
        for i in loop(first, last):
            for j, count in chunks(start, stop, 8 * size):
                operands = [
                    (block + ((i - first) * pitch + ((j - start) >> 3))).load(size)
                    if block
                    else source.load(i, j, size, count)
                    for source, block in zip(sources, turned)
                ]
                out.store(i, j, ~operands[0] if operation == "not" else reduce(OPERATIONS[operation], operands), count)


def combine(operation: str, out: Packed, *sources: Packed) -> Packed:
    """Write the "and", "or" or "xor" of the sources, or the "not" of one. `out` may be one of them."""
    if out.transposed:
        return combine(operation, out.T, *(source.T for source in sources)).T
    turning = sum(source.transposed for source in sources)
    forms, arrays = tuple(map(bit_layout, (out, *sources))), tuple(bits.words for bits in (out, *sources))
    _run(_combine, (operation, *forms), arrays, *out.shape, (len(arrays) + 4 * turning) / 8, _SQUARE if turning else 0)
    return out


def copy(out: Packed, source: Packed) -> Packed:
    """The same matrix in another layout."""
    return combine("or", out, source)


def by_rows(bits: Packed) -> Packed:
    if bits.transposed and len(bits.words) == 1:  # a column, whose rows are a byte each
        return Packed(unpack(bits.T).reshape(-1, 1), 1)
    return copy(Packed.empty(*bits.shape), bits) if bits.transposed else bits
