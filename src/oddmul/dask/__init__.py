"""Products, searches and reductions as lazy Dask arrays, for one machine's cores or a cluster's."""

from oddmul import extras

extras.require("dask")

from oddmul.dask.operands import Bits, from_packed  # noqa: E402
from oddmul.dask.products import matmul  # noqa: E402
from oddmul.dask.reductions import reduce  # noqa: E402
from oddmul.dask.search import nearest  # noqa: E402

__all__ = ["Bits", "from_packed", "matmul", "nearest", "reduce"]
