"""Run two models in onnxruntime on the same inputs, and measure how far apart their outputs are."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from oddmul import extras
from oddmul.onnx.shapes import first_line

_FREE_SIZE = 3


class Difference(NamedTuple):
    output: str
    largest: float  # infinite where the shapes differ, or only one side is NaN
    scale: float  # the largest finite magnitude in the first model's output


def _sample(name: str, kind: str, shape: list[Any], rng: np.random.Generator) -> np.ndarray:
    if not kind.startswith("tensor(") or kind == "tensor(string)":
        raise ValueError(f"input {name!r} is a {kind}, which cannot be made up; supply the inputs")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind[7:-1].upper()))
    shape = [size if isinstance(size, int) and size >= 0 else _FREE_SIZE for size in shape]
    if dtype.kind in "iu" and dtype.itemsize == 1:
        return rng.integers(0, 256, shape, np.uint8).view(dtype)
    # Wider integers are mostly indices and masks, for which 0 and 1 are safe.
    return np.asarray(rng.integers(0, 2, shape) if dtype.kind in "iub" else rng.standard_normal(shape), dtype)


def _run(path: str | os.PathLike, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
    """Inputs that are missing are made up, and added to `inputs`."""
    extras.require("onnx", "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it would report on the user's models to its maker
    import onnxruntime

    options, rng = onnxruntime.SessionOptions(), np.random.default_rng(0)
    # Its optimizer would fuse the two models differently, and some fusions change results.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        inputs |= {x.name: _sample(x.name, x.type, x.shape, rng) for x in session.get_inputs() if x.name not in inputs}
        return {output.name: value for output, value in zip(session.get_outputs(), session.run(None, inputs))}
    except Exception as error:  # its errors have no other class in common
        raise ValueError(f"onnxruntime cannot run {path}: {first_line(error)}") from None


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """An output may be a sequence, a map or absent."""
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays(part)
    elif value is not None:
        yield np.asarray(value)


def _gap(x: np.ndarray, y: np.ndarray) -> float:
    if x.shape != y.shape or x.dtype.kind not in "biuf":
        return 0 if np.array_equal(x, y) else np.inf
    differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
    gaps = abs(x[differs].astype(float) - y[differs].astype(float))
    return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)


def _difference(name: str, first: Any, second: Any) -> Difference:
    old, new = list(_arrays(first)), list(_arrays(second))
    scales = (abs(x[np.isfinite(x)].astype(float)).max(initial=0) for x in old if x.dtype.kind in "biuf")
    largest = max(map(_gap, old, new), default=0) if len(old) == len(new) else np.inf
    return Difference(name, float(largest), float(max(scales, default=0)))


def compare(
    source: str | os.PathLike, target: str | os.PathLike, inputs: Mapping[str, np.ndarray] | None = None
) -> list[Difference]:
    """The largest difference in each output, when onnxruntime runs two model files on the same inputs.

    Inputs that are not given are random, in the shapes that `target` declares, with 3 for a symbolic dimension.
    """
    feeds = dict(inputs or {})
    after, before = _run(target, feeds), _run(source, feeds)
    return [_difference(name, value, after.get(name)) for name, value in before.items()]
