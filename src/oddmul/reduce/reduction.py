"""Trace a user's reduction, check its laws, and work out its types."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from oddmul import arrays, expression
from oddmul.expression import Traced
from oddmul.monoid import COUNT, POSITION, Monoid, monoid, widened
from oddmul.reduce.reducer import Reducer
from oddmul.reduce.stages import Stages

_PICKING = {"minimum", "maximum", "fmin", "fmax", "where"}
_COMPARING = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isnan"}


class Reduction(Reducer):
    """A reduction of your own. Call it as `reduction(*arrays, axis=None, keepdims=False, out=None, progress=False)`.

    The functions are called once, here, on symbols, so write them with NumPy's operations and without `if`.
    Values that they capture are fixed now.

    Args:
        init: The state of no values, which `combine` must ignore: a number, or a tuple of them. A NumPy scalar
            widens its part to its own type. In a part that only picks integers, an infinity is the end of their range.
        read: Makes a state from one element of each array. If it has a parameter called `position`, that is the
            element's int64 index along the reduced axes. By default the elements are the state.
        combine: Joins two states. It must be associative and commutative.
        write: Makes the result, or a tuple of results, from a state and the int64 count of values.
            By default the state is the result.
    """

    _shortcut: "Reduction | None" = None  # see `Monoid.shortcut`

    @arrays.untraced
    def __init__(
        self,
        init: Any,
        read: Callable[..., Any] | None = None,
        combine: Callable[..., Any] | None = None,
        write: Callable[..., Any] | None = None,
    ) -> None:
        several = isinstance(init, tuple | list)
        self._init = tuple(init) if several else (init,)
        if not self._init or not all(isinstance(x, numbers.Real | np.bool_) for x in self._init):
            raise TypeError(f"init is {init!r}; pass a real number, or a flat tuple of them")
        parts = len(self._init)
        for name, function in ("read", read or len), ("combine", combine), ("write", write or len):
            if not callable(function):
                raise TypeError(f"{name} is {function!r}; pass a function")

        def state(symbols: Sequence[Any]) -> Any:
            return tuple(symbols) if several else symbols[0]

        def traced(function: Callable[..., Any], inputs: int, name: str) -> Traced:
            try:
                result = expression.trace(function, inputs, name, tuples=True)
            except (IndexError, ValueError) as error:
                raise TypeError(f"{name} could not be traced on a state of {parts} parts: {error}") from error
            if name != "write" and len(result.outputs) != parts:
                raise TypeError(f"{name} returns {len(result.outputs)} values; return {parts}, as many as init has")
            return result

        self.arity, reading = (parts, lambda *x: x[:-1]) if read is None else _with_position(read)
        joining: Any = combine
        self._read = traced(reading, self.arity + 1, "read")
        self._combine = traced(lambda *x: joining(state(x[:parts]), state(x[parts:])), 2 * parts, "combine")
        self._write = traced(lambda *x: write(state(x[:-1]), x[-1]) if write else state(x[:-1]), parts + 1, "write")
        self._stages: dict[tuple[np.dtype, ...], Stages] = {}
        self._check_laws()

    def __getstate__(self) -> dict:
        return {**self.__dict__, "_stages": {}}

    def __repr__(self) -> str:
        return f"<Reduction of {self.arity} {'array' if self.arity == 1 else 'arrays'}, from {self._init}>"

    @arrays.untraced
    def __call__(
        self, *inputs: Any, axis: Any = None, keepdims: bool = False, out: Any = None, progress: bool = False
    ) -> Any:
        call, given = self._prepared(inputs, axis, keepdims, (), out)
        return call(given, out, any(map(arrays.is_tensor, inputs)), progress)

    def _typed(self, dtypes: tuple[np.dtype, ...], length: int | None, *options: Any) -> Stages:
        if dtypes not in self._stages:
            typed, constants = self._monoid(list(map(widened, dtypes)))
            self._stages[dtypes] = Stages(
                typed, expression.slots(constants), dtypes, typed.write.dtypes, self._write.several
            )
        return self._stages[dtypes]

    def _monoid(self, dtypes: Sequence[np.dtype]) -> tuple[Monoid, list[np.generic]]:
        """Each part of the state gets the narrowest type that holds what `init`, `read` and `combine` put in it."""
        inputs = (*dtypes, POSITION)
        state = tuple(
            dtype if self._is_end_of_range(part) else widened(np.result_type(dtype, self._init[part]))
            for part, dtype in enumerate(self._read.routine(inputs, []).dtypes)
        )
        while (wider := tuple(map(np.result_type, state, self._combine.routine(2 * state, []).dtypes))) != state:
            state = wider
        constants: list[np.generic] = []
        start = expression.trace(lambda: tuple(map(_as_number, state, self._init)), 0, "init", tuples=True)
        read = self._read.routine(inputs, constants, state)
        routines = start.routine((), constants, state), read, self._combine.routine(2 * state, constants, state)
        uses_position = any(step[:2] == ("input", (self.arity,)) for step in read.steps)
        write, shortcut = self._write.routine((*state, COUNT), constants), []
        if quick := self._shortcut:
            shortcut = [
                quick._read.routine(inputs, constants, state),
                quick._combine.routine(2 * state, constants, state),
            ]
        return monoid(*routines, write, uses_position, tuple(shortcut)), constants

    def _is_end_of_range(self, part: int) -> bool:
        """Whether this part starts from an infinity that `combine` only compares and picks, as an integer could be."""
        holders = set[int]()
        for node, (operation, operands, detail) in enumerate(self._combine.nodes):
            if holders.intersection(operands) and operation not in _PICKING | _COMPARING:
                return False
            starts = operation == "input" and detail % len(self._init) == part
            if starts or (operation in _PICKING and holders.intersection(operands)):
                holders.add(node)
        return type(self._init[part]) is float and math.isinf(self._init[part])

    def _check_laws(self) -> None:
        """Kernels join states in any grouping, and start each group from `init`, so try that on a few numbers."""
        samples, laws = np.array([1, 2, 5, 3]), []
        for values in samples / 8, samples.astype(float), samples:  # an operator may suit only some numbers
            with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
                laws.append(self._laws(values))
        if laws and not any(regroups for regroups, _ in laws):
            raise ValueError("combine must be associative and commutative; move any work on a single value into read")
        if laws and not any(map(all, laws)):
            raise ValueError(f"init is {self._init}, which changes what it is joined to; pass what combine ignores")

    def _laws(self, values: np.ndarray) -> tuple[bool, bool]:
        dtypes = self._monoid([values.dtype] * self.arity)[0].state

        def state(parts: Any) -> list[np.ndarray]:
            parts = parts if isinstance(parts, tuple) else (parts,)
            return [np.broadcast_to(part, values.shape).astype(dtype) for part, dtype in zip(parts, dtypes)]

        def join(*states: list[np.ndarray]) -> list[np.ndarray]:
            return state(self._combine(*states[0], *states[1]))

        def alike(*states: list[np.ndarray]) -> bool:
            results = [self._write(*each, np.full(values.shape, 3)) for each in states]
            first, *rest = (each if self._write.several else [each] for each in results)
            return all(np.allclose(x, y, 1e-4, equal_nan=True) for other in rest for x, y in zip(first, other))

        x, y, z = (
            state(self._read(*(np.roll(values, i + j) for j in range(self.arity)), np.full(values.shape, i)))
            for i in range(3)
        )
        empty = state(tuple(map(_as_number, dtypes, self._init)))
        started = join(empty, x)
        regroups = alike(join(x, y), join(y, x)) and alike(join(join(x, y), z), join(x, join(y, z)))
        return regroups, alike(started, join(x, empty), join(join(empty, empty), x), join(started, empty))


def _with_position(read: Callable[..., Any]) -> tuple[int, Callable[..., Any]]:
    """How many arrays `read` takes, and a function of their elements and then the position."""
    if isinstance(read, np.ufunc):
        return read.nin, lambda *x: read(*x[:-1])
    try:
        parameters = list(inspect.signature(read).parameters.values())
    except ValueError:
        parameters = []
    wanted = [p for p in parameters if p.name == "position" or (p.default is p.empty and p.kind != p.VAR_KEYWORD)]
    elements = [p for p in wanted if p.name != "position"]
    if not elements or any(p.kind in (p.VAR_POSITIONAL, p.KEYWORD_ONLY) for p in elements):
        raise TypeError(f"read is {read!r}; give it one plain parameter for each array, as in `lambda x, w: x * w`")

    def reading(*symbols: Any) -> Any:
        named = {**{p.name: x for p, x in zip(elements, symbols)}, "position": symbols[-1]}
        unnamed = [named[p.name] for p in wanted if p.kind == p.POSITIONAL_ONLY]
        return read(*unnamed, **{p.name: named[p.name] for p in wanted if p.kind != p.POSITIONAL_ONLY})

    return len(elements), reading


def _as_number(dtype: np.dtype, number: Any) -> Any:
    if dtype.kind == "f" or not math.isinf(number):
        return number
    low, high = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if number > 0 else low
