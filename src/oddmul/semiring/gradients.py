"""The semiring product for tensors that require gradients. Importing this imports torch."""

from collections.abc import Callable
from typing import Any

import torch

from oddmul.algebra import Algebra, sole_operation
from oddmul.expression import Traced
from oddmul.semiring.definition import Semiring

_RENAMED = {"equal": "eq", "invert": "bitwise_not", "rint": "round", "fabs": "abs"}


def _in_torch(function: Traced, *inputs: torch.Tensor) -> torch.Tensor:
    values: list[Any] = []
    for operation, operands, detail in function.nodes:
        if operation in ("input", "constant"):
            value = inputs[detail] if operation == "input" else torch.tensor(detail, dtype=inputs[0].dtype)
        elif operation == "cast":
            value = values[operands[0]].to(getattr(torch, detail.name))
        elif operation == "where":
            value = torch.where(values[operands[0]] != 0, *(values[i] for i in operands[1:]))
        else:
            value = getattr(torch, _RENAMED.get(operation, operation))(*(values[i] for i in operands))
        values.append(value)
    return values[-1]


class _Product(torch.autograd.Function):
    """Gives `values`, computed already, the gradients that `rule(a, b, values, incoming)` finds."""

    @staticmethod
    def forward(context: Any, a: torch.Tensor, b: torch.Tensor, values: list, rule: Callable) -> torch.Tensor:
        context.rule = rule
        context.save_for_backward(a, b, values[0])
        return values[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, incoming: torch.Tensor) -> tuple:
        a, b, values = context.saved_tensors
        for_a, for_b = context.rule(a, b, values, incoming)
        return for_a.sum_to_size(a.shape), for_b.sum_to_size(b.shape), None, None


def _through_winners(over: Semiring, winners: torch.Tensor) -> Callable:
    def rule(a: torch.Tensor, b: torch.Tensor, values: torch.Tensor, incoming: torch.Tensor) -> tuple:
        with torch.enable_grad():
            a, b = (x.detach().expand(*values.shape[:-2], -1, -1).requires_grad_() for x in (a, b))
            terms = _in_torch(over._multiply, a.gather(-1, winners), b.gather(-2, winners))
            incoming = incoming.where(values.isfinite() | (values != over.zero), 0)  # no term reached an infinite zero
            return torch.autograd.grad(terms, (a, b), incoming.to(terms.dtype), materialize_grads=True)

    return rule


def _through_softmax(product: Callable) -> Callable:
    """A term's share is e^(a + b - value). Summing those shares, for each sign of the gradient, is a LOG product."""

    def rule(a: torch.Tensor, b: torch.Tensor, values: torch.Tensor, incoming: torch.Tensor) -> tuple:
        for_a = for_b = values.new_zeros(())
        for sign in 1, -1:
            weights = ((sign * incoming).clamp(min=0).log() - values).where(values != -torch.inf, -torch.inf)
            if (weights != -torch.inf).any() or sign > 0:
                for_a = for_a + sign * (a + product(weights, b.mT)).exp()
                for_b = for_b + sign * (b + product(a.mT, weights)).exp()
        return for_a, for_b

    return rule


def matmul(a: Any, b: Any, over: Semiring, algebra: Algebra, compute: Callable) -> tuple[torch.Tensor, Any]:
    """The product and, if adding picks a term, which one. `compute(a, b, winners)` finds those without gradients."""
    a, b = (torch.as_tensor(x).to(getattr(torch, algebra.operand.name)) for x in (a, b))
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    is_log = (sole_operation(algebra.add), sole_operation(algebra.multiply)) == ("logaddexp", "add")
    if not (algebra.selection or is_log):
        raise ValueError("an operand requires gradients, which only LOG and sums by minimum or maximum give; detach it")
    values, *winners = compute(left, right, not is_log)
    if not left.shape[-1]:
        rule: Callable = lambda a, b, *_: (torch.zeros_like(a), torch.zeros_like(b))  # noqa: E731
    else:
        rule = _through_softmax(lambda x, y: compute(x, y, False)[0]) if is_log else _through_winners(over, winners[0])
    results = [_Product.apply(left, right, [values], rule), *winners]
    results = [x if a.ndim > 1 else x.squeeze(-2) for x in results]
    values, *winners = (x if b.ndim > 1 else x.squeeze(-1) for x in results)
    return values, winners[0].where(values != over.zero, -1) if winners else None
