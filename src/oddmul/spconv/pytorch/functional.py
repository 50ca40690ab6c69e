"""Adding sparse tensors whose sites differ."""

import torch

from oddmul.arrays import untraced
from oddmul.nn.sparse import pool
from oddmul.sparse import Rulebook
from oddmul.spconv.pytorch.core import SparseConvTensor, checked_sites


@untraced
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """A tensor with every site of any of them. If one of them has all the sites, it lends its rows and keys."""
    sites = [checked_sites(x) for x in tens]
    if len(grids := {(s.batch_size, s.shape, x.features.shape[1]) for s, x in zip(sites, tens)}) != 1:
        raise ValueError(f"the tensors have batch_size, spatial_shape and channels {sorted(grids)}; these must agree")
    order = sorted(range(len(tens)), key=lambda i: -len(sites[i].rows))
    largest, first = tens[order[0]], sites[order[0]]
    rulebook = Rulebook.strided(torch.cat([sites[i].rows for i in order]), 1)
    result = largest.replace_feature(pool(torch.cat([tens[i].features for i in order]), rulebook, "sum"))
    if not first.holds(rulebook.sites):
        result.indices, result.indice_dict = rulebook.sites, {}
    return result


sparse_add_hash_based = sparse_add
