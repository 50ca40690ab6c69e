"""Print a traced `Program` as vector code, with NumPy's meaning for each operation."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from oddmul.cpu import elementary
from oddmul.cpu.staging import BOOL, BYTE, INDEX, WORD, Pointer, Value, call, constant, greatest, lanewise, least, where
from oddmul.cpu.vector import popcount, unsigned
from oddmul.expression import Program, Routine

Operations = Mapping[str, Callable[..., Value]]


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: call(f"llvm.{name}", x) if x.dtype.kind == "f" else x


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """Rounded down. For integers, dividing by 0 gives 0 and nothing traps."""
    if x.dtype.kind == "f":
        rest = x % y
        quotient = call("llvm.rint", (x - rest) / y)
    else:
        awkward = (y == 0) | (y == -1) if x.dtype.kind == "i" else y == 0
        quotient = where(awkward, x * y, x // where(awkward, 1, y))
        rest = where(awkward, 0, x - quotient * y)
    low = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, rest = where(low, quotient - 1, quotient), where(low, rest + y, rest)
    return where(y == 0, x / y, quotient) if x.dtype.kind == "f" else quotient, rest


def _shift(x: Value, by: Value, left: bool) -> Value:
    bits = 8 * x.dtype.itemsize
    amount = least(by.view(unsigned(by.dtype)), bits - 1).view(x.dtype)
    if not left and x.dtype.kind == "i":
        return x >> amount
    return where(amount == by, x << amount if left else x >> amount, 0)


def _is_infinite(x: Value) -> Value:
    return elementary.magnitude(x) == math.inf if x.dtype.kind == "f" else x != x


def _compare(holds: Callable[..., Value], x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return holds(x, y)
    # NumPy compares int64 with uint64 exactly. Against a negative number, any unsigned one acts as 0 does.
    signed = [v if v.dtype.kind == "i" else constant(0, INDEX, v.lanes) for v in (x, y)]
    return where((signed[0] | signed[1]) < 0, holds(*signed), holds(x.view(WORD), y.view(WORD)))


def _logical(combine: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: combine(x.astype(BOOL), y.astype(BOOL))


NUMPY: Operations = {
    "add": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": elementary.magnitude,
    "fabs": elementary.magnitude,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "square": lambda x: x * x,
    "sqrt": partial(call, "llvm.sqrt"),
    "exp": elementary.exp,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "logaddexp": elementary.logaddexp,
    **{name: _rounding(name) for name in ("floor", "ceil", "rint", "trunc")},
    "minimum": elementary.minimum,
    "maximum": elementary.maximum,
    "fmin": lambda x, y: where(x != x, y, least(y, x)),
    "fmax": lambda x, y: where(x != x, y, greatest(y, x)),
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": lambda x: (x == x) & ~_is_infinite(x),
    "less": partial(_compare, operator.lt),
    "less_equal": partial(_compare, operator.le),
    "greater": partial(_compare, operator.gt),
    "greater_equal": partial(_compare, operator.ge),
    "equal": partial(_compare, operator.eq),
    "not_equal": partial(_compare, operator.ne),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": lambda x: ~x.astype(BOOL),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": partial(_shift, left=True),
    "right_shift": partial(_shift, left=False),
    "bitwise_count": lambda x: popcount(elementary.magnitude(x)).astype(BYTE),
    "where": where,
}

WITHOUT_NAN: Operations = {**NUMPY, "minimum": elementary.quick_minimum, "maximum": elementary.quick_maximum}


def by_multiplying(operations: Operations, one: Value) -> Operations:
    """The same, but floats add and subtract by way of `one`, on the multiplying pipes. The results are equal."""

    def add(x: Value, y: Value) -> Value:
        return elementary.multiply_add(x, one, y) if x.dtype == one.dtype else operations["add"](x, y)

    def subtract(x: Value, y: Value) -> Value:
        return elementary.multiply_add(-y, one, x) if x.dtype == one.dtype else operations["subtract"](x, y)

    return {**operations, "add": add, "subtract": subtract}


def saturating(infinity: int) -> Operations:
    """Signed arithmetic that stops at the ends of its range, in which `infinity` stays put when added to."""

    def add(x: Value, y: Value) -> Value:
        return where((x == infinity) | (y == infinity), infinity, lanewise("llvm.sadd.sat", x, y))

    def subtract(x: Value, y: Value) -> Value:
        return where(x == infinity, infinity, lanewise("llvm.ssub.sat", x, y))

    def multiply(x: Value, y: Value) -> Value:
        return call("llvm.smul.fix.sat", x, y, constant(0, "int32"))

    def negative(x: Value) -> Value:
        return lanewise("llvm.ssub.sat", 0, x)

    def where_it_fits(name: str, operation: Callable[..., Value]) -> Callable[..., Value]:
        def apply(x: Value, *rest: Value) -> Value:
            fits = x.dtype.kind == "i" and 8 * x.dtype.itemsize - 1 == max(infinity, ~infinity).bit_length()
            return (operation if fits else NUMPY[name])(x, *rest)

        return apply

    changed: Operations = {
        "add": add,
        "subtract": subtract,
        "multiply": multiply,
        "negative": negative,
        "square": lambda x: multiply(x, x),
        "absolute": lambda x: greatest(x, negative(x)),
    }
    return {**NUMPY, **{name: where_it_fits(name, operation) for name, operation in changed.items()}}


class Evaluator:
    """Runs programs on values. It reads their constants once, where it is made."""

    def __init__(self, slots: Pointer, *programs: Program) -> None:
        self._constants = {
            step.operands[0]: (slots + step.operands[0]).view(BYTE if step.dtype == BOOL else step.dtype).load()
            for program in programs
            for step in program
            if step.operation == "constant"
        }

    def __call__(self, program: Program, inputs: Sequence[Value], operations: Operations = NUMPY) -> Value:
        return self._steps(program, inputs, operations)[-1]

    def results(self, routine: Routine, inputs: Sequence[Value]) -> list[Value]:
        values = self._steps(routine.steps, inputs, NUMPY)
        return [values[place] for place in routine.results]

    def _steps(self, program: Program, inputs: Sequence[Value], operations: Operations) -> list[Value]:
        lanes, values = inputs[0].lanes, list[Value]()
        for operation, operands, dtype in program:
            if operation == "input":
                value = inputs[operands[0]]
            elif operation == "constant":
                value = self._constants[operands[0]].astype(dtype).splat(lanes)
            elif operation == "cast":
                value = values[operands[0]].astype(dtype)
            elif operation == "view":
                value = values[operands[0]].view(dtype)
            else:
                value = operations[operation](*(values[i] for i in operands))
            values.append(value)
        return values
