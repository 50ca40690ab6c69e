"""Compile recorded launches for GPUs that are not here. As a script, it works between pickles on its standard streams.

It goes through Triton's own launcher, so arguments are specialised as they would be on the device.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language import core  # noqa: F401

from oddmul.gpu import operators

# With the bytes of shared memory that a program may use. Consumer cards run sm_80 code in 99 KiB.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 99 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
}


class Compiled(NamedTuple):
    name: str
    target: str
    constants: dict
    assembly: str  # PTX or AMDGCN
    registers: int
    spilled: int  # bytes a thread


def sees_the_whole_language():
    """The interpreter patches those of Triton's modules that are among a function's globals."""


def _plain(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.data_ptr() % 16
    if isinstance(value, tuple):
        return "tuple", type(value), tuple(map(_plain, value))
    if hasattr(value, "fn"):
        return (
            ("operator", value.body) if hasattr(value, "body") else ("function", value.fn.__module__, value.fn.__name__)
        )
    return "value", value


def _restored(kind, *fields):
    if kind == "tensor":
        return torch.empty(32, dtype=fields[0])[fields[1] // fields[0].itemsize :]
    if kind == "tuple":
        items = [_restored(*item) for item in fields[1]]
        return tuple(items) if fields[0] is tuple else fields[0](*items)
    if kind == "function":
        return getattr(importlib.import_module(fields[0]), fields[1])
    return operators.define(fields[0]) if kind == "operator" else fields[0]


def describe(kernel, arguments, constants):
    """A launch as plain data: the kernel's module and name, its arguments by name, and which of them vary how."""
    named = {name: _plain(x) for name, x in {**dict(zip(kernel.arg_names, arguments)), **constants}.items()}
    free = getattr(kernel, "kwargs", vars(kernel)).get("do_not_specialize") or ()
    fixed = {name for name, kind in kernel.fn.__annotations__.items() if kind in (tl.constexpr, "tl.constexpr")}
    return kernel.fn.__module__, kernel.fn.__name__, named, set(free), fixed | (set(named) - set(kernel.arg_names))


def variant(launch):
    """What of a launch decides the machine code."""
    module, name, named, free, fixed = launch

    def seen(plain, special):
        if plain[0] == "tuple":
            return tuple(seen(item, True) for item in plain[2])
        if plain[0] == "value" and type(plain[1]) is int:
            return abs(plain[1]) >= 2**31, special and plain[1] == 1, special and plain[1] % 16 == 0
        if plain[0] == "value":
            return type(plain[1])
        return (plain[1], plain[2] == 0) if plain[0] == "tensor" else plain

    return module, name, tuple(x if key in fixed else seen(x, key not in free) for key, x in sorted(named.items()))


def _usage(compiled):
    if "amdgcn" in compiled.asm:
        return [int(re.search(rf"; {word}: (\d+)", compiled.asm["amdgcn"])[1]) for word in ("NumVgprs", "ScratchSize")]
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return [int(re.search(rf"{word}:(\d+)", text)[1]) for word in ("REG", "STACK")]


def compile_all(launches, targets):
    for target in targets:
        where, room = TARGETS[target]
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda where=where: where,
                get_current_device=lambda target=target: target,
                get_current_stream=lambda _: 0,
            )
        )
        for module, name, named, _, fixed in launches:
            kernel = getattr(importlib.import_module(module), name)
            arguments = {key: _restored(*plain) for key, plain in named.items()}
            if where.backend == "hip":  # as `launch` does there
                arguments.pop("enable_reflect_ftz", None)
            compiled = kernel.warmup(grid=(1,), **arguments)
            assert compiled.metadata.shared <= room, f"{name} needs {compiled.metadata.shared} shared bytes on {target}"
            constants = {key: plain[1] for key, plain in named.items() if key in fixed and plain[0] == "value"}
            yield name, target, constants, compiled.asm.get("ptx") or compiled.asm["amdgcn"], *_usage(compiled)


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # compilers print
    with results:
        pickle.dump(list(compile_all(*pickle.load(sys.stdin.buffer))), results)
