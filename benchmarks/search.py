"""Exact search against FAISS and RDKit."""

import faiss
import numpy as np
import torch
from rdkit import DataStructs

import oddmul as om
from benchmarks.harness import Race, Side
from benchmarks.peers import borrow, random_bytes


def nearest(m, n, bits, k, target=None, hold=np.asarray, note=""):
    """Only the distances are compared, since FAISS breaks ties its own way."""
    x, y = random_bytes(0, m, bits), random_bytes(1, n, bits)
    index, p, q = faiss.IndexBinaryFlat(bits), hold(x), hold(y)
    index.add(y)
    peers = {"FAISS": Side(lambda: faiss.knn_hamming(x, y, k)[0]), "FAISS index": Side(lambda: index.search(x, k)[0])}
    if m * k * bits < 1 << 28:  # it reserves room for k indices at every distance
        peers["FAISS counting"] = Side(lambda: faiss.knn_hamming(x, y, k, "mc")[0])
    ours = Side(lambda: om.binary.nearest(borrow(p), borrow(q), k)[0])
    return Race(f"Top {k} of {n}, {bits} bits, {m} quer{'y' if m == 1 else 'ies'}{note}", ours, peers, target)


def within(n, bits, distance):
    x, index = random_bytes(0, n, bits), faiss.IndexBinaryFlat(bits)
    index.add(x)
    ours = Side(lambda: om.binary.within(borrow(x), borrow(x), max_distance=distance)[2], np.sort)
    peer = Side(lambda: index.range_search(x, distance + 1)[1], np.sort)
    return Race(f"Pairs within {distance} among {n}, {bits} bits", ours, {"FAISS": peer})


def molecules(m, n):
    y = random_bytes(0, n, 2048) & random_bytes(1, n, 2048) & random_bytes(2, n, 2048)
    prints = [DataStructs.CreateFromBinaryText(row.tobytes()) for row in y]
    peer = Side(lambda: [np.sort(DataStructs.BulkTanimotoSimilarity(x, prints))[:-11:-1] for x in prints[:m]])
    ours = Side(lambda: om.binary.nearest(borrow(y[:m]), borrow(y), 10, "tanimoto")[0])
    return Race(f"Top 10 of {n} by Tanimoto, 2048 bits, {m} queries", ours, {"RDKit": peer})


def races():
    for bits, k in (256, 10), (256, 100), (1024, 10), (2048, 100):
        yield nearest(200, 1_000_000, bits, k, 3)
    for bits, k in (256, 10), (256, 100), (1024, 10), (2048, 100):
        yield nearest(1, 1_000_000, bits, k, 2)
    yield nearest(8, 500_000, 768, 10, hold=torch.from_numpy, note=", tensors")
    yield nearest(100_000, 40, 256, 1)
    yield nearest(200, 50_000, 64, 1000)
    yield nearest(1, 1_000_000, 256, 1000)
    yield nearest(1, 1_000_000, 256, 100_000)
    yield nearest(1, 1000, 256, 10)
    yield within(10_000, 256, 105)
    yield within(5000, 256, 120)
    yield molecules(20, 50_000)
