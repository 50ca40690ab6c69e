"""Turn a staged function into machine code, once a process, with a cache on disk.

A cache entry is named by a digest of the kernel's whole IR, its target and LLVM's version, so it cannot be
stale. It starts with a digest of its own contents, so a damaged one is compiled again.
"""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from oddmul.cpu import target as targets
from oddmul.cpu.staging import Function
from oddmul.cpu.target import Target

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_DIGEST_BYTES = 32

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation that is half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cache_folder() -> Path | None:
    """None for a user with no home, as in some containers."""
    if chosen := os.environ.get("ODDMUL_CACHE_DIR"):
        return Path(chosen)
    with suppress(RuntimeError):  # older versions of platformdirs leave "~" in the path instead
        if (folder := platformdirs.user_cache_path("oddmul")).is_absolute():
            return folder
    return None


class Kernel:
    """`call(arguments, task, scratch)` runs one task without holding Python's lock."""

    def __init__(self, target: Target, body: Callable[..., Any], *parameters: Any) -> None:
        source, self.scratch_bytes = write(target, body, *parameters)
        code = llvm.ObjectFileRef.from_data(_cached_code(target, source))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target))
        self._engine.add_object_file(code)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")
        self.call = _SIGNATURE(self.address)


_kernels: dict[tuple, Kernel] = {}  # never emptied: jobs hold bare addresses of machine code


def kernel(body: Callable[..., Any], *parameters: Any) -> Kernel:
    """The kernel that `body(*parameters)` writes. The parameters are plain, hashable data."""
    target = targets.current()
    key = target, body, *parameters
    if (found := _kernels.get(key)) is None:
        with _lock:
            found = _kernels[key] = _kernels.get(key) or Kernel(target, body, *parameters)
    return found


def write(target: Target, body: Callable[..., Any], *parameters: Any) -> tuple[str, int]:
    """A kernel's IR, and the bytes of workspace that it needs."""
    function = Function(target)
    source = function.write(lambda: body(*parameters))
    # Left to itself, LLVM cuts 512-bit vectors in two on Intel's processors.
    attributes = f'nounwind "min-legal-vector-width"="512" "tune-cpu"="{target.tuning}"'
    return source.replace(" nounwind\n", f" {attributes}\n", 1), function.scratch_bytes


def machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    family = llvm.Target.from_triple(target.triple)
    # Code that loads anywhere can still reach its constants cheaply. Other formats need LLVM's JIT default.
    if target.triple.startswith("x86_64") and "linux" in target.triple:
        return family.create_target_machine(target.cpu, features, opt=2, reloc="pic", codemodel="small")
    return family.create_target_machine(target.cpu, features, opt=2, jit=True)


def optimised(source: str, target_machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.data_layout = str(target_machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels arrive vectorised and unrolled as they should be.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(target_machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _code(target: Target, source: str) -> bytes:
    target_machine = machine(target)
    return target_machine.emit_object(optimised(source, target_machine))


def _cached_code(target: Target, source: str) -> bytes:
    if (folder := cache_folder()) is None:
        return _code(target, source)
    recipe = (llvmlite.__version__, llvm.llvm_version_info, target.triple, target.cpu, sorted(target.features), source)
    key = hashlib.sha256(repr(recipe).encode()).digest()
    path = folder / f"{key.hex()}.kernel"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(key + stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    code, draft = _code(target, source), path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):  # without a writable cache, each process compiles for itself
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(key + code).digest() + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return code
