"""The kernel of every reduction on a GPU.

A program owns a tile of (members, rows, columns, run), and keeps a state in each lane of it. Members and columns are
kept; rows and the run are reduced. The tile walks down its chunk of the rows, a leaf at a time: a few steps that are
loaded together and joined as a tree. At the end, the lanes of each result are joined as a tree too. That order is
written in terms of the tile, so it does not depend on which thread the compiler gives a lane to.

Every operand has a stride for each axis, in this order: those of the tile, the other kept ones, the other reduced ones.
"""

# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)

import triton
import triton.language as tl

from oddmul.gpu.tuples import chosen, revealed


@triton.jit
def _scaled(numbers: tl.tuple, multiples: tl.constexpr, first: tl.constexpr) -> tl.tuple:
    """`multiples` is what the compiler may know of each: a factor that the host took out, or 0 if the number is 1."""
    result: tl.tuple = ()
    for i in tl.static_range(len(numbers)):
        if multiples[first + i] == 0:
            result += (tl.full((), 1, tl.int64),)
        else:
            result += (revealed(numbers[i]) * multiples[first + i],)
    return result


@triton.jit
def _unravelled(number: tl.tensor, counts: tl.tuple) -> tl.tuple:
    """The place of item `number` in a grid, fastest axis first."""
    place: tl.tuple = ()
    for i in tl.static_range(len(counts) - 1):
        count = revealed(counts[i]).to(number.dtype)
        place += ((number % count).to(tl.int64),)
        number //= count
    return place + (number.to(tl.int64),)


@triton.jit
def _offset(place: tl.tuple, strides: tl.tuple, first: tl.constexpr) -> tl.tensor:
    total = place[0] * strides[first]
    for i in tl.static_range(1, len(place)):
        total += place[i] * strides[first + i]
    return total


@triton.jit
def _spread(parts: tl.tuple, like: tl.tensor) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        result += (tl.broadcast(parts[i], like)[0],)
    return result


@triton.jit
def _beside(parts: tl.tuple, x: tl.tensor) -> tl.tuple:
    """The same values. A constant part, such as a count of 1, seems to depend on `x`, until LLVM sees through it.

    Triton would otherwise deal its lanes to other threads than those of `x`, and move them through shared memory.
    """
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        part = parts[i]
        if len(part.shape) == 0:
            part = tl.where(((x != 0).to(tl.int32) | 2) != 0, part, tl.zeros_like(part))
        result += (part,)
    return result


@triton.jit
def _tree(
    states: tl.tuple, first: tl.constexpr, count: tl.constexpr, combine: tl.constexpr, slots: tl.tensor
) -> tl.tuple:
    if count == 1:
        return states[first]
    else:
        half: tl.constexpr = (count + 1) // 2
        left = _tree(states, first, half, combine, slots)
        return combine(left + _tree(states, first + half, count - half, combine, slots), slots)


@triton.jit
def _loaded(at: tl.tuple, inside: tl.tuple, strides: tl.tuple, row: tl.tensor, left: tl.tensor) -> tl.tuple:
    """The elements of the step at `row`, and then their positions. Unless it is None, only `left` rows are there."""
    elements: tl.tuple = ()
    for i in tl.static_range(len(at) - 1):
        mask = inside[i] if left is None else inside[i] & (tl.arange(0, at[i].shape[1])[None, :, None, None] < left)
        x = tl.load(at[i] + row * strides[i][1], mask)
        if x.dtype.is_fp16() or x.dtype.is_bf16():
            x = x.to(tl.float32)
        elements += (x,)
    return elements + (at[len(at) - 1] + row * strides[len(at) - 1][1],)


@triton.jit
def _joined(
    before: tl.tuple,
    at: tl.tuple,
    strides: tl.tuple,
    inside: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    empty: tl.tuple,
    slots: tl.tensor,
    read: tl.constexpr,
    combine: tl.constexpr,
    height: tl.constexpr,
    steps: tl.constexpr,
    full: tl.constexpr,
) -> tl.tuple:
    """`before`, joined with a leaf of rows from `first` on. They end at `stop`, but fill `full` steps at least."""
    row = tl.arange(0, height)[None, :, None, None]
    left = tl.minimum(stop - first, steps * height).to(tl.int32)
    loaded: tl.tuple = ()
    for step in tl.static_range(steps):  # all the loads come first, so that they wait for memory together
        loaded += (_loaded(at, inside, strides, first + step * height, None if step < full else left - step * height),)
    states: tl.tuple = ()
    for step in tl.static_range(steps):
        state = _beside(read(loaded[step], slots), loaded[step][0])
        states += (state if step < full else chosen(row < left - step * height, state, empty),)
    return _spread(combine(before + _tree(states, 0, steps, combine, slots), slots), before[0])


@triton.jit
def _halves(x: tl.tensor, apart: tl.constexpr) -> tl.tuple:
    """The first and the second of each pair of lanes that lie `apart`.

    They come from sums of bits, which need no more than a shuffle. `tl.split` would move lanes between threads first.
    """
    x = tl.reshape(x, (x.numel // (2 * apart), 2, apart))
    if x.dtype.primitive_bitwidth == 64:
        bits = x.to(tl.int64, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=x.dtype.is_floating())
    first = tl.sum(tl.where(tl.arange(0, 2)[None, :, None] == 0, bits, 0), 1)
    second = tl.sum(bits, 1) - first
    return first.to(x.dtype, bitcast=x.dtype.is_floating()), second.to(x.dtype, bitcast=x.dtype.is_floating())


@triton.jit
def _across(
    state: tl.tuple, lanes: tl.constexpr, apart: tl.constexpr, combine: tl.constexpr, slots: tl.tensor
) -> tl.tuple:
    """Join each group of so many `lanes` that lie `apart`."""
    if lanes == 1:
        return state
    else:
        first: tl.tuple = ()
        second: tl.tuple = ()
        for i in tl.static_range(len(state)):
            x, y = _halves(state[i], apart)
            first += (x,)
            second += (y,)
        return _across(_spread(combine(first + second, slots), first[0]), lanes // 2, apart, combine, slots)


@triton.jit
def fold(
    inputs: tl.tuple,
    outputs: tl.tuple,
    slots: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    counts: tl.tuple,
    sweep_counts: tl.tuple,
    init: tl.constexpr,
    read: tl.constexpr,
    combine: tl.constexpr,
    write: tl.constexpr,
    size_multiples: tl.constexpr,
    stride_multiples: tl.constexpr,
    extents: tl.constexpr,
    depth: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    length: tl.constexpr,
    steps: tl.constexpr,
    full: tl.constexpr,
    one_leaf: tl.constexpr,
) -> None:
    """Reduce one chunk of one tile. `plan.Tile` describes the last six constants.

    `counts` has the tiles of columns, the chunks of rows and of sweeps, the tiles of members and other kept axes.
    A sweep is a place in `sweep_counts`, the other reduced axes. An output takes the two chunks in place of the rows
    and the run. `extents` has the tile's shape for each input and the position, with 1 wherever that is broadcast.
    """
    members, rows, columns, run, sweeps, chunk_leaves, chunk_sweeps, count = _scaled(sizes, size_multiples, 0)
    apart: tl.tuple = ()
    for i in tl.static_range(len(strides)):
        apart += (_scaled(strides[i], stride_multiples, i * len(strides[i])),)
    where = _unravelled(tl.program_id(0), counts)
    outer: tl.tuple = ()
    for i in tl.static_range(4, len(counts)):
        outer += (where[i],)

    corner: tl.tuple = ()
    inside: tl.tuple = ()
    for i in tl.static_range(len(inputs) + 1):
        member = where[3] * depth + tl.arange(0, extents[4 * i])[:, None, None, None]
        row = tl.arange(0, extents[4 * i + 1])[None, :, None, None]
        column = where[0] * width + tl.arange(0, extents[4 * i + 2])[None, None, :, None]
        along = tl.arange(0, extents[4 * i + 3])[None, None, None, :]
        inside += ((member < members) & (column < columns) & (along < run),)
        offset = _offset((member, row, column, along) + outer, apart[i], 0)
        if i < len(inputs):
            corner += (inputs[i] + offset,)
        else:
            corner += (offset,)

    leaf: tl.constexpr = steps * height
    first = where[1] * chunk_leaves * leaf
    stop = tl.minimum(first + chunk_leaves * leaf, rows)
    whole = stop // leaf * leaf
    empty = init((), slots)
    state = _spread(empty, tl.zeros((depth, height, width, length), tl.int1))
    for sweep in range(where[2] * chunk_sweeps, tl.minimum((where[2] + 1) * chunk_sweeps, sweeps)):
        at = corner
        if len(sweep_counts) > 0:
            place = _unravelled(tl.cast(sweep, tl.int64), sweep_counts)
            at = ()
            for i in tl.static_range(len(corner)):
                at += (corner[i] + _offset(place, apart[i], len(counts)),)
        if one_leaf:
            state = _joined(state, at, apart, inside, first, stop, empty, slots, read, combine, height, steps, full)
        else:
            for start in range(first, whole, leaf):
                state = _joined(
                    state, at, apart, inside, start, stop, empty, slots, read, combine, height, steps, steps
                )
            for start in range(whole, stop, leaf // 2):  # masks take registers, so the rest goes in half leaves
                state = _joined(
                    state, at, apart, inside, start, stop, empty, slots, read, combine, height, steps // 2, 0
                )

    if length > 1:
        state = _across(
            chosen(tl.arange(0, length)[None, None, None, :] < run, state, empty), length, 1, combine, slots
        )
    state = _across(state, height, width, combine, slots)
    results = _spread(write(state + (count,), slots), state[0])
    member = where[3] * depth + tl.arange(0, depth)[:, None]
    column = where[0] * width + tl.arange(0, width)[None, :]
    for i in tl.static_range(len(outputs)):
        result = tl.reshape(results[i], (depth, width))
        if outputs[i].dtype.element_ty.is_fp16() or outputs[i].dtype.element_ty.is_bf16():
            result = result.to(tl.float32)
        offset = _offset((member, where[1], column, where[2]) + outer, apart[len(inputs) + 1 + i], 0)
        tl.store(outputs[i] + offset, result, (member < members) & (column < columns))
