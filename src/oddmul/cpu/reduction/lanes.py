"""Move vectors between a reduction's arrays and its registers, whatever the strides and the stored type."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from oddmul.arrays import BFLOAT16
from oddmul.cpu.elementary import magnitude
from oddmul.cpu.staging import BOOL, BYTE, Index, Pointer, Value, constant, least, where
from oddmul.cpu.vector import SEGMENT, concatenate, load_transposed, split
from oddmul.cpu.views import Layout, Matrix


class Spacing(Enum):
    """Where an array keeps the elements of neighbouring lanes."""

    DENSE = "side by side"
    SAME = "in one place"
    TURNED = "apart, but each beside the element for its next step"
    APART = "anywhere"


class Access(NamedTuple):
    dtype: np.dtype
    spacing: Spacing


class Strides(NamedTuple):
    member: Value
    column: Value
    row: Value


class Lanes:
    """An array, seen as vectors that hold `width` neighbouring columns of each of `group` members."""

    def __init__(self, access: Access, strides: Strides, group: int, width: int) -> None:
        self.dtype, self.spacing = access
        self.strides, self.group, self.width = strides, group, width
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
        if self.spacing is not Spacing.TURNED or count == 1:
            return [self.load(at + stride * i) for i in range(count)]
        places, side = self._places(at, self.width), SEGMENT // self._stored.itemsize
        if side <= min(count, len(places)):
            squares = [[place + first for place in places] for first in range(0, count, side)]
            vectors = [x for rows in squares for x in load_transposed(rows.__getitem__, len(places))]
        else:
            vectors = [concatenate([place.load(count) for place in places])]
            while len(vectors) < count:
                vectors = [x.shuffle(range(first, len(x), 2)) for first in (0, 1) for x in vectors]
        return [self._decoded(x) for x in vectors]

    def store(self, at: Pointer, vector: Value) -> None:
        """Convert `vector` to the array's type, and store it."""
        if self.dtype == BFLOAT16 or self.dtype == np.float16:
            narrowed = _to_bfloat16 if self.dtype == BFLOAT16 else _to_float16
            stored = narrowed(vector.astype("float32")).astype(self._stored)
        else:
            stored = vector.astype(self.dtype).astype(self._stored)
        together = self.width if self.spacing is Spacing.DENSE else 1
        for place, piece in zip(self._places(at, self.width // together), split(stored, together)):
            place.store(piece)

    def offset(self, member: Index, column: Index, row: Index) -> Value:
        return self.strides.member * member + self.strides.column * column + self.strides.row * row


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
