"""Semiring products and closures on a GPU, against `torch.compile` of their broadcast forms."""

import numpy as np
import torch

from benchmarks import gpu
from benchmarks.harness import Race
from oddmul.semiring import LOG, MAX_MIN, MIN_PLUS, Semiring, closure, matmul

MANHATTAN = Semiring(np.add, lambda a, b: abs(a - b), 0)
BROADCAST = {
    MIN_PLUS: lambda a, b: (a + b).amin(-2),
    MAX_MIN: lambda a, b: torch.minimum(a, b).amax(-2),
    LOG: lambda a, b: (a + b).logsumexp(-2),
    MANHATTAN: lambda a, b: (a - b).abs().sum(-2),
}


def draw(*shapes, scale=100, dtype=torch.float32):
    generator = torch.Generator(gpu.DEVICE).manual_seed(0)
    return [(scale * torch.rand(shape, generator=generator, device=gpu.DEVICE)).to(dtype) for shape in shapes]


def compiled(function):
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    return torch.compile(function, dynamic=False)


def product(name, m, n, k, over=MIN_PLUS, target=None, batch=(), **numbers):
    a, b = draw((*batch, m, k), (*batch, k, n), **numbers)
    form = compiled(BROADCAST[over])
    peers = {"torch.compile": gpu.side(lambda: form(a[..., None], b[..., None, :, :]))}
    size = f"{m}" if m == n == k else f"{m} × {k} by {k} × {n}"
    return Race(
        name.format(size), gpu.side(lambda: matmul(a, b, over)), peers, target, 1e-4 * (over in (LOG, MANHATTAN))
    )


def witnesses(n):
    a, b = draw((n, n), (n, n))
    form = compiled(lambda x, y: (x[..., None] + y).min(1))

    def side(run):
        return gpu.side(run, lambda pair: gpu.on_host(pair[1]))

    ours = side(lambda: matmul(a, b, MIN_PLUS, return_witness=True))
    return Race(f"Min-plus {n} with witnesses", ours, {"torch.compile": side(lambda: form(a, b))})


def shortest_paths(n):
    edges = draw((n, n))[0] + 1
    step = compiled(lambda paths, down, across: torch.minimum(paths, down[:, None] + across))

    def floyd_warshall():
        paths = edges.clone().fill_diagonal_(0)
        for k in range(n):
            paths = step(paths, paths[:, k].clone(), paths[k].clone())
        return paths

    peers = {"Floyd-Warshall by torch.compile": gpu.side(floyd_warshall)}
    return Race(f"Shortest paths, {n} nodes", gpu.side(lambda: closure(edges, MIN_PLUS)), peers, tolerance=1e-5)


def races():
    yield product("Min-plus {}", 4096, 4096, 4096, target=3)
    for shape in (1024,) * 3, (256,) * 3, (1001, 777, 1313), (1, 8192, 8192), (8192, 1, 8192), (8, 8, 1 << 22):
        yield product("Min-plus {}", *shape)
    for dtype in "float64", "int32":
        yield product(f"Min-plus {{}}, {dtype}", 2048, 2048, 2048, dtype=getattr(torch, dtype))
    yield product("Min-plus, 200000 products of size {}", 8, 8, 8, batch=(200_000,))
    yield witnesses(2048)
    yield product("Max-min {}", 2048, 2048, 2048, MAX_MIN)
    yield product("LOG {}, entries within 10 of each other", 2048, 2048, 2048, LOG, scale=10)
    yield product("LOG {}, entries spread over 10000", 2048, 2048, 2048, LOG, scale=10_000)
    yield product("Manhattan distances {}, a user's own", 2048, 2048, 2048, MANHATTAN)
    yield shortest_paths(4096)
