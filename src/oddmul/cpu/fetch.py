"""Copy a block of an operand into the workspace, in one plain form whatever its layout."""

from collections.abc import Callable

from oddmul.cpu.staging import (
    BYTE,
    LINE,
    Index,
    Pointer,
    Value,
    blocks,
    ceiling,
    chunks,
    constant,
    index,
    loop,
    scratch,
    target,
    when,
)
from oddmul.cpu.vector import SEGMENT, concatenate, load_transposed, transpose_octets, transpose_segments
from oddmul.cpu.views import Bits, Matrix

BIT_ROWS = 8 * SEGMENT  # transposing writes this many rows at a time
_AHEAD = 8  # rows; a large stride hides them from the processor's own prefetching


def prefetch(start: Pointer, count: int) -> None:
    """Start fetching `count` elements."""
    for offset in range(0, count * start.dtype.itemsize, LINE):
        (start.view(BYTE) + offset).prefetch()


def _copy_lines(source: Bits, line: Value, bit: Value, lines: Value, bits: Value, to: Pointer, pitch: int) -> None:
    size, side = target().vector_bytes, SEGMENT // source.words.stored.itemsize
    turned = lines - lines % side if source.layout.words.columns_dense else index(0)
    for j, width in blocks(0, bits, 8 * size) if source.layout.words.columns_dense else ():
        for i in loop(0, turned, side):
            for offset, octets in enumerate(source.load_across(line + i, bit + j, size, width)):
                (to + ((i + offset) * pitch + (j >> 3))).store(octets)
    for i in loop(turned, lines):
        for j, count in chunks(0, bits, 8 * size):
            source.at(line + i + 2 * _AHEAD, bit + j).prefetch()
            (to + (i * pitch + (j >> 3))).store(source.load(line + i, bit + j, size, count))


def fetch_bits(source: Bits, row: Value, column: Value, rows: Value, columns: Value, to: Pointer, pitch: int) -> None:
    """A block of bits, by rows `pitch` bytes apart, each filled up with zeros to a whole vector.

    There must be room for the rows to be rounded up to `BIT_ROWS`. The block starts on whole words.
    """
    if not source.layout.transposed:
        _copy_lines(source, row, column, rows, columns, to, pitch)
        return
    size = target().vector_bytes
    lines, squares = scratch(BYTE, 8 * size * LINE), scratch(BYTE, BIT_ROWS * size)
    for j, width in blocks(0, columns, 8 * size):
        for unused in loop(width, 8 * size):
            (lines + unused * LINE).store(constant(0, BYTE, LINE))
        for i, height in blocks(0, rows, 8 * LINE):
            _copy_lines(source, column + j, row + i, width, height, lines, LINE)
            for part in loop(0, height, BIT_ROWS):
                _transpose(lines + (part >> 3), squares, to + ((i + part) * pitch + (j >> 3)), pitch)


def _transpose(lines: Pointer, squares: Pointer, to: Pointer, pitch: int) -> None:
    """16 bytes of many lines become 128 rows of one vector: first the bits in each 8x8 square, then the squares."""
    size = target().vector_bytes
    for group in loop(0, SEGMENT):
        starts = [lines + (8 * group + i) * LINE for i in range(8)]
        segments = [[(at + line * LINE).load(SEGMENT) for line in range(0, 8 * size, BIT_ROWS)] for at in starts]
        for bit, vector in enumerate(transpose_octets([concatenate(parts) for parts in segments])):
            (squares + (bit * SEGMENT + group) * size).store(vector)
    for i in loop(0, 8):
        vectors = transpose_segments([(squares + (i * SEGMENT + g) * size).load(size) for g in range(SEGMENT)])
        for byte, vector in enumerate(vectors):
            (to + (8 * byte + i) * pitch).store(vector)


def nibble_planes(rows: Pointer, pitch: int, size: Value, put: Callable[[Value, Value], None], split: bool) -> None:
    """Turn `size` bytes of a vector's worth of rows on their side.

    `put(p, vector)` receives nibble p of every row, or byte p if not `split`, up to a multiple of 16 bytes.
    """
    for byte in loop(0, size, SEGMENT):
        start = rows + byte
        for i, vector in enumerate(load_transposed(lambda r: start + r * pitch, target().vector_bytes)):  # noqa: B023
            if split:
                put(2 * (byte + i), vector & 15)
                put(2 * (byte + i) + 1, vector >> 4)
            else:
                put(byte + i, vector)


def fetch_numbers(
    source: Matrix,
    row: Value,
    column: Value,
    rows: Value,
    columns: Value,
    lanes: int,
    put: Callable[[Value, Value, Value], None],
    multiple: int = 1,
) -> None:
    """Call `put(i, j, vector)` for each vector of a block. Rows are filled up with zeros to `multiple` vectors."""
    side = SEGMENT // source.stored.itemsize
    turned: Index = 0  # the columns that a transposing read can do, in all but the last few rows
    if source.layout.columns_dense and side <= lanes:
        turned = columns - columns % lanes
        for j in loop(0, turned, lanes):
            starts = [source.at(row, column + j + lane) for lane in range(lanes)]
            for i in loop(0, rows - rows % side, side):
                for offset, vector in enumerate(load_transposed(lambda lane: starts[lane] + i, lanes)):  # noqa: B023
                    put(i + offset, j, source.decode(vector))
    for i in loop(0, rows):
        done = index(turned) * (i < rows - rows % side).astype("int64")
        for j, count in chunks(done, columns, lanes):
            source.at(row + i + _AHEAD, column + j).prefetch()
            vector = source.load(row + i, column + j, lanes, count)
            put(i, j, vector)
        if multiple > 1:
            with when(columns % (multiple * lanes) != 0):
                for j in loop(ceiling(columns, lanes), ceiling(columns, multiple * lanes) * multiple):
                    put(i, j * lanes, vector.filled(0))
