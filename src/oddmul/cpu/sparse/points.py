"""The loops over points that voxelising needs."""

import operator
from functools import reduce

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import INDEX, Value, Variable, index, loop, when
from oddmul.cpu.views import Arguments, Layout, layout


def _cells(form: Layout, dtype: np.dtype, axes: int) -> Value:
    arguments = Arguments()
    points, frame = arguments.matrix(form), arguments.pointer(dtype)
    grid, batch, sites, chosen = (arguments.pointer(INDEX) for _ in range(4))
    kept = Variable(0)
    for i in loop(0, points.rows):
        site, tests = sites + kept.value * (1 + axes), []
        site[0], chosen[kept.value] = batch[i], i
        for axis in range(axes):
            x = points.decode(points.at(i, axis).load())
            origin, size, low, high = (frame[row * axes + axis] for row in range(4))
            position = (x - origin) / size
            cell = index(position) - index(index(position).astype(dtype) > position)
            site[1 + axis] = cell
            tests += [x >= low, x < high, cell >= grid[axis], cell <= grid[axes + axis]]
        kept.value += index(reduce(operator.and_, tests))
    return kept.value


def cells(points: np.ndarray, batch: np.ndarray, frame: np.ndarray, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site of each point that is kept, and which those are. Cells too far for 64 bits stay far.

    `frame` has rows of origin, size, low and high. `grid` has rows of the first and the last cell to keep.
    """
    count, axes = points.shape
    sites, chosen = np.empty((count, 1 + axes), INDEX), np.empty(count, INDEX)
    arrays = [points, frame, grid, batch.astype(INDEX, copy=False), sites, chosen]
    kept = threads.run(kernel(_cells, layout(points), frame.dtype, axes), arrays, [])
    return sites[:kept], chosen[:kept]


def _deal(dtype: np.dtype, row_dtype: np.dtype, channels: int) -> None:
    arguments = Arguments()
    points, packed, counts = (arguments.pointer(kind) for kind in (dtype, dtype, np.dtype("int32")))
    chosen, rows, numbers = (arguments.pointer(kind) for kind in (INDEX, INDEX, row_dtype))
    count, voxels, most = arguments.integers(3)
    for i in loop(0, count):
        point, voxel = chosen[i], index(numbers[i])
        with when(voxel < voxels):
            rows[point], place = voxel, index(counts[voxel])
            with when(place < most):
                counts[voxel] += 1
                for j in loop(0, channels):
                    packed[(voxel * most + place) * channels + j] = points[point * channels + j]


def deal(points: np.ndarray, chosen: np.ndarray, numbers: np.ndarray, voxels: int, most: int) -> tuple[np.ndarray, ...]:
    """The first `most` points of each of the first `voxels`, how many each got, and each point's voxel or -1."""
    packed, counts = np.zeros((voxels, most, points.shape[1]), points.dtype), np.zeros(voxels, np.int32)
    rows, code = np.full(len(points), -1, INDEX), kernel(_deal, points.dtype, numbers.dtype, points.shape[1])
    threads.run(code, [points, packed, counts, chosen, rows, numbers], [len(chosen), voxels, most])
    return packed, counts, rows
