"""What the races on a GPU share."""

import numpy as np
import torch

import oddmul as om
from benchmarks.harness import Side

DEVICE = "cuda"


def on_host(result):
    tensor = result.to_dense() if isinstance(result, om.BitMatrix) else result
    return np.asarray(tensor.detach().cpu().float() if tensor.dtype == torch.bfloat16 else tensor.detach().cpu())


def side(run, read=on_host):
    """A side whose time lasts until the GPU has finished."""

    def finished():
        result = run()
        torch.cuda.synchronize()
        return result

    return Side(finished, read)
