"""The first extreme in long rows of narrow integers or booleans.

A fold would widen each value to sit beside its position. A scan finds only the extreme of each block, looks for its
position in the one block that won, and stops at a value that nothing can beat, such as the first `True`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    INDEX,
    Pointer,
    Value,
    Variable,
    ceiling,
    constant,
    greatest,
    index,
    least,
    loop,
    target,
    when,
)
from oddmul.cpu.vector import any_lane, fold_lanes, trailing_zeros, tree
from oddmul.cpu.views import Arguments
from oddmul.folding import Problem

_BLOCK = 512  # bytes
_CHUNK = 1 << 18  # values of a row that make a unit of work
_SHORTEST = 2 * _BLOCK  # bytes of a row; for less, the fold is as quick
_BITS = 46  # A key holds how far a value is from the worst, and below that its position, counted back from `_LAST`.
_LAST = (1 << _BITS) - 1


def _scan(dtype: np.dtype, sign: int) -> None:
    arguments, stored = Arguments(), BYTE if dtype == BOOL else dtype
    data, keys = arguments.pointer(BYTE), arguments.pointer(INDEX)
    pitch, length, chunks = arguments.integers(3)
    lanes, block, pick = target().lanes(stored.itemsize), _BLOCK // stored.itemsize, greatest if sign > 0 else least
    worst, unbeaten = ((0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max))[::sign]

    def read(at: Pointer, vectors: int = 1) -> Value:
        found = tree(pick, [(at + i * lanes).load(lanes) for i in range(vectors)])
        return least(found, 1) if dtype == BOOL else found

    def search(row: Pointer, start: Value) -> Value:
        best, place = Variable(constant(worst, stored)), Variable(least(start, length - block))
        for first in loop(start, least(start + _CHUNK, length), block, until=lambda: best.value == unbeaten):
            at = least(first, length - block)
            for line in range(0, _BLOCK, 64):
                ((row + at).view(BYTE) + (target().ahead + line)).prefetch()
            found = read(row + at, block // lanes)
            with when(any_lane(found > best.value if sign > 0 else found < best.value), likely=False):
                best.value, place.value = fold_lanes(pick, found), at
        # These bounds matter only if another thread has changed the values since.
        for _ in loop(lanes, block, lanes, until=lambda: any_lane(read(row + place.value) == best.value)):
            place.value += lanes
        lane = least(trailing_zeros((read(row + place.value) == best.value).view(f"u{lanes // 8}")[0]), lanes - 1)
        return (index(best.value) - worst) * sign << _BITS | _LAST - place.value - index(lane)

    for unit in loop(*arguments.span(*arguments.integers(2))):
        row, start = unit // chunks, unit % chunks * _CHUNK
        with when((keys + row).load_shared() <= (abs(unbeaten - worst) << _BITS) + _LAST - start):
            (keys + row).raise_to(search((data + row * pitch).view(stored), start))


@dataclass(frozen=True)
class Scan:
    """It stands in for a `Plan` that writes a new result: positions, or the extremes of booleans."""

    dtype: np.dtype
    sign: int  # 1 for the largest, and -1 for the smallest
    rows: int
    pitch: int
    length: int

    @property
    def workspace_bytes(self) -> int:
        return self.rows * INDEX.itemsize

    def run(self, slots: np.ndarray, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], count: int) -> None:
        (out,), chunks, work = outputs, ceiling(self.length, _CHUNK), self.rows * self.length
        keys, seconds = np.zeros(out.shape, INDEX), work * self.dtype.itemsize / 40e9
        size, tasks = threads.share(self.rows * chunks, seconds)
        integers = self.pitch, self.length, chunks, size, self.rows * chunks
        threads.run(kernel(_scan, self.dtype, self.sign), (*inputs, keys), integers, tasks, seconds, work)
        out[...] = (keys > _LAST) == (self.sign > 0) if out.dtype == BOOL else ~keys & _LAST


def plan(problem: Problem, sign: int) -> Scan | None:
    """None unless the values lie in evenly spaced, long rows, and are of a type that gains."""
    (dtype,), (result,) = problem.inputs, problem.outputs
    kept, reduced = problem.simplified(problem.kept) or [problem.single], problem.simplified(problem.reduced)
    narrow = dtype.kind in "biu" and dtype.itemsize <= 2 and dtype.isnative
    if not (narrow and (dtype == BOOL or problem.monoid.uses_position) and len(kept) == len(reduced) == 1):
        return None
    (rows, (pitch, _, step)), (length, (stride, positions, _)) = *kept, *reduced
    in_order = stride == dtype.itemsize and positions <= 1 and (rows == 1 or step == result.itemsize)
    return Scan(dtype, sign, rows, pitch, length) if in_order and _SHORTEST <= length * stride <= _LAST else None
