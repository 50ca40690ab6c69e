"""Binary convolution against Larq Compute Engine, which needs NumPy 1 and so runs in a Python of its own."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import oddmul as om
from benchmarks.harness import Race, Side

PYTHON = os.environ.get("ODDMUL_LARQ_PYTHON", ".venv/larq/bin/python")


def convolution(batch, channels, side):
    """Both sides start from the same floats, with channels last. Larq's weights are packed ahead."""
    rng = np.random.default_rng(0)
    x, weights = (rng.choice(np.float32([-1, 1]), (*s, channels)) for s in ((batch, side, side), (channels, 3, 3)))
    first, second = x.transpose(0, 3, 1, 2), weights.transpose(0, 3, 1, 2)
    ours = Side(lambda: om.binary.conv2d(first, second, padding=1), lambda y: y.transpose(0, 2, 3, 1))
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", x), np.save(f"{folder}/weights.npy", weights)
        command = PYTHON, Path(__file__).with_name("larq_peer.py"), folder, str(om.get_num_threads())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env={**os.environ, "TF_USE_LEGACY_KERAS": "1"}, **pipes) as peer:
            assert "ready\n" in peer.stdout

            def run(way):
                print(way, file=peer.stdin, flush=True)
                peer.stdout.readline()
                return f"{folder}/{way}.npy"

            peers = {name: Side(partial(run, way), np.load) for way, name in enumerate(["Larq", "Larq, indirect"])}
            yield Race(f"conv2d, 3×3, {batch} × {channels} × {side} × {side}", ours, peers)


def races():
    for shape in (1, 256, 28), (32, 256, 28), (1, 64, 56):
        yield from convolution(*shape)
