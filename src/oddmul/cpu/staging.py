"""Values, pointers and loops that write LLVM IR when Python runs over them.

A kernel is a Python function that runs once, at compile time. Plain Python in it (`for`, `if`, lists)
unrolls and specialises; arithmetic on a `Value`, and `loop` and `when`, become machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from oddmul.cpu.target import Target

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"

BOOL, BYTE, INDEX, WORD = (np.dtype(name) for name in ("bool", "uint8", "int64", "uint64"))
LINE = 64  # bytes in a cache line
_POINTER, _I32 = ir.PointerType(), ir.IntType(32)


class Function:
    """The kernel being written: `int64 name(void *arguments, int64 task, void *scratch)`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.module = ir.Module("oddmul")
        self.module.triple = target.triple
        self.ir = ir.Function(self.module, _KERNEL, "kernel")
        self.ir.attributes.add("nounwind")
        self.slots = ir.IRBuilder(self.ir.append_basic_block())
        self.builder = ir.IRBuilder(self.ir.append_basic_block())
        self.scratch_bytes = 0
        self.arguments = Pointer(self.ir.args[0], INDEX)
        self.task = Value(self.ir.args[1], INDEX)
        self.workspace = Pointer(self.ir.args[2], BYTE)

    def write(self, body: Callable[[], Index | None]) -> str:
        """Run `body`, which may give a number to return, and hand back the IR."""
        token = _function.set(self)
        try:
            result = body()
            self.builder.ret(index(0 if result is None else result).ir)
        finally:
            _function.reset(token)
        self.slots.branch(self.ir.blocks[1])
        return str(self.module)


_KERNEL = ir.FunctionType(ir.IntType(64), [_POINTER, ir.IntType(64), _POINTER])
_function: ContextVar[Function] = ContextVar("function")
function = _function.get


def _builder() -> ir.IRBuilder:
    return function().builder


def target() -> Target:
    return function().target


def cancelled() -> Value:
    """Whether the caller has given up, which the first word of the arguments says. A long task asks now and then."""
    return function().arguments.load_shared() != 0


def _type(dtype: np.dtype, lanes: int | None = None) -> ir.Type:
    if dtype.kind == "f":
        scalar = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        scalar = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def _literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return f"0x{int(np.float64(dtype.type(number)).view(np.uint64)):016X}"
    return str(int(number))


def constant(numbers: Any, dtype: DTypeLike, lanes: int | None = None) -> Value:
    """One number, in every lane if `lanes` is given; or a vector of a sequence of numbers."""
    dtype = np.dtype(dtype)
    scalar = _type(dtype)
    if np.ndim(numbers):
        lanes, text = len(numbers), "<" + ", ".join(f"{scalar} {_literal(x, dtype)}" for x in numbers) + ">"
    else:
        text = _literal(numbers, dtype) if lanes is None else f"splat ({scalar} {_literal(numbers, dtype)})"
    value = ir.FormattedConstant(scalar, text)
    value.type = _type(dtype, lanes)  # given a vector type, the constructor would repeat the text in each lane
    return Value(value, dtype, lanes)


@cache
def _mask(lanes: tuple[int, ...]) -> ir.Constant:
    return ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))


def index(number: Index) -> Value:
    return number.astype(INDEX) if isinstance(number, Value) else constant(number, INDEX)


def _match(*operands: Operand) -> list[Value]:
    """Give Python numbers the type of the values beside them, and spread scalars over the lanes."""
    values = [x for x in operands if isinstance(x, Value)]
    dtype, lanes = values[0].dtype if values else INDEX, next((x.lanes for x in values if x.lanes), None)
    assert all(x.dtype == dtype and x.lanes in (None, lanes) for x in values), f"mismatched operands: {values}"
    return [x.splat(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands]


def _arithmetic(signed: str, unsigned: str = "", floating: str = "", reflected: bool = False) -> Any:
    def apply(self: Value, other: Operand) -> Value:
        x, y = _match(other, self) if reflected else _match(self, other)
        name = {"f": floating, "i": signed}.get(x.dtype.kind, unsigned or signed)
        return x.like(getattr(_builder(), name)(x.ir, y.ir))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: Value, other: Operand) -> Value:
        x, y = _match(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(x.dtype.kind, "icmp_unsigned")
        return Value(getattr(_builder(), name)(symbol, x.ir, y.ir), BOOL, x.lanes)

    return apply


_Binary: TypeAlias = Callable[["Value", Operand], "Value"]


class Value:
    """A scalar, or a vector of `lanes` scalars. Integer `//` and `%` round toward zero."""

    __slots__ = ("dtype", "ir", "lanes")

    def __init__(self, value: ir.Value, dtype: np.dtype, lanes: int | None = None) -> None:
        self.ir, self.dtype, self.lanes = value, dtype, lanes

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {self.lanes})"

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use `when` or `where`")

    def __len__(self) -> int:
        return self.lanes or 1

    __add__: _Binary = _arithmetic("add", floating="fadd")
    __radd__: _Binary = _arithmetic("add", floating="fadd", reflected=True)
    __sub__: _Binary = _arithmetic("sub", floating="fsub")
    __rsub__: _Binary = _arithmetic("sub", floating="fsub", reflected=True)
    __mul__: _Binary = _arithmetic("mul", floating="fmul")
    __rmul__: _Binary = _arithmetic("mul", floating="fmul", reflected=True)
    __truediv__: _Binary = _arithmetic("", floating="fdiv")
    __floordiv__: _Binary = _arithmetic("sdiv", "udiv")
    __mod__: _Binary = _arithmetic("srem", "urem", "frem")
    __and__: _Binary = _arithmetic("and_")
    __or__: _Binary = _arithmetic("or_")
    __xor__: _Binary = _arithmetic("xor")
    __lshift__: _Binary = _arithmetic("shl")
    __rshift__: _Binary = _arithmetic("ashr", "lshr")
    __lt__: _Binary = _comparison("<")
    __le__: _Binary = _comparison("<=")
    __gt__: _Binary = _comparison(">")
    __ge__: _Binary = _comparison(">=")
    __eq__: _Binary = _comparison("==")  # type: ignore[assignment]
    __ne__: _Binary = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.like(_builder().fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __getitem__(self, lane: Index) -> Value:
        return Value(_builder().extract_element(self.ir, index(lane).ir), self.dtype)

    def like(self, value: ir.Value) -> Value:
        return Value(value, self.dtype, self.lanes)

    def filled(self, number: Any) -> Value:
        return constant(number, self.dtype, self.lanes)

    def with_lane(self, lane: int, scalar: Value) -> Value:
        return self.like(_builder().insert_element(self.ir, scalar.ir, _I32(lane)))

    def splat(self, lanes: int | None) -> Value:
        if lanes == self.lanes:
            return self
        assert lanes is not None
        assert self.lanes is None
        return constant(0, self.dtype, 1).with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The given lanes of this vector, followed by `second`."""
        other = self if second is None else second
        return Value(_builder().shuffle_vector(self.ir, other.ir, _mask(tuple(lanes))), self.dtype, len(lanes))

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits as another type. A vector of booleans holds one bit a lane."""
        dtype = np.dtype(dtype)
        bits = [1 if t == BOOL else 8 * t.itemsize for t in (self.dtype, dtype)]
        lanes = None if self.lanes is None and bits[0] == bits[1] else len(self) * bits[0] // bits[1]
        return Value(_builder().bitcast(self.ir, _type(dtype, lanes)), dtype, lanes)

    def astype(self, dtype: DTypeLike) -> Value:
        old, new = self.dtype, np.dtype(dtype)
        if new == old:
            return self
        if new == BOOL:
            return self != 0
        if old.kind == "f" and new.kind != "f":  # a plain conversion would be undefined out of range
            return call(f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat", self, result=new)
        if new.kind == "f":
            resize = "fpext" if new.itemsize > old.itemsize else "fptrunc"
            name = {"f": resize, "i": "sitofp"}.get(old.kind, "uitofp")
        elif old != BOOL and new.itemsize <= old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return Value(getattr(_builder(), name)(self.ir, _type(new, self.lanes)), new, self.lanes)


def call(name: str, *operands: Value | Pointer, result: DTypeLike | None = None) -> Value:
    """An LLVM intrinsic, whose result has the lanes of the first value, and its type unless `result` is given.

    LLVM completes an overloaded name from the types, so each signature only needs a name of its own.
    """
    first = next(x for x in operands if isinstance(x, Value))
    dtype = first.dtype if result is None else np.dtype(result)
    return Value(_intrinsic(name, _type(dtype, first.lanes), [x.ir for x in operands]), dtype, first.lanes)


def perform(name: str, *operands: Value | Pointer) -> None:
    """An LLVM intrinsic with no result."""
    _intrinsic(name, ir.VoidType(), [x.ir for x in operands])


def pause() -> None:
    """For each round of a loop that waits on another thread."""
    if instruction := target().pause:
        perform(instruction[0], *(constant(x, "int32") for x in instruction[1:]))


def _intrinsic(name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    module, signature = function().module, ir.FunctionType(result, [x.type for x in arguments])
    if name in ("llvm.ctlz", "llvm.cttz"):  # LLVM 20 aborts if it has to complete these names
        name += f".v{result.count}{result.element}" if isinstance(result, ir.VectorType) else f".{result}"
    elif not name.startswith(("llvm.x86", "llvm.aarch64")):
        name += "._" + "".join(filter(str.isalnum, str(signature)))
    return _builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def lanewise(name: str, *operands: Operand) -> Value:
    """An intrinsic whose operands and result all have one type."""
    return call(name, *_match(*operands))


def pinned(x: Value) -> Value:
    """The same vector, which LLVM must have in a register at this point and cannot see through.

    It stops LLVM from regrouping a long sum in a way that needs more registers than there are.
    """
    letter = target().register_class(len(x) * x.dtype.itemsize)
    if letter is None:
        return x
    return x.like(_builder().asm(ir.FunctionType(x.ir.type, [x.ir.type]), "", f"={letter},0", [x.ir], True))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    x, y = _match(if_true, if_false)
    lanes = condition.lanes or x.lanes
    x, y = x.splat(lanes), y.splat(lanes)
    return x.like(_builder().select(condition.ir, x.ir, y.ir))


def least(x: Operand, y: Operand) -> Value:
    """The smaller, or `y` if either is NaN: one instruction on x86."""
    x, y = _match(x, y)
    return where(x < y, x, y)


def greatest(x: Operand, y: Operand) -> Value:
    x, y = _match(x, y)
    return where(x > y, x, y)


class Pointer:
    """An address and the type stored there. Offsets count elements; nothing needs to be aligned."""

    __slots__ = ("dtype", "ir")

    def __init__(self, value: ir.Value, dtype: np.dtype) -> None:
        self.ir, self.dtype = value, dtype

    @staticmethod
    def at(address: Value, dtype: DTypeLike) -> Pointer:
        return Pointer(_builder().inttoptr(address.ir, _POINTER), np.dtype(dtype))

    @property
    def address(self) -> Value:
        return Value(_builder().ptrtoint(self.ir, _type(INDEX)), INDEX)

    def view(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.ir, np.dtype(dtype))

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(_builder().gep(self.ir, [index(offset).ir], source_etype=_type(self.dtype)), self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Value) else constant(value, self.dtype))

    def load(self, lanes: int | None = None) -> Value:
        return Value(_builder().load(self.ir, align=1, typ=_type(self.dtype, lanes)), self.dtype, lanes)

    def store(self, value: Value) -> None:
        assert value.dtype == self.dtype, f"storing {value} through a pointer to {self.dtype}"
        _builder().store(value.ir, self.ir, align=1)

    def prefetch(self, write: bool = False) -> None:
        """Start fetching this line into the first or second level of cache. Any address is safe."""
        nearness = 3 if target().reads_one_stream else 2
        perform("llvm.prefetch", self, *(constant(x, "int32") for x in (int(write), nearness, 1)))

    def fetch_add(self, amount: Index) -> Value:
        """Add atomically, and give what was there before."""
        return Value(_builder().atomic_rmw("add", self.ir, index(amount).ir, "seq_cst"), INDEX)

    def raise_to(self, value: Value) -> None:
        """Keep the larger of this and what is there, atomically."""
        _builder().atomic_rmw("max", self.ir, value.ir, "monotonic")

    def exchange(self, value: Index) -> Value:
        """Store atomically, after all earlier stores, and give what was there before."""
        return Value(_builder().atomic_rmw("xchg", self.ir, index(value).ir, "acq_rel"), INDEX)

    def load_shared(self) -> Value:
        """What another thread last stored."""
        return Value(_builder().load_atomic(self.ir, "acquire", 8, typ=_type(INDEX)), INDEX)

    def store_shared(self, value: Value) -> None:
        """A thread that sees this also sees all earlier stores."""
        typed = _builder().inttoptr(self.address.ir, ir.PointerType(_type(INDEX)))
        _builder().store_atomic(value.ir, typed, "release", 8)

    def run(self, arguments: Pointer, task: Value, scratch: Pointer) -> Value:
        """Call the kernel at this address."""
        kernel = _builder().inttoptr(self.address.ir, ir.PointerType(_KERNEL))
        return Value(_builder().call(kernel, [arguments.ir, task.ir, scratch.ir]), INDEX)


def scratch(dtype: DTypeLike, count: int) -> Pointer:
    """Room for `count` elements in this thread's workspace, starting on a cache line. It holds rubbish at first."""
    kernel, dtype = function(), np.dtype(dtype)
    start = kernel.slots.gep(kernel.workspace.ir, [index(kernel.scratch_bytes).ir], source_etype=_type(BYTE))
    kernel.scratch_bytes += -(-count * dtype.itemsize // LINE) * LINE
    return Pointer(start, dtype)


def local(dtype: np.dtype, lanes: int | None = None) -> Pointer:
    """Room for one value on the stack."""
    slots = function().slots
    return Pointer(slots.bitcast(slots.alloca(_type(dtype, lanes)), _POINTER), dtype)


class Variable:
    """A value, or nested lists of values, that can change inside `loop` and `when`. It lives in registers."""

    def __init__(self, initial: Any) -> None:
        initial = index(initial) if isinstance(initial, int) else initial
        self._parts = None if isinstance(initial, Value) else [Variable(part) for part in initial]
        if isinstance(initial, Value):
            self._lanes, self._slot = initial.lanes, local(initial.dtype, initial.lanes)
            self._slot.store(initial)

    @property
    def value(self) -> Any:
        return self._slot.load(self._lanes) if self._parts is None else [part.value for part in self._parts]

    @value.setter
    def value(self, new: Any) -> None:
        if self._parts is None:
            self._slot[0] = new
        else:
            for part, value in zip(self._parts, new, strict=True):
                part.value = value


@contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with _builder().if_then(condition.ir, likely):
        yield


def branches(condition: Value, likely: bool | None = None) -> Iterator[bool]:
    """`for taken in branches(c)` writes its body twice: as True for where `c` holds, and as False."""
    with _builder().if_else(condition.ir, likely) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop."""
    builder = _builder()
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(end)


def loop(start: Index, stop: Index, step: Index = 1, until: Callable[[], Value] | None = None) -> Iterator[Value]:
    """`range` at run time, with a positive step. It ends early once `until()` holds."""
    counter = Variable(start)
    with repeat(lambda: counter.value < stop if until is None else (counter.value < stop) & ~until()):
        yield counter.value
        counter.value += step


def unrolled(start: Index, stop: Index, times: int) -> Iterator[Value]:
    """As `loop`, with the body written `times` times a round and once more for the rest."""
    whole = stop - (index(stop) - start) % times if times > 1 else start
    for first in loop(start, whole, times) if times > 1 else ():
        yield from (first + i for i in range(times))
    yield from loop(whole, stop)


def blocks(start: Index, stop: Index, size: Index) -> Iterator[tuple[Value, Value]]:
    """Position and length of each block of `size`; the last may be shorter."""
    for position in loop(start, stop, size):
        yield position, least(stop - position, size)


def chunks(
    start: Index, stop: Index, size: int, until: Callable[[], Value] | None = None
) -> Iterator[tuple[Value, Value | None]]:
    """As `blocks`, but the body is written twice: for whole chunks, where the length is None, and for the rest."""
    rest = (index(stop) - start) % size
    for position in loop(start, stop - rest, size, until):
        yield position, None
    with when(rest > 0):
        yield stop - rest, rest


def ceiling(number: Any, divisor: Any) -> Any:
    """Division rounded up, for Python's integers and for values."""
    return (number + (divisor - 1)) // divisor
