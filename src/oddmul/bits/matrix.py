"""`BitMatrix`, and stacking."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from oddmul import arrays, cpu, extras
from oddmul.bits import backends, indexing, reading
from oddmul.packed import Packed

_PICKLE_FORMAT = 1


class BitMatrix:
    """A matrix or vector of bits, packed eight to a byte.

    `values` holds booleans, or 0 and 1: an array, a tensor or a SciPy sparse array. Any other value is refused.
    """

    __module__ = "oddmul"  # pickles name the public path
    __slots__ = ("_ndim", "_packed", "_shape", "_stray", "_tensor")
    __array_ufunc__ = None  # NumPy must not compute with bits in its own algebra

    def __init__(self, values: Any) -> None:
        source = values.copy() if isinstance(values, BitMatrix) else as_bits(values, "values")
        self._hold(source._packed, source._ndim, source._tensor)

    def _hold(self, packed: Packed, ndim: int, tensor: bool) -> BitMatrix:
        self._packed, self._ndim, self._tensor, self._shape = packed, ndim, tensor, packed.shape[2 - ndim :]
        self._stray = False  # whether it is a slice that had to be copied, so that writing to it would be lost
        return self

    @property
    def _packing(self) -> Any:
        return backends.packing(self._packed.words)

    @staticmethod
    def from_signs(x: Any) -> BitMatrix:
        """Bit 1, read as +1, where `x >= 0` (which includes -0.0), and bit 0 elsewhere. NaN is refused."""
        return x.copy() if isinstance(x, BitMatrix) else _read(x, "x", "signs")

    @staticmethod
    @arrays.untraced
    def from_packed(data: Any, *, bitorder: str, nbits: int | None = None, offset: int | None = None) -> BitMatrix:
        """Borrow rows of packed bytes or words, without copying or scanning them.

        Args:
            data: An integer array, tensor or memory map, or `bytes` for one vector.
            bitorder: "big" if the first element is the high bit of its byte or word, "little" if it is the low bit.
            nbits: The number of columns, if the rows end in padding. The padding may hold anything.
            offset: Required for int8: 128 if the data is packed bytes minus 128, or 0 if it is the bytes themselves.
        """
        return wrap(*reading.read_packed(data, bitorder, nbits, offset), arrays.is_tensor(data))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return self._ndim

    @property
    def nbytes(self) -> int:
        return self._packed.words.nbytes

    @property
    def device(self) -> Any:
        """The `torch.device` of the GPU that holds it, or "cpu"."""
        return self._packed.device or "cpu"

    @property
    def T(self) -> BitMatrix:
        """The transpose, as a view."""
        result = wrap(self._packed.T if self._ndim == 2 else self._packed, self._ndim, self._tensor)
        result._stray = self._stray
        return result

    @arrays.untraced
    def count(self) -> int:
        """The number of ones."""
        return self._packing.count_ones(self._packed)

    @arrays.untraced
    def copy(self) -> BitMatrix:
        """A copy in memory of its own, packed by rows."""
        return wrap(self._rows(), self._ndim, self._tensor)

    def _rows(self, big: bool = False) -> Packed:
        return backends.copy(Packed.empty(*self._packed.shape, self._packed.device)._replace(big=big), self._packed)

    @arrays.untraced
    def to_dense(self) -> Any:
        """Zeros and ones as uint8: a tensor if this matrix came from one, or else an array."""
        with cpu.running(tensors=self._tensor):
            return self._outward(self._packing.unpack(self._packed).reshape(self.shape))

    def _outward(self, memory: Any) -> Any:
        return arrays.to_tensor(memory) if self._tensor else memory

    @arrays.untraced
    def to_packed(self, *, bitorder: str) -> Any:
        """A new uint8 array, or tensor, of the rows, as `np.packbits` would give with this `bitorder`."""
        words = self._rows(reading.is_big(bitorder)).words
        return self._outward(words if self._ndim == 2 else words[0])

    @arrays.untraced
    def to(self, device: Any) -> BitMatrix:
        """This matrix on a GPU or the CPU. Its results are then tensors, unless it was on the CPU and this is "cpu"."""
        packed = self._packed
        if isinstance(device, str) and device == "cpu":
            return (
                wrap(packed._replace(words=arrays.to_host(packed.words)), self._ndim, True) if packed.device else self
            )
        extras.require("torch")
        torch = importlib.import_module("torch")
        if not arrays.is_gpu(device := torch.device(device)):
            arrays.require_cpu(device, "device")
            return wrap(self.to("cpu")._packed, self._ndim, True)
        packed = packed if packed.device else _plain_lines(packed)
        return wrap(packed._replace(words=torch.as_tensor(packed.words, device=device)), self._ndim, True)

    @arrays.untraced
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a BitMatrix is packed, so it cannot become an array without a copy")
        require_host(self, "this BitMatrix")
        return self._packing.unpack(self._packed).reshape(self.shape).astype(dtype or np.uint8, copy=False)

    def __array_function__(self, function: Any, types: Any, operands: tuple, options: dict) -> Any:
        if function in (np.dot, np.vdot, np.inner, np.tensordot, np.einsum) or function.__module__ == "numpy.linalg":
            self.__matmul__(None)
        return function(*map(_unpacked, operands), **{name: _unpacked(x) for name, x in options.items()})

    def __len__(self) -> int:
        if not self._ndim:
            raise TypeError("a single bit has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_dense().tolist()) if self._ndim == 1 else (self[i] for i in range(len(self)))

    @arrays.untraced
    def __getitem__(self, key: Any) -> Any:
        """As in NumPy. A single element is an `int`, and a slice of rows borrows this matrix's memory."""
        chosen = indexing.select(self._packed, self._ndim, key)
        if isinstance(chosen, int):
            return chosen
        result = wrap(*chosen, self._tensor)
        result._stray = self._stray or not (0 in result.shape or arrays.overlap(chosen[0].words, self._packed.words))
        return result

    @arrays.untraced
    def _combine(self, operation: str, *others: Any) -> BitMatrix:
        operands = [self, *(as_bits(other, "the other operand") for other in others)]
        if operands[-1].shape != self.shape:
            raise ValueError(f"the operands have shapes {self.shape} and {operands[-1].shape}; they must be equal")
        tensor = any(x._tensor for x in operands)
        if tensor:
            gpu_of(left=self, right=operands[-1])
        result = self._packing.combine(operation, self._packed.empty_like(), *(x._packed for x in operands))
        return wrap(result, self._ndim, tensor)

    def __and__(self, other: Any) -> BitMatrix:
        return self._combine("and", other)

    def __or__(self, other: Any) -> BitMatrix:
        return self._combine("or", other)

    def __xor__(self, other: Any) -> BitMatrix:
        return self._combine("xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> BitMatrix:
        return self._combine("not")

    def __eq__(self, other: object) -> bool:
        """Whether the shapes and all the bits are equal. For each bit, use `~(a ^ b)`."""
        if not (isinstance(other, BitMatrix) or hasattr(other, "shape") or isinstance(other, list | tuple | int)):
            return NotImplemented
        other = as_bits(other, "the other operand")
        if self._ndim and not other._ndim:
            raise TypeError("== compares whole matrices; for `m == 1` write m, and for `m == 0` write ~m")
        return self.shape == other.shape and not (self ^ other).count()

    def __int__(self) -> int:
        if self._ndim:
            raise TypeError(f"a BitMatrix of shape {self.shape} is not a single bit; index it first")
        return self.count()

    def __bool__(self) -> NoReturn:
        raise TypeError("a BitMatrix is neither true nor false; test m.count(), or int(m) for a single bit")

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError(
            "bits can be multiplied in three algebras; choose om.boolean.matmul (OR of ANDs), "
            "om.gf2.matmul (XOR of ANDs) or om.binary.matmul (sums of ±1)"
        )

    __rmatmul__ = __matmul__

    def __repr__(self) -> str:
        if self._packed.device:
            return f"BitMatrix(shape={self.shape}, device='{self.device}')"
        if not 0 < np.prod(self.shape) <= 400:
            return f"BitMatrix(shape={self.shape})"
        return f"BitMatrix({np.array2string(np.asarray(self), separator=', ', prefix='BitMatrix(')})"

    def __getstate__(self) -> tuple:
        plain = _plain_lines(self._packed)
        return _PICKLE_FORMAT, plain.words, plain.bits, plain.transposed, self._ndim, self._tensor

    def __setstate__(self, state: tuple) -> None:
        if state[0] != _PICKLE_FORMAT:
            raise ValueError(f"this BitMatrix was pickled in format {state[0]}; a newer oddmul is needed to read it")
        _, words, bits, transposed, ndim, tensor = state
        if tensor := tensor and importlib.util.find_spec("torch") is not None:  # without torch, results are arrays
            importlib.import_module("torch")
        self._hold(reading.read_packed(words, "little", bits, None)[0]._replace(transposed=transposed), ndim, tensor)


def _plain_lines(bits: Packed) -> Packed:
    return backends.copy(bits.empty_like(), bits)


def gpu_of(**operands: Any) -> Any:
    """As `arrays.gpu_of`, for matrices too."""
    return arrays.gpu_of(**{name: x._packed.words if isinstance(x, BitMatrix) else x for name, x in operands.items()})


def require_host(matrix: BitMatrix, name: str) -> None:
    if matrix._packed.device:
        arrays.require_cpu(matrix.device, name)


def _unpacked(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_unpacked, x))
    return np.asarray(x) if isinstance(x, BitMatrix) else x


def wrap(packed: Packed, ndim: int, tensor: bool) -> BitMatrix:
    return object.__new__(BitMatrix)._hold(packed, ndim, tensor)


@arrays.untraced
def _read(values: Any, name: str, rule: str) -> BitMatrix:
    tensor = arrays.is_tensor(values)
    with cpu.running(tensors=tensor):
        return wrap(*reading.read_values(values, name, rule), tensor)


def as_bits(x: Any, name: str, rule: str = "bits") -> BitMatrix:
    """A `BitMatrix` as it is, and anything else as one value an element."""
    return x if isinstance(x, BitMatrix) else _read(x, name, rule)


@arrays.untraced
def _stack(matrices: Iterable[Any], sideways: bool) -> BitMatrix:
    parts = [as_bits(x, f"matrices[{i}]") for i, x in enumerate(matrices)]
    if not parts:
        raise ValueError("matrices is empty; pass at least one")
    device = gpu_of(**{f"matrices[{i}]": part for i, part in enumerate(parts)})
    blocks = [part._packed.T if sideways else part._packed for part in parts]
    for part, block in zip(parts, blocks):
        if block.shape[1] != blocks[0].shape[1] or (sideways and (part.ndim == 2) != (parts[0].ndim == 2)):
            raise ValueError(
                f"matrices have shapes {parts[0].shape} and {part.shape}; "
                f"they must agree in their {'rows' if sideways else 'columns'}"
            )
    edges = [0, *itertools.accumulate(block.shape[0] for block in blocks)]
    shape = edges[-1], blocks[0].shape[1]
    lengthwise = blocks[0].transposed and not any(edge % 8 for edge in edges[:-1])  # whole bytes need no turning
    result = Packed.empty(*shape[::-1], device).T if lengthwise else Packed.empty(*shape, device)
    for block, start, stop in zip(blocks, edges, edges[1:]):
        backends.copy(result.rows(start, stop), block)
    ndim = max(1, parts[0].ndim) if sideways else 2
    return wrap(result.T if sideways else result, ndim, any(part._tensor for part in parts))


def vstack(matrices: Iterable[Any]) -> BitMatrix:
    """Join matrices, or vectors taken as rows, one below another."""
    return _stack(matrices, sideways=False)


def hstack(matrices: Iterable[Any]) -> BitMatrix:
    """Join matrices side by side, or vectors end to end."""
    return _stack(matrices, sideways=True)
