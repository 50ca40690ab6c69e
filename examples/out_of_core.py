"""A min-plus product from two files into a third, by a process whose heap is capped at a quarter of their size.

Each of the three matrices alone is larger than the cap. It needs Linux, where the cap counts the heap but not maps
of files.
"""

import argparse
import math
import os
import resource
import tempfile
import time
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's BLAS is not used here, but reserves tens of megabytes a thread

import numpy as np
from numpy.lib.format import open_memmap

import oddmul as om

MIB = 2**20


def random_fares(path, n, rng):
    fares = open_memmap(path, "w+", np.float32, (n, n))
    rng.random(dtype=np.float32, out=fares)
    return np.load(path, mmap_mode="r")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, default=160, help="the heap, in MiB")
    parser.add_argument("--folder", help="where the files go; they are deleted afterwards")
    options = parser.parse_args()
    cap, rng = options.cap * MIB, np.random.default_rng(0)
    n = math.ceil(math.sqrt(4 * cap / (3 * 4)))
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    om.set_num_threads(min(om.get_num_threads(), max(1, options.cap // 64)))  # each has a stack and a workspace
    try:
        np.empty((n, n), np.float32)
    except MemoryError:
        print(f"The heap is capped at {options.cap} MiB, too little for one {n} × {n} matrix.")
    else:
        raise SystemExit("This system does not enforce the cap.")

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        first, second = (random_fares(Path(folder, name), n, rng) for name in ("first.npy", "second.npy"))
        cheapest = open_memmap(Path(folder, "cheapest.npy"), "w+", np.float32, (n, n))
        start = time.perf_counter()
        om.semiring.matmul(first, second, om.semiring.MIN_PLUS, out=cheapest, progress=True)
        seconds, size = time.perf_counter() - start, 3 * cheapest.nbytes
        print(f"Multiplied {size / MIB:.0f} MiB of files, {size / cap:.1f} times the cap, in {seconds:.1f} s.")
        places = [(0, 0), (n - 1, n - 1), *rng.integers(n, size=(998, 2))]
        right = sum(cheapest[i, j] == (first[i] + second[:, j]).min() for i, j in places)
        print(f"{right} of {len(places)} sampled results agree with NumPy.")


if __name__ == "__main__":
    main()
