"""Every family again, on seeded random shapes that nothing was tuned for. ODDMUL_SWEEP_SEED draws others.

Each job's row goes to standard error, and the table sums them up.
"""

import math
import os
import statistics
import sys
import tracemalloc
from functools import partial

import numpy as np
import torch

import oddmul as om
from benchmarks import binary, boolean, closures, elimination, gf2, layers, packing, reduce, report, search, semiring
from benchmarks import sparse as sparse_races
from benchmarks.harness import Race, Side, race
from benchmarks.sparse_scenes import voxels

SEED = int(os.environ.get("ODDMUL_SWEEP_SEED", 0))
OVERHEAD = 250e-6  # a peer that is done sooner is racing our Python, not our kernels


def between(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def shapes(rng, work, longest):
    """Triples whose product is about `work`: tiny, thin in each place, ragged, powers of two, and ten times larger."""

    def sharing(total, count):
        sides = total ** (1 / count) * np.exp(np.diff(rng.uniform(-0.9, 0.9, count), prepend=0))
        return [int(np.clip(side, 2, longest)) for side in sides * (total / sides.prod()) ** (1 / count)]

    yield [between(rng, 3, 40) for _ in range(3)]
    for place in range(3):
        sides = sharing(work / 200, 2)
        yield [*sides[:place], between(rng, 1, 14), *sides[place:]]
    yield from (sharing(work, 3), sharing(work / 30, 3))
    yield [1 << side.bit_length() - 1 for side in sharing(2 * work, 3)]
    yield sharing(10 * work, 3)


def held(rng):
    """How oddmul's operands are held. The peers always get theirs by rows."""
    choices = (np.asarray, ""), (torch.from_numpy, ", tensors"), (np.asfortranarray, ", by columns")
    return dict(zip(("hold", "note"), choices[rng.integers(3)]))


def counting(rng):
    for m, n, k in shapes(rng, 4e9, 10_000):
        yield binary.hamming(m, n, k // 8 * 8 + 8, **held(rng))
    for m, n, k in shapes(rng, 1e9, 10_000):
        yield binary.tanimoto(m, n, k // 8 * 8 + 32, np.float32)  # NumKong gives two empty rows 1


def searching(rng):
    for _ in range(10):
        m, bits = between(rng, 1, 2000), 8 * between(rng, 4, 300)
        n = min(between(rng, 1e8, 1e10) // (m * bits) + 20, 2_000_000)
        yield search.nearest(m, n, bits, min(n, between(rng, 1, 300)), **held(rng))


def boolean_products(rng):
    for m, n, k in shapes(rng, 4e9, 10_000):
        yield boolean.product(m, n, k, *(float(f"{1 / between(rng, 2, 1000):.1g}") for _ in range(2)))


def eliminating(rng):
    for m, n, _ in shapes(rng, 1e10, 20_000):
        yield elimination.elimination(f"{m} × {n}", rng.random((m, n)) < 0.5, int(rng.integers(2)))


def closing(rng):
    for _ in range(4):
        n, acyclic = between(rng, 1100, 20_000), bool(rng.integers(2))
        yield closures.reachability("acyclic" if acyclic else "cyclic", n, 50_001 + n * between(rng, 1, 9), acyclic)
        yield closures.shortest_paths(between(rng, 40, 700), predecessors=bool(rng.integers(2)))


def semirings(rng):
    for m, n, k in shapes(rng, 2e8, 3000):
        yield semiring.min_plus(m, n, k, dtype=[np.float32, np.float64, np.int32][rng.integers(3)], **held(rng))


def binary_layers(rng):
    for _ in range(5):
        yield layers.convolution(
            between(rng, 1, 8), between(rng, 3, 400), between(rng, 5, 60), frozen=rng.random() < 0.7
        )
    for _ in range(3):
        yield layers.linear(between(rng, 1, 500), between(rng, 100, 5000))


def reductions(rng):
    for shape, name in zip(shapes(rng, 5e6, 1 << 22), rng.permutation([*reduce.PEERS] * 2)):
        x = reduce.numbers(shape) if rng.random() < 0.6 else reduce.numbers(shape[::-1]).T
        peers = {peer: Side(run) for peer, run in reduce.peers(name, x).items()}
        job = f"{name} of {reduce.label(shape)}{'' if x.flags.c_contiguous else ', transposed'}"
        yield Race(job, Side(partial(getattr(om.reduce, name), x, 1)), peers, tolerance=0.02 * (name != "argmax"))


def sparse_layers(rng):
    indices, shape = voxels("sweep")
    for _ in range(8):
        some = indices[: between(rng, 300, len(indices))]
        yield sparse_races.layer(f"{len(some)} sites", some, shape, between(rng, 2, 160), backward=rng.random() < 0.5)


FAMILIES = {
    "binary": counting,
    "gf2": lambda rng: (gf2.product(*shape) for shape in shapes(rng, 2e10, 20_000)),
    "boolean": boolean_products,
    "semiring": semirings,
    "search": searching,
    "elimination": eliminating,
    "closures": closing,
    "layers": binary_layers,
    "packing": lambda rng: (packing.booleans(m, n * k) for m, n, k in shapes(rng, 1e7, 100_000)),
    "reduce": reductions,
    "sparse": sparse_layers,
}


def temporaries(run):
    """The peak of NumPy's memory during a call, beyond what its result holds on to."""
    tracemalloc.start()
    result = run()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return peak - kept


def table(match=""):
    yield "| Family | Jobs | Geometric mean | Worst | Worst past overhead | That job | Most temporaries |"
    yield "|---|--:|--:|--:|--:|---|--:|"
    for number, (family, races) in enumerate(FAMILIES.items()):
        results, memory = [], 0
        for entry in races(np.random.default_rng([SEED, number])) if match in family else ():
            results.append(race(entry))
            memory = max(memory, temporaries(entry.ours.run))
            print(report.row(results[-1]), file=sys.stderr, flush=True)
        if results:
            ratios = [result.ratio for result in results]
            worst = min(results, key=lambda result: (result.peer_seconds < OVERHEAD, result.ratio))
            figures = f"{statistics.geometric_mean(ratios):.1f}x | {min(ratios):.2f}x | {worst.ratio:.2f}x"
            yield f"| {report.TITLES[family]} | {len(ratios)} | {figures} | {worst.job} | {memory / 2**20:.1f} MiB |"
