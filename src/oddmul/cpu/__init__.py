"""The CPU back end: kernels staged in Python and compiled by LLVM. Arguments reach it already checked."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from oddmul.cpu import threads
from oddmul.progress import bar

_PLAINLY = nullcontext()


def running(progress: bool = False, work: int = 0, tensors: bool = False) -> AbstractContextManager[object]:
    """Enter this around the kernels of one public call, which do `work` terms in all."""
    return _with_bar(work, tensors) if progress else threads.Settings(None, True) if tensors else _PLAINLY


@contextmanager
def _with_bar(work: int, tensors: bool) -> Iterator[None]:
    with bar(work) as report, threads.Settings(report, tensors):
        yield
