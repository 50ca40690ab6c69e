"""`Semiring`, and the built-in ones."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from oddmul import arrays, expression
from oddmul.algebra import Algebra
from oddmul.algebra import algebra as make_algebra

_DTYPES = tuple(map(np.dtype, ("float32", "float64", "int32", "int64")))


class Semiring:
    """An algebra for `matmul`.

    The functions are called once, here, on symbols, so write them with NumPy's operations and without `if`.
    Values that they capture are fixed now.

    Args:
        add: Joins two terms. It must be associative and commutative.
        multiply: Makes a term from an element of `a` and one of `b`, in that order.
        zero: The sum of no terms, which `add` must ignore. For integers, an infinity stands for the end of
            their range, and arithmetic saturates there.
        one: The number that `multiply` ignores, if there is one.
    """

    __module__ = "oddmul.semiring"  # pickles name the public path

    def __init__(self, add: Callable[..., Any], multiply: Callable[..., Any], zero: Any, one: Any = None) -> None:
        for name, number in ("zero", zero), ("one", 0 if one is None else one):
            if not isinstance(number, numbers.Real | np.bool_):
                raise TypeError(f"{name} is {number!r}; pass a real number")
        self._add, self._multiply = expression.trace(add, 2, "add"), expression.trace(multiply, 2, "multiply")
        self._definition = (
            add if isinstance(add, np.ufunc) else self._add,
            multiply if isinstance(multiply, np.ufunc) else self._multiply,
            zero,
            one,
        )
        self._algebras: dict[tuple[np.dtype, np.dtype], tuple[Algebra, np.ndarray]] = {}
        self._check_laws()

    add = property(lambda self: self._definition[0])
    multiply = property(lambda self: self._definition[1])
    zero = property(lambda self: self._definition[2])
    one = property(lambda self: self._definition[3])

    def __reduce__(self) -> tuple:
        return Semiring, self._definition

    def __repr__(self) -> str:
        return "Semiring(add={!r}, multiply={!r}, zero={!r}, one={!r})".format(*self._definition)

    def _check_laws(self) -> None:
        """Kernels add terms in groups that each start from zero, so try those laws on a few numbers."""
        add, samples = self._add, np.array([1, 2, 5])
        try:
            add(samples / 8, samples / 8)
            # A sum may hold for only some numbers, such as chances or whole numbers.
            trials = [samples / 8, samples.astype(float)]
        except TypeError:
            trials = [samples]

        def holds(x: np.ndarray) -> tuple[bool, bool]:
            y, z = np.roll(x, 1), np.roll(x, 2)
            zero = np.full(3, self._number_in("zero", x.dtype))
            empty = add(zero, zero)
            identity = np.allclose(empty, zero, equal_nan=True) and np.isclose(add(zero, x), add(x, zero)).all()
            identity = identity and np.allclose(add(add(zero, x), y), add(x, y))
            return np.allclose(add(x, y), add(y, x)) and np.allclose(add(add(x, y), z), add(x, add(y, z))), identity

        with np.errstate(all="ignore"):
            laws = [holds(x) for x in trials]
        if not any(regroups for regroups, _ in laws):
            raise ValueError("add must be associative and commutative; move any work on a single term into multiply")
        if not any(map(all, laws)):
            raise ValueError(
                f"zero is {self.zero}, which changes what it is added to; pass the number that add ignores"
            )

    def _number_in(self, name: str, dtype: np.dtype) -> np.generic:
        """The semiring's "zero" or "one" as this type holds it."""
        number = getattr(self, name)
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return dtype.type(number)
        limits = np.iinfo(dtype)
        if math.isinf(number):
            return dtype.type(limits.max if number > 0 else limits.min)
        if not limits.min <= number <= limits.max or number % 1:
            raise ValueError(
                f"over.{name} is {number}, which {dtype} cannot hold; convert the operands, or use ±np.inf"
            )
        return dtype.type(number)

    def _for_dtypes(self, a: np.dtype, b: np.dtype) -> tuple[Algebra, np.ndarray]:
        """The algebra for operands of these types, and its constants."""
        if (a, b) in self._algebras:
            return self._algebras[a, b]
        operand = None if arrays.BFLOAT16 in (a, b) else np.result_type(a, b)
        if operand is None or operand not in _DTYPES:
            x, y = ("bfloat16" if dtype == arrays.BFLOAT16 else dtype for dtype in (a, b))
            raise TypeError(f"a has dtype {x} and b has dtype {y}; convert them to float32, float64, int32 or int64")
        result = np.result_type(operand, self._multiply.typed((operand, operand), [])[-1].dtype)
        result = np.result_type(result, self._add.typed((result, result), [])[-1].dtype)
        if self.add is np.logaddexp and self.multiply is np.add:
            operand = result
        constants = [self._number_in("zero", result)]
        multiply = self._multiply.typed((operand, operand), constants, result)
        add = self._add.typed((result, result), constants, result)
        infinity = int(constants[0]) if result.kind == "i" and math.isinf(self.zero) else 0
        self._algebras[a, b] = make_algebra(operand, result, multiply, add, infinity), expression.slots(constants)
        return self._algebras[a, b]


def require_semiring(over: object) -> None:
    if not isinstance(over, Semiring):
        raise TypeError(f"over is {over!r}; pass a Semiring, such as om.semiring.MIN_PLUS")


MIN_PLUS = Semiring(np.minimum, np.add, zero=np.inf, one=0)
MAX_PLUS = Semiring(np.maximum, np.add, zero=-np.inf, one=0)
MAX_MIN = Semiring(np.maximum, np.minimum, zero=-np.inf, one=np.inf)
MIN_MAX = Semiring(np.minimum, np.maximum, zero=np.inf, one=-np.inf)
MAX_TIMES = Semiring(np.maximum, np.multiply, zero=0, one=1)
LOG = Semiring(np.logaddexp, np.add, zero=-np.inf, one=0)
