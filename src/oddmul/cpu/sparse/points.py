"""The loops over points that voxelising needs."""

from functools import reduce

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.sparse.keys import rank
from oddmul.cpu.sparse.operands import converted
from oddmul.cpu.sparse.pairs import Pairs
from oddmul.cpu.sparse.rulebooks import reverse
from oddmul.cpu.staging import INDEX, Value, Variable, cancelled, index, lanewise, loop, when
from oddmul.cpu.vector import any_lane
from oddmul.cpu.views import Arguments, Layout, layout


def _cells(form: Layout, dtype: np.dtype, axes: int) -> Value:
    arguments = Arguments()
    points, frame = arguments.matrix(form), arguments.pointer(dtype)
    batch, sites, chosen = (arguments.pointer(INDEX) for _ in range(3))
    lanes = [min(lane, axes - 1) for lane in range(4)]  # a point fills a vector, by repeating its last coordinate
    origin, size, low, high, first, last = ((frame + row * axes).load(axes).shuffle(lanes) for row in range(6))
    kept = Variable(0)
    for i in loop(0, points.rows, until=cancelled):
        x = reduce(lambda x, axis: x.with_lane(axis, points.at(i, axis).load()), range(axes), origin).shuffle(lanes)
        position = (x - origin) / size
        with when(~any_lane(~((x >= low) & (x < high) & (position >= first) & (position <= last)))):
            site, cell = sites + kept.value * (1 + axes), lanewise("llvm.floor", position)
            site[0], chosen[kept.value] = batch[i], i
            for axis in range(axes):
                site[1 + axis] = index(cell[axis])
            kept.value += 1
    return kept.value


def cells(points: np.ndarray, batch: np.ndarray | None, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site of each point that is kept, and which those are. Cells too far for 64 bits stay far.

    `frame` has the points' dtype, and a row each for origin, size, low, high, first and last. A point x is kept if
    `low <= x < high` and `first <= (x - origin) / size <= last`.
    """
    count, axes = points.shape
    sites, chosen = np.empty((count, 1 + axes), INDEX), np.empty(count, INDEX)
    arrays = [points, frame, np.zeros(count, INDEX) if batch is None else converted(batch, INDEX), sites, chosen]
    kept = threads.run(kernel(_cells, layout(points), frame.dtype, axes), arrays, [], seconds=count * 1e-8)
    return sites[:kept], chosen[:kept]


def gather(chosen: np.ndarray, numbers: np.ndarray, points: int, voxels: int) -> tuple[Pairs, np.ndarray, np.ndarray]:
    """The pairs from the chosen points to their voxels, each point's voxel or -1, and the points in each voxel."""
    backward = Pairs(np.stack([numbers, chosen], axis=1), np.array([[[0, len(chosen)]]], INDEX))
    rows = np.full(points, -1, INDEX)
    rows[chosen] = numbers
    return reverse(backward, voxels, points), rows, rank(numbers, voxels)[1].astype(INDEX)


def _deal(dtype: np.dtype, row_dtype: np.dtype, channels: int) -> None:
    arguments = Arguments()
    points, packed, counts = (arguments.pointer(kind) for kind in (dtype, dtype, np.dtype("int32")))
    chosen, rows, numbers = (arguments.pointer(kind) for kind in (INDEX, INDEX, row_dtype))
    count, voxels, most = arguments.integers(3)
    for i in loop(0, count, until=cancelled):
        point, voxel = chosen[i], index(numbers[i])
        with when(voxel < voxels):
            rows[point], place = voxel, index(counts[voxel])
            with when(place < most):
                counts[voxel] += 1
                for j in loop(0, channels):
                    packed[(voxel * most + place) * channels + j] = points[point * channels + j]


def deal(
    points: np.ndarray, chosen: np.ndarray, numbers: np.ndarray, voxels: int, most: int, fill: bool
) -> tuple[np.ndarray, ...]:
    """The first `most` points of each of the first `voxels`, how many each got, and each point's voxel or -1.

    Empty places hold 0, or the voxel's mean if `fill`.
    """
    packed, counts = np.zeros((voxels, most, points.shape[1]), points.dtype), np.zeros(voxels, np.int32)
    rows, code = np.full(len(points), -1, INDEX), kernel(_deal, points.dtype, numbers.dtype, points.shape[1])
    threads.run(
        code, [points, packed, counts, chosen, rows, numbers], [len(chosen), voxels, most], seconds=len(chosen) * 3e-8
    )
    if fill:
        means = packed.sum(1, keepdims=True) / counts.astype(points.dtype)[:, None, None]
        np.copyto(packed, means, where=(np.arange(most) >= counts[:, None])[..., None])
    return packed, counts, rows
