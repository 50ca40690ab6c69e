"""Operations over pairs in which each channel meets only itself: depthwise convolution, pooling, and column sums."""

from typing import Literal, TypeAlias

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.elementary import multiply_add
from oddmul.cpu.sparse.operands import Groups, Rows, aligned, odd_lines, sum_dtype
from oddmul.cpu.sparse.pairs import BLOCK, Pairs
from oddmul.cpu.sparse.products import add_parts, runs
from oddmul.cpu.staging import INDEX, Index, Pointer, Value, ceiling, constant, greatest, least, loop, scratch, where
from oddmul.cpu.views import Arguments

# With x for a pair's source row, each target row gets:
#   weighted  the bias, plus the sum of x * weights[offset]
#   sum, mean, max  that of x, or 0 if it has no pairs
#   shares    the sum of x / counts[source], which is the gradient of a mean
#   winners   the sum of x where inputs[target] equals outputs[source], which is the gradient of a maximum
Kind: TypeAlias = Literal["weighted", "sum", "mean", "max", "shares", "winners"]

_RATE = 5e9  # elements a second on one thread, roughly


def _padded(rows: Rows) -> int:
    return ceiling(rows.channels, rows.lanes) * rows.lanes


def _fill(to: Pointer, rows: Rows, number: float) -> None:
    for j, _ in rows.vectors():
        (to + j).store(constant(number, to.dtype, rows.lanes))


def _fold(kind: Kind, stored: np.dtype, row_dtype: np.dtype, channels: int) -> None:
    arguments, dtype = Arguments(), sum_dtype(stored)
    pairs, features, out = Groups(arguments, row_dtype), *(Rows(arguments, stored, channels) for _ in range(2))
    if kind in ("weighted", "winners"):
        first, second = (Rows(arguments, dtype if kind == "weighted" else stored, channels) for _ in range(2))
    elif kind == "shares":
        sizes = arguments.pointer(INDEX)
    block, lanes, pitch = arguments.task, out.lanes, odd_lines(_padded(out), dtype)
    totals, counts = scratch(dtype, BLOCK * pitch), scratch(INDEX, BLOCK)
    size = least(out.count - block * BLOCK, BLOCK)

    def step(total: Value, offset: Value, source: Value, target: Value, j: Index, count: int) -> Value:
        x = features.load(source, j, count)
        if kind == "weighted":
            return multiply_add(x, first.load(offset, j, count), total)
        if kind == "max":
            return where(x == x, greatest(x, total), x)
        if kind == "winners":
            value = first.load(target, j, count)
            x = where((value == second.load(source, j, count)) | (value != value), x, 0)
        return total + (x / sizes[source].astype(dtype) if kind == "shares" else x)

    for i in loop(0, size):
        counts[i] = 0
        _fill(totals + i * pitch, out, -np.inf if kind == "max" else 0)
    for offset in loop(0, pairs.offsets):
        for pair in loop(*pairs.span(offset, block)):
            source, target = pairs.source(pair), pairs.target(pair)
            i = target & (BLOCK - 1)
            if kind in ("mean", "max"):
                counts[i] += 1
            for j, count in out.vectors():
                at = totals + (i * pitch + j)
                at.store(step(at.load(lanes), offset, source, target, j, count))
    for i in loop(0, size):
        for j, count in out.vectors():
            total = (totals + (i * pitch + j)).load(lanes)
            if kind == "weighted":
                total += second.load(0, j, count)
            elif kind in ("mean", "max"):
                total = where(counts[i] > 0, total / counts[i].astype(dtype) if kind == "mean" else total, 0)
            out.store(block * BLOCK + i, j, total, count)


def fold(kind: Kind, features: np.ndarray, pairs: Pairs, rows: int, *others: np.ndarray) -> np.ndarray:
    """`others` are the contiguous arrays that the kind names, in its order."""
    channels, work = features.shape[1], len(pairs.rows)
    out, code = (
        aligned((rows, channels), features.dtype),
        kernel(_fold, kind, features.dtype, pairs.rows.dtype, channels),
    )
    seconds = (work + rows) * (channels + 8) / _RATE
    threads.run(code, [*pairs, features, out, *others], [], ceiling(rows, BLOCK), seconds, work)
    return out


def _add_row(to: Pointer, row: Pointer, rows: Rows) -> None:
    for j, count in rows.vectors():
        (to + j).store((to + j).load(count) + (row + j).load(count))


def _depthwise_gradient(stored: np.dtype, row_dtype: np.dtype, channels: int) -> None:
    arguments, dtype = Arguments(), sum_dtype(stored)
    pairs, features, gradient = Groups(arguments, row_dtype), *(Rows(arguments, stored, channels) for _ in range(2))
    parts, run = arguments.pointer(dtype), arguments.integer()
    first, sums = arguments.task * run, scratch(dtype, _padded(features))
    for block in loop(first, least(first + run, pairs.blocks)):
        for offset in loop(0, pairs.offsets):
            _fill(sums, features, 0)
            for pair in loop(*pairs.span(offset, block)):
                source, target = pairs.source(pair), pairs.target(pair)
                for j, count in features.vectors():
                    x, y = features.load(source, j, count), gradient.load(target, j, count)
                    (sums + j).store(multiply_add(x, y, (sums + j).load(features.lanes)))
            _add_row(parts + (arguments.task * pairs.offsets + offset) * channels, sums, features)


def depthwise_gradient(features: np.ndarray, gradient: np.ndarray, pairs: Pairs) -> np.ndarray:
    """(offsets, channels), in the type of the sums."""
    (offsets, count, _), channels, work = pairs.groups.shape, features.shape[1], len(pairs.rows)
    run, count = runs(count, offsets * channels, features.size + gradient.size)
    parts = np.zeros((count, offsets, channels), sum_dtype(features.dtype))
    code = kernel(_depthwise_gradient, features.dtype, pairs.rows.dtype, channels)
    threads.run(code, [*pairs, features, gradient, parts], [run], count, work * (channels + 8) / _RATE, work)
    return add_parts(parts)


def _column_sums(stored: np.dtype, channels: int) -> None:
    arguments, dtype = Arguments(), sum_dtype(stored)
    rows, parts = Rows(arguments, stored, channels), arguments.pointer(dtype)
    sums = scratch(dtype, _padded(rows))
    _fill(sums, rows, 0)
    for i in loop(arguments.task * BLOCK, least((arguments.task + 1) * BLOCK, rows.count)):
        for j, count in rows.vectors():
            (sums + j).store((sums + j).load(rows.lanes) + rows.load(i, j, count))
    _add_row(parts + arguments.task * channels, sums, rows)


def column_sums(rows: np.ndarray) -> np.ndarray:
    """In the type of the sums. Those of the blocks are added in float64."""
    parts = np.zeros((ceiling(len(rows), BLOCK), rows.shape[1]), sum_dtype(rows.dtype))
    threads.run(kernel(_column_sums, rows.dtype, rows.shape[1]), [rows, parts], [], len(parts), rows.size / _RATE)
    with np.errstate(all="ignore"):
        return parts.sum(0, np.float64).astype(parts.dtype)
