"""`oddmul tile` as a whole command, from starting Python to a written file: on MiniLM, and on one large weight."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from benchmarks.report import duration


def command(source, target, limits):
    """Seconds, and the most resident memory that was not a mapped file."""
    start, heap = time.perf_counter(), 0
    arguments = [sys.executable, "-m", "oddmul", "tile", source, target, *limits.split()]
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            heap = max(heap, memory.rss - memory.shared)
        time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, heap


def large_model(folder, k=20_000, n=30_000):
    weight = TensorProto(name="w", dims=[k, n], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="large.onnx.data")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in (("x", k), ("y", n)))
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "large", [x], [y], [weight])
    Path(folder, "large.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    with Path(folder, "large.onnx.data").open("wb") as file:
        file.writelines([np.arange(n, dtype=np.float32).tobytes()] * k)
    return Path(folder, "large.onnx")


def size_of(model):
    return sum(path.stat().st_size for path in (model, Path(f"{model}.data")) if path.exists())


def table():
    yield "| Model | Limits | Time | Heap | Growth of the files |\n|---|---|--:|--:|--:|"
    minilm, quantized = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")) for name in ("model", "model_quantized")
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, source, limits, turns in [
            ("MiniLM", minilm, "--max-n 128 --max-k 128", 3),
            ("MiniLM", minilm, "--max-n 64 --max-k 64", 3),
            ("MiniLM", minilm, "--max-n 32 --max-k 32", 1),
            ("MiniLM in int8", quantized, "--max-n 128 --max-k 128", 3),
            ("One weight", None, "--max-n 16384 --max-k 16384", 1),
        ]:
            source, target = source or large_model(folder), Path(folder, "tiled.onnx")
            seconds, heap = min(command(source, target, limits) for _ in range(turns))
            size, growth = f"{size_of(source) / 1e6:.0f} MB", f"{size_of(target) / size_of(source) - 1:.2%}"
            yield f"| {name}, {size} | `{limits}` | {duration(seconds)} | {heap / 1e6:.0f} MB | {growth} |"
