"""Print traced operators as Triton functions. Only names from the tables here, and numbers, enter the source."""

import hashlib
import linecache
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from oddmul.expression import Program, Routine, Step
from oddmul.gpu import elementary

_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "square": "{0} * {0}",
    "negative": "0 - {0}",
    "absolute": "tl.abs({0})",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    **dict.fromkeys(("positive", "floor", "ceil", "trunc"), "{0}"),
    **dict.fromkeys(("minimum", "fmin"), "tl.minimum({0}, {1})"),
    **dict.fromkeys(("maximum", "fmax"), "tl.maximum({0}, {1})"),
    **dict.fromkeys(("isnan", "isinf"), "{0} != {0}"),
    "isfinite": "{0} == {0}",
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) ^ ({1} != 0)",
    "logical_not": "{0} == 0",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "left_shift": "elementary.shift({0}, {1}, True)",
    "right_shift": "elementary.shift({0}, {1}, False)",
    "bitwise_count": "elementary.popcount(tl.abs({0}.to(tl.int64)).to(tl.uint64))",
    **{name: f"elementary.{name}({{0}}, {{1}})" for name in ("divide", "floor_divide", "remainder", "logaddexp")},
    "where": "tl.where({0}, {1}, {2})",
}
_BY_KIND = {
    "f": {
        "negative": "{0} * -1",  # 0 - x would lose the sign of a zero
        "fabs": "tl.abs({0})",
        **{name: f"tl.{name}({{0}})" for name in ("exp", "log", "floor", "ceil")},
        **{name: f"elementary.{name}({{0}})" for name in ("log1p", "rint")},
        "sqrt": "tl.sqrt_rn({0}) if {0}.dtype == tl.float32 else tl.sqrt({0})",
        "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
        "minimum": "elementary.minimum({0}, {1})",
        "maximum": "elementary.maximum({0}, {1})",
        "fmin": "tl.where(({0} != {0}) | ({1} < {0}), {1}, {0})",
        "fmax": "tl.where(({0} != {0}) | ({1} > {0}), {1}, {0})",
        "isinf": "tl.abs({0}) == float('inf')",
        "isfinite": "tl.abs({0}) < float('inf')",
    },
    "i": {},
    "u": {"sign": "{0} != 0", "invert": "0 - {0} - 1", "bitwise_count": "elementary.popcount({0}.to(tl.uint64))"},
    "b": {
        **dict.fromkeys(("add", "maximum", "fmax"), "{0} | {1}"),
        **dict.fromkeys(("multiply", "minimum", "fmin"), "{0} & {1}"),
        **{name: f"{{0}}.to(tl.int8) {sign} {{1}}.to(tl.int8)" for name, sign in _COMPARISONS.items()},
        "absolute": "{0}",
        "invert": "{0} == 0",
    },
}
_SATURATING = {
    "add": "tl.where(({0} == {infinity}) | ({1} == {infinity}), {infinity}, elementary.saturating_add({0}, {1}))",
    "subtract": "tl.where({0} == {infinity}, {infinity}, elementary.saturating_subtract({0}, {1}))",
    "multiply": "elementary.saturating_multiply({0}, {1})",
    "square": "elementary.saturating_multiply({0}, {0})",
    "negative": "elementary.saturating_subtract({0} * 0, {0})",
    "absolute": "tl.maximum({0}, elementary.saturating_subtract({0} * 0, {0}))",
}


def triton_type(dtype: np.dtype) -> Any:
    return tl.int1 if dtype.kind == "b" else getattr(tl, dtype.name)


def _named(dtype: np.dtype) -> str:
    return f"tl.{triton_type(dtype).codegen_name()}"


def _printed(step: Step, steps: Program, infinity: int) -> str:
    operation, operands, dtype = step
    if operation == "input":
        return f"inputs[{operands[0]}]"
    if operation == "constant":
        bits = f"tl.load(slots + {operands[0]}).to(tl.int{8 * dtype.itemsize})"
        return f"{bits} != 0" if dtype.kind == "b" else f"{bits}.to({_named(dtype)}, bitcast=True)"
    names, types = [f"v{place}" for place in operands], [steps[place].dtype for place in operands]
    if operation == "cast":
        return f"{names[0]} != 0" if dtype.kind == "b" else names[0]
    if operation == "view":
        return f"{names[0]}.to({_named(dtype)}, bitcast=True)"
    if operation in _COMPARISONS and types[0] != types[1]:
        # NumPy compares int64 with uint64 exactly. Against a negative number, any unsigned one acts as 0 does.
        signed = [name if kind == np.int64 else "0" for name, kind in zip(names, types)]
        plain, unsigned = (_ANY[operation].format(*x) for x in (signed, [f"{name}.to(tl.uint64)" for name in names]))
        return f"tl.where(({signed[0]} | {signed[1]}) < 0, {plain}, {unsigned})"
    saturates = dtype.kind == "i" and 8 * dtype.itemsize - 1 == max(infinity, ~infinity).bit_length()
    forms = {**_ANY, **_BY_KIND[types[-1].kind], **(_SATURATING if saturates else {})}
    return forms[operation].format(*names, infinity=infinity)


@cache
def function(routine: Routine | Program, infinity: int = 0) -> Any:
    """A Triton function of `(inputs, slots)`, to be passed to a kernel as a constant.

    `inputs` is a tuple, and `slots` points at the constants. A routine gives a tuple and a program one value, each
    as large as the inputs on which it depends. With an `infinity`, signed arithmetic saturates, as in `Algebra`.
    """
    steps = routine.steps if isinstance(routine, Routine) else routine
    lines = [f"v{i} = ({_printed(step, steps, infinity)}).to({_named(step.dtype)})" for i, step in enumerate(steps)]
    results = "".join(f"v{i}, " for i in routine.results) if isinstance(routine, Routine) else f"v{len(steps) - 1}"
    return define("".join(f"    {line}\n" for line in [*lines, f"return ({results})"]))


def define(body: str) -> Any:
    name = f"operator_{hashlib.sha256(body.encode()).hexdigest()[:20]}"  # Triton tells callees apart by name
    source, path = f"def {name}(inputs, slots):\n{body}", f"<oddmul {name}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # where Triton will look
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "elementary": elementary}
    exec(compile(source, path, "exec"), scope)
    result = triton.jit(scope[name])
    result.body = body
    return result


def slots_on(slots: np.ndarray, device: torch.device) -> torch.Tensor:
    """An operator's constants, copied to the device once."""
    return _copied(slots.tobytes(), device)


@lru_cache(maxsize=1024)
def _copied(slots: bytes, device: torch.device) -> torch.Tensor:
    return torch.tensor(np.frombuffer(slots, np.int64).tolist(), dtype=torch.int64, device=device)
