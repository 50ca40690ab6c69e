"""Products that count bits, and the searches and convolutions built on them."""

from oddmul.binary.convolution import conv2d
from oddmul.binary.products import hamming, matmul, tanimoto
from oddmul.binary.search import nearest, within

__all__ = ["conv2d", "hamming", "matmul", "nearest", "tanimoto", "within"]
