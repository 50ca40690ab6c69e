"""Users' operators, traced into plain data that any back end can print.

A function is called once, on symbols that record the NumPy calls made on them. Once the input types are
known, the record becomes a typed straight-line `Program`, following NumPy's rules of promotion. Constants
stay outside the program, so another value needs no new kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oddmul.arrays import is_tensor

UFUNCS = frozenset(
    {
        *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "negative", "positive"),
        *("absolute", "fabs", "sign", "square", "sqrt", "exp", "log", "log1p", "logaddexp"),
        *("floor", "ceil", "rint", "trunc", "minimum", "maximum", "fmin", "fmax", "isnan", "isinf", "isfinite"),
        *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
        *("logical_and", "logical_or", "logical_xor", "logical_not"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift", "bitwise_count"),
    }
)
_SUPPORTED = "arithmetic, comparisons, bit operations, np.where, np.clip and these: " + ", ".join(sorted(UFUNCS))
_LARGEST_POWER = 64


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """An operation and its operands. An "input" has a position as its detail, a "constant" a value, a "cast" a type."""

    def __init__(self, operation: str, *operands: Any, detail: Any = None) -> None:
        self.operation, self.operands, self.detail = operation, [_symbol(x) for x in operands], detail

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Symbol:
        if options.get("out", (None,))[0] is operands[0]:  # `a += b` only rebinds the name
            del options["out"]
        if method != "__call__" or options:
            raise TypeError(f"an operator works on single numbers; call np.{ufunc.__name__} plainly, without options")
        if ufunc is np.power:
            return _power(*operands)
        if ufunc.__name__ not in UFUNCS or getattr(np, ufunc.__name__) is not ufunc:
            raise TypeError(f"an operator cannot use {ufunc.__name__}; write it with {_SUPPORTED}")
        return Symbol(ufunc.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, operands: tuple, options: dict) -> Symbol:
        if function is np.where and len(operands) == 3:
            return Symbol("where", *operands)
        if function is np.clip:
            return self.clip(*operands[1:], **{name.removeprefix("a_"): x for name, x in options.items()})
        raise TypeError(f"an operator cannot use np.{function.__name__}; write it with {_SUPPORTED}")

    def clip(self, min: Any = None, max: Any = None) -> Symbol:
        raised = self if min is None else Symbol("maximum", self, min)
        return raised if max is None else Symbol("minimum", raised, max)

    def astype(self, dtype: Any) -> Symbol:
        return Symbol("cast", self, detail=np.dtype(dtype))

    def view(self, dtype: Any) -> Symbol:
        return Symbol("view", self, detail=np.dtype(dtype))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an operator cannot branch on its arguments: for `if`, write np.where; for min and max, np.minimum and "
            "np.maximum; for `and`, `or` and `not`, write &, | and ~"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            "an operator's arguments are not Python numbers: for math.exp and the like, write np.exp; "
            "for float(x) or int(x), write x.astype(dtype)"
        )

    __int__ = __index__ = __float__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("an operator's arguments cannot go into an array; for np.float32(x), write x.astype(dtype)")


def _symbol(x: Any) -> Symbol:
    if isinstance(x, Symbol):
        return x
    if type(x) not in (int, float):  # only Python's own numbers take the type of their neighbours
        number = np.asarray(x.numpy(force=True) if is_tensor(x) else x)
        if number.ndim or number.dtype.kind not in "biuf":
            raise TypeError(f"an operator uses or returns {x!r}; it may only hold single real numbers")
        x = number[()]
    return Symbol("constant", detail=x)


def _power(base: Any, exponent: Any) -> Symbol:
    power = None if isinstance(exponent, Symbol) else _symbol(exponent).detail
    if power == 0.5:
        return Symbol("sqrt", base)
    if power is None or not 1 <= abs(power) <= _LARGEST_POWER or power % 1:
        raise TypeError(
            f"an operator's exponent must be 0.5 or a whole number from 1 to {_LARGEST_POWER}, of either sign; "
            "otherwise write np.exp(y * np.log(x))"
        )
    result = base = base if type(power) is int else base * type(power)(1)  # the exponent's type counts too
    for bit in f"{int(abs(power)):b}"[1:]:
        result = np.square(result) * base if bit == "1" else np.square(result)
    return result if power > 0 else 1 / result


class Step(NamedTuple):
    operation: str  # a ufunc's name, "where", "cast", "view", "input" or "constant"
    operands: tuple[int, ...]  # earlier steps; for an input its position, and for a constant its slot
    dtype: np.dtype


Program = tuple[Step, ...]  # its result is that of the last step
Node = tuple[str, tuple[int, ...], Any]  # a symbol, with its operands as places in a list


class Routine(NamedTuple):
    """A program with any number of results."""

    steps: Program
    results: tuple[int, ...]  # places among the steps

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(self.steps[place].dtype for place in self.results)


class Traced:
    """What a function did when it was traced. It can be called on arrays, and pickles even if that was a lambda."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int] | None = None) -> None:
        """`outputs` are the nodes of the tuple that the function returned. Without them, it returned the last node."""
        self.nodes, self.several = tuple(nodes), outputs is not None
        self.outputs = (len(nodes) - 1,) if outputs is None else tuple(outputs)

    def __reduce__(self) -> tuple:
        return Traced, (self.nodes, self.outputs) if self.several else (self.nodes,)

    def __repr__(self) -> str:
        return "<traced operator>"

    def __call__(self, *inputs: Any) -> Any:
        values: list[Any] = []
        for operation, operands, detail in self.nodes:
            if operation in ("input", "constant"):
                values.append(inputs[detail] if operation == "input" else detail)
            elif operation == "cast":
                values.append(values[operands[0]].astype(detail))
            elif operation == "view":
                values.append(values[operands[0]].view(detail))
            else:
                values.append(getattr(np, operation)(*(values[i] for i in operands)))
        return tuple(values[i] for i in self.outputs) if self.several else values[-1]

    def typed(self, inputs: Sequence[np.dtype], constants: list[np.generic], dtype: Any = None) -> Program:
        """The program for these input types, giving `dtype` if one is named. It appends to `constants`."""
        return self.routine(inputs, constants, [dtype]).steps

    def routine(self, inputs: Sequence[np.dtype], constants: list[np.generic], dtypes: Sequence = ()) -> Routine:
        """As `typed`, for any number of results."""
        steps: list[Step] = []
        places: dict[int, int] = {}  # from nodes to steps; a constant gets a step, and a type, at each use

        def add(operation: str, operands: Sequence[int], kind: Any) -> int:
            if kind == np.float16:
                raise TypeError(f"np.{operation} would give float16 here; convert with .astype(np.float32) first")
            if np.dtype(kind).kind not in "biuf" or np.dtype(kind).itemsize > 8 or not np.dtype(kind).isnative:
                raise TypeError(f"an operator cannot hold {kind}; use booleans, integers, float32 or float64")
            steps.append(Step(operation, tuple(operands), np.dtype(kind)))
            return len(steps) - 1

        def kind_of(node: int) -> Any:
            number = self.nodes[node][2]
            return steps[places[node]].dtype if node in places else getattr(number, "dtype", type(number))

        def converted(node: int, kind: Any) -> int:
            if node in places:
                return places[node] if kind_of(node) == kind else add("cast", [places[node]], kind)
            number = self.nodes[node][2]
            try:
                constants.append(np.dtype(kind).type(number))
            except OverflowError:
                raise ValueError(f"an operator's constant {number} does not fit in {kind}; use a wider dtype") from None
            return add("constant", [len(constants) - 1], kind)

        for node, (operation, operands, detail) in enumerate(self.nodes):
            if operation == "input":
                places[node] = add("input", [detail], inputs[detail])
            elif operation == "cast":
                places[node] = converted(operands[0], detail)
            elif operation == "view":
                source = kind_of(operands[0])
                if source.itemsize != detail.itemsize or "b" in (source.kind, detail.kind):
                    raise TypeError(f"an operator views {source} as {detail}; view a number as one of the same size")
                places[node] = add("view", [places[operands[0]]], detail)
            elif operation != "constant":
                *wanted, kind = _resolve(operation, list(map(kind_of, operands)))
                places[node] = add(operation, list(map(converted, operands, wanted)), kind)
        results = [
            converted(node, np.dtype(kind_of(node) if dtype is None else dtype))
            for node, dtype in zip_longest(self.outputs, dtypes)
        ]
        return Routine(tuple(steps), tuple(results))


def trace(function: Callable[..., Any], inputs: int, name: str, tuples: bool = False) -> Traced:
    """Call `function` on symbols. It must return one number, or else a tuple of them if `tuples` allows."""
    if not callable(function):
        raise TypeError(f"{name} is {function!r}; pass a function of {inputs} numbers, such as np.add")
    try:
        returned = function(*(Symbol("input", detail=i) for i in range(inputs)))
        several = tuples and isinstance(returned, tuple | list) and len(returned) > 0
        outputs = [_symbol(x) for x in (returned if several else [returned])]
    except (TypeError, AttributeError) as error:
        raise TypeError(f"{name} could not be traced: {error}") from error
    places: dict[int, int] = {}
    nodes: list[Node] = []
    pending = outputs[::-1]
    while pending:  # list each symbol once, after its operands
        waiting = [x for x in pending[-1].operands if id(x) not in places]
        pending += reversed(waiting)
        if not waiting and id(x := pending.pop()) not in places:
            places[id(x)] = len(nodes)
            nodes.append((x.operation, tuple(places[id(operand)] for operand in x.operands), x.detail))
    return Traced(nodes, [places[id(x)] for x in outputs] if several else None)


def _resolve(operation: str, kinds: list[Any]) -> tuple[np.dtype, ...]:
    """The types that NumPy would give an operation's operands and result."""
    if operation == "where":
        common = np.result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in kinds[1:]))
        return np.dtype(bool), common, common, common
    try:
        return getattr(np, operation).resolve_dtypes((*kinds, None))
    except TypeError:
        names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise TypeError(f"an operator applies np.{operation} to {names}, which NumPy does not define") from None


def slots(constants: Sequence[np.generic]) -> np.ndarray:
    """Constants as kernels take them: each at the start of eight bytes."""
    return np.frombuffer(b"".join(x.tobytes().ljust(8, b"\0") for x in constants) or bytes(8), np.uint64)
