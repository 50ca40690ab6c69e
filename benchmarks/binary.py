"""Hamming, ±1 and Tanimoto, from packed bytes to a new array."""

import faiss
import numkong
import numpy as np
import torch

import oddmul as om
from benchmarks.harness import Race, Side
from benchmarks.peers import borrow, numkong_dots, numkong_hamming, on_all_cores, random_bytes


def faiss_hamming(x, y):
    out = np.empty((len(x), len(y)), np.int32)
    faiss.hammings(faiss.swig_ptr(x), faiss.swig_ptr(y), len(x), len(y), x.shape[1], faiss.swig_ptr(out))
    return out


def hamming(m, n, bits, target=None, hold=np.asarray, note=""):
    x, y = random_bytes(0, m, bits), random_bytes(1, n, bits)
    peers = {
        "NumKong": Side(lambda: numkong_hamming(x, y)),
        "NumKong, swapped": Side(lambda: numkong_hamming(y, x), np.transpose),
        "NumKong cdist": Side(lambda: numkong.cdist(x, y, "hamming", dtype="uint1", threads=om.get_num_threads())),
    }
    if m == n:
        del peers["NumKong, swapped"]
    if bits % 64 == 0:
        peers["FAISS"] = Side(lambda: faiss_hamming(x, y))
    p, q = hold(x), hold(y)
    return Race(
        f"Hamming {m} × {n}, {bits} bits{note}", Side(lambda: om.binary.hamming(borrow(p), borrow(q))), peers, target
    )


def signs(n, bits, target):
    x, y = random_bytes(0, n, bits), random_bytes(1, n, bits)
    peer = Side(lambda: numkong_hamming(x, y), lambda distances: bits - 2 * distances.astype(np.int32))
    return Race(
        f"±1 {n} × {n}, {bits} bits", Side(lambda: om.binary.matmul(borrow(x), borrow(y).T)), {"NumKong": peer}, target
    )


def int8_signs(n, bits):
    a, b = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (2, n, bits))
    ours, peer = Side(lambda: om.binary.matmul(a, b.T)), Side(lambda: numkong_dots(a, b, "int8"))
    return Race(f"±1 {n} × {n}, {bits} int8 values", ours, {"NumKong int8": peer}, 1)


def tanimoto(m, n, bits, dtype, target=None):
    x, y = random_bytes(0, m, bits), random_bytes(1, n, bits)
    ours = Side(lambda: om.binary.tanimoto(borrow(x), borrow(y), dtype=dtype))
    peers = {
        "NumKong": Side(lambda: on_all_cores(numkong.jaccards_packed, numkong.hammings_pack, x, y, np.float32)),
        "NumKong cdist": Side(lambda: numkong.cdist(x, y, "jaccard", dtype="uint1", threads=om.get_num_threads())),
    }
    for side in peers.values():
        side.read = lambda distances: 1 - np.asarray(distances)
    return Race(f"Tanimoto {m} × {n}, {bits} bits, {np.dtype(dtype)}", ours, peers, target, 1e-6)


def races():
    for bits in 256, 1024, 4096:
        yield hamming(4096, 4096, bits, 2 if bits <= 1024 else 1.5)
    yield signs(4096, 1024, 2)
    yield int8_signs(4096, 4096)
    yield tanimoto(4096, 4096, 1024, np.float64, 2)
    yield tanimoto(4096, 4096, 2048, np.float64, 1.5)
    yield tanimoto(4096, 4096, 2048, np.float32)
    yield hamming(4096, 4096, 1024, hold=torch.from_numpy, note=", tensors")
    for shape in (4096, 4096, 64), (3001, 2777, 776), (300, 300, 100_000), (256, 256, 256), (64, 64, 64):
        yield hamming(*shape)
    for shape in (1, 1_000_000, 1024), (1, 1_000_000, 256), (1, 1_000_000, 64), (10, 200_000, 768), (200_000, 10, 768):
        yield hamming(*shape)
    yield tanimoto(1, 500_000, 2048, np.float64)
