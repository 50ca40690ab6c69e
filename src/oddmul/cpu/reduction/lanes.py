"""Move vectors between a reduction's arrays and its registers, whatever the strides and the stored type."""

from typing import NamedTuple

import numpy as np

from oddmul.arrays import BFLOAT16
from oddmul.cpu.elementary import magnitude
from oddmul.cpu.reduction.recipe import Access, Spacing, Vector
from oddmul.cpu.staging import BOOL, BYTE, Index, Pointer, Value, constant, least, where
from oddmul.cpu.vector import SEGMENT, concatenate, load_transposed
from oddmul.cpu.views import Layout, Matrix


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
            narrowed = _to_bfloat16 if self.dtype == BFLOAT16 else _to_float16
            stored = narrowed(vector.astype("float32")).astype(self._stored)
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


def _rounded_off(bits: Value, count: int) -> Value:
    """Without the last `count` bits, to the nearest, and to even at a tie."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(x: Value) -> Value:
    return where(x != x, 0x7FC0, _rounded_off(x.view("uint32"), 16))


def _to_float16(x: Value) -> Value:
    size = magnitude(x)
    normal = least(_rounded_off(size.view("uint32") - (112 << 23), 13), 0x7C00)
    tiny = (size + 0.5).view("uint32") & 0x7FF  # beside 0.5, float32's last place is float16's smallest number
    return where(x != x, 0x7E00, where(size < 2.0**-14, tiny, normal)) | ((x.view("uint32") >> 16) & 0x8000)
