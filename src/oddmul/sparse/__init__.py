"""Sparse convolution: products over the pairs of rows that a rulebook lists."""

from oddmul.sparse.convolution import Gradients, conv, conv_backward
from oddmul.sparse.pooling import pool, pool_backward
from oddmul.sparse.rulebook import Rulebook
from oddmul.sparse.voxels import Voxels, voxelize

__all__ = ["Gradients", "Rulebook", "Voxels", "conv", "conv_backward", "pool", "pool_backward", "voxelize"]
