"""NumPy arrays and torch tensors, on their way in and out. Neither torch nor SciPy is imported here."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from oddmul import spill

P = ParamSpec("P")
R = TypeVar("R")
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # NumPy has no such type; this stands in for torch's
ON_GPU = "is_cuda"  # a tensor's flag, for AMD's too. It is far quicker than asking for its device.


def is_tensor(x: object) -> bool:
    return "torch" in sys.modules and type(x) is not np.ndarray and isinstance(x, sys.modules["torch"].Tensor)


def is_sparse(x: object) -> bool:
    """Whether `x` is one of SciPy's sparse arrays."""
    return type(x) is not np.ndarray and "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def has_tangent(x: Any) -> bool:
    return is_tensor(x) and sys.modules["torch"].autograd.forward_ad.unpack_dual(x).tangent is not None


def wants_gradients(x: Any) -> bool:
    if not is_tensor(x):
        return False
    if has_tangent(x):
        raise ValueError("an operand carries a forward-mode tangent, which oddmul would drop; use backward mode")
    return x.requires_grad and sys.modules["torch"].is_grad_enabled()


def on_gpu(x: Any) -> bool:
    return is_tensor(x) and getattr(x, ON_GPU)


def is_gpu(device: Any) -> bool:
    return f"is_{device.type}" == ON_GPU


def gpu_of(**operands: Any) -> Any:
    """The GPU that holds all of these but those that are None, or None if it holds none of them."""
    if "torch" not in sys.modules or not any(map(on_gpu, operands.values())):
        return None
    places = {name: x.device if on_gpu(x) else None for name, x in operands.items() if x is not None}
    if len(set(places.values())) > 1:
        found = " and ".join(f"{name} is on {device or 'the host'}" for name, device in places.items())
        raise ValueError(f"{found}; bring them together with .to(device), or torch.as_tensor(x, device=device)")
    return next(iter(places.values()))


def require_cpu(device: Any, name: str) -> None:
    if device.type != "cpu" or is_gpu(device):
        raise ValueError(f'{name} is on {device}, for which this has no kernel; move it with .to("cpu")')


def dtype_of(x: Any, name: str) -> np.dtype:
    """Of an array; or what `to_numpy` would give a tensor, after the same checks but for the device."""
    if isinstance(x, np.ndarray):
        return x.dtype
    if x.layout != sys.modules["torch"].strided:
        raise TypeError(f"{name} is a sparse tensor; pass a dense one, or a scipy.sparse array where bits are wanted")
    if (dtype := _numpy_dtypes().get(x.dtype)) is None:
        raise TypeError(f"{name} has dtype {x.dtype}; pass booleans, integers or floats of up to 64 bits")
    return dtype


@cache
def _numpy_dtypes() -> dict[Any, np.dtype]:
    codes = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
    return {torch_dtype(dtype): dtype for dtype in (*map(np.dtype, codes), BFLOAT16)}


@cache  # a dtype is slow to give its name
def torch_dtype(dtype: np.dtype) -> Any:
    return getattr(sys.modules["torch"], "bfloat16" if dtype == BFLOAT16 else dtype.name)


def to_numpy(x: Any, name: str) -> np.ndarray:
    """`x` as an array of real numbers, sharing its memory where it has some."""
    if type(x) is not np.ndarray:
        if is_tensor(x):
            return _from_tensor(x, name)
        x = _from_other(x, name)
    if (x.dtype.kind not in "biuf" or x.itemsize > 8) and x.dtype != BFLOAT16:
        raise TypeError(f"{name} has dtype {x.dtype}; pass booleans, integers or floats of up to 64 bits")
    return x


def to_memory(x: Any, name: str) -> Any:
    """As `to_numpy`, but a tensor on a GPU stays there, as a kernel will find it in memory."""
    if type(x) is np.ndarray or not is_tensor(x):
        return to_numpy(x, name)
    if not getattr(x, ON_GPU):
        return _from_tensor(x, name)
    dtype_of(x, name)
    return x.detach().resolve_neg()


def _from_tensor(x: Any, name: str) -> np.ndarray:
    if not x.is_cpu or getattr(x, ON_GPU):
        require_cpu(x.device, name)
    if dtype_of(x, name) is BFLOAT16:
        return x.detach().resolve_neg().view(sys.modules["torch"].int16).numpy().view(BFLOAT16)
    return x.numpy(force=True)


def _from_other(x: Any, name: str) -> np.ndarray:
    if is_sparse(x):
        raise TypeError(f"{name} is sparse, and its absent entries could mean several things; pass a dense array")
    if "numpy.ma" in sys.modules and np.ma.is_masked(x):
        raise ValueError(f"{name} has masked entries; give them a value with .filled(value)")
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def to_host(words: Any) -> np.ndarray:
    """A tensor of integers on any device, as an array of unsigned ones."""
    return words.numpy(force=True).view(f"u{words.itemsize}")


def to_tensor(memory: Any) -> Any:
    """The inverse of `to_memory`."""
    if not isinstance(memory, np.ndarray):
        return memory
    torch = sys.modules["torch"]
    if memory.dtype == BFLOAT16:
        return torch.from_numpy(memory.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(memory)


def from_bfloat16(array: np.ndarray) -> np.ndarray:
    """The same values, as float32."""
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def outward(array: np.ndarray, tensor: bool) -> Any:
    """A result as the kind that the user passed in."""
    return to_tensor(array) if tensor else array if array.ndim else array[()]


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keep `torch.compile` out of a public function: it would swap the arrays that kernels read for its own."""
    disabled: list[Callable[P, R]] = []

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **options)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*arguments, **options)

    return call


def to_integer(value: Any, name: str, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is {value!r}; pass a whole number")
    if value < lowest:
        raise ValueError(f"{name} is {value}; pass {lowest} or more")
    return int(value)


def to_dtype(dtype: Any, name: str = "dtype") -> np.dtype:
    """A NumPy dtype from one of NumPy's or torch's."""
    try:
        return np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        raise TypeError(f"{name} is {dtype!r}; pass a dtype that NumPy has, such as np.int32") from None


@lru_cache(maxsize=256)
def product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `np.matmul`'s result for operands of these shapes."""
    if not a or not b:
        raise ValueError(f"a has shape {a} and b has shape {b}; a product needs vectors or matrices, not scalars")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"a has shape {a} and b has shape {b}; the columns of a must match the rows of b")
    batch = a[:-2]
    if batch != b[:-2]:
        try:
            batch = np.broadcast_shapes(batch, b[:-2])
        except ValueError:
            raise ValueError(f"a has shape {a} and b has shape {b}; their batch dimensions must broadcast") from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def require_shape(shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(f"out has shape {shape}; the result needs {wanted}")


def require_plain_out(tensor: Any) -> None:
    if tensor.requires_grad or tensor.is_neg():
        raise ValueError("out is a tensor that requires gradients or is a lazy view; pass a plain one")


def require_writable(array: np.ndarray, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Check the memory of an `out` whose shape is `shape`."""
    require_shape(shape, wanted)
    if not array.flags.writeable:
        raise ValueError("out is read-only; pass one that can be written to")
    if not array.flags.forc:
        require_distinct(array.shape, array.strides, array.itemsize)


def require_distinct(shape: tuple[int, ...], strides: tuple[int, ...], reach: int) -> None:
    """Check that no two elements of an `out` share memory. One element spans `reach`, in the units of `strides`."""
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape) if size > 1):
        if stride < reach and 0 not in shape:
            raise ValueError("out overlaps itself, as a broadcast view does; pass one with memory of its own")
        reach += stride * (size - 1)


def numeric_out(out: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The array behind a user's `out`."""
    if is_tensor(out):
        require_plain_out(out)
    elif not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}; pass a NumPy array or a tensor")
    array = to_numpy(out, "out")
    require_writable(array, array.shape, shape)
    return array


def overlap(x: Any, y: Any) -> bool:
    """Whether the spans of memory of two arrays, or of two tensors, meet."""
    if isinstance(x, np.ndarray):
        return spill.may_share_memory(x, y)
    (a, b), (c, d) = _span(x), _span(y)
    return a < d and c < b


def _span(x: Any) -> tuple[int, int]:
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
    return x.data_ptr(), x.data_ptr() + length * x.itemsize


def result_buffer(out: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype, *inputs: np.ndarray) -> np.ndarray:
    """Where a kernel may write: `out`, unless there is none or it overlaps an input."""
    if out is None or any(spill.may_share_memory(out, array) for array in inputs):
        return np.empty(shape, dtype) if out is None else spill.empty(shape, dtype, out)
    return out


def deliver(result: np.ndarray, out: Any, array: np.ndarray | None, tensor: bool) -> Any:
    """Hand `result` to the user: in their `out`, whose array is `array`, or as the kind they passed in."""
    if array is None:
        return outward(result, tensor)
    if result is not array:
        array[...] = result
    if is_tensor(out):  # autograd must notice if it had saved the old contents
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out
