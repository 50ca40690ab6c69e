"""Reductions of types other than float32, along contiguous rows, against NumPy and torch."""

import numpy as np
import torch

from benchmarks.harness import Race, Side
from oddmul import reduce


def values(name, dtype, shape):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return rng.random(shape, np.float32) < 8 / shape[1]
    if name in ("sum", "prod"):
        return rng.normal(name == "prod", 1e-4, shape).astype(dtype)
    return rng.integers(99, size=shape, dtype=dtype)


def race(name, dtype, shape):
    x = values(name, dtype, shape)
    tensor, function = torch.from_numpy(x), getattr(torch, "amax" if name == "max" else name)
    peers = {"NumPy": Side(lambda: getattr(np, name)(x, 1))}
    if (name, dtype) != ("argmax", "bool"):  # which torch refuses
        peers["torch"] = Side(lambda: function(tensor, 1))
    ours, job = Side(lambda: getattr(reduce, name)(x, 1)), f"{name} of {dtype}, {shape[0]} × {shape[1]}"
    return Race(job, ours, peers, tolerance=0.01 * (x.dtype.kind == "f"))


def races():
    kinds = ("argmax", "uint8"), ("argmax", "int16"), ("argmax", "bool"), ("max", "bool"), ("max", "int32")
    for name, dtype in *kinds, ("sum", "float16"), ("prod", "float32"), ("prod", "float64"):
        count = (64 << 20) // np.dtype(dtype).itemsize
        for shape in (1, count // 16), (1, count), (count // 4096, 4096):
            yield race(name, dtype, shape)
