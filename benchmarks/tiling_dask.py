"""Two Dask workers of one thread each, over loopback, against the same call in one process on two threads.

Operands start in the workers' memory, spread evenly, and the result ends there. Building the graph is timed too.
"""

import time

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import oddmul as om
import oddmul.dask
from benchmarks.report import duration
from oddmul import reduce


def spread(client, array, chunks):
    """Its blocks, dealt out to the workers in turn."""
    lazy, workers = da.from_array(array, chunks, name=False), list(client.nthreads())
    blocks = np.empty(lazy.numblocks, object)
    for turn, (place, part) in enumerate(zip(np.ndindex(lazy.numblocks), da.core.slices_from_chunks(lazy.chunks))):
        future = client.scatter(array[part].copy(), workers=workers[turn % len(workers)], hash=False)
        blocks[place] = da.from_delayed(future, array[part].shape, array.dtype)
    return da.block(blocks.tolist())


def bits(client, words, chunks):
    """In this process, and on the workers."""
    local = om.BitMatrix.from_packed(words, bitorder="little")
    return local, oddmul.dask.from_packed(spread(client, words, chunks), bitorder="little")


def jobs(client):
    """Each is a name, the call in one process, and the call that builds the graph."""
    rng = np.random.default_rng(0)

    def min_plus(n, chunks):
        a, b = rng.random((2, n, n), np.float32)
        x, y, over = spread(client, a, chunks), spread(client, b, chunks), om.semiring.MIN_PLUS
        name = f"Min-plus {n}, chunks of {chunks}"
        return name, lambda: om.semiring.matmul(a, b, over), lambda: oddmul.dask.matmul(x, y, over)

    def bit_product(name, over, n, k, chunks):
        a, x = bits(client, rng.integers(0, 256, (n, k // 8), np.uint8), (chunks, -1))
        b, y = bits(client, rng.integers(0, 256, (k, n // 8), np.uint8), (-1, chunks // 8))

        def local():
            return np.asarray(getattr(om, over).matmul(a, b))

        return f"{name} {n} × {k} by {k} × {n}, chunks of {chunks}", local, lambda: oddmul.dask.matmul(x, y, over)

    yield min_plus(6144, 3072)
    yield min_plus(4096, 1024)
    yield min_plus(1024, 512)
    yield bit_product("±1", "binary", 8192, 16384, 2048)
    yield bit_product("GF(2)", "gf2", 16384, 32768, 8192)
    words = rng.integers(0, 256, (1_000_000, 128), np.uint8)
    (database, shards), queries = bits(client, words, (250_000, -1)), om.BitMatrix(rng.random((1000, 1024)) < 0.5)
    yield (
        "Top 10 of 1M × 1024 bits for 1000 queries, 4 shards",
        lambda: om.binary.nearest(queries, database, 10),
        lambda: oddmul.dask.nearest(queries, shards, 10),
    )
    values = rng.random((1 << 17, 1024), np.float32)
    parts = spread(client, values, (1 << 15, -1))
    yield (
        "Variance of 512 MiB, 4 chunks",
        lambda: reduce.var(values, 0),
        lambda: oddmul.dask.reduce(parts, reduce.var, 0),
    )


def timed(run):
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def finished(lazy):
    (held,) = dask.persist(lazy)
    wait(held)
    return held


def table():
    yield "| Job | One process | Two workers | Their share of its speed |\n|---|--:|--:|--:|"
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    every = om.get_num_threads()
    om.set_num_threads(2)
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        for name, local, build in jobs(client):
            np.testing.assert_allclose(dask.compute(build())[0], local(), 1e-4 if "Variance" in name else 0)
            turns = []
            for _ in range(3):
                turns.append([timed(run)[0] for run in (local, lambda build=build: finished(build()))])
                while any(key[0].startswith(("oddmul", "getitem")) for key in client.who_has() if type(key) is tuple):
                    time.sleep(0.05)  # the next turn must not find this one's results still there
            alone, shared = np.min(turns, 0)
            yield f"| {name} | {duration(alone)} | {duration(shared)} | {alone / shared:.0%} |"
    om.set_num_threads(every)
