"""The semiring product for tensors that require gradients. Importing this imports torch.

The rules are written in torch's own operations, so they run on any device and have derivatives of their own.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from oddmul.algebra import Algebra
from oddmul.arrays import on_gpu

_RENAMED = {
    "equal": "eq",
    "invert": "bitwise_not",
    "rint": "round",
    "fabs": "abs",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
}
_FLOOR = -345  # smaller exponents are dropped, so that no product of two powers is subnormal in float64
_TRUSTED = math.exp(_FLOOR + 60)  # a sum of such products that is far above all that was dropped
_TERMS_ON_CPU, _TERMS_ON_GPU = 1 << 18, 1 << 24  # formed at once


def _terms(algebra: Algebra, slots: np.ndarray, *inputs: torch.Tensor) -> torch.Tensor:
    values: list[Any] = []
    for operation, operands, dtype in algebra.multiply:
        kind = getattr(torch, dtype.name)
        if operation == "input":
            value = inputs[operands[0]]
        elif operation == "constant":
            value = inputs[0].new_full((), slots[operands[0] :].view(dtype)[0].item(), dtype=kind)
        elif operation == "cast":
            value = values[operands[0]].to(kind)
        else:
            value = getattr(torch, _RENAMED.get(operation, operation))(*(values[i] for i in operands))
        values.append(value)
    return values[-1]


def _by_batches(rule: Callable, a: torch.Tensor, b: torch.Tensor, *results: torch.Tensor) -> list[torch.Tensor]:
    """Apply `rule` to batches of equal length, so that no gradient is found once for each use of a shared matrix.

    Axes that only `a` has join its rows, and those that only `b` has join its columns.
    """
    rank = results[0].ndim - 2
    left, right = (x[(None,) * (rank + 2 - x.ndim)] for x in (a, b))
    both = [i for i in range(rank) if left.shape[i] == right.shape[i]]
    rows = [i for i in range(rank) if i not in both and right.shape[i] == 1]
    groups = both, [*rows, rank], [i for i in range(rank) if i not in both + rows] + [rank + 1]
    order = [i for group in groups for i in group]

    def folded(x: torch.Tensor) -> torch.Tensor:
        return x.permute(order).reshape([math.prod(x.shape[i] for i in group) for group in groups])

    found = zip(rule(*map(folded, (left, right, *results))), (left, right), (a, b))
    return [
        gradient.reshape([padded.shape[i] for i in order]).movedim(tuple(range(rank + 2)), order).reshape(x.shape)
        for gradient, padded, x in found
    ]


class _Product(torch.autograd.Function):
    """Gives `values`, computed already, the gradients that `rule(a, b, incoming, *kept)` finds.

    It does not keep the values, which the user may change in place.
    """

    @staticmethod
    def forward(context: Any, a: torch.Tensor, b: torch.Tensor, found: list, rule: Callable) -> torch.Tensor:
        context.rule = rule
        context.save_for_backward(a, b, *found[1:])
        return found[0]

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple:
        a, b, *kept = context.saved_tensors
        if not (a.numel() and b.numel()):
            return torch.zeros_like(a), torch.zeros_like(b), None, None
        return *_by_batches(context.rule, a, b, incoming, *kept), None, None


def _winning(a: torch.Tensor, b: torch.Tensor, winners: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands of each winning term, taken by whichever way has a repeatable derivative on this device."""
    if not on_gpu(a):
        return a.gather(2, winners), b.gather(1, winners)
    members, rows, columns = (torch.arange(size, device=a.device) for size in winners.shape)
    return a[members[:, None, None], rows[:, None], winners], b[members[:, None, None], winners, columns]


def _through_winners(algebra: Algebra, slots: np.ndarray) -> Callable:
    def rule(a: torch.Tensor, b: torch.Tensor, incoming: torch.Tensor, live: torch.Tensor, winners: Any) -> tuple:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            a, b = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (a, b))
            terms = _terms(algebra, slots, *_winning(a, b, winners))
        if not terms.requires_grad:  # a step function
            return torch.zeros_like(a), torch.zeros_like(b)
        return torch.autograd.grad(terms, (a, b), incoming.where(live, 0), create_graph=again, materialize_grads=True)

    return rule


def _powers(x: torch.Tensor, axis: int) -> torch.Tensor:
    exponents = x - x.detach().amax(axis, keepdim=True)
    return exponents.where(exponents >= _FLOOR, -math.inf).exp()


def _through_softmax(a: torch.Tensor, b: torch.Tensor, incoming: torch.Tensor, live: torch.Tensor) -> tuple:
    """A result's terms share its gradient by their softmax, which ordinary products give for nearly all results.

    The result itself is of no use here: near a mask such as -1e9, its rounding error would become an exponent.
    """
    dtype, (a, b, incoming) = a.dtype, (x.double() for x in (a, b, incoming))
    left, right = _powers(a, 2), _powers(b, 1)
    sums = left @ right
    near = live & (sums >= _TRUSTED)
    weights = incoming.where(near, 0) / sums.where(near, 1)
    for_a, for_b = left * (weights @ right.mT), right * (left.mT @ weights)
    far = live & ~near
    if not torch.is_grad_enabled():
        far &= incoming != 0
    if far.any():
        _term_by_term(a, b, incoming.where(far, 0), far, for_a, for_b)
    return for_a.to(dtype), for_b.to(dtype)


def _term_by_term(a: Any, b: Any, incoming: Any, wanted: Any, for_a: Any, for_b: Any) -> None:
    """Add the gradients of the `wanted` results, a block at a time."""
    room, cuts = (_TERMS_ON_GPU if on_gpu(a) else _TERMS_ON_CPU) // a.shape[2], []
    for size in reversed(wanted.shape):
        step = max(1, min(size, room))
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        room //= step
    for columns, rows, members in itertools.product(*cuts):
        if (here := wanted[members, rows, None, columns]).any():
            terms = a[members, rows, :, None] + b[members, None, :, columns]
            shares = terms.where(here, 0).softmax(2) * incoming[members, rows, None, columns]
            for_a[members, rows] += shares.sum(3)
            for_b[members, :, columns] += shares.sum(1)


def matmul(a: Any, b: Any, algebra: Algebra, slots: np.ndarray, compute: Callable, witness: bool) -> list:
    """The product and, if wanted, its witnesses. `compute(a, b, slots, witness)` finds those without gradients."""
    if not (algebra.selection or algebra.is_log):
        raise ValueError("an operand requires gradients, which only LOG and sums by minimum or maximum give; detach it")
    if any(step.operation in ("view", "bitwise_count") for step in algebra.multiply):
        raise ValueError("an operand requires gradients, but over.multiply works on the bits of numbers; detach it")
    a, b = (x.to(getattr(torch, algebra.operand.name)) for x in (a, b))
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    zero, constants = slots.view(algebra.result)[0].item(), slots.copy()
    if algebra.selection and left.shape[-1]:
        constants.view(algebra.result)[0] = np.nan  # no result equals this zero, so each names its winner
    values, *winners = compute(left.detach(), right.detach(), constants, not algebra.is_log)
    live = (values != zero) | values.isfinite()  # no term reached an infinite zero
    rule = _through_softmax if algebra.is_log else _through_winners(algebra, slots)
    witnesses = [winners[0].where(values != zero, -1)] if witness else []
    results = _Product.apply(left, right, [values, live, *winners], rule), *witnesses
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return [x.squeeze(vectors) if vectors else x for x in results]
