"""A device for tests. In the interpreter, CPU tensors stand in for a GPU's and NumPy arrays for the host's.

The interpreter forgives much that a GPU would not, so this also fails a test in which oddmul makes a tensor without
naming its device, moves one to the host, reaches outside a tensor, or lets two programs race for an address.
"""

import collections
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import offline
import torch
import triton
from torch._dynamo import trace_rules
from torch.utils import _device
from triton.runtime import interpreter

import oddmul
from oddmul import arrays

INTERPRETED = triton.knobs.runtime.interpret
FACTORIES = "zeros ones full arange eye tensor".split()  # noqa: SIM905
SOURCE = str(Path(oddmul.__file__).parent)


def guarded(function, allowed, fault):
    def call(*arguments, **options):
        if sys._getframe(1).f_code.co_filename.startswith(SOURCE) and not allowed(*arguments, **options):
            raise AssertionError(fault)
        return function(*arguments, **options)

    return call


def flattened(values):
    for value in values:
        yield from flattened(value) if isinstance(value, tuple) else [value]


def widened(handle):
    """The interpreter holds bfloat16 as its bits, and would multiply those."""
    if not handle.dtype.scalar.is_bf16():
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), triton.language.float32)


def rounded(handle):
    """To the nearest bfloat16, as a GPU does."""
    bits = torch.from_numpy(handle.data.astype(np.float32)).bfloat16().view(torch.uint16).data
    return interpreter.TensorHandle(np.from_dlpack(bits).copy(), triton.language.bfloat16)


class Memory:
    """Watches the loads and stores of one launch."""

    def __init__(self, arguments):
        tensors = [x for x in flattened(arguments) if isinstance(x, torch.Tensor) and x.numel()]
        last = [sum((size - 1) * step for size, step in zip(x.shape, x.stride())) * x.itemsize for x in tensors]
        self.spans = [(x.data_ptr(), x.data_ptr() + end + x.itemsize) for x, end in zip(tensors, last)]
        self.touched = {"load": collections.defaultdict(list), "store": collections.defaultdict(list)}

    def note(self, kind, pointers, mask):
        places = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if places.size:
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            low, high = int(places.min()), int(places.max()) + size
            span = next((span for span in self.spans if span[0] <= low and high <= span[1]), None)
            assert span, f"a {kind} reaches outside its tensor"
            assert not (places % size).any(), f"a {kind} is misaligned"
            self.touched[kind][span].append((interpreter.interpreter_builder.grid_idx[0], places))

    def check(self):
        def joined(records):
            return np.concatenate([x for _, x in records]), np.concatenate([np.full(len(x), i) for i, x in records])

        for (low, high), stores in self.touched["store"].items():
            places, owners = joined(stores)
            written, first = np.unique(places, return_index=True)
            loads = [x for (a, b), each in self.touched["load"].items() if a < high and low < b for x in each]
            for seen, programs in [(places, owners), *([joined(loads)] if loads else [])]:
                at = np.searchsorted(written, seen).clip(max=len(written) - 1)
                assert ((written[at] != seen) | (owners[first[at]] == programs)).all(), "two programs race"


class Device:
    def __init__(self, monkeypatch):
        self.device, self.launches, self.memory = torch.device("cpu" if INTERPRETED else "cuda:0"), [], None
        self.patch = monkeypatch.setattr
        self.leaving = False  # set by tests of calls whose job is to reach the host
        kind = interpreter.InterpretedFunction if INTERPRETED else triton.JITFunction
        run = kind.run

        def watched(kernel, *arguments, grid, warmup, **constants):
            self.launches.append(offline.describe(kernel, arguments, constants))
            self.memory = Memory([*arguments, *constants.values()])
            with np.errstate(all="ignore"):
                result = run(kernel, *arguments, grid=grid, warmup=warmup, **constants)
            self.memory.check()
            return result

        self.patch(kind, "run", watched)
        if INTERPRETED:
            self._pretend()

    def _pretend(self):
        # Torch lists its own functions the first time that it needs them, and must not remember the patched ones.
        _device._device_constructors(), trace_rules.get_torch_obj_rule_map(), trace_rules.get_tensor_method()
        self.patch(arrays, "ON_GPU", "is_cpu")
        for name in FACTORIES:
            fault = f"torch.{name} was not given a device"
            self.patch(torch, name, guarded(getattr(torch, name), lambda *_, **options: "device" in options, fault))
        for name in "numpy", "cpu", "tolist":
            method = getattr(torch.Tensor, name)
            self.patch(torch.Tensor, name, guarded(method, self._may_leave, "a tensor passed through the host"))
        for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
            self.patch(owner, name, self._dirty(getattr(owner, name)))
        builder = interpreter.interpreter_builder
        load, store = builder.create_masked_load, builder.create_masked_store
        self.patch(builder, "create_masked_load", lambda at, mask, other, *rest, **options: (
            self.memory.note("load", at, mask)
            or load(at, mask, self._garbage(at) if other is None else other, *rest, **options)
        ))  # fmt: skip
        self.patch(builder, "create_masked_store", lambda at, value, mask, *rest, **options: (
            self.memory.note("store", at, mask) or store(at, value, mask, *rest, **options)
        ))  # fmt: skip
        convert = interpreter._implicit_cvt
        self.patch(interpreter, "_implicit_cvt", lambda argument: self._as_typed(convert(argument)))
        dot, cast = builder.create_dot, builder.cast_impl
        self.patch(builder, "create_dot", lambda a, b, *rest: dot(widened(a), widened(b), *rest))
        self.patch(builder, "cast_impl", lambda x, to: rounded(x) if to.scalar.is_bf16() else cast(widened(x), to))
        # Each call of one Triton function from another patches the language again, which is most of the time.
        self.patch(interpreter.InterpretedFunction, "__call__", lambda f, *a, **o: f.rewrite()(*a, **o))
        patch_language = interpreter._patch_lang
        self.patch(interpreter, "_patch_lang", lambda _: patch_language(offline.sees_the_whole_language))

    def _may_leave(self, tensor, **_):
        return self.leaving or tensor.numel() <= 16  # sizes and error flags

    @staticmethod
    def _as_typed(argument):
        """The interpreter calls an argument from 2**31 to 2**32 an int64, but holds it in 32 bits."""
        if isinstance(argument, triton.language.tensor) and argument.dtype == triton.language.int64:
            argument.handle.data = argument.handle.data.astype(np.int64)
        return argument

    @staticmethod
    def _garbage(pointers):
        """What a masked load gives where the kernel names nothing. For a scalar, the interpreter drops a named 0."""
        dtype, value = pointers.get_element_ty(), 77 if pointers.data.size > 1 else 0
        return interpreter.TensorHandle(
            np.full(pointers.data.shape, value).astype(interpreter._get_np_dtype(dtype)), dtype
        )

    @staticmethod
    def _dirty(function):
        def call(*arguments, **options):
            if not sys._getframe(1).f_code.co_filename.startswith(SOURCE):
                return function(*arguments, **options)
            assert "device" in options or isinstance(arguments[0], torch.Tensor), "torch.empty was not given a device"
            result = function(*arguments, **options)
            if type(result) is torch.Tensor and result.is_cpu:
                result.untyped_storage().fill_(0x5B)
            return result

        return call

    def put(self, array):
        """A tensor on the device, with the array's strides unless some are negative."""
        array = np.asarray(array)
        if not array.size or min(array.strides, default=0) < 0:
            return torch.from_numpy(array.copy()).to(self.device)
        strides = [stride // array.itemsize for stride in array.strides]
        span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides))
        memory = np.lib.stride_tricks.as_strided(array, (span,), (array.itemsize,)).copy()
        return torch.from_numpy(memory).to(self.device).as_strided(array.shape, strides)

    def get(self, result):
        """A tensor or BitMatrix on the device, as an array."""
        tensor = result.to_dense() if isinstance(result, oddmul.BitMatrix) else result
        assert tensor.device == self.device
        return (
            tensor.detach().cpu().float().numpy() if tensor.dtype == torch.bfloat16 else tensor.detach().cpu().numpy()
        )

    def variants(self):
        """How many times a GPU would have compiled for the launches so far."""
        return len(set(map(offline.variant, self.launches)))

    def compile(self, *modules, targets=tuple(offline.TARGETS)):
        """Compile the launches so far, which must include every kernel in `modules`. Gives `offline.Compiled`s."""
        launches = list({offline.variant(launch): launch for launch in self.launches}.values())
        for module in modules:
            for name, value in vars(module).items():
                defined = getattr(getattr(value, "fn", None), "__module__", None) == module.__name__
                if defined and "program_id" in inspect.getsource(value.fn):
                    assert (module.__name__, name) in {launch[:2] for launch in launches}, f"{name} did not run"
        if not launches:
            return []
        done = subprocess.run(
            [sys.executable, offline.__file__],
            input=pickle.dumps((launches, targets)),
            capture_output=True,
            env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert not done.returncode, done.stderr.decode()[-4000:]
        return [offline.Compiled(*fields) for fields in pickle.loads(done.stdout)]
