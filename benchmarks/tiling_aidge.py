"""Tiling one MatMul against Aidge. Its time is the rewrite alone; ours also reads and writes the protobuf."""

import time

import aidge_core
from onnx import TensorProto, helper

import oddmul.onnx
from benchmarks.report import duration

TILE = 16


def ours(size):
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3, size, size]) for name in "aby"]
    graph = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["y"])], "product", values[:2], values[2:])
    model, start = helper.make_model(graph), time.perf_counter()
    tiled = oddmul.onnx.tile(model, max_m=TILE, max_n=TILE)
    return time.perf_counter() - start, [node.op_type for node in tiled.graph.node]


def aidge(size):
    product = aidge_core.MatMul(name="product")
    operands = [aidge_core.Producer([2, 3, size, size], name) for name in "ab"]
    for place, operand in enumerate(operands):
        operand.add_child(product, 0, place)
    graph = aidge_core.get_connected_graph_view(product)
    graph.forward_dims()
    start = time.perf_counter()
    aidge_core.matMul_tiling(product, [TILE, TILE])
    seconds = time.perf_counter() - start
    return seconds, [node.type() for node in graph.get_nodes() if node.type() != "Producer"]


def table():
    yield "| Result | Tiles | Nodes | Aidge's | Time | For a tile | Aidge's time | Ratio |"
    yield "|---|--:|--:|--:|--:|--:|--:|--:|"
    ours(TILE)
    for size in 80, 160, 320, 640, 1280, 5120:
        tiles, sides = (size // TILE) ** 2, (ours, aidge) if size <= 1280 else (ours,)
        turns = [[side(size) for side in sides] for _ in range(20 if size < 500 else 3 if size < 5000 else 1)]
        (seconds, nodes), *peer = map(min, zip(*turns))
        assert all(kinds.count("MatMul") == tiles for _, kinds in turns[0])
        theirs = [f"{len(peer[0][1])}", duration(peer[0][0]), f"{peer[0][0] / seconds:.1f}x"] if peer else [""] * 3
        cells = (
            f"{size} × {size}",
            tiles,
            len(nodes),
            theirs[0],
            duration(seconds),
            duration(seconds / tiles),
            *theirs[1:],
        )
        yield f"| {' | '.join(map(str, cells))} |"
