"""Cut the products in an ONNX model into tiles that fit a device.

The functions take these limits, all optional:

- `max_m`, `max_n`, `max_k`, `max_bytes`, `align_m`, `align_n`, `align_k`: as for `oddmul.tiling.plan`.
- `max_fan_in`: the most inputs of a new Concat, and the most outputs of a new Split.
- `dims`: sizes for symbolic dimensions, such as `{"batch": 1}`. The new model declares them.
- `nodes`: the products to cut, by the names of nodes or of their outputs, or by patterns such as `"/decoder/*"`.
- `max_nodes`: refuse a plan that needs more nodes than this.
"""

import os
import warnings
from pathlib import Path
from typing import Any

from oddmul import extras

extras.require("onnx", "onnx", "onnx_ir", "onnx_shape_inference")

import onnx  # noqa: E402
import onnx_ir as ir  # noqa: E402

from oddmul.onnx import files, planning, rewriting  # noqa: E402
from oddmul.onnx.checking import Difference, compare  # noqa: E402
from oddmul.onnx.limits import read  # noqa: E402
from oddmul.onnx.planning import NodePlan  # noqa: E402

__all__ = ["Difference", "NodePlan", "compare", "plan", "tile", "tile_file"]


def _path(x: Any, name: str) -> Path:
    if not isinstance(x, str | os.PathLike):
        raise TypeError(f"{name} is a {type(x).__name__}; pass the path of a file")
    return Path(x)


def _from_memory(model: Any) -> ir.Model:
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model is a {type(model).__name__}; pass an onnx.ModelProto, or give a path to tile_file")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return files.from_proto(copy, "model", Path())


def plan(model: onnx.ModelProto | str | os.PathLike, **limits: Any) -> list[NodePlan]:
    """What would happen to each product of a model, or of the model in a file."""
    checked = read(limits)
    loaded = files.load(Path(model)) if isinstance(model, str | os.PathLike) else _from_memory(model)
    return [decision.plan for decision in planning.decide(loaded, checked)]


def tile(model: onnx.ModelProto, **limits: Any) -> onnx.ModelProto:
    """A new model whose products are within the limits. It warns if one may not be, as a symbolic one may not."""
    checked, loaded = read(limits), _from_memory(model)
    if files.external(loaded):
        raise ValueError("model has external data that is not loaded; give its path to tile_file")
    decisions = planning.decide(loaded, checked)
    if noted := [decision.plan for decision in decisions if decision.plan.notes]:
        message = f"{len(noted)} of the products may miss a limit. In {noted[0].name!r}, {noted[0].notes[0]}"
        warnings.warn(f"{message}; oddmul.onnx.plan lists them all", stacklevel=2)
    rewriting.rewrite(loaded, decisions, checked)
    return files.to_proto(loaded)


def tile_file(source: str | os.PathLike, target: str | os.PathLike, **limits: Any) -> list[NodePlan]:
    """Tile the model in one file into another, and return the plan.

    External weights are copied a little at a time, to `target` with ".data" added. Both files appear only when they
    are complete, and never in place of the source or its weights.
    """
    checked, source, target = read(limits), _path(source, "source"), _path(target, "target")
    model = files.load(source)
    files.check_target(target, source, model)
    decisions = planning.decide(model, checked)
    rewriting.rewrite(model, decisions, checked)
    files.save(model, target)
    return [decision.plan for decision in decisions]
