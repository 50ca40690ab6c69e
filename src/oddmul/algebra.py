"""A semiring on one dtype, as the plain data that back ends compile."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from oddmul.expression import Program


def sole_operation(program: Program) -> str | None:
    """The name of the ufunc, if the program just applies one to its two inputs."""
    inputs = {step.operands for step in program[:2] if step.operation == "input"}
    return (
        program[2].operation if len(program) == 3 and len(inputs) == 2 and set(program[2].operands) == {0, 1} else None
    )


@dataclass(frozen=True, eq=False)
class Algebra:
    """Its constants travel apart from it, as slots: `zero` first, then those of the two programs.

    Make it with `algebra`, so that equal ones are identical and share their kernels.
    """

    operand: np.dtype
    result: np.dtype
    multiply: Program  # from two operands to a result
    add: Program
    infinity: int = 0  # the integer that stands for an infinite zero, at which arithmetic saturates; else 0

    @property
    def rounds(self) -> bool:
        """Whether a term may be inexact."""
        return self.result.kind == "f" and sole_operation(self.multiply) not in ("minimum", "maximum")

    @property
    def is_log(self) -> bool:
        return (sole_operation(self.add), sole_operation(self.multiply)) == ("logaddexp", "add")

    @property
    def extremes(self) -> np.ndarray:
        """The best value and the worst, if adding picks one."""
        limits = (
            (-np.inf, np.inf) if self.result.kind == "f" else (np.iinfo(self.result).min, np.iinfo(self.result).max)
        )
        return np.array(limits if self.selection == "minimum" else limits[::-1], self.result)

    @cached_property
    def selection(self) -> str | None:
        """The name of the addition, if it picks one of its terms: "minimum" or "maximum"."""
        operation = sole_operation(self.add)
        return operation if operation in ("minimum", "maximum") else None


algebra = cache(Algebra)
