"""Binary convolution and layers against torch's own, from float inputs, so that packing them is counted."""

import warnings

import numpy as np
import torch
from torch.nn import functional

import oddmul as om
from benchmarks.harness import Race, Side
from oddmul.nn import BinaryConv2d, BinaryLinear, freeze


def signs(*shape):
    return torch.from_numpy(np.random.default_rng(len(shape)).choice(np.float32([-1, 1]), shape))


def in_int8(x, weights):
    """Its weights are packed ahead and its input is quantised ahead. Results are rounded to 8 bits."""
    with warnings.catch_warnings(action="ignore"):
        packed = torch.ops.quantized.conv2d_prepack(
            torch.quantize_per_tensor(weights, 1, 0, torch.qint8), None, [1, 1], [1, 1], [1, 1], 1
        )
        narrow = torch.quantize_per_tensor(x, 1, 1, torch.quint8)
    return Side(lambda: torch.ops.quantized.conv2d(narrow, packed, 4.0, 128), np.shape)


def convolution(batch, channels, side, target=None, peer="float32", frozen=False, groups=1, stride=1):
    x, weights = signs(batch, channels, side, side), signs(channels, channels // groups, 3, 3)
    layer = BinaryConv2d(channels, channels, 3, stride, 1, groups=groups, bias=False)
    layer.weight.data, layer.scale.data = weights, torch.ones(channels)
    freeze(layer)
    ours = Side(lambda: layer(x) if frozen else om.binary.conv2d(x, weights, stride=stride, padding=1, groups=groups))
    if peer == "float32":
        last = [t.contiguous(memory_format=torch.channels_last) for t in (x, weights)]
        peers = {
            "torch": Side(lambda: functional.conv2d(x, weights, stride=stride, padding=1, groups=groups)),
            "torch, channels last": Side(lambda: functional.conv2d(*last, stride=stride, padding=1, groups=groups)),
        }
    else:  # these round their results, so only shapes are compared
        halves, ours.read = [t.bfloat16() for t in (x, weights)], np.shape
        side_ = in_int8(x, weights) if peer == "int8" else Side(lambda: functional.conv2d(*halves, padding=1), np.shape)
        peers = {f"torch {peer}": side_}
    kind = ("Frozen layer" if frozen else "conv2d") + (
        ", depthwise" if groups == channels else f", {groups} groups" * (groups > 1)
    )
    kind += f", stride {stride}" * (stride > 1)
    return Race(f"{kind}, 3×3, {batch} × {channels} × {side} × {side}", ours, peers, target)


def linear(batch, features):
    x, layer = signs(batch, features), BinaryLinear(features, features, bias=False)
    layer.weight.data, layer.scale.data = (weights := signs(1, features, features)[0]), torch.ones(features)
    freeze(layer)
    peer = Side(lambda: functional.linear(x, weights))
    return Race(f"Frozen linear layer, {batch} × {features}", Side(lambda: layer(x)), {"torch": peer})


def races():
    for batch in 1, 32:
        yield convolution(batch, 256, 28, 4)
        yield convolution(batch, 256, 28, frozen=True)
        yield convolution(batch, 256, 28, peer="int8", frozen=True)
    yield convolution(1, 256, 28, peer="bfloat16", frozen=True)
    for shape in (8, 64, 56), (8, 512, 7), (3, 50, 31), (1, 16, 16):
        yield convolution(*shape, frozen=True)
    yield convolution(8, 64, 56, frozen=True, groups=64)
    yield convolution(8, 64, 112, frozen=True, groups=64, stride=2)
    yield convolution(32, 1024, 7, frozen=True, groups=1024)
    yield convolution(8, 256, 14, frozen=True, groups=32)
    for shape in (1, 4096), (256, 4096), (32, 256):
        yield linear(*shape)
