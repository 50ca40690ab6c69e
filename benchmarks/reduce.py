"""Reductions against NumPy, torch, JAX, numbagg and bottleneck, and against the speed of memory.

There are too many cells for whole races, so a peer that starts at over twice the best time is timed no further.
"""

import math
import operator
import statistics
import time
from functools import partial

import bottleneck
import jax
import numbagg
import numpy as np
import torch

from benchmarks.harness import best_time
from benchmarks.report import duration
from oddmul import reduce
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import WORD, Variable, constant, loop
from oddmul.cpu.vector import any_lane, tree
from oddmul.cpu.views import Arguments

ROUND = [(1, 1 << 25, 1), (1, 1 << 23, 3), (64, 16384, 32), (8, 1024, 4096), (1 << 20, 8, 4), (1 << 20, 32, 1)]
RAGGED = [(1, 33333331, 1), (3, 1500007, 7), (61, 17001, 29), (7, 1201, 3989), (1000003, 11, 3), (900001, 37, 1)]
ROUNDS, PAUSE, TASKS = 3, 0.03, 16
# NumPy's, torch's and JAX's functions; and the name in numbagg and bottleneck, which have only those that skip NaN.
PEERS = {
    "sum": (np.sum, torch.sum, jax.numpy.sum, "nansum"),
    "max": (np.max, torch.amax, jax.numpy.max, "nanmax"),
    "argmax": (np.argmax, torch.argmax, jax.numpy.argmax, "nanargmax"),
    "var": (np.var, partial(torch.var, correction=0), jax.numpy.var, "nanvar"),
    "logsumexp": (None, torch.logsumexp, jax.nn.logsumexp, None),
    "nanmean": (np.nanmean, torch.nanmean, jax.numpy.nanmean, "nanmean"),
}


def _read(streams):
    """Only load: each task reads its part of the array as this many streams."""
    arguments = Arguments()
    start, length = arguments.pointer(WORD), arguments.integer()
    start, seen = start + arguments.task * streams * length, Variable(constant(0, WORD, 8))
    for i in loop(0, length, 8):
        seen.value |= tree(operator.or_, [(start + (stream * length + i)).load(8) for stream in range(streams)])
    return any_lane(seen.value)


def reader(x, streams):
    length = x.nbytes // (64 * TASKS * streams) * 8
    return lambda: threads.run(kernel(_read, streams), [x], [length], TASKS, x.nbytes / 20e9)


def peers(name, x):
    with_numpy, with_torch, with_jax, skipping = PEERS[name]
    tensor, held, jitted = torch.from_numpy(x), jax.numpy.asarray(x), jax.jit(partial(with_jax, axis=1))
    sides = {"torch": lambda: with_torch(tensor, 1), "JAX": lambda: jitted(held).block_until_ready()}
    if skipping:
        options = {"ddof": 0} if name == "var" else {}
        sides["NumPy"] = lambda: with_numpy(x, axis=1)
        sides["numbagg"] = lambda: getattr(numbagg, skipping)(x, axis=1, **options)
        sides["bottleneck"] = lambda: getattr(bottleneck, skipping)(x, axis=1, **options)
    for compiled in sides.keys() & {"JAX", "numbagg"}:
        sides[compiled]()
    return sides


def turns(sides, rounds=ROUNDS):
    """For each round, the best time of each side."""
    for _ in range(rounds):
        yield {name: time.sleep(PAUSE) or best_time(run) for name, run in sides.items()}


def race(name, x):
    """Our time, the fastest peer, and its time."""
    ours, sides = partial(getattr(reduce, name), x, 1), peers(name, x)
    first = next(turns(sides, 1))
    sides = {peer: run for peer, run in sides.items() if first[peer] < 2 * min(first.values())}
    found = ours()
    # Loosely, since peers that add float32 in order drift by several percent.
    if not np.allclose(found, np.asarray(sides[min(sides, key=first.get)]()), 0.1 * (name != "argmax"), 0.01):
        raise AssertionError(f"{name} of {x.shape}: oddmul and its fastest peer disagree")
    rounds = list(turns({"oddmul": ours, **sides}))
    best = {side: min(times[side] for times in rounds) for side in rounds[0]}
    peer = min(sides, key=best.get)
    return best["oddmul"], peer, best[peer]


def shares(x):
    """The read bandwidth, and the shares of it that sum and max reach. It drifts, so these are medians of rounds."""
    sides = {n: reader(x, n) for n in (1, 4, 8)} | {f: partial(f, x, 1) for f in (reduce.sum, reduce.max)}
    rounds = [(min(times[n] for n in (1, 4, 8)), times[reduce.sum], times[reduce.max]) for times in turns(sides, 5)]
    speed = statistics.median(x.nbytes / times[0] for times in rounds)
    return speed, *(statistics.median(times[0] / times[i] for times in rounds) for i in (1, 2))


def numbers(shape, holes=False):
    x = np.random.default_rng(0).random(math.prod(shape), np.float32)
    if holes:
        x[::97] = np.nan
    return x.reshape(shape)


def label(shape):
    return " × ".join(map(str, shape))


def table():
    yield f"| Shape | {' | '.join(PEERS)} |\n|---|{'---|' * len(PEERS)}"
    ratios = []
    for shape in [*ROUND, *RAGGED, (8, 64, 8)]:
        x = numbers(shape)
        results = [race(name, numbers(shape, holes=True) if name == "nanmean" else x) for name in PEERS]
        ratios += [theirs / ours for ours, _, theirs in results]
        cells = [f"{duration(ours)}, **{theirs / ours:.1f}x** {peer}" for ours, peer, theirs in results]
        yield f"| {label(shape)} | {' | '.join(cells)} |"
    cells = len(ROUND) * len(PEERS)
    for kind, some in ("first six", ratios[:cells]), ("next six, ragged", ratios[cells : 2 * cells]):
        mean = statistics.geometric_mean(some)
        yield f"\nOver the {kind} shapes, the geometric mean is {mean:.1f}x and the lowest ratio {min(some):.2f}x."
    yield "\n| Shape | Read bandwidth | sum | max | Workspace of var |\n|---|--:|--:|--:|--:|"
    for shape in ROUND + RAGGED:
        x = numbers(shape)
        (speed, *both), extra = shares(x), reduce.var.workspace_bytes(x, axis=1) / x.nbytes
        yield f"| {label(shape)} | {speed / 1e9:.0f} GB/s | {both[0]:.0%} | {both[1]:.0%} | {extra:.3%} |"
