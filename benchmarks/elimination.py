"""Rank and reduced echelon form against the quickest of M4RI's routines. Both sides leave their input alone."""

import ctypes

import numpy as np

import oddmul as om
from benchmarks.gf2 import Matrix, m4ri
from benchmarks.harness import Race, Side
from benchmarks.peers import packed_bytes

m4ri.mzd_copy.restype = ctypes.c_void_p


def eliminate(a, routine, full):
    work = Matrix(m4ri.mzd_copy(None, a.pointer))
    rank = getattr(m4ri, f"mzd_echelonize_{routine}")(work.pointer, full, 0)
    return work if full else rank


def elimination(name, values, full, target=None):
    a, bits = Matrix(m4ri.mzd_init(*values.shape)), om.BitMatrix(values)
    a.octets()[:, : (values.shape[1] + 7) // 8] = packed_bytes(bits)
    read = (lambda work: packed_bytes(work.bits())) if full else np.asarray
    peers = {f"M4RI {routine}": Side(lambda r=routine: eliminate(a, r, full), read) for routine in ("m4ri", "pluq")}
    ours = Side(lambda: om.gf2.rref(bits)[0], packed_bytes) if full else Side(lambda: om.gf2.rank(bits))
    return Race(f"{'rref' if full else 'Rank'}, {name}", ours, peers, target)


def races():
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.integers(0, 2, shape, bool)

    for n, target in (4096, 3), (16384, 3), (256, 1), (1024, None), (64, None):
        values = random(n, n)
        yield from (elimination(n, values, full, target) for full in (0, 1))
    yield elimination("2000 × 6001", random(2000, 6001), 1)
    yield elimination("20000 × 700", random(20_000, 700), 0)
    yield elimination("4096, of rank 1000", om.gf2.matmul(random(4096, 1000), random(1000, 4096)), 1)
    ring = np.eye(60, dtype=bool) ^ np.roll(np.eye(60, dtype=bool), 1, axis=1)
    toric = np.hstack([np.kron(ring, np.eye(60, dtype=bool)), np.kron(np.eye(60, dtype=bool), ring.T)])
    yield from (elimination("checks of a toric code, 3600 × 7200", toric, full) for full in (0, 1))
    sparse = np.zeros((4000, 8000), bool)
    sparse[rng.integers(0, 4000, (3, 8000)), np.arange(8000)] = True
    yield elimination("LDPC checks, 4000 × 8000", sparse, 1)
