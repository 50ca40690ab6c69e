"""Kernels on compressed rows: packing them, and two Boolean or GF(2) products whose time follows the ones.

Every operand here lies by rows.
"""

import operator
from collections.abc import Callable, Iterator

import numpy as np

from oddmul.cpu import target as targets
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.packing import OPERATIONS
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    WORD,
    Value,
    Variable,
    cancelled,
    ceiling,
    chunks,
    constant,
    greatest,
    index,
    least,
    loop,
    perform,
    repeat,
    target,
    when,
    where,
)
from oddmul.cpu.vector import any_lane, set_bits, tree
from oddmul.cpu.views import Arguments, BitLayout, Bits, Layout, bit_layout
from oddmul.packed import Compressed, Packed

_ROWS = Layout(BYTE, 2, True, False)
_BATCH = 32  # rows that are added before a Boolean sum is tested for being full
_VECTORS = 8  # of a row, summed in registers at a time

Types = tuple[np.dtype, np.dtype]


def types(rows: Compressed) -> Types:
    return rows.starts.dtype, rows.columns.dtype


class Lists:
    """Takes the starts and the columns of a `Compressed` from the arguments."""

    def __init__(self, arguments: Arguments, form: Types) -> None:
        self._starts, self._columns = map(arguments.pointer, form)

    def span(self, row: Value) -> tuple[Value, Value]:
        return index(self._starts[row]), index(self._starts[row + 1])

    def column(self, entry: Value) -> Value:
        return index(self._columns[entry])

    def ones(self, row: Value) -> Iterator[Value]:
        return map(self.column, loop(*self.span(row)))


def _picker(arguments: Arguments, form: BitLayout | Types | None, rows: Value) -> Callable[[Value], Iterator[Value]]:
    """Takes a left operand from the arguments, and gives a loop over the ones in a row of it."""
    if form is None:
        return lambda row: iter([row])
    if not isinstance(form, BitLayout):
        return Lists(arguments, form).ones
    a = Bits(form, arguments.matrix(form.words), rows, arguments.integer())

    def ones(row: Value) -> Iterator[Value]:
        for start, count in chunks(0, a.bits, 64):
            for bit in set_bits(a.load(row, start, 8, count).view(WORD)[0]):
                yield start + bit

    return ones


def _scatter(operation: str, left: BitLayout | Types | None, right: Types) -> None:
    arguments = Arguments()
    out, b = arguments.matrix(_ROWS), Lists(arguments, right)
    picked = _picker(arguments, left, out.rows)
    for i in loop(*arguments.span(arguments.integer(), out.rows)):
        perform("llvm.memset", out.at(i, 0), constant(0, BYTE), out.columns, constant(0, BOOL))
        for row in picked(i):
            with when(~cancelled()):
                for j in b.ones(row):
                    at = out.at(i, j >> 3)
                    at.store(OPERATIONS[operation](at.load(), (index(1) << (j & 7)).astype(BYTE)))


def scatter_seconds(m: int, n: int, picked: float, terms: float) -> float:
    """On one thread, for `picked` rows of B with `terms` ones in all."""
    return m * (8e-9 + n / 8 / 30e9) + picked * 6e-9 + terms * 1.2e-9


def scatter(operation: str, a: Compressed | Packed | None, b: Compressed, seconds: float) -> Packed:
    """`a @ b`, by setting one bit for each term. None stands for the identity."""
    m, k = (b if a is None else a).shape
    out = np.empty((m, (b.bits + 7) // 8), BYTE)
    form, left = (bit_layout(a), a[:1]) if isinstance(a, Packed) else (types(a), a[:2]) if a else (None, ())
    per_task, tasks = threads.share(m, seconds)
    code = kernel(_scatter, operation, form, types(b))
    threads.run(
        code,
        (out, *b[:2], *left),
        (k, per_task) if isinstance(a, Packed) else (per_task,),
        tasks,
        seconds,
        m * b.bits * k if a else 0,
    )
    return Packed(out, b.bits)


def pack_seconds(rows: Compressed) -> float:
    """A large result comes in fresh pages, which the system must clear."""
    lines = len(rows.starts) - 1
    return scatter_seconds(lines, rows.bits, 0, rows.ones) + max(0, lines * rows.bits / 8 - (32 << 20)) / 5e9


def pack(lines: Compressed) -> Packed:
    """It lies the way that `lines` does."""
    return pack(lines.T).T if lines.transposed else scatter("or", None, lines, pack_seconds(lines))


def _gather(operation: str, form: Types, size: int) -> None:
    """A pass adds `size` bytes of each row in registers. The last steps back, to end with the row.

    A unit of work is a strip of one row of the result. The last strip takes what the others leave.
    """
    arguments, add, lanes = Arguments(), OPERATIONS[operation], min(size, target().vector_bytes)
    out, b, a = arguments.matrix(_ROWS), arguments.matrix(_ROWS), Lists(arguments, form)
    (strips, width, per_task), offsets = arguments.integers(3), range(0, size, lanes)

    def add_rows(i: Value, start: Value) -> None:
        (first, stop), sums = a.span(i), Variable([constant(0, BYTE, lanes) for _ in offsets])
        done = Variable(first)
        with repeat(lambda: done.value < stop):
            end = least(done.value + _BATCH, stop)
            for entry in loop(done.value, end):
                row = b.at(a.column(entry), start)
                sums.value = [add(x, (row + at).load(lanes)) for x, at in zip(sums.value, offsets)]
            done.value = end
            with when(end < stop, likely=False):
                full = ~any_lane(tree(operator.and_, sums.value) != 255) & (operation == "or")
                done.value = where(full | cancelled(), stop, end)
        for x, at in zip(sums.value, offsets):
            out.at(i, start + at).store(x)

    first, stop = arguments.span(per_task, out.rows * strips)
    for i in loop(first // strips, ceiling(stop, strips)):
        end = where(stop >= (i + 1) * strips, out.columns, (stop - i * strips) * width)
        for byte in loop(greatest(first - i * strips, 0) * width, end, size):
            add_rows(i, least(byte, out.columns - size))


def gather_seconds(m: int, n: int, picked: int) -> float:
    """On one thread, for `picked` rows of B."""
    return m * (5e-9 + n / 8 / 30e9) + picked * (1e-9 + n / 8 / 40e9)


def can_gather(b: Packed) -> bool:
    """Whether the bytes of its rows can be added as they are."""
    return not (b.transposed or b.flipped) and b.words.strides[1] == b.words.itemsize


def gather(operation: str, a: Compressed, b: Packed) -> Packed:
    """`a @ b`, by adding the rows of `b` that `a` lists. The result has the words and the bit order of `b`."""
    (m, k), out = a.shape, np.empty((a.shape[0], b.words.shape[1]), b.words.dtype)
    size = min(_VECTORS * targets.current().vector_bytes, 1 << (out.shape[1] * out.itemsize).bit_length() - 1)
    seconds, width = gather_seconds(m, b.bits, a.ones), 2 * size
    strips = max(1, out.shape[1] * out.itemsize // width)
    per_task, tasks = threads.share(m * strips, seconds)
    arrays = out.view(BYTE), b.words.view(BYTE), *a[:2]
    threads.run(
        kernel(_gather, operation, types(a), size), arrays, (strips, width, per_task), tasks, seconds, m * b.bits * k
    )
    return b._replace(words=out)
