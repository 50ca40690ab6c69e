"""Boolean and GF(2) products of a few rows with many columns that are packed along K, as a matrix times a vector is."""

from oddmul.cpu import stream
from oddmul.cpu import target as targets
from oddmul.cpu.packing import OPERATIONS
from oddmul.cpu.staging import BYTE, WORD, Value, ceiling, constant, target
from oddmul.cpu.stream import State
from oddmul.cpu.vector import concatenate, popcount
from oddmul.cpu.views import Arguments, BitLayout, Bits, bit_layout
from oddmul.packed import Packed


class _Dots(stream.Dots):
    """A few rows against the columns of B, eight at a time to make a byte."""

    group = 8

    def __init__(self, arguments: Arguments, recipe: tuple[str, BitLayout, BitLayout, BitLayout]) -> None:
        self.operation, *forms = recipe
        a, b, self.out = (arguments.matrix(form.words) for form in recipe[1:])
        m, n, k = self.rows, self.columns, self.depth = arguments.integers(3)
        self.a, self.b = Bits(forms[0], a, m, k), Bits(forms[1], b, k, n)
        self.size = target().vector_bytes
        self.step = 8 * self.size

    def start(self) -> State:
        return [constant(0, WORD, self.group * self.size // 8)]

    def advance(self, state: State, row: Value, columns: list[Value], k: Value, count: Value | None) -> State:
        left = self.for_each(self.b.reorder(self.a.load(row, k, self.size, count)))
        right = concatenate([self.b.load_stored(column, k, self.size, count) for column in columns])
        self.b.prefetch_group(columns[0], k, self.group, self.size)
        return self.merge(state, [(left & right).view(WORD)])

    def merge(self, first: State, second: State) -> State:
        return [OPERATIONS[self.operation](first[0], second[0])]

    def finish(self, state: State, row: Value, column: Value, count: Value | None) -> None:
        ones = state[0] if self.operation == "or" else popcount(state[0]) & 1
        self.out.at(row, column >> 3).store((ones != 0).view(BYTE))


def estimate(m: int, n: int, k: int) -> float:
    """Seconds on one thread. Threads share the columns, so a product with fewer of them than rows counts twice."""
    columns, rate = ceiling(n, _Dots.group) * _Dots.group, 2e9 * targets.current().vector_bytes
    return (1 + (m > n)) * (m + 1) * columns * (k / 8 + 64) / rate


def multiply(operation: str, a: Packed, b: Packed) -> Packed:
    """`a` lies by rows, and `b` by columns."""
    (m, k), n = a.shape, b.shape[1]
    out = Packed.empty(m, n)
    recipe = (operation, bit_layout(a), bit_layout(b), bit_layout(out))
    stream.multiply(_Dots, recipe, (a.words, b.words, out.words), (m, n, k), (m, n, k), k // 8)
    return out
