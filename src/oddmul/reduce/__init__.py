"""Reductions over any axes, with NumPy's meanings or with the user's own operators."""

from oddmul.reduce.builtin import (
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    nanmax,
    nanmean,
    nanmin,
    nanstd,
    nansum,
    nanvar,
    prod,
    std,
    sum,
    sum_of_squares,
    var,
)
from oddmul.reduce.reducer import Reducer
from oddmul.reduce.reduction import Reduction
from oddmul.reduce.stages import Stages

__all__ = [
    "Reducer",
    "Reduction",
    "Stages",
    "argmax",
    "argmin",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanstd",
    "nansum",
    "nanvar",
    "prod",
    "std",
    "sum",
    "sum_of_squares",
    "var",
]
