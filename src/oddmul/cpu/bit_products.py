"""Choose how to compute a Boolean or GF(2) product, and turn operands the way that the method needs them."""

from collections.abc import Callable
from functools import partial

from oddmul.cpu import rows, strassen, stream, tables
from oddmul.cpu.packing import OPERATIONS, by_rows, combine, copy, count_ones
from oddmul.cpu.staging import BYTE, WORD, Value, constant, target
from oddmul.cpu.stream import State
from oddmul.cpu.vector import popcount
from oddmul.cpu.views import Arguments, BitLayout, Bits, bit_layout
from oddmul.packed import Packed

TEMPORARY_BYTES = 1 << 27  # the most that turned copies, or Strassen's sums, may take
_TURN_RATE = 60e9  # bits a second
_OBVIOUS = 10e-6  # seconds; choosing would take longer than it could save
_SAMPLE_BITS = 1 << 19

Method = Callable[[Packed, Packed, Packed], None]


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
        return [constant(0, WORD, self.size // 8)]

    def advance(self, states: list[State], row: Value, columns: list[Value], k: Value, count: Value | None) -> list:
        left = self.b.reorder(self.a.load(row, k, self.size, count))
        terms = [[(left & self.b.load_stored(column, k, self.size, count)).view(WORD)] for column in columns]
        return list(map(self.merge, states, terms))

    def merge(self, first: State, second: State) -> State:
        return [OPERATIONS[self.operation](first[0], second[0])]

    def finish(self, state: State, row: Value, column: Value, count: Value | None) -> None:
        ones = state[0] if self.operation == "or" else popcount(state[0]) & 1
        self.out.at(row, column >> 3).store((ones != 0).view(BYTE))


def _by_dots(operation: str, a: Packed, b: Packed, out: Packed) -> None:
    (m, k), n, a, result = a.shape, out.shape[1], by_rows(a), Packed.empty(*out.shape)
    recipe = (operation, bit_layout(a), bit_layout(b), bit_layout(result))
    stream.multiply(_Dots, recipe, (a.words, b.words, result.words), (m, n, k), (m, n, k), k // 8)
    copy(out, result)


def _by_rows(operation: str, density: float, a: Packed, b: Packed, out: Packed) -> None:
    b = by_rows(b)
    result = out if out.words.itemsize <= b.words.itemsize and not out.transposed else Packed.empty(*out.shape)
    rows.multiply(operation, by_rows(a), b, result, density)
    if result is not out:
        copy(out, result)


def _by_tables(operation: str, a: Packed, b: Packed, out: Packed) -> None:
    if operation == "xor":
        strassen.multiply(a, b, out)
    else:
        tables.multiply(operation, a, b, out)


def _density(bits: Packed) -> float:
    """From evenly spread lines. An odd step keeps it from falling in with a block structure."""
    lines = len(bits.words)
    sample = bits._replace(words=bits.words[:: min(lines * bits.bits // _SAMPLE_BITS, lines // 64) | 1])
    return count_ones(sample) / (len(sample.words) * bits.bits)


def _turned(a: Packed, b: Packed, out: Packed) -> int:
    """The bits that the row method would have to copy."""
    lines = [a.transposed, b.transposed, out.transposed or out.words.itemsize > 1]
    return sum(len(x.words) * x.bits for x, copied in zip((a, b, out), lines) if copied)


def _in_pieces(operation: str, method: Method, need: Callable[..., int], a: Packed, b: Packed, out: Packed) -> None:
    """Halve the product until the `need` of temporary bytes is within the cap."""
    (m, k), n = a.shape, b.shape[1]
    if need(a, b, out) <= TEMPORARY_BYTES * 3 // 4:
        method(a, b, out)
        return
    again = partial(_in_pieces, operation, method, need)
    cut_k = k > max(m, n) and m * n <= TEMPORARY_BYTES // 16
    cut = -(-(k if cut_k else max(m, n)) // 128) * 64
    if cut_k:
        again(a.columns(0, cut), b.rows(0, cut), out)
        again(a.columns(cut, k), b.rows(cut, k), rest := out.empty_like())
        combine(operation, out, out, rest)
    elif m >= n:
        again(a.rows(0, cut), b, out.rows(0, cut))
        again(a.rows(cut, m), b, out.rows(cut, m))
    else:
        again(a, b.columns(0, cut), out.columns(0, cut))
        again(a, b.columns(cut, n), out.columns(cut, n))


def multiply(operation: str, a: Packed, b: Packed, out: Packed | None = None, method: str = "auto") -> Packed:
    """The product whose sum is "or" or "xor". Without `out`, it lies whichever way was quicker to compute."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k):
        return Packed.zeros(m, n) if out is None else copy(out, Packed.zeros(m, n))
    if method == "auto" and out is None and n > 1 and tables.estimate(operation, m, n, k) < _OBVIOUS:
        tables.multiply(operation, a, b, out := Packed.empty(m, n))
        return out

    options = []  # seconds, whether to compute the transpose, the method, and its need of temporary bytes
    for flip, (x, y) in enumerate([(a, b), (b.T, a.T)]):
        (height, _), width = x.shape, y.shape[1]
        astray = out is not None and out.transposed != flip
        if method != "rows" and not astray:
            seconds = tables.estimate(operation, height, width, k)
            seconds += (x.transposed * height + y.transposed * width) * k / _TURN_RATE
            need = (lambda a, b, out: strassen.temporaries(*out.shape, a.shape[1])) if operation == "xor" else _nothing
            options.append((seconds, flip, partial(_by_tables, operation), need))
        if method != "four_russians":
            density = _density(x)
            turns = (x.transposed * height + y.transposed * width) * k + astray * m * n
            seconds = rows.estimate(height, width, k, density) + turns / _TURN_RATE
            options.append((seconds, flip, partial(_by_rows, operation, density), lambda *x: _turned(*x) // 8))
        if method == "auto" and y.transposed:
            seconds = height * width * (k / 8 + 48) / (2 * stream.BYTES_A_SECOND)
            need = lambda a, b, out: out.shape[0] * (a.shape[1] * a.transposed + out.shape[1]) // 8  # noqa: E731
            options.append((seconds, flip, partial(_by_dots, operation), need))
    _, flip, chosen, need = min(options, key=lambda option: option[0])
    if out is None:
        out = Packed.empty(n, m).T if flip else Packed.empty(m, n)
    _in_pieces(operation, chosen, need, *((b.T, a.T, out.T) if flip else (a, b, out)))
    return out


def _nothing(a: Packed, b: Packed, out: Packed) -> int:
    return 0
