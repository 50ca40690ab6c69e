"""Reductions on a GPU against torch and `torch.compile`, and against the speed of a copy."""

import math
from functools import partial

import torch

from benchmarks import gpu, harness, report
from benchmarks.harness import Race
from oddmul import reduce

# Those of the CPU's table at 1 GiB, so that neither the cache nor the cost of a launch decides.
ROUND = [(1, 1 << 28, 1), (1, 1 << 26, 3), (512, 16384, 32), (64, 1024, 4096), (1 << 23, 8, 4), (1 << 23, 32, 1)]
RAGGED = [(24, 1500007, 7), (56, 1201, 3989), (8000003, 11, 3), (7200001, 37, 1)]
PLAIN = {"sum": torch.sum, "max": torch.amax}
FUSED = {"var": partial(torch.var, correction=0), "logsumexp": torch.logsumexp, "argmax": torch.argmax}


def numbers(shape):
    generator = torch.Generator(gpu.DEVICE).manual_seed(0)
    return torch.rand(math.prod(shape), generator=generator, device=gpu.DEVICE).view(shape)


def races(x):
    for name, theirs in (PLAIN | FUSED).items():
        peers = {"torch": gpu.side(partial(theirs, x, 1))}
        if name in FUSED:
            torch.compiler.reset()  # or after a few shapes it would stop compiling
            compiled = torch.compile(lambda x, theirs=theirs: theirs(x, 1), dynamic=False)
            peers["torch.compile"] = gpu.side(partial(compiled, x))
        job, ours = f"{name} of {' × '.join(map(str, x.shape))}", gpu.side(partial(getattr(reduce, name), x, 1))
        yield Race(job, ours, peers, 2 if name in FUSED else 1, 0 if name in ("max", "argmax") else 1e-3)


def copy_bandwidth(x):
    """The bytes read and written in a second."""
    return 2 * x.nbytes / harness.best_time(gpu.side(partial(torch.empty_like(x).copy_, x)).run)


def table():
    names, rule = report.HEADER.splitlines()
    yield f"{names} Share of copy bandwidth |\n{rule}--:|"
    for shape in ROUND + RAGGED:
        x = numbers(shape)
        bandwidth = copy_bandwidth(x)
        for entry in races(x):
            result, moved = harness.race(entry), x.nbytes + entry.ours.run().nbytes
            yield f"{report.row(result)} {moved / result.seconds / bandwidth:.0%} |"
    yield "\nThe middle axis of float32 is reduced, and the share counts the input and the result."
    yield "`sum` and `max` aim for their ratio and for 85% of copy bandwidth; the others aim for either."
