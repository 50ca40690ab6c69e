"""The same graphs on worker processes, over loopback."""

import os
import threading
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, wait
from holding import counts, same

import oddmul as om
import oddmul.dask
from oddmul import reduce


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("dask"))}),
    ):
        patch.setenv("ODDMUL_NUM_THREADS", "4")  # more than a worker's share
        with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
            yield client


def test_every_operation_reaches_the_workers_and_keeps_to_their_cores(client, rng):
    a, b = rng.random((600, 900)) < 0.05, rng.random((900, 500)) < 0.05
    x, y = da.from_array(a, (250, 333)), da.from_array(b, (400, 260))
    same(oddmul.dask.matmul(x, y, "boolean").compute(), counts(a, b) > 0)
    same(oddmul.dask.matmul(x, om.BitMatrix(b), "gf2").compute(), counts(a, b) % 2)
    same(oddmul.dask.matmul(2 * x - 1, 2 * y - 1, "binary").compute(), counts(2 * a - 1, 2 * b - 1))

    weight = 3
    differences = om.semiring.Semiring(lambda p, q: p + q, lambda p, q: weight * abs(p - q), zero=0)
    distances = counts(a, ~b) + counts(~a, b)
    same(oddmul.dask.matmul(1.0 * x, 1.0 * y, differences).compute(), weight * distances)

    scores, indices = dask.compute(*oddmul.dask.nearest(x, y.T, 7))
    same(indices, distances.argsort(stable=True)[:, :7])
    same(scores, np.sort(distances)[:, :7])

    spread = reduce.Reduction(
        init=(np.inf, -np.inf),
        read=lambda v: (v, v),
        combine=lambda p, q: (np.minimum(p[0], q[0]), np.maximum(p[1], q[1])),
        write=lambda state, count: state[1] - state[0],
    )
    same(oddmul.dask.reduce(da.from_array(distances, 128), spread, 1).compute(), np.ptp(distances, 1))

    for names in client.run(lambda: [thread.name for thread in threading.enumerate()]).values():
        assert "oddmul" not in names


def test_a_worker_killed_in_mid_run(client, rng, tmp_path):
    def gate(block):
        """The first task to come here names its process, and waits to be killed."""
        try:
            Path(tmp_path, "claimed").mkdir()
        except FileExistsError:
            return block
        Path(tmp_path, "claimed", str(os.getpid())).touch()
        time.sleep(60)
        raise AssertionError("the worker was not killed")

    a, b = rng.random((512, 512)) < 0.5, rng.random((512, 512)) < 0.5
    x = client.persist(oddmul.dask.matmul(da.from_array(a, 128), da.from_array(b, 128), "gf2"))
    wait(x)  # both workers now hold blocks that the next product needs
    future = client.compute(oddmul.dask.matmul(x, x, "gf2").map_blocks(gate, meta=x._meta))
    deadline = time.monotonic() + 60
    while not (claims := list(tmp_path.glob("claimed/*"))):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    victim = int(claims[0].name)
    assert victim in [nanny.pid for nanny in client.cluster.workers.values()]
    psutil.Process(victim).kill()
    first = counts(a, b) % 2
    same(future.result(60), counts(first, first) % 2)
    client.wait_for_workers(2)
    assert victim not in client.run(os.getpid).values()
