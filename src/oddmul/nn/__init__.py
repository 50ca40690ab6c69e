"""Layers and operators for torch."""

from oddmul.extras import require

require("torch")

from oddmul.nn.binary import BinaryConv2d, BinaryLinear, freeze, sign  # noqa: E402

__all__ = ["BinaryConv2d", "BinaryLinear", "freeze", "sign"]
