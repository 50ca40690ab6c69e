"""Layers and operators for torch."""

from oddmul.extras import require

require("torch")
