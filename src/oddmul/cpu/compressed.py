"""Kernels on compressed rows: packing them, and two Boolean or GF(2) products whose time follows the ones.

Every operand here lies by rows.
"""

import operator
from collections.abc import Iterator

import numpy as np

from oddmul.cpu import target as targets
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.packing import OPERATIONS
from oddmul.cpu.staging import BOOL, BYTE, WORD, Value, Variable, chunks, constant, index, least, loop, perform, target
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


def _ones(a: Bits, row: Value) -> Iterator[Value]:
    for start, count in chunks(0, a.bits, 64):
        for bit in set_bits(a.load(row, start, 8, count).view(WORD)[0]):
            yield start + bit


def _scatter(operation: str, left: BitLayout | Types | None, right: Types) -> None:
    arguments = Arguments()
    out, b = arguments.matrix(_ROWS), Lists(arguments, right)
    words = arguments.matrix(left.words) if isinstance(left, BitLayout) else None
    lists = Lists(arguments, left) if left and not isinstance(left, BitLayout) else None
    k, per_task = arguments.integers(2)
    bits = Bits(left, words, out.rows, k) if words and isinstance(left, BitLayout) else None
    for i in loop(*arguments.span(per_task, out.rows)):
        perform("llvm.memset", out.at(i, 0), constant(0, BYTE), out.columns, constant(0, BOOL))
        for row in _ones(bits, i) if bits else lists.ones(i) if lists else [i]:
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
    threads.run(code, (out, *b[:2], *left), (k, per_task), tasks, seconds, m * b.bits * k if a else 0)
    return Packed(out, b.bits)


def pack_seconds(rows: Compressed) -> float:
    return scatter_seconds(len(rows.starts), rows.bits, 0, rows.ones)


def pack(lines: Compressed) -> Packed:
    """It lies the way that `lines` does."""
    return pack(lines.T).T if lines.transposed else scatter("or", None, lines, pack_seconds(lines))


def _gather(operation: str, form: Types, size: int) -> None:
    """A pass adds `size` bytes of each row in registers. The last steps back, to end with the row."""
    arguments, add, lanes = Arguments(), OPERATIONS[operation], min(size, target().vector_bytes)
    out, b, a = arguments.matrix(_ROWS), arguments.matrix(_ROWS), Lists(arguments, form)
    offsets = range(0, size, lanes)
    for i in loop(*arguments.span(arguments.integer(), out.rows)):
        first, stop = a.span(i)
        for byte in loop(0, out.columns, size):
            start, sums = least(byte, out.columns - size), Variable([constant(0, BYTE, lanes) for _ in offsets])

            def is_full(sums: Variable = sums) -> Value:
                return ~any_lane(tree(operator.and_, sums.value) != 255)

            for batch in loop(first, stop, _BATCH, is_full) if operation == "or" else [first]:
                for entry in loop(batch, least(batch + _BATCH, stop) if operation == "or" else stop):
                    row = b.at(a.column(entry), start)
                    sums.value = [add(x, (row + at).load(lanes)) for x, at in zip(sums.value, offsets)]
            for x, at in zip(sums.value, offsets):
                out.at(i, start + at).store(x)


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
    seconds = gather_seconds(m, b.bits, a.ones)
    per_task, tasks = threads.share(m, seconds)
    arrays = out.view(BYTE), b.words.view(BYTE), *a[:2]
    threads.run(kernel(_gather, operation, types(a), size), arrays, (per_task,), tasks, seconds, m * b.bits * k)
    return b._replace(words=out)
