"""Matrices of bits."""

from oddmul.bits.matrix import BitMatrix, hstack, vstack

__all__ = ["BitMatrix", "hstack", "vstack"]
