"""Bit products on a GPU, against torch's int8 product on operands that are already unpacked."""

import torch

import oddmul as om
from benchmarks import gpu
from benchmarks.harness import Race


def product(name, n, target=None):
    generator = torch.Generator(gpu.DEVICE).manual_seed(0)
    density = n**-0.5 if name == "Boolean" else 0.5  # so that about two results in three are true
    a, b = (torch.rand(n, n, generator=generator, device=gpu.DEVICE) < density for _ in range(2))
    x, y = (2 * ones.to(torch.int8) - 1 if name == "±1" else ones.to(torch.int8) for ones in (a, b))
    p, q = om.BitMatrix(a), om.BitMatrix(b)
    ours, finish = {
        "±1": (om.binary.matmul, lambda sums: sums),
        "Boolean": (om.boolean.matmul, lambda sums: sums > 0),
        "GF(2)": (om.gf2.matmul, lambda sums: sums & 1),
    }[name]
    peer = gpu.side(lambda: torch._int_mm(x, y.T), lambda sums: gpu.on_host(finish(sums)))
    return Race(f"{name} {n}", gpu.side(lambda: ours(p, q.T)), {"torch int8": peer}, target)


def races():
    for name in "±1", "Boolean", "GF(2)":
        yield product(name, 8192, 2)
        yield product(name, 1024)
