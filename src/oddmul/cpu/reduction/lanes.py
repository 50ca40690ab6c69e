"""Move vectors between a reduction's arrays and its registers, whatever the strides and the stored type."""

from typing import NamedTuple

import numpy as np

from oddmul.arrays import BFLOAT16
from oddmul.cpu.reduction.recipe import Access, Spacing, Vector
from oddmul.cpu.staging import BOOL, BYTE, Index, Pointer, Value, constant, where
from oddmul.cpu.vector import SEGMENT, concatenate, load_transposed
from oddmul.cpu.views import Layout, Matrix, to_half


class Strides(NamedTuple):
    member: Value
    column: Value
    row: Value


class Lanes:
    """An array, seen as vectors."""

    def __init__(self, access: Access, strides: Strides, vector: Vector) -> None:
        self.dtype, self.spacing = access
        self.strides, self.group, self.width, self.spare = strides, vector.group, vector.width, vector.spare
        nowhere = Pointer.at(strides.row, BYTE)  # only its decoding is used
        self._numbers = Matrix(Layout(self.dtype, 2, True, False), nowhere, [strides.row] * 2, [])
        self._stored = self._numbers.stored

    def _places(self, at: Pointer, width: int) -> list[Pointer]:
        members = [at + self.strides.member * i for i in range(self.group)]
        return [(start + self.strides.column * j).view(self._stored) for start in members for j in range(width)]

    def _decoded(self, stored: Value) -> Value:
        return stored != 0 if self.dtype == BOOL else self._numbers.decode(stored)

    def load(self, at: Pointer) -> Value:
        if self.spacing is Spacing.DENSE:
            return self._decoded(concatenate([place.load(self.width) for place in self._places(at, 1)]))
        if self.spacing is Spacing.SAME:
            return self._decoded(concatenate([place.load().splat(self.width) for place in self._places(at, 1)]))
        vector = constant(0, self._stored, self.group * self.width)
        for lane, place in enumerate(self._places(at, self.width)):
            vector = vector.with_lane(lane, place.load())
        return self._decoded(vector)

    def load_steps(self, at: Pointer, stride: Value, count: int) -> list[Value]:
        """The vectors of `count` steps, which lie `stride` bytes apart."""
        side = min(SEGMENT // self._stored.itemsize, 1 << count.bit_length() - 1)
        if self.spacing is not Spacing.TURNED or side == 1:
            return [self.load(at + stride * i) for i in range(count)]
        vectors: list[Value] = []
        while len(vectors) < count:  # the last piece may overlap the one before
            first = min(len(vectors), count - side)
            vectors[first:] = _turned([place + first for place in self._places(at, self.width)], side)
        return [self._decoded(x) for x in vectors]

    def store(self, start: Pointer, member: Value, column: Value, vector: Value) -> None:
        """Convert `vector` to the array's type, and store it."""
        if self.dtype == BFLOAT16 or self.dtype == np.float16:
            stored = to_half(vector.astype("float32"), self.dtype)
        else:
            stored = vector.astype(self.dtype).astype(self._stored)
        columns = self.width - self.spare
        together = 1 << columns.bit_length() - 1 if self.spacing is Spacing.DENSE else 1
        if self.spare:
            stored = where(
                column < 0, stored.shuffle([(i + self.spare) % len(stored) for i in range(len(stored))]), stored
            )
        at = start + self.offset(member, 0 if self.spare else column, 0)
        for i in range(self.group):
            for j in sorted({min(j, columns - together) for j in range(0, columns, together)}):
                piece = stored.shuffle(range(i * self.width + j, i * self.width + j + together))
                (at + self.offset(i, j, 0)).view(self._stored).store(piece)

    def offset(self, member: Index, column: Index, row: Index) -> Value:
        return self.strides.member * member + self.strides.column * column + self.strides.row * row


def _turned(places: list[Pointer], count: int) -> list[Value]:
    """Read a power of two of elements at each place. Vector k holds element k of each."""
    if count * places[0].dtype.itemsize == SEGMENT and count <= len(places):
        return load_transposed(places.__getitem__, len(places))
    vectors = [concatenate([place.load(count) for place in places])]
    while len(vectors) < count:
        vectors = [x.shuffle(range(first, len(x), 2)) for first in (0, 1) for x in vectors]
    return vectors
