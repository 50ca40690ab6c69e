"""Everything that oddmul knows about processors. No other file asks about the machine."""

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True, eq=False)  # it is part of every kernel's key, and identity is quick to hash
class Target:
    """The shape of the kernels to write, and the processor to compile them for.

    The two are separate so that any shape runs, and is tested, on any processor: an operation
    whose instruction is missing from `features` is written in its portable form.
    """

    name: str
    vector_bytes: int
    registers: int
    popcount_bytes: int  # the lane that bits are counted in; 0 where table lookups count faster
    affine: bool  # multiplies 8x8 bit blocks (GFNI)
    triple: str
    cpu: str
    features: frozenset[str]
    tuning: str = "generic"  # the processor whose timings guide the choice of instructions
    twins: bool = False  # multiplies bfloat16 values two to a lane

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    def tile(self, registers_per_cell: int = 1, spare: int = 0) -> tuple[int, int]:
        """Rows and vectors of the largest register tile that leaves room for its operands."""
        vectors = 4 if self.registers >= 32 and registers_per_cell == 1 else 2
        free = self.registers - 2 * vectors - 1 - spare  # a row of operands, a row of terms, and one broadcast
        return max(1, free // (vectors * registers_per_cell)), vectors

    @property
    def unroll(self) -> int:
        """Steps a round in a tile's loop. Only wide x86 is held back by decoding; elsewhere unrolling just spills."""
        return 4 if self.vector_bytes >= 32 else 1

    def shuffle(self, most: int) -> tuple[int, str] | None:
        """Bytes and name of the widest instruction that looks at most so many bytes up in 16-byte tables."""
        widest_first = [
            ("avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
            ("avx2", 32, "llvm.x86.avx2.pshuf.b"),
            ("ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
            ("neon", 16, "llvm.aarch64.neon.tbl1.v16i8"),
        ]
        usable = ((size, name) for feature, size, name in widest_first if feature in self.features and size <= most)
        return next(usable, None)

    @property
    def affine_instruction(self) -> tuple[int, str] | None:
        if not {"gfni", "avx2"} <= self.features:
            return None
        size = 64 if "avx512bw" in self.features else 32
        return size, f"llvm.x86.vgf2p8affineqb.{8 * size}"

    @property
    def twins_instruction(self) -> str | None:
        return "llvm.x86.avx512bf16.dpbf16ps.512" if "avx512bf16" in self.features else None

    @property
    def has_avx512(self) -> bool:
        """Ternary logic, and loads and stores masked by the byte."""
        return "avx512bw" in self.features

    @property
    def adds_by_multiplying(self) -> bool:
        """Adding and comparing share two pipes while two others multiply, so `x * 1 + y` doubles min-plus.

        Measured on Zen 3 and 5.
        """
        return self.tuning in ("znver3", "znver4", "znver5") and "fma" in self.features

    @property
    def reads_one_stream(self) -> bool:
        """Memory comes quickest as one stream, prefetched far ahead into the nearest cache. Zen 3 prefers eight."""
        return self.tuning == "znver5"

    @property
    def ahead(self) -> int:
        """Bytes by which prefetching leads a stream."""
        return 8192 if self.reads_one_stream else 2048

    @property
    def pause(self) -> tuple | None:
        """The instruction, with its operands, that makes a spinning loop gentle."""
        if "neon" in self.features:
            return "llvm.aarch64.isb", 15
        return ("llvm.x86.sse2.pause",) if self.triple.startswith("x86_64") else None

    def register_class(self, size: int) -> str | None:
        """LLVM's letter for a register that holds a vector of `size` bytes."""
        fits = (widest := self.shuffle(64)) and 16 <= size <= widest[0]
        return None if not fits else "w" if "neon" in self.features else "v"

    @property
    def widens_halves(self) -> str | None:
        """The instruction that converts eight float16 values."""
        return "llvm.x86.vcvtph2ps.256" if "f16c" in self.features else None

    @property
    def has_nan_minimum(self) -> bool:
        """One instruction gives a minimum that passes NaN on."""
        return "neon" in self.features


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V2 = frozenset({"ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "fma", "bmi", "bmi2", "lzcnt", "f16c"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"}
_ICE_LAKE = _V4 | {"avx512vpopcntdq", "avx512bitalg", "avx512vbmi", "gfni"}

FAMILIES = {  # best first
    target.name: target
    for target in [
        Target("avx512", 64, 32, 4, True, _X86, "icelake-server", _ICE_LAKE),
        Target("avx512bw", 64, 32, 0, False, _X86, "skylake-avx512", _V4),
        Target("avx2-gfni", 32, 16, 0, True, _X86, "x86-64-v3", _V3 | {"gfni"}),
        Target("avx2", 32, 16, 0, False, _X86, "x86-64-v3", _V3),
        Target("neon", 16, 32, 2, False, _ARM, "generic", frozenset({"neon"})),
        Target("plain", 16, 16, 0, False, _X86, "x86-64-v2", _V2),
    ]
}


@cache
def _host_features() -> frozenset[str]:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return frozenset({"neon"})  # part of the architecture; LLVM cannot list features on every Arm system
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@cache
def on_this_machine(name: str) -> Target:
    """Kernels shaped for the family `name`, using only those of its instructions that this machine has."""
    if name not in FAMILIES:
        raise ValueError(f"ODDMUL_TARGET is {name!r}; unset it, or choose one of {', '.join(FAMILIES)}")
    family, host, triple = FAMILIES[name], _host_features(), llvm.get_process_triple()
    features = family.features & host
    if name == "neon" and not features:
        features = _V2 & host
    elif name != "neon":
        features |= host & {"neon"}
    cpu, tuning = "x86-64" if triple.startswith("x86_64") else "", processor() if name == best_family() else "generic"
    twins = tuning in ("znver4", "znver5") and "avx512bf16" in host and name == "avx512"  # timed only on Zen
    features |= {"avx512bf16"} if twins else set()
    return replace(family, triple=triple, cpu=cpu, features=features, tuning=tuning, twins=twins)


def best_family() -> str:
    return next((name for name, family in FAMILIES.items() if family.features <= _host_features()), "plain")


def processor() -> str:
    return llvm.get_host_cpu_name()


@cache
def current() -> Target:
    return on_this_machine(os.environ.get("ODDMUL_TARGET") or best_family())
