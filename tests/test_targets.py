"""Each family's kernels compile for its real processor, wherever the tests run, and use what it has."""

import re

import numpy as np
import pytest

import oddmul as om
from oddmul.cpu import compile, nest, target, threads

BITS, NUMBERS = np.eye(300, dtype=bool), np.ones((300, 300), np.float32)
CALLS = {
    "hamming": lambda: om.binary.hamming(BITS, BITS),
    "gf2": lambda: om.gf2.matmul(BITS, BITS),
    "min-plus": lambda: om.semiring.matmul(NUMBERS, NUMBERS, om.semiring.MIN_PLUS),
}
INSTRUCTIONS = {  # for each of the calls
    "avx512": (r"vpopcntd\s.*zmm", r"vgf2p8affineqb\s.*zmm", r"vminps\s.*zmm"),
    "avx512bw": (r"vpshufb\s.*zmm", r"vpshufb\s.*zmm", r"vminps\s.*zmm"),
    "avx2-gfni": (r"vpshufb\s.*ymm", r"vgf2p8affineqb\s.*ymm", r"vminps\s.*ymm"),
    "avx2": (r"vpshufb\s.*ymm", r"vpshufb\s.*ymm", r"vminps\s.*ymm"),
    "neon": (r"cnt\s.*16b", r"tbl\s.*16b", r"fmin\s.*4s"),
    "plain": (r"pshufb\s", r"pshufb\s", r"minps\s"),
}


def inner_loops(assembly):
    """The loops that are a single block."""
    for block in re.split(r"\n(?=\.LBB)", assembly):
        if jump := re.search(rf"\s{re.escape(block.split(':')[0])}$", block, re.M):
            yield block[: jump.end()]


@pytest.mark.parametrize("call", CALLS)
def test_the_register_tile_uses_the_familys_instructions_and_does_not_spill(family, call, monkeypatch):
    wanted = []
    monkeypatch.setattr(nest, "kernel", lambda *key: wanted.append(key) or compile.kernel(*key))
    monkeypatch.setattr(threads, "_chosen", 1)
    nest._plan.cache_clear()
    CALLS[call]()
    real = target.FAMILIES[family.name]
    machine = compile.machine(real)
    assembly = machine.emit_assembly(compile.optimised(compile.write(real, *wanted[0])[0], machine))
    instruction = INSTRUCTIONS[family.name][list(CALLS).index(call)]
    quick = (loop for loop in inner_loops(assembly) if "unord" not in loop)  # the careful tile also looks for NaN
    tile = max(quick, key=lambda loop: len(re.findall(instruction, loop)))
    assert len(re.findall(instruction, tile)) >= 8
    assert not re.findall(r"mm\d+, -?\d*\(%rsp\)|st[rp]\sq.*\[sp", tile)


def test_an_unknown_family_is_refused():
    with pytest.raises(ValueError, match="ODDMUL_TARGET is 'sse9'; unset it, or choose one of avx512"):
        target.on_this_machine("sse9")


def test_a_processor_with_no_byte_shuffle(monkeypatch, rng):
    bare = target.replace(target.on_this_machine("plain"), features=frozenset())
    monkeypatch.setattr(target, "current", lambda: bare)
    a = rng.integers(0, 2, (70, 70))
    assert om.gf2.matmul(a, a) == a @ a % 2
