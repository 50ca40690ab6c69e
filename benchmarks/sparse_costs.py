"""What has no peer in sparse convolution: a network's first run, working memory, and the other dtypes and groups."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import torch

import oddmul.spconv.pytorch as spconv
from benchmarks import sparse_scenes as scenes
from benchmarks.harness import best_time
from benchmarks.report import duration
from oddmul import sparse
from oddmul.nn.sparse import conv

FIRST_STEP = """
import torch, oddmul.spconv.pytorch as spconv
from benchmarks import sparse_scenes as scenes
indices, shape = scenes.voxels("room")
x = spconv.SparseConvTensor(torch.randn(len(indices), 4), indices, shape, 1)
scenes.{network}(spconv)(x).features.sum().backward()
"""


def first_steps(network):
    """A whole new process, with an empty cache and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start, environment = time.perf_counter(), {**os.environ, "ODDMUL_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", FIRST_STEP.format(network=network)], env=environment, check=True)
            yield time.perf_counter() - start


def layer_times(rulebook, channels, dtype, groups):
    x = torch.randn(rulebook.inputs, channels, dtype=dtype)
    w = torch.randn(27, channels // groups, channels, dtype=dtype)
    y = conv(x.requires_grad_(), w.requires_grad_(), rulebook, groups=groups)
    gradient = torch.randn_like(y)
    runs = (
        lambda: conv(x, w, rulebook, groups=groups),
        lambda: torch.autograd.grad(y, (x, w), gradient, retain_graph=True),
    )
    return [min(best_time(run) for _ in range(3)) for run in runs]


def table():
    indices, shape = scenes.voxels("room")
    rulebook = sparse.Rulebook.submanifold(indices)
    count = sum(map(len, rulebook.pairs()))
    yield f"| 3³ layer on the room: {len(indices):,} sites, {count:,} pairs | Forward | Backward | Forward GFLOP/s |"
    yield "|---|--:|--:|--:|"
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.float16
    for dtype, groups in [*((dtype, 1) for dtype in dtypes), *((torch.float32, groups) for groups in (8, 32, 128))]:
        times = layer_times(rulebook, 128, dtype, groups)
        name = f"128 channels, {str(dtype).removeprefix('torch.')}{f', {groups} groups' if groups > 1 else ''}"
        yield f"| {name} | {' | '.join(map(duration, times))} | {2 * count * 128**2 / groups / times[0] / 1e9:.0f} |"

    yield "\n| A new process's first training step, imports included | Empty cache | Full cache |"
    yield "|---|--:|--:|"
    for name, network in ("SECOND", "second"), ("U-Net", "unet"):
        yield f"| {name} | {' | '.join(map(duration, first_steps(network)))} |"

    x = spconv.SparseConvTensor(torch.randn(len(indices), 128, requires_grad=True), indices, shape, 1)
    layer, gradient = spconv.SubMConv3d(128, 128, 3), torch.randn(len(indices), 128)
    tracemalloc.start()  # it sees NumPy's arrays, which all of oddmul's results and temporaries are
    y = layer(x)
    y.features.backward(gradient)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    results = y.features.nbytes + x.features.grad.nbytes + layer.weight.grad.nbytes
    peak, results, rules = (f"{n / 2**20:.1f} MiB" for n in (peak, results, sum(a.nbytes for a in rulebook.forward)))
    yield f"\nThe float32 layer's two passes peak at {peak}: output and gradients are {results}, the rulebook {rules}."
