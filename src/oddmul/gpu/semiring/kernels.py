"""The two loops of a semiring product: register tiles, and a dot product for each result.

Both take K in parts of `span` terms, and write contiguous states, one part after another. Neither pads K.
"""

import triton
import triton.language as tl

from oddmul.gpu.semiring import folds
from oddmul.gpu.tuples import chosen, revealed

# The threads of a tile, as rows and columns.
DOWN, ACROSS = tl.constexpr(8), tl.constexpr(16)
_UNROLL = tl.constexpr(4)  # loads that a lane of a dot product has under way


@triton.jit
def _located(index: tl.tensor, axes: tl.tuple) -> tuple:
    """The offsets in both operands, and what is left of the index. An axis is a size and two strides, fastest first."""
    left, right = index * 0, index * 0
    for i in tl.static_range(len(axes)):
        rest = index // revealed(axes[i][0])
        place, index = index - rest * revealed(axes[i][0]), rest
        left, right = left + place * revealed(axes[i][1]), right + place * revealed(axes[i][2])
    return left, right, index


@triton.jit
def _listed(runs: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """Their elements, a run to a row. With more axes, Triton's versions differ in how they deal a load to threads."""
    return tl.reshape(runs, (runs.numel, 1)) * run + tl.arange(0, run)[None, :]


@triton.jit
def _loaded(at: tl.tensor, like: tl.tensor) -> tl.tensor:
    by_threads = tl.reshape(tl.load(at), (at.shape[0] // (DOWN * ACROSS), DOWN * ACROSS, at.shape[1]))
    return tl.reshape(tl.permute(by_threads, 0, 2, 1), like.shape)


@triton.jit(do_not_specialize=["m", "depth", "span"])
def tiles(
    a: tl.tensor,
    b: tl.tensor,
    outs: tl.tuple,
    slots: tl.tensor,
    ends: tl.tensor,
    batch: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,
    multiply: tl.constexpr,
    add: tl.constexpr,
    fold: tl.constexpr,
    last: tl.constexpr,
    swapped: tl.constexpr,
    mending: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Each thread keeps `height` by `width` results in registers.

    `a` is transposed, and the rows of both operands are whole runs of 16 bytes, in which `batch` counts too. A thread
    reads its own runs through the cache, so the loop needs no shared memory and no barrier. To have Triton lay it out
    so, the threads are an axis: (run of rows, row in it, run of columns, column in it, thread).
    When `mending`, only the tiles that hold a NaN are computed.
    """
    run: tl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    program = tl.program_id(0).to(tl.int64)
    down, across = (m - 1) // (DOWN * height) + 1, (n - 1) // (ACROSS * width) + 1
    matrix = program // (down * across)
    left, right, part = _located(matrix, batch)
    first = part * span
    threads = tl.arange(0, DOWN * ACROSS)[None, None, None, None, :]
    row_runs = tl.arange(0, height // run)[:, None, None, None, None] * DOWN + threads // ACROSS
    column_runs = tl.arange(0, width // run)[None, None, :, None, None] * ACROSS + threads % ACROSS
    row_runs += program // across % down * (DOWN * height // run)
    column_runs += program % across * (ACROSS * width // run)
    within_rows = tl.arange(0, run)[None, :, None, None, None]
    within_columns = tl.arange(0, run)[None, None, None, :, None]
    rows, columns = row_runs * run + within_rows, column_runs * run + within_columns
    if mending:
        found = tl.load(outs[0] + (matrix * m + rows) * n + columns, (rows < m) & (columns < n), 0)
        if tl.max((found != found).to(tl.int32)) == 0:
            return
    a_runs, b_runs = ((m - 1) // run + 1).to(tl.int64), tl.cast((n - 1) // run + 1, tl.int64)
    a += _listed(left + first * a_runs + tl.minimum(row_runs, a_runs - 1), run)  # past the edge, read it again
    b += _listed(right + first * b_runs + tl.minimum(column_runs, b_runs - 1), run)
    state = folds.start(ends, tl.zeros((height // run, run, width // run, run, DOWN * ACROSS), tl.int32), fold)
    x, y, final = _loaded(a, rows), _loaded(b, columns), tl.minimum(span, depth - first).to(tl.int32) - 1
    for k in tl.range(0, final, num_stages=1):
        a += a_runs * run
        b += b_runs * run
        coming = _loaded(a, rows), _loaded(b, columns)  # they arrive while this step computes
        state = folds.step(state, multiply((y, x) if swapped else (x, y), slots), k, slots, fold, add)
        x, y = coming
    state = folds.step(state, multiply((y, x) if swapped else (x, y), slots), final, slots, fold, add)
    if fold == folds.LOWEST or fold == folds.HIGHEST:
        state = state[0], state[1] + first
    folds.write(outs, (matrix * m + rows) * n + columns, (rows < m) & (columns < n), state, ends, fold, last)


@triton.jit
def _halves(x: tl.tensor) -> tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit(do_not_specialize=["items", "depth", "span", "a_step", "b_step"], do_not_specialize_on_alignment=["a", "b"])
def dots(
    a: tl.tensor,
    b: tl.tensor,
    outs: tl.tuple,
    slots: tl.tensor,
    ends: tl.tensor,
    axes: tl.tuple,
    items: tl.tensor,
    a_step: tl.tensor,
    b_step: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,
    multiply: tl.constexpr,
    add: tl.constexpr,
    fold: tl.constexpr,
    last: tl.constexpr,
    operand: tl.constexpr,
    block: tl.constexpr,
    levels: tl.constexpr,
) -> None:
    """An item is one part of one result, and `2**levels` lanes share its terms. Operands are read where they lie.

    With no `multiply`, this merges the parts from an earlier pass, whose states are in `a` and `b`.
    """
    lanes: tl.constexpr = 1 << levels
    item = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    left, right, part = _located(item, axes)
    first = part * span
    stop = tl.where(item < items, tl.minimum(first + span, depth), 0)
    k = first + tl.arange(0, lanes)[None, :]
    a, b = a + left + k * a_step, b + right + k * b_step
    state = folds.start(ends, tl.zeros((block, lanes), tl.int64), fold)
    for _ in range(((span - 1) // (lanes * _UNROLL) + 1).to(tl.int32)):
        for _ in tl.static_range(_UNROLL):
            x, y = tl.load(a, k < stop), tl.load(b, k < stop)
            if multiply is None:
                new = folds.merge(state, (x, y), slots, fold, add)
            else:
                new = folds.step(state, multiply((x.to(operand), y.to(operand)), slots), k, slots, fold, add)
            state = chosen(k < stop, new, state)
            k += lanes
            a += a_step.to(tl.int64) * lanes
            b += b_step.to(tl.int64) * lanes
    for _ in tl.static_range(levels):
        values, others = _halves(state[0]), _halves(state[len(state) - 1])
        state = folds.merge((values[0], others[0]), (values[1], others[1]), slots, fold, add)
    folds.write(outs, item, item < items, state, ends, fold, last)
