"""Choose a kernel for a semiring product, and cut K into parts where the results alone would not fill the GPU."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from oddmul import arrays
from oddmul.algebra import Algebra, sole_operation
from oddmul.gpu import operators
from oddmul.gpu.launch import blocks, launch, processors
from oddmul.gpu.semiring import folds, kernels
from oddmul.gpu.tuples import hidden

Axis = tuple[int, int, int]  # a size, and the strides of both operands
_THREADS = kernels.DOWN.value * kernels.ACROSS.value
_WARPS = _THREADS // (64 if torch.version.hip else 32)
_TILED_FROM = 1 << 25  # terms; fewer are over before the operands could be packed
_WASTE = 6  # a term costs about this many times more in a dot product, which loads both its operands
_SHORTEST = 32  # terms of a part that one thread takes, so that merging the parts costs little
_MERGED = 256  # parts that one thread merges in less time than another pass takes to start
_LONGEST = 1 << 30  # kernels count within a part in 32 bits
_LONG = "divide", "floor_divide", "remainder", "sqrt", "exp", "log", "log1p", "logaddexp"
_WORK = {"input": 0, "constant": 0, **dict.fromkeys(_LONG, 8)}  # instructions, roughly


class _Recipe(NamedTuple):
    multiply: Any
    add: Any
    fold: int
    dtypes: tuple[torch.dtype, ...]  # of the state between passes
    height: int  # of a thread's results in a tile
    width: int


@lru_cache(maxsize=1024)
def _recipe(algebra: Algebra, witness: bool) -> _Recipe:
    result, size = arrays.torch_dtype(algebra.result), algebra.result.itemsize
    work = sum(_WORK.get(step.operation, 3 if algebra.infinity else 1) for step in algebra.multiply + algebra.add)
    dtypes: tuple[torch.dtype, ...]
    if witness:
        fold = folds.LOWEST if algebra.selection == "minimum" else folds.HIGHEST
        dtypes, size, work = (result, torch.int64), size + 4, work + 3
    elif sole_operation(algebra.add) == "logaddexp":
        fold, dtypes = folds.LOG_SUM, (result, result)
    else:
        fold, dtypes = folds.SUM, (result,)
    # The state takes at most 64 registers. Loads matter less beside long operators, which need registers themselves.
    height, width = (4, 4) if size > 8 or work > 6 else (4, 8) if size > 4 else (8, 8)
    multiply, add = (operators.function(program, algebra.infinity) for program in (algebra.multiply, algebra.add))
    return _Recipe(multiply, add, fold.value, dtypes, height, width)


def _batch(a: torch.Tensor, b: torch.Tensor) -> list[Axis]:
    """The fewest axes that walk through the matrices of both operands, fastest first."""
    result: list[Axis] = []
    for size, left, right in list(zip(a.shape, a.stride(), b.stride()))[-3::-1]:
        if result and (left, right) == (result[-1][0] * result[-1][1], result[-1][0] * result[-1][2]):
            result[-1] = size * result[-1][0], *result[-1][1:]
        elif size > 1:
            result.append((size, left, right))
    return result


def _hidden(axes: list[Axis]) -> tuple:
    return tuple(tuple(map(hidden, axis)) for axis in axes)


def _distinct(x: torch.Tensor) -> torch.Tensor:
    """Each matrix once, however often the batch repeats it."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride()[:-2])]


def _by_powers(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """LOG as an ordinary product of e^(a - row maximum) and e^(b - column maximum), or NaN where underflow matters."""
    a, b = (_distinct(x).to(out.dtype) for x in (a, b))
    rows, columns, limits = a.amax(-1, keepdim=True), b.amax(-2, keepdim=True), torch.finfo(out.dtype)
    with torch.autocast(out.device.type, enabled=False):
        sums = (a - rows).exp_() @ (b - columns).exp_()
    sums.masked_fill_(sums < a.shape[-1] * limits.tiny / limits.eps, torch.nan)
    torch.add(sums.log_().expand_as(out), rows + columns, out=out)


def _packed(x: torch.Tensor, dtype: np.dtype) -> torch.Tensor:
    """Dense rows of whole, aligned runs."""
    run, kind, distinct = 16 // dtype.itemsize, arrays.torch_dtype(dtype), _distinct(x)
    if x.dtype == kind and distinct.is_contiguous() and not x.shape[-1] % run and not x.data_ptr() % 16:
        return x
    packed = torch.empty((*distinct.shape[:-1], blocks(x.shape[-1], run) * run), dtype=kind, device=x.device)
    packed[..., : x.shape[-1]] = distinct
    return packed.expand(*x.shape[:-1], -1)


class _Product:
    def __init__(self, algebra: Algebra, slots: np.ndarray, outs: Sequence[torch.Tensor]) -> None:
        self.algebra, self.outs, self.recipe = algebra, tuple(outs), _recipe(algebra, len(outs) > 1)
        self.device, self.count = outs[0].device, outs[0].numel()
        zero = slots.view(algebra.result)[0]
        ends = np.array([zero, algebra.extremes[1] if algebra.selection else zero])
        self.slots = operators.slots_on(slots, self.device)
        self.ends = operators.slots_on(ends, self.device).view(outs[0].dtype)

    def _cut(self, depth: int, programs: float, resident: int, shortest: int) -> tuple[int, int, tuple]:
        """The length and number of K's parts, and where their states go."""
        wanted = max(1, int(resident * processors(self.device) / programs))
        span = min(depth, _LONGEST, blocks(depth, wanted * shortest) * shortest)
        parts = blocks(depth, span)
        if parts == 1:
            return span, parts, self.outs
        return (
            span,
            parts,
            tuple(torch.empty(parts * self.count, dtype=x, device=self.device) for x in self.recipe.dtypes),
        )

    def tiles_for(self, m: int, n: int) -> int:
        return blocks(m, kernels.DOWN.value * self.recipe.height) * blocks(n, kernels.ACROSS.value * self.recipe.width)

    def by_tiles(self, a: torch.Tensor, b: torch.Tensor, swapped: bool) -> None:
        recipe, (m, depth), n, dtype = self.recipe, a.shape[-2:], b.shape[-1], self.algebra.operand
        programs = self.count // (m * n) * self.tiles_for(m, n)
        span, parts, outs = self._cut(depth, programs, 3, _SHORTEST)
        if mending := self.algebra.is_log and parts == 1:
            _by_powers(a, b, outs[0].mT if swapped else outs[0])
        a, b, run = _packed(a.mT, dtype), _packed(b, dtype), 16 // dtype.itemsize
        batch = [(size, left // run, right // run) for size, left, right in _batch(a, b)] or [(1, 0, 0)]
        launch(
            kernels.tiles, programs * parts, a, b, outs, self.slots, self.ends, _hidden(batch), m, n,
            depth, span, multiply=recipe.multiply, add=recipe.add, fold=recipe.fold, last=parts == 1, swapped=swapped,
            mending=mending, height=recipe.height, width=recipe.width, num_warps=_WARPS,
        )  # fmt: skip
        self._merge(outs, parts)

    def by_dots(
        self, a: torch.Tensor, b: torch.Tensor, axes: list[Axis], along: Axis, dense: bool, multiply: Any
    ) -> None:
        """Neighbouring threads take neighbouring terms if those are `dense`, and otherwise neighbouring results."""
        depth, a_step, b_step = along
        levels = 5 if depth >= 32 and (dense or self.count < 32) else 0
        block, recipe = 2 * _THREADS >> levels, self.recipe
        span, parts, outs = self._cut(depth, self.count / block, 8, (_SHORTEST if multiply else _MERGED) << levels)
        launch(
            kernels.dots, blocks(parts * self.count, block), a, b, outs, self.slots, self.ends,
            _hidden(axes), parts * self.count, a_step, b_step, depth, span,
            multiply=multiply, add=recipe.add, fold=recipe.fold, last=parts == 1,
            operand=operators.triton_type(self.algebra.operand), block=block, levels=levels,
            num_warps=_WARPS,
        )  # fmt: skip
        self._merge(outs, parts)

    def _merge(self, states: tuple, parts: int) -> None:
        if parts > 1:
            self.by_dots(states[0], states[-1], [(self.count, 1, 1)], (parts, self.count, self.count), False, None)


def multiply(
    algebra: Algebra, slots: np.ndarray, a: torch.Tensor, b: torch.Tensor, outs: Sequence[torch.Tensor]
) -> None:
    """Write the product, and the witnesses if there are two `outs`, which are contiguous or else their transposes are.

    All have the same batch shape, and no size is 0.
    """
    product, (m, n), depth = _Product(algebra, slots, outs), outs[0].shape[-2:], a.shape[-1]
    swapped, recipe = not outs[0].is_contiguous(), product.recipe
    padded = product.tiles_for(*((n, m) if swapped else (m, n))) * _THREADS * recipe.height * recipe.width
    if product.count * depth >= _TILED_FROM and padded <= _WASTE * m * n:
        product.by_tiles(*((b.mT, a.mT) if swapped else (a, b)), swapped)
    else:
        sides = [(n, 0, b.stride(-1)), (m, a.stride(-2), 0)]
        dense = (a.stride(-1) if m >= n else b.stride(-2)) == 1
        axes = sides[:: -1 if swapped else 1] + _batch(a, b)
        product.by_dots(a, b, axes, (depth, a.stride(-1), b.stride(-2)), dense, recipe.multiply)
