"""What has no peer: the overhead of a call, the time to a first answer, and working memory."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np

import oddmul as om
from benchmarks.harness import best_time
from benchmarks.report import duration

SETUP = """
import numpy as np, oddmul as om
values = np.random.default_rng(0).random(({n}, {n}), np.float32)
bits = om.BitMatrix(values < 0.5)
"""
CALLS = [
    "binary.hamming(bits, bits)",
    "binary.matmul(bits, bits)",
    "boolean.matmul(bits, bits)",
    "gf2.matmul(bits, bits)",
    "semiring.matmul(values, values, om.semiring.MIN_PLUS)",
]


def prepared(call, n):
    names = {}
    exec(SETUP.format(n=n), names)
    run = eval(f"lambda: om.{call}", names)
    run()
    return run


def first_answers(call):
    """In a new process, with an empty cache and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start, environment = time.perf_counter(), {**os.environ, "ODDMUL_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", f"{SETUP.format(n=1024)}om.{call}"], env=environment, check=True)
            yield time.perf_counter() - start


def temporaries(run):
    tracemalloc.start()
    result = run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - result.nbytes


def table():
    yield "| Call | 64 × 64, whole call | First answer, empty cache | Full cache | Temporaries at 4096 |"
    yield "|---|--:|--:|--:|--:|"
    for call in CALLS:
        times = [min(best_time(prepared(call, 64)) for _ in range(5)), *first_answers(call)]
        memory = f"{temporaries(prepared(call, 4096)) / 2**20:.1f} MiB"
        yield f"| `{call.split('(')[0]}` | {' | '.join(map(duration, times))} | {memory} |"
    big = om.BitMatrix.from_packed(np.ones((16384, 2048), np.uint8), bitorder="little")
    memory = temporaries(lambda: om.gf2.matmul(big, big))
    yield f"| `gf2.matmul` at 16384 | | | | {memory / 2**20:.0f} MiB |"
