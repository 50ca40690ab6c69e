"""What a semiring product keeps for each result, and how terms join it. Both kernels use these.

A state is a tuple. `SUM` keeps the sum so far. `LOWEST` and `HIGHEST` keep the best term and its position.
`LOG_SUM` keeps a scale m and a sum s, standing for m + log(s). `ends` points at the semiring's zero and then at a
term that changes nothing.
"""

import triton
import triton.language as tl

from oddmul.gpu.tuples import chosen

SUM, LOWEST, HIGHEST, LOG_SUM = map(tl.constexpr, range(4))


@triton.jit
def start(ends: tl.tensor, cells: tl.tensor, fold: tl.constexpr) -> tuple:
    """`cells` is zeros of the state's shape, in the type that positions take."""
    neutral = tl.broadcast_to(tl.load(ends + 1), cells.shape)
    if fold == SUM:
        return (neutral,)
    elif fold == LOG_SUM:
        return neutral, cells.to(neutral.dtype)
    else:
        return neutral, cells


@triton.jit
def _beats(new: tl.tensor, old: tl.tensor, fold: tl.constexpr) -> tl.tensor:
    """As in `np.argmin`, the first NaN beats everything."""
    return ((new >= old if fold == LOWEST else new <= old) == 0) & (old == old)


@triton.jit
def step(
    state: tl.tuple, term: tl.tensor, position: tl.tensor, slots: tl.tensor, fold: tl.constexpr, add: tl.constexpr
) -> tuple:
    """Terms come in the order of their positions."""
    term = tl.broadcast_to(term, state[0].shape)
    if fold == SUM:
        return merge(state, (term,), slots, fold, add)
    elif fold == LOG_SUM:
        return merge(state, (term, tl.full((), 1, term.dtype)), slots, fold, add)
    else:
        wins = _beats(term, state[0], fold)
        return tl.where(wins, term, state[0]), tl.where(wins, position, state[1])


@triton.jit
def merge(first: tl.tuple, second: tl.tuple, slots: tl.tensor, fold: tl.constexpr, add: tl.constexpr) -> tuple:
    if fold == SUM:
        return (add((first[0], second[0]), slots),)
    elif fold == LOG_SUM:
        gap = tl.where(first[0] == second[0], 0, second[0] - first[0])  # equal infinities have none; NaN reaches s
        small, large = tl.where(gap > 0, first[1], second[1]), tl.where(gap > 0, second[1], first[1])
        return tl.maximum(first[0], second[0]), tl.fma(small, tl.exp(-tl.abs(gap)), large)
    else:
        tied = (_beats(first[0], second[0], fold) == 0) & (second[1] < first[1])
        return chosen(_beats(second[0], first[0], fold) | tied, second, first)


@triton.jit
def write(
    outs: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
    state: tl.tuple,
    ends: tl.tensor,
    fold: tl.constexpr,
    last: tl.constexpr,
) -> None:
    """The results in the `last` pass, and before it the state."""
    if last and fold == LOG_SUM:
        tl.store(outs[0] + at, state[0] + tl.log(state[1]), mask)
    else:
        tl.store(outs[0] + at, state[0], mask)
        if fold != SUM:
            tl.store(outs[1] + at, tl.where(state[0] == tl.load(ends), -1, state[1]) if last else state[1], mask)
