"""The stand-in for a GPU notices what the interpreter alone would forgive."""

import numpy as np
import pytest
import triton
import triton.language as tl
from stand_in import INTERPRETED

from oddmul.gpu.launch import launch

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="these kernels are wrong on purpose")


@triton.jit
def copy(x, reads: tl.constexpr, writes: tl.constexpr):
    i = tl.program_id(0)
    tl.store(x + i * writes, tl.load(x + i * reads))


@pytest.mark.parametrize(("reads", "writes", "fault"), [(1, 0, "race"), (0, 1, "race"), (9, 1, "outside")])
def test_faults_are_noticed(gpu, reads, writes, fault):
    launch(copy, 4, gpu.put(np.arange(4)), reads=1, writes=1)
    with pytest.raises(Exception, match=fault):
        launch(copy, 4, gpu.put(np.arange(4)), reads=reads, writes=writes)
