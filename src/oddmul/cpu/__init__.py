"""The CPU back end: kernels staged in Python and compiled by LLVM. Arguments reach it already checked."""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext

from oddmul.cpu import threads
from oddmul.progress import bar

_PLAINLY = nullcontext()


def running(progress: bool = False, work: int = 0, tensors: bool = False) -> AbstractContextManager[object]:
    """Enter this around the kernels of one public call, which do `work` terms in all."""
    if not (progress or tensors):
        return _PLAINLY
    with ExitStack() as stack:
        report = stack.enter_context(bar(work)) if progress else None
        stack.enter_context(threads.settings(report, tensors))
        if tensors:
            stack.enter_context(threads.limited(sys.modules["torch"].get_num_threads()))
        return stack.pop_all()
