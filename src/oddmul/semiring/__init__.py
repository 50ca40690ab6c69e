"""Matrix products in which the user chooses what adding and multiplying mean."""

from oddmul.semiring.definition import LOG, MAX_MIN, MAX_PLUS, MAX_TIMES, MIN_MAX, MIN_PLUS, Semiring
from oddmul.semiring.paths import closure
from oddmul.semiring.product import matmul

__all__ = ["LOG", "MAX_MIN", "MAX_PLUS", "MAX_TIMES", "MIN_MAX", "MIN_PLUS", "Semiring", "closure", "matmul"]
