"""Operations across the lanes of vectors. Each has a portable form, which a target may override."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TypeVar

import numpy as np

from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    WORD,
    Index,
    Pointer,
    Value,
    Variable,
    branches,
    call,
    constant,
    index,
    local,
    perform,
    pinned,
    repeat,
    target,
    where,
)

SEGMENT = 16  # bytes that a vector instruction shuffles cheaply, on every processor
_PAGE = 4096
T = TypeVar("T")


def tree(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    """Combine neighbours, then their neighbours, and so on."""
    half = (len(items) + 1) // 2
    return items[0] if len(items) == 1 else combine(tree(combine, items[:half]), tree(combine, items[half:]))


def concatenate(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    return tree(lambda x, y: x.shuffle(range(2 * len(x)), y), parts)


def split(vector: Value, lanes: int) -> list[Value]:
    if lanes >= len(vector):
        return [vector]
    return [vector.shuffle(range(start, start + lanes)) for start in range(0, len(vector), lanes)]


def fold_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    while len(vector) > 1:
        vector = combine(*split(vector, len(vector) // 2))
    return vector[0]


def fold_runs(combine: Callable[[list[Value], list[Value]], list[Value]], state: list[Value], runs: int) -> list[Value]:
    """Fold each of `runs` equal runs of lanes into one lane, in vectors that together make up a state."""
    size = state[0].dtype.itemsize
    register, segment = target().lanes(size), max(1, SEGMENT // size)
    owners = [lane * runs // len(state[0]) for lane in range(len(state[0]))]
    while len(owners) > runs:
        order = sorted(range(len(owners)), key=owners.__getitem__)
        # Two registers fold into one. Each pair stays in its segment, and the runs are put in order only at the end.
        pairs = sorted(
            zip(order[::2], order[1::2]), key=lambda p: (p[0] // register // 2, p[0] % register // segment, p)
        )
        state = combine(*([x.shuffle(lanes) for x in state] for lanes in zip(*pairs)))
        owners = [owners[lane] for lane, _ in pairs]
    return [x.shuffle([owners.index(run) for run in range(runs)]) for x in state]


def any_lane(vector: Value) -> Value:
    """Whether any bit of `vector` is set."""
    if vector.dtype == BOOL and len(vector) < 8:
        return fold_lanes(operator.or_, vector)
    bits = vector.view(f"u{min(8, len(vector) // 8)}" if vector.dtype == BOOL else WORD)
    return fold_lanes(operator.or_, bits) != 0


def first_lanes(count: Index, lanes: int) -> Value:
    """True in the first `count` lanes, for a count from 0 to `lanes`."""
    # Left free, LLVM moves the comparison out of loops, and without mask registers carries it back a lane at a time.
    bound = index(count).astype("int8").splat(SEGMENT)
    return constant(range(lanes), "int8") < (bound if target().has_avx512 else pinned(bound)).shuffle([0] * lanes)


def popcount(x: Value) -> Value:
    return call("llvm.ctpop", x)


def trailing_zeros(x: Value) -> Value:
    return call("llvm.cttz", x, constant(0, BOOL))


def set_bits(word: Value) -> Iterator[Value]:
    """A loop over the positions of an unsigned scalar's ones, lowest first."""
    rest = Variable(word)
    with repeat(lambda: rest.value != 0):
        position = index(trailing_zeros(rest.value))
        rest.value &= rest.value - 1
        yield position


def majority(x: Value, y: Value, z: Value) -> Value:
    """Each bit as in at least two of the operands."""
    if target().has_avx512 and len(x) * x.dtype.itemsize == 64:
        words = [v.view("uint32") for v in (x, y, z)]
        return call("llvm.x86.avx512.pternlog.d.512", *words, constant(0xE8, "int32")).view(x.dtype)
    differ = pinned(y ^ z)  # or LLVM rewrites the select as more instructions
    return (differ & x) | (~differ & y)


def _in_pieces(instruction: tuple[int, str], first: Value, second: Value, *rest: Value) -> Value:
    size, name = instruction
    return concatenate([call(name, x, y, *rest) for x, y in zip(split(first, size), split(second, size))])


def lookup(table: Value, nibbles: Value) -> Value:
    """`table[nibbles]`, for a table of 16 bytes. A byte with its highest bit set gives 0."""
    instruction = target().shuffle(len(nibbles))
    if instruction is None:
        found = reduce(lambda x, i: x.with_lane(i, table[nibbles[i] & 15]), range(len(nibbles)), nibbles)
        return where(nibbles < 0x80, found, 0)
    return _in_pieces(instruction, table.shuffle([i % SEGMENT for i in range(len(nibbles))]), nibbles)


def affine(octets: Value, matrix: Value) -> Value:
    """Each byte times an 8x8 matrix over GF(2): bit i of the result is the parity of it and byte 7 - i of `matrix`."""
    instruction = target().affine_instruction
    if instruction is None:
        rows = matrix.view(BYTE)
        return tree(operator.or_, [(popcount(octets & rows[7 - i]) & 1) << i for i in range(8)])
    return _in_pieces(instruction, octets, matrix.splat(len(octets) // 8).view(BYTE), constant(0, BYTE))


def transpose_segments(vectors: Sequence[Value]) -> list[Value]:
    """Transpose the squares formed by the 16-byte segments at one place in each of the vectors."""
    side, dtype = len(vectors), vectors[0].dtype
    assert side * dtype.itemsize == SEGMENT
    order = [int(f"{i:0{side.bit_length() - 1}b}"[::-1], 2) for i in range(side)]
    rows, size = [vectors[i] for i in order], dtype.itemsize
    while size < SEGMENT:  # zip ever wider elements
        rows, half = [row.view(f"u{size}") for row in rows], SEGMENT // size // 2
        lanes = len(rows[0])
        low = [start + i + y for start in range(0, lanes, 2 * half) for i in range(half) for y in (0, lanes)]
        pairs = zip(rows[: side // 2], rows[side // 2 :])
        rows = [x.shuffle([lane + shift for lane in low], y) for x, y in pairs for shift in (0, half)]
        size *= 2
    return [row.view(dtype) for row in rows]


def load_transposed(row: Callable[[int], Pointer], lanes: int) -> list[Value]:
    """Read 16 bytes at each of `row(0)` to `row(lanes - 1)`. Vector k holds element k of each row."""
    rows = [row(i) for i in range(lanes)]
    side = SEGMENT // rows[0].dtype.itemsize
    return transpose_segments([concatenate([at.load(side) for at in rows[i::side]]) for i in range(side)])


def transpose_octets(vectors: Sequence[Value]) -> list[Value]:
    """Transpose the 8x8 bit squares formed by the bytes at one place in each of eight vectors."""
    rows = [vector.view(WORD) for vector in vectors]
    for distance, mask in (4, 0x0F0F0F0F0F0F0F0F), (2, 0x3333333333333333), (1, 0x5555555555555555):
        for low in (i for i in range(8) if not i & distance):
            swapped = ((rows[low] >> distance) ^ rows[low + distance]) & mask
            rows[low], rows[low + distance] = rows[low] ^ (swapped << distance), rows[low + distance] ^ swapped
    return [row.view(BYTE) for row in rows]


def _copy_short(source: Pointer, destination: Pointer, size: Value, bound: int) -> None:
    """Copy 1 to `bound` bytes as two overlapping moves, which is quicker than a call."""
    source, destination, half = source.view(BYTE), destination.view(BYTE), max(1, bound // 2)
    for fits in branches(size >= half) if half > 1 else [True]:
        if fits:
            for offset in (0, size - half):
                (destination + offset).store((source + offset).load(half))
        else:
            _copy_short(source, destination, size, half)


def load_first(at: Pointer, lanes: int, count: Value) -> Value:
    """The first `count` elements, from 1 to `lanes`, and zeros after them. It never touches a page beyond them."""
    size, result = lanes * at.dtype.itemsize, local(at.dtype, lanes)
    for inside in branches(at.address & (_PAGE - 1) <= _PAGE - size, likely=True):
        if inside:
            result.store(at.load(lanes))
        else:
            spare = local(at.dtype, lanes)
            spare.store(constant(0, at.dtype, lanes))
            perform("llvm.memcpy", spare, at, count * at.dtype.itemsize, constant(0, BOOL))
            result.store(spare.load(lanes))
    return where(first_lanes(count, lanes), result.load(lanes), 0)


def store_first(at: Pointer, vector: Value, count: Value) -> None:
    """Store the first `count` lanes, from one to all."""
    spare = local(vector.dtype, len(vector))
    spare.store(vector)
    _copy_short(spare, at, count * vector.dtype.itemsize, len(vector) * vector.dtype.itemsize)


def unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")
