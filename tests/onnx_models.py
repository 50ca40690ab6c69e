"""Small ONNX models, and ways to run and inspect them that owe nothing to oddmul."""

import os
from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

PRODUCTS = {"MatMul": 1, "Gemm": 1, "MatMulInteger": 1, "QLinearMatMul": 3}  # with the place of the second operand


def node(op_type, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` is an input left out."""
    return helper.make_node(op_type, [x.strip("_") for x in inputs.split()], outputs.split(), **attributes)


def model(nodes, inputs, weights=None, *, opset=17, result=np.float32, rank=None, shapes=None, functions=()):
    """`inputs` are arrays, declared in their own shapes unless `shapes` has others. The last node gives the outputs."""

    def declare(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, x.dtype, (shapes or {}).get(name, x.shape)) for name, x in inputs.items()],
        [declare(name, result, None if rank is None else [None] * rank) for name in nodes[-1].output],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid("local", 1)] if functions else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def whole(rng, *shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def run(proto, inputs, optimize=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, inputs)


def evaluate(proto, inputs):
    return ReferenceEvaluator(proto).run(None, inputs)


def graphs(graph):
    yield graph
    for attribute in (attribute for each in graph.node for attribute in each.attribute if attribute.HasField("g")):
        yield from graphs(attribute.g)


def operators(proto):
    return Counter(each.op_type for graph in graphs(proto.graph) for each in graph.node)


def check(proto):
    """It is valid, even if its inputs or outputs have no declared rank, and uses no name twice."""
    ranked = onnx.ModelProto.FromString(proto.SerializeToString())
    for value in [*ranked.graph.input, *ranked.graph.output]:
        value.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(ranked)
    for graph in graphs(proto.graph):
        names = [each.name for each in graph.node if each.name]
        assert len(names) == len(set(names))


def tile_shapes(proto, inputs):
    """M, N and K of each product of the main graph, from the arrays that really reach it."""
    values = ReferenceEvaluator(proto).run(None, inputs, intermediate=True)
    for each in proto.graph.node:
        if each.op_type in PRODUCTS:
            a, b = (values[each.input[i]].shape for i in (0, PRODUCTS[each.op_type]))
            turned = {attribute.name for attribute in each.attribute if attribute.i}
            m, k = (1, *a) if len(a) == 1 else a[-2:][:: -1 if "transA" in turned else 1]
            yield m, 1 if len(b) == 1 else b[-2 if "transB" in turned else -1], k
